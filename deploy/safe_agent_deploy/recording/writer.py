"""The process that writes a node's events to MCAP files. It outlives the node to finish them."""

import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from mcap.writer import Writer

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.protocol.events import Event, SnapshotEvent, decode_batch
from safe_agent_deploy.protocol.topics import TopicFormatter
from safe_agent_deploy.recording.file_rotation import PROFILE, REPLAY_TOPIC, RotatingFiles
from safe_agent_deploy.recording.recorder import LENGTH_PREFIX_BYTES, RECORDING_STATUS, WriterOpcode

_FLUSH_INTERVAL_SECONDS = 0.4
"""Only a flushed chunk survives a kill."""

_RETRY_INTERVAL_SECONDS = 2.0
_MAX_FILE_AGE_SECONDS = 3600
"""The index of an open file is held in memory."""
_REPLAY_SCHEMA = {
    "type": "object",
    "properties": {"events": {"type": "string", "contentEncoding": "base64"}},
}
_encode = msgspec.json.encode


class _McapFile:
    def __init__(self, files: RotatingFiles, snapshot_event: SnapshotEvent) -> None:
        self._stream = files.rotate()
        self.start_time = time.monotonic()
        self._unix_time_offset = snapshot_event.unix_time - snapshot_event.time
        self._formatter = TopicFormatter(snapshot_event.spec)
        self._writer = Writer(self._stream, chunk_size=min(files.rotation_bytes // 8, 1 << 20))
        self._writer.start(PROFILE)
        self._channels = {}
        schemas = self._formatter.get_schemas() | {REPLAY_TOPIC[1:]: _REPLAY_SCHEMA}
        for name, schema in schemas.items():
            encoded = _encode(schema)
            schema_id = self._writer.register_schema(f"safe_agent.{name}", "jsonschema", encoded)
            self._channels[name] = self._writer.register_channel(f"/{name}", "json", schema_id)

    @property
    def size(self) -> int:
        return self._stream.tell()

    def write(self, batch: bytes, events: list[Event]) -> None:
        add_message, channels = self._writer.add_message, self._channels
        timestamp = self._get_timestamp_ns(events[0])
        add_message(channels[REPLAY_TOPIC[1:]], timestamp, _encode({"events": batch}), timestamp)
        for event in events:
            timestamp = self._get_timestamp_ns(event)
            for name, message in self._formatter.get_recorded_messages(event):
                add_message(channels[name], timestamp, _encode(message), timestamp)

    def flush(self) -> None:
        self._writer.flush()  # type: ignore[no-untyped-call]
        os.fsync(self._stream.fileno())

    def finish(self) -> None:
        with self._stream:
            self._writer.finish()  # type: ignore[no-untyped-call]

    def abort(self) -> None:
        with suppress(OSError):
            self._stream.close()

    def _get_timestamp_ns(self, event: Event) -> int:
        return max(int(1e9 * (event.time + self._unix_time_offset)), 0)


class RecordingWriter:
    """Starts each file with a snapshot requested from the node, so that it replays on its own."""

    def __init__(self, files: RotatingFiles) -> None:
        self._files = files
        self._file: _McapFile | None = None
        self._next_flush_time = self._next_request_time = 0.0
        self._has_started = False

    def write_batch(self, batch: bytes) -> None:
        """Write `batch`. If rotation is due and it begins with a snapshot, rotate first."""
        events = decode_batch(batch)
        if isinstance(events[0], SnapshotEvent) and self._is_rotation_due():
            self.finish()
            self._has_started, self._file = True, _McapFile(self._files, events[0])
            self._next_request_time = 0.0
            _notify_node(WriterOpcode.STATUS, RECORDING_STATUS)
        if self._file and self._file.size > 1.5 * self._files.rotation_bytes:
            self.finish()
            _notify_node(WriterOpcode.STATUS, "not recording: waiting to start a new file")
        if self._file:
            self._file.write(batch, events)

    def flush_if_due(self) -> None:
        """Flush periodically, and request a snapshot while rotation is due."""
        now = time.monotonic()
        if self._has_started and self._is_rotation_due() and now >= self._next_request_time:
            self._next_request_time = now + _RETRY_INTERVAL_SECONDS
            _notify_node(WriterOpcode.SNAPSHOT_REQUEST)
        if self._file and now >= self._next_flush_time:
            self._next_flush_time = now + _FLUSH_INTERVAL_SECONDS
            self._file.flush()

    def finish(self) -> None:
        """Write the current file's summary and close it."""
        file, self._file = self._file, None
        if file:
            file.finish()

    def handle_error(self, error: OSError | UserError) -> None:
        """Close the current file unfinished, report `error`, and schedule a retry."""
        file, self._file = self._file, None
        if file:
            file.abort()
        self._has_started = True
        self._next_request_time = time.monotonic() + _RETRY_INTERVAL_SECONDS
        cause = error.strerror if isinstance(error, OSError) else error
        _notify_node(WriterOpcode.STATUS, f"not recording: {cause}")

    def _is_rotation_due(self) -> bool:
        if self._file is None:
            return True
        is_expired = time.monotonic() - self._file.start_time > _MAX_FILE_AGE_SECONDS
        return is_expired or self._file.size >= self._files.rotation_bytes


def _notify_node(opcode: WriterOpcode, text: str = "") -> None:
    with suppress(OSError):
        os.write(sys.stdout.fileno(), f"{opcode}{text}\n".encode(errors="replace"))


def _pop_batch(pending: bytearray) -> bytes | None:
    """Remove and return the first length-prefixed batch, or None if it is incomplete."""
    end = LENGTH_PREFIX_BYTES + int.from_bytes(pending[:LENGTH_PREFIX_BYTES], "little")
    if len(pending) < end:
        return None
    batch = bytes(pending[LENGTH_PREFIX_BYTES:end])
    del pending[:end]
    return batch


def main() -> None:
    """Write the batches on standard input. The last two arguments are the path and a byte limit."""
    # Exit only at the end of the pipe, so that every event is written.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    os.nice(5)
    with suppress(AttributeError, OSError):
        # A batch process never preempts the node or its client on wake-up.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.set_blocking(sys.stdout.fileno(), False)
    writer = RecordingWriter(RotatingFiles(Path(sys.argv[-2]), int(sys.argv[-1])))
    pending = bytearray()
    while True:
        try:
            while batch := _pop_batch(pending):
                writer.write_batch(batch)
                writer.flush_if_due()
            writer.flush_if_due()
        except (OSError, UserError) as error:
            writer.handle_error(error)
            continue
        if select.select([sys.stdin], [], [], _FLUSH_INTERVAL_SECONDS / 4)[0]:
            if not (chunk := os.read(sys.stdin.fileno(), 1 << 20)):
                break
            pending += chunk
    with suppress(OSError):
        writer.finish()


if __name__ == "__main__":
    main()
