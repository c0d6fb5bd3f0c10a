"""Detection of a control loop that runs at a rate other than the policy's."""

import logging

_WINDOW_SIZE = 10
_WARN_RATIO, _CLEAR_RATIO = 1.25, 1.15
_log = logging.getLogger(__name__)


class CallRateMonitor:
    """Compares the median interval of each window with `period`, ignoring single pauses."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._intervals: list[float] = []
        self.warning = ""
        """Empty while the call rate matches the period."""

    def add_interval(self, elapsed: float) -> None:
        """Record the seconds between two calls, and update `warning` once per window."""
        self._intervals.append(elapsed)
        if len(self._intervals) == _WINDOW_SIZE:
            self._check_rate(sorted(self._intervals)[_WINDOW_SIZE // 2])
            self._intervals.clear()

    def _check_rate(self, interval: float) -> None:
        ratio = _CLEAR_RATIO if self.warning else _WARN_RATIO
        if self._period / ratio <= interval <= self._period * ratio:
            if self.warning:
                _log.info("the call rate matches the period again")
            self.warning = ""
            return
        is_new = not self.warning
        self.warning = (
            f"wrong call rate: act is called every {interval:.3g} s, and the policy's period is "
            f"{self._period:g} s; a simulation passes its own time step as elapsed="
        )
        if is_new:
            _log.warning("%s", self.warning)
