"""Detection of hands, fingers and gripper actuators in a model."""

import re
from collections.abc import Sequence

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_sim.model.control_laws import classify_actuator
from safe_agent_sim.model.kinematic_tree import (
    compute_geom_bounds,
    compute_tree_bounds,
    include_descendants,
    list_ancestors,
)
from safe_agent_sim.model.transmissions import (
    get_actuated_joint,
    get_joint_coefficients,
    get_target_tendon,
    get_tendon_path,
)

_GRIPPER_NAME = re.compile(r"grip|grasp|finger|thumb|jaw|claw", re.IGNORECASE)
_WRIST_NAME = re.compile(r"wrist|roll|pitch|yaw|rotat|tilt|lift", re.IGNORECASE)
_MOVING_JAW_NAME = re.compile(r"mov.*(jaw|finger|grip)|(jaw|finger|grip).*mov", re.IGNORECASE)
_MAX_FINGER_SIZE_FRACTION = 0.3
"""As a fraction of the robot's size."""


def find_hands(model: mujoco.MjModel, data: mujoco.MjData, arm_joints: Sequence[int]) -> Mask:
    """Return which bodies are moved by `arm_joints` and have two or more fingers, [nbody].

    All jointed branches of such a body are short, measured at the pose in `data`.
    """
    parents, geom_corners = model.body_parentid, compute_geom_bounds(model, data)
    low, high = np.full((model.nbody, 3), np.inf), np.full((model.nbody, 3), -np.inf)
    np.minimum.at(low, model.geom_bodyid, geom_corners[0])
    np.maximum.at(high, model.geom_bodyid, geom_corners[1])
    has_joints = model.body_jntnum > 0
    branch_counts, branch_sizes = np.zeros(model.nbody, int), np.zeros(model.nbody)
    # A body's index is greater than its parent's, so this visits children first.
    for body in range(model.nbody - 1, 0, -1):
        parent = parents[body]
        low[parent] = np.minimum(low[parent], low[body])
        high[parent] = np.maximum(high[parent], high[body])
        if has_joints[body]:
            has_joints[parent] = True
            branch_counts[parent] += 1
            center = data.xipos[body]
            size = np.maximum(high[body], center) - np.minimum(low[body], center)
            branch_sizes[parent] = max(branch_sizes[parent], size.max())
    is_arm_link = np.isin(np.arange(model.nbody), model.jnt_bodyid[list(arm_joints)])
    hands = (branch_counts > 1) & include_descendants(model, is_arm_link)
    for body in np.flatnonzero(hands).tolist():
        robot_size = np.ptp(compute_tree_bounds(model, data, model.body_rootid[body]), axis=0).max()
        hands[body] = branch_sizes[body] < _MAX_FINGER_SIZE_FRACTION * robot_size
    return np.asarray(hands)


def is_jaw_joint(model: mujoco.MjModel, joint: int) -> bool:
    """Return whether the names of `joint`, its actuators or its body mark it as a gripper's."""
    actuator_names = [
        model.actuator(index).name
        for index in range(model.nactuator)
        if get_actuated_joint(model, index) == joint
    ]
    joint_name, body_name = model.joint(joint).name, model.body(model.jnt_bodyid[joint]).name
    is_named = any(map(_is_gripper_name, [joint_name, *actuator_names]))
    return is_named or bool(_MOVING_JAW_NAME.search(body_name))


def find_gripper_actuators(model: mujoco.MjModel, home: Floats) -> set[int]:
    """Return the actuators that use adhesion, move only fingers, or are named as grippers."""
    data = mujoco.MjData(model)
    data.qpos[:] = home
    mujoco.mj_kinematics(model, data)
    actuated_joints = [_list_actuated_joints(model, index) for index in range(model.nactuator)]
    hands = find_hands(model, data, [joint for joints in actuated_joints for joint in joints])
    is_finger = include_descendants(model, hands[model.body_parentid])[model.jnt_bodyid]
    grippers = set()
    for actuator, joints in enumerate(actuated_joints):
        kind = classify_actuator(model, actuator).kind
        # Repeating a velocity or a torque would spin a joint without a range, such as a wheel.
        is_bounded = kind == "position" or model.jnt_limited[joints].all()
        moves_fingers = bool(joints) and is_finger[joints].all()
        is_named = _has_gripper_name(model, actuator, joints)
        if kind == "adhesion" or (is_bounded and (moves_fingers or is_named)):
            grippers.add(actuator)
    return grippers


def _list_actuated_joints(model: mujoco.MjModel, actuator: int) -> list[int]:
    """For a spatial tendon, the joints that move some of its sites but not all of them."""
    joints = list(get_joint_coefficients(model, actuator))
    sites = model.wrap_objid[get_tendon_path(model, actuator, mujoco.mjtWrap.mjWRAP_SITE)]
    if joints or not sites.size:
        return joints
    chains = [set(list_ancestors(model, body)) for body in model.site_bodyid[sites].tolist()]
    bodies = set.union(*chains) - set.intersection(*chains)
    return [joint for joint, body in enumerate(model.jnt_bodyid.tolist()) if body in bodies]


def _has_gripper_name(model: mujoco.MjModel, actuator: int, joints: list[int]) -> bool:
    """Body names are ignored, because a body named `gripper` often holds the last wrist joint."""
    names = [model.actuator(actuator).name]
    if (tendon := get_target_tendon(model, actuator)) is not None:
        names.append(model.tendon(tendon).name)
    joint_names = [model.joint(joint).name for joint in joints]
    are_joints_named = bool(joints) and all(map(_is_gripper_name, joint_names))
    return are_joints_named or any(map(_is_gripper_name, names))


def _is_gripper_name(name: str) -> bool:
    return bool(_GRIPPER_NAME.search(name) and not _WRIST_NAME.search(name))
