"""Independent random streams from one seed, so evaluation never repeats a training episode."""

from enum import IntEnum

import numpy as np

from safe_agent_deploy.core.errors import UserError


class SeedPurpose(IntEnum):
    """The random streams. Changing a value changes the results of every seed."""

    LEARN = 0
    EXPLORE = 1
    TRAINING_EVALUATION = 2
    VALIDATION = 3
    EXPORT = 4
    CALIBRATE = 5
    EVALUATE = 6
    DRIVE = 7
    FIT = 8
    FALLBACK = 9


def derive_seed(seed: int, purpose: SeedPurpose) -> int:
    """Return the 32-bit seed of the stream for `purpose`."""
    if not 0 <= seed < 2**63:
        raise UserError(f"the seed must be from 0 to 2^63 - 1, got {seed}")
    return int(np.random.SeedSequence([purpose, seed]).generate_state(1)[0])
