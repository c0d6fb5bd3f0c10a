"""The node's event loop. Recording and publishing happen after the reply is sent."""

import logging
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core import clock
from safe_agent_deploy.node.node import Node, NodeOptions
from safe_agent_deploy.node.publisher import Publisher, get_default_topic_endpoint
from safe_agent_deploy.node.rate_limiter import RateLimiter
from safe_agent_deploy.node.stop_store import StopStore, get_default_state_directory
from safe_agent_deploy.protocol import events, messages, transport
from safe_agent_deploy.protocol.events import (
    DiagnosticsEvent,
    RequestEvent,
    SnapshotEvent,
    StateEvent,
)
from safe_agent_deploy.protocol.messages import (
    ActionRequest,
    ActionResponse,
    ControlRequest,
    ErrorResponse,
    Request,
    StatusResponse,
)
from safe_agent_deploy.recording.recorder import Recorder
from safe_agent_deploy.safety.state_machine import ArmingState

_MAX_REQUEST_OVERHEAD_BYTES = 16_000
"""The maximum size of a request, excluding its observation and command."""

_TASK_INTERVAL_SECONDS = 0.1
_REPORT_INTERVAL_SECONDS = 1.0
_log = logging.getLogger(__name__)


class NodeServerConfig(NamedTuple):
    """The server's endpoints and files, from the flags of `safe-node serve`."""

    bind: str
    keys: transport.KeyDirectory = None
    topic_endpoint: str | None = None
    recording_path: Path | None = None
    max_recording_bytes: int = 0
    state_directory: Path | None = None


