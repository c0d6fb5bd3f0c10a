"""The client's own record of stops, since a node can crash and lose its state."""

import threading
from enum import StrEnum

from safe_agent_deploy.protocol.messages import ActionResponse, StatusResponse


class BlockReason(StrEnum):
    """Why the client overrides the node with the fallback. Values are command reasons."""

    LOCAL_STOP = "stopped: on request"
    STOPPED_BEFORE_RESTART = "stopped: the node was stopped before it restarted; reset first"
    CONCURRENT_RESET = "disarmed: reset"


class StopLatch:
    """Thread-safe. Callers read `stop_count` and `reset_count` before they send a request.

    These are counters, not flags, so that an in-flight reply cannot undo a later stop or reset.
    """

    def __init__(self, status: StatusResponse) -> None:
        # Re-entrant, so that a signal handler can stop the robot in the middle of `act`.
        self._lock = threading.RLock()
        self.stop_count = self.acknowledged_count = self._cleared_count = 0
        self.reset_count = 0
        """The number of node resets observed."""
        self._is_node_stopped, self._last_reset = status.state == "stopped", status.last_reset

    @property
    def is_engaged(self) -> bool:
        """Whether this client has stopped the robot and not reset it."""
        return self.stop_count > self._cleared_count

    def stop(self) -> int:
        """Latch a stop, and return the new `stop_count`."""
        with self._lock:
            self.stop_count += 1
            return self.stop_count

    def acknowledge(self, stop_count: int) -> None:
        """Record that the node has received the first `stop_count` stops."""
        with self._lock:
            self.acknowledged_count = max(self.acknowledged_count, stop_count)

    def clear(self, stop_count: int) -> None:
        """Clear the first `stop_count` stops. A later one stays latched."""
        with self._lock:
            self._cleared_count = max(self._cleared_count, stop_count)
            self.acknowledge(stop_count)

    def get_block_reason(
        self, reply: ActionResponse | StatusResponse | None, reset_count: int
    ) -> BlockReason | None:
        """Update the latch from `reply`, and return why the policy must not command, if so."""
        with self._lock:
            if reply is not None and reset_count == self.reset_count:
                # A restarted node reports `last_reset` 0, so a stop survives the restart.
                if reply.last_reset not in (0, self._last_reset):
                    self._is_node_stopped, self._last_reset = False, reply.last_reset
                    self.reset_count += 1
                if reply.state == "stopped":
                    self._is_node_stopped = True
                elif self._is_node_stopped and not self.is_engaged:
                    return BlockReason.STOPPED_BEFORE_RESTART
            elif reply is not None and not self.is_engaged:
                return BlockReason.CONCURRENT_RESET
            return BlockReason.LOCAL_STOP if self.stop_count > self._cleared_count else None
