"""The blend-in of the policy after arming, which prevents a step change in the command."""

from typing import ClassVar

import numpy as np

from safe_agent_deploy.core.arrays import Floats


class Blend:
    """Interpolates linearly, over `duration` seconds, from one robot's command at arming."""

    STATE_KEYS: ClassVar = {
        "_arming": "_arming_count",
        "_passed": "_elapsed_seconds",
        "_origin": "_start_action",
    }

    def __init__(self, duration: float, period: float) -> None:
        self._duration, self._period = duration, period
        self._arming_count = 0
        self._elapsed_seconds = 0.0
        self._start_action: list[float] = []

    def mix_action(
        self, arming_count: int, target: Floats, previous_action: Floats, elapsed: float
    ) -> Floats:
        """Advance the blend by `elapsed` seconds, and return the action [A] towards `target`.

        A new `arming_count` restarts the blend from `previous_action`.
        """
        if arming_count != self._arming_count:
            self._arming_count, self._elapsed_seconds = arming_count, 0.0
            self._start_action = previous_action.tolist()
        # Clamp `elapsed` to [0, period], so that the blend advances by at most one period per call.
        self._elapsed_seconds += min(elapsed, self._period) if elapsed > 0 else 0
        fraction = self._elapsed_seconds / self._duration
        if fraction >= 1:
            return target
        return fraction * target + (1 - fraction) * np.array(self._start_action)
