"""The robot's end of the socket. It owns the deadline and the fallback, since a node can crash."""

import math
import secrets
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from operator import le
from typing import Self

import numpy as np
import zmq

from safe_agent_deploy import DEFAULT_ENDPOINT
from safe_agent_deploy.client.control_requests import REQUEST_TIMEOUT_SECONDS, send_control_request
from safe_agent_deploy.client.io_mapping import IOMapping
from safe_agent_deploy.client.stop_latch import BlockReason, StopLatch
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.command import Command, Costs, Observation
from safe_agent_deploy.core.errors import NodeError, UserError
from safe_agent_deploy.core.reason_codes import ReasonCode
from safe_agent_deploy.core.spec_validation import validate_spec
from safe_agent_deploy.protocol import messages, transport
from safe_agent_deploy.protocol.messages import (
    ActionRequest,
    ActionResponse,
    Operation,
    StatusResponse,
)
from safe_agent_deploy.safety.call_rate import CallRateMonitor
from safe_agent_deploy.safety.fallback import Fallback, require_position
from safe_agent_deploy.safety.guards import Guards

_FLOAT32 = np.dtype(messages.FLOAT32)
_CLOSE_TIMEOUT_SECONDS = 0.2
_MAX_RESERVE_SECONDS = 2e-3
_RESERVE_FRACTION = 0.15
"""The fraction of the timeout that is reserved for wake-up latency and computing the fallback."""


