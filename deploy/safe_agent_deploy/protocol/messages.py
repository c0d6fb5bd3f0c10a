"""Messages between a client and the node: one msgpack map per ZeroMQ frame.

Arrays are little-endian float32 bytes. docs/protocol.md describes every field.
"""

from typing import Literal

import msgspec

from safe_agent_deploy.core.reason_codes import Source
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.protocol.diagnostics import Diagnostics
from safe_agent_deploy.safety.state_machine import ArmingState

VERSION: Literal[1] = 1
FLOAT32 = "<f4"

Operation = Literal["status", "arm", "disarm", "stop", "reset", "swap"]


class _Message(msgspec.Struct, omit_defaults=True, gc=False):
    pass


# Unknown fields are rejected, so that a misspelled `age` cannot default to 0.
class ActionRequest(_Message, tag="act", forbid_unknown_fields=True):
    """One observation, for which the client requests an action. Times are in seconds."""

    connection: int
    """A random, nonzero ID that each client generates."""
    sequence: int
    bundle: str
    """The checksum of the bundle whose spec the client holds."""
    observation: bytes
    applied: bytes
    """The command that the robot last applied. Rate limits are relative to it."""
    elapsed: float
    """The time since that command, on the robot's clock."""
    age: float = 0.0
    costs: list[float] = []
    """The previous step's cost for each constraint, or NaN if it was not measured."""
    malformed: str = ""
    """Why the client could not convert its caller's input to an observation."""
    lost_contact: bool = False
    """The client has had no response for over `max_silence`, so the policy must not resume."""
    stop: bool = False
    """The client has latched a stop that the node has not acknowledged."""
    round_trip: float = 0.0
    missed: int = 0
    """For diagnostics: the last response's round-trip time, and the deadlines missed since."""


class ControlRequest(_Message, tag="ask"):
    """A status query, or an operation on the node's state."""

    operation: Operation = msgspec.field(name="verb")
    connection: int = 0
    """0 for an operator, which controls no robot."""
    bundle: str = ""
    """For arm, the checksum that a client holds. For swap, a path on the node's machine."""
    clock: float = 0.0
    """For arm, reset and swap: the `clock` of a recent status, which bounds the request's age."""
    sequence: int = 0


class ActionResponse(_Message, tag="answer"):
    """The node's decision on one `ActionRequest`."""

    connection: int
    sequence: int
    state: ArmingState
    last_reset: float
    source: Source
    action: bytes
    """Empty for the fallback, which the client computes."""
    reason: str
    predicted_costs: dict[str, float]


class StatusResponse(_Message, tag="status"):
    """The node's state after it has executed a `ControlRequest`."""

    version: Literal[1]
    sequence: int
    state: ArmingState
    reason: str
    shadow: bool
    bundle: str
    over_budget: bool
    clock: float
    last_reset: float
    """The node's clock at its last reset, or 0 if there was none since it started."""
    topics: str
    """The endpoint on which the node publishes."""
    diagnostics: Diagnostics
    spec: Spec


class ErrorResponse(_Message, tag="refusal"):
    """The reply to a request that is undecodable or rejected."""

    reason: str
    sequence: int = 0


Request = ActionRequest | ControlRequest
Reply = ActionResponse | StatusResponse | ErrorResponse

encode = msgspec.msgpack.encode
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
_request_decoder = msgspec.msgpack.Decoder(Request)
_reply_decoder = msgspec.msgpack.Decoder(Reply)


def decode_request(frame: bytes) -> Request | ErrorResponse:
    """Decode `frame`, or return an `ErrorResponse` that says why it is invalid."""
    try:
        return _request_decoder.decode(frame)
    except _DECODE_ERRORS as error:
        return ErrorResponse(f"unreadable request: {error!s:.200}")


def decode_reply(frame: bytes) -> Reply:
    """Decode `frame`, or return an `ErrorResponse` that says why it is invalid."""
    try:
        return _reply_decoder.decode(frame)
    except _DECODE_ERRORS as error:
        return ErrorResponse(f"unreadable reply: {error!s:.200}")
