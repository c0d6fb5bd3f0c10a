"""Whether a robot's parts can touch each other, and collision masks that skip those pairs."""

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from safe_agent_deploy.core.arrays import Indices, Mask
from safe_agent_sim.model.builder import RobotModel
from safe_agent_sim.model.control_laws import classify_actuator
from safe_agent_sim.model.kinematic_tree import find_root_body, get_joint_ranges
from safe_agent_sim.model.naming import BALL, FREE
from safe_agent_sim.model.transmissions import get_joint_coefficients

_POSE_COUNT, _OBSTACLE_OFFSET = 1024, 1000.0
_Object = mujoco.mjtObj


def can_skip_self_collisions(model: mujoco.MjModel, robot: RobotModel) -> bool:
    """Return whether `model` tests pairs of robot geoms that never touch and that no sensor names.

    `model` is that of `robot`, with the sensors that terms have added.
    """
    is_robot = _select_robot_bodies(model)
    is_robot_geom = is_robot[model.geom_bodyid]
    masks = compute_collision_masks(model)
    before = _match_geoms(model.geom_contype, model.geom_conaffinity)
    after = _match_geoms(np.asarray(masks["geom_contype"]), np.asarray(masks["geom_conaffinity"]))
    is_internal = is_robot_geom[:, None] & is_robot_geom
    is_articulated = (
        model.body_weldid[model.geom_bodyid, None] != model.body_weldid[model.geom_bodyid]
    )
    return bool(
        not model.nflex
        and (before & is_internal & is_articulated).any()
        and (after == before)[~is_internal].all()
        and not _has_self_contact_sensor(model, is_robot)
        and not _finds_self_contact(model, robot, is_robot)
    )


def compute_collision_masks(model: mujoco.MjModel) -> dict[str, ArrayLike]:
    """Return `contype` and `conaffinity` fields under which no two robot geoms match."""
    is_robot, fields = _select_robot_bodies(model), dict[str, ArrayLike]()
    for kind, mask in [("body", is_robot), ("geom", is_robot[model.geom_bodyid])]:
        contypes, affinities = (
            getattr(model, f"{kind}_contype"),
            getattr(model, f"{kind}_conaffinity"),
        )
        fields[f"{kind}_contype"] = np.where(mask, contypes | affinities, contypes)
        fields[f"{kind}_conaffinity"] = np.where(mask, 0, affinities)
    return fields


def _select_robot_bodies(model: mujoco.MjModel) -> Mask:
    return np.asarray(model.body_rootid == find_root_body(model))


def _match_geoms(contypes: Indices, affinities: Indices) -> Mask:
    """Return the pairs [ngeom, ngeom] that pass MuJoCo's bitmask filter."""
    matches = (contypes[:, None] & affinities) != 0
    return np.asarray(matches | matches.T)


def _has_self_contact_sensor(model: mujoco.MjModel, is_robot: Mask) -> bool:
    masks = {
        int(_Object.mjOBJ_BODY): is_robot,
        int(_Object.mjOBJ_XBODY): is_robot,
        int(_Object.mjOBJ_GEOM): is_robot[model.geom_bodyid],
    }

    def is_robot_part(object_type: int, index: int) -> bool:
        return object_type in masks and bool(masks[object_type][index])

    return any(
        is_robot_part(model.sensor_objtype[sensor], model.sensor_objid[sensor])
        and is_robot_part(model.sensor_reftype[sensor], model.sensor_refid[sensor])
        for sensor in np.flatnonzero(model.sensor_type == mujoco.mjtSensor.mjSENS_CONTACT)
    )


def _finds_self_contact(model: mujoco.MjModel, robot: RobotModel, is_robot: Mask) -> bool:
    """Sample every joint that is not held at the home pose over its whole range."""
    is_movable = is_robot[model.jnt_bodyid] & (model.jnt_type != FREE)
    joints = np.flatnonzero(is_movable & ~_select_held_joints(model, robot))
    if (model.jnt_type[joints] == BALL).any():
        return True
    low, high = np.nan_to_num(get_joint_ranges(model, joints), neginf=-np.pi, posinf=np.pi).T
    data, is_robot_geom = mujoco.MjData(model), is_robot[model.geom_bodyid]
    data.qpos[:] = robot.home
    # Obstacles are mocap bodies that overlap the robot until a reset, which slows the narrow phase.
    data.mocap_pos[:, 2] += _OBSTACLE_OFFSET
    for positions in np.random.default_rng(0).uniform(low, high, (_POSE_COUNT, len(joints))):
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        if is_robot_geom[data.contact.geom].all(axis=1).any():
            return True
        data.qpos[model.jnt_qposadr[joints]] = positions
    return False


def _select_held_joints(model: mujoco.MjModel, robot: RobotModel) -> Mask:
    """Return a mask [njnt] of the uncommanded joints that a spring or a servo holds."""
    policy_actuators = {info.actuator for info in robot.actuators.values()}
    is_held, is_commanded = model.jnt_stiffness > 0, np.zeros(model.njnt, bool)
    for actuator in range(model.nactuator):
        joints = list(get_joint_coefficients(model, actuator))
        if actuator in policy_actuators:
            # A site or a spatial tendon may move any joint.
            is_commanded[joints or slice(None)] = True
        elif classify_actuator(model, actuator).kind == "position":
            is_held[joints] = True
    is_coupling = (model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & (model.eq_obj2id >= 0)
    pairs = np.column_stack([model.eq_obj1id, model.eq_obj2id])[
        is_coupling & (model.eq_active0 > 0)
    ]
    for mask in (is_held, is_commanded):
        for _ in pairs:
            mask[pairs[mask[pairs].any(axis=1)]] = True
    return np.asarray(is_held & ~is_commanded)
