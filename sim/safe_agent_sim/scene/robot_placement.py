"""Placement of a posed robot on uneven ground, so that it just touches it."""

from collections.abc import Callable
from itertools import combinations

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.model.kinematic_tree import find_free_base_joint
from safe_agent_sim.model.soles import compute_support_points, find_collision_geoms
from safe_agent_sim.model.task import Task
from safe_agent_sim.physics.cpu_backend import Physics
from safe_agent_sim.physics.kinematics import BodyKinematics
from safe_agent_sim.physics.rotations import (
    compute_axis_angle_quaternions,
    convert_to_matrices,
    multiply_quaternions,
)

_TILTS, _BEARING_COUNT = np.radians([20, 45]), 8
"""The directions from the vertical in which a geom's outermost points are sampled."""
_POINT_SPACING = 0.025
"""In m. A geom's points are at least this far from the points added between them."""
_SOLE_BAND, _LOW_BAND = 0.05, 0.4
"""As fractions of the center of mass's height: the points that bear weight, or may touch."""
_MIN_SUPPORT_SPREAD = 0.25
"""The standard deviation of the soles' positions, relative to the center of mass's height, above
which a robot is tilted to match the ground. A biped is below it, and would topple."""


class RobotPlacer:
    """Tilts and lifts the base, using points on the lower surfaces of the collision geoms."""

    def __init__(self, task: Task, physics: Physics, bump_height: float) -> None:
        model = physics.model
        joint = find_free_base_joint(model)
        root, address = model.jnt_bodyid[joint], int(model.jnt_qposadr[joint])
        self.base_positions = physics.qpos[:, address : address + 3]
        """The live position of the robot's free joint, [num_envs, 3]."""
        self._base_quaternions = physics.qpos[:, address + 3 : address + 7]
        geoms = find_collision_geoms(model, model.body_rootid == root)
        if not geoms.size:
            raise UserError("terrain: the robot has no geom that can collide")
        data = mujoco.MjData(model)
        data.qpos[:] = task.robot.home
        bodies, offsets = _sample_lower_surfaces(model, data, geoms, address + 3)
        points = _transform_points(data.xpos[bodies], data.xmat[bodies], offsets)
        heights = points[:, 2] - points[:, 2].min()
        mass_height = max(data.subtree_com[root, 2] - points[:, 2].min(), 0)
        is_low = heights <= bump_height + _LOW_BAND * mass_height
        self._bodies, self._offsets = bodies[is_low], offsets[is_low]
        self._is_sole = heights[is_low] <= _SOLE_BAND * mass_height
        soles = points[is_low][self._is_sole, :2]
        min_variance = np.linalg.eigvalsh(np.cov(soles.T, bias=True))[0]
        self._is_tilted = min_variance > (_MIN_SUPPORT_SPREAD * mass_height) ** 2
        self._kinematics = BodyKinematics(physics)

    def place_robots(
        self, env_indices: Indices, compute_heights: Callable[[Floats], Floats]
    ) -> None:
        """`compute_heights` maps points [len(env_indices), n, 3] to the ground's z under them."""
        frames = self._kinematics.compute_frames(env_indices, self._bodies)
        points = _transform_points(*frames, self._offsets)
        if self._is_tilted:
            soles = points[:, self._is_sole]
            tilts = _fit_tilts(soles[..., :2], compute_heights(soles) - soles[..., 2])
            pivots = self.base_positions[env_indices, None]
            points = pivots + (points - pivots) @ convert_to_matrices(tilts).swapaxes(1, 2)
            self._base_quaternions[env_indices] = multiply_quaternions(
                tilts, self._base_quaternions[env_indices]
            )
        self.base_positions[env_indices, 2] += (compute_heights(points) - points[..., 2]).max(
            axis=1
        )


def _fit_tilts(positions: Floats, gaps: Floats) -> Floats:
    """Return the rotations [n, 4] that best equalize `gaps` [n, m] at `positions` [n, m, 2]."""
    centered = positions - positions.mean(axis=1, keepdims=True)
    transposed = centered.swapaxes(1, 2)
    moments = transposed @ centered + 1e-9 * np.eye(2)
    gradient_x, gradient_y = np.linalg.solve(moments, transposed @ gaps[..., None])[..., 0].T
    norms = np.maximum(np.hypot(gradient_x, gradient_y), 1e-12)
    axes = np.column_stack([gradient_y, -gradient_x, np.zeros(len(norms))]) / norms[:, None]
    return compute_axis_angle_quaternions(axes, np.arctan(norms))


def _transform_points(positions: Floats, rotations: Floats, offsets: Floats) -> Floats:
    """Map `offsets` [n, 3] from the frames `positions` [..., n, 3] and `rotations` [..., n, 9]."""
    matrices = rotations.reshape(*positions.shape, 3)
    return np.asarray(positions + np.einsum("...ij,...j->...i", matrices, offsets))


def _sample_lower_surfaces(
    model: mujoco.MjModel, data: mujoco.MjData, geoms: Indices, quaternion_address: int
) -> tuple[Indices, Floats]:
    """Return the bodies [n] and body-frame offsets [n, 3] of points on the underside of `geoms`.

    On return, `data` holds the kinematics of its initial `qpos`.
    """
    bearings = np.tile(np.linspace(0, 2 * np.pi, _BEARING_COUNT, endpoint=False), len(_TILTS))
    axes = np.column_stack([np.cos(bearings), np.sin(bearings), np.zeros(len(bearings))])
    tilts = compute_axis_angle_quaternions(axes, np.repeat(_TILTS, _BEARING_COUNT))
    quaternion = data.qpos[quaternion_address : quaternion_address + 4]
    extremes: dict[int, list[Floats]] = {geom: [] for geom in geoms.tolist()}
    for orientation in [*multiply_quaternions(tilts, quaternion), quaternion.copy()]:
        quaternion[:] = orientation
        mujoco.mj_kinematics(model, data)
        for geom, offsets in extremes.items():
            points = compute_support_points(model, data, np.array([geom]))
            body = model.geom_bodyid[geom]
            lowest = points[points[:, 2].argmin()]
            offsets.append((lowest - data.xpos[body]) @ data.xmat[body].reshape(3, 3))
    mujoco.mj_comPos(model, data)
    samples = [_add_midpoints(np.array(offsets)) for offsets in extremes.values()]
    bodies = np.repeat(model.geom_bodyid[geoms], [len(points) for points in samples])
    return bodies, np.vstack(samples)


def _add_midpoints(extremes: Floats) -> Floats:
    """Add points inside a convex geom, since a bump can touch a flat sole between its corners."""
    points = np.unique(extremes.round(9), axis=0)
    for first, second in combinations(points, 2):
        midpoint = (first + second) / 2
        if np.square(points - midpoint).sum(axis=1).min() > _POINT_SPACING**2:
            points = np.vstack([points, midpoint])
    return points
