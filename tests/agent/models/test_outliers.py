"""Finite outliers in observations, rewards and costs do not reach the learners' statistics."""

import itertools

import gymnasium
import numpy as np
import pytest
import torch

from safe_agent import train
from safe_agent.models.normalizer import Normalizer
from safe_agent.monitor.valid_ranges import add_plausible_ranges
from safe_agent.storage.rollout import RolloutCollector
from safe_agent.training.run_directory import RunDirectory
from support.helpers import SLIDER, create_env


def create_batches(row_count=2000):
    return np.random.default_rng(0).normal(size=(5, row_count, 1)).astype(np.float32)


def fit_normalizer(batches):
    normalizer = Normalizer(create_env(SLIDER).spec, tail_features=True)
    for batch in torch.from_numpy(batches):
        normalizer.update(batch)
    return normalizer


@pytest.mark.parametrize("spike", [1e6, -1e6, 1e25, -3e38])
@pytest.mark.parametrize(
    "rows",
    [np.s_[0, 7], np.s_[3, 7], np.s_[:, 7], np.s_[:, ::64]],
    ids=["first batch", "later batch", "every batch", "one environment"],
)
def test_spikes_change_neither_features_nor_plausible_ranges(spike, rows):
    batches = create_batches()
    expected = fit_normalizer(batches)
    batches[rows] = spike
    actual = fit_normalizer(batches)
    np.testing.assert_allclose(actual.offset, expected.offset, atol=0.03)
    np.testing.assert_allclose(actual.scale, expected.scale, rtol=0.05)
    (channel,) = add_plausible_ranges(create_env(SLIDER).spec, actual).channels
    assert np.abs(channel.plausible).max() < 35


def test_spike_in_a_small_first_batch_is_ignored():
    batches = create_batches(row_count=8)
    batches[0, 0] = 1e6
    normalizer = fit_normalizer(batches)
    assert normalizer.variance < 2 and normalizer.maximum < 4


def test_frequent_huge_values_leave_the_statistics_finite():
    batches = create_batches()
    batches[:, ::3] = 1e25
    assert all(tensor.isfinite().all() for tensor in fit_normalizer(batches).buffers())


def create_touch_batches(light_contact=0.0):
    batches = np.zeros_like(create_batches())
    batches[3:, 7], batches[3:, 100:200] = 5000, light_contact
    return batches


@pytest.mark.parametrize(
    "batches",
    [
        create_touch_batches(),
        create_touch_batches(light_contact=0.5),
        create_batches() * np.float32([1e-3, 1, 1e3, 1e6, 1e9])[:, None, None],
        create_batches() + np.float32([0, 0, 0, 1e6, 1e6])[:, None, None],
        np.exp(create_batches()),
    ],
    ids=["touch sensor", "light contacts", "widening", "shifting", "heavy tail"],
)
def test_legitimate_values_give_the_plain_statistics(batches):
    normalizer, values = fit_normalizer(batches), batches.astype(np.float64)
    actual = [normalizer.mean, normalizer.variance, normalizer.minimum, normalizer.maximum]
    expected = [values.mean(), values.var(), values.min(), values.max()]
    np.testing.assert_allclose(torch.cat(actual), expected, rtol=1e-3)


def test_rare_contact_of_a_noisy_sensor_is_plausible_and_visible():
    batches = 0.01 * create_batches()
    batches[3, 7] = 673
    normalizer = fit_normalizer(batches)
    assert normalizer.maximum == 673
    assert normalizer(torch.tensor([[673.0]]))[0, 0] == Normalizer.CLIP


def test_spike_in_a_touch_sensor_is_ignored():
    batches = create_touch_batches()
    expected = fit_normalizer(batches)
    batches[0, 0] = 1e6
    torch.testing.assert_close(fit_normalizer(batches).state_dict(), expected.state_dict())


@pytest.mark.parametrize("spike", [5000, 1e6, 1e25])
def test_collector_clips_only_implausible_signals_and_keeps_their_sign(monkeypatch, spike):
    slider, step_indices = create_env(SLIDER, num_envs=16), itertools.count()
    original_step = slider.step

    def step_with_spike(actions):
        outcome = original_step(actions)
        if next(step_indices) == 3:
            outcome.costs[5], outcome.reward[5] = spike, -spike
        return outcome

    def collect_signals(env):
        actions = np.full((16, 1), 0.5)
        return RolloutCollector(env).collect(lambda _: (actions, actions), 16).signals

    monkeypatch.setattr(slider, "step", step_with_spike)
    actual, expected = collect_signals(slider), collect_signals(create_env(SLIDER, num_envs=16))
    cost, reward = actual[3, 5]
    if spike == 5000:
        assert (cost, reward) == (5000, -5000)
    else:
        assert 100 * slider.spec.constraints[0].budget <= cost < 1e4
        assert -200 < reward < -50
    actual[3, 5] = expected[3, 5]
    np.testing.assert_array_equal(actual, expected)


class Tracker(gymnasium.Env):
    """Rewards an action that equals the observation. The best return is 10, and 5 without input."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,))
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, observation_spikes, reward_spikes):
        self.observation_spikes, self.reward_spikes = observation_spikes, reward_spikes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-1, 1)
        return np.float32([self.target]), {}

    def step(self, action):
        reward = 1 - abs(self.target - float(action[0])) + next(self.reward_spikes, 0)
        observation = np.float32([self.target + next(self.observation_spikes, 0)])
        return observation, reward, False, False, {"cost": 0.0}


@pytest.mark.parametrize(
    ("algorithm", "observation_spike", "reward_spike"),
    [("pdo-ppo", 1e6, 0), ("pdo-ppo", 1e25, 0), ("pdo-ppo", 0, -1e25), ("pdo-td3", 0, -1e6)],
)
def test_training_learns_despite_a_spike(tmp_path, algorithm, observation_spike, reward_spike):
    spikes = [iter([0] * 100 + [spike]) for spike in (observation_spike, reward_spike)]
    overrides = {"constraints.cost.limit": 5, "episode_steps": 10}
    overrides |= {"round_updates": 48} if algorithm == "pdo-td3" else {}
    result = train(
        lambda: Tracker(*spikes),
        tmp_path,
        algo=algorithm,
        steps=20_000,
        overrides=overrides | {"robots": 32, "round_steps": 32},
        quiet=True,
    )
    assert result.best.return_.mean > 8.5
    assert RunDirectory(tmp_path).load_best().snapshot.policy.normalizer.maximum <= 1
