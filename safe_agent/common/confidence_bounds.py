"""Confidence bounds for evaluation results."""

import math
from typing import NamedTuple, Self

from scipy.special import betaincinv, stdtrit

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.results import ConstraintResult
from safe_agent_deploy.core.spec import Constraint

CONFIDENCE = 0.95


def compute_upper_bound(failure_count: int, episodes: int, confidence: float = CONFIDENCE) -> float:
    """Return the one-sided Clopper-Pearson upper bound on the failure probability."""
    if failure_count == episodes:
        return 1.0
    return float(betaincinv(failure_count + 1, episodes - failure_count, confidence))


_MIN_EPISODES = 5
"""In a mean or in a CVaR tail. With fewer, the standard error is unreliable."""


class BinomialProportion(NamedTuple):
    """An event in `event_count` of `episodes`, with exact one-sided bounds on the probability."""

    event_count: int
    episodes: int

    @classmethod
    def from_constraint_result(cls, result: ConstraintResult, episodes: int) -> Self:
        """Count the episodes over the limit, for a `result` of `episodes` episodes."""
        return cls(round(result.share_over_limit * episodes), episodes)

    @property
    def upper(self) -> float:
        return compute_upper_bound(self.event_count, self.episodes)

    @property
    def lower(self) -> float:
        return 1 - compute_upper_bound(self.episodes - self.event_count, self.episodes)


def compute_value_bound(
    constraint: Constraint, result: ConstraintResult, episodes: int
) -> float | None:
    """Return an upper bound on the constrained value: exact for `chance`, otherwise Student's t.

    Returns None for too few episodes, and for `per_state`, whose maximum no sample can bound.
    """
    if constraint.kind == "chance":
        return BinomialProportion.from_constraint_result(result, episodes).upper
    sample_count = episodes * (constraint.alpha or 1)
    if constraint.kind == "per_state" or sample_count < _MIN_EPISODES:
        return None
    error = result.error * math.sqrt(episodes / (episodes - 1))
    return result.value + float(stdtrit(sample_count - 1, CONFIDENCE)) * error


def compute_paired_difference(values: Floats, baseline: Floats) -> tuple[float, float | None]:
    """Return the mean of `values` − `baseline` [N], and its two-sided interval's half-width."""
    differences, count = values - baseline, len(values)
    if count < _MIN_EPISODES:
        return float(differences.mean()), None
    error = differences.std(ddof=1) / math.sqrt(count)
    return float(differences.mean()), float(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * error)


def compute_min_episodes(risk: float) -> int:
    """Return the fewest episodes that bound the failure probability by `risk` if none fails."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - risk))
