"""The ground under the robot."""

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.model.terrain_geometry import find_floors
from safe_agent_sim.physics.cpu_backend import Physics


class Ground:
    """The model's highest horizontal plane, or z = 0 if it has none. `Terrain` extends it."""

    def __init__(self, physics: Physics) -> None:
        self.level = max(find_floors(physics.model).values(), default=0.0)
        """The z of the floor, in m."""
        self.normals: Floats = np.tile([0.0, 0.0, 1.0], (physics.num_envs, 1))
        """The live unit normal [num_envs, 3] of the ground, without its bumps."""

    def compute_heights(self, points: Floats) -> Floats:
        """Return the ground's z [num_envs, ...] under `points` [num_envs, ..., 2 or 3], in m."""
        return np.full(points.shape[:-1], self.level)
