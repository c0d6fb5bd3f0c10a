"""Messages between the driver and its workers: MessagePack bytes, validated on receipt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from safe_agent.common.atomic_io import atomic_writer
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.results import Evaluation
from safe_agent_deploy.core.spec import Record

MAX_BYTES = 512_000_000
MAX_FILES = 10_000
Files = Annotated[dict[str, bytes], msgspec.Meta(max_length=MAX_FILES)]
"""A directory's contents, by relative path."""


class RunConfig(Record, frozen=True, kw_only=True):
    """Everything except the seed that determines the result of a run."""

    version: Literal[1] = 1
    task: dict[str, Any]
    """Its paths are relative to the `Files` that are sent with it."""
    model_digests: dict[str, str]
    algorithm: str
    settings: dict[str, Any]
    minutes: float | None
    steps: int | None


class SweepJob(Record, frozen=True):
    """The driver's request for one run."""

    run_config: RunConfig = msgspec.field(name="recipe")
    seed: int
    cores: int
    versions: dict[str, str] = msgspec.field(name="releases")
    """The versions of the libraries that must match between the worker and the driver."""


class RunScore(Record, frozen=True, kw_only=True):
    """The contents of a run's `score.json`."""

    version: Literal[1] = 1
    steps: int
    seconds: float
    evaluation: Evaluation
    """Of the best checkpoint, on episodes that were not used to select it."""


class RunFinished(Record, frozen=True, tag="Finished"):
    """A worker's reply, with the files of the run directory."""

    score: RunScore
    files: Files


class RunFailed(Record, frozen=True, tag="Failed"):
    """A worker's reply after an error."""

    reason: str


def encode(message: object) -> bytes:
    """Encode `message`. Raises `UserError` if it exceeds `MAX_BYTES`."""
    return _check_size(msgspec.msgpack.encode(message))


def decode[T](content: object, message_type: type[T] | Any) -> T:
    """Decode `content` as `message_type`. Raises `UserError` if it is invalid or too large."""
    if not isinstance(content, bytes):
        raise UserError(f"expected a message in bytes, got {type(content).__name__}")
    try:
        message: T = msgspec.msgpack.decode(_check_size(content), type=message_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UserError(f"a message is corrupt, or from another release: {error}") from None
    return message


def read_files(directory: Path) -> Files:
    """Read every file under `directory`."""
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    if len(paths) > MAX_FILES:
        raise UserError(f"cannot send {len(paths):,} files; the maximum is {MAX_FILES:,}")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_files(files: Mapping[str, bytes], directory: Path) -> None:
    """Create `directory` and write `files` into it, after validating every name.

    The directory is new, so it contains no symbolic link that could lead outside.
    """
    for name in files:
        parts = name.split("/")
        is_valid = all(part not in ("", ".", "..") and len(part.encode()) < 256 for part in parts)
        if not is_valid or "\0" in name or len(name) > 1000:
            raise UserError(f"{name[:100]!r} is not a path inside the directory")
        if any(str(parent) in files for parent in Path(name).parents):
            raise UserError(f"{name[:100]!r} is nested inside another file")
    directory.mkdir()
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_writer(directory / name, replace=True) as file:
            file.write(content)


def _check_size(content: bytes) -> bytes:
    if len(content) > MAX_BYTES:
        raise UserError(f"cannot send {len(content):,} bytes; the maximum is {MAX_BYTES:,}")
    return content