class Client:
    """A connection to a node. One thread calls `act` and `close`; any thread may call the rest.

    Args:
        endpoint: The node's address, `tcp://HOST:PORT` or `ipc://PATH`.
        timeout: The deadline of each `act`, in seconds. Defaults to one control period.
        labels: The robot's order of values in a flat observation. Defaults to the policy's.
        actuators: The robot's order of actuators. Defaults to the policy's.
        keys: A directory from `safe-node keygen`.
        connect_timeout: The seconds to wait for the node's first reply.

    Raises:
        NodeError: No node replied within `connect_timeout`.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        timeout: float | None = None,
        *,
        labels: Sequence[str] | None = None,
        actuators: Sequence[str] | None = None,
        keys: transport.KeyDirectory = None,
        connect_timeout: float = 5.0,
    ) -> None:
        for name, seconds in [("timeout", timeout), ("connect_timeout", connect_timeout)]:
            if seconds is not None and not 0 < seconds <= 3600:
                raise UserError(f"{name} must be above 0 and at most 3600 seconds, got {seconds}")
        self._endpoint, self._keys = endpoint, keys
        status = send_control_request(endpoint, "status", timeout=connect_timeout, keys=keys)
        validate_spec(status.spec)
        self.spec, self._bundle_checksum = status.spec, status.bundle
        self.timeout = timeout or self.spec.period
        reserve = min(_RESERVE_FRACTION * self.timeout, _MAX_RESERVE_SECONDS)
        self._receive_timeout = self.timeout - reserve
        self._io_mapping = IOMapping(self.spec, labels, actuators)
        self.actuators = self._io_mapping.actuators
        guards = Guards(self.spec)
        self._action_low = guards.action_low.tolist()
        self._action_high = guards.action_high.tolist()
        self._action_format = struct.Struct(f"<{len(self._action_low)}f")
        self._fallback = Fallback(self.spec, guards)
        self._call_rate = CallRateMonitor(self.spec.period)
        self._latch = StopLatch(status)
        self._hold_request_count = self._applied_hold_count = self._applied_reset_count = 0
        self._connection_id = 1 + secrets.randbits(62)
        self._sequence = self._missed_count = 0
        self._applied_action, self._round_trip = b"", 0.0
        self._first_miss_time = math.inf
        self._unconfirmed_arm_count = self._resolved_arm_count = 0
        self._dealer = transport.connect(endpoint, keys)
        self._receiver, self._is_closed = transport.DeadlineReceiver(self._dealer), False
        transport.wait_until_ready(self._dealer, zmq.POLLOUT, time.monotonic() + connect_timeout)

    def act(
        self,
        observation: Observation,
        age: float = 0.0,
        elapsed: float | None = None,
        costs: Costs | None = None,
    ) -> Command:
        """Return, within `timeout`, the command for this observation or else the fallback.

        Args:
            observation: A flat array, or a mapping from channel names to values.
            age: The seconds since the sensors were read.
            elapsed: The seconds since the previous call, for rate limits. Measured by default.
            costs: The previous step's measured costs, by constraint name.

        Raises:
            NoValidPositionError: A `hold` fallback has had no valid position yet, or none since
                a gap in the calls.
        """
        start_time, latch = time.monotonic(), self._latch
        inputs = self._io_mapping.convert_inputs(observation, age, elapsed, costs, start_time)
        values, age, elapsed, cost_values, fault = inputs
        stop_count, reset_count = latch.stop_count, latch.reset_count
        unconfirmed_arm_count = self._unconfirmed_arm_count
        self._sequence += 1
        request = ActionRequest(
            self._connection_id,
            self._sequence,
            self._bundle_checksum,
            values.tobytes(),
            self._applied_action or self._fallback.compute_resting_action(values, age).tobytes(),
            elapsed,
            age,
            cost_values,
            fault.detail if fault else "",
            start_time - self._first_miss_time > self.spec.timing.max_silence
            or unconfirmed_arm_count > self._resolved_arm_count,
            stop_count > latch.acknowledged_count,
            self._round_trip,
            self._missed_count,
        )
        if (response := self._request_action(request, start_time)) is None:
            self._first_miss_time = min(self._first_miss_time, start_time)
            self._missed_count += 1
        else:
            self._first_miss_time = math.inf
            self._missed_count = 0
            self._resolved_arm_count = unconfirmed_arm_count
            if request.stop:
                latch.acknowledge(stop_count)
        self._call_rate.add_interval(elapsed)
        block_reason = latch.get_block_reason(response, reset_count)
        command = self._select_command(response, block_reason, values, age, elapsed)
        return self._io_mapping.reorder_action(command)

    def arm(self) -> None:
        """Take control and let the policy command. Raises `NodeError` while a stop is latched."""
        if self._is_closed:
            raise NodeError("cannot arm: this client is closed")
        if self._latch.is_engaged:
            raise NodeError("cannot arm: this client has stopped the robot; reset first")
        unconfirmed_arm_count = self._unconfirmed_arm_count
        try:
            reason = self._request_and_update_latch("status")
            if reason is BlockReason.STOPPED_BEFORE_RESTART:
                raise NodeError(f"cannot arm: {reason}")
            self._send_control_request("arm")
        except NodeError:
            # The node may have armed despite the error. The next observation disarms it.
            self._unconfirmed_arm_count += 1
            raise
        self._first_miss_time, self._resolved_arm_count = math.inf, unconfirmed_arm_count

    def stop(self) -> None:
        """Latch a stop locally and on the node. The local latch holds even on a `NodeError`."""
        stop_count = self._latch.stop()
        self._send_control_request("stop")
        self._latch.acknowledge(stop_count)

    def reset(self) -> None:
        """Clear a stop, locally and on the node, and leave the node disarmed."""
        stop_count = self._latch.stop_count
        self._request_and_update_latch("reset")
        self._latch.clear(stop_count)

    def hold_anew(self) -> None:
        """Make a `hold` fallback capture the next position, after external motion."""
        self._hold_request_count += 1

    def status(self) -> StatusResponse:
        """Return the node's state and diagnostics. Raises `NodeError` if it does not reply."""
        return self._send_control_request("status")

    def close(self) -> None:
        """Disconnect. Resend an unacknowledged stop, or else disarm if in control."""
        if not self._is_closed:
            self._is_closed = True
            self._dealer.close()
            is_stop_pending = self._latch.stop_count > self._latch.acknowledged_count
            operation: Operation = "stop" if is_stop_pending else "disarm"
            with suppress(UserError):
                self._send_control_request(operation, _CLOSE_TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send_control_request(
        self, operation: Operation, timeout: float = REQUEST_TIMEOUT_SECONDS
    ) -> StatusResponse:
        return send_control_request(
            self._endpoint,
            operation,
            self._connection_id,
            self._bundle_checksum,
            timeout,
            self._keys,
        )

    def _request_and_update_latch(self, operation: Operation) -> BlockReason | None:
        reset_count = self._latch.reset_count
        return self._latch.get_block_reason(self._send_control_request(operation), reset_count)

    def _request_action(self, request: ActionRequest, start_time: float) -> ActionResponse | None:
        self._round_trip, dealer = 0.0, self._dealer
        if self._is_closed or not transport.try_send(dealer, messages.encode(request)):
            return None
        while (frame := self._receiver.receive(start_time + self._receive_timeout)) is not None:
            reply = messages.decode_reply(frame)
            if (
                isinstance(reply, ActionResponse)
                and reply.sequence == request.sequence
                and reply.connection == request.connection
            ):
                # This process may have been suspended while the response was queued.
                self._round_trip = time.monotonic() - start_time
                return reply if self._round_trip <= self.timeout else None
        return None

    def _select_command(
        self,
        response: ActionResponse | None,
        block_reason: BlockReason | None,
        observation: Floats,
        age: float,
        elapsed: float,
    ) -> Command:
        # Other threads only increment counters, so that only this thread accesses the fallback.
        if (hold_request_count := self._hold_request_count) != self._applied_hold_count:
            self._applied_hold_count = hold_request_count
            self._fallback.hold_anew()
        if (reset_count := self._latch.reset_count) != self._applied_reset_count:
            self._applied_reset_count = reset_count
            self._fallback.reset()
        if block_reason:
            reason = block_reason.value
        elif response is None:
            reason = f"{ReasonCode.NO_ANSWER}: the node did not respond within {self.timeout:g} s"
        elif response.source == "fallback":
            reason = response.reason
        elif (action := self._decode_action(response.action)) is None:
            reason = f"{ReasonCode.BAD_ANSWER}: the node's action is outside the actuators' bounds"
        else:
            self._fallback.record_policy_step(observation, np.frombuffer(response.action, _FLOAT32))
            self._applied_action = response.action
            return Command(action, response.source, response.reason, response.predicted_costs)
        action = self._fallback.compute_action(observation, age, elapsed, reason)
        require_position(self.spec, action, reason)
        self._applied_action = action.tobytes()
        return Command(action, "fallback", reason, response.predicted_costs if response else {})

    def _decode_action(self, action_bytes: bytes) -> Floats | None:
        if len(action_bytes) != self._action_format.size:
            return None
        values = self._action_format.unpack(action_bytes)
        # NaN fails both comparisons.
        if all(map(le, self._action_low, values)) and all(map(le, values, self._action_high)):
            return np.ndarray(len(values), _FLOAT32, bytearray(action_bytes))
        return None
