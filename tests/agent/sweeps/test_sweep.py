"""Sweeps whose workers run in this process. `on_ray.py` has the tests that use Ray."""

import csv
import dataclasses
import io
import os
import shutil
from contextlib import nullcontext

import msgspec
import pytest
from msgspec.structs import replace
from scipy import stats

from safe_agent import UserError, export, sweep
from safe_agent.sweeps import messages
from safe_agent.sweeps.cpu_affinity import pin_cores
from safe_agent.sweeps.messages import RunFailed, RunFinished, SweepJob
from safe_agent.sweeps.planning import plan_sweep
from safe_agent.sweeps.summary import MeanEstimate, ResultRow
from safe_agent.sweeps.sweep_directory import SweepDirectory
from safe_agent.sweeps.table import format_csv, format_table
from safe_agent.sweeps.worker import encode_job, execute_job
from safe_agent.training.run_directory import RunDirectory
from support.helpers import FAST_EXPORT_OPTIONS
from support.sweep_files import write_sweep, write_task


@pytest.fixture
def dispatched_runs(tmp_path, monkeypatch):
    """Replace Ray with in-process calls, and return the list of dispatched runs."""
    runs_seen = []

    def dispatch_runs(runs, *_):
        for run in runs:
            runs_seen.append(run)
            yield run, execute_job(encode_job(run), run.configuration.files)

    monkeypatch.setattr("safe_agent.sweeps.sweep.connect_ray", nullcontext)
    monkeypatch.setattr("safe_agent.sweeps.sweep.dispatch_runs", dispatch_runs)
    write_task(tmp_path)
    return runs_seen


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """A run and its outcome, from a worker without access to the original task files."""
    directory = tmp_path_factory.mktemp("task")
    write_task(directory)
    (run,) = plan_sweep(write_sweep(directory, set={"rewards.bonus.reward": 100})).runs
    shutil.rmtree(directory)
    return run, messages.decode(execute_job(encode_job(run), run.configuration.files), RunFinished)


def parse_csv(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


def test_stored_run_is_exportable_and_scored_on_new_episodes(finished_run, tmp_path):
    run, outcome = finished_run
    directory = SweepDirectory(tmp_path)
    score = directory.store_reply(run, messages.encode(outcome)).evaluation
    validation = RunDirectory(directory.get_run_directory(run)).load_best().result
    assert (score.episodes, validation.episodes) == (100, 64)
    assert score.return_.mean != validation.return_.mean
    assert score.return_.mean == pytest.approx(40 * 100, abs=80)
    options = FAST_EXPORT_OPTIONS | {
        "task": directory.get_run_directory(run),
        "allow_over_budget": True,
    }
    manifest = export(directory.get_run_directory(run), tmp_path / "p.onnx", **options)
    assert manifest.monitor_off.return_.mean == pytest.approx(score.return_.mean, abs=2)


def test_only_missing_runs_are_trained(tmp_path, dispatched_runs):
    out = tmp_path / "out"
    first = sweep(write_sweep(tmp_path), out)
    assert "One seed gives no interval" in first.describe()
    assert parse_csv(first.table.read_bytes())[0]["return_low"] == ""
    (out / ".abandoned.part").mkdir()

    (row,) = sweep(write_sweep(tmp_path, seeds=[0, 1]), out).rows
    assert [run.seed for run in dispatched_runs] == [0, 1] and row.scores[0] == first.rows[
        0
    ].scores[0]
    assert float(parse_csv(first.table.read_bytes())[0]["return_low"]) == row.return_.low
    assert not (out / ".abandoned.part").exists()

    (rewarded,) = sweep(write_sweep(tmp_path, set={"rewards.bonus.reward": 100}), out).rows
    assert (
        len(dispatched_runs) == 3 and list(rewarded.scores) == [0] and rewarded.return_.mean > 3000
    )
    assert sweep(write_sweep(tmp_path, seeds=[0, 1]), out).rows[0].scores == row.scores
    assert len(dispatched_runs) == 3


def test_failure_is_reported_and_other_runs_are_kept(tmp_path, dispatched_runs):
    grid = {"rewards.bonus.fails": [True, False], "actor_lr": [1e30, 1e-3]}
    result = sweep(write_sweep(tmp_path, grid=grid, steps=3000), tmp_path / "out")
    assert [len(row.scores) for row in result.rows] == [0, 0, 0, 1] and result.failure_count == 3
    assert "custom_terms.py, line 14: ValueError: injected  failure" in result.describe()
    diverged = parse_csv(result.table.read_bytes())[2]
    assert "diverged" in diverged["failures"] and diverged["return"] == ""
    assert "checkpoint" not in result.describe()
    assert result.plot.read_bytes().startswith(b"\x89PNG")


def test_gymnasium_env_sweep(tmp_path, dispatched_runs):
    settings = {
        "constraints.cost.limit": 5,
        "arguments.reward_scale": -1,
        "robots": 4,
        "round_steps": 10,
    }
    file = write_sweep(tmp_path, tasks=["gym:support.gym_envs:Cart-v0"], set=settings, steps=40)
    (row,) = sweep(file, tmp_path / "out").rows
    assert row.costs["cost"].limit == 5
    assert row.return_.mean == pytest.approx(-row.costs["cost"].estimate.mean)


def test_foreign_locked_or_newer_directory_rejected(tmp_path, dispatched_runs):
    file, out = write_sweep(tmp_path), tmp_path / "out"
    with pytest.raises(UserError, match="not a sweep directory"):
        sweep(file, tmp_path)
    with SweepDirectory(out).open_locked(), pytest.raises(UserError, match="another process"):
        sweep(file, out)
    (out / "sweep.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="newer release"):
        sweep(file, out)
    assert not dispatched_runs


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"../escaped": b""}, "not a path inside"),
        ({"{root}/escaped": b""}, "not a path inside"),
        ({"a\0b": b""}, "not a path inside"),
        ({"x" * 256: b""}, "not a path inside"),
        ({"run.json/inside": b""}, "inside another file"),
        ({"best.npz": b"truncated"}, "corrupt"),
        ({str(index): b"" for index in range(messages.MAX_FILES)}, "length <= 10000"),
    ],
)
def test_invalid_result_leaves_no_files(finished_run, tmp_path, files, message):
    run, outcome = finished_run
    files = {name.format(root=tmp_path): content for name, content in files.items()}
    reply = messages.encode(replace(outcome, files=outcome.files | files))
    with pytest.raises(UserError, match=message):
        SweepDirectory(tmp_path).store_reply(run, reply)
    assert not list(tmp_path.iterdir())


