"""Detection of readings that stay constant while the commands imply motion.

An actuator's *drive* is its command minus the command that applies no force. A constant reading
is not sufficient: a robot may be at rest, also under a load that needs a constant drive. So a drive
must exceed its deadband, with one further sign of motion: it has changed since the reading last
did, a velocity reading is not zero, or it is at a level at which the robot cannot rest.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.reason_codes import Fault, ReasonCode
from safe_agent_deploy.core.spec import Channel, Spec
from safe_agent_deploy.safety.servos import find_servos

SAMPLE_SECONDS = 0.1
_TIMEOUT_SECONDS = 0.35
"""With the sampling interval, a fault is raised within 0.5 s."""
_JITTER_PERIODS = 0.25
"""A call that is this early still takes the sample that is due."""
_MIN_SPEED = 0.1
"""In m/s or rad/s."""
# Drive thresholds, as fractions of half of an actuator's range.
_DEADBAND, _SATURATION, _LEVEL_WITHOUT_VELOCITY = 0.1, 0.9, 0.25
_PARTIAL_SCALE = 2.5
"""Deadband factor for one joint or a tool: either can be at rest while the robot moves slowly."""
_ABRUPT_SCALE = 0.25
"""Deadband factor for a group that became constant abruptly."""
_ABRUPT_FRACTION, _MAX_INTERVAL_WIDTH = 0.005, 2.0
"""A stop is abrupt if a value last changed by this fraction of its interval's capped width."""
_MAX_TIMEOUT_FRACTION = 0.6
"""The most that one sample adds to a duration, so that one late call cannot cause a fault."""
_POSITION_UNITS = {"m", "rad", "closeness"}
_UNBOUNDED = (-math.inf, math.inf)


class _Group(NamedTuple):
    """Values that count as frozen if all of them are constant."""

    name: str
    value_indices: Sequence[int]
    intervals: Sequence[tuple[float, float] | None]
    """As `Channel.varying`. At least one value must be inside its interval."""
    actuator_indices: Sequence[int]
    speed_indices: Sequence[int]
    deadband_scale: float = 1.0
    is_velocity: bool = False
    """A velocity is constant in steady motion, so only a change of drive implies its change."""
    is_joint: bool = False


class DriveLevels:
    """Computes each actuator's drive, and holds its thresholds [A] in command units."""

    def __init__(self, spec: Spec) -> None:
        actuators, servos = spec.actuators, find_servos(spec)
        half_ranges = np.array(spec.action_ranges) / 2
        has_velocity = any(map(_is_velocity, spec.channels))
        self.deadbands = _DEADBAND * half_ranges
        self.levels = (_SATURATION if has_velocity else _LEVEL_WITHOUT_VELOCITY) * half_ranges
        """The drive above which the robot cannot be at rest."""
        self._offsets = np.array(spec.fallback.rest)
        self._gains, self._indices = np.zeros(len(actuators)), np.zeros(len(actuators), np.intp)
        for index, actuator in enumerate(actuators):
            if actuator.is_gripper:
                self.deadbands[index] = self.levels[index] = math.inf
            elif actuator.kind == "velocity":
                self.levels[index] = self.deadbands[index]
            elif actuator.kind == "position":
                self.levels[index] = math.inf
        for index, position_index, gain, _, tolerance in servos:
            max_offset = actuators[index].reach or math.inf
            max_error = actuators[index].max_error or math.inf
            self._offsets[index], self._gains[index], self._indices[index] = 0, gain, position_index
            self.deadbands[index] = min(abs(gain) * tolerance, max_offset / 5)
            self.levels[index] = _SATURATION * min(max_offset, max_error)

    def compute_drives(self, observations: Floats, commands: Floats) -> Floats:
        """Return [..., A]: a servo's position error, or else the offset from `fallback.rest`."""
        neutral = self._offsets + self._gains * observations[..., self._indices]
        return np.asarray(commands - neutral)


