"""Replays a recording's requests on a new node, with the same bundle or another."""

from pathlib import Path

import msgspec
import numpy as np

from safe_agent_deploy.bundle.loader import OUTPUT_TOLERANCE, Bundle, find_spec_difference
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_deploy.core.reason_codes import parse_reason
from safe_agent_deploy.core.results import format_table
from safe_agent_deploy.node.node import Node, NodeOptions
from safe_agent_deploy.protocol import messages
from safe_agent_deploy.protocol.events import Decision, RequestEvent, SnapshotEvent
from safe_agent_deploy.protocol.messages import ControlRequest
from safe_agent_deploy.recording.reader import RecordingReader

MAX_LISTED_DIFFERENCES = 20


class DecisionDifference(msgspec.Struct):
    """A step whose replayed decision differs from the recorded one."""

    step: int
    seconds: float
    """Since the start of the file."""
    recorded: str
    replayed: str


class ReplayResult(msgspec.Struct):
    """The output of `safe-node replay`."""

    steps: int = 0
    different: int = 0
    """Steps with another source or cause, or with an action beyond float32 rounding."""
    largest_change: float = 0.0
    """Of an action, as a fraction of its actuator's range."""
    same_bundle: bool = True
    read_error: str = msgspec.field(default="", name="cut_short")
    is_corrupt: bool = False
    differences: list[DecisionDifference] = []
    """The first step of each run of different steps, up to `MAX_LISTED_DIFFERENCES`."""

    def describe(self) -> str:
        """Format the summary and the listed differences as a table."""
        summary = f"{self.different:,} differ" if self.different else "every decision is the same"
        if self.is_corrupt:
            summary = f"{self.different:,} differ, and the rest of the file is CORRUPT"
        elif not self.steps:
            summary = "the recording contains no decision"
        rows = [
            ("bundle", "the one recorded" if self.same_bundle else "not the one recorded"),
            ("largest change", f"{self.largest_change:.2%} of an actuator's range"),
        ]
        rows += [("file", self.read_error)] * bool(self.read_error)
        for difference in self.differences:
            label = f"step {difference.step:,} ({difference.seconds:.3f} s)"
            rows += [(label, f"was {difference.recorded}"), ("", f"now {difference.replayed}")]
        return format_table(f"{self.steps:,} steps replayed: {summary}", rows)


def replay_recording(path: Path, bundle: Bundle) -> ReplayResult:
    """Compare the decisions of `bundle` with those recorded in the MCAP file at `path`.

    The replay is open loop: observations are the recorded ones, whatever `bundle` commands.

    Raises:
        UserError: The file has no replayable step, or `bundle` is for another robot.
    """
    result, node, start_time, last_different_step = ReplayResult(), None, 0.0, -1
    action_ranges = np.array(bundle.spec.action_ranges)
    reader = RecordingReader(path)
    with error_context(path):
        for event in reader.read_events():
            if isinstance(event, SnapshotEvent):
                start_time = event.time if node is None else start_time
                node = _restore_node(event, bundle)
                result.same_bundle &= event.bundles[-1] == bundle.checksum
            if node is None or not isinstance(event, RequestEvent):
                continue
            if isinstance(event.request, ControlRequest) and event.request.operation == "swap":
                # Never open a path from a recording. A snapshot follows a successful swap.
                event.request.bundle = ""
            node.handle_request(event.request, event.time)
            recorded, replayed = event.decision, node.get_decision()
            if recorded is None and replayed is None:
                continue
            result.steps += 1
            change = 0.0
            if recorded and replayed and recorded.action and replayed.action:
                delta = _decode_action(recorded) - _decode_action(replayed)
                change = float((abs(delta) / action_ranges).max())
            result.largest_change = max(result.largest_change, change)
            if change > OUTPUT_TOLERANCE or _get_cause(recorded) != _get_cause(replayed):
                result.different += 1
                starts_run = result.steps > last_different_step + 1
                if starts_run and len(result.differences) < MAX_LISTED_DIFFERENCES:
                    texts = _format_decision(recorded), _format_decision(replayed)
                    difference = DecisionDifference(result.steps, event.time - start_time, *texts)
                    result.differences.append(difference)
                last_different_step = result.steps
        error_suffix = f" (the file is {reader.read_error})" if reader.read_error else ""
        if node is None:
            raise UserError(f"it contains no recording by `safe-node serve --record`{error_suffix}")
        if error_suffix and not result.steps:
            raise UserError(f"no step can be replayed{error_suffix}")
    result.read_error, result.is_corrupt = reader.read_error, reader.is_corrupt
    return result


def _restore_node(event: SnapshotEvent, bundle: Bundle) -> Node:
    if difference := find_spec_difference(bundle.spec, event.spec):
        raise UserError(f"it cannot be replayed with {bundle.path}: {difference}")
    options = NodeOptions(
        event.shadow, event.blend, allow_over_budget=True, restart_on_arming=event.version > 1
    )
    node = Node(bundle, event.time, options)
    node.checksums = event.bundles
    node.restore_snapshot(event.snapshot)
    return node


def _decode_action(decision: Decision) -> np.ndarray:
    return np.frombuffer(decision.action, messages.FLOAT32)


def _get_cause(decision: Decision | None) -> tuple[str, str] | None:
    return (decision.source, parse_reason(decision.reason).prefix) if decision else None


def _format_decision(decision: Decision | None) -> str:
    if decision is None:
        return "rejected"
    action = ", ".join(f"{value:.4g}" for value in _decode_action(decision))
    return " ".join(filter(None, [decision.source, action and f"[{action}]", decision.reason]))
