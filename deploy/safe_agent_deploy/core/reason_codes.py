"""Command sources, and the reasons why a command does not come from the policy.

A reason is text of the form `[<state>: ]<code>: <detail>`. Only `parse_reason` interprets it.
"""

from enum import StrEnum
from typing import Literal, NamedTuple

Source = Literal["policy", "recovery", "fallback"]


class ReasonCode(StrEnum):
    """The values are the documented prefixes of `Command.reason`."""

    MALFORMED = "malformed"
    NOT_FINITE = "not finite"
    IMPLAUSIBLE = "implausible"
    STALE = "stale"
    UNFAMILIAR = "unfamiliar"
    FROZEN = "frozen"
    OUT_OF_RANGE = "out of range"
    HARD_LIMIT = "hard limit"
    NETWORK = "network"
    RECOVERY_TIMEOUT = "recovery"
    SHADOW = "shadow"
    NO_ANSWER = "no answer"
    BAD_ANSWER = "bad answer"


class Fault(NamedTuple):
    """A failed check on one observation. With `latches`, it stops the robot immediately."""

    code: ReasonCode
    detail: str
    latches: bool = False

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class ParsedReason(NamedTuple):
    """The machine-readable parts of a reason."""

    prefix: str
    """The text before the first colon: a state, a code, or a constraint's name during recovery."""
    state: Literal["disarmed", "stopped"] | None
    """None if the reason names no arming state."""
    code: ReasonCode | None
    """None if the reason has no code, as in `stopped: on request`."""


_CODES = {code.value: code for code in ReasonCode}
_STATES: dict[str, Literal["disarmed", "stopped"]] = {"disarmed": "disarmed", "stopped": "stopped"}


def parse_reason(reason: str) -> ParsedReason:
    """Parse the reason of a fallback command, such as one received from a node.

    For a recovery command only `prefix` is meaningful, since a constraint may have any name.
    """
    prefix, _, remainder = reason.partition(": ")
    state = _STATES.get(prefix)
    return ParsedReason(prefix, state, _CODES.get(remainder.partition(":")[0] if state else prefix))
