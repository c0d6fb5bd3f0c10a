"""The free joint of `physics.floating_base`, and a guess of whether a robot needs it."""

import re
from collections.abc import Iterable

import mujoco
import numpy as np

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.model.kinematic_tree import get_joint_ranges, list_ancestors
from safe_agent_sim.model.naming import FREE, HINGE, list_names, make_unique_name

_MAX_SPAN = 100
"""In rad. A hinge with a wider range is continuous, as converters from SDF write ±1e16."""
_LEG_NAME = re.compile(r"leg|foot(?!print)|thigh|knee|shin|shank|calf|ankle|tibia|femur", re.I)
_FINGER_NAME = re.compile(r"finger|thumb", re.I)
_WHEEL_NAME = re.compile(r"(?<!fly)wheel", re.I)
_PROPELLER_NAME = re.compile(r"propeller|prop(?![a-z])|(?<![a-z])rotor_?\d", re.I)
_AIRCRAFT_NAME = re.compile(r"drone|copter|(quad|hexa?|multi)_?rotor|flying|uav", re.I)


def add_free_joint(mj_spec: mujoco.MjSpec) -> None:
    """Add the free joint `root` to the top-level body with the most joints, unless it has one."""
    bodies = [body for body in mj_spec.worldbody.bodies if not body.mocap]
    if not bodies:
        raise UserError("physics.floating_base: the model has no body")
    root = max(bodies, key=lambda body: len(body.find_all("joint")))
    if any(joint.type == FREE for joint in root.find_all("joint")):
        return
    if root.joints:
        raise UserError(
            f"physics.floating_base: the joint {root.joints[0].name!r} attaches the robot's root "
            f"body {root.name!r} to the world"
        )
    name = make_unique_name("root", {joint.name for joint in mj_spec.joints})
    if not mj_spec.keys:
        root.add_freejoint(name=name)
        return
    original = mj_spec.compile()
    root.add_freejoint(name=name)
    for key in mj_spec.keys:
        key.qpos, key.qvel = [], []
    model = mj_spec.compile()
    start, dof_start = model.joint(name).qposadr[0], model.joint(name).dofadr[0]
    for key in mj_spec.keys:
        key.qpos = np.insert(original.key_qpos[key.id], start, model.qpos0[start : start + 7])
        key.qvel = np.insert(original.key_qvel[key.id], dof_start, np.zeros(6))


def is_mobile_robot(model: mujoco.MjModel) -> bool:
    """Guess from its geometry and names whether a fixed-base `model` has legs, wheels or rotors."""
    if not model.njnt:
        return True
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    link_names = {*list_names(model, "body"), *list_names(model, "site")}
    model_name = model.names.partition(b"\0")[0].decode(errors="replace")
    if _AIRCRAFT_NAME.search(model_name) or _count_matches(_PROPELLER_NAME, link_names) >= 3:
        return True

    # Each chain lists the joints from the base to a body that has no movable descendant.
    joints_by_body = {int(body): joint for joint, body in enumerate(model.jnt_bodyid)}
    paths = [
        [
            joints_by_body[ancestor]
            for ancestor in list_ancestors(model, body)
            if ancestor in joints_by_body
        ]
        for body in joints_by_body
    ]
    inner_joints = {joint for path in paths for joint in path[:-1]}
    chains = [path for path in paths if path[-1] not in inner_joints]
    body_names, joint_names = list_names(model, "body"), list_names(model, "joint")
    labels = [
        " ".join(f"{joint_names[joint]} {body_names[model.jnt_bodyid[joint]]}" for joint in chain)
        for chain in chains
    ]
    if _count_matches(_LEG_NAME, labels) >= 2 or _count_matches(_WHEEL_NAME, labels) >= 2:
        return True

    spans = np.ptp(get_joint_ranges(model, list(range(model.njnt))), axis=1)
    spinning = [
        chain[0]
        for chain in chains
        if len(chain) == 1 and model.jnt_type[chain[0]] == HINGE and spans[chain[0]] > _MAX_SPAN
    ]
    is_vertical = np.abs(data.xaxis[spinning, 2]) > 0.7
    wheel_count, rotor_count = (~is_vertical).sum(), is_vertical.sum()
    # Two limbs that point down may be the arms of a torso, so legs without such names need three.
    leg_roots = {
        chain[0]
        for chain, label in zip(chains, labels, strict=True)
        if len(chain) > 1 and not _FINGER_NAME.search(label) and _points_down(model, data, chain)
    }
    return bool(wheel_count >= 2 or rotor_count >= 3 or len(leg_roots) >= 3)


def _count_matches(pattern: re.Pattern[str], names: Iterable[str]) -> int:
    return sum(bool(pattern.search(name)) for name in names)


def _points_down(model: mujoco.MjModel, data: mujoco.MjData, chain: list[int]) -> bool:
    """Return whether the last link's center of mass is at least 17° below the first joint."""
    offset = data.xipos[model.jnt_bodyid[chain[-1]]] - data.xanchor[chain[0]]
    return bool(-offset[2] > 0.3 * np.linalg.norm(offset))
