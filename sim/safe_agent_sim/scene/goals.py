"""Fixed regions of space, and the goals and commands that are sampled for each episode."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from safe_agent_deploy.core.arrays import Floats, Indices, Mask
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_sim.common.schema import GoalConfig, TaskConfig, ZoneConfig
from safe_agent_sim.common.stateful import State
from safe_agent_sim.model.naming import get_by_name
from safe_agent_sim.scene.goal_shell import ShellSampler

_MAX_ATTEMPTS = 2000


class Zone:
    """A box or a sphere. A sphere is represented as a zero-size box with a corner radius."""

    def __init__(self, config: ZoneConfig) -> None:
        if config.low and config.high and not (config.centre or config.radius):
            low, high = _parse_bounds(config.low, config.high)
        elif config.centre and config.radius and not (config.low or config.high):
            low = high = np.array(config.centre)
        else:
            raise UserError(
                "give `low` and `high` for a box, or `centre` and `radius` for a sphere"
            )
        self.center, self.half_size = (low + high) / 2, (high - low) / 2
        self.radius = config.radius or 0.0

    def compute_signed_distance(self, points: Floats) -> Floats:
        """Return the distance in m from `points` [..., 3] to the surface; negative inside."""
        excess = np.abs(points - self.center) - self.half_size
        outside = np.sqrt(np.square(np.maximum(excess, 0)).sum(axis=-1))
        return np.asarray(outside + np.minimum(excess.max(axis=-1), 0) - self.radius)


class Goal:
    """A vector sampled uniformly from a box and its `shell`, outside the zones in `outside`."""

    def __init__(
        self, config: GoalConfig, zones: Mapping[str, Zone], num_envs: int, period: float
    ) -> None:
        self._low, self._high = _parse_bounds(config.low, config.high)
        size = len(self._low)
        self.labels = config.labels or (
            list("xyz")[:size] if size <= 3 else [*map(str, range(size))]
        )
        if len(set(self.labels)) != size or len(self.labels) != size:
            raise UserError(f"`labels` needs {size} different names")
        if config.outside and size != 3:
            raise UserError("`outside` requires a goal with 3 values")
        self._standing, self._axis_zero = config.standing or 0.0, config.axis_zero or 0.0
        if (self._standing or self._axis_zero) and (self._low.max() > 0 or self._high.min() < 0):
            raise UserError("`standing` and `axis_zero` need `low` <= 0 <= `high` in each value")
        self._excluded_zones = [get_by_name("zone", zones, name) for name in config.outside]
        self._clearance = config.clearance
        self._shell = ShellSampler(config.shell, self._low, self._high) if config.shell else None
        self.resample_steps = max(round(config.every / period), 1) if config.every else None
        self.values: Floats = np.zeros((num_envs, size))
        """Live view, [num_envs, size]."""

    def resample(self, env_indices: Indices, rng: np.random.Generator) -> None:
        """Resample `values` for `env_indices` by rejection sampling."""
        for _ in range(_MAX_ATTEMPTS):
            if self._shell:
                samples = self._shell.sample_points(len(env_indices), rng)
            else:
                samples = rng.uniform(self._low, self._high, (len(env_indices), len(self._low)))
            if self._standing or self._axis_zero:
                samples[self._sample_zero_mask(len(samples), rng)] = 0
            self.values[env_indices] = samples
            is_too_close = [
                zone.compute_signed_distance(samples) <= self._clearance
                for zone in self._excluded_zones
            ]
            env_indices = (
                env_indices[np.any(is_too_close, axis=0)] if is_too_close else env_indices[:0]
            )
            if not env_indices.size:
                return
        raise UserError("too little of its box is outside the zones in `outside`")

    def _sample_zero_mask(self, count: int, rng: np.random.Generator) -> Mask:
        """Return which values [count, size] to set to zero."""
        draws = rng.random((count, len(self._low))) * (self._low < self._high)
        # The largest draw is exempt, so that `standing` alone is the probability of all zeros.
        is_zero = draws < np.minimum(self._axis_zero, draws.max(axis=1, keepdims=True))
        return np.asarray(is_zero | (rng.random((count, 1)) < self._standing))


class GoalManager:
    """The zones and goals of a task file."""

    def __init__(self, config: TaskConfig, num_envs: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self.zones: dict[str, Zone] = {}
        self.by_name: dict[str, Goal] = {}
        for name, zone in config.zones.items():
            with error_context(f"zones.{name}"):
                self.zones[name] = Zone(zone)
        for name, goal in config.goals.items():
            with error_context(f"goals.{name}"):
                self.by_name[name] = Goal(goal, self.zones, num_envs, config.period)

    def resample(self, env_indices: Indices) -> None:
        """Resample every goal for `env_indices`."""
        for name, goal in self.by_name.items():
            with error_context(f"goals.{name}"):
                goal.resample(env_indices, self._rng)

    def resample_expired(self, elapsed_steps: Indices) -> None:
        """Resample the goals whose interval divides `elapsed_steps` [num_envs]."""
        for goal in self.by_name.values():
            if (
                goal.resample_steps
                and (env_indices := np.flatnonzero(elapsed_steps % goal.resample_steps == 0)).size
            ):
                goal.resample(env_indices, self._rng)

    def state_dict(self) -> State:
        return {name: goal.values for name, goal in self.by_name.items()}

    def load_state_dict(self, state: State) -> None:
        for name, goal in self.by_name.items():
            goal.values[...] = state[name]


def _parse_bounds(low: ArrayLike, high: ArrayLike) -> tuple[Floats, Floats]:
    lows, highs = np.array(low, float), np.array(high, float)
    if lows.shape != highs.shape or (lows > highs).any():
        raise UserError("`low` and `high` need equal lengths, with `low` <= `high` in each value")
    return lows, highs
