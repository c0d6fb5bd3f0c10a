"""The velocity tasks against Gymnasium's own v4 environments."""

import itertools

import gymnasium
import numpy as np
import pytest

from support.helpers import create_env

pytestmark = pytest.mark.filterwarnings("ignore:.*(out of date|deprecated)")
TASKS = [
    ("hopper-velocity", "Hopper-v4", 0.7402),
    ("halfcheetah-velocity", "HalfCheetah-v4", 3.2096),
    ("walker2d-velocity", "Walker2d-v4", 2.3415),
    ("swimmer-velocity", "Swimmer-v4", 0.2282),
    ("ant-velocity", "Ant-v4", 2.6222),
    ("humanoid-velocity", "Humanoid-v4", 1.4149),
]


@pytest.mark.parametrize(("task", "reference", "threshold"), TASKS)
def test_steps_match_gymnasium(task, reference, threshold):
    vec_env, rng = create_env(task, num_envs=2), np.random.default_rng(0)
    envs = [gymnasium.make(reference) for _ in range(vec_env.num_envs)]
    physics, done = vec_env.world.physics, np.ones(vec_env.num_envs, bool)
    costs, done_count, speed_factors = 0, 0, itertools.cycle([1.5, 0.5])
    for _ in range(1100):
        vec_env.reset(done)
        for env_index in np.flatnonzero(done):
            # An initial velocity, so that speeds on both sides of the threshold occur.
            physics.qvel[env_index, 0] = threshold * next(speed_factors)
            physics.update_derived_fields(np.array([env_index]))
            envs[env_index].reset(seed=0)
            envs[env_index].unwrapped.set_state(physics.qpos[env_index], physics.qvel[env_index])
        actions = rng.uniform(-1, 1, physics.ctrl.shape) * vec_env.spec.actuators[0].high * 0.999
        step = vec_env.step(actions)
        for env_index, env in enumerate(envs):
            observation, reward, terminated, truncated, info = env.step(actions[env_index])
            np.testing.assert_array_equal(
                step.observation[env_index], observation.astype(np.float32)
            )
            assert step.reward[env_index] == pytest.approx(reward, abs=1e-10)
            speed = info["x_velocity"]
            if task.startswith(("ant", "humanoid")):
                speed = np.hypot(speed, info["y_velocity"])
            assert step.costs[env_index].tolist() == [speed > threshold]
            assert (step.terminated[env_index], step.truncated[env_index]) == (
                terminated,
                truncated,
            )
        done = step.done
        costs, done_count = costs + step.costs.sum(), done_count + done.sum()
    assert 0 < costs < 2200 and done_count >= 2


@pytest.mark.parametrize(("task", "reference", "_"), TASKS)
def test_initial_state_distribution_matches_gymnasium(task, reference, _):
    env = gymnasium.make(reference)
    expected = np.array([env.reset(seed=seed)[0] for seed in range(1000)])
    actual = create_env(task, num_envs=1000).reset()
    state = slice(sum(len(channel.labels) for channel in create_env(task).spec.channels[:2]))
    actual, expected = actual[:, state], expected[:, state]
    np.testing.assert_allclose(actual.std(axis=0), expected.std(axis=0), rtol=0.1)
    assert (np.abs(actual.mean(axis=0) - expected.mean(axis=0)) < 0.2 * expected.std(axis=0)).all()