class FrozenReadingDetector:
    """Samples the observations of `num_envs` robots every `SAMPLE_SECONDS`.

    A group is *suspect* at a sample if it is constant although the commands imply a change, and
    *frozen* once it has been suspect for the timeout. Its *onset* is the sample at which it became
    constant. Shapes use N robots, D observed values, A actuators and G groups.
    """

    def __init__(self, spec: Spec, num_envs: int) -> None:
        self._period, self._drive_levels = spec.period, DriveLevels(spec)
        self._sample_interval = (get_sample_stride(spec) - _JITTER_PERIODS) * spec.period
        self._timeout = max(_TIMEOUT_SECONDS, 1.5 * spec.timing.max_age)
        self._init_groups(spec)
        self._init_state(spec, num_envs)
        self._changing_pattern = b""
        """The last sample's mask of changed values if every group changed, to skip the check."""

    def _init_groups(self, spec: Spec) -> None:
        groups, value_count = list(_list_groups(spec)), len(spec.labels)
        self.group_names = [group.name for group in groups]
        # [D, G] indicator matrices: `mask @ matrix` counts each group's true values.
        self._members, self._speed_members = np.zeros((2, value_count, len(groups)), np.float32)
        self._low, self._high = np.full((2, len(groups), value_count), np.nan, np.float32)
        self._deadbands = np.full((len(groups), len(spec.actuators)), math.inf)
        for index, group in enumerate(groups):
            self._members[group.value_indices, index] = 1
            self._speed_members[group.speed_indices, index] = 1
            for value_index, interval in zip(group.value_indices, group.intervals, strict=True):
                if interval:
                    self._low[index, value_index], self._high[index, value_index] = interval
            actuators = group.actuator_indices
            self._deadbands[index, actuators] = self._drive_levels.deadbands[actuators]
        self._is_velocity = np.array([group.is_velocity for group in groups], bool)[:, None]
        pairs = [
            (group.value_indices[0], index)
            for group in groups
            if group.is_joint
            for index in group.speed_indices
        ]
        self._joint_indices = np.array(pairs, np.intp).reshape(-1, 2).T
        """The position and velocity indices of each servo's joint."""
        self._gradual_scales = np.array([group.deadband_scale for group in groups])
        widths = np.minimum(self._high - self._low, _MAX_INTERVAL_WIDTH)
        self._abrupt_changes = _ABRUPT_FRACTION * widths

    def _init_state(self, spec: Spec, num_envs: int) -> None:
        """Allocate all mutable state as views of `state`, in the order that snapshots store."""
        value_count, actuator_count = len(spec.labels), len(spec.actuators)
        group_count = len(self.group_names)
        group_size = group_count * (actuator_count + 3)
        size = 2 + num_envs * (actuator_count + 2 * value_count + group_size)
        self.state = np.full(size, np.nan, np.float32)
        self.state[:2] = 0
        # The seconds since the last sample, and 1 if a group was suspect at that sample.
        # A memoryview reads and writes scalars several times faster than an array.
        self._scalars = self.state[:2].data.cast("B").cast("f")
        unallocated = self.state[2:]

        def allocate(*shape: int) -> Floats:
            nonlocal unallocated
            view, unallocated = np.split(unallocated, [num_envs * math.prod(shape)])
            return view.reshape(num_envs, *shape)

        self._last_commands = allocate(actuator_count)
        self._last_sample, self._earlier_sample = allocate(value_count), allocate(value_count)
        # The rest is per group, and NaN while the group changes.
        self._group_state = unallocated
        self._onset_drives = allocate(group_count, actuator_count)
        self._onset_speeds, self._onset_scales = allocate(group_count), allocate(group_count)
        self._durations = allocate(group_count)

    def restart(self, env_index: int, observation: Floats, command: Floats) -> None:
        """Clear one robot's state. `command` [A] was in effect when `observation` [D] was read."""
        self._last_sample[env_index] = self._earlier_sample[env_index] = observation
        self._last_commands[env_index] = command
        for array in (self._onset_drives, self._onset_speeds, self._onset_scales, self._durations):
            array[env_index] = np.nan

    def update(self, observations: Floats, commands: Floats, elapsed: float) -> dict[int, Fault]:
        """Process one control step.

        Args:
            observations: [N, D].
            commands: [N, A], those in effect when `observations` were read.
            elapsed: Seconds since the last call. A value that is not positive counts as a period.

        Returns:
            A latching fault for each robot with a frozen group, by index.
        """
        scalars = self._scalars
        seconds = scalars[0] + (elapsed if elapsed > 0 else self._period)
        if seconds < self._sample_interval:
            scalars[0] = seconds
            if scalars[1]:
                # A value that oscillates at the sampling rate is not constant.
                self._durations[(observations != self._last_sample) @ self._members > 0] = np.nan
            return {}
        scalars[0] = scalars[1] = 0.0
        has_changed, faults = observations != self._last_sample, {}
        pattern = has_changed.tobytes()
        if pattern != self._changing_pattern:
            is_constant = has_changed @ self._members == 0
            if is_constant.any():
                self._changing_pattern = b""
                faults = self._check_constant_groups(observations, commands, is_constant, seconds)
            else:
                self._changing_pattern = pattern
                self._group_state.fill(np.nan)
        self._earlier_sample[...] = self._last_sample
        self._last_sample[...] = observations
        self._last_commands[...] = commands
        return faults

    def get_frozen_groups(self) -> set[str]:
        """Return the names of the groups that are frozen in any robot."""
        is_frozen = (self._durations >= self._timeout).any(axis=0)
        return {self.group_names[index] for index in np.flatnonzero(is_frozen)}

    def _check_constant_groups(
        self, observations: Floats, commands: Floats, is_constant: Mask, seconds: float
    ) -> dict[int, Fault]:
        """Add `seconds` to the duration of each suspect group, and return the faults."""
        with np.errstate(invalid="ignore", over="ignore"):
            values = observations[:, None]
            is_inside = ((values > self._low) & (values < self._high)).any(axis=2)
            # Values saturate at their bounds. Below them, as in a scan of zeros, they are invalid.
            is_constant &= is_inside | ~(values >= self._low).any(axis=2)
            speed_counts = (np.abs(observations) > _MIN_SPEED) @ self._speed_members
            self._record_onsets(is_constant, speed_counts)
            is_suspect = self._find_suspects(observations, commands, speed_counts)
            is_suspect |= is_constant & self._find_contradicted_velocities(observations, seconds)
        increment = min(seconds, _MAX_TIMEOUT_FRACTION * self._timeout)
        self._durations[:] = (np.fmax(self._durations, 0) + increment) * is_suspect
        self._scalars[1] = float(is_suspect.any())
        # Reversed, so that a robot's first group overwrites its later ones.
        frozen = np.argwhere(self._durations >= self._timeout)[::-1].tolist()
        return {env_index: self._make_fault(group_index) for env_index, group_index in frozen}

    def _record_onsets(self, is_constant: Mask, speed_counts: Floats) -> None:
        """Set the onset values of newly constant groups, and clear those of changing groups."""
        last_changes = np.abs(self._last_sample - self._earlier_sample)
        is_abrupt = (last_changes[:, None] > self._abrupt_changes).any(axis=2)
        # Noise changes every value at every sample; quantized values come to rest one by one.
        sizes = self._members.sum(axis=0)
        is_abrupt |= ((last_changes > 0) @ self._members == sizes) & (sizes > 2)
        drives = self._drive_levels.compute_drives(self._last_sample, self._last_commands)
        for onset, value in [
            (self._onset_drives, drives[:, None]),
            (self._onset_speeds, speed_counts),
            (self._onset_scales, np.where(is_abrupt, _ABRUPT_SCALE, self._gradual_scales)),
        ]:
            np.copyto(onset, value, where=np.isnan(onset), casting="same_kind")
            onset[~is_constant] = np.nan

    def _find_suspects(self, observations: Floats, commands: Floats, speed_counts: Floats) -> Mask:
        """Return a mask [N, G]. A changing group has NaN onsets, which fail every comparison."""
        drives = self._drive_levels.compute_drives(observations, commands)[:, None]
        # Each of these is [N, G, A], or broadcasts to it.
        deadbands = self._onset_scales[..., None] * self._deadbands
        magnitudes, changes = np.abs(drives), np.abs(drives - self._onset_drives)
        has_speed = (speed_counts + self._onset_speeds > 0)[..., None]
        has_drive_changed = changes > np.maximum(deadbands, self._deadbands)
        cannot_rest = magnitudes > self._drive_levels.levels

        implies_motion = (magnitudes > deadbands) & (has_speed | has_drive_changed | cannot_rest)
        implies_acceleration = has_drive_changed | (has_speed & (changes > deadbands))
        implies_change = np.where(self._is_velocity, implies_acceleration, implies_motion)
        return np.asarray(implies_change.any(axis=2))

    def _find_contradicted_velocities(self, observations: Floats, seconds: float) -> Mask:
        """Return a mask [N, G] of the groups with a velocity that its position contradicts."""
        positions, velocities = self._joint_indices
        rates = (observations[:, positions] - self._last_sample[:, positions]) / seconds
        is_contradicted = np.abs(rates - observations[:, velocities]) > 2 * _MIN_SPEED
        return np.asarray(is_contradicted @ self._members[velocities] > 0) & self._is_velocity[:, 0]

    def _make_fault(self, group_index: int) -> Fault:
        name = self.group_names[group_index]
        detail = f"{name} has not changed in {self._timeout:g} s while the commands imply motion"
        return Fault(ReasonCode.FROZEN, detail, latches=True)


