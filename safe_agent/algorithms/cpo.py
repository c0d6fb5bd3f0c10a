"""Constrained Policy Optimization (Achiam, Held, Tamar and Abbeel, arXiv 1705.10528)."""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from safe_agent.algorithms import Metrics
from safe_agent.algorithms.cpo_step import StepCase, solve_step
from safe_agent.algorithms.on_policy import OnPolicyBatch, OnPolicyLearner
from safe_agent.algorithms.trust_region import LocalModel
from safe_agent.common.config import TrustRegionSettings
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.spec import Spec

_OVERSHOOT_RATE = 0.15
_MAX_SMOOTHED_OVERSHOOT = 5.0
"""In constraint values. A few large excesses dominate a smoothed cost, so the model overfits it."""


class CPO(OnPolicyLearner[TrustRegionSettings]):
    """CPO with a correction for *overshoot*, the actual cost of a step minus its predicted cost.

    The linear model underestimates cost, because it fits the batch's noise and ignores curvature.
    The moving average of the overshoot is added to the constraint values of later steps.
    """

    STATE_KEYS: ClassVar = {
        "multipliers": "multipliers",
        "forecast": "_predicted_values",
        "overshoot": "_overshoot",
    }

    def __init__(self, spec: Spec, settings: TrustRegionSettings, seed: int) -> None:
        super().__init__(spec, settings, seed)
        self.multipliers: Floats = np.zeros(len(spec.constraints))
        self._overshoot: Floats = np.zeros(len(spec.constraints))
        self._predicted_values: Floats | None = None
        self._max_overshoot = _MAX_SMOOTHED_OVERSHOOT if settings.smooth_costs else 1.0

    def _update_actor(self, batch: OnPolicyBatch, step_scale: float) -> Metrics:
        settings, limits = self._settings, self._surrogates.limits
        max_kl = step_scale * settings.max_kl
        values = self._cost_estimator.values
        if self._predicted_values is not None:
            error = values - self._predicted_values
            self._overshoot = self._overshoot + _OVERSHOOT_RATE * (error - self._overshoot)
        # Unbounded, the correction would grow with large recovery predictions until the robot fell.
        slack = self._cost_estimator.slack_factors
        excesses = values + np.clip(self._overshoot, 0, self._max_overshoot * values)
        excesses -= slack * self._cost_estimator.targets
        scales = slack * np.where(limits > 0, limits, self._surrogates.signal_scales[:-1])
        # An excess is per episode and a sample mean is per step.
        episode_length = self._cost_estimator.episode_length
        model = LocalModel(
            self._actor, batch, episode_length * batch.advantages, settings, self._generator
        )
        step = solve_step(model.gradients[-1], model.gradients[:-1], excesses, max_kl, scales)
        self.multipliers = step.multipliers

        def accept_changes(changes: Tensor) -> bool:
            cost_changes, reward_change = changes[:-1].numpy(), float(changes[-1])
            return is_step_acceptable(
                step.case, excesses / scales, cost_changes / scales, reward_change
            )

        result = model.run_line_search(torch.from_numpy(step.x), max_kl, accept_changes)
        self._predicted_values = values + result.changes.mean(dim=0)[:-1].numpy()
        if not settings.smooth_costs:
            self._predicted_values = np.maximum(self._predicted_values, 0)
        # One action per state approximates the mean over actions, which overestimates ε.
        *cost_gaps, reward_gap = (
            compute_worst_case_gap(result.kl, settings.gamma, epsilon)
            for epsilon in (result.changes.abs().amax(dim=0) / episode_length).tolist()
        )
        metrics: Metrics = {"case": step.case, "kl": result.kl, "step_fraction": result.fraction}
        metrics["bound/reward_loss"] = reward_gap
        for constraint, gap in zip(self._spec.constraints, cost_gaps, strict=True):
            metrics[f"bound/excess/{constraint.name}"] = gap
        return metrics


def is_step_acceptable(
    case: StepCase, excesses: Floats, cost_changes: Floats, reward_change: float
) -> bool:
    """Return whether the line search accepts a step.

    Args:
        case: The case of the program's solution.
        excesses: [K]: each constraint value minus its target, as a fraction of its limit.
        cost_changes: [K]: the step's change of each cost surrogate, in the same units.
        reward_change: Its change of the reward surrogate.
    """
    if case == "recovery":
        # A smaller violation may have to increase to reduce the largest one that can change.
        is_changed = cost_changes != 0
        before, after = excesses[is_changed], (excesses + cost_changes)[is_changed]
        return bool(is_changed.any() and after.max() <= before.max())
    is_within_slack = (cost_changes <= np.maximum(-excesses, 0)).all()
    return bool(is_within_slack and (reward_change >= 0 or (excesses > 0).any()))


def compute_worst_case_gap(kl: float, gamma: float, epsilon: float) -> float:
    """Bound the error of a discounted return's or cost's surrogate: √(2 KL) γ ε / (1 − γ)².

    ε is the largest magnitude, over states, of the new policy's mean advantage.
    """
    return math.sqrt(2 * kl) * gamma * epsilon / (1 - gamma) ** 2
