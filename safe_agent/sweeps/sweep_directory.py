"""The sweep directory. Each run is added by one atomic rename, and is never modified."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from safe_agent.common.atomic_io import (
    TEMPORARY_FILE_PATTERN,
    atomic_writer,
    encode_json,
    read_json,
)
from safe_agent.sweeps import messages
from safe_agent.sweeps.messages import RunFailed, RunFinished, RunScore
from safe_agent.sweeps.planning import SweepConfiguration, SweepRun
from safe_agent.training.run_directory import IMPLIED_SETTINGS, RunDirectory
from safe_agent_deploy.core.config_io import Document
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_deploy.core.spec import Record

_MARKER_NAME, _SCORE_NAME, _RUNS_DIRECTORY = "sweep.json", "score.json", "runs"
_VERSION_1_DEFAULTS = IMPLIED_SETTINGS | {
    "gae_lambda": 0.95,
    "initial_std": 1.0,
    "final_std": 0.15,
    "actor_lr": 0.001,
}


class _SweepMarker(Record, frozen=True):
    version: Literal[1]
    default_overrides: Document = msgspec.field(default_factory=lambda: {"euler_share": 0.75})
    """Defaults that have changed since the directory was created. It keeps the former values, so
    that its finished runs are found and new seeds are comparable with them."""
    defaults_version: Literal[1, 2] = 1
    """A directory of version 1 also keeps `_VERSION_1_DEFAULTS`."""


class SweepDirectory:
    """Reads and writes the runs and results of one sweep."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def open_locked(self) -> Iterator[None]:
        """Lock the directory, create or validate it, and remove stale temporary files."""
        with RunDirectory(self.path).acquire_lock():
            temporary_paths = set(self.path.glob(TEMPORARY_FILE_PATTERN))
            if (self.path / _MARKER_NAME).exists():
                read_json(self.path / _MARKER_NAME, _SweepMarker)
            elif set(self.path.iterdir()) - temporary_paths:
                raise UserError(f"{self.path} is not a sweep directory; choose a new or empty one")
            else:
                self.write_file(_MARKER_NAME, encode_json(_SweepMarker(1, {}, defaults_version=2)))
            for temporary in temporary_paths:
                shutil.rmtree(temporary) if temporary.is_dir() else temporary.unlink()
            yield

    def read_default_overrides(self) -> Document:
        """Return the settings that replace the algorithms' defaults in this directory."""
        path = self.path / _MARKER_NAME
        if not path.exists():
            return {}
        marker = read_json(path, _SweepMarker)
        former = _VERSION_1_DEFAULTS if marker.defaults_version == 1 else {}
        return former | marker.default_overrides

    def write_file(self, name: str, content: bytes) -> Path:
        """Atomically replace the file `name`, and return its path."""
        with atomic_writer(self.path / name, replace=True) as file:
            file.write(content)
        return self.path / name

    def get_run_directory(self, run: SweepRun) -> Path:
        """Return the directory of `run`, which exists only if it has finished."""
        return self.path / _RUNS_DIRECTORY / run.configuration.name / f"seed-{run.seed}"

    def read_score(self, run: SweepRun) -> RunScore | None:
        """Return the stored score of `run`, or None if it has not finished."""
        if not (run_directory := self.get_run_directory(run)).exists():
            return None
        with error_context(f"remove {run_directory} to run it again"):
            return read_json(run_directory / _SCORE_NAME, RunScore)

    def count_stale_configurations(self, configurations: list[SweepConfiguration]) -> int:
        """Count the stored configurations that are not among `configurations`."""
        stored_names = {path.name for path in self.path.glob(f"{_RUNS_DIRECTORY}/*/")}
        return len(stored_names - {configuration.name for configuration in configurations})

    def store_reply(self, run: SweepRun, reply: object) -> RunScore:
        """Store the run in a worker's `reply`. Raises `UserError` if it failed or is invalid."""
        outcome: RunFinished | RunFailed = messages.decode(reply, RunFinished | RunFailed)
        if isinstance(outcome, RunFailed):
            raise UserError(outcome.reason)
        temporary = self.path / TEMPORARY_FILE_PATTERN.replace("*", uuid.uuid4().hex)
        try:
            with error_context("the worker's result"):
                files = outcome.files | {_SCORE_NAME: encode_json(outcome.score)}
                messages.write_files(files, temporary)
                score = read_json(temporary / _SCORE_NAME, RunScore)
                stored = RunDirectory(temporary)
                record, algorithm = stored.load_record(), run.configuration.run_config.algorithm
                stored.load_best()
                if (record.algorithm, record.seed) != (algorithm, run.seed):
                    raise UserError("it belongs to another run")
                expected_names = {constraint.name for constraint in record.spec.constraints}
                if set(score.evaluation.constraints) != expected_names:
                    raise UserError("its score has other constraints")
            self.get_run_directory(run).parent.mkdir(parents=True, exist_ok=True)
            temporary.rename(self.get_run_directory(run))
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        return score
