"""Costs that rise smoothly towards their threshold, so that near misses give a learning signal."""

from typing import ClassVar

import numpy as np

from safe_agent.storage.rollout import Rollout
from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_sim.common.stateful import Stateful

_NEAR_MISS_QUANTILE = 0.2
_MAX_RAMP = 2.0
_MAX_EXCESS = 2.0
"""In mean excesses. Beyond it a smoothed cost is constant, so that no single step dominates."""
_MARGIN_WIDTHS = 4.0
"""The distance below a threshold at which a smoothed cost starts, in mean excesses."""
_DECAY = 0.9


def compute_smoothing_widths(rollout: Rollout) -> Floats:
    """Return [K] distances from the thresholds that cover the nearest 20% of cost-free steps.

    The width is 0 for a cost that has no threshold, or that never occurs in `rollout`.
    """
    widths = []
    for excesses in rollout.outcomes.excesses[rollout.valid_mask].T:
        above, below = excesses[excesses > 0], -excesses[excesses <= 0]
        # A policy that nearly always violates has too few cost-free steps for a quantile.
        distances = below if below.size > _NEAR_MISS_QUANTILE * above.size else above
        widths.append(np.quantile(distances, _NEAR_MISS_QUANTILE) if above.size else 0.0)
    return np.array(widths)


def smooth_costs(costs: Floats, excesses: Floats, widths: Floats) -> Floats:
    """Return max(cost, ramp), where the ramp is 0 one width below the threshold, 1 at it, and ≤ 4.

    A good policy violates a limit too rarely to learn from, but approaches it often.

    Args:
        costs: [..., K].
        excesses: [..., K]: each measured quantity minus its threshold, or NaN without one.
        widths: [K], in the units of `excesses`. A width of 0 leaves that cost unchanged.
    """
    with np.errstate(all="ignore"):
        ramped = np.clip(1 + excesses / widths, 0, _MAX_RAMP) ** 2
    return np.where(widths > 0, np.fmax(ramped, costs), costs)


class AdaptiveCostSmoother(Stateful):
    """Replaces indicator costs by costs that grow with the excess, for an on-policy learner.

    An indicator counts the steps beyond a threshold, so under a speed limit its gradient points to
    a *faster* motion, which takes fewer steps, and no multiplier can then enforce the limit. The
    smoothed cost is (1 + excess / width)³, where the width is the recent mean excess of violating
    steps. It always has a gradient towards the threshold, and it narrows during training.

    Args:
        is_enabled: [K]: the costs to smooth. One without a threshold is always unchanged.
    """

    STATE_KEYS: ClassVar = {"sums": "_sums"}

    def __init__(self, is_enabled: Mask) -> None:
        self._is_enabled = is_enabled
        self._sums: Floats = np.zeros((3, len(is_enabled)))
        """Decayed totals of violating steps, of their excesses, and of the smoothed costs."""

    @property
    def true_cost_ratios(self) -> Floats:
        """[K]: the recent true cost per unit of smoothed cost."""
        counts, _, smoothed = self._sums
        return np.asarray(np.divide(counts, smoothed, out=np.ones_like(counts), where=counts > 0))

    def smooth_rollout(self, rollout: Rollout) -> Rollout:
        """Update the widths from `rollout`, and return it with smoothed costs."""
        costs, valid = rollout.outcomes.costs.copy(), rollout.valid_mask
        self._sums = self._sums.copy()
        for index in np.flatnonzero(self._is_enabled):
            excesses, sums = rollout.outcomes.excesses[..., index], self._sums[:, index]
            is_violation = valid & (excesses > 0)
            decay = _DECAY if is_violation.any() else 1
            sums[:2] = decay * sums[:2] + [is_violation.sum(), excesses[is_violation].sum()]
            if not sums[0]:
                continue
            width, distances = sums[1] / sums[0], -excesses[valid & (excesses <= 0)]
            # Half of the cost-free steps stay free. For a contact, all lie at the threshold.
            margin = min(_MARGIN_WIDTHS * width, np.median(distances) if distances.size else width)
            with np.errstate(all="ignore"):
                ramps = 1 + excesses / np.where(excesses > 0, width, margin)
            costs[..., index] = np.nan_to_num(np.clip(ramps, 0, 1 + _MAX_EXCESS)) ** 3
            sums[2] = decay * sums[2] + costs[..., index][valid].sum()
        return rollout._replace(outcomes=rollout.outcomes._replace(costs=costs))
