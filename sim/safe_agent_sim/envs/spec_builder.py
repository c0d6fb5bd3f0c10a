"""Builds the `Spec` that a bundle carries from a task and its observation terms."""

import math
from collections.abc import Mapping

from msgspec import UNSET
from msgspec.structs import replace

from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_deploy.core.spec import (
    Actuator,
    ActuatorKind,
    Channel,
    Constraint,
    GaitClock,
    HardLimit,
    HistorySpec,
    Spec,
    Timing,
)
from safe_agent_sim.common.name_patterns import expand_mapping, expand_patterns
from safe_agent_sim.common.schema import ConstraintConfig, HardLimitConfig, TaskConfig
from safe_agent_sim.common.term_types import Observation
from safe_agent_sim.envs.fallback_builder import build_fallback, select_grippers
from safe_agent_sim.model.actuators import ActuatorInfo
from safe_agent_sim.model.naming import require_known_names
from safe_agent_sim.model.task import Task

_ACTUATOR_KINDS: dict[str, ActuatorKind] = {
    "position": "position",
    "velocity": "velocity",
    "effort": "effort",
    "muscle": "effort",
}


def build_spec(
    task: Task, observations: Mapping[str, Observation], privileged: Mapping[str, Observation]
) -> Spec:
    """Return the spec of `task`, given its policy `observations` and `privileged` terms by name."""
    config, safety, actuator_infos = task.config, task.config.safety, task.robot.actuators
    with error_context("safety.max_rate"):
        max_rates = expand_mapping("actuator", safety.max_rate, actuator_infos)
    history_terms = {
        name: term for name, term in observations.items() if term.recalls or term.clock
    }
    observations = {name: term for name, term in observations.items() if name not in history_terms}
    if not any(channel.labels for channel in observations.values()):
        raise UserError("observations: the policy needs at least one value to observe")
    with error_context("safety.plausible"):
        require_known_names("channel", safety.plausible, observations)
        channels = tuple(
            _build_channel(name, term, safety.plausible.get(name))
            for name, term in observations.items()
        )
    hard_limits: list[HardLimit] = []
    for name, entry in safety.hard_limits.items():
        with error_context(f"safety.hard_limits.{name}"):
            hard_limits += _build_hard_limits(name, entry, channels)
            _require_within_clip(entry, observations[entry.channel].clip)
    with error_context("safety.fallback"):
        grippers = select_grippers(safety.fallback, task.robot)
        channel = safety.fallback.channel
        indices = {} if channel is None else _get_label_indices(channels, channel)
        fallback = build_fallback(config, actuator_infos, indices, grippers)
    max_silence = safety.max_silence or max(0.5, 5 * config.period)
    if max_silence <= config.period:
        raise UserError(f"safety.max_silence: must be longer than the period, {config.period:g} s")
    position_indices = _find_position_indices(config, channels)
    return Spec(
        task=config.name,
        period=config.period,
        episode_steps=config.episode_steps,
        channels=channels,
        actuators=tuple(
            _build_actuator(name, info, max_rates.get(name), position_indices, name in grippers)
            for name, info in actuator_infos.items()
        ),
        constraints=tuple(
            build_constraint(name, entry) for name, entry in config.constraints.items()
        ),
        hard_limits=tuple(hard_limits),
        fallback=fallback,
        timing=Timing(safety.max_age or 2 * config.period, max_silence, safety.max_faults),
        memory=_build_history_spec(config, history_terms, channels),
        privileged=tuple(_build_channel(name, term, None) for name, term in privileged.items()),
        has_success=config.success is not None,
    )


def _build_history_spec(
    config: TaskConfig, history_terms: Mapping[str, Observation], channels: tuple[Channel, ...]
) -> HistorySpec:
    memory = HistorySpec()
    for name, term in history_terms.items():
        if term.clock:
            with error_context(f"observations.{name}"):
                if memory.clock:
                    raise UserError("a task can have this term only once")
                memory = replace(memory, clock=_build_gait_clock(config, channels, *term.clock))
            continue
        assert term.recalls
        names, steps = term.recalls
        with error_context(f"observations.{name}"):
            if memory.steps if steps else memory.previous_action:
                raise UserError("a task can have this term only once")
            names = names or [channel.name for channel in channels]
            indices = tuple(
                index
                for channel_name in names
                for index in _get_label_indices(channels, channel_name).values()
            )
        if steps:
            memory = replace(memory, indices=indices, steps=steps)
        else:
            memory = replace(memory, previous_action=True)
    return memory


