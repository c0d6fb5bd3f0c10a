import re

import pytest

from safe_agent_sim.checks.task_check import check_task
from support.helpers import ARM, DATA, SLIDER

CRAWLER = DATA / "crawler.yaml"
VALID_OVERRIDES = {"rewards.effort.weight": 1, "episode_steps": 10}


def build_constraint(**cost):
    return {"limit": 2, "cost": cost}


def test_report_lists_channels_commands_costs_and_end_causes():
    overrides = {
        "episode_steps": 10,
        "observations.velocity": {"term": "base_velocity", "body": "trunk"},
        "observations.past": {"term": "history", "steps": 3, "channels": ["position"]},
        "observations.friction": {"term": "dynamics", "of": "friction", "privileged": True},
        "rewards.alive.weight": 0.25,
        "constraints.never": build_constraint(term="height", site="toe", high=9),
        "constraints.always": build_constraint(term="height", site="toe", low=9),
    }
    report = check_task(CRAWLER, overrides)
    assert list(report.requirements) == ["velocity"]
    text = re.sub(r"\s+", " ", report.describe())
    for expected in [
        "Observations (5 values) position 2 rad or m hip, ram velocity 3 m/s x, y, z",
        "history 6 3 previous steps of position.hip, position.ram",
        "(critics only) friction 1 factor",
        "ram -1 to 1 × 40 N hip -1 to 1 rad",
        "never on 0.0% of steps 0 per episode limit 2 never:",
        "always on 100.0% of steps 10 per episode limit 2 always:",
        "alive +0.25",
        "32 reached the time limit",
    ]:
        assert expected in text


def test_per_state_constraint_reports_peak_cost():
    entry = build_constraint(term="joint_speed") | {"kind": "per_state"}
    text = re.sub(r"\s+", " ", check_task(SLIDER, {"constraints.speed": entry}).describe())
    peak = re.search(r"(\S+) peak per step limit 2 \(per_state\) Mean reward", text)
    assert float(peak[1]) == pytest.approx(2, abs=0.1)


def test_episode_ends_are_counted_by_cause():
    termination = {"term": "joint_outside", "joint": "elbow", "low": 0.05}
    end_causes = check_task(
        ARM, VALID_OVERRIDES | {"terminations.low": termination, "episode_steps": 50}
    ).rollout.end_causes
    assert end_causes["terminated by low"] and end_causes["violated the hard limit reach"]
    assert end_causes.total() == 32


def test_valid_task_has_no_warnings():
    assert check_task(ARM, VALID_OVERRIDES).warnings == []


WEAK_SERVO = {"term": "actuators", "step": 0.001}
UNSTABLE_MOTORS = {"term": "torque", "joints": ["shoulder", "elbow"], "max_torque": 1e9}


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        (ARM, {"rewards.effort.weight": -1}, "early termination increases the return"),
        (ARM, {"home.shoulder": 1}, "32 of 32 episodes start beyond the hard limit reach"),
        (ARM, {"terminations.t": {"term": "height", "site": "lower", "low": 5}}, "first step"),
        (ARM, {"safety.plausible.velocity": [-0.1, 0.1]}, "beyond its plausible range"),
        (ARM, {"constraints": {}}, "there is no constraint"),
        (ARM, {"goals.g": {"low": [0], "high": [1]}}, "does not observe the goal g"),
        (ARM, {"actions.a": WEAK_SERVO}, "shoulder cannot hold its gravity load"),
        (
            ARM,
            {"actions.a": UNSTABLE_MOTORS, "safety.fallback": {"kind": "zero"}},
            "diverged in 32 of 32",
        ),
        (ARM, {"physics.floor": 1}, "world and upper overlap by 3.0 cm"),
        (
            "ant-velocity",
            {"rewards": {"effort": {"term": "alive"}}},
            "ankle_1 starts at 0, outside",
        ),
    ],
)
def test_misconfiguration_produces_warning(task, overrides, message):
    defaults = {
        key: value for key, value in VALID_OVERRIDES.items() if key.split(".")[0] not in overrides
    }
    assert message in "\n".join(check_task(task, defaults | overrides).warnings)


def test_gymnasium_env_is_checked():
    report = check_task("gym:SafeAgent/point-gather-v0", {"constraints.bombs.limit": 1})
    assert report.rollout.step_count == 32 * 80 and "bombs" in report.describe()


@pytest.mark.parametrize(
    ("bounds", "warning_count"),
    [({"high": 30}, 1), ({"low": -30, "high": 30}, 1), ({"low": -20.1, "high": 20.1}, 0)],
)
def test_hard_limit_outside_the_plausible_range_is_reported(bounds, warning_count):
    overrides = {
        "episode_steps": 2,
        "safety.plausible": {"velocity": [-20.1, 20.1]},
        "safety.hard_limits": {"runaway": {"channel": "velocity", **bounds}},
    }
    warnings = [
        text for text in check_task(ARM, overrides).warnings if "hard limit runaway" in text
    ]
    assert len(warnings) == warning_count
    assert all("bound 30" in text and "[-20.1, 20.1]" in text for text in warnings)
