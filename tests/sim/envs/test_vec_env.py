import numpy as np
import pytest

from safe_agent_deploy import UserError
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.checks.random_rollout import RandomActions
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.model.task import build_task, list_builtin_tasks, load_task
from support.helpers import ARM, DATA, SLIDER, create_env


def collect_trajectory(task, seed, threads):
    env, rng = TaskVecEnv(load_task(task), 5, seed, threads), np.random.default_rng(0)
    rows = [env.reset()]
    for _ in range(60):
        step = env.step(rng.uniform(-1, 1, (5, len(env.spec.actuators))))
        assert step.observation.dtype == np.float32
        assert step.costs.shape == (5, len(env.spec.constraints))
        rows.append(env.reset(step.done))
    return np.array(rows)


@pytest.mark.parametrize("task", list_builtin_tasks())
def test_trajectory_depends_only_on_seed(task):
    np.testing.assert_array_equal(
        collect_trajectory(task, 1, threads=1), collect_trajectory(task, 1, threads=2)
    )
    assert not np.array_equal(
        collect_trajectory(task, 1, threads=1), collect_trajectory(task, 2, threads=1)
    )


@pytest.mark.parametrize("task", list_builtin_tasks())
def test_builtin_task_satisfies_vec_env_contract(task):
    loaded_task = load_task(task, {"episode_steps": 12})
    env = TaskVecEnv(loaded_task, 3)
    spec, sample_actions = env.spec, RandomActions(env.spec, 3, seed=0)
    assert loaded_task.config.description and spec.constraints
    assert len(set(spec.labels)) == len(spec.labels)
    assert TaskVecEnv(build_task(loaded_task.to_document(), task, DATA), 1).spec == spec

    observation, step_counts, guards = env.reset(), np.zeros(3), Guards(spec)
    for _ in range(20):
        assert observation.shape == (3, spec.state_size)
        assert not guards.find_observation_faults(observation[:, : len(spec.labels)])
        original = observation.copy()
        step, step_counts = env.step(sample_actions(observation)), step_counts + 1
        np.testing.assert_array_equal(observation, original)
        assert np.isfinite(step.reward).all() and (step.costs >= 0).all()
        assert not step.diverged.any() and step.truncated.tolist() == (step_counts == 12).tolist()
        observation, step_counts = env.reset(step.done), step_counts * ~step.done
        np.testing.assert_array_equal(observation[~step.done], step.observation[~step.done])
        assert (observation != step.observation)[step.done].any(axis=1).all()


def test_model_digest_depends_on_physics():
    changes = [{}, {"physics.timestep": 0.01}, {"physics.floor": 0}, {"physics.floor": 0.1}]
    assert len({load_task(ARM, overrides).model_digest for overrides in changes * 2}) == len(
        changes
    )


@pytest.mark.parametrize("task", ["halfcheetah-velocity", "point-goal"])
@pytest.mark.parametrize("speed", [1e12, 1e6, np.nan])
def test_divergence_ends_only_its_episode(task, speed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = create_env(task, num_envs=3)
    before, zero_actions = env.reset(), np.zeros(env.world.physics.ctrl.shape)
    for _ in range(2):
        env.world.physics.qvel[1] = speed
        step = env.step(zero_actions)
        assert step.diverged.tolist() == step.done.tolist() == [False, True, False]
        assert step.reward[1] == step.costs[1, 0] == 0 and not step.terminated[1]
        np.testing.assert_array_equal(step.observation[1], before[1])
        env.reset(step.done)
        step = env.step(zero_actions)
        assert not step.done.any()
        before = step.observation
    assert not list(tmp_path.iterdir())


def test_divergence_fails_evaluation():
    env = create_env(SLIDER, num_envs=4)
    episodes = EpisodeStatistics(env)
    env.world.physics.qvel[0] = 1e12
    result = summarize_episodes([episodes.run(lambda _: np.zeros((4, 1)))])
    assert result.diverged == 1
    assert result.list_failures() == ["the simulation diverged in 1 of 4 episodes"]


def test_episode_totals():
    commands = np.array([[0.25], [0.4], [1.0]])
    result = summarize_episodes(
        [EpisodeStatistics(create_env(SLIDER, num_envs=3)).run(lambda _: commands)]
    )
    assert result.return_.mean == pytest.approx((20 + 32 + 80) / 3, rel=0.01)
    cost = result.constraints["speed"]
    assert (cost.mean, cost.worst, cost.share_over_limit) == (40 / 3, 40, 1 / 3)


def test_one_cost_column_per_constraint():
    env = create_env()
    positions, costs = [env.reset()[0, :2]], []
    for _ in range(20):
        step = env.step(np.array([[2.0, -0.3]]))
        positions.append(step.observation[0, :2])
        costs.append(step.costs[0])
    assert [constraint.name for constraint in env.spec.constraints] == ["shoulder", "elbow"]
    np.testing.assert_array_equal(costs, np.diff(positions, axis=0) / 0.02 > 1)
    assert len(set(np.sum(costs, axis=0))) == 2


def test_rate_limits_and_hard_limits_apply():
    env = create_env()
    elbow = env.reset()[0, 1]
    step = env.step(np.array([[2.0, 1.0]]))
    assert env.world.physics.ctrl[0] == pytest.approx([elbow + 5 * 0.02, 1.0])
    while not step.done[0]:
        assert step.observation[0, 0] <= 0.8
        step = env.step(np.array([[2.0, 1.0]]))
    assert step.terminated[0] and step.observation[0, 0] > 0.8


def test_wrong_action_shape_is_rejected():
    with pytest.raises(UserError, match=r"\(1, 2\) for elbow, shoulder"):
        create_env().step(np.zeros(2))
