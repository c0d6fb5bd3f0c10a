"""Formats a node's status as text, once or continuously."""

import sys
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import zmq

from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.core.errors import NodeError
from safe_agent_deploy.core.results import format_table
from safe_agent_deploy.core.streams import exit_if_stdout_closed, get_unescaped_stream
from safe_agent_deploy.protocol import transport
from safe_agent_deploy.protocol.diagnostics import Diagnostics
from safe_agent_deploy.protocol.messages import StatusResponse

_RECEIVE_TIMEOUT_SECONDS = 2.5
_REDRAW_INTERVAL_SECONDS = 0.2
_DISPLAYED_TOPICS = ("state", "diagnostics", "command", "costs")
_CLEAR_SCREEN = "\x1b[H\x1b[J"

Rows = list[tuple[str, str]]


def format_headline(status: StatusResponse) -> str:
    """Return the arming state and its reason, on one line."""
    state = status.state + " (SHADOW: it commands nothing)" * status.shadow
    return ": ".join(filter(None, [state, status.reason]))


def format_status(status: StatusResponse, extra_rows: Rows | None = None) -> str:
    """Return the headline above a table of the diagnostics and `extra_rows`."""
    return format_table(format_headline(status), get_diagnostic_rows(status) + (extra_rows or []))


def get_diagnostic_rows(status: StatusResponse) -> Rows:
    """Return the diagnostics as (label, text) rows."""
    diagnostics = status.diagnostics
    limits = {constraint.name: constraint.budget for constraint in status.spec.constraints}
    commands = ", ".join(f"{count:,} {source}" for source, count in diagnostics.commands.items())
    dropped, spent_costs = diagnostics.dropped, diagnostics.spent
    return [
        *[("WARNING", diagnostics.warning)] * bool(diagnostics.warning),
        ("task", status.spec.task + " (OVER BUDGET)" * status.over_budget),
        ("bundle", status.bundle),
        ("commands", commands),
        ("round trip", diagnostics.round_trip.describe()),
        ("compute", diagnostics.compute.describe()),
        ("missed", f"{diagnostics.missed:,} deadlines"),
        *[("dropped", f"{dropped:,} requests above the rate limit")] * bool(dropped),
        *(
            (f"spent {name}", f"{cost:.4g} of {limits[name]:g}")
            for name, cost in spent_costs.items()
        ),
        ("recorder", diagnostics.recorder),
        ("topics", status.topics),
    ]


def watch_status(endpoint: str, keys: transport.KeyDirectory, as_json: bool) -> None:
    """Print the node's topics until interrupted. After a receive timeout, reconnect."""
    status = send_control_request(endpoint, "status", keys=keys)
    while True:
        if as_json:
            for name, message in _receive_messages(endpoint, status, keys, ("",)):
                print(msgspec.json.encode({"topic": name} | message).decode(), flush=True)
                exit_if_stdout_closed()
        else:
            _display_updates(status, _receive_messages(endpoint, status, keys, _DISPLAYED_TOPICS))
        notice = f"NO MESSAGES from {endpoint}; waiting for the node"
        if as_json:
            print(notice, file=sys.stderr)
        else:
            _redraw_screen(notice)
        while True:
            try:
                status = send_control_request(endpoint, "status", keys=keys)
                break
            except NodeError:
                time.sleep(_REDRAW_INTERVAL_SECONDS)


def _display_updates(
    status: StatusResponse, topic_messages: Iterator[tuple[str, dict[str, Any]]]
) -> None:
    latest: dict[str, dict[str, Any]] = {}
    redraw_time = 0.0
    _redraw_screen(format_status(status))
    for name, message in topic_messages:
        latest[name], previous_headline = message, format_headline(status)
        if name == "state":
            status.state, status.reason = message["state"], message["reason"]
            status.bundle = message["bundle"]
        elif name == "diagnostics":
            status.diagnostics = msgspec.convert(message, Diagnostics)
        is_due = sys.stdout.isatty() and time.monotonic() >= redraw_time
        if is_due or name == "diagnostics" or format_headline(status) != previous_headline:
            redraw_time = time.monotonic() + _REDRAW_INTERVAL_SECONDS
            _redraw_screen(format_status(status, _get_last_step_rows(latest, message["time"])))


def _get_last_step_rows(latest: dict[str, dict[str, Any]], now: float) -> Rows:
    if not latest.keys() >= {"command", "costs"}:
        return []
    command = latest["command"]
    source = ": ".join(filter(None, [command["source"], command["reason"]]))
    return [
        ("last step", f"{now - command['time']:.1f} s ago, {source}"),
        ("action", _format_values(command["action"]) or "the client's fallback"),
        ("predicted", _format_values(latest["costs"]["predicted"]) or "nothing"),
    ]


def _format_values(values: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in values.items() if value is not None)


def _receive_messages(
    endpoint: str, status: StatusResponse, keys: transport.KeyDirectory, names: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (topic, message) pairs until none arrives for `_RECEIVE_TIMEOUT_SECONDS`."""
    # For a node bound to every interface, use the host of `endpoint`.
    topic_endpoint = status.topics.replace("tcp://0.0.0.0", endpoint.rpartition(":")[0])
    with transport.connect(topic_endpoint, keys, zmq.SUB) as subscriber:
        for name in names:
            subscriber.subscribe(name)
        while transport.wait_until_ready(
            subscriber, zmq.POLLIN, time.monotonic() + _RECEIVE_TIMEOUT_SECONDS
        ):
            topic, body = subscriber.recv_multipart()
            yield topic.decode(), msgspec.json.decode(body)


def _redraw_screen(text: str) -> None:
    if sys.stdout.isatty():
        get_unescaped_stream(sys.stdout).write(_CLEAR_SCREEN)
    print(text, flush=True)
    exit_if_stdout_closed()