def test_reply_type_size_and_run_are_validated(finished_run, tmp_path, monkeypatch):
    (run, outcome), directory = finished_run, SweepDirectory(tmp_path)
    reply = messages.encode(outcome)
    for expected_run, content, message in [
        (run._replace(seed=1), reply, "another run"),
        (run, outcome, "in bytes"),
        (run, reply[:-1], "corrupt"),
    ]:
        with pytest.raises(UserError, match=message):
            directory.store_reply(expected_run, content)
    monkeypatch.setattr(messages, "MAX_BYTES", len(reply) - 1)
    with pytest.raises(UserError, match="the maximum is"):
        directory.store_reply(run, reply)


def test_worker_rejects_version_mismatch(finished_run):
    run, _ = finished_run
    job = replace(messages.decode(encode_job(run), SweepJob), versions={"mujoco": "1.0"})
    reply = execute_job(msgspec.msgpack.encode(job), run.configuration.files)
    assert "and the driver 1.0" in messages.decode(reply, RunFailed).reason


def test_interval_matches_t_test():
    values = [3.0, 9.0, 4.5]
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert MeanEstimate.from_values(values)[2:] == pytest.approx(tuple(expected))
    assert expected.low < 0 and MeanEstimate.from_values(values, minimum=0).low == 0


def test_tables_show_task_metrics(finished_run):
    run, outcome = finished_run
    evaluation = outcome.score.evaluation
    assert "reward/bonus" in evaluation.metrics
    scores = {
        seed: msgspec.structs.replace(
            outcome.score, evaluation=msgspec.structs.replace(evaluation, metrics=metrics)
        )
        for seed, metrics in enumerate([{"error": 1.0}, {"error": 2.0}, evaluation.metrics])
    }
    rows = [ResultRow(run.configuration, scores, {})]
    assert float(parse_csv(format_csv(rows))[0]["metric/error"]) == 1.5
    assert "metric error" in format_table(rows) and "reward/" not in format_table(rows)


def test_csv_escapes_formulas_but_not_numbers(finished_run):
    run, outcome = finished_run
    configuration = dataclasses.replace(
        run.configuration, task="=1+1", point={"name": " @é;=2", "pay": -1.5}
    )
    content = format_csv([ResultRow(configuration, {0: outcome.score}, {})])
    assert """"'=1+1","pdo-td3","' @é;=2",-1.5,""" in content.decode()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_concurrent_runs_get_distinct_cores():
    allowed = os.sched_getaffinity(0)
    for _ in range(20):
        with pin_cores(1):
            first = os.sched_getaffinity(0)
            os.sched_setaffinity(0, allowed)
            with pin_cores(1):
                second = os.sched_getaffinity(0)
        assert len(first) == len(second) == 1 and first != second
    assert os.sched_getaffinity(0) == allowed
