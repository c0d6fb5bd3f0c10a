"""Standard streams that escape control characters and tolerate a closed pipe."""

import os
import re
import signal
import sys
from collections.abc import Iterable
from typing import Any, TextIO, cast

# C0 without tab and newline, DEL, C1, line separators, and the bidirectional overrides.
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_COLOR_SEQUENCE = re.compile(r"\x1b\[[0-9;]*m")


def escape_control_characters(text: str) -> str:
    """Replace each control character with `\\uXXXX`, as in JSON, and remove color sequences."""
    plain_text = _COLOR_SEQUENCE.sub("", text)
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", plain_text)


class _PipeWriter:
    """Discards output once the reader has closed the pipe, so that work in progress continues."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.is_broken = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except ConnectionError:
            self._discard_output()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except ConnectionError:
            self._discard_output()

    def _discard_output(self) -> None:
        self.is_broken = True
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_descriptor, self._stream.fileno())
        os.close(null_descriptor)


class _EscapingWriter:
    def __init__(self, stream: TextIO) -> None:
        self.unescaped = _PipeWriter(stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unescaped, name)

    def write(self, text: str) -> int:
        self.unescaped.write(escape_control_characters(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))


def wrap_standard_streams() -> None:
    """Filter all later output: prints, log records, warnings and tracebacks."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and not isinstance(stream, _EscapingWriter):
            setattr(sys, name, _EscapingWriter(stream))


def get_unescaped_stream(stream: TextIO) -> TextIO:
    """Return the stream for terminal control sequences. Escape any other text written to it."""
    return cast(TextIO, getattr(stream, "unescaped", stream))


def exit_if_stdout_closed() -> None:
    """Exit with SIGPIPE's status if stdout is closed. For a command that prints indefinitely."""
    if getattr(sys.stdout, "is_broken", False):
        raise SystemExit(128 + signal.SIGPIPE)
