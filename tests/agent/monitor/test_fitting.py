import numpy as np
import pytest
import torch

from safe_agent.algorithms.registry import apply_overrides
from safe_agent.constraints.cost_smoothing import compute_smoothing_widths, smooth_costs
from safe_agent.constraints.penalties import AdaptivePenalty, compute_cost_targets
from safe_agent.models.networks import Policy
from safe_agent.models.normalizer import Normalizer
from safe_agent.monitor.cost_critics import compute_cost_discount, fit_critics
from safe_agent.monitor.novelty import NoveltyDetector
from safe_agent.monitor.recovery import train_recovery_policy
from safe_agent.monitor.smoothed_env import SmoothedCostEnv
from safe_agent.storage.rollout import RolloutCollector
from safe_agent.training.runner import start_learner_thread
from safe_agent_deploy.core.spec import Constraint
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics
from safe_agent_sim.envs.vec_env import StepResult
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import SLIDER, create_env
from support.tabular_cmdp import TabularVecEnv


class StateDependentCost:
    """The state is constant. The cost is 3 times the speed in state 1, and 0 in state 0."""

    @staticmethod
    def sample_initial_states(rng, num_envs):
        return rng.random(num_envs) < 0.5

    @staticmethod
    def step(rng, state, time, speed):
        return speed, [3 * state * speed], state


def create_constant_policy(spec, unit_action):
    policy = Policy(spec, apply_overrides("pdo-td3", {}, {}))
    policy.actor.get_layers()[-1][1].fill_(np.arctanh(unit_action))
    return policy


def test_critic_predicts_reaction_steps_then_recovery():
    # In training, a chance constraint's critic sees accumulated cost. This one predicts raw cost.
    env = TabularVecEnv(
        StateDependentCost, [Constraint("cost", 0.1, "chance", threshold=5)], 256, seed=0
    )
    actor, recovery = create_constant_policy(env.spec, 0.8), create_constant_policy(env.spec, -0.8)
    with start_learner_thread() as executor:
        critics = fit_critics(actor, recovery, env, 0, executor, np.linspace(0, 1, 8))
    features = actor.normalizer(torch.eye(2)[[0, 1, 1]])
    zero_cost, fast, slow = critics(features, torch.tensor([[0.8], [0.8], [-0.8]]))[:, 0].tolist()
    gamma = compute_cost_discount(env.spec)
    assert zero_cost < 0.02 and slow == pytest.approx(0.3 / (1 - gamma), rel=0.15)
    assert fast - slow == pytest.approx((2.7 - 0.3) * (1 + gamma + gamma**2), rel=0.2)


@pytest.mark.parametrize("algorithm", ["pdo-td3", "pdo-trpo"])
def test_recovery_avoids_cost_and_keeps_return(algorithm):
    env_factory = load_env_factory(SLIDER, {"constraints.speed.cost.threshold": 1.8})
    actor = create_constant_policy(env_factory.spec, 0.91)
    actor.normalizer.update(torch.randn(100, 1))
    settings = apply_overrides("pdo-td3", {}, {"gamma": 0.8})
    rollout = RolloutCollector(env_factory.create_env(16)).collect(
        lambda observations: (actor.act(observations),) * 2, 80
    )
    widths = compute_smoothing_widths(rollout)
    with start_learner_thread() as executor:
        schedule = np.linspace(0, 1, 16 if algorithm == "pdo-td3" else 24)
        recovery = train_recovery_policy(
            actor, settings, algorithm, env_factory, rollout, widths, 0, executor, schedule
        )
    before, after = (
        EpisodeStatistics(env_factory.create_env(20)).run(policy.act)
        for policy in (actor, recovery)
    )
    assert before.costs.mean() > 30 and after.costs.mean() < 1
    assert after.returns.mean() > 0.7 * before.returns.mean()
    assert torch.equal(recovery.normalizer.offset, actor.normalizer.offset)


def test_smoothing_raises_near_miss_cost_and_lowers_none():
    excesses = np.array([[-1.0], [-0.5], [-0.25], [0.001], [9], [np.nan]])
    costs = np.array([[0.0], [0], [0], [1], [1], [7]])
    smoothed_costs = smooth_costs(costs, excesses, np.array([0.5]))
    np.testing.assert_allclose(smoothed_costs[:, 0], [0, 0, 0.25, 1, 4, 7], atol=0.01)
    np.testing.assert_array_equal(smooth_costs(costs, excesses, np.zeros(1)), costs)


