"""Combines the latest message of each topic into one observation. Time is an argument."""

import math
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.ros.mapping import RobotMap
from safe_agent_deploy.ros.scans import get_scan_timing


class SensorReadings(NamedTuple):
    """The arguments for `Client.act`, and a description of each unusable topic."""

    channels: dict[str, ArrayLike]
    """NaN where a topic is stale or unreadable, so that the fallback can still use the others."""
    age: float
    costs: dict[str, float]
    problems: list[str]


class _ChannelSample(NamedTuple):
    values: ArrayLike
    arrival_time: float
    stamp: float
    scan_duration: float = 0.0
    """Seconds from a scan's stamp, which is that of its first ray, to its last ray."""
    scan_period: float = 0.0
    """Seconds between scans. A scan is current, with age 0, until the next one is due."""


def _measure_interval(previous: _ChannelSample | None, now: float, stamp: float) -> float:
    """Return the seconds since `previous`: by stamps, which have less jitter, or by arrival."""
    if previous is None:
        return 0.0
    return stamp - previous.stamp if stamp and previous.stamp else now - previous.arrival_time


class SensorBuffer:
    """Holds each channel's latest values, and the costs received since the last `read`."""

    def __init__(self, robot_map: RobotMap) -> None:
        self._robot_map = robot_map
        self._latest: dict[str, _ChannelSample] = {}
        self._read_errors: dict[str, str] = {}
        self._costs: dict[str, float] = {}

    def receive(self, topic: str, message: Any, now: float) -> None:
        """Store `message`, which arrived on `topic` at `now` (s, steady clock)."""
        map_file, header = self._robot_map.file, getattr(message, "header", None)
        stamp = header.stamp.sec + 1e-9 * header.stamp.nanosec if header else 0.0
        for name, entry in map_file.channels.items():
            latest = self._latest.get(name)
            # A driver that repeats its last message has read nothing new.
            if entry.topic != topic or (stamp and latest and stamp == latest.stamp):
                continue
            timing = 0.0, 0.0
            if entry.type == "LaserScan":
                timing = get_scan_timing(message, _measure_interval(latest, now, stamp))
            try:
                values = self._robot_map.readers[name](message)
                self._latest[name] = _ChannelSample(values, now, stamp, *timing)
                self._read_errors.pop(name, None)
            except UserError as error:
                # Several drivers may share /joint_states, each with joints of its own.
                self._read_errors[name] = str(error)
        for name in map_file.costs:
            if map_file.costs[name] == topic and message.data >= 0:
                self._costs[name] = self._costs.get(name, 0.0) + message.data

    def read(self, now: float, ros_time: float) -> SensorReadings:
        """Return the current observation, and clear the accumulated costs.

        Args:
            now: Seconds on a steady clock.
            ros_time: Seconds on the clock that stamps the messages.
        """
        channels: dict[str, ArrayLike] = {}
        max_age, problems, spec, map_file = 0.0, [], self._robot_map.spec, self._robot_map.file
        for channel in spec.channels:
            problem, latest = "no message received", self._latest.get(channel.name)
            if latest:
                elapsed = now - latest.arrival_time
                offset = ros_time - latest.stamp if latest.stamp and map_file.stamps else 0.0
                arrival_age = elapsed - latest.scan_period
                stamp_age = max(offset - latest.scan_duration - latest.scan_period, -offset)
                if (age := max(arrival_age, stamp_age)) <= spec.timing.max_age:
                    channels[channel.name], max_age = latest.values, max(max_age, age)
                    continue
                problem = f"stale: its last message arrived {elapsed:.3f} s ago"
                if arrival_age <= spec.timing.max_age:
                    problem = f"stale: its stamp is {offset:+.3f} s from now; check clock sync"
            channels[channel.name] = [math.nan] * len(channel.labels)
            problem = self._read_errors.get(channel.name, problem)
            problems.append(f"{map_file.channels[channel.name].topic}: {problem}")
        costs, self._costs = self._costs, {}
        return SensorReadings(channels, max_age, costs, list(dict.fromkeys(problems)))
