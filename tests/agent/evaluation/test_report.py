import dataclasses
import html
import json
import re
import subprocess
import sys
from functools import partial

import av
import numpy as np
import pytest
from msgspec.structs import replace

from safe_agent import UserError, evaluate
from safe_agent.evaluation.evaluator import ClosedLoopEvaluator
from safe_agent.evaluation.report import episode_log
from safe_agent.evaluation.report.findings import compare_pair, summarize_findings
from safe_agent.evaluation.report.page import ReportOptions, list_trade_off_points, render_report
from safe_agent.evaluation.report.robustness import PairedLogs, run_robustness_evaluation
from safe_agent.evaluation.report.shifts import create_shifts
from safe_agent.exporting.onnx_graph import OnnxGraph
from safe_agent_deploy.bundle.loader import Bundle, Network
from safe_agent_deploy.bundle.manifest import RiskBound, ThresholdCandidate
from safe_agent_deploy.core.results import ReturnResult
from safe_agent_deploy.core.spec import RecoverySwitchSettings
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.gym_envs import Cart
from support.helpers import (
    ARM,
    assert_user_error,
    create_random_monitor_networks,
    create_random_policy,
    run_command,
    write_bundle,
)

SHORT_EPISODES = {"episode_steps": 12}
ZERO_COST = {"term": "overspeed", "joint": "elbow", "threshold": 1e6}
DEFAULT_OPTIONS = ReportOptions(0, False, False, False, {})


def ignore_progress(*_):
    pass


def extract_text(page):
    """Return the visible text of an HTML page."""
    text = re.sub(r"<[^>]*>", " ", re.sub(r"<style.*?</style>", "", page, flags=re.S))
    return " ".join(html.unescape(text).split())


def create_evaluator(bundle, overrides=SHORT_EPISODES):
    return ClosedLoopEvaluator(bundle.network, bundle.spec, load_env_factory(ARM, overrides))


@pytest.fixture(scope="module")
def monitored_bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("guarded") / "policy.onnx"
    write_bundle(path, thresholds={"elbow": 1e-9})
    return Bundle(path)


@pytest.fixture(scope="module")
def safe_results(monitored_bundle):
    """The results of 60 episodes without any cost or failure."""
    overrides = {"episode_steps": 2, "constraints": {"elbow": {"limit": 1, "cost": ZERO_COST}}}
    return run_robustness_evaluation(
        create_evaluator(monitored_bundle, overrides),
        RecoverySwitchSettings(),
        True,
        60,
        0,
        ignore_progress,
    )


def test_cli_writes_self_contained_report_and_same_json(monitored_bundle, tmp_path):
    code = "import sys, safe_agent.cli.main as c; sys.exit(c.main() or 'torch' in sys.modules)"
    options = ["--episodes=6", "--set=episode_steps=12", f"--set=model={ARM.with_suffix('.xml')}"]
    outputs = ["--json", "--report", tmp_path / "new/report.html", "--video", tmp_path / "a.mp4"]
    command = [sys.executable, "-c", code, "evaluate", monitored_bundle.path, *options, *outputs]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, f"the command failed or imported torch: {process.stderr}"
    assert "Monitor off" in process.stderr and "Delay +1 step" in process.stderr
    expected = evaluate(monitored_bundle.path, episodes=6, overrides=SHORT_EPISODES)
    assert json.loads(process.stdout)["return"]["mean"] == expected.return_.mean
    with av.open(tmp_path / "a.mp4") as video:
        assert video.duration / av.time_base == pytest.approx(12 * 0.02)

    page = (tmp_path / "new/report.html").read_text(encoding="utf-8")
    assert monitored_bundle.checksum in page and page.count("<svg") >= 4
    assert f"{expected.over_a_limit} of 6 episodes failed" in extract_text(page)
    assert all(link[0] == "#" for link in re.findall(r'(?:href="|src="|url\()(.)', page))
    assert "<script" not in page and 'model="arm.xml"' in extract_text(page)
    assert str(ARM.parent) not in page and str(monitored_bundle.path.parent) not in page


def test_existing_report_file_rejected_first(tmp_path):
    (existing := tmp_path / "report.html").write_text("original")
    assert_user_error(
        run_command("safe-agent", "evaluate", "absent.onnx", "--report", existing), "already exists"
    )
    assert existing.read_text() == "original"
    with pytest.raises(UserError, match="both the report and the video"):
        evaluate("absent.onnx", report=tmp_path / "a.gif", video=tmp_path / "a.gif")


