"""A per-peer limit on the request rate."""

REQUESTS_PER_SECOND = 200
BURST_SIZE = 200
_MAX_PEERS = 1024


class RateLimiter:
    """A token bucket for each peer."""

    def __init__(self) -> None:
        self._buckets: dict[bytes, tuple[float, float]] = {}

    def try_acquire(self, peer: bytes, now: float) -> bool:
        """Take a token for `peer` at `now` (s). Return False if its bucket is empty."""
        tokens, previous_time = self._buckets.pop(peer, (BURST_SIZE, now))
        tokens = min(tokens + (now - previous_time) * REQUESTS_PER_SECOND, BURST_SIZE)
        is_acquired = tokens >= 1
        self._buckets[peer] = tokens - is_acquired, now
        if len(self._buckets) > _MAX_PEERS:
            del self._buckets[next(iter(self._buckets))]
        return is_acquired