def test_smoothing_width_covers_nearest_fifth_of_safe_steps():
    commands = np.linspace(0, 0.6, 121)[:, None]
    rollout = RolloutCollector(create_env(SLIDER, num_envs=121)).collect(
        lambda _: (commands, commands), 40
    )
    assert compute_smoothing_widths(rollout) == pytest.approx([0.2], abs=0.02)


def test_action_repeat_sums_steps_until_episode_end():
    repeating_env = SmoothedCostEnv(create_env(SLIDER), np.zeros(1), action_repeat=3)
    expected = EpisodeStatistics(create_env(SLIDER)).run(lambda _: np.ones((1, 1)))
    actual = EpisodeStatistics(repeating_env).run(lambda _: np.ones((1, 1)))
    assert actual.steps == 14 and actual.costs == expected.costs == 40
    assert actual.returns == pytest.approx(expected.returns)


def test_novelty_detects_jointly_inconsistent_readings():
    generator = torch.Generator().manual_seed(0)
    shared, independent = torch.randn(2, 20_000, 1, generator=generator)
    features = torch.cat([shared, shared + 0.05 * independent], dim=1)
    novelty = NoveltyDetector.fit(features[:10_000], torch.tensor(8.0))
    assert novelty(features[10_000:]).max() < novelty.threshold
    assert (
        novelty(torch.tensor([[1.5, -1.5]]))
        > novelty.threshold
        > novelty(torch.tensor([[2.5, 2.5]]))
    )


def test_constant_feature_may_cover_training_span():
    features = torch.randn(5000, 4, generator=torch.Generator().manual_seed(0))
    features[:, 0], contact = 0, torch.tensor([[10.0, 0, 0, 0]])
    for span, is_novel in [(0.0, True), (10.0, False)]:
        novelty = NoveltyDetector.fit(features, torch.tensor(span))
        assert (novelty(contact) > novelty.threshold) == is_novel


def test_per_state_cost_becomes_violation_indicator():
    entry = {"kind": "per_state", "limit": 1.5, "cost": {"term": "joint_speed"}}
    env = SmoothedCostEnv(create_env(SLIDER, 2, constraints__speed=entry), np.zeros(1))
    env.reset()
    step = [env.step(np.array([[0.5], [1]])) for _ in range(3)][-1]
    np.testing.assert_allclose(
        [step.costs[:, 0], step.excesses[:, 0]], [[0, 1], [-0.5, 0.5]], atol=0.01
    )


def test_tail_features_amplify_outer_quantiles():
    normalizer = Normalizer(create_env(SLIDER).spec, True)
    for batch in torch.rand(5, 4000, 1, generator=torch.Generator().manual_seed(0)):
        normalizer.update(batch)
    low, middle, high = normalizer(torch.tensor([[0.0], [0.5], [1.0]])).tolist()
    np.testing.assert_allclose(middle, 0, atol=0.03)
    np.testing.assert_allclose([low[:2], high[::2]], [[-(3**0.5), 0], [3**0.5, 0]], atol=0.03)
    assert low[2] > 5 and high[1] > 5


def test_adaptive_penalty_tracks_target_within_bounds():
    # The first cost occurs on every step, the second never, the third at its target rate.
    excesses = np.full((10, 6, 3), -1.0)
    excesses[..., 0] = excesses[0, :, 2] = 1
    outcomes = StepResult(*[None] * 8)._replace(costs=np.ones((10, 6, 3)), excesses=excesses)
    penalty = AdaptivePenalty(np.full(3, 2.0), np.full(3, 0.1))
    first = penalty.update_multipliers(outcomes, 1)
    last = [penalty.update_multipliers(outcomes, 1) for _ in range(200)][-1]
    assert last[1] < first[1] < 2 < first[0] < last[0] < 10
    assert last[1] > 0.5 and last[2] == pytest.approx(2)


def test_cost_targets_tighten_for_small_budgets_and_strict():
    budgets = np.array([0.5, 3, 25])
    fractions = compute_cost_targets(budgets, strict=False) / budgets
    assert 0 < fractions[0] < fractions[1] < fractions[2] < 0.15
    assert (compute_cost_targets(budgets, strict=True) < 0.05 * budgets).all()
