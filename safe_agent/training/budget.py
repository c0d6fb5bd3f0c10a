"""The training budget of a run, across all resumptions: wall-clock minutes or environment steps."""

import math
import time

from safe_agent_deploy.core.errors import UserError

_EXIT_FRACTION, _MIN_EXIT_SECONDS, _MAX_EXIT_SECONDS = 0.015, 1.5, 5.0
"""Subtracted from a time budget for interpreter shutdown, which takes 2 s on a busy machine."""


class TrainingBudget:
    """Tracks progress toward `minutes` or `steps`.

    `start_time` is a `time.monotonic` reading. Each method's `reserved_seconds` is the time that
    the work after the last iteration needs.
    """

    def __init__(self, minutes: float | None, steps: int | None, start_time: float) -> None:
        if minutes is not None and steps is not None:
            raise UserError("give minutes or steps, not both")
        for name, value in [("minutes", minutes), ("steps", steps)]:
            if value is not None and not 0 < value < math.inf:
                raise UserError(f"{name} must be a positive number, got {value}")
        seconds = math.inf if minutes is None else 60 * minutes
        exit_seconds = min(max(_EXIT_FRACTION * seconds, _MIN_EXIT_SECONDS), _MAX_EXIT_SECONDS)
        self.max_seconds = seconds - exit_seconds
        self._max_steps = steps
        self._start_time = start_time
        self.previous_seconds = 0.0
        """Time that the run used before it was resumed."""

    @property
    def is_timed(self) -> bool:
        return self._max_steps is None

    @property
    def elapsed_seconds(self) -> float:
        return self.previous_seconds + time.monotonic() - self._start_time

    def is_exhausted(self, steps: int, reserved_seconds: float) -> bool:
        """Return whether training must stop after `steps` steps."""
        return self.get_progress(steps, reserved_seconds) >= 1

    def is_out_of_time(self, reserved_seconds: float) -> bool:
        """Return whether at most `reserved_seconds` remain. Always False for a step budget."""
        return self.elapsed_seconds + reserved_seconds >= self.max_seconds

    def get_progress(self, steps: int, reserved_seconds: float) -> float:
        """Return the fraction of the budget used after `steps`. It can exceed 1."""
        if self._max_steps is None:
            return self.elapsed_seconds / max(self.max_seconds - reserved_seconds, 1e-9)
        return steps / self._max_steps

    def estimate_remaining_seconds(self, steps: int, reserved_seconds: float) -> float:
        """Extrapolate the remaining time from the progress after `steps` steps."""
        return self.elapsed_seconds * max(1 / self.get_progress(steps, reserved_seconds) - 1, 0)
