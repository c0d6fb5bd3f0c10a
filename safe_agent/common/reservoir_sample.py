"""Reservoir sampling of the rows of a stream."""

import numpy as np

from safe_agent_deploy.core.arrays import Floats


class ReservoirSample:
    """A uniform sample of at most `size` rows: those with the smallest random keys."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._rng = np.random.default_rng(0)
        self._batches: list[tuple[Floats, Floats]] = []

    def add(self, rows: Floats) -> None:
        """Add `rows` [N, ...] to the stream."""
        self._batches.append((self._rng.random(len(rows)), rows))
        if sum(len(keys) for keys, _ in self._batches) > 4 * self._size or len(self._batches) > 100:
            self._batches = [self._select_smallest_keys()]

    @property
    def rows(self) -> Floats:
        return self._select_smallest_keys()[1]

    def _select_smallest_keys(self) -> tuple[Floats, Floats]:
        keys, rows = map(np.concatenate, zip(*self._batches, strict=True))
        indices = keys.argsort()[: self._size]
        return keys[indices], rows[indices]
