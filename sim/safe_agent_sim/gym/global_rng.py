"""Seeded, isolated states of `np.random` and `random`, for envs that draw from those modules."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_LOCK = threading.RLock()


@contextmanager
def preserve_global_rng() -> Iterator[None]:
    """Restore both global generators on exit. Blocks on different threads run one at a time."""
    with _LOCK:
        bit_generator = np.random.get_bit_generator()
        numpy_state, python_state = np.random.get_state(legacy=False), random.getstate()
        try:
            yield
        finally:
            np.random.set_bit_generator(bit_generator)
            if numpy_state["has_gauss"]:
                # `set_bit_generator` discards the cached normal variate.
                np.random.set_state(numpy_state)
            random.setstate(python_state)


class GlobalRngState:
    """One env's state of both global generators. Enter it only inside `preserve_global_rng`.

    With a state for each env, replaying one episode does not depend on the other envs' draws.
    """

    def __init__(self, seed: int) -> None:
        # The default type, which an env's own call of `np.random.get_state()` requires.
        self._bit_generator = np.random.MT19937(0)
        self.set_seed(seed)

    def set_seed(self, seed: int) -> None:
        """Restart both sequences from `seed`, in [0, 2**32)."""
        self._seed, self._entry_count = seed, 0

    def __enter__(self) -> None:
        np.random.set_bit_generator(self._bit_generator)
        if not self._entry_count:
            np.random.seed(self._seed)
        # `random` has no swappable generator, and reseeding takes a third of the time of a copy.
        random.seed(self._entry_count << 32 | self._seed)
        self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        """`preserve_global_rng` restores the caller's state, once for a batch of envs."""
