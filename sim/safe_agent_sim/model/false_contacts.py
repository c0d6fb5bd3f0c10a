"""Detection of contacts between links whose collision shapes overlap by design."""

from collections import Counter

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.model.kinematic_tree import find_root_body, get_joint_ranges, list_ancestors
from safe_agent_sim.model.naming import HINGE, SLIDE

_POSE_COUNT = 50
_MIN_OVERLAP_FRACTION = 0.9


def find_false_contacts(model: mujoco.MjModel) -> list[tuple[int, int]]:
    """Return the pairs of the robot's bodies that collide in MuJoCo but not on the real robot.

    They are the pairs that are one joint apart, which MuJoCo filters unless one is a fixed base;
    those two joints apart that overlap in the zero pose; and those that overlap in 90% of poses.
    """
    root, data = find_root_body(model), mujoco.MjData(model)
    is_in_robot = (model.body_rootid == root) & (np.arange(model.nbody) > 0)
    joints = np.flatnonzero(np.isin(model.jnt_type, [HINGE, SLIDE]))
    columns, (low, high) = model.jnt_qposadr[joints], get_joint_ranges(model, joints).T
    low, high = np.nan_to_num(low, neginf=-np.pi), np.nan_to_num(high, posinf=np.pi)

    def find_overlaps(positions: Floats) -> set[tuple[int, int]]:
        data.qpos[columns] = positions
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        geoms = data.contact.geom[(data.contact.geom >= 0).all(axis=1)]
        bodies = np.sort(model.geom_bodyid[geoms], axis=1)
        return set(map(tuple, bodies[is_in_robot[bodies].all(axis=1)].tolist()))

    zero = model.qpos0[columns]
    zero_pose = np.where((low <= zero) & (zero <= high), zero, (low + high) / 2)
    pairs = {pair for pair in find_overlaps(zero_pose) if _count_joints_between(model, *pair) <= 2}
    poses = np.random.default_rng(0).uniform(low, high, (_POSE_COUNT, len(joints)))
    counts = Counter(pair for pose in poses for pair in find_overlaps(pose))
    pairs |= {pair for pair in counts if counts[pair] >= _MIN_OVERLAP_FRACTION * _POSE_COUNT}
    bodies = np.flatnonzero(is_in_robot & (model.body_geomnum > 0)).tolist()
    pairs |= {
        (min(base, body), max(base, body))
        for base in bodies
        if model.body_weldid[base] == 0
        for body in bodies
        if _count_joints_between(model, base, body) == 1
    }
    return sorted(pairs)


def _count_joints_between(model: mujoco.MjModel, first: int, second: int) -> int:
    path = {*list_ancestors(model, first)} ^ {*list_ancestors(model, second)}
    return int(model.body_jntnum[list(path)].sum())
