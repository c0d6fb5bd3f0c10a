"""Smoothed costs and the tightening of targets, for the on-policy learners."""

import numpy as np
import pytest

from safe_agent.algorithms.registry import apply_overrides
from safe_agent.constraints.cost_estimator import CostEstimator
from safe_agent.constraints.cost_smoothing import AdaptiveCostSmoother
from safe_agent.constraints.surrogates import Surrogates
from safe_agent.storage.rollout import Rollout
from safe_agent.training.runner import Runner
from safe_agent_sim.envs.vec_env import StepResult
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import SLIDER
from support.tabular_cmdp import InlineExecutor


def smooth_excesses(excesses, costs=None, is_enabled=True):
    """Return the smoothed cost of each step of one env, and the smoother."""
    excesses = np.array(excesses, float)[:, None, None]
    costs = (excesses > 0).astype(float) if costs is None else np.reshape(costs, excesses.shape)
    flags = [np.zeros(excesses.shape[:2], bool)] * 4
    outcomes = StepResult(None, None, costs, *flags, excesses)
    smoother = AdaptiveCostSmoother(np.array([is_enabled]))
    rollout = smoother.smooth_rollout(Rollout(None, None, outcomes, None, None, None))
    return rollout.outcomes.costs.ravel(), smoother


def test_faster_traversal_costs_more_although_it_violates_on_fewer_steps():
    distance, threshold, speeds = 24, 2, [3, 4, 6]
    step_counts = [distance // speed for speed in speeds]
    costs, _ = smooth_excesses(np.repeat(speeds, step_counts) - threshold)
    totals = [part.sum() for part in np.split(costs, np.cumsum(step_counts)[:-1])]
    assert step_counts == [8, 6, 4] and totals[0] < totals[1] < totals[2]


def test_near_misses_cost_less_than_violations_and_distant_steps_are_free():
    costs, smoother = smooth_excesses([-9, -8, -7, -2, -1, 1])
    assert costs == pytest.approx([0, 0, 0, 0.5**3, 0.75**3, 8])
    assert smoother.true_cost_ratios * costs.sum() == pytest.approx([1])


def test_steps_without_contact_stay_free_at_a_threshold_of_zero():
    costs, _ = smooth_excesses([0, 0, 0, 5])
    assert costs.tolist() == [0, 0, 0, 8]


@pytest.mark.parametrize(
    ("excesses", "is_enabled"), [([np.nan] * 2, True), ([-1, 2], False), ([-1, -2], True)]
)
def test_cost_is_unchanged_without_threshold_setting_or_violation(excesses, is_enabled):
    costs, smoother = smooth_excesses(excesses, [0.0, 0.25], is_enabled)
    assert costs.tolist() == [0, 0.25] and smoother.true_cost_ratios == 1


def test_targets_tighten_monotonically_and_only_for_positive_mean_limits():
    overrides = {"constraints.tilt.limit": 0, "constraints.torque.kind": "per_state"}
    spec = load_env_factory("quadruped-velocity", overrides).spec
    estimator, targets = CostEstimator(spec, Surrogates(spec, 0.2), 0.5), []
    for progress in (0, 0.2, 0.4, 0.5, 1):
        estimator.set_progress(progress)
        targets.append(estimator.slack_factors * estimator.targets)
    torque, speed, _, tilt, _ = np.transpose(targets)
    assert speed[0] == pytest.approx(0.75 * spec.episode_steps)
    assert speed[0] > speed[1] > speed[2] > speed[3] == speed[4] == 1
    assert (torque == 1).all() and (tilt == 0).all()


def test_shaping_weight_changes_the_update_of_a_cost_with_a_threshold():
    env_factory = load_env_factory(SLIDER, {"constraints.speed.cost.threshold": 0.01})
    actions = []
    for weight in (1, 5):
        overrides = {"robots": 8, "round_steps": 16, "multiplier.initial": 1}
        settings = apply_overrides("pdo-ppo", {}, overrides | {"shaping.weight": weight})
        runner = Runner(env_factory.create_env, "pdo-ppo", settings, 0)
        for _ in range(3):
            runner.run_iteration(InlineExecutor(), 0.1)
        actions.append(runner.learner.copy_policy().act(env_factory.create_env(1).reset()))
    assert not np.array_equal(*actions)
