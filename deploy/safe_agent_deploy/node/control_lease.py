"""Which client is in control. Only its observations update the history or spend the budget."""

import math
from typing import ClassVar

from safe_agent_deploy.core.errors import UserError

MAX_REQUEST_AGE_SECONDS = 0.5
"""An older request that permits motion is rejected, since its sender may have timed out."""


class ControlLease:
    """The owner of control, and the ordering of requests. Times are on the node's clock."""

    STATE_KEYS: ClassVar = {
        "holder": "owner_id",
        "has_driven": "has_acted_while_armed",
        "sequence": "sequence",
        "heard_at": "last_seen_time",
        "last_reset": "last_reset",
        "barrier": "barrier_time",
    }

    def __init__(self, now: float) -> None:
        self.owner_id = 0
        """A connection ID, or 0 for none."""
        self.has_acted_while_armed = False
        """The owner has sent an observation while the node was armed."""
        self.sequence = -1
        self.last_seen_time = -math.inf
        self.last_reset = 0.0
        self.barrier_time = now
        """A request that permits motion must have been created after this time."""

    def grant(self, connection: int, now: float) -> None:
        """Make `connection` the owner."""
        self.owner_id = connection
        self.has_acted_while_armed = False
        self.sequence = -1
        self.last_seen_time = now

    def accept_request(self, operation: str, request_time: float, now: float) -> None:
        """Accept a request that permits motion, at most once.

        Raises:
            UserError: `request_time` is too old, in the future, or before `barrier_time`.
        """
        if not now - MAX_REQUEST_AGE_SECONDS <= request_time <= now:
            raise UserError(
                f"cannot {operation}: request age {now - request_time:.3f} s is outside "
                f"[0, {MAX_REQUEST_AGE_SECONDS}] s; try again"
            )
        if request_time < self.barrier_time:
            raise UserError(f"cannot {operation}: a stop or another request superseded it")
        self.barrier_time = now
