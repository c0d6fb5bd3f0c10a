"""One seed gives one result for an env that draws from `np.random` and `random`."""

import random
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kstest

from safe_agent_sim.remote.cluster import Servers, SimulationCluster
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.global_rng_env import draw_noise
from support.gym_envs import STEPS, Cart
from support.servers import spawn_sim_server

TASK, LIMIT = "gym:support.global_rng_env:GlobalRngCart-v0", {"constraints.cost.limit": 5}


def collect_observations(env, step_count=STEPS + 2):
    observations = []
    for _ in range(step_count):
        step = env.step(np.ones((env.num_envs, 1)))
        observations += [step.observation.tolist(), env.reset(step.done).tolist()]
        draw_noise()
    return observations


def collect_from_reset(env):
    return [env.reset().tolist(), *collect_observations(env)]


def test_seed_determines_the_trajectory():
    first, same, other = (
        collect_from_reset(load_env_factory(TASK, LIMIT).create_env(3, seed)) for seed in (1, 1, 2)
    )
    assert first == same != other


@pytest.mark.parametrize("restored_seed", [1, 2])
def test_saved_state_resumes_exactly(restored_seed):
    original, restored = (
        load_env_factory(TASK, LIMIT).create_env(3, seed) for seed in (1, restored_seed)
    )
    original.reset()
    collect_observations(original, 3)
    original.reset(np.array([False, True, False]))
    collect_observations(original, 2)
    restored.load_state_dict(original.state_dict())
    assert collect_observations(restored) == collect_observations(original)


def test_draws_differ_between_envs_steps_and_episodes():
    samples = []

    class RecordingCart(Cart):
        def _observe(self):
            samples.append(draw_noise())
            return super()._observe()

    env = load_env_factory(RecordingCart, LIMIT | {"episode_steps": STEPS}).create_env(40)
    collect_from_reset(env)
    assert len(np.unique(samples)) == np.size(samples)
    assert kstest(np.array(samples), "norm").pvalue.min() > 0.01


@pytest.mark.parametrize("draws_before", [0, 1])
def test_caller_state_is_preserved(draws_before):
    """After an odd number of normal draws, each generator holds a cached variate."""

    def draw_after(function):
        np.random.seed(5)
        random.seed(5)
        for _ in range(draws_before):
            draw_noise()
        function()
        return [draw_noise().tolist() for _ in range(3)]

    def simulate():
        env = load_env_factory(TASK, LIMIT).create_env(2)
        env.reset()
        env.step(np.ones((2, 1)))
        with pytest.raises(AssertionError):
            env.step(np.full((2, 1), np.nan))

    assert draw_after(simulate) == draw_after(list)


def test_server_processes_agree_with_each_other(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    task, trajectories = "gym:support.global_rng_env:ImportTimeRngCart-v0", []
    for _ in range(2):
        with spawn_sim_server(task, "--set=constraints.cost.limit=5") as server:
            servers = Servers([server.endpoint])
            with closing(
                SimulationCluster(load_env_factory(task, LIMIT), servers, shard_count=1)
            ) as cluster:
                trajectories.append(collect_from_reset(cluster.create_env(2, 7, 1)))
                assert not cluster.failure_summary
    assert trajectories[0] == trajectories[1]
