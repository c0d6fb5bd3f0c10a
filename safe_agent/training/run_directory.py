"""The run directory: the run's record, its best policy, and a checkpoint to resume from."""

import fcntl
import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from safe_agent.algorithms.registry import apply_overrides, get_dotted_keys
from safe_agent.common.atomic_io import (
    TEMPORARY_FILE_PATTERN,
    atomic_writer,
    encode_json,
    read_json,
    require_size_limit,
)
from safe_agent.common.config import Settings
from safe_agent.common.system_memory import get_memory_limit
from safe_agent.evaluation.run_record import RECORD_NAME, is_run_directory, read_stored_task
from safe_agent.models.networks import Policy
from safe_agent.training.checkpoint_io import MAX_EXPANSION_BYTES, open_archive, write_archive
from safe_agent.training.checkpoint_selection import CheckpointCandidate
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_deploy.core.spec import Record, Spec
from safe_agent_sim.common.stateful import State
from safe_agent_sim.mjcf.source_files import require_inside
from safe_agent_sim.remote.cluster import MAX_SERVERS
from safe_agent_sim.tasks.config_diff import find_first_change, find_policy_mismatch
from safe_agent_sim.tasks.env_factory import EnvFactory, TaskName
from safe_agent_sim.tasks.stored_task import FILES_DIRECTORY, store_task_files

_BEST_NAME, _CHECKPOINT_NAME = "best.npz", "checkpoint.npz"
_PENDING_RECORD_NAME = "run.json.pending"
"""The first file of a run. Renaming it to `RECORD_NAME` completes the first save."""
_LOG_NAMES = ("metrics.csv", "tensorboard")
IMPLIED_SETTINGS = {"fast_share": 0.0, "smooth_costs": False, "shared_cost_critic": False}
"""The values that a run was trained with if its record lacks the key, unless they are defaults."""
MAX_POLICY_BYTES = 512_000_000
_ShardCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_SERVERS)]


class RunRecord(Record, frozen=True, kw_only=True):
    """The contents of `run.json`."""

    version: Literal[1] = 1
    algorithm: str
    seed: int
    minutes: float | None
    steps: int | None
    init_from: str | None
    settings: dict[str, Any]
    task_overrides: dict[str, Any]
    task: dict[str, Any]
    model_digests: dict[str, str]
    """Digests of the compiled model (by MuJoCo release), its files, and any Python terms."""
    spec: Spec
    shard_count: _ShardCount = msgspec.field(default=1, name="shares")
    """The shards of each vectorized environment: one per server that the run started with."""

    def parse_settings(self) -> Settings:
        """Return the validated `settings`, with defaults for the keys that they lack."""
        keys = get_dotted_keys(self.algorithm)
        implied = {key: value for key, value in IMPLIED_SETTINGS.items() if key in keys}
        return apply_overrides(self.algorithm, implied | self.settings, {})


