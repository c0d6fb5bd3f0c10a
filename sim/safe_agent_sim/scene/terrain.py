"""Each env's slope and bumps, and their curriculum.

An env's terrain is the shared geometry of `model/terrain_geometry.py`, on a mocap body with a
random tilt, heading and offset. It is unbounded: when the robot leaves the central tile, the body
moves by a whole tile, which leaves the surface under the robot unchanged.
"""

import math
from typing import ClassVar

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.schema import TerrainConfig
from safe_agent_sim.common.stateful import State, Stateful
from safe_agent_sim.model import terrain_geometry as geometry
from safe_agent_sim.model.task import Task
from safe_agent_sim.physics.cpu_backend import Physics
from safe_agent_sim.physics.rotations import (
    compute_axis_angle_quaternions,
    convert_to_matrices,
    multiply_quaternions,
)
from safe_agent_sim.scene.ground import Ground
from safe_agent_sim.scene.robot_placement import RobotPlacer

_HEIGHT_TOLERANCE = 0.002
"""The bound in m on the error of `Terrain.compute_heights`."""


class Terrain(Ground, Stateful):
    """The ground of a task with a `terrain` section."""

    STATE_KEYS: ClassVar = {
        "difficulty": "difficulty",
        "origins": "_origins",
        "rotations": "_rotations",
        "patches": "_patches",
    }

    def __init__(self, task: Task, physics: Physics, rng: np.random.Generator) -> None:
        super().__init__(physics)
        assert task.config.terrain
        self._config = config = task.config.terrain
        self._rng = rng
        self._slopes = np.radians(_parse_slopes(config))
        body = physics.model.body(geometry.TERRAIN_NAME)
        self.level = float(body.pos[2])
        self.difficulty = 1.0
        """The fraction of the full slope and bump height that the next episodes have."""
        self._mocap_positions = physics.get_state_field("mocap_pos")[:, body.mocapid[0]]
        self._mocap_quaternions = physics.get_state_field("mocap_quat")[:, body.mocapid[0]]
        self._placer = RobotPlacer(task, physics, config.bumps)
        self.base_positions = self._placer.base_positions
        """The live position of the robot's free joint, [num_envs, 3]."""
        self._origins = np.tile(body.pos, (physics.num_envs, 1))
        """The center of each env's patch at zero bump height, in the world frame."""
        self._rotations = np.tile(np.eye(3), (physics.num_envs, 1, 1))
        self._patches = np.full(physics.num_envs, len(geometry.AMPLITUDES) - 1)
        self._patch_centers = geometry.compute_patch_centers(config)
        self._cell_count = geometry.count_tile_cells(config)
        self._tile_size = self._cell_count * config.spacing
        self._triangles = _compute_triangle_planes(config.bumps * geometry.generate_tile(config))
        self._iteration_count = _count_iterations(config, float(self._slopes[1]))

    def set_curriculum_progress(self, progress: float) -> None:
        """Set `difficulty` for `progress`, the fraction of the training budget used."""
        duration = self._config.curriculum
        self.difficulty = min(progress / duration, 1.0) if duration else 1.0

    def resample(self, env_indices: Indices) -> None:
        """Sample the terrain of `env_indices`, and place their robots, already posed, on it."""
        low, high = self.difficulty * self._slopes
        slopes, bearings, headings, *offsets = self._rng.uniform(
            [low, 0, 0, -0.5, -0.5],
            [high, 2 * np.pi, 2 * np.pi, 0.5, 0.5],
            (len(env_indices), 5),
        ).T
        axes = np.column_stack([np.cos(bearings), np.sin(bearings), np.zeros(len(bearings))])
        quaternions = multiply_quaternions(
            compute_axis_angle_quaternions(axes, slopes),
            compute_axis_angle_quaternions(np.array([0.0, 0.0, 1.0]), headings),
        )
        origins = self.base_positions[env_indices]
        origins[:, 2] = self.level
        self._origins[env_indices] = origins
        self._patches[env_indices] = int(self.difficulty * (len(geometry.AMPLITUDES) - 1))
        self._set_orientations(env_indices, quaternions)
        self._shift_origins(env_indices, np.column_stack(offsets))
        self._placer.place_robots(
            env_indices, lambda points: self.compute_heights(points, env_indices)
        )

    def follow_robots(self) -> None:
        """Move each terrain by whole tiles, so that its robot is on the central one."""
        if not self._config.bumps:
            return
        offsets = self.base_positions - self._origins
        tiles = np.rint(
            np.einsum("ni,nij->nj", offsets, self._rotations[..., :2]) / self._tile_size
        )
        if tiles.any():
            env_indices = np.flatnonzero(tiles.any(axis=1) & np.isfinite(tiles).all(axis=1))
            self._shift_origins(env_indices, tiles[env_indices])

    def reflect_slopes(self) -> None:
        """Reflect each env's slope in the world's x-z plane. The bumps have no mirror image."""
        env_indices = np.arange(len(self._origins))
        self._origins[:, 1] *= -1
        self._set_orientations(env_indices, self._mocap_quaternions * [1, -1, 1, -1])
        self._shift_origins(env_indices, np.zeros((len(env_indices), 2)))

    def compute_heights(self, points: Floats, env_indices: Indices | slice = slice(None)) -> Floats:
        """As `Ground.compute_heights`, for `points` of the envs `env_indices`."""
        origins, rotations = self._origins[env_indices, None], self._rotations[env_indices]
        offsets = points[..., :2].reshape(len(origins), -1, 2) - origins[..., :2]
        # The vertical line through a point, in the terrain's frame: start + z · direction.
        starts, directions = offsets @ rotations[:, :2], rotations[:, 2:]
        amplitudes = geometry.AMPLITUDES[self._patches[env_indices], None]
        bump_heights = amplitudes * (self._config.bumps / 2)
        heights = (bump_heights - starts[..., 2]) / directions[..., 2]
        for _ in range(self._iteration_count):
            local_points = starts[..., :2] + heights[..., None] * directions[..., :2]
            bump_heights = amplitudes * self._interpolate_tile(local_points)
            heights = (bump_heights - starts[..., 2]) / directions[..., 2]
        return np.asarray(heights + origins[..., 2]).reshape(points.shape[:-1])

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.normals[...] = self._rotations[..., 2]

    def _set_orientations(self, env_indices: Indices, quaternions: Floats) -> None:
        self._mocap_quaternions[env_indices] = quaternions
        self._rotations[env_indices] = rotations = convert_to_matrices(quaternions)
        self.normals[env_indices] = rotations[..., 2]

    def _shift_origins(self, env_indices: Indices, tiles: Floats) -> None:
        """Move the terrains by `tiles` [len(env_indices), 2] along their own x and y axes."""
        rotations = self._rotations[env_indices]
        self._origins[env_indices] += self._tile_size * (rotations[..., :2] * tiles[:, None]).sum(2)
        patch_offsets = self._patch_centers[self._patches[env_indices], None] * rotations[..., 1]
        self._mocap_positions[env_indices] = self._origins[env_indices] - patch_offsets

    def _interpolate_tile(self, points: Floats) -> Floats:
        """Return the full bump height in m at `points` [..., 2], in m from a patch's center."""
        fractions, cells = np.modf(points / self._config.spacing % self._cell_count)
        u, v = fractions[..., 0], fractions[..., 1]
        indices = (cells @ [2, 2 * (self._cell_count + 1)]).astype(np.intp) + (v > u)
        # The points of a diverged simulation are NaN, and give an arbitrary index.
        planes = self._triangles.take(indices, axis=0, mode="clip")
        return np.asarray(planes[..., 0] + planes[..., 1] * u + planes[..., 2] * v)


def _parse_slopes(config: TerrainConfig) -> list[float]:
    bounds = config.slope if isinstance(config.slope, list) else [config.slope] * 2
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise UserError(f"terrain.slope: expected a number or [low, high], got {config.slope}")
    return bounds


def _compute_triangle_planes(tile: Floats) -> Floats:
    """Return (a, b, c) in height = a + b·u + c·v for each triangle, by row, column and v > u.

    MuJoCo splits a cell along u = v. There is an extra row and column, because a floating-point
    modulo can round up to its divisor.
    """
    nodes = np.pad(tile, (0, 2), mode="wrap")
    first, right, above, last = nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, :-1], nodes[1:, 1:]
    planes = [first, right - first, last - right, first, last - above, above - first]
    return np.stack(planes, axis=-1).reshape(-1, 3)


def _count_iterations(config: TerrainConfig, slope: float) -> int:
    """Return the fixed-point iterations that intersect a vertical line with the tilted bumps."""
    if not config.bumps:
        return 0
    contraction = math.tan(slope) * math.sqrt(2) * config.bumps / config.spacing
    count, error = 1, contraction * config.bumps / 2 / math.cos(slope)
    while error > _HEIGHT_TOLERANCE:
        count, error = count + 1, error * contraction
    return count
