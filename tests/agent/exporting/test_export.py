import shutil

import numpy as np
import pytest

from safe_agent import UserError, evaluate, export, train
from safe_agent.exporting.onnx_graph import OnnxGraph
from safe_agent.training.run_directory import RunDirectory
from safe_agent_deploy import Controller
from safe_agent_deploy.node.spawn import spawn_node
from support.helpers import ARM, FAST_EXPORT_OPTIONS, SLIDER, assert_user_error, run_command
from support.run_directories import train_small


def test_bundle_is_self_contained_and_meets_limit(slider_bundle, slider_run):
    assert [path.name for path in slider_bundle.parent.iterdir()] == ["policy.onnx"]
    assert str(slider_run).encode() not in slider_bundle.read_bytes()
    result = evaluate(slider_bundle, monitor=False, episodes=300)
    assert result.episodes == 300 and not result.monitor.enabled
    assert result.return_.mean > 28 and result.constraints["speed"].mean <= 4


def test_wrong_sensor_unit_is_implausible(slider_bundle):
    controller = Controller(slider_bundle)
    controller.arm()
    assert controller.act([0.9]).source != "fallback"
    assert controller.act([900.0]).reason.startswith("implausible")


def test_evaluation_is_seeded_and_accepts_overrides(slider_bundle):
    assert evaluate(slider_bundle, seed=1) == evaluate(slider_bundle, seed=1)
    assert evaluate(slider_bundle, seed=1) != evaluate(slider_bundle, seed=2)
    stricter = evaluate(slider_bundle, overrides={"constraints.speed.cost.threshold": 0.1})
    assert stricter.constraints["speed"].mean > 35
    with pytest.raises(UserError, match="the guards that it was exported with"):
        evaluate(slider_bundle, overrides={"safety.max_rate.push": 1})


def test_bundle_rejects_other_robot(slider_bundle):
    with pytest.raises(UserError, match=r"observes velocity \(1\), the task gives position"):
        evaluate(slider_bundle, task=ARM)


def test_over_budget_policy_requires_flag_everywhere(tmp_path):
    infeasible = {"constraints.speed.cost.threshold": -9}
    result = train(SLIDER, tmp_path / "run", steps=1500, overrides=infeasible, quiet=True)
    assert result.best.list_failures()
    path = tmp_path / "policy.onnx"
    with pytest.raises(UserError, match="speed costs 40 an episode, 36 over its limit of 4"):
        export(result.run, path)
    assert not path.exists()

    assert export(result.run, path, allow_over_budget=True, **FAST_EXPORT_OPTIONS).over_budget
    assert "OVER BUDGET" in run_command("safe-node", "inspect", path).stdout
    assert_user_error(
        run_command("safe-node", "serve", path, "--bind", "tcp://127.0.0.1:0"), "--allow-over"
    )
    with pytest.raises(UserError, match="over budget"):
        Controller(path)
    assert Controller(path, allow_over_budget=True).state == "disarmed"
    with spawn_node(path, "--allow-over-budget") as node:
        assert "OVER BUDGET" in run_command("safe-node", "status", "--node", node.endpoint).stdout


def test_hard_limit_violation_blocks_export(tmp_path):
    narrow = {"safety.hard_limits.still": {"channel": "velocity", "low": -0.05, "high": 0.05}}
    train(SLIDER, tmp_path, steps=1500, overrides=narrow, quiet=True)
    with pytest.raises(UserError, match=r"guard stopped \d+ of 100 episodes"):
        export(tmp_path, tmp_path / "policy.onnx")


@pytest.mark.parametrize(("algo", "constraints"), [("pdo-td3", 0), ("cpo", 0), ("pdo-ppo", 2)])
def test_export_supports_any_constraint_count(tmp_path, algo, constraints):
    overrides = {} if constraints else {"constraints": {}}
    train(ARM, tmp_path / "run", algo=algo, steps=300, overrides=overrides, quiet=True)
    export(tmp_path / "run", tmp_path / "arm.onnx", allow_over_budget=True, **FAST_EXPORT_OPTIONS)
    assert len(evaluate(tmp_path / "arm.onnx", episodes=2).constraints) == constraints
    command = Controller(tmp_path / "arm.onnx", allow_over_budget=True).act([0.1, 0.2, 0, 0])
    assert len(command.predicted_costs) == constraints


def test_graph_mismatch_blocks_export(slider_run, tmp_path, monkeypatch):
    original = OnnxGraph._add_normalizer
    monkeypatch.setattr(
        OnnxGraph, "_add_normalizer", lambda self, n: self._add_node("Mul", original(self, n), 0.9)
    )
    with pytest.raises(UserError, match="action differs"):
        export(slider_run, tmp_path / "policy.onnx", **FAST_EXPORT_OPTIONS)
    assert not list(tmp_path.iterdir())


