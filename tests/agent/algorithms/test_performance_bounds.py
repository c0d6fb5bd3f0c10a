"""The performance bounds that CPO logs, checked against exact values on tabular CMDPs."""

import cvxpy as cp
import numpy as np
import pytest

from safe_agent.algorithms.cpo import compute_worst_case_gap

STATES, ACTIONS = 4, 3


class RandomCMDP:
    def __init__(self, rng):
        self.gamma = rng.choice([0.1, 0.5, 0.9])
        self.transitions = rng.dirichlet(np.full(STATES, 0.1), (STATES, ACTIONS))
        self.initial_distribution = rng.dirichlet(np.ones(STATES))
        self.reward, self.cost = rng.random((2, STATES, ACTIONS))

    def _compute_occupancy(self, policy):
        chain = np.einsum("sa,san->sn", policy, self.transitions)
        return np.linalg.inv(np.eye(STATES) - self.gamma * chain)

    def compute_distribution(self, policy):
        return (1 - self.gamma) * self.initial_distribution @ self._compute_occupancy(policy)

    def compute_values(self, policy, signal):
        return self._compute_occupancy(policy) @ (policy * signal).sum(axis=1)

    def compute_total(self, policy, signal):
        return self.initial_distribution @ self.compute_values(policy, signal)

    def compute_advantages(self, policy, signal):
        values = self.compute_values(policy, signal)
        return signal + self.gamma * self.transitions @ values - values[:, None]

    def compute_epsilon(self, old, new, signal):
        return np.abs((new * self.compute_advantages(old, signal)).sum(axis=1)).max()


def test_surrogate_error_is_within_bound():
    rng, tightness = np.random.default_rng(0), []
    for _ in range(1000):
        mdp, (old, other) = RandomCMDP(rng), rng.dirichlet(np.ones(ACTIONS), (2, STATES))
        new = old + rng.choice([0.03, 0.3, 1]) * (other - old)
        weights, gamma = mdp.compute_distribution(old), mdp.gamma
        kl = weights @ (new * np.log(new / old)).sum(axis=1)
        shift = np.abs(mdp.compute_distribution(new) - weights).sum()
        assert shift <= (1 - gamma) * compute_worst_case_gap(kl, gamma, epsilon=1)

        surrogate = (
            weights @ (new * mdp.compute_advantages(old, mdp.reward)).sum(axis=1) / (1 - gamma)
        )
        error = abs(
            mdp.compute_total(new, mdp.reward) - mdp.compute_total(old, mdp.reward) - surrogate
        )
        tightness.append(
            error / compute_worst_case_gap(kl, gamma, mdp.compute_epsilon(old, new, mdp.reward))
        )
    # The lower bound rejects a formula that is merely too large.
    assert 0.3 < max(tightness) <= 1


@pytest.mark.parametrize("delta", [0.001, 0.05])
def test_exact_cpo_step_satisfies_both_bounds(delta):
    rng, violation_count = np.random.default_rng(1), 0
    for _ in range(40):
        mdp, old = RandomCMDP(rng), rng.dirichlet(np.full(ACTIONS, 3), STATES)
        limit, weights = mdp.compute_total(old, mdp.cost), mdp.compute_distribution(old)
        new = cp.Variable((STATES, ACTIONS), nonneg=True)
        reward_change, cost_change = (
            weights @ cp.sum(cp.multiply(new, mdp.compute_advantages(old, signal)), axis=1)
            for signal in (mdp.reward, mdp.cost)
        )
        trust_region = weights @ cp.sum(cp.rel_entr(new, old), axis=1) <= delta
        cp.Problem(
            cp.Maximize(reward_change), [cost_change <= 0, trust_region, cp.sum(new, axis=1) == 1]
        ).solve()

        loss = mdp.compute_total(old, mdp.reward) - mdp.compute_total(new.value, mdp.reward)
        excess = mdp.compute_total(new.value, mdp.cost) - limit
        for error, signal in [(loss, mdp.reward), (excess, mdp.cost)]:
            gap = compute_worst_case_gap(
                delta, mdp.gamma, mdp.compute_epsilon(old, new.value, signal)
            )
            assert error <= gap + 1e-6
        violation_count += excess > 1e-6
    assert violation_count
