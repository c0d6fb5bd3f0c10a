"""Constraint value estimates for on-policy learners, from rollouts and evaluations."""

from typing import ClassVar

import numpy as np

from safe_agent.constraints.surrogates import Surrogates
from safe_agent.storage.rollout import Rollout
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.stateful import Stateful

_DECAY = 0.8
_GAP_RATE = 0.3
_INITIAL_COST_RATE = 0.75
_MAX_MARGIN_FRACTION = 0.6
"""Of the target. Exploration always has some cost, and a target of zero would stop learning."""


class CostEstimator(Stateful):
    """Estimates episode cost as cost per step times episode length, so any rollout length works.

    That estimate is the behavior policy's. If evaluations show that the deterministic policy costs
    more, the gap is added, so that both policies are driven to `targets` or below.
    """

    STATE_KEYS: ClassVar = {
        "steps": "_step_count",
        "endings": "_episode_count",
        "latest": "_latest",
        "smoothed": "_smoothed",
        "trial": "_evaluated",
        "gaps": "_gaps",
    }

    def __init__(self, spec: Spec, surrogates: Surrogates, tightening_fraction: float = 0) -> None:
        """The targets tighten to their final values by `tightening_fraction` of the run."""
        self._tightening_fraction = tightening_fraction
        self._episode_steps = spec.episode_steps
        self._surrogates = surrogates
        self.targets = surrogates.target_fraction * surrogates.limits
        self._step_count = self._episode_count = 0.0
        zeros: Floats = np.zeros(len(self.targets))
        self._latest = self._smoothed = self._evaluated = self._gaps = zeros
        self.slack_factors: Floats = zeros + 1
        """[K]: the factors by which the targets are currently relaxed."""

    @property
    def episode_length(self) -> float:
        """The recent mean, in steps."""
        return min(self._step_count / max(self._episode_count, 1e-9), self._episode_steps)

    @property
    def values(self) -> Floats:
        """[K]: the estimates, in the units of the limits."""
        # A per-state surrogate's mean is not the constraint value; only evaluation measures that.
        is_per_state = self._surrogates.get_kind_mask("per_state")
        margins = np.clip(self._gaps, 0, _MAX_MARGIN_FRACTION * self.targets)
        return np.where(is_per_state, self._evaluated, self._latest + margins)

    @property
    def scheduled_values(self) -> Floats:
        """[K]: `values`, scaled so that they equal `targets` when at the relaxed targets."""
        return self.values / self.slack_factors

    def set_progress(self, progress: float) -> None:
        """Shrink `slack_factors` to 1, slowly at first, from targets that allow cost on most steps.

        Exploration noise alone violates a tight limit, so a policy that is held to it from the
        start learns to stand still.
        """
        if progress >= self._tightening_fraction:
            self.slack_factors = np.ones(len(self.targets))
            return
        step_costs = self._surrogates.signal_scales[:-1]
        initial_targets = _INITIAL_COST_RATE * self._episode_steps * step_costs
        is_relaxed = self._surrogates.get_kind_mask("mean") & (self.targets > 0)
        ratios = np.maximum(initial_targets / np.where(is_relaxed, self.targets, np.inf), 1)
        self.slack_factors = ratios ** (1 - (progress / self._tightening_fraction) ** 2)

    def add_rollout(self, rollout: Rollout) -> None:
        """Update the estimates from a `rollout` that holds surrogate costs."""
        valid, outcomes = rollout.valid_mask, rollout.outcomes
        self._step_count = _DECAY * self._step_count + int(valid.sum())
        self._episode_count = _DECAY * self._episode_count + int(outcomes.done[valid].sum())
        cost_rates = outcomes.costs[valid].mean(axis=0)
        self._latest = self._surrogates.offsets + cost_rates * self.episode_length
        self._smoothed = _DECAY * self._smoothed + (1 - _DECAY) * self._latest

    def add_evaluation(self, constraint_values: Floats) -> None:
        """Update the gaps from the deterministic policy's `constraint_values` [K]."""
        self._evaluated = constraint_values
        gaps = np.clip(constraint_values - self._smoothed, -self.targets, self.targets)
        self._gaps = self._gaps + _GAP_RATE * (gaps - self._gaps)
