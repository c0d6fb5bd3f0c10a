"""Maps a robot's observation values and actuators to a policy's, by name."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from safe_agent_deploy.client.flattening import (
    flatten_array,
    flatten_channel,
    is_structured,
    require_valid_structure,
)
from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_deploy.core.command import Command, Costs, Observation
from safe_agent_deploy.core.errors import UserError, make_unknown_name_error
from safe_agent_deploy.core.reason_codes import Fault, ReasonCode
from safe_agent_deploy.core.spec import Spec

ConvertedInputs = tuple[Floats, float, float, list[float], Fault | None]
"""The observation (flat float32, NaN where malformed), its age (s), the elapsed time (s), the costs
in constraint order (empty for none), and the fault if any input was malformed."""

_MAX_DETAIL_LENGTH = 1000
_log = logging.getLogger(__name__)


def _to_name_list(kind: str, provided: Iterable[str]) -> list[str]:
    # A set's order differs between runs, which would permute the joints.
    if isinstance(provided, str | set | frozenset):
        raise UserError(f"expected a list with the name of each {kind}, got {provided!r}")
    return [str(name) for name in provided]


def find_indices(kind: str, required: Sequence[str], provided: Sequence[str]) -> Indices:
    """Return the index in `provided` of each `required` name. `kind` names them in errors.

    Raises:
        UserError: `provided` is unordered, has a duplicate or lacks a required name.
    """
    names = _to_name_list(kind, provided)
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"the {kind} {duplicates[0]!r} is named twice")
    if missing := [name for name in required if name not in names]:
        raise UserError(
            f"the {kind} {missing[0]!r} is missing; the policy has {', '.join(required)}"
        )
    return np.array([names.index(name) for name in required], np.intp)


def get_actuator_order(spec: Spec, provided: Sequence[str]) -> Indices:
    """Return, for each of the robot's actuators, its index in the policy's action."""
    names = [actuator.name for actuator in spec.actuators]
    indices = find_indices("actuator", names, provided)
    if extra := [name for name in provided if name not in names]:
        raise make_unknown_name_error("actuator", extra[0], names)
    return np.argsort(indices)


class IOMapping:
    """Converts between the robot's arrays, ordered by `labels` and `actuators`, and the policy's.

    A control loop must always get a command, so malformed inputs give a `Fault`, not an exception.
    """

    def __init__(
        self, spec: Spec, labels: Sequence[str] | None, actuators: Sequence[str] | None
    ) -> None:
        labels = None if labels is None else _to_name_list("value", labels)
        actuators = None if actuators is None else _to_name_list("actuator", actuators)
        self._observation_indices = (
            None if labels is None else find_indices("value", spec.labels, labels)
        )
        self._action_indices = None if actuators is None else get_actuator_order(spec, actuators)
        self.actuators = tuple(actuators or (actuator.name for actuator in spec.actuators))
        self._shape = (len(labels or spec.labels),)
        self._layout = spec.layout
        self._channels = {channel.name: channel for channel in spec.channels}
        for channel in spec.channels:
            require_valid_structure(channel)
        has_root_channel = (
            labels is None and len(spec.channels) == 1 and is_structured(spec.channels[0])
        )
        self._root_channel = spec.channels[0] if has_root_channel else None
        """The only channel, if the env's observation is neither a `Dict` nor a flat array."""
        self._constraint_names = [constraint.name for constraint in spec.constraints]
        self._last_call_time = -math.inf
        self._has_warned = False

    def convert_inputs(
        self,
        observation: Observation,
        age: float,
        elapsed: float | None,
        costs: Costs | None,
        now: float,
    ) -> ConvertedInputs:
        """Convert the arguments of `act`. If `elapsed` is None, it is measured from `now`."""
        problems: list[str] = []
        if type(observation) is not np.ndarray and isinstance(observation, Mapping):
            values = self._concatenate_channels(observation, problems)
        elif (root := self._root_channel) is not None:
            values = flatten_channel(root, observation, root.name, problems)
        else:
            values = flatten_array(observation, self._shape, "the observation", problems)
            if self._observation_indices is not None:
                values = values[self._observation_indices]
        if problems:
            problems[0] += f"; the channels are {self._layout}"
        interval, self._last_call_time = now - self._last_call_time, now
        try:
            age, interval = float(age), interval if elapsed is None else float(elapsed)
        except (TypeError, ValueError, OverflowError):
            age = math.nan
            problems.append("age and elapsed must each be one number of seconds")
        cost_values = [] if costs is None else self._convert_costs(costs, problems)
        return (
            values,
            age,
            interval,
            cost_values,
            self._report_fault(problems[0]) if problems else None,
        )

    def reorder_action(self, command: Command) -> Command:
        """Return `command` with its action in the robot's actuator order."""
        if self._action_indices is None:
            return command
        return Command(command.action[self._action_indices], *command[1:])

    def _report_fault(self, problem: str) -> Fault:
        fault = Fault(ReasonCode.MALFORMED, problem[:_MAX_DETAIL_LENGTH])
        if not self._has_warned:
            self._has_warned = True
            _log.warning("%s", fault)
        return fault

    def _concatenate_channels(self, channels: Mapping[str, Any], problems: list[str]) -> Floats:
        """Flatten `channels`. Valid ones are always kept, since the fallback may need them."""
        # A `Dict` space may have keys that are not strings.
        channels = {str(key): value for key, value in channels.items()}
        for name in channels:
            if name not in self._channels:
                problems.append(str(make_unknown_name_error("channel", name, self._channels)))
        parts = []
        for name, channel in self._channels.items():
            if name not in channels:
                problems.append(f"the channel {name!r} is missing")
            parts.append(flatten_channel(channel, channels.get(name, ()), name, problems))
        return np.concatenate(parts)

    def _convert_costs(self, costs: Costs, problems: list[str]) -> list[float]:
        try:
            costs_by_name = {name: float(cost) for name, cost in costs.items()}
        except (AttributeError, TypeError, ValueError, OverflowError):
            problems.append("costs must map each constraint's name to one number")
            return []
        for name, cost in costs_by_name.items():
            if name not in self._constraint_names:
                problems.append(
                    str(make_unknown_name_error("constraint", name, self._constraint_names))
                )
            elif cost < 0:
                problems.append(f"the cost {name!r} is {cost:g}, and no cost is negative")
        return [costs_by_name.get(name, math.nan) for name in self._constraint_names]
