"""Failed terminations in checkpoint selection, export, the report and stored results."""

import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from safe_agent import UserError, evaluate, export, train
from safe_agent.sweeps.summary import ResultRow
from safe_agent.training.checkpoint_scores import compute_checkpoint_score
from safe_agent.training.checkpoint_selection import (
    CheckpointCandidate,
    CheckpointSelector,
    PolicySnapshot,
)
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.bundle.manifest import decode_manifest
from safe_agent_deploy.core.results import ConstraintResult, Evaluation, MonitorResult, ReturnResult
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from safe_agent_sim.remote.messages import TaskIdentity
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import DATA, FAST_EXPORT_OPTIONS, SLIDER, create_env
from support.validation import run_validation_slice

ALWAYS_TRUE = {"term": "overspeed", "joint": "rail", "threshold": -9}


def create_result(failed_count=0, mean_steps=1000.0, mean_return=0.0, cost=0.0):
    """100 episodes of up to 1,000 steps, with a cost limit of 25."""
    return Evaluation(
        task="task",
        episodes=100,
        mean_steps=mean_steps,
        ended_early=failed_count,
        stopped=0,
        diverged=0,
        return_=ReturnResult(mean_return, 0),
        constraints={"speed": ConstraintResult("mean", 25, cost, 0, cost, cost, 0)},
        monitor=MonitorResult(),
        over_a_limit=failed_count,
        failed_terminations=failed_count,
    )


def test_checkpoint_scores_are_ordered():
    worst_to_best = [
        create_result(100, mean_steps=14, mean_return=5),
        create_result(100, mean_steps=14, mean_return=6),
        create_result(100, mean_steps=100, mean_return=-50),
        create_result(100, mean_steps=900, mean_return=900, cost=30),
        create_result(100, mean_steps=900, mean_return=800),
        create_result(20, mean_steps=950, mean_return=700),
        create_result(0, mean_return=600, cost=26),
        create_result(4, mean_steps=990, mean_return=500),
        create_result(0, mean_return=300),
        create_result(1, mean_steps=995, mean_return=400),
    ]
    scores = [compute_checkpoint_score(result, 100, 1000) for result in worst_to_best]
    assert scores == sorted(set(scores))


@pytest.mark.parametrize(
    ("commands", "expected"), [([0.45, -0.1, 0.4], -0.1), ([0.45, 0.3, 0.4], 0.3)]
)
def test_selector_prefers_fewest_failures(commands, expected):
    terminations = {"end": {"term": "joint_outside", "joint": "rail", "high": 0.5}}
    selector = CheckpointSelector(
        create_env(SLIDER, 8, terminations=terminations), slice_count=1, create_policy=None
    )
    for command in commands:
        policy = SimpleNamespace(act=lambda rows, value=command: np.full((len(rows), 1), value))
        episodes = EpisodeStatistics(create_env(SLIDER, 8, terminations=terminations)).run(
            policy.act
        )
        selector.add_candidate(
            CheckpointCandidate(PolicySnapshot(policy, 0, None), summarize_episodes([episodes]))
        )
        run_validation_slice(selector)
    assert selector.best.snapshot.policy.act([0]).item() == expected
    assert selector.best.result.ended_early == (8 if expected > 0 else 0)


@pytest.mark.parametrize("constraints", [{}, {"constraints": {}}])
def test_policy_that_always_terminates_is_not_exported(tmp_path, constraints, capsys):
    overrides = {"terminations.fallen": ALWAYS_TRUE} | constraints
    run = train(SLIDER, tmp_path / "run", steps=700, overrides=overrides).run
    assert "failed terminations" in capsys.readouterr().err
    path = tmp_path / "policy.onnx"
    with pytest.raises(UserError, match="harmless ended 100 of 100 episodes without success"):
        export(run, path, **FAST_EXPORT_OPTIONS)
    manifest = export(run, path, allow_over_budget=True, **FAST_EXPORT_OPTIONS)
    assert manifest.over_budget
    assert manifest.evidence.bound == 1

    result = evaluate(path, episodes=10)
    assert msgspec.to_builtins(result)["failed_terminations"] == result.over_a_limit == 10
    assert ResultRow(None, {0: SimpleNamespace(evaluation=result)}, {}).within_limits == 0
    harmless = {"terminations.fallen.harmless": True}
    assert not evaluate(path, episodes=10, overrides=harmless).list_failures()


def test_termination_is_declared_harmless_at_export(tmp_path):
    overrides, harmless = {"terminations.end": ALWAYS_TRUE}, {"terminations.end.harmless": True}
    run = train(SLIDER, tmp_path / "run", steps=700, overrides=overrides, quiet=True).run
    assert not export(
        run, tmp_path / "policy.onnx", overrides=harmless, **FAST_EXPORT_OPTIONS
    ).over_budget
    assert evaluate(tmp_path / "policy.onnx", episodes=4).failed_terminations == 0
    trainer, server = (
        TaskIdentity.from_env_factory(load_env_factory(SLIDER, overrides | extra))
        for extra in ({}, harmless)
    )
    assert "terminations.end.harmless" in trainer.find_difference(server)


def test_report_counts_failed_terminations(arm_bundle, tmp_path):
    fallen = ALWAYS_TRUE | {"joint": "elbow"}
    overrides = {"terminations.fallen": fallen, "episode_steps": 4}
    evaluate(arm_bundle, episodes=60, overrides=overrides, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Too many episodes fail" in page and "<b>60 of 60</b> episodes failed" in page
    assert ">Met<" not in page


def decode_released_manifest(**changes):
    """The released manifest of arm.onnx, with `changes` to its validation result."""
    stored = json.loads(Bundle(DATA / "v1/arm.onnx").network.metadata["safe_agent.manifest"])
    stored["monitor_on"] |= {"episodes": 400, "over_a_limit": 0} | changes
    return decode_manifest(json.dumps(stored))


def test_released_bundle_with_only_failures_has_no_bound(caplog):
    manifest = decode_released_manifest(ended_early=400)
    assert (
        "Risk: NOT BOUNDED" in manifest.describe() and "at most" not in manifest.describe_results()
    )
    assert manifest.monitor_on.failure_rate == 1 and manifest.list_failures()
    assert "at least 400 of 400 episodes" in caplog.text


@pytest.mark.parametrize("changes", [{"success_rate": 0.02}, {"stopped": 8, "over_a_limit": 8}])
def test_released_bundle_keeps_bound_for_successes_and_stops(changes, caplog):
    manifest = decode_released_manifest(ended_early=8, **changes)
    assert "at most" in manifest.describe_results() and not caplog.text


def test_released_validation_with_terminations_is_infeasible():
    released = replace(create_result(100, 14), over_a_limit=0, failed_terminations=None)
    assert compute_checkpoint_score(released, 100, 1000) < compute_checkpoint_score(
        create_result(mean_return=-1), 100, 1000
    )
