"""The node's command counts and latency statistics."""

import math
from collections import deque
from collections.abc import Iterable
from typing import get_args

import msgspec

from safe_agent_deploy.core.reason_codes import Source

_WINDOW_STEPS = 1000
"""The number of most recent steps over which percentiles are computed."""


class Percentiles(msgspec.Struct):
    """Latencies in seconds, or 0 before the first step."""

    median: float = 0.0
    p99: float = 0.0
    worst: float = 0.0

    @classmethod
    def from_samples(cls, seconds: Iterable[float]) -> "Percentiles":
        """Compute nearest-rank percentiles of `seconds`."""
        samples = sorted(seconds) or [0.0]
        ranks = (math.ceil(quantile * len(samples)) for quantile in (0.5, 0.99, 1))
        return cls(*(samples[rank - 1] for rank in ranks))

    def describe(self) -> str:
        """Format the percentiles in microseconds."""
        median, p99, worst = (f"{1e6 * value:,.0f} µs" for value in msgspec.structs.astuple(self))
        return f"median {median}, 99th percentile {p99}, worst {worst}"


class Diagnostics(msgspec.Struct):
    """The `diagnostics` field of a status, and the topic of that name."""

    commands: dict[Source, int]
    compute: Percentiles
    """From receiving an observation to sending the response."""
    round_trip: Percentiles
    missed: int
    """Missed deadlines. The lease owner reports this and `round_trip`."""
    dropped: int
    """Requests above the rate limit."""
    spent: dict[str, float]
    """For each constraint, the cost reported over the last `episode_steps` steps."""
    recorder: str
    warning: str = ""
    """A problem that does not stop the robot, such as a wrong call rate."""


class DiagnosticsCollector:
    """Accumulates the measurements for `Diagnostics`."""

    def __init__(self) -> None:
        self._command_counts: dict[Source, int] = dict.fromkeys(get_args(Source), 0)
        self.compute_times: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._round_trips: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._missed_count = self.dropped_count = 0
        self.recorder_status = "off"

    def record_command(self, source: Source, round_trip: float, missed: int) -> None:
        """Count one command, with the client's reported round trip (s) and missed deadlines."""
        self._command_counts[source] += 1
        if 0 < round_trip < 3600:
            self._round_trips.append(round_trip)
        if missed > 0:
            # `missed` is untrusted, and the total must remain encodable.
            self._missed_count = min(self._missed_count + missed, 2**53)

    def get_diagnostics(self, spent_costs: dict[str, float], warning: str = "") -> Diagnostics:
        """Return the current statistics, with each constraint's cost in the budget window."""
        compute = Percentiles.from_samples(self.compute_times)
        round_trip = Percentiles.from_samples(self._round_trips)
        commands = dict(self._command_counts)
        return Diagnostics(
            commands,
            compute,
            round_trip,
            self._missed_count,
            self.dropped_count,
            spent_costs,
            self.recorder_status,
            warning,
        )