def test_existing_file_is_not_overwritten(slider_run, tmp_path):
    (tmp_path / "policy.onnx").write_text("existing")
    with pytest.raises(UserError, match="already exists"):
        export(slider_run, tmp_path / "policy.onnx")
    assert (tmp_path / "policy.onnx").read_text() == "existing"


@pytest.mark.parametrize("name", ["best.npz", "run.json"])
@pytest.mark.parametrize("corruption", ["flip", "truncate", "delete"])
def test_corrupt_run_file_is_named(slider_run, tmp_path, name, corruption):
    path = shutil.copytree(slider_run, tmp_path / "run") / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x80
    path.write_bytes(content if corruption == "flip" else content[:200])
    if corruption == "delete":
        path.unlink()
    with pytest.raises(UserError, match=name):
        export(path.parent, tmp_path / "policy.onnx")


def test_infeasible_risk_is_rejected_with_lowest_bound(tmp_path):
    # About one episode in five exceeds the limit at random, independently of the actions.
    (tmp_path / "terms.py").write_text(
        "def random_cost(world):\n"
        "    return lambda: 10.0 * (world.rng.random(world.physics.num_envs) < 0.005)\n"
    )
    task = tmp_path / "random_cost.yaml"
    document = SLIDER.read_text().replace("slider.xml", str(SLIDER.with_suffix(".xml")))
    task.write_text(
        document.replace("overspeed, joint: rail, threshold: 1.0", "terms.py:random_cost")
    )
    train(task, tmp_path / "run", steps=1500, quiet=True)
    (tmp_path / "terms.py").unlink()
    with pytest.raises(UserError, match=r"the best risk reached is [12]\d\.\d%, above 5\.0%"):
        export(tmp_path / "run", tmp_path / "policy.onnx", minutes=0.001, task=tmp_path / "run")
    assert not (tmp_path / "policy.onnx").exists()

    manifest = export(
        tmp_path / "run", tmp_path / "policy.onnx", task=tmp_path / "run", **FAST_EXPORT_OPTIONS
    )
    assert manifest.evidence.is_satisfied and not manifest.over_budget
    with pytest.raises(UserError, match="never run unasked"):
        evaluate(tmp_path / "policy.onnx")


def test_moved_run_exports_without_original_task(tmp_path):
    for suffix in (".yaml", ".xml"):
        shutil.copy(SLIDER.with_suffix(suffix), tmp_path)
    success = {"success": {"term": "overspeed", "joint": "rail", "threshold": -9}}
    train(tmp_path / "slider.yaml", tmp_path / "run", steps=1500, overrides=success, quiet=True)
    (tmp_path / "slider.xml").unlink()
    moved = (tmp_path / "run").rename(tmp_path / "déplacé")
    export(moved, tmp_path / "policy.onnx", allow_over_budget=True, **FAST_EXPORT_OPTIONS)
    assert evaluate(tmp_path / "policy.onnx", episodes=5).success_rate == 1
    failure = {"success.threshold": 9}
    assert evaluate(tmp_path / "policy.onnx", episodes=5, overrides=failure).success_rate == 0


@pytest.mark.parametrize(
    "options", [{"risk": 5}, {"risk": 0}, {"minutes": -1}, {"recovery": "td3"}]
)
def test_invalid_option_is_rejected(slider_run, tmp_path, options):
    with pytest.raises(UserError, match=next(iter(options))):
        export(slider_run, tmp_path / "policy.onnx", **options)


def test_monitor_reduces_violations(tmp_path, monkeypatch):
    overrides = {"episode_steps": 40, "constraints.speed.cost.threshold": 1.8}
    directory = RunDirectory(train_small(SLIDER, tmp_path / "run", overrides))
    # A constant command of 0.91 gives 1.82 m/s, above the cost's threshold.
    best = directory.load_best()
    weight, bias = best.snapshot.policy.actor.get_layers()[-1]
    weight.zero_()
    bias.fill_(np.arctanh(0.91))
    directory.save_best(best)

    # With a negligible time budget, the iteration counts do not depend on the machine's speed.
    monkeypatch.setattr("safe_agent.monitor.fitting._MIN_RECOVERY_ITERATIONS", 16)
    path = tmp_path / "policy.onnx"
    export(directory.path, path, minutes=1e-6, risk=0.2, allow_over_budget=True)

    unmonitored, monitored = (evaluate(path, monitor=flag, seed=1) for flag in (False, True))
    assert unmonitored.failure_rate > 0.9 and monitored.failure_rate <= 0.2
    assert monitored.constraints["speed"].mean < 0.1 * unmonitored.constraints["speed"].mean
    # Stopping the robot would also avoid the cost.
    assert monitored.return_.mean > 0.7 * unmonitored.return_.mean
