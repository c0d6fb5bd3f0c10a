"""`physics.locked_joints`: replacement of hinge and slide joints by rigid connections."""

from collections.abc import Iterator, Mapping

import mujoco
import numpy as np

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.name_patterns import expand_mapping
from safe_agent_sim.model.actuators import list_actuator_names
from safe_agent_sim.model.kinematic_tree import is_outside_range
from safe_agent_sim.model.naming import (
    FREE,
    HINGE,
    SLIDE,
    find_index,
    list_names,
    list_scalar_joint_names,
)
from safe_agent_sim.model.plugins import remove_plugin
from safe_agent_sim.model.transmissions import get_target_joint, get_target_tendon

_JOINT, _TENDON, _ACTUATOR = (
    int(getattr(mujoco.mjtObj, f"mjOBJ_{name}")) for name in ("JOINT", "TENDON", "ACTUATOR")
)


def lock_joints(
    mj_spec: mujoco.MjSpec, model: mujoco.MjModel, positions: Mapping[str, float]
) -> None:
    """Fix joints at `positions`, in rad or m, and delete the elements that refer to them.

    The bodies keep their mass and their geoms. `model` must be compiled from `mj_spec`.
    """
    data, joints = mujoco.MjData(model), set()
    positions = expand_mapping(
        "joint", positions, list_names(model, "joint"), list_scalar_joint_names(model)
    )
    for name, position in positions.items():
        joints.add(joint := find_index(model, "joint", name))
        if model.jnt_type[joint] not in (HINGE, SLIDE):
            raise UserError(f"{name!r} is not a hinge or slide joint")
        if is_outside_range(model, joint, position):
            low, high = model.jnt_range[joint]
            raise UserError(f"{name}: {position:g} is outside its range, [{low:g}, {high:g}]")
        data.qpos[model.jnt_qposadr[joint]] = position
    mujoco.mj_kinematics(model, data)

    bodies, joint_specs = mj_spec.bodies, {joint.id: joint for joint in mj_spec.joints}
    for joint in joints:
        body = int(model.jnt_bodyid[joint])
        is_moved = positions[joint_specs[joint].name] != model.qpos0[model.jnt_qposadr[joint]]
        # Moving the body's frame would also move the axes of the joints that precede this one.
        if is_moved and not joints.issuperset(range(model.body_jntadr[body], joint)):
            raise UserError(
                f"{joint_specs[joint].name!r} follows an unlocked joint of the same body, "
                "so it can be locked only at its reference position"
            )
        if is_moved:
            _set_body_pose(bodies[body], data, body, int(model.body_parentid[body]))
    _remove_base_gravity_compensation(bodies, model, joints)

    # Deleting an actuator changes the indices from which unnamed ones get their names.
    for actuator, name in zip(mj_spec.actuators, list_actuator_names(model), strict=True):
        actuator.name = name
    for element in [*_find_dependents(mj_spec, model, joints), *mj_spec.keys]:
        if isinstance(element, mujoco.MjsActuator) and element.plugin.active:
            remove_plugin(mj_spec, element)
        mj_spec.delete(element)
    for joint in joints:
        mj_spec.delete(joint_specs[joint])


def _set_body_pose(body_spec: mujoco.MjsBody, data: mujoco.MjData, body: int, parent: int) -> None:
    """Set the body's pose in its parent to the one in `data`."""
    position, quaternion = np.zeros(3), np.zeros(4)
    mujoco.mju_negPose(position, quaternion, data.xpos[parent], data.xquat[parent])
    mujoco.mju_mulPose(
        body_spec.pos, body_spec.quat, position, quaternion, data.xpos[body], data.xquat[body]
    )
    body_spec.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
    if body_spec.frame is not None:
        body_spec.set_frame(body_spec.parent.add_frame())


def _remove_base_gravity_compensation(
    bodies: list[mujoco.MjsBody], model: mujoco.MjModel, locked_joints: set[int]
) -> None:
    """`gravcomp` is an external force, so it would lighten the free base that a link joins."""
    is_part_of_base = np.isin(np.arange(model.nbody), model.jnt_bodyid[model.jnt_type == FREE])
    for body in range(1, model.nbody):
        joints = np.flatnonzero(model.jnt_bodyid == body).tolist()
        if is_part_of_base[model.body_parentid[body]] and locked_joints.issuperset(joints):
            is_part_of_base[body], bodies[body].gravcomp = True, 0


def _find_dependents(
    mj_spec: mujoco.MjSpec, model: mujoco.MjModel, joints: set[int]
) -> Iterator[mujoco.MjsSensor | mujoco.MjsEquality | mujoco.MjsActuator | mujoco.MjsTendon]:
    """Yield the elements that refer to `joints`, each before those that it refers to."""
    tendons = set()
    for tendon, name in enumerate(list_names(model, "tendon")):
        wraps = model.tendon_adr[tendon] + np.arange(model.tendon_num[tendon])
        is_joint = model.wrap_type[wraps] == int(mujoco.mjtWrap.mjWRAP_JOINT)
        path = set(model.wrap_objid[wraps[is_joint]].tolist())
        if path & joints:
            tendons.add(tendon)
            if not path <= joints:
                raise UserError(f"lock all joints of the tendon {name!r}, or none")
    actuators = {
        index
        for index in range(model.nactuator)
        if get_target_joint(model, index) in joints or get_target_tendon(model, index) in tendons
    }
    deleted = {_JOINT: joints, _TENDON: tendons, _ACTUATOR: actuators}
    for index, sensor in enumerate(mj_spec.sensors):
        if model.sensor_objid[index] in deleted.get(int(model.sensor_objtype[index]), ()):
            yield sensor
    coupled = {int(mujoco.mjtEq.mjEQ_JOINT): joints, int(mujoco.mjtEq.mjEQ_TENDON): tendons}
    for index, equality in enumerate(mj_spec.equalities):
        operands = {int(model.eq_obj1id[index]), int(model.eq_obj2id[index])} - {-1}
        if locked_operands := operands & coupled.get(int(model.eq_type[index]), set()):
            if locked_operands != operands:
                raise UserError(
                    f"an <equality> couples {equality.name1!r} and {equality.name2!r}; "
                    "lock both, or neither"
                )
            yield equality
    yield from (mj_spec.actuators[index] for index in actuators)
    yield from (mj_spec.tendons[index] for index in tendons)
