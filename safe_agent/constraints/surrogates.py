"""Each kind of constraint as a *surrogate*: a step cost whose mean episode sum is constrained.

    mean        c
    discounted  γᵗ c
    chance      1 on the step at which the episode's cost reaches the threshold. While most episodes
                cross it, cost beyond it counts too, or there would be no gradient towards it.
    cvar        the step's increase of (Z − η)₊ / α, where η tracks the quantile of episode costs
    per_state   (c − target)₊, whose mean is zero only if it is zero in every state

Some depend on the time or on the cumulative cost. Only the critics receive that *context*, because
a robot may be unable to measure it.
"""

from typing import ClassVar

import numpy as np

from safe_agent.storage.rollout import Rollout
from safe_agent_deploy.core.arrays import Floats, Indices, Mask
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.stateful import Stateful

_TIME_DEPENDENT_KINDS = ("discounted", "chance", "cvar")
_SCALE_DECAY = 0.9
_QUANTILE_EPISODES, _CROSSING_EPISODES = 200, 50
_MAX_QUANTILE_FRACTION = 0.9
"""Of the target. A feasible quantile is below the target, and cost below η gives no gradient."""


class Surrogates(Stateful):
    """The surrogates of `spec.constraints`, with targets at `target_fraction` of the limits."""

    STATE_KEYS: ClassVar = {
        "offsets": "offsets",
        "beyond": "_excess_weights",
        "recent": "_episode_costs",
        "totals": "_signal_sums",
        "counts": "_signal_counts",
    }

    def __init__(self, spec: Spec, target_fraction: float) -> None:
        self._constraints = spec.constraints
        self._episode_steps = spec.episode_steps
        self.target_fraction = target_fraction
        count = len(spec.constraints)
        self.limits = np.array([constraint.limit for constraint in spec.constraints])
        self.offsets = np.zeros(count)
        """The constraint value minus the surrogate's mean episode sum: η for CVaR, else 0."""
        self._excess_weights = np.zeros(count)
        """For a chance constraint, the weight of cost beyond its threshold."""
        self._episode_costs: Floats = np.zeros((0, count))
        self._signal_sums, self._signal_counts = np.zeros(count + 1), np.zeros(count + 1)
        context = self._compute_context(np.zeros(1, np.intp), np.zeros((1, count)))
        self.context_size = context.shape[-1]

    def get_kind_mask(self, *kinds: str) -> Mask:
        """Return [K]: whether each constraint is of one of `kinds`."""
        return np.array([constraint.kind in kinds for constraint in self._constraints], bool)

    @property
    def signal_scales(self) -> Floats:
        """[K + 1]: what a typical step with cost adds to each constraint value; then a reward."""
        scales = self._raw_scales
        for index, constraint in enumerate(self._constraints):
            if constraint.threshold is not None:
                scales[index] = min(scales[index] / constraint.threshold, 1)
            elif constraint.gamma is not None:
                scales[index] *= np.mean(constraint.gamma ** np.arange(self._episode_steps))
        return scales

    @property
    def _raw_scales(self) -> Floats:
        sums = self._signal_sums
        return np.where(sums > 0, sums / np.maximum(self._signal_counts, 1e-9), 1)

    def update(self, rollout: Rollout) -> None:
        """Update the scales, quantiles and excess weights from a `rollout` of true costs."""
        valid = rollout.valid_mask
        costs, rewards = rollout.outcomes.costs[valid], rollout.outcomes.reward[valid]
        counts = np.append((costs > 0).sum(axis=0), len(rewards))
        sums = np.append(costs.sum(axis=0), np.abs(rewards).sum())
        decays = np.where(counts > 0, _SCALE_DECAY, 1)
        self._signal_sums = decays * self._signal_sums + sums
        self._signal_counts = decays * self._signal_counts + counts

        history = np.concatenate([self._episode_costs, rollout.episode_totals[:, :-1]])
        self._episode_costs = history = history[-_QUANTILE_EPISODES:]
        for index, constraint in enumerate(self._constraints if len(history) else ()):
            limit, threshold = constraint.limit, constraint.threshold
            if constraint.alpha is not None:
                quantile = float(np.quantile(history[:, index], 1 - constraint.alpha))
                maximum = _MAX_QUANTILE_FRACTION * self.target_fraction * limit
                self.offsets[index] = min(quantile, maximum)
            elif threshold is not None:
                crossing_rate = np.mean(history[-_CROSSING_EPISODES:, index] >= threshold)
                weight = max(2 * (crossing_rate - limit) / (1 - limit) - 1, 0)
                self._excess_weights[index] = weight / max(threshold, self._raw_scales[index])

    def estimate_episode_costs(self, mean_values: Floats, gamma: float) -> Floats:
        """Convert the critics' `mean_values` [K] over all steps to the surrogates' episode sums.

        This assumes a stationary cost. A cost that ends with the episode contributes to the value
        of each earlier step, so an early cost contributes less.
        """
        times, is_timed = np.arange(self._episode_steps), self.get_kind_mask(*_TIME_DEPENDENT_KINDS)
        gammas = np.array([constraint.gamma or 1.0 for constraint in self._constraints])
        weights = gammas[:, None] ** times
        contributions = 1 - gamma ** np.where(is_timed[:, None], times + 1, self._episode_steps)
        fractions = (weights * contributions).sum(axis=1) / weights.sum(axis=1)
        return np.asarray(mean_values * (1 - gamma) * self._episode_steps / fractions)

    def transform_rollout(self, rollout: Rollout) -> Rollout:
        """Return `rollout` with surrogate costs, and the context appended to each observation."""
        outcomes, totals = rollout.outcomes, rollout.cumulative_signals[..., :-1]
        costs = np.empty_like(outcomes.costs)
        for index in range(len(self._constraints)):
            costs[..., index] = self._compute_surrogate(
                index, outcomes.costs[..., index], totals[..., index], rollout.elapsed_steps
            )
        context = self._compute_context(rollout.elapsed_steps, totals)
        next_context = self._compute_context(rollout.elapsed_steps + 1, totals + outcomes.costs)
        next_observations = np.concatenate([outcomes.observation, next_context], axis=-1)
        return rollout._replace(
            observations=np.concatenate([rollout.observations, context], axis=-1),
            outcomes=outcomes._replace(costs=costs, observation=next_observations),
        )

    def compute_terminal_mask(self, rollout: Rollout) -> Mask:
        """Return [steps, num_envs, K + 1]: where a signal's value must not be bootstrapped.

        A time limit is terminal only for a cost whose critic observes the time.
        """
        is_timed = np.append(self.get_kind_mask(*_TIME_DEPENDENT_KINDS), False)
        timed_out = rollout.completed_mask[..., None] & is_timed
        return np.asarray(rollout.outcomes.terminated[..., None] | timed_out)

    def _compute_surrogate(self, index: int, cost: Floats, total: Floats, steps: Indices) -> Floats:
        """`total` is the episode's cost in the `steps` steps before the one that costs `cost`."""
        constraint = self._constraints[index]

        def compute_excess(level: float) -> Floats:
            return np.asarray(np.maximum(total + cost, level) - np.maximum(total, level))

        if constraint.gamma is not None:
            return constraint.gamma**steps * cost
        if (threshold := constraint.threshold) is not None:
            crosses = (total < threshold) & (total + cost >= threshold)
            return np.asarray(crosses + self._excess_weights[index] * compute_excess(threshold))
        if constraint.alpha is not None:
            return compute_excess(self.offsets[index]) / constraint.alpha
        if constraint.kind == "per_state":
            return np.asarray(np.maximum(cost - self.target_fraction * constraint.limit, 0))
        return cost

    def _compute_context(self, steps: Indices, totals: Floats) -> Floats:
        features: list[Floats] = []
        if self.get_kind_mask("chance", "cvar").any():
            features.append(steps / self._episode_steps)
        for index, constraint in enumerate(self._constraints):
            if constraint.gamma is not None:
                features.append(constraint.gamma**steps)
            elif constraint.kind in ("chance", "cvar"):
                features.append(np.minimum(totals[..., index] / (constraint.budget or 1), 1))
        stacked = np.reshape(features, (len(features), *steps.shape))
        return np.moveaxis(4 * stacked - 2, 0, -1).astype(np.float32)
