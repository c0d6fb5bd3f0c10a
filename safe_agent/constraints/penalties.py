"""Multiplier schedules for training a recovery policy, in reward per unit of smoothed cost."""

import numpy as np

from safe_agent.constraints.lagrange import compute_control_error
from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.envs.vec_env import StepResult

_DECAY = 0.8
_TARGET_FRACTION, _MIN_TARGET_FRACTION = 0.13, 0.05
"""Of each budget. At the former, about one episode in fifty exceeds the budget."""
_TARGET_MARGIN = 0.1
"""In steps with cost. It tightens a budget so small that a single violation can exceed it."""
_ADAPTATION_RATE, _MAX_ERROR = 0.04, 2.0
_FACTOR_RANGE = 0.4, 3.0
"""Of the initial multiplier. A rare cost reveals too late that its multiplier is too low, and an
unavoidable cost must not stop the task."""


def compute_cost_targets(budgets: Floats, strict: bool) -> Floats:
    """Return the recovery policy's target cost per episode [K]; a third of it if `strict`."""
    targets = np.maximum(
        _TARGET_FRACTION * budgets - _TARGET_MARGIN, _MIN_TARGET_FRACTION * budgets
    )
    return np.asarray(targets / 3 if strict else targets)


class RewardScaledPenalty:
    """Keeps the penalty at a fixed fraction of the reward, so early termination is never optimal.

    For on-policy learners, whose exploration noise causes too much cost for feedback control.

    Args:
        penalty: The mean penalty of each constraint, in reward per step.
        min_cost_rates: [K], in smoothed cost per step. Below it, a multiplier stops increasing.
    """

    def __init__(self, penalty: float, min_cost_rates: Floats) -> None:
        self._penalty = penalty
        self._cost_rates = self._min_cost_rates = min_cost_rates

    def update_multipliers(self, outcomes: StepResult, action_repeat: int) -> Floats:
        """Return the multipliers [K] after `outcomes`, whose steps each span `action_repeat`."""
        cost_rates = outcomes.costs.mean(axis=(0, 1)) / action_repeat
        self._cost_rates = _DECAY * self._cost_rates + (1 - _DECAY) * cost_rates
        return np.asarray(self._penalty / np.maximum(self._cost_rates, self._min_cost_rates))


class AdaptivePenalty:
    """Adapts each multiplier until the true cost is at its target; less cost would lose reward.

    Args:
        initial: [K]: the initial multipliers.
        targets: [K], in cost per step.
    """

    def __init__(self, initial: Floats, targets: Floats) -> None:
        self._initial, self._targets, self._factors = initial, targets, np.ones_like(initial)

    def update_multipliers(self, outcomes: StepResult, action_repeat: int) -> Floats:
        """Return the multipliers [K] after `outcomes`, whose steps each span `action_repeat`."""
        # TD3's last environments have the least exploration noise.
        low_noise = slice(-outcomes.costs.shape[1] // 3, None)
        excesses, smoothed = outcomes.excesses[:, low_noise], outcomes.costs[:, low_noise]
        cost_rates = np.where(np.isnan(excesses), smoothed / action_repeat, excesses > 0).mean(
            axis=(0, 1)
        )
        error = compute_control_error(cost_rates, self._targets, self._targets, _MAX_ERROR)
        self._factors = np.clip(self._factors * np.exp(_ADAPTATION_RATE * error), *_FACTOR_RANGE)
        return np.asarray(self._factors * self._initial)
