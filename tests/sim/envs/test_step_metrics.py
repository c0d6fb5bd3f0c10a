"""Metrics against closed-form trajectories, and through sharding and saved state."""

from contextlib import closing

import numpy as np
import pytest

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.checks.task_check import check_task
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from safe_agent_sim.remote.cluster import Servers, SimulationCluster
from safe_agent_sim.tasks.config_diff import find_task_change
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import SLIDER

# Rotated by 90° about z, so that motion along the world's x axis is rightward in the body's frame.
PUCK = """
<mujoco>
  <option timestep="0.025" integrator="implicitfast" gravity="0 0 0"/>
  <worldbody>
    <body name="cart" euler="0 0 90">
      <joint name="rail" type="slide" axis="0 -1 0" damping="100"/>
      <geom size="0.1" mass="1e-6"/>
    </body>
  </worldbody>
  <actuator><motor name="push" joint="rail" gear="200" ctrlrange="-1 1"/></actuator>
</mujoco>
"""
TRACKING = {
    "velocity_error": {"term": "velocity_error", "body": "cart", "goal": "command"},
    "turn_rate_error": {"term": "turn_rate_error", "body": "cart", "goal": "command"},
}


@pytest.fixture
def load_puck(tmp_path):
    (tmp_path / "puck.xml").write_text(PUCK)

    def load(metrics, goal=(3.0, 3.0, -0.7), **overrides):
        goals = {"goals.command.low": list(goal), "goals.command.high": list(goal)}
        overrides |= {"model": str(tmp_path / "puck.xml"), "metrics": metrics}
        return load_env_factory(SLIDER, goals | overrides)

    return load


def measure_metrics(env, commands):
    actions = np.array(commands, float)[:, None]
    return summarize_episodes([EpisodeStatistics(env).run(lambda _: actions)]).metrics


def test_tracking_errors_are_in_the_body_frame(load_puck):
    env_factory = load_puck(TRACKING, **{"rewards.forward.weight": -3}).enable_metrics()
    # At 1 m/s rightward, the error from a command of (3, 3) is (3, 4).
    assert measure_metrics(env_factory.create_env(1), [0.5]) == pytest.approx(
        {"velocity_error": 5.0, "turn_rate_error": 0.7, "reward/forward": -3.0}, rel=1e-4
    )


@pytest.mark.parametrize(("standing", "expected"), [(0.1, 0.9 * 5), (0.6, 5)])
def test_at_most_a_tenth_of_the_commands_are_standing(load_puck, standing, expected):
    overrides = {"goals.command.standing": standing, "episode_steps": 1}
    overrides["goals.command.low"] = [0, 0, 0]
    env = load_puck(TRACKING, (10, 0, 0), **overrides).enable_metrics().create_env(3000)
    assert measure_metrics(env, [0] * 3000)["velocity_error"] == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize("goal", [(0.0, 1.0), (0.0, 1.0, 2.0)])
def test_goal_distance_is_a_mean_over_steps(load_puck, goal):
    metrics = {"distance": {"term": "goal_distance", "site": "cart", "goal": "command"}}
    env = load_puck(metrics, goal).enable_metrics().create_env(1)
    expected = np.hypot(0.05 * np.arange(1, 41), np.linalg.norm(goal)).mean()
    assert measure_metrics(env, [0.5])["distance"] == pytest.approx(expected, rel=1e-4)


def test_steps_after_an_episode_ends_are_excluded(load_puck):
    speeding = {"term": "overspeed", "joint": "rail", "threshold": 1.5}
    env_factory = load_puck({"speeding": speeding}, terminations={"fast": speeding})
    # One episode has a single step at 2 m/s, and the other has 40 at 1 m/s.
    assert measure_metrics(env_factory.enable_metrics().create_env(2), [1, 0.5]) == pytest.approx(
        {"speeding": 1 / 41, "reward/forward": 42 / 41}, rel=1e-4
    )


def test_non_finite_values_are_excluded(load_puck, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import numpy as np\n"
        "def gaps(world, *, values):\n    return lambda: np.array(values, float)\n"
    )
    term = f"{tmp_path}/mine.py:gaps"
    metrics = {
        "some": {"term": term, "values": [2, "nan"]},
        "none": {"term": term, "values": ["inf", "nan"]},
    }
    env = load_puck(metrics).enable_metrics().create_env(2)
    assert measure_metrics(env, [0, 0]) == pytest.approx({"some": 2, "reward/forward": 0}, abs=1e-6)


def test_training_env_does_not_build_metric_terms(load_puck):
    env_factory = load_puck({"broken": {"term": "upright", "body": "missing"}})
    assert measure_metrics(env_factory.create_env(1), [0.5]) == {}
    with pytest.raises(UserError, match=r"metrics\.broken.*missing"):
        _ = env_factory.spec


@pytest.mark.parametrize("name", ["reward/forward", "a b", ""])
def test_check_rejects_an_ambiguous_name(name):
    with pytest.raises(UserError, match="letters, digits"):
        check_task(SLIDER, {"metrics": {name: {"term": "alive"}}})


def test_shards_report_the_metrics_of_their_envs(load_puck):
    env_factory, commands = load_puck(TRACKING), [0.5, -1, 0.1]
    expected = measure_metrics(env_factory.enable_metrics().create_env(3), commands)
    with closing(SimulationCluster(env_factory, Servers(), shard_count=2)) as cluster:
        actual = measure_metrics(cluster.create_env(3, 0, 1, with_metrics=True), commands)
        assert actual == pytest.approx(expected, rel=1e-4) and len(actual) == 3
        assert measure_metrics(cluster.create_env(3, 0, 1), commands) == {}


def test_state_is_restored_by_name(load_puck):
    old_env, env = (load_puck(entries).enable_metrics().create_env(1) for entries in ({}, TRACKING))
    saved = EpisodeStatistics(old_env).run(lambda _: np.ones((1, 1)), steps=10)
    restored = EpisodeStatistics(env)
    env.load_state_dict(old_env.state_dict())
    restored.load_state_dict(saved.state_dict())
    metrics = summarize_episodes([restored.run(lambda _: np.full((1, 1), 0.5))]).metrics
    assert metrics["velocity_error"] == pytest.approx(5, rel=1e-4)
    assert metrics["reward/forward"] == pytest.approx((10 * 2 + 30 * 1) / 40, rel=1e-4)


def test_only_a_metric_with_physics_state_changes_the_task():
    document = load_env_factory("quadruped-velocity").to_document()
    air_time = {"term": "foot_air_time", "feet": ["*_foot"], "goal": "command"}
    assert find_task_change(document, document | {"metrics": {"a": {"term": "alive"}}}) is None
    assert "metrics.a.term" in find_task_change(document, document | {"metrics": {"a": air_time}})
