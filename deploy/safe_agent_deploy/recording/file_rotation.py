"""Rotation of recordings: flight.mcap is the newest file, and flight.000001.mcap the oldest."""

import fcntl
import os
import re
import time
from pathlib import Path
from typing import BinaryIO

from safe_agent_deploy.core.errors import UserError

PROFILE = "safe-agent"
REPLAY_TOPIC = "/replay"
MIN_BYTES = 1_000_000
_FILE_COUNT = 8
_LOCK_TIMEOUT_SECONDS = 3.0
"""The writer for a node that was just killed may still be finishing."""


class RotatingFiles:
    """Files that total at most `max_bytes`. The oldest are deleted first."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path, self.max_bytes = path, max_bytes
        self.rotation_bytes = max_bytes // _FILE_COUNT
        """The size at which a file is due for rotation. No file exceeds twice this."""

    def validate(self) -> None:
        """Raise `UserError` unless `path` is writable and is free or an unlocked recording."""
        path = self.path
        if self.max_bytes < MIN_BYTES:
            raise UserError(f"a recording needs at least {MIN_BYTES // 10**6} MB")
        if path.suffix != ".mcap":
            raise UserError(f"cannot record to {path}: the name must end in .mcap")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise UserError(f"cannot record to {path}: {path.parent} is not a writable directory")
        if os.path.lexists(path):
            if not _is_recording(path):
                raise UserError(f"cannot record to {path}: it exists and is not a recording")
            _wait_until_unlocked(path)

    def rotate(self) -> BinaryIO:
        """Rename the current file, delete the oldest as needed, and return a new, locked file."""
        rotated_paths = self._find_rotated_paths()
        if self.path.exists():
            _wait_until_unlocked(self.path)
            if self.path.stat().st_size:
                file_number = max(rotated_paths, default=0) + 1
                target = self.path.with_suffix(f".{file_number:06}.mcap")
                rotated_paths[file_number] = self.path.rename(target)
            else:
                self.path.unlink()
        total_bytes = 0
        for _, path in sorted(rotated_paths.items(), reverse=True):
            if _is_recording(path):
                total_bytes += path.stat().st_size
                if total_bytes > self.max_bytes - 2 * self.rotation_bytes:
                    path.unlink()
        file = self.path.open("xb")
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def _find_rotated_paths(self) -> dict[int, Path]:
        pattern = re.compile(rf"{re.escape(self.path.stem)}\.([0-9]{{6,}})\.mcap")
        matches = ((pattern.fullmatch(path.name), path) for path in self.path.parent.iterdir())
        return {int(match[1]): path for match, path in matches if match}


def _is_recording(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(64)
    return not header or (header.startswith(b"\x89MCAP") and PROFILE.encode() in header)


def _wait_until_unlocked(path: Path) -> None:
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    with path.open("rb") as file:
        while True:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise UserError(
                        f"cannot record to {path}: another node has locked it"
                    ) from None
                time.sleep(0.02)