class NodeServer:
    """Connects a `Node` to its socket, publisher, recorder and stop store."""

    def __init__(self, bundle: Bundle, options: NodeOptions, config: NodeServerConfig) -> None:
        spec, keys = bundle.spec, config.keys
        self._node = Node(bundle, clock.get_time(), options)
        self._rate_limiter = RateLimiter()
        self._recorder: Recorder | None = None
        frame_limit = _MAX_REQUEST_OVERHEAD_BYTES + 4 * (len(spec.labels) + len(spec.actuators))
        state_directory = config.state_directory or get_default_state_directory()
        with ExitStack() as resources:
            self._router = resources.enter_context(transport.listen(config.bind, keys, frame_limit))
            self.endpoint = transport.get_bound_endpoint(self._router)
            self._stop_store = StopStore(state_directory, self.endpoint)
            self._restore_stop(config.bind)
            topic_endpoint = config.topic_endpoint or get_default_topic_endpoint(self.endpoint)
            self._publisher = Publisher(topic_endpoint, keys, spec)
            resources.callback(self._publisher.close)
            if config.recording_path:
                self._recorder = Recorder(config.recording_path, config.max_recording_bytes)
                resources.callback(self._recorder.close)
            self._resources = resources.pop_all()
        self._node.topic_endpoint = self._publisher.endpoint
        self._published_state: tuple[str, str, Bundle | None] = "", "", None
        self._next_task_time = self._next_report_time = 0.0

    @property
    def state(self) -> ArmingState:
        """The node's arming state."""
        return self._node.state_machine.state

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def run(self, shutdown: threading.Event) -> None:
        """Serve requests until `shutdown` is set."""
        node, now = self._node, clock.get_time()
        while not shutdown.is_set():
            if now >= self._next_task_time:
                self._run_periodic_tasks(now)
            frames = transport.receive_batch(self._router, _TASK_INTERVAL_SECONDS)
            if len(frames) == 1:
                self._serve_request(frames[0][0], messages.decode_request(frames[0][1]))
            else:
                requests = [(peer, messages.decode_request(frame)) for peer, frame in frames]
                for peer, request in sorted(requests, key=lambda pair: self._get_priority(pair[1])):
                    self._serve_request(peer, request)
            now = clock.get_time()
        node.state_machine.disarm("the node is shutting down")
        self._run_periodic_tasks(now)

    def _restore_stop(self, bind: str) -> None:
        # An ephemeral port is a new address, even if a stopped node used it before.
        is_new_address = bind.startswith("tcp://") and bind.endswith((":0", ":*"))
        if not is_new_address and (reason := self._stop_store.load()) is not None:
            self._node.state_machine.stop(f"{reason}; the node was stopped before it restarted")
        self._store_stop()

    def _store_stop(self) -> None:
        node = self._node
        self._stop_store.save(node.state_machine.state == "stopped", node.state_machine.reason)
        node.storage_error = self._stop_store.error

    def _get_priority(self, request: Request | ErrorResponse) -> int:
        """Return 0 for a stop, 1 for the lease owner's observation, and 2 otherwise."""
        if isinstance(request, ActionRequest):
            owner_id = self._node.lease.owner_id
            return 0 if request.stop else 1 if owner_id and request.connection == owner_id else 2
        return 0 if isinstance(request, ControlRequest) and request.operation == "stop" else 2

    def _serve_request(self, peer: bytes, request: Request | ErrorResponse) -> None:
        node, now = self._node, clock.get_time()
        if self._get_priority(request) == 2 and not self._rate_limiter.try_acquire(peer, now):
            node.collector.dropped_count += 1
            return
        reply = node.handle_request(request, now)
        if isinstance(reply, StatusResponse):
            # An operator's stop is on disk before it is acknowledged.
            self._store_stop()
        transport.send_reply(self._router, peer, messages.encode(reply))
        compute_seconds = clock.get_time() - now
        if isinstance(reply, ActionResponse):
            node.collector.compute_times.append(compute_seconds)
        if (self._recorder or self._publisher.has_step_subscribers) and _affects_decisions(request):
            assert not isinstance(request, ErrorResponse)
            self._publish_event(RequestEvent(now, request, node.get_decision(), compute_seconds))
        self._handle_state_change(now)

    def _run_periodic_tasks(self, now: float) -> None:
        node = self._node
        self._next_task_time = now + _TASK_INTERVAL_SECONDS
        node.state_machine.check_watchdog(now)
        self._publisher.read_subscriptions()
        self._handle_state_change(now)
        if self._recorder:
            self._recorder.flush()
            node.collector.recorder_status = self._recorder.poll_status()
            if self._recorder.needs_snapshot:
                self._record_snapshot(now)
        if now >= self._next_report_time:
            self._next_report_time = now + _REPORT_INTERVAL_SECONDS
            # Repeated, because a new subscriber misses earlier messages.
            self._publish_state(now)
            self._publish_event(DiagnosticsEvent(now, node.get_diagnostics()))

    def _handle_state_change(self, now: float) -> None:
        state_machine, bundle = self._node.state_machine, self._node.bundle
        if (state_machine.state, state_machine.reason, bundle) == self._published_state:
            return
        self._store_stop()
        if bundle is not self._published_state[2]:
            _log.info("bundle %s", bundle.checksum)
            self._record_snapshot(now)
        _log.info("%s", ": ".join(filter(None, [state_machine.state, state_machine.reason])))
        self._published_state = state_machine.state, state_machine.reason, bundle
        self._publish_state(now)

    def _publish_state(self, now: float) -> None:
        node = self._node
        state, reason = node.state_machine.state, node.state_machine.reason
        event = StateEvent(now, state, reason, node.options.shadow, node.bundle.checksum)
        self._publish_event(event)

    def _record_snapshot(self, now: float) -> None:
        if self._recorder:
            node, options = self._node, self._node.options
            fields = node.bundle.spec, node.checksums, options.shadow, options.blend
            event = SnapshotEvent(now, events.VERSION, time.time(), *fields, node.create_snapshot())
            self._recorder.add_snapshot(event)

    def _publish_event(self, event: events.Event) -> None:
        if self._recorder:
            self._recorder.add_event(event)
        self._publisher.publish(event)


def _affects_decisions(request: Request | ErrorResponse) -> bool:
    """Return whether `request` can change the node's later decisions."""
    return isinstance(request, ActionRequest) or (
        isinstance(request, ControlRequest) and request.operation != "status"
    )
