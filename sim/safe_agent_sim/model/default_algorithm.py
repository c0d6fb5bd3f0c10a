"""The default training algorithm for each kind of robot."""

from typing import Literal

import mujoco
import numpy as np

from safe_agent_sim.model.kinematic_tree import find_base_joints, find_root_body, list_ancestors
from safe_agent_sim.model.naming import FREE, HINGE, SLIDE
from safe_agent_sim.model.transmissions import get_actuated_joint

RobotKind = Literal["fixed-base", "wheeled or planar", "legged, floating or flying"]
DEFAULT_ALGORITHMS: dict[RobotKind, str] = {
    "fixed-base": "pdo-ppo",
    "wheeled or planar": "pdo-td3",
    "legged, floating or flying": "pdo-ppo",
}
_MAX_WHEEL_ECCENTRICITY = 0.2
"""The distance from a wheel's axis to its center of mass, relative to its radius of gyration."""


def classify_robot(model: mujoco.MjModel) -> RobotKind:
    """Return the kind of the robot under `find_root_body`, from its base joints and wheels."""
    root = find_root_body(model)
    actuated = [get_actuated_joint(model, index) for index in range(model.nactuator)]
    joints = np.flatnonzero(model.body_rootid[model.jnt_bodyid] == root).tolist()
    passive = find_base_joints(model, [joint for joint in actuated if joint is not None])
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    is_slide = model.jnt_type == SLIDE
    is_vertical = np.abs(data.xaxis[:, 2]) > 0.5
    can_fall = (model.jnt_type == FREE) | (is_slide & is_vertical)
    if not can_fall[sorted({*joints} & {*passive})].any():
        is_planar = is_slide[model.jnt_bodyid == root].sum() >= 2
        return "wheeled or planar" if is_planar else "fixed-base"
    wheel_count = sum(_is_wheel(model, data, joint) for joint in joints)
    return "wheeled or planar" if wheel_count >= 2 else "legged, floating or flying"


def _is_wheel(model: mujoco.MjModel, data: mujoco.MjData, joint: int) -> bool:
    """A wheel is balanced on an unlimited horizontal hinge, with at most a steering joint above."""
    body, axis = model.jnt_bodyid[joint], data.xaxis[joint]
    if model.jnt_type[joint] != HINGE or model.jnt_limited[joint] or abs(axis[2]) > 0.5:
        return False
    links = list_ancestors(model, body)[1:]
    if not links or model.body_jntnum[links].sum() > 2:
        return False
    offset = np.linalg.norm(np.cross(data.subtree_com[body] - data.xanchor[joint], axis))
    dof = model.jnt_dofadr[joint]
    inertia = max(model.dof_M0[dof] - model.dof_armature[dof], 0)
    gyration = np.sqrt(inertia / model.body_subtreemass[body])
    return bool(offset <= _MAX_WHEEL_ECCENTRICITY * gyration)
