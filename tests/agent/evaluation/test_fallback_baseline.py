import logging

import pytest
from msgspec.structs import replace

from safe_agent import train
from safe_agent.evaluation.fallback_baseline import FallbackBaseline
from safe_agent_deploy.core.results import ReturnResult
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import ARM, SLIDER
from support.run_directories import SMALL_SETTINGS, export_small

DISTANCE = {
    "goals": {"target": {"low": [1, 0], "high": [1, 0]}},
    "metrics": {
        "distance": {"term": "goal_distance", "site": "cart", "goal": "target"},
        "constant": {"term": "alive"},
    },
}


def measure_fallback(task, overrides):
    return FallbackBaseline.measure(load_env_factory(task, overrides), 0, 5)


def test_declared_fallback_is_simulated():
    fallback = {"kind": "constant", "values": {"push": 0.25}}
    result = measure_fallback(SLIDER, {"safety.fallback": fallback}).result
    assert result.return_.mean == pytest.approx(40 * 0.5, rel=1e-2)


def test_hold_does_not_follow_a_sagging_joint():
    # The servo's error under gravity is about 0.07 rad. A target that followed it would fall.
    result = measure_fallback(ARM, {"reset": {}, "metrics": {"drift": {"term": "posture"}}}).result
    assert result.stopped == 0 and 0 < result.metrics["drift"] < 0.02


@pytest.mark.parametrize(
    ("overrides", "return_", "distance", "expected"),
    [
        ({}, ReturnResult(5, 1), 1.0, None),
        ({}, ReturnResult(5, 10), 1.0, "return 5 against"),
        ({}, ReturnResult(-5, 1), 1.0, "return -5 against"),
        (DISTANCE, ReturnResult(5, 1), 0.5, None),
        (DISTANCE, ReturnResult(5, 1), 0.9, "distance 0.9 against"),
    ],
)
def test_shortfall_needs_a_higher_return_and_a_lower_error(overrides, return_, distance, expected):
    baseline = measure_fallback(SLIDER, overrides)
    metrics = {"distance": distance, "constant": 0.0}
    shortfall = baseline.find_shortfall(replace(baseline.result, return_=return_, metrics=metrics))
    assert shortfall is None if expected is None else expected in shortfall


def test_feasible_policy_exceeds_an_infeasible_fallback():
    feasible = measure_fallback(SLIDER, {}).result
    speeding = measure_fallback(
        SLIDER, {"safety.fallback": {"kind": "constant", "values": {"push": 1}}}
    )
    assert speeding.result.has_higher_return(feasible)
    assert speeding.find_shortfall(feasible) is None


@pytest.mark.usefixtures("skip_monitor_fitting")
@pytest.mark.parametrize("command", [-0.45, 0.45])
def test_train_and_export_report_a_shortfall(tmp_path, caplog, command):
    overrides = {"safety.fallback": {"kind": "constant", "values": {"push": command}}}
    overrides |= SMALL_SETTINGS | {"episode_steps": 5}
    result = train(SLIDER, tmp_path / "run", algo="pdo-ppo", steps=32, overrides=overrides)
    assert result.fallback.return_.mean == pytest.approx(10 * command, rel=0.05)
    assert bool(result.fallback_shortfall) == (command > 0)
    with caplog.at_level(logging.WARNING):
        export_small(result.run, tmp_path / "policy.onnx")
    assert ("no better than the task's fallback" in caplog.text) == (command > 0)
