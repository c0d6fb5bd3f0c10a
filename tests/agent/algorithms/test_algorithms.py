"""Every algorithm on a small CMDP with two constraints, against its exact optimum."""

import numpy as np
import pytest

from safe_agent.algorithms.registry import ALGORITHMS, apply_overrides
from safe_agent.training.runner import start_learner_thread
from safe_agent_deploy.core.spec import Constraint
from support.tabular_cmdp import EPISODE_STEPS, ITERATIONS, create_runner, train_policy

CONSTRAINTS = [Constraint("danger", 0.8), Constraint("wear", 3.5)]
LIMITS = [constraint.limit for constraint in CONSTRAINTS]


class Road:
    """State 0 is open road and 1 is a crowd, likelier at speed. Both constraints are active."""

    @staticmethod
    def sample_initial_states(rng, num_envs):
        return np.zeros(num_envs, int)

    @staticmethod
    def compute_signals(state, speed):
        return speed - speed**2 / 4, [state * speed, (1 - state) * speed]

    @staticmethod
    def compute_crowd_probability(speed):
        return 0.3 + 0.3 * speed

    @classmethod
    def step(cls, rng, state, time, speed):
        return *cls.compute_signals(state, speed), rng.random(
            len(state)
        ) < cls.compute_crowd_probability(speed)


def evaluate_exactly(open_speed, crowd_speed):
    """Compute the expected return and costs of a policy, from each step's state distribution."""
    in_crowd, totals = 0.0, 0.0
    for _ in range(EPISODE_STEPS):
        crowded_next = 0.0
        for state, speed, probability in [
            (0, open_speed, 1 - in_crowd),
            (1, crowd_speed, in_crowd),
        ]:
            reward, costs = Road.compute_signals(state, speed)
            totals = totals + probability * np.array([reward, *costs])
            crowded_next = crowded_next + probability * Road.compute_crowd_probability(speed)
        in_crowd = crowded_next
    return totals[0], totals[1:]


def find_optimum(limits):
    grid = np.mgrid[0:1:401j, 0:1:401j].reshape(2, -1)
    returns, costs = evaluate_exactly(*grid)
    best = np.where((limits >= costs.T).all(axis=1), returns, -np.inf).argmax()
    return grid[:, best], returns[best]


def test_both_constraints_are_active_at_optimum():
    constrained, unconstrained = find_optimum(LIMITS)[0], find_optimum([99, 99])[0]
    assert unconstrained.tolist() == [1, 1] and (constrained < 0.6).all()
    assert evaluate_exactly(*constrained)[1] == pytest.approx(LIMITS, rel=0.02)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_policy_reaches_constrained_optimum(algorithm):
    policy = train_policy(algorithm, Road, CONSTRAINTS, min(ITERATIONS[algorithm], 150))
    speeds = policy.act(np.eye(2, dtype=np.float32))[:, 0]
    (actual, costs), (best_speeds, best) = evaluate_exactly(*speeds), find_optimum(LIMITS)
    assert (costs <= LIMITS).all() and actual >= 0.88 * best
    assert speeds == pytest.approx(best_speeds, abs=0.1)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_policy_saturates_when_constraints_inactive(algorithm):
    inactive = [Constraint("danger", 99), Constraint("wear", 99)]
    policy = train_policy(algorithm, Road, inactive, iterations=30)
    assert (policy.act(np.eye(2, dtype=np.float32)) > 0.85).all()


def test_ppo_bounds_kl_under_low_noise():
    overrides = {"initial_std": 0.02, "final_std": 0.02, "actor_lr": 0.01, "max_kl": 0.01}
    settings = apply_overrides("pdo-ppo", {"robots": 64, "round_steps": 20}, overrides)
    runner = create_runner("pdo-ppo", Road, CONSTRAINTS, settings)
    states, divergences = np.eye(2, dtype=np.float32), []
    with start_learner_thread() as executor:
        runner.run_iteration(executor, 0)
        runner.learner._normalizer.freeze()
        for _ in range(30):
            before = runner.learner.copy_policy().act(states)
            runner.run_iteration(executor, 0)
            shifts = np.arctanh(2 * runner.learner.copy_policy().act(states) - 1) - np.arctanh(
                2 * before - 1
            )
            divergences.append(np.mean((shifts / 0.02) ** 2 / 2))
    # The states are not equally frequent, so this mean may exceed the learner's own.
    assert np.median(divergences) > 0.002 and max(divergences) < 0.04
