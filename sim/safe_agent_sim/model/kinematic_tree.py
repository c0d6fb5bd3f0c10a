"""Queries on a model's kinematic tree: the robot's root, base joints, ranges and bounding boxes."""

from collections import Counter
from collections.abc import Sequence

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices, Mask
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.model.naming import FREE, HINGE, SLIDE
from safe_agent_sim.model.transmissions import get_actuated_joint


def find_root_body(model: mujoco.MjModel) -> int:
    """Return the top-level body whose subtree has the most actuators, then the most joints."""
    roots = model.body_rootid[model.jnt_bodyid]
    joints = [get_actuated_joint(model, index) for index in range(model.nactuator)]
    actuated = Counter(int(roots[joint]) for joint in joints if joint is not None)
    joint_counts: Counter[int] = Counter(roots.tolist())
    return max(joint_counts, key=lambda root: (actuated[root], joint_counts[root]), default=0)


def find_free_base_joint(model: mujoco.MjModel) -> int:
    """Return the free joint of the robot's root body, or raise `UserError`."""
    joint = int(model.body_jntadr[find_root_body(model)])
    if joint < 0 or model.jnt_type[joint] != FREE:
        raise UserError("the robot needs a free joint")
    return joint


def find_base_joints(model: mujoco.MjModel, actuated_joints: Sequence[int]) -> list[int]:
    """Return the unactuated joints that model the motion of the base, and so have no encoder."""
    is_top_level = model.body_parentid[model.jnt_bodyid] == 0
    has_multiple_joints = model.body_jntnum[model.jnt_bodyid] > 1
    is_base = is_top_level & (has_multiple_joints | (model.jnt_type == FREE))
    return [joint for joint in np.flatnonzero(is_base).tolist() if joint not in actuated_joints]


def get_joint_ranges(model: mujoco.MjModel, joints: Indices | list[int]) -> Floats:
    """Return the ranges [len(joints), 2] of scalar `joints`; infinite where unlimited."""
    return np.where(model.jnt_limited[joints, None], model.jnt_range[joints], [-np.inf, np.inf])


def is_outside_range(model: mujoco.MjModel, joint: int, position: float) -> bool:
    """Return whether `joint` is a limited hinge or slide whose range excludes `position`."""
    low, high = model.jnt_range[joint]
    is_limited = model.jnt_limited[joint] and model.jnt_type[joint] in (HINGE, SLIDE)
    return bool(is_limited and not low <= position <= high)


def compute_geom_bounds(model: mujoco.MjModel, data: mujoco.MjData) -> Floats:
    """Return the minimum and maximum corners of each geom's world-frame box, [2, ngeom, 3] in m."""
    rotations, boxes = data.geom_xmat.reshape(-1, 3, 3), model.geom_aabb
    centers = data.geom_xpos + np.einsum("gij,gj->gi", rotations, boxes[:, :3])
    half_sizes = np.einsum("gij,gj->gi", np.abs(rotations), boxes[:, 3:])
    half_sizes = np.minimum(half_sizes, model.geom_rbound[:, None])
    return np.array([centers - half_sizes, centers + half_sizes])


def compute_tree_bounds(model: mujoco.MjModel, data: mujoco.MjData, root: int) -> Floats:
    """Return the minimum and maximum corners of the box around `root`'s tree, [2, 3] in m."""
    is_finite = model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE
    is_in_tree = model.body_rootid[model.geom_bodyid] == root
    corners = compute_geom_bounds(model, data)[:, is_finite & is_in_tree]
    points = corners.reshape(-1, 3) if corners.size else data.xpos[root] + [[-0.1], [0.1]]
    return np.array([points.min(axis=0), points.max(axis=0)])


def include_descendants(model: mujoco.MjModel, bodies: Mask) -> Mask:
    """Return the mask `bodies`, [nbody], extended to the subtree of each."""
    subtrees = bodies.copy()
    for body in range(1, model.nbody):
        subtrees[body] |= subtrees[model.body_parentid[body]]
    return subtrees


def list_ancestors(model: mujoco.MjModel, body: int) -> list[int]:
    """Return the bodies from the top-level one down to `body`, inclusive."""
    chain = []
    while body:
        chain.append(body)
        body = int(model.body_parentid[body])
    return chain[::-1]
