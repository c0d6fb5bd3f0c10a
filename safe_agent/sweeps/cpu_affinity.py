"""CPU affinity of a run. Ray counts the CPUs that it allocates, but does not enforce them."""

import os
import random
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def pin_cores(core_count: int) -> Iterator[None]:
    """Pin this thread and its children to `core_count` cores, preferring unlocked ones."""
    allowed_cores = os.sched_getaffinity(0)
    # Shuffled, because containers on one host cannot see each other's locks.
    candidates = random.sample(sorted(allowed_cores), len(allowed_cores))
    with ExitStack() as locks:
        locked_cores: list[int] = []
        for core in candidates:
            if len(locked_cores) < core_count and _try_lock_core(core, locks):
                locked_cores.append(core)
        other_cores = [core for core in candidates if core not in locked_cores]
        os.sched_setaffinity(0, (locked_cores + other_cores)[:core_count])
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed_cores)


def _try_lock_core(core: int, locks: ExitStack) -> bool:
    """Bind an abstract socket: a lock that needs no file, and is released on process exit."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0safe-agent-core-{core}")
    except OSError:
        lock.close()
        return False
    locks.enter_context(lock)
    return True
