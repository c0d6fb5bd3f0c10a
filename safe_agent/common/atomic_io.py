"""Atomic file writes, and reads with a size limit."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from safe_agent_deploy.core.errors import UserError

TEMPORARY_FILE_PATTERN = ".*.part"
_MAX_JSON_BYTES = 16_000_000


def require_size_limit(path: Path, max_bytes: int) -> None:
    """Reject a file over `max_bytes`, and a device or a pipe, whose size does not bound a read."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{path} is not a regular file")
    if status.st_size > max_bytes:
        raise UserError(f"{path} has {status.st_size:,} bytes; the limit is {max_bytes:,}")


def read_json[T](path: Path, record_type: type[T]) -> T:
    """Decode `path` as `record_type`. Raises `UserError` if it is absent, oversized or corrupt."""
    try:
        require_size_limit(path, _MAX_JSON_BYTES)
        return msgspec.json.decode(path.read_bytes(), type=record_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError, FileNotFoundError) as error:
        raise UserError(f"{path} is corrupt, or from a newer release: {error}") from None


def encode_json(record: msgspec.Struct) -> bytes:
    """Return `record` as indented JSON, with a final newline."""
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def require_new_file(name: str | os.PathLike[str]) -> Path:
    """Check that `name` can be created as a file, before the work that produces its content."""
    path = Path(name)
    if os.path.lexists(path):
        raise UserError(f"{path} already exists; choose another name")
    if os.fspath(name).endswith(os.sep):
        raise UserError(f"{name} is a directory path; give a file path")
    ancestor = next(parent for parent in path.resolve().parents if parent.exists())
    if not ancestor.is_dir():
        raise UserError(f"cannot write {path}: {ancestor} is not a directory")
    return path


@contextmanager
def atomic_writer(path: Path, *, replace: bool) -> Iterator[BinaryIO]:
    """Yield a temporary file that becomes `path` when the block succeeds.

    Raises:
        FileExistsError: `path` exists and `replace` is false.
    """
    temporary = path.with_name(TEMPORARY_FILE_PATTERN.replace("*", uuid.uuid4().hex))
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            temporary.replace(path)
        else:
            _publish_new_file(temporary, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def _publish_new_file(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except OSError:
        # Either `path` exists, which `touch` reports, or the file system has no hard links.
        path.touch(exist_ok=False)
        temporary.replace(path)
