"""Training metrics: one row per iteration, in `metrics.csv` and in TensorBoard event files."""

import csv
import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from safe_agent.algorithms import Metrics
from safe_agent.common.atomic_io import require_size_limit
from safe_agent.training.progress import TrainingStatus
from safe_agent.training.runner import IterationResult
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.results import REWARD_PREFIX
from safe_agent_deploy.core.spec import Spec

_CSV_NAME, _CURVE_COLUMNS = "metrics.csv", ("steps", "seconds", "return")
_METRIC_PREFIX = "metric/"
_CURVE_PREFIXES = ("cost/", _METRIC_PREFIX)
_MAX_CSV_BYTES = 1_000_000_000
"""About three million iterations."""
_MAX_LINE_LENGTH, _MAX_CURVE_VALUES = 1_000_000, 20_000_000


class MetricsLogger:
    """Logs from a checkpoint at `steps`, when `metrics.csv` had `csv_bytes`.

    Later rows are discarded. An existing file keeps its columns, which an earlier release may have
    written. Events are written synchronously, because TensorBoard's writer thread would hide a full
    disk.
    """

    def __init__(self, directory: Path, exit_stack: ExitStack, steps: int, csv_bytes: int) -> None:
        csv_path = directory / _CSV_NAME
        self._file = exit_stack.enter_context(csv_path.open("a", newline="", encoding="utf-8"))
        self._file.truncate(min(csv_bytes, self.csv_bytes))
        with csv_path.open(newline="", encoding="utf-8", errors="replace") as file:
            self._columns = _read_header(file)[1:]
        self._csv_writer = csv.writer(self._file)
        event_path = directory / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        event_path.parent.mkdir(exist_ok=True)
        self._events = RecordWriter(exit_stack.enter_context(event_path.open("xb")))
        self._add_event(file_version="brain.Event:2")
        self._add_event(step=steps + 1, session_log=SessionLog(status=SessionLog.START))

    @property
    def csv_bytes(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def write_row(self, steps: int, row: Metrics) -> None:
        """Append `row`. NaN marks an unmeasured value, and is written as an empty cell."""
        self._columns = self._columns or [*row]
        if not self.csv_bytes:
            self._csv_writer.writerow(["steps", *self._columns])
        cells = (_format_cell(row.get(column, math.nan)) for column in self._columns)
        self._csv_writer.writerow([steps, *cells])
        self._file.flush()
        values = [
            Summary.Value(tag=tag, simple_value=value)
            for tag, value in row.items()
            if not (isinstance(value, str) or math.isnan(value))
        ]
        self._add_event(step=steps, summary=Summary(value=values))

    def _add_event(self, **fields: object) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def build_metrics_row(
    spec: Spec, metric_names: Sequence[str], status: TrainingStatus, iteration: IterationResult
) -> Metrics:
    """Return one iteration's values by `metrics.csv` column, with NaN where unmeasured."""
    evaluation, totals = iteration.evaluation, iteration.episode_totals
    means = totals.mean(axis=0).tolist() if len(totals) else [math.nan] * totals.shape[1]
    row: Metrics = {
        "seconds": status.seconds,
        "steps_per_second": status.steps_per_second,
        "return": evaluation.return_.mean if evaluation else math.nan,
        "episode_steps": evaluation.mean_steps if evaluation else math.nan,
        "diverged": status.diverged_count,
        "exploring/episodes": len(totals),
        "exploring/return": means[-1],
    }
    for column, name in enumerate(constraint.name for constraint in spec.constraints):
        row[f"cost/{name}"] = evaluation.constraints[name].value if evaluation else math.nan
        row[f"exploring/cost/{name}"] = means[column]
        row[f"multiplier/{name}"] = status.multipliers[column]
    row |= iteration.metrics or {}
    for name in metric_names:
        key = name if name.startswith(REWARD_PREFIX) else _METRIC_PREFIX + name
        row[key] = evaluation.metrics.get(name, math.nan) if evaluation else math.nan
    return row


def read_learning_curves(directory: Path) -> dict[str, list[float | None]]:
    """Return the evaluations' steps, seconds, return, costs and metrics, in at most 100 bins.

    They are only plotted, so a missing or corrupt file gives none. An oversized one is rejected.
    """
    path = directory / _CSV_NAME
    try:
        require_size_limit(path, _MAX_CSV_BYTES)
        with path.open(newline="", encoding="utf-8") as file:
            reader = csv.DictReader(_read_lines(file))
            columns = dict.fromkeys(reader.fieldnames or ())
            names = [
                key for key in columns if key in _CURVE_COLUMNS or key.startswith(_CURVE_PREFIXES)
            ]
            rows = (row for row in reader if row.get("return"))
            cells = (float(row[name] or math.nan) for row in rows for name in names)
            values = np.fromiter(itertools.islice(cells, _MAX_CURVE_VALUES + 1), float)
        if len(values) > _MAX_CURVE_VALUES:
            raise UserError(f"{path} has over {_MAX_CURVE_VALUES:,} values in its learning curves")
        table = values.reshape(-1, len(names))
        bins = np.array_split(table, min(len(table), 100))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, csv.Error):
        return {}
    means = np.array([rows_in_bin.mean(axis=0) for rows_in_bin in bins])
    return {
        name: [float(f"{value:.6g}") if math.isfinite(value) else None for value in column]
        for name, column in zip(names, means.T.tolist(), strict=True)
    }


def _read_header(file: TextIO) -> list[str]:
    """Return the column names, or none if `file` is empty or corrupt."""
    try:
        return next(csv.reader(_read_lines(file)), [])
    except csv.Error:
        return []


def _read_lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(_MAX_LINE_LENGTH):
        # A quoted cell can continue on the next line, which would bypass the row length limit.
        if len(line) == _MAX_LINE_LENGTH or line.count('"') % 2:
            raise csv.Error("a row is too long, or spans several lines")
        yield line


def _format_cell(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return "" if math.isnan(value) else f"{value:.6g}"
