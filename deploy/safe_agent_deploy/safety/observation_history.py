"""The part of a policy's input that is not measured: last command, earlier readings, gait clock.

Simulation and deployment both build it here, so a robot sends only its measurements.
"""

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_deploy.core.gait_clock import compute_phases, is_command_nonzero
from safe_agent_deploy.core.spec import Spec

_ALL_ENVS = slice(None)


class ObservationHistory:
    """The history that `spec.memory` describes, for `num_envs` robots."""

    def __init__(self, spec: Spec, num_envs: int) -> None:
        self._has_previous_action = spec.memory.previous_action
        self._indices = np.array(spec.memory.indices, np.intp)
        self.readings = np.full(
            (num_envs, spec.memory.steps, len(self._indices)), np.nan, np.float32
        )
        """[N, steps, len(indices)], the newest reading first. NaN where there is none yet."""
        self._has_readings = bool(self.readings.size)
        self._clock, self._period = spec.memory.clock, spec.period
        self.clock_steps = np.zeros(num_envs, np.int64)
        """[N]: the steps since `restart`, if there is a gait clock."""

    def restart(self, env_indices: Indices | int) -> None:
        """Clear the history of `env_indices`, and set their gait clock to phase 0."""
        self.clear_history(env_indices)
        self.clock_steps[env_indices] = 0

    def clear_history(self, env_indices: Indices | slice | int = _ALL_ENVS) -> None:
        """Clear the history of `env_indices`. The next reading then fills all of its steps.

        The gait clock continues, so that one faulty reading does not interrupt a stride.
        """
        self.readings[env_indices] = np.nan

    def build_inputs(
        self,
        measurements: Floats,
        previous_actions: Floats,
        env_indices: Indices | slice = _ALL_ENVS,
    ) -> Floats:
        """Return the network's input [n, input_size], and advance the history by one reading.

        `measurements` [n, D] and `previous_actions` [n, A] have a row for each of `env_indices`.
        """
        if not (self._has_previous_action or self._has_readings or self._clock):
            return measurements
        parts = [measurements, previous_actions] if self._has_previous_action else [measurements]
        if self._has_readings:
            newest = measurements.take(self._indices, axis=1)[:, None]
            history = self.readings[env_indices]
            history = np.where(np.isnan(history), newest, history)
            parts.append(history.reshape(len(history), -1))
            self.readings[env_indices] = np.concatenate([newest, history[:, :-1]], axis=1)
        if clock := self._clock:
            phases = compute_phases(self.clock_steps[env_indices] * self._period, clock.frequency)
            is_running = is_command_nonzero(measurements.take(clock.command_indices, axis=1))
            angles = 2 * np.pi * phases[:, None]
            parts += [np.sin(angles) * is_running[:, None], np.cos(angles) * is_running[:, None]]
            self.clock_steps[env_indices] += 1
        return np.concatenate(parts, axis=1, dtype=np.float32)
