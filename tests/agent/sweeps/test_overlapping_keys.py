"""No override silently replaces another, and an added key does not rename a configuration."""

import msgspec
import pytest

from safe_agent import UserError, train
from safe_agent.sweeps.planning import plan_sweep
from safe_agent_sim.common.schema import TaskConfig
from safe_agent_sim.model import task
from safe_agent_sim.tasks import config_diff
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import SLIDER


def plan_from_lines(directory, lines):
    path = directory / "sweep.yaml"
    path.write_text(f"tasks: [{SLIDER}]\nalgos: [pdo-ppo]\nseeds: [0]\nsteps: 10\n{lines}\n")
    return plan_sweep(path)


@pytest.mark.parametrize(
    ("lines", "key"),
    [
        ("set: {multiplier.kp: 1, multiplier: {kp: 2}}", "multiplier.kp"),
        ("set: {randomise: {mass: 2}, randomise.mass: 3}", "randomise.mass"),
        ("grid: {multiplier.kp: [1], multiplier: {kp: [2]}}", "multiplier.kp"),
        ("set: {multiplier.kp: 1}\ngrid: {multiplier: {kp: [2]}}", "multiplier.kp"),
        ("set: {multiplier.kp: 1}\ngrid: {multiplier: [{kp: 2}]}", "multiplier.kp"),
        ("set: {randomise.mass: 2}\ngrid: {randomise: [{gains: 2}]}", "randomise.mass"),
        ("grid: {randomise.mass: [2, 3], randomise: [{}]}", "randomise.mass"),
    ],
)
def test_sweep_with_overlapping_keys_rejected(tmp_path, lines, key):
    with pytest.raises(UserError, match=f"{key} is (set|in both)"):
        plan_from_lines(tmp_path, lines)


def test_sweep_keeps_distinct_keys_of_one_section(tmp_path):
    lines = "set: {multiplier.kp: 1, randomise: {}}\n"
    lines += "grid: {multiplier: [{ki: 2}], randomise.mass: [3]}"
    (configuration,) = plan_from_lines(tmp_path, lines).configurations
    multiplier = configuration.run_config.settings["multiplier"]
    assert (
        multiplier["kp"],
        multiplier["ki"],
        configuration.run_config.task["randomise"]["mass"],
    ) == (1, 2, 3)


@pytest.mark.parametrize(
    "overrides",
    [
        {"multiplier.kp": 1, "multiplier": {"kp": 2}},
        {"randomise": {"mass": 2}, "randomise.mass": 3},
        {"randomise.mass": 3, "randomise": {"gains": 2}},
    ],
)
def test_overlapping_overrides_rejected(tmp_path, overrides):
    with pytest.raises(UserError, match=r"(multiplier\.kp|randomise\.mass) is set"):
        train(SLIDER, tmp_path, steps=1, overrides=overrides, quiet=True)


def test_duplicate_setting_in_task_file_rejected():
    settings = {"multiplier.kp": 1, "multiplier": {"kp": 2}}
    with pytest.raises(UserError, match=r"training\.settings\.multiplier\.kp is set twice"):
        load_env_factory(SLIDER, {"training.settings": settings})


def test_added_key_changes_name_only_when_set(tmp_path, monkeypatch):
    class LaterTaskConfig(TaskConfig, frozen=True, kw_only=True):
        added: list[str] = msgspec.field(default_factory=list)

    (before,) = plan_from_lines(tmp_path, "").configurations
    for module in ("safe_agent_sim.tasks.env_factory", config_diff.__name__, task.__name__):
        monkeypatch.setattr(f"{module}.TaskConfig", LaterTaskConfig)
    (after,) = plan_from_lines(tmp_path, "").configurations
    assert after.run_config.task["added"] == [] and after.name == before.name
    assert plan_from_lines(tmp_path, "set: {added: [x]}").configurations[0].name != before.name
