"""The node's request handling: one bundle, served to one robot at a time."""

import math
import struct
from typing import NamedTuple

import numpy as np

from safe_agent_deploy.bundle.loader import Bundle, find_spec_difference
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.command import Command
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.reason_codes import Fault, ReasonCode
from safe_agent_deploy.node.control_lease import ControlLease
from safe_agent_deploy.node.snapshots import SnapshotManager, get_state, set_state
from safe_agent_deploy.protocol import messages
from safe_agent_deploy.protocol.diagnostics import Diagnostics, DiagnosticsCollector
from safe_agent_deploy.protocol.events import Decision, NodeSnapshot
from safe_agent_deploy.protocol.messages import (
    ActionRequest,
    ActionResponse,
    ControlRequest,
    ErrorResponse,
    Reply,
    Request,
    StatusResponse,
)
from safe_agent_deploy.safety.call_rate import CallRateMonitor
from safe_agent_deploy.safety.supervisor import Supervisor

_OTHER_BUNDLE_REASON = "the node serves another bundle than the one this client connected to"
_OTHER_CLIENT_REASON = "another client is in control"
_FLOAT32 = np.dtype(messages.FLOAT32)


class NodeOptions(NamedTuple):
    """The options of `safe-node serve` that affect decisions."""

    shadow: bool = False
    """Decide and record as usual, but respond with the fallback."""
    blend: float = 0.0
    """The seconds over which commands blend in after arming."""
    allow_over_budget: bool = False
    restart_on_arming: bool = True
    """False only to replay a version 1 recording."""


