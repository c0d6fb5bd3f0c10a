"""A node's latched stop, stored in a file so that it survives a restart."""

import hashlib
import logging
import os
from pathlib import Path

from safe_agent_deploy.core.errors import UserError

_MAX_REASON_LENGTH = 2000
_log = logging.getLogger(__name__)


def get_default_state_directory() -> Path:
    """Return a systemd service's first `StateDirectory=`, or else the XDG state directory."""
    if service_directories := os.environ.get("STATE_DIRECTORY"):
        return Path(service_directories.partition(":")[0])
    root = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(root, "safe-agent")


class StopStore:
    """One file for each `endpoint`. It exists while the node is stopped, and holds the reason."""

    def __init__(self, directory: Path, endpoint: str) -> None:
        if endpoint.startswith("ipc://"):
            endpoint = f"ipc://{Path(endpoint.removeprefix('ipc://')).resolve()}"
        self._path = directory / f"stop-{hashlib.sha256(os.fsencode(endpoint)).hexdigest()[:16]}"
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            self._is_stored = self._path.exists()
            problem = "" if os.access(directory, os.W_OK | os.X_OK) else "it is not writable"
        except OSError as error:
            problem = str(error.strerror)
        if problem:
            raise UserError(
                f"cannot store stops in {directory}: {problem}; pass another --state-directory"
            )
        self.error = ""
        """Why the last `save` failed, if it did."""

    def load(self) -> str | None:
        """Return the reason for the stored stop, or None if the node was not stopped."""
        if not self._is_stored:
            return None
        return self._path.read_text("utf-8", "replace")[:_MAX_REASON_LENGTH] or "unknown reason"

    def save(self, is_stopped: bool, reason: str) -> None:
        """Write or remove the file, unless it already matches `is_stopped`."""
        if is_stopped == self._is_stored:
            return
        try:
            if is_stopped:
                # An empty file also counts as a stop, so the write need not be atomic.
                self._path.write_text(reason, "utf-8", "replace")
            else:
                self._path.unlink(missing_ok=True)
            descriptor = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
            self._is_stored, self.error = is_stopped, ""
        except OSError as error:
            message = f"cannot update the stored stop in {self._path}: {error.strerror}"
            if message != self.error:
                _log.error("%s", message)
            self.error = message
