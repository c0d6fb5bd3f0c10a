"""Off-policy exploration, and the transitions that it stores in the replay buffer."""

import numpy as np

from safe_agent.algorithms.registry import apply_overrides, create_learner
from safe_agent.storage.rollout import RolloutCollector
from safe_agent_sim.tasks.env_factory import load_env_factory


def collect_and_store(**settings):
    """Return a rollout that often exceeds the speed limit, and its stored actions and costs."""
    env_factory = load_env_factory(
        "halfcheetah-velocity", {"constraints.speed.cost.threshold": 0.3}
    )
    settings = apply_overrides(
        "pdo-td3", {"robots": 4, "return_steps": 1, "replay_size": 1000}, settings
    )
    learner = create_learner("pdo-td3", env_factory.spec, settings, 0)
    rollout = RolloutCollector(env_factory.create_env(4)).collect(
        learner.create_behavior_policy(), 60
    )
    learner.add_rollout(rollout)
    (rows,) = learner.state_dict()["replay"]["blocks"]
    _, actions, costs, _ = np.split(rows.numpy(), [17, 23, 24], axis=1)
    return rollout, actions, costs[:, 0]


def test_repeated_action_is_stored_once():
    rollout, stored, _ = collect_and_store(hold_steps=3)
    sampled = rollout.actions[::3]
    np.testing.assert_array_equal(rollout.actions, sampled.repeat(3, axis=0))
    assert (sampled[1:] != sampled[:-1]).all()
    np.testing.assert_array_equal(stored, sampled.reshape(-1, 6))


def test_costs_are_smoothed_unless_multiplier_tracks_critic():
    rollout, _, smoothed = collect_and_store(ramp=1)
    true_costs, excesses = rollout.outcomes.costs.ravel(), rollout.outcomes.excesses.ravel()
    assert (smoothed >= true_costs).all()
    is_near_miss = (smoothed > 0) & (true_costs == 0)
    assert 0.15 < is_near_miss.sum() / (true_costs == 0).sum() < 0.25
    assert excesses[is_near_miss].min() > excesses[smoothed == 0].max()
    for overrides in ({"ramp": 0}, {"multiplier.signal": "critic"}):
        np.testing.assert_array_equal(collect_and_store(**overrides)[2], true_costs)