def get_sample_stride(spec: Spec) -> int:
    """Return the number of control periods between two samples."""
    return max(math.floor(SAMPLE_SECONDS / spec.period + 1e-6), 1)


def get_group_name(channel: Channel) -> str:
    """Return the name of the group that consists of `channel`."""
    return f"the channel {channel.name!r}"


def _is_velocity(channel: Channel) -> bool:
    return channel.unit.partition(",")[0].endswith("/s")


def _list_groups(spec: Spec) -> Iterator[_Group]:
    """Yield the whole observation, channels, then joints. A fault names the first frozen one."""
    servos, labels = find_servos(spec), spec.labels
    value_channels = [channel for channel in spec.channels for _ in channel.labels]
    actuators = range(len(spec.actuators))
    speeds = [index for index, channel in enumerate(value_channels) if _is_velocity(channel)]
    units = {re.split(",| or ", channel.unit)[0] for channel in spec.channels}
    if units & _POSITION_UNITS and not any(channel.varying for channel in spec.channels):
        # Without `varying`, any value may stay constant, but not all if one is a position.
        intervals = [_UNBOUNDED] * len(labels)
        yield _Group("the observation", range(len(labels)), intervals, actuators, speeds)
    positions = {servo.position_index for servo in servos}
    for channel in spec.channels:
        indices = [index for index, owner in enumerate(value_channels) if owner is channel]
        pairs = zip(indices, channel.varying or [None] * len(indices), strict=True)
        varying = [_UNBOUNDED if index in positions else interval for index, interval in pairs]
        if any(varying):
            name, is_velocity = get_group_name(channel), _is_velocity(channel)
            scale = 1.0 if positions.intersection(indices) else _PARTIAL_SCALE
            yield _Group(name, indices, varying, actuators, speeds, scale, is_velocity)
    joints = [label.partition(".")[2] for label in labels]
    for actuator, position, *_ in servos:
        joint_speeds = [index for index in speeds if joints[index] == joints[position]]
        name = labels[position]
        yield _Group(
            name, [position], [_UNBOUNDED], [actuator], joint_speeds, _PARTIAL_SCALE, is_joint=True
        )
