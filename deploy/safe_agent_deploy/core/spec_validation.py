"""Semantic validation of a decoded spec, on which the guards rely."""

from collections.abc import Iterator, Sequence

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import Actuator, Channel, Constraint, RecoverySwitchSettings, Spec

MAX_EPISODE_STEPS = 10_000_000
MAX_INPUTS = 1_000_000
_MAX_MAGNITUDE = 1e30
"""Well within the range of float32."""


def validate_spec(spec: Spec, settings: RecoverySwitchSettings | None = None) -> None:
    """Raise `UserError`, naming the section, if `spec` or the switch's `settings` are invalid."""
    names = {constraint.name for constraint in spec.constraints}
    has_known_names = settings is None or settings.thresholds.keys() <= names
    for section, is_valid in [*_check_sections(spec), ("monitor's thresholds", has_known_names)]:
        if not is_valid:
            raise UserError(f"the manifest is invalid: check its {section}")


def _check_sections(spec: Spec) -> Iterator[tuple[str, bool]]:
    indices, actuator_count = range(len(spec.labels)), len(spec.actuators)
    timing, fallback, history = spec.timing, spec.fallback, spec.memory
    durations = spec.period, timing.max_age, timing.max_silence
    yield "times", all(0 < value < _MAX_MAGNITUDE for value in durations) and timing.max_faults >= 0
    yield "episode_steps", 0 < spec.episode_steps <= MAX_EPISODE_STEPS
    yield "channels", bool(indices) and _has_unique_names(spec.channels)
    for channel in spec.channels:
        ranges = channel.plausible or [(0, 0)] * len(channel.labels)
        is_valid = len(ranges) == len(channel.labels) and all(low <= high for low, high in ranges)
        yield f"channel {channel.name!r}", is_valid and len(channel.varying) in (0, len(ranges))
    yield "actuators", bool(actuator_count) and _has_unique_names(spec.actuators)
    for actuator in spec.actuators:
        yield f"actuator {actuator.name!r}", _is_valid_actuator(actuator, indices)
    yield "constraints", _has_unique_names(spec.constraints)
    yield "hard limits", all(limit.index in indices for limit in spec.hard_limits)
    reading_count = actuator_count if fallback.kind in ("hold", "damp") else 0
    sizes = len(fallback.rest), len(fallback.indices), len(fallback.gains)
    yield "fallback", sizes == (actuator_count, reading_count, reading_count)
    yield "fallback", all(index in indices for index in fallback.indices)
    yield "fallback", all(abs(value) < _MAX_MAGNITUDE for value in fallback.rest + fallback.gains)
    yield "memory", all(index in indices for index in history.indices)
    yield "memory", 0 <= history.steps <= MAX_INPUTS and spec.input_size <= MAX_INPUTS
    if clock := history.clock:
        yield "gait clock", 0 < clock.frequency * spec.period < 0.5 and bool(clock.command_indices)
        yield "gait clock", all(index in indices for index in clock.command_indices)


def _is_valid_actuator(actuator: Actuator, indices: range) -> bool:
    is_unanchored = actuator.anchor is None and actuator.reach is None
    return (
        -_MAX_MAGNITUDE < actuator.low < actuator.high < _MAX_MAGNITUDE
        and (actuator.max_rate is None or 0 < actuator.max_rate < _MAX_MAGNITUDE)
        and (is_unanchored or (actuator.anchor in indices and (actuator.reach or 0) > 0))
        and (actuator.position_index is None or actuator.position_index in indices)
        and (actuator.max_error is None or actuator.max_error > 0)
        and abs(actuator.position_gain) < _MAX_MAGNITUDE
    )


def _has_unique_names(items: Sequence[Channel | Actuator | Constraint]) -> bool:
    return len({item.name for item in items}) == len(items)
