"""The node's end of the recorder. It never blocks, since a thread or a disk could delay control."""

import fcntl
import logging
import os
import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired

from safe_agent_deploy.protocol import messages
from safe_agent_deploy.protocol.events import Event, SnapshotEvent
from safe_agent_deploy.recording.file_rotation import RotatingFiles

RECORDING_STATUS = "recording"
LENGTH_PREFIX_BYTES = 4
MAX_BACKLOG_BYTES = 8_000_000
_BATCH_SIZE = 128
_PIPE_BYTES = 1 << 20
_CLOSE_TIMEOUT_SECONDS = 5.0
_log = logging.getLogger(__name__)


class WriterOpcode(StrEnum):
    """The first character of each line that the writer process sends to the node."""

    STATUS = "S"
    """The rest of the line is the status to display."""
    SNAPSHOT_REQUEST = "R"


class Recorder:
    """Pipes length-prefixed batches of events to the writer process, and reads its status."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        RotatingFiles(path, max_bytes).validate()
        command = [sys.executable, "-P", "-m", f"{__package__}.writer"]
        command += ["--", str(path), str(max_bytes)]
        self._process = Popen(command, bufsize=0, stdin=PIPE, stdout=PIPE, start_new_session=True)
        assert self._process.stdin and self._process.stdout
        self._event_descriptor = self._process.stdin.fileno()
        self._status_descriptor = self._process.stdout.fileno()
        os.set_blocking(self._event_descriptor, False)
        os.set_blocking(self._status_descriptor, False)
        with suppress(AttributeError, OSError):
            fcntl.fcntl(self._event_descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._events: list[Event] = []
        self._backlog = bytearray()
        self._writer_status, self._logged_status = RECORDING_STATUS, RECORDING_STATUS
        self._is_dropping = self._is_snapshot_requested = self._has_writer_exited = False

    @property
    def needs_snapshot(self) -> bool:
        """Whether the node should call `add_snapshot`, to rotate or to resume after a gap."""
        is_ready = not (self._backlog or self._has_writer_exited)
        return is_ready and (self._is_dropping or self._is_snapshot_requested)

    def add_snapshot(self, event: SnapshotEvent) -> None:
        """Queue `event` at the start of a batch, so that the writer can begin a file with it."""
        self.flush()
        if len(self._backlog) < MAX_BACKLOG_BYTES:
            self._is_dropping = self._is_snapshot_requested = False
            self._events.append(event)
        else:
            self._is_dropping = True

    def add_event(self, event: Event) -> None:
        """Queue `event`, and flush if the batch is full."""
        self._events.append(event)
        if len(self._events) >= _BATCH_SIZE:
            self.flush()

    def flush(self) -> None:
        """Write as much as the pipe accepts. Above `MAX_BACKLOG_BYTES`, drop the batch."""
        if self._events:
            self._is_dropping |= len(self._backlog) >= MAX_BACKLOG_BYTES
            if not self._is_dropping:
                batch = messages.encode(self._events)
                self._backlog += len(batch).to_bytes(LENGTH_PREFIX_BYTES, "little") + batch
            self._events.clear()
        try:
            if self._backlog:
                del self._backlog[: os.write(self._event_descriptor, self._backlog)]
        except BlockingIOError:
            pass
        except OSError:
            self._has_writer_exited = True
            self._backlog.clear()

    def poll_status(self) -> str:
        """Read the writer's messages, and return `RECORDING_STATUS` or the error."""
        with suppress(BlockingIOError):
            text = os.read(self._status_descriptor, 1 << 16).decode(errors="replace")
            self._has_writer_exited |= not text
            for line in text.splitlines():
                if line[:1] == WriterOpcode.SNAPSHOT_REQUEST:
                    self._is_snapshot_requested = True
                elif line[:1] == WriterOpcode.STATUS:
                    self._writer_status = line[1:]
        status = "not recording: the disk is too slow" if self._is_dropping else self._writer_status
        if self._has_writer_exited:
            status = "not recording: the writer process exited"
        if status != self._logged_status:
            self._logged_status = status
            _log.warning("%s", status)
        return status

    def close(self) -> None:
        """Send the backlog and wait for the writer to exit. Kill it after a timeout."""
        self.flush()
        try:
            self._process.communicate(bytes(self._backlog), _CLOSE_TIMEOUT_SECONDS)
        except TimeoutExpired:
            self._process.kill()
