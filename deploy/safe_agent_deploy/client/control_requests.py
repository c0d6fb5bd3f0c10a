"""Control requests to a node: status, arm, disarm, stop, reset and swap."""

import time

import zmq

from safe_agent_deploy.core.errors import NodeError
from safe_agent_deploy.protocol import messages, transport
from safe_agent_deploy.protocol.messages import (
    ActionResponse,
    ControlRequest,
    ErrorResponse,
    Operation,
    StatusResponse,
)

REQUEST_TIMEOUT_SECONDS = 2.0
_RESEND_INTERVAL_SECONDS = 0.25
_TIMESTAMPED_OPERATIONS = ("arm", "reset", "swap")


def send_control_request(
    endpoint: str,
    operation: Operation,
    connection: int = 0,
    bundle: str = "",
    timeout: float = REQUEST_TIMEOUT_SECONDS,
    keys: transport.KeyDirectory = None,
) -> StatusResponse:
    """Execute `operation` on the node at `endpoint`, and return its resulting status.

    Each call has its own socket, so it is thread-safe and cannot receive another call's reply.

    Args:
        connection: A client's connection ID, or 0 for an operator.
        bundle: For arm, the client's bundle checksum. For swap, a path on the node's machine.
        timeout: The total seconds to wait.

    Raises:
        NodeError: The node rejected the request, or did not reply within `timeout`.
    """
    deadline = time.monotonic() + timeout
    with transport.connect(endpoint, keys) as dealer:

        def request_status(request: ControlRequest) -> StatusResponse:
            if (reply := _send_and_receive(dealer, request, deadline)) is None:
                hint = ", or it rejected these keys" if keys else ", or it needs keys"
                raise NodeError(
                    f"no node answered {operation!r} at {endpoint} within {timeout:g} s{hint}"
                )
            if isinstance(reply, ErrorResponse):
                raise NodeError(f"{endpoint}: {reply.reason}")
            return reply

        clock = 0.0
        if operation in _TIMESTAMPED_OPERATIONS:
            clock = request_status(ControlRequest("status", sequence=1)).clock
        return request_status(ControlRequest(operation, connection, bundle, clock, sequence=2))


def _send_and_receive(
    dealer: transport.Socket, request: ControlRequest, deadline: float
) -> StatusResponse | ErrorResponse | None:
    """Return the reply, or None at `deadline`. An idempotent request, such as stop, is resent."""
    while transport.wait_until_ready(dealer, zmq.POLLOUT, deadline):
        if not transport.try_send(dealer, messages.encode(request)):
            continue
        resend_time = min(deadline, time.monotonic() + _RESEND_INTERVAL_SECONDS)
        receive_deadline = deadline if request.operation in _TIMESTAMPED_OPERATIONS else resend_time
        while transport.wait_until_ready(dealer, zmq.POLLIN, receive_deadline):
            reply = messages.decode_reply(dealer.recv())
            if not isinstance(reply, ActionResponse) and reply.sequence in (0, request.sequence):
                return reply
    return None
