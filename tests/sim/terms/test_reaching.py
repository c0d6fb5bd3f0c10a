"""The goal shell, command ranges, and the reward and cost terms of an arm's task."""

import numpy as np
import pytest
import yaml

from safe_agent_deploy import UserError
from support.helpers import create_env

MODEL = """<mujoco><option gravity="0 0 0"/><worldbody><geom type="plane" size="1 1 1"/>
  <body name="arm" pos="0 0 1"><geom size="0.05"/><site name="tool"/>
    <joint name="x" type="slide" axis="1 0 0"/><joint name="y" type="slide" axis="0 1 0"/>
    <joint name="z" type="slide"/>
    <body name="hand" pos="0 0 0.3">
      <body pos="0.1 0 0"><joint name="left" type="slide" axis="1 0 0"/><geom size="0.02"/></body>
      <body pos="-0.1 0 0"><joint type="slide" axis="1 0 0"/><geom size="0.02"/></body>
    </body></body></worldbody></mujoco>"""
SHELL = {"centre": [0, 0, 1], "radius": [0.5, 1], "azimuth": [2, 5], "elevation": [0, 1]}


@pytest.fixture
def task_path(tmp_path):
    (tmp_path / "robot.xml").write_text(MODEL)
    task = {
        "model": "robot.xml",
        "period": 0.002,
        "episode_steps": 10,
        "actions": {"motors": {"term": "torque", "joints": ["x"], "max_torque": 1}},
        "goals": {"target": {"low": [-1, -1, 1], "high": [1, 1, 2], "shell": SHELL}},
        "observations": {"position": {"term": "joint_position"}},
        "rewards": {"approach": {"term": "closing_speed", "site": "tool", "goal": "target"}},
        "safety": {"fallback": {"kind": "zero"}},
    }
    (tmp_path / "task.yaml").write_text(yaml.safe_dump(task))
    return tmp_path / "task.yaml"


def test_shell_goals_are_uniform_in_volume(task_path):
    env = create_env(task_path, 1500)
    env.reset()
    x, y, z = (env.world.goal("target").values - SHELL["centre"]).T
    radii, azimuths = np.sqrt(x**2 + y**2 + z**2), np.arctan2(y, x) % (2 * np.pi)
    for fractions in [(radii**3 - 0.125) / 0.875, (azimuths - 2) / 3, z / radii / np.sin(1)]:
        assert fractions.min() >= 0 and fractions.max() <= 1
        assert np.sort(fractions) == pytest.approx(np.linspace(0, 1, 1500), abs=0.05)


@pytest.mark.parametrize(
    ("radius", "message"), [([5, 6], "less than 1%"), ([1, 0.5], "low below high")]
)
def test_empty_shell_is_rejected(task_path, radius, message):
    with pytest.raises(UserError, match=message):
        create_env(task_path, goals__target__shell__radius=radius)


@pytest.mark.parametrize(
    ("keys", "velocity", "expected"),
    [
        ({}, [0, -2], 2),
        ({"max_speed": 0.5}, [0, -2], 0.5),
        ({"max_speed": 0.5}, [0, 2], -2),
        ({"width": 2}, [0, -2], 2 / np.cosh(1) ** 2),
        ({}, [-2, 0], 0),
        # The azimuth range leads from +y to −y through −x.
        ({"around_axis": True}, [-2, 0], 2),
    ],
)
def test_closing_speed(task_path, keys, velocity, expected):
    overrides = {f"rewards__approach__{key}": value for key, value in keys.items()}
    env = create_env(task_path, home={"y": 1}, **overrides)
    env.reset()
    env.world.goal("target").values[:] = [0, -1, 1]
    env.world.physics.qvel[0, :2] = velocity
    assert env.step(np.zeros((1, 1))).reward[0] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("home", "expected"),
    [({}, [0, 0]), ({"z": -0.96}, [1, 1]), ({"left": -0.17}, [1, 0])],
    ids=["clear", "floor", "fingers"],
)
def test_collision_ignores_only_contacts_within_the_hand(task_path, home, expected):
    cost = {"term": "collision", "body": "arm"}
    constraints = {
        "any": {"limit": 1, "cost": cost},
        "arm": {"limit": 1, "cost": cost | {"ignore_within": "hand"}},
    }
    env = create_env(task_path, home=home, constraints=constraints)
    env.reset()
    assert env.step(np.zeros((1, 1))).costs[0].tolist() == expected


@pytest.mark.parametrize(("speed", "expected"), [(0.4, 0), (2.5, 4)])
def test_excess_speed(task_path, speed, expected):
    rewards = {"cruise": {"term": "excess_speed", "sites": ["tool"], "threshold": 0.5}}
    env = create_env(task_path, rewards=rewards)
    env.reset()
    env.world.physics.qvel[0, 1] = speed
    assert env.step(np.zeros((1, 1))).reward[0] == pytest.approx(expected)


def test_command_ranges_by_name(task_path):
    servos = {"term": "position", "joints": ["x", "y"], "kp": 1, "kd": 1, "max_torque": 1}
    servos |= {"around_home": 2, "range": {"y": [-3, 0.5]}}
    safety = {"fallback": {"kind": "hold", "channel": "position"}}
    spec = create_env(task_path, actions={"servos": servos}, safety=safety).spec
    assert [(item.low, item.high) for item in spec.actuators] == [(-2, 2), (-2, 0.5)]
    with pytest.raises(UserError, match="unknown joint 'z'"):
        create_env(task_path, actions={"servos": servos | {"range": {"z": [0, 1]}}}, safety=safety)
