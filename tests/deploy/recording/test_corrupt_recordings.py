"""A replay never reports a corrupt recording as identical."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from safe_agent_deploy import UserError
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.node.replay import replay_recording

RELEASED = Path(__file__).parents[2] / "data/v1"
CONTENT = (RELEASED / "flight.mcap").read_bytes()
STEP_COUNT = 60


def find_record_offsets(opcode):
    """By the MCAP specification: after the magic, each record is an opcode and a length."""
    offset, offsets = 8, []
    while offset < len(CONTENT) - 8:
        offsets += [offset] * (CONTENT[offset] == opcode)
        offset += 9 + int.from_bytes(CONTENT[offset + 1 : offset + 9], "little")
    return offsets


CHUNK_OFFSETS = find_record_offsets(0x06)


def write_corrupted(path, offset):
    content = bytearray(CONTENT)
    content[offset] ^= 0xF0
    path.write_bytes(content)
    return path


def test_corrupt_byte_is_reported_or_loses_no_step(tmp_path):
    bundle, reported_count = Bundle(RELEASED / "arm.onnx"), 0
    offsets = np.random.default_rng(0).integers(len(CONTENT), size=60).tolist()
    for offset in [*offsets, *CHUNK_OFFSETS, *(chunk_offset + 3 for chunk_offset in CHUNK_OFFSETS)]:
        try:
            result = replay_recording(write_corrupted(tmp_path / "flight.mcap", offset), bundle)
        except UserError:
            reported_count += 1
        else:
            reported_count += result.is_corrupt
            assert result.is_corrupt or result.steps == STEP_COUNT, offset
            assert result.is_corrupt != ("every decision is the same" in result.describe())
    assert reported_count > 40


def test_truncated_file_is_unfinished_not_corrupt(tmp_path):
    bundle, path = Bundle(RELEASED / "arm.onnx"), tmp_path / "flight.mcap"
    for length in range(CHUNK_OFFSETS[-2], CHUNK_OFFSETS[-1], 97):
        path.write_bytes(CONTENT[:length])
        result = replay_recording(path, bundle)
        assert 0 < result.steps < STEP_COUNT and not (result.is_corrupt or result.different), length
        assert "unfinished" in result.read_error


def test_corrupt_file_gives_nonzero_exit_status(tmp_path):
    for chunk_offset in (CHUNK_OFFSETS[0], CHUNK_OFFSETS[1], CHUNK_OFFSETS[-2]):
        path = write_corrupted(tmp_path / "flight.mcap", chunk_offset + 200)
        command = [sys.executable, "-m", "safe_agent_deploy", "replay", path, RELEASED / "arm.onnx"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode in (1, 2) and "corrupt" in result.stdout + result.stderr