class Node:
    """Maps requests to replies. It has no socket, and takes the time (s) as an argument."""

    def __init__(self, bundle: Bundle, now: float, options: NodeOptions = NodeOptions()) -> None:  # noqa: B008
        self.options = options
        self.lease = ControlLease(now)
        self.collector = DiagnosticsCollector()
        self.topic_endpoint = self.storage_error = ""
        self._call_rate = CallRateMonitor(bundle.spec.period)
        self.checksums: list[str] = []
        """Of each bundle served so far. A swap preserves everything that a client relies on."""
        self._last_command: Command | None = None
        self._load_bundle(bundle)

    def handle_request(self, request: Request | ErrorResponse, now: float) -> Reply:
        """Execute `request` and return its reply. An `ErrorResponse` is returned unchanged."""
        self.state_machine.check_watchdog(now)
        self._last_command = None
        if isinstance(request, ActionRequest):
            return self._handle_action_request(request, now)
        if isinstance(request, ErrorResponse):
            return request
        try:
            self._handle_control_request(request, now)
        except UserError as error:
            return ErrorResponse(str(error), request.sequence)
        return StatusResponse(
            version=messages.VERSION,
            sequence=request.sequence,
            state=self.state_machine.state,
            reason=self.state_machine.reason,
            shadow=self.options.shadow,
            bundle=self.bundle.checksum,
            over_budget=self.bundle.manifest.over_budget,
            clock=now,
            last_reset=self.lease.last_reset,
            topics=self.topic_endpoint,
            diagnostics=self.get_diagnostics(),
            spec=self.bundle.spec,
        )

    def get_decision(self) -> Decision | None:
        """Return the decision on the last request, if it was the lease owner's observation."""
        if (command := self._last_command) is None:
            return None
        action = b"" if command.source == "fallback" else command.action.tobytes()
        outputs = self._supervisor.inference.flat_outputs.tobytes()
        return Decision(command.source, command.reason, action, outputs)

    def get_diagnostics(self) -> Diagnostics:
        """Return the current statistics and warnings."""
        warning = "; ".join(filter(None, [self.storage_error, self._call_rate.warning]))
        spent_costs = self.state_machine.recovery_switch.spent_costs
        return self.collector.get_diagnostics(spent_costs, warning)

    def create_snapshot(self) -> NodeSnapshot:
        """Return the state on which the next decision depends."""
        snapshot = self._snapshots.create_snapshot()
        snapshot.components["seat"] = get_state(self.lease, ControlLease.STATE_KEYS)
        return snapshot

    def restore_snapshot(self, snapshot: NodeSnapshot) -> None:
        """Load `snapshot`. The supervisor must not have stepped yet."""
        self._snapshots.restore_snapshot(snapshot)
        set_state(self.lease, ControlLease.STATE_KEYS, snapshot.components["seat"])

    def _load_bundle(self, bundle: Bundle) -> None:
        if not self.options.allow_over_budget:
            bundle.require_within_budget()
        spec, recovery_switch = bundle.spec, bundle.manifest.handover
        self._supervisor = Supervisor(
            bundle.network,
            spec,
            [recovery_switch],
            self.options.blend,
            shadow=self.options.shadow,
            restart_on_arming=self.options.restart_on_arming,
        )
        self._snapshots = SnapshotManager(spec, self._supervisor)
        self.bundle, self.state_machine = bundle, self._supervisor.state_machines[0]
        previous_checksums = [old for old in self.checksums if old != bundle.checksum]
        self.checksums = [*previous_checksums, bundle.checksum]
        self._observation_shape = (1, len(spec.labels))
        self._action_shape = (1, len(spec.actuators))
        self._byte_sizes = 4 * len(spec.labels), 4 * len(spec.actuators)
        self._constraint_count = len(spec.constraints)
        self._unpack_action = struct.Struct(f"<{len(spec.actuators)}f").unpack

    def _handle_control_request(self, request: ControlRequest, now: float) -> None:
        if request.operation == "stop":
            self._stop(now)
        elif request.operation == "disarm" and request.connection in (0, self.lease.owner_id):
            self.state_machine.disarm("the client left" if request.connection else "on request")
            self.lease.barrier_time = now
            if request.connection:
                self.lease.last_seen_time = -math.inf
        elif request.operation in ("arm", "reset", "swap"):
            self.lease.accept_request(request.operation, request.clock, now)
            if request.operation == "arm":
                self._arm(request, now)
            elif request.operation == "swap":
                self._swap_bundle(request.bundle)
            else:
                self._supervisor.reset()
                self.lease.last_reset = now

    def _stop(self, now: float) -> None:
        self.state_machine.stop("on request")
        self.lease.barrier_time = now

    def _arm(self, request: ControlRequest, now: float) -> None:
        if request.connection and request.bundle not in self.checksums:
            raise UserError(f"cannot arm: {_OTHER_BUNDLE_REASON}")
        owner_id = self._get_lease_owner(now)
        is_armed = self.state_machine.state == "armed"
        if is_armed and owner_id and request.connection not in (0, owner_id):
            raise UserError(f"cannot arm: {_OTHER_CLIENT_REASON}")
        self.state_machine.arm(now)
        self._grant_lease(request.connection or owner_id, now)

    def _swap_bundle(self, path: str) -> None:
        if self.state_machine.state == "armed":
            raise UserError("cannot swap the bundle while armed; disarm first")
        try:
            bundle = Bundle(path)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from None
        if difference := find_spec_difference(bundle.spec, self.bundle.spec):
            raise UserError(f"cannot swap, so restart the node and its client: {difference}")
        snapshot = self.create_snapshot()
        self._load_bundle(bundle)
        self.restore_snapshot(snapshot)

    def _get_lease_owner(self, now: float) -> int:
        """Return the lease owner, or 0. An idle client's lease expires unless the node is armed."""
        is_active = now - self.lease.last_seen_time <= self.bundle.spec.timing.max_silence
        return self.lease.owner_id if is_active or self.state_machine.state == "armed" else 0

    def _grant_lease(self, connection: int, now: float) -> None:
        if connection != self.lease.owner_id:
            self.lease.grant(connection, now)
            self._supervisor.history.clear_history()
            self.state_machine.was_in_control = False

    def _handle_action_request(self, request: ActionRequest, now: float) -> ActionResponse:
        lease, state_machine = self.lease, self.state_machine
        if request.stop:
            self._stop(now)
        if request.bundle not in self.checksums:
            return self._reject_request(request, _OTHER_BUNDLE_REASON)
        if not request.connection:
            return self._reject_request(request, "an observation needs a connection other than 0")
        if request.connection != lease.owner_id:
            if self._get_lease_owner(now):
                state = state_machine.state
                prefix = "" if state == "armed" else f"{state}: {state_machine.reason}; "
                return self._reject_request(request, prefix + _OTHER_CLIENT_REASON)
            self._grant_lease(request.connection, now)
        if request.sequence <= lease.sequence:
            return self._reject_request(request, "the observation is repeated or out of order")
        lease.sequence, lease.last_seen_time = request.sequence, now
        if request.lost_contact:
            state_machine.disarm("the client lost contact with the node")
        if was_armed := state_machine.state == "armed":
            lease.has_acted_while_armed = True

        observation, self._supervisor.applied_actions, fault = self._unpack_request(request)
        costs = None
        if (
            lease.has_acted_while_armed
            and request.costs
            and len(request.costs) == self._constraint_count
        ):
            costs = [request.costs]
        step = self._supervisor.step(observation, now, request.elapsed, request.age, fault, costs)
        action, source, reason, predicted_costs = self._last_command = step[0]
        self.collector.record_command(source, request.round_trip, request.missed)
        self._call_rate.add_interval(request.elapsed)
        if was_armed and state_machine.state == "stopped":
            lease.barrier_time = now
        if self.options.shadow and source != "fallback":
            source, reason = "fallback", f"{ReasonCode.SHADOW}: the {source} would command"
        action_bytes = b"" if source == "fallback" else action.tobytes()
        header = request.connection, request.sequence, state_machine.state, lease.last_reset
        return ActionResponse(*header, source, action_bytes, reason, predicted_costs)

    def _reject_request(self, request: ActionRequest, reason: str) -> ActionResponse:
        state = self.state_machine.state
        header = request.connection, request.sequence, state, self.lease.last_reset
        return ActionResponse(*header, "fallback", b"", reason, {})

    def _unpack_request(self, request: ActionRequest) -> tuple[Floats, Floats | None, Fault | None]:
        """Return the observation and the applied command as batches of one, and any fault."""
        observation: Floats
        sizes, expected_sizes = (len(request.observation), len(request.applied)), self._byte_sizes
        if sizes != expected_sizes:
            problem = f"the observation and command have {sizes} bytes, expected {expected_sizes}"
            observation = np.full(self._observation_shape, np.nan, np.float32)
            return observation, None, Fault(ReasonCode.MALFORMED, problem)
        # The observation is returned despite any other fault, since it may violate a hard limit.
        observation = np.ndarray(self._observation_shape, _FLOAT32, request.observation)
        if request.malformed:
            problem = request.malformed[:2000]
        elif request.costs and len(request.costs) != self._constraint_count:
            problem = f"there are {len(request.costs)} costs, expected {self._constraint_count}"
        elif not math.isfinite(sum(self._unpack_action(request.applied))):
            problem = "the applied command is not finite"
        else:
            return observation, np.ndarray(self._action_shape, _FLOAT32, request.applied), None
        return observation, None, Fault(ReasonCode.MALFORMED, problem)
