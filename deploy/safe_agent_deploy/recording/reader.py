"""Reads the events of a recording, and distinguishes an unfinished file from a corrupt one."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
from mcap.exceptions import EndOfFile
from mcap.records import Channel, Message, MessageIndex
from mcap.stream_reader import StreamReader
from mcap.writer import MCAP0_MAGIC

from safe_agent_deploy.protocol.events import Event, decode_batch
from safe_agent_deploy.recording.file_rotation import REPLAY_TOPIC

_MAX_RECORD_BYTES = 100_000_000


class _Batch(msgspec.Struct):
    events: bytes


class RecordingReader:
    """After `read_events`, `read_error` is why the file was not read to its end, or empty."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.read_error = ""
        self.is_corrupt = False
        """Whether `read_error` has a cause other than a killed writer."""

    def read_events(self) -> Iterator[Event]:
        """Yield the events in order, up to the first unreadable record."""
        with self._path.open("rb") as file:
            try:
                yield from _decode_events(file)
            except Exception as error:  # mcap passes on the errors of struct and its compressors.
                is_short_read = isinstance(error, EndOfFile | struct.error) and not file.read(1)
                self.is_corrupt = not is_short_read or _has_end_marker(file)
                self.read_error = "unfinished: replayed up to its last whole chunk"
                if self.is_corrupt:
                    self.read_error = f"corrupt: {str(error) or 'a record is truncated'!s:.200}"


def _decode_events(file: BinaryIO) -> Iterator[Event]:
    # Only a sequential reader opens a file that has no summary.
    reader = StreamReader(file, validate_crcs=True, record_size_limit=_MAX_RECORD_BYTES)
    channel_id, message_count, indexed_count = None, 0, 0
    for record in reader.records:
        if isinstance(record, Channel) and record.topic == REPLAY_TOPIC:
            channel_id = record.id
        elif isinstance(record, Message):
            message_count += 1
            if record.channel_id == channel_id:
                yield from decode_batch(msgspec.json.decode(record.data, type=_Batch).events)
        elif isinstance(record, MessageIndex):
            # mcap skips a chunk whose opcode is corrupt, and only its index reveals that.
            indexed_count += len(record.records)
            if indexed_count > message_count:
                raise ValueError("the index lists a chunk that is missing")


def _has_end_marker(file: BinaryIO) -> bool:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - len(MCAP0_MAGIC), 0))
    return file.read() == MCAP0_MAGIC