class RunDirectory:
    """Reads and atomically writes the files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def check_unused(self) -> None:
        """Require the directory to be absent, or to hold only an interrupted first save."""
        if not self.path.exists():
            return
        if not self.path.is_dir() or set(self.path.iterdir()) - self._find_incomplete_files():
            hint = ", or pass --resume" if is_run_directory(self.path) else ""
            raise UserError(f"{self.path} is already in use; choose a new or empty directory{hint}")

    def _find_incomplete_files(self) -> set[Path]:
        names = (_PENDING_RECORD_NAME, _CHECKPOINT_NAME, FILES_DIRECTORY)
        is_pending = (self.path / _PENDING_RECORD_NAME).is_file()
        return {
            *self.path.glob(TEMPORARY_FILE_PATTERN),
            *(self.path / name for name in names if is_pending),
        }

    def create_run(
        self, record: RunRecord, env_factory: EnvFactory, save_checkpoint: Callable[[], None]
    ) -> None:
        """Perform the first save. The caller must hold the lock.

        If killed at any point, it leaves a complete run or a directory that passes `check_unused`.
        """
        self.check_unused()
        pending_path = self.path / _PENDING_RECORD_NAME
        for path in self._find_incomplete_files() - {pending_path}:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        self.write_record(record, _PENDING_RECORD_NAME)
        save_checkpoint()
        if env_factory.task:
            document, digests = store_task_files(env_factory.task, self.path)
            record = replace(record, task=document, model_digests=record.model_digests | digests)
            self.write_record(record, _PENDING_RECORD_NAME)
        pending_path.replace(self.path / RECORD_NAME)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the exclusive writer lock. The kernel releases it when this process exits."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"{self.path} is being trained by another process") from None
            yield
        finally:
            os.close(descriptor)

    def write_record(self, record: RunRecord, name: str = RECORD_NAME) -> None:
        """Atomically write `record` to the file `name`."""
        with atomic_writer(self.path / name, replace=True) as file:
            file.write(encode_json(record))

    def load_record(self) -> RunRecord:
        """Read and validate `run.json`."""
        path = self.path / RECORD_NAME
        if not is_run_directory(self.path):
            if self._find_incomplete_files():
                raise UserError(
                    f"{self.path} was interrupted during its first save, before any training; "
                    "train into it again, without --resume"
                )
            raise UserError(f"{self.path} is not a run directory: it has no {RECORD_NAME}")
        record = read_json(path, RunRecord)
        with error_context(path):
            record.parse_settings()
        return record

    def load_env_factory(
        self, task: TaskName | None = None, overrides: Mapping[str, Any] | None = None
    ) -> EnvFactory:
        """Load the run's task. `task` and `overrides`, if given, must describe the same one."""
        env_factory = read_stored_task(self.path).load_env_factory(task, overrides or {})
        if change := self.find_change(env_factory):
            raise UserError(f"{self.path} was trained on another task: {change}")
        return env_factory

    def find_change(self, env_factory: EnvFactory) -> str | None:
        """Describe the first difference from the stored task or the stored spec, if any."""
        stored_spec = self.load_record().spec
        return (
            read_stored_task(self.path).find_change(env_factory)
            or find_policy_mismatch(stored_spec, env_factory.spec)
            or find_first_change(
                {"constraints": stored_spec.constraints},
                {"constraints": env_factory.spec.constraints},
            )
        )

    def save_best(self, best: CheckpointCandidate) -> None:
        """Atomically replace `best.npz`."""
        write_archive(self.path / _BEST_NAME, best.state_dict())

    def load_best(self) -> CheckpointCandidate:
        """Load the best checkpoint, with its validation result."""
        record, path = self.load_record(), self.path / _BEST_NAME
        if not path.is_file():
            raise UserError(f"{self.path} has no {_BEST_NAME} yet; train for longer, with --resume")
        require_size_limit(path, MAX_POLICY_BYTES)
        settings = record.parse_settings()
        # The record determines the policy's size, so check it before allocating.
        widths = [record.spec.input_size, *settings.hidden_sizes, len(record.spec.actuators)]
        weight_count = sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
        if min(widths) < 1 or 4 * weight_count > path.stat().st_size + MAX_EXPANSION_BYTES:
            raise UserError(f"{path} cannot hold the layers of widths {widths} in {RECORD_NAME}")
        with open_archive(path) as state:
            return CheckpointCandidate.from_state(state, Policy(record.spec, settings))

    def save_checkpoint(self, state: State) -> None:
        """Atomically replace `checkpoint.npz`."""
        write_archive(self.path / _CHECKPOINT_NAME, state)

    def load_checkpoint(self, load_state: Callable[[State], None]) -> None:
        """Pass the checkpoint's state to `load_state`. The caller must hold the lock."""
        if not (self.path / _CHECKPOINT_NAME).is_file():
            raise UserError(
                f"{self.path} has no {_CHECKPOINT_NAME}; start a new run with --init-from"
            )
        # Training writes to these in place, and would follow a symbolic link.
        for name in _LOG_NAMES:
            require_inside(self.path / name, self.path.resolve())
        require_size_limit(self.path / _CHECKPOINT_NAME, get_memory_limit())
        with open_archive(self.path / _CHECKPOINT_NAME) as state:
            load_state(state)
        for temporary_path in self.path.glob(TEMPORARY_FILE_PATTERN):
            temporary_path.unlink()
