"""The memory limit of this process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the smaller of the physical memory and any cgroup limit, in bytes."""
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [physical_bytes]
    for path in _list_cgroup_limit_files(root):
        # For a cgroup without a limit, the file is absent or contains `max`.
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _list_cgroup_limit_files(root: Path) -> Iterator[Path]:
    """Yield the limit files of this process's cgroups and their ancestors, for cgroup v1 and v2."""
    memberships, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in memberships.read_text().splitlines() if memberships.is_file() else ():
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for ancestor in (group, *group.parents):
            if not controllers:
                yield mount / ancestor / "memory.max"
            elif "memory" in controllers.split(","):
                yield mount / "memory" / ancestor / "memory.limit_in_bytes"
