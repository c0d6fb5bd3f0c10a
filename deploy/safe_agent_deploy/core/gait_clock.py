"""The gait clock's phase and its gate, which the runtime and the reward terms share."""

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask

ZERO_COMMAND_TOLERANCE = 1e-3
"""A command counts as zero if no value exceeds this magnitude, in m/s or rad/s."""


def compute_phases(times: Floats, frequency: float) -> Floats:
    """Return the phase in cycles, in [0, 1), at `times` in seconds and `frequency` in Hz."""
    # Rounding removes the error that a simulation's clock accumulates.
    return np.asarray(np.round(times * frequency, 7) % 1.0)


def is_command_nonzero(commands: Floats) -> Mask:
    """Return a mask [N] of the rows of `commands` [N, size] that request a motion."""
    return np.asarray((np.abs(commands) > ZERO_COMMAND_TOLERANCE).any(axis=1))
