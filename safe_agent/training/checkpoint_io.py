"""Checkpoint files: one `.npz` with a state's arrays and a JSON index of the rest. No pickle."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from safe_agent.common.atomic_io import atomic_writer
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.stateful import State

FORMAT_VERSION = 1
MAX_EXPANSION_BYTES = 16_000_000
"""The maximum decompressed size minus the file's size. `write_archive` does not compress."""
_MAX_INDEX_BYTES = 32_000_000
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    ValueError,
    KeyError,
    TypeError,
    RuntimeError,
    EOFError,
    OverflowError,
    OSError,
    zlib.error,
)


def write_archive(path: Path, state: State) -> None:
    """Atomically replace `path` with `state`."""
    arrays: dict[str, Any] = {}
    index = json.dumps({"version": FORMAT_VERSION, "state": _encode_state(state, arrays)})
    with atomic_writer(path, replace=True) as file:
        np.savez(file, outline=np.frombuffer(index.encode(), np.uint8), **arrays)


@contextmanager
def open_archive(path: Path) -> Iterator[State]:
    """Yield the state in `path`. A failure to load it in the block is also reported as corrupt."""
    try:
        with zipfile.ZipFile(path) as archive:
            reader = _ArrayReader(archive, path.stat().st_size + MAX_EXPANSION_BYTES)
            if archive.getinfo("outline.npy").file_size > _MAX_INDEX_BYTES:
                raise ValueError(f"its index expands to over {_MAX_INDEX_BYTES:,} bytes")
            index = json.loads(reader.read_array("outline").tobytes())
            if index["version"] != FORMAT_VERSION:
                message = f"has format version {index['version']}; this release reads"
                raise UserError(f"{path} {message} {FORMAT_VERSION}")
            state = _decode_state(index["state"], reader)
        yield state
    except _CORRUPTION_ERRORS as error:
        raise UserError(f"{path} is corrupt: {' '.join(str(error).split())}") from None


def _encode_state(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray | torch.Tensor):
        name = str(len(arrays))
        arrays[name] = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        return {"array" if isinstance(value, np.ndarray) else "tensor": name}
    if isinstance(value, dict):
        # Encode as pairs, so that no key can collide with a tag.
        return {"pairs": [[key, _encode_state(item, arrays)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [_encode_state(item, arrays) for item in value]
    return value


class _ArrayReader:
    """Reads at most `max_bytes` in total, however often the index references one array."""

    def __init__(self, archive: zipfile.ZipFile, max_bytes: int) -> None:
        self._archive = archive
        self._max_bytes = self._remaining_bytes = max_bytes

    def read_array(self, name: str) -> np.ndarray:
        member = self._archive.getinfo(f"{name}.npy")
        self._remaining_bytes -= member.file_size
        if self._remaining_bytes < 0:
            raise ValueError(f"it expands to over {self._max_bytes:,} bytes")
        # zipfile bounds decompressed output only for deflate, and only in a read of a given size.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{member.filename} has an unsupported compression method")
        # Reading the whole member verifies its checksum, before numpy parses its header.
        with self._archive.open(member) as file:
            content = file.read(member.file_size)
        stream = io.BytesIO(content)
        if np.lib.format.read_magic(stream) != (1, 0):
            raise ValueError(f"{member.filename} has an unsupported npy version")
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        data_size = len(content) - stream.tell()
        if math.prod(shape) * max(dtype.itemsize, 1) != data_size:
            raise ValueError(f"{member.filename} declares shape {shape} for {data_size:,} bytes")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _decode_state(node: Any, reader: _ArrayReader) -> Any:
    match node:
        case {"array": name}:
            return reader.read_array(name)
        case {"tensor": name}:
            return torch.from_numpy(reader.read_array(name))
        case {"pairs": pairs}:
            return {key: _decode_state(item, reader) for key, item in pairs}
        case list():
            return [_decode_state(item, reader) for item in node]
    return node
