"""Metrics in a run's outputs and in `evaluate`."""

import csv

import msgspec
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from safe_agent import evaluate
from safe_agent.training.run_directory import RunDirectory
from support.helpers import SLIDER
from support.run_directories import export_small, resume_small, train_small

METRICS = {"metrics": {"constant": {"term": "alive"}}}


def read_rows(run):
    return list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))


@pytest.mark.usefixtures("skip_monitor_fitting")
def test_metrics_reach_the_logs_and_evaluate(tmp_path):
    run = train_small(SLIDER, tmp_path / "run", METRICS | {"rounds_per_trial": 1}, steps=96)
    rows = [row for row in read_rows(run) if row["return"]]
    assert rows and all(row["metric/constant"] == "1" for row in rows)
    for row in rows:
        assert float(row["reward/forward"]) == pytest.approx(float(row["return"]) / 5, rel=1e-4)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("metric/constant")] == [1] * len(rows)

    manifest = export_small(run, tmp_path / "policy.onnx")
    # A released runtime rejects unknown fields.
    assert "metrics" not in msgspec.to_builtins(manifest.monitor_on)
    result = evaluate(tmp_path / "policy.onnx", episodes=3)
    expected = {"constant": 1, "reward/forward": result.return_.mean / 5}
    assert msgspec.to_builtins(result)["metrics"] == pytest.approx(expected)
    assert "metric constant" in result.describe() and "reward forward" in result.describe()


def test_resumed_run_accepts_new_metrics_and_keeps_its_columns(run):
    resume_small(SLIDER, run, steps=64)
    columns = list(read_rows(run)[0])
    resume_small(SLIDER, run, METRICS, steps=128)
    assert all(list(row) == columns and None not in row.values() for row in read_rows(run))
    assert "reward/forward" in RunDirectory(run).load_best().result.metrics
