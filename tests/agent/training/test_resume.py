import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from safe_agent import UserError, train
from safe_agent.models.backprop import Adam
from safe_agent.training.run_directory import RunDirectory
from support.helpers import ARM, DATA, SLIDER
from support.interrupts import call_after_iterations, read_run_contents, send_sigint

SMALL_SETTINGS = {
    "robots": 8,
    "round_steps": 16,
    "hidden": [8],
    "trial_episodes": 2,
    "audit_episodes": 3,
}
FEW_UPDATES = {"training.settings.round_updates": 4, "training.settings.adjust_updates": 4}
CHANCE_CONSTRAINT = {
    "constraints.speed": {
        "limit": 0.3,
        "kind": "chance",
        "threshold": 4,
        "cost": {"term": "overspeed", "joint": "rail", "threshold": 0.2},
    }
}


@pytest.mark.parametrize(
    ("algo", "task", "steps", "overrides"),
    [
        ("pdo-td3", SLIDER, 4000, CHANCE_CONSTRAINT | {"replay_size": 1000}),
        ("pdo-sac", ARM, 1000, {}),
        ("pdo-ppo", "point-goal", 2000, SMALL_SETTINGS | {"episode_steps": 60}),
        ("pdo-trpo", SLIDER, 4000, CHANCE_CONSTRAINT),
        ("apdo", SLIDER, 4000, {"adjust_after": 4}),
        ("apdo", SLIDER, 4000, {"adjust_after": 11}),
        (
            "cpo",
            "hopper-velocity",
            2000,
            SMALL_SETTINGS | {"episode_steps": 60, "shaping.weight": 1},
        ),
    ],
)
def test_resume_is_exact(tmp_path, monkeypatch, algo, task, steps, overrides):
    overrides = overrides | FEW_UPDATES | {"rounds_per_trial": 2, "rounds_per_audit": 3}
    options = {"algo": algo, "seed": 5, "steps": steps, "overrides": overrides, "quiet": True}
    train(task, tmp_path / "uninterrupted", **options)
    with (
        call_after_iterations(9, send_sigint, monkeypatch),
        pytest.raises(KeyboardInterrupt, match="--resume"),
    ):
        train(task, tmp_path / "resumed", **options)
    assert (tmp_path / "resumed/best.npz").exists()
    train(task, tmp_path / "resumed", resume=True, quiet=True)
    assert read_run_contents(tmp_path / "resumed") == read_run_contents(tmp_path / "uninterrupted")


@contextmanager
def start_training_process(directory, **options):
    arguments = ["train", SLIDER, "--out", directory, "--algo", "pdo-td3", "--steps", "12000"]
    command = [Path(sys.executable).with_name("safe-agent"), *arguments]
    command += ["--set", "checkpoint_seconds=0.1", "--set", "round_updates=10"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_rows(process, directory, row_count):
    csv_path = directory / "metrics.csv"
    while not (csv_path.exists() and csv_path.read_text().count("\n") > row_count):
        assert process.poll() is None
        time.sleep(0.005)


@pytest.fixture(scope="module")
def uninterrupted_contents(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train(SLIDER, directory, steps=12_000, overrides={"round_updates": 10}, quiet=True)
    return read_run_contents(directory)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_locked_run_resumes_exactly_after_signal(tmp_path, uninterrupted_contents, signal_number):
    with start_training_process(tmp_path) as process:
        wait_for_rows(process, tmp_path, 12)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(UserError, match="being trained by another process"):
            train(SLIDER, tmp_path, resume=True)
        process.send_signal(signal_number)
        process.send_signal(signal.SIGCONT)
        if signal_number != signal.SIGKILL:
            assert "saved at step" in process.stderr.read() and process.wait() == 130
    train(SLIDER, tmp_path, resume=True, quiet=True)
    assert read_run_contents(tmp_path) == uninterrupted_contents
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("return")
    assert [event.step for event in events] == [
        int(row["steps"]) for row in uninterrupted_contents[0]
    ]


def test_write_failure_keeps_last_checkpoint(tmp_path, uninterrupted_contents):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    with start_training_process(tmp_path, preexec_fn=limit_file_size) as process:
        message = process.stderr.read()
        assert process.wait() == 2
    assert "cannot write" in message and "--resume" in message and "Traceback" not in message
    assert not list(tmp_path.glob(".*"))
    train(SLIDER, tmp_path, resume=True, quiet=True)
    assert read_run_contents(tmp_path) == uninterrupted_contents


@pytest.mark.parametrize("algo", ["pdo-td3", "pdo-sac", "pdo-ppo", "cpo"])
def test_divergence_keeps_last_checkpoint(tmp_path, monkeypatch, algo):
    def inject_nan_gradients():
        step = Adam.step
        monkeypatch.setattr(
            Adam, "step", lambda adam, gradient, lr: step(adam, gradient * np.nan, lr)
        )

    options = {"algo": algo, "steps": 9000, "overrides": FEW_UPDATES | {"checkpoint_seconds": 1e-6}}
    with (
        call_after_iterations(20, inject_nan_gradients, monkeypatch),
        pytest.raises(UserError, match=r"NaN.*step 6,400"),
    ):
        train(SLIDER, tmp_path, quiet=True, **options)
    monkeypatch.undo()
    assert train(SLIDER, tmp_path, resume=True, quiet=True).steps == 9280


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has finished.*larger total"),
        ({"algo": "cpo"}, "algorithm was pdo-td3 and is now cpo.*--init-from"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"overrides": {"gamma": 0.5}}, "gamma was 0.8 and is now 0.5"),
        ({"overrides": {"constraints.speed.limit": 9}}, "constraints.speed.limit was 4.0"),
    ],
)
def test_resume_rejects_changed_options(slider_run, options, message):
    before = {path: path.read_bytes() for path in slider_run.rglob("*.*")}
    with pytest.raises(UserError, match=message):
        train(SLIDER, slider_run, resume=True, **options)
    assert {path: path.read_bytes() for path in slider_run.rglob("*.*")} == before


