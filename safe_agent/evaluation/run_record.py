"""Reading a run's `run.json` without importing torch, so that `evaluate` can use it."""

from pathlib import Path
from typing import Any

import msgspec

from safe_agent.common.atomic_io import read_json
from safe_agent_sim.tasks.stored_task import StoredTask

RECORD_NAME = "run.json"


class _TaskFields(msgspec.Struct):
    task: dict[str, Any]
    task_overrides: dict[str, Any]
    model_digests: dict[str, str]


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` contains a `run.json`."""
    return (directory / RECORD_NAME).is_file()


def read_stored_task(directory: Path) -> StoredTask:
    """Read the task that the run in `directory` was trained on."""
    fields = read_json(directory / RECORD_NAME, _TaskFields)
    return StoredTask(directory, fields.task, fields.task_overrides, fields.model_digests)