def _build_gait_clock(
    config: TaskConfig, channels: tuple[Channel, ...], frequency: float, goal: str
) -> GaitClock:
    for channel in channels:
        entry = config.observations[channel.name]
        if entry["term"] == "goal" and entry["name"] == goal and not entry.get("from_site"):
            if config.randomise.noise.get(channel.name):
                raise UserError(
                    f"the clock stops at a zero command, so {channel.name!r} cannot have "
                    "`randomise.noise`"
                )
            return GaitClock(frequency, tuple(_get_label_indices(channels, channel.name).values()))
    raise UserError(f"the policy must observe the command: add {{term: goal, name: {goal}}}")


def _find_position_indices(config: TaskConfig, channels: tuple[Channel, ...]) -> dict[str, int]:
    """Map each joint to its index in the first `joint_position` channel that contains it."""
    indices: dict[str, int] = {}
    for channel in reversed(channels):
        if config.observations[channel.name]["term"] == "joint_position":
            indices |= _get_label_indices(channels, channel.name)
    return indices


def _build_actuator(
    name: str,
    info: ActuatorInfo,
    max_rate: float | None,
    position_indices: dict[str, int],
    is_gripper: bool,
) -> Actuator:
    kind = _ACTUATOR_KINDS.get(info.law.kind, "other")
    actuator = Actuator(name, info.low, info.high, max_rate, kind=kind, is_gripper=is_gripper)
    if kind == "position" and info.gain and 0 < info.max_force < math.inf:
        actuator = replace(actuator, max_error=info.max_force / abs(info.gain))
    if gains := info.position_gains:
        joint = next((joint for joint in gains if joint in position_indices), next(iter(gains)))
        index = position_indices.get(joint)
        actuator = replace(actuator, position_index=index, position_gain=gains[joint])
    if info.step is None:
        return actuator
    if info.joint not in position_indices:
        raise UserError(f"actions: `step` needs {info.joint!r} in a channel of joint_position")
    return replace(actuator, anchor=position_indices[info.joint], reach=info.step)


def build_constraint(name: str, entry: ConstraintConfig) -> Constraint:
    """Validate the keys that `entry.kind` requires, and return the constraint."""
    with error_context(f"constraints.{name}"):
        for kind, key in [("discounted", "gamma"), ("chance", "threshold"), ("cvar", "alpha")]:
            if entry.kind == kind and getattr(entry, key) is None:
                raise UserError(f"the kind {kind!r} needs `{key}`")
            if entry.kind != kind and getattr(entry, key) is not None:
                raise UserError(f"`{key}` belongs to the kind {kind!r}, and this is {entry.kind!r}")
        if entry.kind == "chance" and entry.limit >= 1:
            raise UserError(f"`limit` must be a probability below 1, got {entry.limit:g}")
    return Constraint(name, entry.limit, entry.kind, entry.gamma, entry.threshold, entry.alpha)


def _build_channel(name: str, term: Observation, plausible: tuple[float, float] | None) -> Channel:
    if plausible and plausible[0] >= plausible[1]:
        raise UserError(f"{name}: expected [low, high] with low below high")
    ranges = (plausible,) * len(term.labels) if plausible else None
    return Channel(name, tuple(term.labels), term.unit, ranges, term.frame, term.max_range)


def _build_hard_limits(
    name: str, entry: HardLimitConfig, channels: tuple[Channel, ...]
) -> list[HardLimit]:
    low, high = (None if bound is UNSET else bound for bound in (entry.low, entry.high))
    if low is None and high is None:
        raise UserError("give `low`, `high` or both")
    if low is not None and high is not None and low >= high:
        raise UserError("`low` must be below `high`")
    indices = _get_label_indices(channels, entry.channel)
    labels = expand_patterns("label", entry.labels or indices, indices)
    return [HardLimit(name, indices[label], low, high) for label in labels]


def _require_within_clip(entry: HardLimitConfig, clip: float | None) -> None:
    if clip and (
        (entry.low is not UNSET and entry.low <= -clip)
        or (entry.high is not UNSET and entry.high >= clip)
    ):
        raise UserError(
            f"the limit is unreachable: the channel {entry.channel!r} is clipped to ±{clip:g}"
        )


def _get_label_indices(channels: tuple[Channel, ...], name: str) -> dict[str, int]:
    """Map each label of the channel `name` to its index in the flat observation."""
    start = 0
    for channel in channels:
        if channel.name == name:
            return {label: start + offset for offset, label in enumerate(channel.labels)}
        start += len(channel.labels)
    raise make_unknown_name_error("channel", name, [channel.name for channel in channels])
