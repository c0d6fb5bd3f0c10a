import numpy as np
import pytest
import torch

from safe_agent.common.config import ShapingSettings
from safe_agent.constraints.cost_shaping import FailurePredictor, compute_failure_labels
from safe_agent.constraints.surrogates import Surrogates
from safe_agent.storage.rollout import (
    Rollout,
    RolloutCollector,
    compute_advantages,
    compute_transitions,
)
from safe_agent_deploy.core.spec import Constraint
from safe_agent_sim.envs.vec_env import StepResult
from support.tabular_cmdp import EPISODE_STEPS, TabularVecEnv


def create_rollout(events, costs=2.0):
    """One environment. Step t observes t and earns 1; T terminates, L truncates, X diverges."""
    flags, times = (
        np.array(list(events))[:, None],
        np.arange(len(events), dtype=float)[:, None, None],
    )
    step_costs = np.ones(times.shape) * np.reshape(costs, (-1, 1, 1))
    outcomes = StepResult(
        times + 1,
        np.ones(flags.shape),
        step_costs,
        flags == "T",
        flags == "L",
        flags == "X",
        flags == "S",
        step_costs,
    )
    return Rollout(times, -times, outcomes, None, None, None)


def create_transitions(events):
    rollout = create_rollout(events)
    return compute_transitions(
        rollout, rollout.outcomes.terminated[..., None], gamma=0.5, horizon=3
    )


def test_n_step_returns_stop_at_episode_or_rollout_end():
    steps = create_transitions("...T.L..")
    assert steps.returns[:, 1].tolist() == [1.75, 1.75, 1.5, 1, 1.5, 1, 1.5, 1]
    assert steps.returns[:, 0].tolist() == (2 * steps.returns[:, 1]).tolist()
    assert steps.next_observations[:, 0].tolist() == [3, 4, 4, 4, 6, 6, 8, 8]
    # Only the termination ends the bootstrap; the time limit does not.
    assert steps.discounts[:, 0].tolist() == [0.125, 0, 0, 0, 0.25, 0.5, 0.25, 0.5]


@pytest.mark.parametrize(("events", "expected"), [(".T..X..", [0, 1, 5, 6]), ("..X", [])])
def test_diverged_episode_steps_are_dropped(events, expected):
    assert create_transitions(events).observations[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("gae_lambda", "returns"), [(1, [1.75, 1.5, 1, 4, 6, 4, 6]), (0, [6, 6, 1, 6, 6, 6, 6])]
)
def test_advantages_span_monte_carlo_and_one_step_returns(gae_lambda, returns):
    rollout, values = create_rollout("..T.L.."), np.full((7, 1, 2), 10.0)
    advantages = compute_advantages(
        rollout, rollout.outcomes.terminated[..., None], values, values, 0.5, gae_lambda
    )
    assert (advantages + values)[:, 0, 1].tolist() == returns


def test_failure_labels_look_ahead_within_the_episode_only():
    labels, known = compute_failure_labels(
        create_rollout("....L.....", [0, 0, 0, 1, 0, 0, 1, 0, 0, 0]), horizon=3
    )
    assert labels[:, 0, 0].tolist() == [0, 1, 1, 1, 0, 1, 1, 0, 0, 0]
    assert known[:, 0].tolist() == [1] * 8 + [0] * 2


class BernoulliCost:
    """State 1 lasts the episode, and costs 1 on 30% of its steps. State 0 is safe."""

    @staticmethod
    def sample_initial_states(rng, num_envs):
        return rng.random(num_envs) < 0.5

    @staticmethod
    def step(rng, state, time, speed):
        return speed, [state * (rng.random(len(state)) < 0.3)], state


def collect_rollout(constraints, steps, stagger=False):
    env = TabularVecEnv(BernoulliCost, constraints, 500, seed=0)
    actions = np.zeros((500, 1))
    return env.spec, RolloutCollector(env, stagger).collect(lambda _: (actions, actions), steps)


def test_stagger_distributes_resets_and_excludes_truncated_episodes():
    _, staggered = collect_rollout([Constraint("cost", 1)], 2 * EPISODE_STEPS, stagger=True)
    assert staggered.outcomes.done.sum(axis=1).tolist() == [50] * 2 * EPISODE_STEPS
    assert (staggered.elapsed_steps[staggered.completed_mask] == EPISODE_STEPS - 1).all()


def test_surrogate_sums_equal_constraint_values():
    constraints = [
        Constraint("a", 9, "discounted", gamma=0.5),
        Constraint("b", 0.1, "chance", threshold=3),
        Constraint("c", 9, "cvar", alpha=0.2),
        Constraint("d", 0.5, "per_state"),
    ]
    spec, raw = collect_rollout(constraints, EPISODE_STEPS)
    surrogates = Surrogates(spec, target_fraction=0.8)
    surrogates.update(raw)
    transformed, costs = surrogates.transform_rollout(raw), raw.outcomes.costs[..., 0]
    sums, totals = transformed.outcomes.costs.sum(axis=0), costs.sum(axis=0)
    np.testing.assert_allclose(sums[:, 0], 0.5 ** np.arange(EPISODE_STEPS) @ costs)
    np.testing.assert_allclose(sums[:, 1], totals >= 3)
    cvar = np.sort(totals)[-100:].mean()
    assert sums[:, 2].mean() + surrogates.offsets[2] == pytest.approx(cvar, rel=0.05)
    np.testing.assert_allclose(sums[:, 3], 0.6 * totals)
    assert transformed.observations.shape[-1] == 2 + surrogates.context_size == 6


def test_excess_cost_counts_while_most_episodes_cross_threshold():
    spec, raw = collect_rollout([Constraint("cost", 0.1, "chance", threshold=2)], EPISODE_STEPS)
    violating = raw._replace(
        outcomes=raw.outcomes._replace(costs=np.ones_like(raw.outcomes.costs)),
        cumulative_signals=np.stack([raw.elapsed_steps] * 2, axis=-1),
    )
    surrogates = Surrogates(spec, target_fraction=0.8)
    surrogates.update(violating)
    assert (
        surrogates.transform_rollout(violating).outcomes.costs[:, 0, 0].tolist()
        == [0, 1] + [0.5] * 8
    )


def test_mean_value_converts_to_episode_cost():
    spec, _ = collect_rollout(
        [Constraint("mean", 1), Constraint("early", 1, "discounted", gamma=0.5)], 1
    )
    stationary = sum(0.9**ahead for ahead in range(EPISODE_STEPS))
    early = np.mean(
        [
            sum(0.9 ** (k - t) * 0.5**k for k in range(t, EPISODE_STEPS))
            for t in range(EPISODE_STEPS)
        ]
    )
    totals = Surrogates(spec, target_fraction=1).estimate_episode_costs(
        np.array([stationary, early]), gamma=0.9
    )
    assert totals == pytest.approx([EPISODE_STEPS, sum(0.5**t for t in range(EPISODE_STEPS))])


def test_failure_predictor_learns_cost_probability():
    spec, raw = collect_rollout([Constraint("cost", 1)], 2 * EPISODE_STEPS)
    settings = ShapingSettings(weight=2, horizon=1)
    predictor = FailurePredictor(spec, spec.input_size, settings, torch.Generator().manual_seed(0))
    for _ in range(5):
        shaping_costs = predictor.fit_shaping_costs(raw, torch.from_numpy(raw.observations))[..., 0]
    np.testing.assert_allclose(shaping_costs, 2 * 0.3 * raw.observations[..., 1], atol=0.1)
