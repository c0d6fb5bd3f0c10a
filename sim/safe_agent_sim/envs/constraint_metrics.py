"""Evaluation of a constraint on a set of episodes, according to its kind."""

import math

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.results import ConstraintResult
from safe_agent_deploy.core.spec import Constraint, Spec


def find_violations(
    constraint: Constraint, totals: Floats, discounted: Floats, peaks: Floats, invalid_mask: Mask
) -> Mask:
    """Return a mask [episodes] of those that exceed the limit, or reach a chance threshold."""
    if constraint.threshold is not None:
        return (totals >= constraint.threshold) | invalid_mask
    return select_episode_scores(constraint, totals, discounted, peaks) > constraint.limit


def evaluate_constraint(
    constraint: Constraint, totals: Floats, discounted: Floats, peaks: Floats, invalid_mask: Mask
) -> ConstraintResult:
    """Compute the value of `constraint` and its standard error.

    Args:
        constraint: The constraint, whose `kind` selects the statistic.
        totals: Total cost of each episode, [episodes].
        discounted: Discounted cost of each episode, [episodes].
        peaks: Maximum step cost of each episode, [episodes].
        invalid_mask: Episodes ended by a divergence or a stop. They count in the tail, because an
            early end could otherwise hide a high cost.
    """
    scores = select_episode_scores(constraint, totals, discounted, peaks)
    violations = find_violations(constraint, totals, discounted, peaks, invalid_mask)
    if constraint.threshold is not None:
        scores = violations.astype(float)
    elif constraint.alpha is not None:
        # At the quantile η, the mean of η + (Z − η)₊/α is the mean of the worst fraction α.
        scores = np.where(invalid_mask, totals.max(), totals)
        quantile = np.quantile(scores, 1 - constraint.alpha, method="inverted_cdf")
        scores = quantile + np.maximum(scores - quantile, 0) / constraint.alpha
    return ConstraintResult(
        kind=constraint.kind,
        limit=constraint.limit,
        value=float(scores.max() if constraint.kind == "per_state" else scores.mean()),
        error=float(scores.std()) / math.sqrt(len(scores)),
        mean=float(totals.mean()),
        worst=float(totals.max()),
        share_over_limit=float(violations.mean()),
    )


def select_episode_scores(
    constraint: Constraint, totals: Floats, discounted: Floats, peaks: Floats
) -> Floats:
    """Return the per-episode statistic that the kind of `constraint` limits."""
    return {"discounted": discounted, "per_state": peaks}.get(constraint.kind, totals)


def compute_episode_count(spec: Spec, minimum: int, tail_count: int, maximum: int) -> int:
    """Return an episode count that puts `tail_count` episodes in the smallest constrained tail.

    The count is at least `minimum`, and is raised above that to at most `maximum`.
    """
    tail_fractions = [
        item.limit if item.kind == "chance" else item.alpha for item in spec.constraints
    ]
    required_counts = [
        tail_count / max(fraction, 1e-9) for fraction in tail_fractions if fraction is not None
    ]
    return max(minimum, min(round(max(required_counts, default=0)), maximum))
