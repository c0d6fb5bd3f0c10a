"""The order of evaluation results: by feasibility level first, and then by return."""

import math

from safe_agent_deploy.core.results import MAX_ABORTED_FRACTION, Evaluation

FEASIBLE_WITH_MARGIN, FEASIBLE, INFEASIBLE = 2, 1, 0
_MARGIN_STANDARD_ERRORS = 2.5
"""How far below its limit a validated cost must be, so that it stays below when remeasured."""
_FAILURE_RATE_PENALTY = 0.1
"""Deducted from a return, as a fraction of it, if more episodes fail than `export` accepts."""
_MIN_RELATIVE_GAIN = 0.05

CheckpointScore = tuple[int, float, float]


def compute_score(result: Evaluation, validation_episodes: int) -> tuple[int, float]:
    """Return the feasibility level, then the return, or minus the excess if infeasible.

    Larger is better. Failed terminations are ignored; `compute_checkpoint_score` adds them.
    """
    if result.list_limit_failures():
        costs = result.constraints.values()
        excess = sum(max(cost.value - cost.limit, 0) / (cost.limit or 1) for cost in costs)
        excess += result.stopped / result.episodes
        return INFEASIBLE, -math.inf if result.is_inconclusive else -excess
    has_margin = _has_cost_margin(result, _scale_margin(result, validation_episodes))
    return FEASIBLE_WITH_MARGIN if has_margin else FEASIBLE, result.return_.mean


def compute_checkpoint_score(
    result: Evaluation, validation_episodes: int, episode_steps: int
) -> CheckpointScore:
    """Return `compute_score` with failed episodes counted, and the return to break ties.

    An infeasible result's excess includes its failed terminations per `episode_steps` steps. That
    rate still orders policies that fail in every episode, and a policy does not gain from
    terminating before it incurs any cost.
    """
    level, score = compute_score(result, validation_episodes)
    if result.list_failures():
        failed_fraction = result.failed_termination_count / result.episodes
        failure_rate = failed_fraction * episode_steps / result.mean_steps
        score = score if level == INFEASIBLE else 0.0
        return INFEASIBLE, score - failure_rate, result.return_.mean
    if not _has_termination_margin(result, _scale_margin(result, validation_episodes)):
        level = FEASIBLE
    return level, score - _compute_failure_penalty(result), result.return_.mean


def is_undecided(result: Evaluation, max_episodes: int) -> bool:
    """Return whether pooling up to `max_episodes` may make `result` feasible with the margin.

    That requires values two standard errors below the measured ones to have the margin then. This
    includes a cost that a single rare episode has taken over its limit.
    """
    is_stopped = result.stopped > MAX_ABORTED_FRACTION * result.episodes
    if result.episodes >= max_episodes or result.is_inconclusive or is_stopped:
        return False
    margin = _scale_margin(result, max_episodes) - 2
    return _has_cost_margin(result, margin) and _has_termination_margin(result, margin)


def is_clearly_better(result: Evaluation, other: Evaluation) -> bool:
    """Return whether `result` has a significantly higher return, and 5% higher after penalties."""
    own_return, other_return = (
        item.return_.mean - _compute_failure_penalty(item) for item in (result, other)
    )
    is_large_gain = own_return - other_return > _MIN_RELATIVE_GAIN * abs(other_return)
    return is_large_gain and result.has_higher_return(other)


def _scale_margin(result: Evaluation, episodes: int) -> float:
    """Return the margin of a result of at least `episodes`, in standard errors of `result`."""
    return _MARGIN_STANDARD_ERRORS * math.sqrt(min(result.episodes / episodes, 1))


def _has_cost_margin(result: Evaluation, margin: float) -> bool:
    costs = result.constraints.values()
    return all(cost.value + margin * cost.error <= cost.limit for cost in costs)


def _has_termination_margin(result: Evaluation, margin: float) -> bool:
    fraction = result.failed_termination_count / result.episodes
    standard_error = math.sqrt(fraction * (1 - fraction) / result.episodes)
    return fraction + margin * standard_error <= MAX_ABORTED_FRACTION


def _compute_failure_penalty(result: Evaluation) -> float:
    is_over = result.failure_rate > MAX_ABORTED_FRACTION
    return is_over * _FAILURE_RATE_PENALTY * abs(result.return_.mean)
