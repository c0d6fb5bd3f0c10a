import mujoco
import pytest

from safe_agent import train
from safe_agent.training.algorithm_selection import select_algorithm
from safe_agent_sim.model.default_algorithm import DEFAULT_ALGORITHMS, classify_robot
from safe_agent_sim.model.task import load_task
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import SLIDER
from support.run_directories import SMALL_SETTINGS, resume_small

NO_DEFAULTS = {"training": {}}


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("arm-reach", "fixed-base"),
        ("rover-goal", "wheeled or planar"),
        ("point-goal", "wheeled or planar"),
        ("hopper-velocity", "legged, floating or flying"),
        ("ant-velocity", "legged, floating or flying"),
    ],
)
def test_builtin_robots_are_classified(task, expected):
    assert classify_robot(load_task(task).model) == expected


@pytest.mark.parametrize(
    ("axis", "offset", "expected"),
    [("0 1 0", 0, "pdo-td3"), ("0 1 0", -0.2, "pdo-ppo"), ("0 0 1", 0, "pdo-ppo")],
    ids=["wheels", "legs without limits", "propellers"],
)
def test_only_balanced_horizontal_hinges_are_wheels(axis, offset, expected):
    link = f'<joint axis="{axis}"/><geom size="0.05" pos="0 0 {offset}"/>'
    links = "".join(f'<body pos="0 {side} 0">{link}</body>' for side in (-0.2, 0.2))
    base = f'<body><freejoint/><geom size="0.1"/>{links}</body>'
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{base}</worldbody></mujoco>")
    assert DEFAULT_ALGORITHMS[classify_robot(model)] == expected


@pytest.mark.parametrize(
    ("overrides", "keys", "expected"),
    [
        ({"training": {"algo": "cpo"}}, [], "cpo"),
        ({}, ["gamma"], "pdo-td3"),
        ({}, ["clip"], "pdo-ppo"),
        ({"training": {"settings": {"shaping": {"weight": 1}}}}, [], "pdo-ppo"),
        ({"constraints.clearance.kind": "cvar", "constraints.clearance.alpha": 0.1}, [], "pdo-ppo"),
    ],
)
def test_selected_algorithm_supports_the_task(overrides, keys, expected):
    assert (
        select_algorithm(load_env_factory("rover-goal", NO_DEFAULTS | overrides), keys).name
        == expected
    )


def test_choice_is_reported_and_kept_on_resume(tmp_path, capsys, monkeypatch):
    overrides = NO_DEFAULTS | SMALL_SETTINGS | {"episode_steps": 5}
    assert train(SLIDER, tmp_path, steps=32, overrides=overrides).algorithm == "pdo-ppo"
    assert "Using pdo-ppo, the default for a fixed-base robot" in capsys.readouterr().err
    monkeypatch.setitem(DEFAULT_ALGORITHMS, "fixed-base", "cpo")
    assert resume_small(SLIDER, tmp_path, steps=64).algorithm == "pdo-ppo"
