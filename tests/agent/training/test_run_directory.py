"""Oversized files in a run directory, and a process that is killed during the first save."""

import io
import json
import os
import shutil
import sys
import tracemalloc
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest

from safe_agent import UserError, train
from safe_agent.training.run_directory import RunDirectory
from safe_agent.training.trainer import Trainer
from support.helpers import SLIDER
from support.interrupts import read_run_contents
from support.run_directories import edit_record, export_small, resume_small, train_small


@contextmanager
def assert_rejected_within_memory(message, max_bytes=30_000_000):
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()


def encode_npy(shape, data):
    stream = io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + data


def write_npz(path, member, count=1, method=zipfile.ZIP_DEFLATED, declared_size=None):
    outline = json.dumps({"version": 1, "state": [{"array": "0"}] * count}).encode()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("outline.npy", encode_npy((len(outline),), outline))
        archive.writestr("0.npy", member, method, compresslevel=1)
        archive.getinfo("0.npy").file_size = declared_size or len(member)


@pytest.mark.parametrize("name", ["best.npz", "checkpoint.npz"])
@pytest.mark.parametrize(
    ("shape", "size", "options", "message"),
    [
        (50_000_000, 50_000_000, {}, "expands to over"),
        (50_000_000, 50_000_000, {"declared_size": 1000}, "is corrupt"),
        (1_000_000, 1_000_000, {"count": 100}, "expands to over"),
        (1000, 1000, {"method": zipfile.ZIP_BZIP2}, "unsupported compression method"),
        (10**13, 10, {}, r"declares shape \(10000000000000,\) for 10 bytes"),
    ],
)
def test_decompression_bomb_is_rejected(run, name, shape, size, options, message):
    write_npz(run / name, encode_npy((shape,), bytes(size)), **options)
    directory = RunDirectory(run)
    with assert_rejected_within_memory(f"{name}.*{message}"):
        directory.load_best() if name == "best.npz" else directory.load_checkpoint(print)


@pytest.mark.parametrize("name", ["run.json", "best.npz"])
def test_oversized_file_is_rejected(run, tmp_path, name):
    os.truncate(run / name, 1_100_000_000)
    with assert_rejected_within_memory(f"{name} has 1,100,000,000 bytes; the limit is"):
        export_small(run, tmp_path / "policy.onnx")


def test_layer_sizes_are_bounded_by_archive_size(run):
    edit_record(run, lambda record: record["settings"].update(hidden=[4096] * 8))
    with pytest.raises(UserError, match="cannot hold the layers"):
        RunDirectory(run).load_best()


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


class FirstSaveComplete(Exception):
    pass


def test_first_save_survives_kill_at_any_point(original_run, tmp_path, monkeypatch):
    """A copy of the directory, taken before each file operation, equals its state after SIGKILL."""
    directory, snapshots, listings = tmp_path / "run", [], set()

    def take_snapshot(frame, event, function):
        # The profile function is not itself profiled.
        is_io = getattr(function, "__module__", None) in ("posix", "_io", "io")
        if event != "c_return" or not is_io or not directory.exists():
            return
        paths = sorted(directory.rglob("*"))
        listing = tuple((path, path.is_file() and path.stat().st_size > 0) for path in paths)
        if listing not in listings:
            listings.add(listing)
            snapshots.append(shutil.copytree(directory, tmp_path / f"killed-{len(snapshots)}"))

    def stop_training(*_):
        raise FirstSaveComplete

    with monkeypatch.context() as patch, pytest.raises(FirstSaveComplete):
        patch.setattr(Trainer, "train_policy", stop_training)
        sys.setprofile(take_snapshot)
        try:
            train_small(SLIDER, directory)
        finally:
            sys.setprofile(None)

    is_resumable = [(snapshot / "run.json").exists() for snapshot in snapshots]
    assert len(snapshots) >= 10 and is_resumable[-1] and not is_resumable[0]
    for snapshot, can_resume in zip(snapshots, is_resumable, strict=True):
        if can_resume:
            train(SLIDER, snapshot, resume=True, quiet=True)
        else:
            with pytest.raises(UserError, match=r"without --resume|not a run"):
                resume_small(SLIDER, snapshot)
            train_small(SLIDER, snapshot)
        assert read_run_contents(snapshot) == read_run_contents(original_run)
        assert list_names(snapshot) == list_names(original_run)


@pytest.mark.parametrize("names", [["checkpoint.npz"], ["run.json.pending", "task", "notes.txt"]])
def test_directory_with_other_files_is_not_cleared(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("unrelated")
    with pytest.raises(UserError, match="already in use"):
        train_small(SLIDER, tmp_path)
    assert [(tmp_path / name).read_text() for name in names] == ["unrelated"] * len(names)