def test_resume_accepts_moved_model_and_rejects_changed_model(slider_run, tmp_path):
    run, data = (shutil.copytree(path, tmp_path / path.name) for path in (slider_run, DATA))
    train(data / "slider.yaml", run, resume=True, steps=30_400, quiet=True)
    model = data / "slider.xml"
    model.write_text(model.read_text().replace('gear="200"', 'gear="400"'))
    with pytest.raises(UserError, match=r"the model slider\.xml has changed"):
        train(data / "slider.yaml", run, resume=True, steps=32_000)


def test_resume_rejects_changed_python_terms(tmp_path):
    data, run = shutil.copytree(DATA, tmp_path / "data"), tmp_path / "run"
    code = "def reward(world):\n    return lambda: world.physics.qvel[:, 0]\n"
    (data / "own.py").write_text(code)
    options = {
        "overrides": SMALL_SETTINGS | {"rewards.own": {"term": "own.py:reward"}},
        "quiet": True,
    }
    train(data / "slider.yaml", run, steps=1, **options)
    (data / "own.py").write_text(code.replace("lambda: ", "lambda: -"))
    with pytest.raises(UserError, match="the Python code of its terms has changed"):
        train(data / "slider.yaml", run, resume=True, steps=300, **options)
    assert (run / "task" / "own.py").read_text() == code


def test_finished_run_extends_unless_checkpoint_is_corrupt(slider_run, tmp_path):
    run = shutil.copytree(slider_run, tmp_path / "run")
    assert train(SLIDER, run, resume=True, steps=32_000, quiet=True).steps == 32_000
    content = bytearray((run / "checkpoint.npz").read_bytes())
    content[len(content) // 2] ^= 1
    (run / "checkpoint.npz").write_bytes(content)
    with pytest.raises(UserError, match=r"checkpoint\.npz is corrupt"):
        train(SLIDER, run, resume=True, steps=34_000)


@pytest.mark.parametrize("algo", ["pdo-td3", "pdo-sac", "pdo-ppo", "apdo", "cpo"])
def test_warm_start_loads_policy_and_adapts(slider_run, tmp_path, algo):
    source = RunDirectory(slider_run).load_best().result
    result = train(
        SLIDER,
        tmp_path,
        algo=algo,
        steps=12_000 if algo in ("pdo-td3", "pdo-sac") else 40_000,
        init_from=slider_run,
        overrides={"constraints.speed.cost.threshold": 0.7},
        quiet=True,
    )
    first = next(row for row in read_run_contents(tmp_path)[0] if row["return"])
    assert float(first["return"]) == pytest.approx(source.return_.mean, rel=0.15)
    assert float(first["cost/speed"]) > 30
    assert not result.best.list_failures() and result.best.return_.mean > 15


def test_warm_start_rejects_other_robot(slider_run, tmp_path):
    with pytest.raises(UserError, match=r"cannot start from .*observes velocity"):
        train(ARM, tmp_path / "run", init_from=slider_run)
    assert not (tmp_path / "run").exists()
