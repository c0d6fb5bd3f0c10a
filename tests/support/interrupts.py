"""Helpers that interrupt a run, and compare the contents of runs."""

import csv
import signal
from contextlib import contextmanager

import numpy as np

from safe_agent.training.runner import Runner

TIMING_COLUMNS = ("seconds", "steps_per_second")


def read_run_contents(directory):
    """Return a finished run's metrics and stored arrays, without the timing columns."""
    with (directory / "metrics.csv").open(newline="") as file:
        rows = [
            {key: row[key] for key in row if key not in TIMING_COLUMNS}
            for row in csv.DictReader(file)
        ]
    with np.load(directory / "best.npz") as best, np.load(directory / "checkpoint.npz") as last:
        arrays = [best[key] for key in best] + [last[key] for key in last if key != "outline"]
    return rows, [array.tobytes() for array in arrays]


@contextmanager
def call_after_iterations(count, callback, monkeypatch):
    original, counter = Runner.run_iteration, iter(range(1, 10**6))

    def run_and_count(*arguments):
        result = original(*arguments)
        if next(counter) == count:
            callback()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run_iteration", run_and_count)
        yield


def send_sigint():
    signal.raise_signal(signal.SIGINT)
