"""Sampling of position goals from the intersection of a box and a sector of a spherical shell."""

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.schema import ShellConfig

_CANDIDATE_COUNT, _RESERVE_CANDIDATE_COUNT = 32, 4096
_MIN_BOX_FRACTION = 0.01


def compute_spherical_coordinates(offsets: Floats, middle_azimuth: float) -> Floats:
    """Return the radius, azimuth and elevation [..., 3] of `offsets` [..., 3], in m and rad.

    The azimuth is counterclockwise from +x, and within π of `middle_azimuth`.
    """
    x, y, z = np.moveaxis(offsets, -1, 0)
    azimuth = middle_azimuth + np.angle((x + 1j * y) * np.exp(-1j * middle_azimuth))
    horizontal = np.hypot(x, y)
    return np.stack([np.hypot(horizontal, z), azimuth, np.arctan2(z, horizontal)], axis=-1)


class ShellSampler:
    """Samples uniformly from the part of the box [`low`, `high`] that lies in the shell."""

    def __init__(self, config: ShellConfig, low: Floats, high: Floats) -> None:
        if len(low) != 3:
            raise UserError("`shell` requires a goal with 3 values")
        self._low, self._high, self._center = low, high, np.array(config.centre)
        self._bounds = np.array([config.radius, config.azimuth, config.elevation]).T
        if not (self._bounds[0] < self._bounds[1]).all():
            raise UserError("`shell`: each range must be [low, high] with low below high")
        points = np.random.default_rng(0).uniform(low, high, (_RESERVE_CANDIDATE_COUNT, 3))
        self._reserve = points[self._contains(points)]
        if len(self._reserve) < _MIN_BOX_FRACTION * len(points):
            raise UserError(f"`shell` covers less than {_MIN_BOX_FRACTION:.0%} of the goal's box")

    def sample_points(self, count: int, rng: np.random.Generator) -> Floats:
        """Return points [count, 3]. The last candidate of each is known to be in the shell."""
        candidates = rng.uniform(self._low, self._high, (count, _CANDIDATE_COUNT, 3))
        candidates[:, -1] = self._reserve[rng.integers(len(self._reserve), size=count)]
        return candidates[np.arange(count), self._contains(candidates).argmax(axis=1)]

    def _contains(self, points: Floats) -> Mask:
        low, high = self._bounds
        coordinates = compute_spherical_coordinates(points - self._center, (low[1] + high[1]) / 2)
        return np.asarray(((low <= coordinates) & (coordinates <= high)).all(axis=-1))
