"""Events that a node sends to its recorder and publisher. Times are on the node's clock."""

from typing import Any, Literal

import msgspec
from msgspec import field

from safe_agent_deploy.core.reason_codes import Source
from safe_agent_deploy.core.spec import HistorySpec, Spec
from safe_agent_deploy.protocol.diagnostics import Diagnostics
from safe_agent_deploy.protocol.messages import Request
from safe_agent_deploy.safety.state_machine import ArmingState

VERSION: Literal[2] = 2
"""In version 1, rate limits and history persisted across an arming."""


class NodeSnapshot(msgspec.Struct):
    """All the state on which a node's next decision depends."""

    components: dict[str, dict[str, Any]] = field(name="parts")
    """The state of each component of the node, by stored key."""
    reported_costs: list[list[float]] = field(name="reports")
    """For each constraint, the costs in the budget window."""
    memory: HistorySpec
    history: bytes = field(name="past")
    frozen_detector: bytes = b""
    clock_steps: int | msgspec.UnsetType = msgspec.UNSET
    """The steps of the gait clock since arming, if the policy has one."""


class Decision(msgspec.Struct, array_like=True, gc=False):
    """The command for one observation, and the network outputs that it is based on."""

    source: Source
    reason: str
    action: bytes
    """Empty for the fallback. In shadow mode, the action that would have been sent."""
    outputs: bytes
    """The network's four outputs, concatenated."""


class _Event(msgspec.Struct, array_like=True, gc=False):
    time: float


class SnapshotEvent(_Event, tag="opening"):
    """The node's configuration and state, from which a replay can start."""

    version: Literal[1, 2]
    unix_time: float
    spec: Spec
    bundles: list[str]
    """The checksums that clients may hold; the last is being served."""
    shadow: bool
    blend: float
    snapshot: NodeSnapshot


class RequestEvent(_Event, tag="handled"):
    """A handled request, with the decision on it and the time that it took."""

    request: Request
    decision: Decision | None
    compute_seconds: float


class StateEvent(_Event, tag="changed"):
    """The arming state, sent on each change and periodically."""

    state: ArmingState
    reason: str
    shadow: bool
    bundle: str


class DiagnosticsEvent(_Event, tag="measured"):
    """The periodic diagnostics report."""

    diagnostics: Diagnostics


Event = SnapshotEvent | RequestEvent | StateEvent | DiagnosticsEvent
decode_batch = msgspec.msgpack.Decoder(list[Event]).decode
