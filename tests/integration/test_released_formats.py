"""Compatibility with the files and messages of commit ba5b3d5, stored in tests/data/v1."""

import csv
import json
import shutil

import msgspec
import numpy as np
import pytest

from safe_agent import evaluate, export, sweep, train
from safe_agent.training.run_directory import RunDirectory
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.protocol import messages
from safe_agent_sim.remote.server import SimulationServer
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import FAST_EXPORT_OPTIONS
from support.released import RELEASED, assert_contains, read_exchanges

ARM = RELEASED / "source/arm.yaml"
TASKS = {
    "cpo": ARM,
    "pdo-ppo": RELEASED / "source/custom.yaml",
    "pdo-trpo": "point-circle",
    "apdo": ARM,
    "pdo-td3": "arm-reach",
    "pdo-ddpg": "gym:released_cart:ReleasedCart-v0",
    "pdo-sac": ARM,
}
BUILTIN_TASKS = json.loads((RELEASED / "builtin-tasks.json").read_text())


@pytest.fixture
def copy_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED / "source")
    return lambda algorithm: shutil.copytree(RELEASED / "runs" / algorithm, tmp_path / "run")


def test_task_file_gives_the_released_spec():
    stored = json.loads((RELEASED / "runs/cpo/run.json").read_text())["spec"]
    assert_contains(msgspec.to_builtins(load_env_factory(ARM).spec), stored)


@pytest.mark.parametrize("name", BUILTIN_TASKS)
def test_builtin_task_keeps_its_channels_and_actuators(name):
    spec = load_env_factory(name).spec
    actual = {
        "channels": [[channel.name, list(channel.labels)] for channel in spec.channels],
        "actuators": [[actuator.name, actuator.low, actuator.high] for actuator in spec.actuators],
        "period": spec.period,
        "input_size": spec.input_size,
    }
    assert actual == BUILTIN_TASKS[name]


@pytest.mark.parametrize("algorithm", TASKS)
def test_run_resumes_and_extends_its_metrics(copy_run, algorithm):
    directory = copy_run(algorithm)
    metrics = (directory / "metrics.csv").read_text()
    result = train(TASKS[algorithm], directory, resume=True, steps=3000, quiet=True)
    assert result.steps >= 3000
    before = list(csv.DictReader(metrics.splitlines()))
    after = list(csv.DictReader((directory / "metrics.csv").read_text().splitlines()))
    assert len(after) > len(before) > 0
    assert_contains(after[: len(before)], before)
    assert all(None not in row and None not in row.values() for row in after)


@pytest.mark.parametrize(
    ("algorithm", "bundle_name"), [("cpo", "arm.onnx"), ("pdo-td3", "arm-reach.onnx")]
)
def test_run_exports_the_released_actor(copy_run, tmp_path, algorithm, bundle_name):
    export(
        copy_run(algorithm), tmp_path / "new.onnx", allow_over_budget=True, **FAST_EXPORT_OPTIONS
    )
    vectors = Bundle(RELEASED / bundle_name).manifest.test_vectors
    actions = Bundle(tmp_path / "new.onnx").network.run(np.array(vectors.inputs, np.float32))[0]
    np.testing.assert_allclose(actions, vectors.outputs["action"], atol=1e-5)


@pytest.mark.parametrize("algorithm", ["pdo-ppo", "pdo-ddpg"])
@pytest.mark.usefixtures("skip_monitor_fitting")
def test_run_with_python_code_exports_with_its_task(copy_run, tmp_path, algorithm):
    options = FAST_EXPORT_OPTIONS | {"task": TASKS[algorithm], "allow_over_budget": True}
    manifest = export(copy_run(algorithm), tmp_path / "new.onnx", **options)
    assert manifest.provenance.algorithm == algorithm


def test_sweep_directory_is_complete_and_gives_the_released_table(tmp_path):
    directory = shutil.copytree(RELEASED / "sweep", tmp_path / "sweep")
    runs = sorted(directory.glob("runs/*/*"))
    result = sweep(RELEASED / "source/sweep.yaml", directory, quiet=True)
    assert sorted(directory.glob("runs/*/*")) == runs
    actual, expected = (
        list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
        for path in (result.table, RELEASED / "sweep/results.csv")
    )
    assert_contains(actual, expected)
    assert [RunDirectory(path).load_best().snapshot.steps > 0 for path in runs] == [True, True]


@pytest.mark.parametrize("name", ["arm.onnx", "arm-reach.onnx"])
def test_bundle_is_evaluated(name):
    assert evaluate(RELEASED / name, episodes=4).episodes == 4


def test_bundle_evaluates_as_released():
    expected = json.loads((RELEASED / "arm-evaluation.json").read_text())
    assert_contains(msgspec.to_builtins(evaluate(RELEASED / "arm.onnx", episodes=20)), expected)


def test_simulation_server_gives_the_released_replies():
    server = SimulationServer(load_env_factory(ARM))
    for exchange in read_exchanges("simulation-messages.json"):
        reply = server.handle_request(b"peer", exchange.request, 0.0)
        assert (reply is None) == (exchange.reply is None)
        if reply is None:
            continue
        actual, expected = map(msgspec.msgpack.decode, (messages.encode(reply), exchange.reply))
        assert actual["type"] == expected["type"]
        if expected["type"] == "identity":
            assert_contains(actual["spec"], expected["spec"])
        elif expected["type"] == "arrays":
            for index, (dtype, shape, _) in enumerate(expected["arrays"]):
                assert actual["arrays"][index][:2] == [dtype, shape]
            if expected["arrays"]:
                dtype, _, content = expected["arrays"][0]
                observations = np.frombuffer(actual["arrays"][0][2], dtype)
                np.testing.assert_allclose(observations, np.frombuffer(content, dtype), atol=1e-5)