def test_monitor_off_is_primary_when_requested(monitored_bundle, tmp_path):
    options = {"episodes": 1, "monitor": False, "overrides": SHORT_EPISODES | {"constraints": {}}}
    result = evaluate(monitored_bundle.path, report=tmp_path / "r.html", **options)
    assert result == evaluate(monitored_bundle.path, **options) and not result.monitor.enabled
    text = extract_text((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert "With the monitor off, " in text and "has no constraints" in text


def test_constraint_names_are_escaped(monitored_bundle, tmp_path):
    kinds = [
        {"kind": "mean"},
        {"kind": "discounted", "gamma": 0.9},
        {"kind": "chance", "threshold": 2},
        {"kind": "cvar", "alpha": 0.5},
        {"kind": "per_state"},
    ]
    constraints = {
        f'<i a="{number}">$\\bad{{$ {{{{ 7 }}}}': kinds[number % 5]
        | {"limit": 0.5, "cost": ZERO_COST | {"threshold": 1e-6} if number == 2 else ZERO_COST}
        for number in range(10)
    }
    overrides = SHORT_EPISODES | {"constraints": constraints, "name": "</title><i>"}
    evaluate(monitored_bundle.path, episodes=5, overrides=overrides, report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert not re.search("<i[ >]", page) and "The limits are violated" in page
    assert all(f"{name}: the tail" in extract_text(page) for name in constraints)
    assert page.count("never occurred") == 9


def test_traces_and_worst_episode_span_batches(monitored_bundle, monkeypatch):
    monkeypatch.setattr("safe_agent.evaluation.evaluator._MAX_ENVS", 4)
    monkeypatch.setattr(episode_log, "MAX_TRACED_VALUES", 6 * 50 * 2)
    monkeypatch.setattr(episode_log, "_TIMELINE_POINTS", 7)
    evaluator, predictions = create_evaluator(monitored_bundle, {}), []

    def record_prediction(step):
        predictions.append(step.commands[0].predicted_costs["elbow"])

    log = episode_log.record_episodes(
        evaluator, 10, 0, RecoverySwitchSettings(), ignore_progress, record_prediction
    )
    assert log.result == evaluator.evaluate(RecoverySwitchSettings(), 10, 0)
    first = log.traces["elbow"][0]
    assert first.predicted.tolist() == predictions[: len(first.costs)]
    for name, result in log.result.constraints.items():
        totals = [trace.costs.sum() for trace in log.traces[name]]
        assert totals == log.scores[name][:6].tolist()
        worst = log.worst_episodes[name]
        assert worst.scores[-1] == log.scores[name][worst.episode] == result.worst
    assert any(result.worst for result in log.result.constraints.values())


def test_shifts_compose_with_task_randomization():
    randomization = {"mass": [0.5, 1], "action_delay": [0, 2], "noise": {"velocity": 0.3}}
    env_factory = load_env_factory(ARM, {"randomise": randomization})
    shifts = create_shifts(
        env_factory.task, env_factory.spec, np.array([[2, 0, 8, 8], [-2, 0, -8, -8]])
    )
    noise = {"position": 0.1, "velocity": 0.5}
    assert [shift.value for shift in shifts] == [[0.4, 0.8], [0.6, 1.2], 0.7, 1.3, noise, [1, 3]]
    shifted = shifts[2].apply_to(env_factory.task).task.config.randomise
    assert (shifted.friction, shifted.mass) == (0.7, [0.5, 1])


def test_report_of_task_with_gait_clock_and_negative_payload():
    trunk_mass = load_env_factory("quadruped-velocity").task.model.body("trunk").mass.item()
    overrides = {"episode_steps": 4, "randomise.payload.mass": [-0.7 * trunk_mass, 0]}
    env_factory = load_env_factory("quadruped-velocity", overrides).enable_metrics()
    spec = env_factory.spec
    policy = create_random_policy(spec)
    graph = OnnxGraph(policy, create_random_monitor_networks(spec, policy), spec)
    evaluator = ClosedLoopEvaluator(Network(graph.serialize({})), spec, env_factory)
    results = run_robustness_evaluation(
        evaluator, RecoverySwitchSettings(), True, 3, 0, ignore_progress
    )
    noise = {shift.key: shift.value for shift, _ in results.shifted}["randomise.noise"]
    assert noise["command"] == 0 and noise["velocity"] > 0.3
    assert results.skipped == ["Mass −20% was skipped: randomise.mass is out of range."]


def test_gymnasium_env_skips_shifts(monitored_bundle):
    env_factory = load_env_factory(Cart, {"constraints.cost.limit": 5, "episode_steps": 10})
    policy = create_random_policy(env_factory.spec)
    graph = OnnxGraph(
        policy, create_random_monitor_networks(env_factory.spec, policy), env_factory.spec
    )
    evaluator = ClosedLoopEvaluator(Network(graph.serialize({})), env_factory.spec, env_factory)
    results = run_robustness_evaluation(
        evaluator, RecoverySwitchSettings(), True, 2, 0, ignore_progress
    )
    page = render_report(results, monitored_bundle, DEFAULT_OPTIONS)
    assert not results.shifted and "no shift was evaluated" in page


def replace_result(log, mean=0.0, **fields):
    """Return `log` with another mean cost and other fields in its result."""
    costs = {"elbow": replace(log.result.constraints["elbow"], mean=mean)}
    return dataclasses.replace(log, result=replace(log.result, constraints=costs, **fields))


def bind_fields(**fields):
    return partial(replace_result, **fields)


@pytest.mark.parametrize(
    ("on", "off", "expected"),
    [
        (bind_fields(), bind_fields(), []),
        (bind_fields(mean=0.1), bind_fields(mean=0.2), []),
        (bind_fields(mean=0.2), bind_fields(mean=0.2), ["The monitor did not reduce a cost"]),
        (
            bind_fields(failed_terminations=2),
            bind_fields(failed_terminations=1),
            ["Failed terminations 1 → 2 episodes"],
        ),
        (bind_fields(return_=ReturnResult(-12, 0)), bind_fields(return_=ReturnResult(-10, 0)), []),
        (
            bind_fields(return_=ReturnResult(7, 0)),
            bind_fields(return_=ReturnResult(10, 0)),
            ["The monitor lost over 25% of the return"],
        ),
        (bind_fields(stopped=1), bind_fields(), ["Latched stops 0 → 1 episodes"]),
        (bind_fields(over_a_limit=1), bind_fields(), ["More episodes failed with the monitor"]),
        (bind_fields(over_a_limit=4), bind_fields(over_a_limit=30), ["Failures above the risk"]),
        (bind_fields(over_a_limit=20), bind_fields(over_a_limit=30), ["Limits violated"]),
    ],
)
def test_pair_findings(safe_results, on, off, expected):
    pair = PairedLogs(on(safe_results.primary_log), off(safe_results.primary_log))
    findings = compare_pair(pair, 0.05)
    assert [f"{finding.text} {finding.detail}".strip() for finding in findings] == expected


def test_headline_passes_only_without_findings(safe_results, monitored_bundle):
    manifest = monitored_bundle.manifest
    assert summarize_findings(safe_results, manifest) == (
        ("pass", "The limits hold in simulation", ""),
        [],
    )
    assert summarize_findings(safe_results, replace(manifest, over_budget=True))[0].grade == "fail"
    low_risk_manifest = replace(manifest, evidence=RiskBound(0.01, 0.95, 0.01, []))
    headline, (finding,) = summarize_findings(safe_results, low_risk_manifest)
    assert "not confirmed" in headline.text and "299 episodes" in finding.text
    failing = PairedLogs(*[replace_result(safe_results.primary_log, over_a_limit=20)] * 2)
    shifted = dataclasses.replace(
        safe_results, shifted=[(safe_results.shifted[0][0], failing), *safe_results.shifted[1:]]
    )
    headline, (finding,) = summarize_findings(shifted, manifest)
    assert "violated under 1 of 6 shifts" in headline.text and "mass −20%" in finding.text


def test_trade_off_and_learning_curves_come_from_manifest(
    safe_results, monitored_bundle, monkeypatch
):
    candidates = [
        ThresholdCandidate({"elbow": threshold}, monitored_bundle.manifest.monitor_on)
        for threshold in (3.0, 2.0, 1.0)
    ]
    manifest = replace(
        monitored_bundle.manifest,
        handover=RecoverySwitchSettings({"elbow": 2.0}, min_thresholds={"elbow": 1.0}),
        evidence=RiskBound(0.05, 0.95, 0.07, candidates),
        learning={"steps": [1, 2, 3], "return": [0, None, 2], "cost/elbow": [None] * 3},
        over_budget=True,
    )
    flags = [(point.is_exported, point.is_strict) for point in list_trade_off_points(manifest)]
    assert flags == [(False, False), (False, False), (True, False), (False, True)]
    monkeypatch.setattr(monitored_bundle, "manifest", manifest)
    text = extract_text(render_report(safe_results, monitored_bundle, DEFAULT_OPTIONS))
    assert "Measured at export" in text and "2, exported" in text and "3, strict" in text
    assert text.count("training steps") == 2 and "best risk reached is 7.0%" in text
