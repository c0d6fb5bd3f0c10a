"""Conversion of events to JSON messages by topic, for the PUB socket and for recordings."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.protocol.diagnostics import DiagnosticsCollector
from safe_agent_deploy.protocol.events import (
    Decision,
    DiagnosticsEvent,
    Event,
    RequestEvent,
    StateEvent,
)
from safe_agent_deploy.protocol.messages import ActionRequest

TOPIC_NAMES = ("state", "diagnostics", "observation", "command", "costs")
TopicMessage = dict[str, Any]

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


class TopicFormatter:
    """Labels the arrays in events with the channel, actuator and constraint names of `spec`."""

    def __init__(self, spec: Spec) -> None:
        self._channels = [(channel.name, channel.labels) for channel in spec.channels]
        self._actuators = [actuator.name for actuator in spec.actuators]
        self._constraints = [constraint.name for constraint in spec.constraints]

    def get_messages(self, event: Event) -> Iterable[tuple[str, TopicMessage]]:
        """Return (topic, message) pairs. A missing or non-finite value encodes as `null`."""
        if isinstance(event, RequestEvent):
            if event.decision and isinstance(event.request, ActionRequest):
                return self._get_step_messages(event, event.request, event.decision)
        elif isinstance(event, StateEvent):
            return [("state", msgspec.structs.asdict(event))]
        elif isinstance(event, DiagnosticsEvent):
            return [("diagnostics", {"time": event.time} | msgspec.to_builtins(event.diagnostics))]
        return []

    def get_recorded_messages(self, event: Event) -> list[tuple[str, TopicMessage]]:
        """Return `get_messages` without the `null` values, which `get_schemas` cannot allow."""
        return [(name, _omit_non_finite(message)) for name, message in self.get_messages(event)]

    def get_schemas(self) -> dict[str, TopicMessage]:
        """Return each topic's JSON Schema, without references or unions, which Foxglove rejects."""
        diagnostics = DiagnosticsCollector().get_diagnostics(dict.fromkeys(self._constraints, 0.0))
        request = ActionRequest(0, 0, "", b"", b"", 0.0)
        examples = [
            *self.get_messages(StateEvent(0.0, "armed", "", False, "")),
            *self.get_messages(DiagnosticsEvent(0.0, diagnostics)),
            *self.get_messages(RequestEvent(0.0, request, Decision("policy", "", b"", b""), 0.0)),
        ]
        return {name: _infer_schema(message) for name, message in examples}

    def _get_step_messages(
        self, event: RequestEvent, request: ActionRequest, decision: Decision
    ) -> list[tuple[str, TopicMessage]]:
        measurements = _iterate_floats(request.observation)
        outputs = _iterate_floats(decision.outputs)
        actuators, constraints = self._actuators, self._constraints
        proposed, predicted = _label_values(actuators, outputs), _label_values(constraints, outputs)
        channels = {name: _label_values(labels, measurements) for name, labels in self._channels}
        header = {"time": event.time, "sequence": request.sequence}
        command = {
            "source": decision.source,
            "reason": decision.reason,
            "action": _label_values(actuators, _iterate_floats(decision.action)),
            "proposed": proposed,
            "recovery": _label_values(actuators, outputs),
            "last_applied": _label_values(actuators, _iterate_floats(request.applied)),
            "seconds": event.compute_seconds,
        }
        reported = _label_values(constraints, _pad_with_nan(request.costs))
        costs = {"predicted": predicted, "reported": reported, "novelty": next(outputs)}
        return [
            ("observation", header | {"age": request.age, "channels": channels}),
            ("command", header | command),
            ("costs", header | costs),
        ]


def _iterate_floats(content: bytes) -> Iterator[float]:
    return _pad_with_nan([] if len(content) % 4 else memoryview(content).cast("f"))


def _pad_with_nan(values: Iterable[float]) -> Iterator[float]:
    return itertools.chain(values, itertools.repeat(math.nan))


def _label_values(names: Iterable[str], values: Iterator[float]) -> dict[str, float]:
    return dict(zip(names, values))  # noqa: B905 (consumes one value per name)


def _omit_non_finite(message: TopicMessage) -> TopicMessage:
    return {
        key: _omit_non_finite(value) if isinstance(value, dict) else value
        for key, value in message.items()
        if not isinstance(value, float) or math.isfinite(value)
    }


def _infer_schema(example: object) -> TopicMessage:
    if isinstance(example, dict):
        properties = {key: _infer_schema(value) for key, value in example.items()}
        return {"type": "object", "properties": properties}
    return {"type": _JSON_TYPES[type(example)]}
