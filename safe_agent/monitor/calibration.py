"""Calibration of the monitor's thresholds: a closed-loop sweep, then validation on new episodes.

A cost critic's predictions do not show the effect of acting on them: a threshold can raise the
cost, or deadlock the robot. So only measured episodes count.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from safe_agent.common.confidence_bounds import CONFIDENCE, compute_upper_bound
from safe_agent.evaluation.evaluator import ClosedLoopEvaluator
from safe_agent_deploy.bundle.manifest import RiskBound, ThresholdCandidate
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.results import Evaluation
from safe_agent_deploy.core.spec import RecoverySwitchSettings

_STRICT_COST_REDUCTION = 10
_FLAGGED_FRACTIONS = (0.005, 0.03, 0.1, 0.25, 0.5, 0.8, 0.97)
"""For each candidate, the fraction of the baseline's predicted costs above its thresholds."""
_MIN_THRESHOLD = 0.003
"""Relative to one step's typical cost. A smaller prediction is critic noise."""
_RELEASE_SECONDS, _RELEASE_FRACTION = 0.8, 0.7
"""With an earlier release, the actor steers straight back into the same hazard."""
_MAX_ATTEMPTS = 3
_EXPECTED_FAILURES = 20
"""A validation has enough episodes for this many to fail at a failure rate equal to the risk."""
_RETURN_TOLERANCE = 0.01
_COST_TOLERANCE, _ABORT_TOLERANCE = 0.02, 0.1
"""Relative to a limit, and to the baseline's abort rate. A smaller increase counts as noise."""


class CalibrationResult(NamedTuple):
    """The monitor settings to export, and their measured risk."""

    switch_settings: RecoverySwitchSettings
    result: Evaluation
    """The validation of `switch_settings`."""
    risk_bound: RiskBound


def check_risk(risk: float) -> None:
    """Raise `UserError` unless `risk` is in [0.001, 1)."""
    if not 0.001 <= risk < 1:
        raise UserError(f"risk must be a fraction of episodes in [0.001, 1), got {risk:g}")


def count_sweep_episodes(risk: float) -> int:
    """Return enough episodes to separate the candidates that meet `risk` from the others."""
    return min(max(100, math.ceil(4 / risk)), 2000)


def sweep_thresholds(
    evaluator: ClosedLoopEvaluator,
    baseline: Evaluation,
    predicted_costs: Floats,
    cost_scales: Floats,
    seed: int,
    report_progress: Callable[[float], None],
) -> list[ThresholdCandidate]:
    """Evaluate candidate thresholds, in decreasing order.

    Args:
        evaluator: Runs the bundle's graph in closed loop.
        baseline: The evaluation without the monitor.
        predicted_costs: [N, K], the critics' outputs on observations from `baseline`.
        cost_scales: [K], one step's typical cost.
        seed: The seed of `baseline`, so that every candidate has the same initial states.
        report_progress: Called with the completed fraction.
    """
    names, candidates = [constraint.name for constraint in evaluator.spec.constraints], []
    if not names:
        return []
    levels = np.quantile(predicted_costs, 1 - np.array(_FLAGGED_FRACTIONS), axis=0)
    levels = np.unique(np.maximum(levels, _MIN_THRESHOLD * cost_scales), axis=0)[::-1]
    for index, level in enumerate(levels.tolist()):
        report_progress(index / len(levels))
        thresholds = dict(zip(names, level, strict=True))
        switch_settings = _create_switch_settings(evaluator, thresholds)
        result = evaluator.evaluate(switch_settings, baseline.episodes, seed)
        candidates.append(ThresholdCandidate(thresholds, result))
    report_progress(1.0)
    return candidates


def validate_threshold(
    evaluator: ClosedLoopEvaluator,
    baseline: Evaluation,
    candidates: list[ThresholdCandidate],
    risk: float,
    strict: bool,
    max_novelty: float,
    seed: int,
) -> CalibrationResult:
    """Return the least intrusive candidate that meets `risk` on new episodes, or the nearest.

    Args:
        evaluator: Runs the bundle's graph in closed loop.
        baseline: The evaluation without the monitor.
        candidates: From `sweep_thresholds`.
        risk: The maximum fraction of failed episodes.
        strict: Consider only the strict candidate and those with lower thresholds.
        max_novelty: The novelty threshold to validate with.
        seed: Must differ from the sweep's.
    """
    remaining = [
        candidate
        for candidate in candidates
        if not _is_regression(candidate.result, baseline, is_paired=True)
    ]
    strictest, disabled = _select_strictest(remaining, baseline), ThresholdCandidate({}, baseline)
    if strict and strictest:
        remaining = remaining[remaining.index(strictest) :]
    else:
        remaining.append(disabled)
    episode_count = math.ceil(_EXPECTED_FAILURES / risk)
    # Bonferroni correction: each attempt is another chance of a false pass.
    confidence = 1 - (1 - CONFIDENCE) / _MAX_ATTEMPTS
    validated: list[CalibrationResult] = []
    for attempt in range(_MAX_ATTEMPTS):
        feasible = [item for item in remaining if item.result.failure_rate <= risk / 2]
        if not validated and (attempt == _MAX_ATTEMPTS - 1 or not remaining):
            candidate = disabled
        elif feasible:
            candidate = _select_least_intrusive(feasible)
        elif remaining:
            candidate = min(remaining, key=lambda item: item.result.failure_rate)
        else:
            break
        remaining = _list_next_candidates(candidate, remaining)

        switch_settings = _create_final_settings(evaluator, candidate, strictest, max_novelty)
        attempt_seed = seed + attempt * episode_count
        result = evaluator.evaluate(switch_settings, episode_count, attempt_seed)
        if _is_regression(result, baseline):
            if candidate is not disabled:
                continue
            switch_settings = RecoverySwitchSettings()
            result = evaluator.evaluate(switch_settings, episode_count, attempt_seed)
        bound = compute_upper_bound(result.over_a_limit, episode_count, confidence)
        risk_bound = RiskBound(risk, CONFIDENCE, bound, candidates)
        validated.append(CalibrationResult(switch_settings, result, risk_bound))
        is_infeasible = not feasible and result.failure_rate > risk
        if is_infeasible or (bound <= risk and not result.list_failures()):
            break
    return min(
        validated, key=lambda item: (bool(item.result.list_failures()), item.risk_bound.bound)
    )


def _is_regression(result: Evaluation, baseline: Evaluation, is_paired: bool = False) -> bool:
    """Whether the failure rate, the abort rate or a cost is significantly above the baseline's.

    `is_paired` means that both had the same initial states, so rates get no sampling margin.
    """

    def compute_margin(rate: float, baseline_rate: float) -> float:
        pooled = (rate + baseline_rate) / 2
        variance = pooled * (1 - pooled) * (1 / result.episodes + 1 / baseline.episodes)
        return 0 if is_paired else 2 * math.sqrt(variance)

    failure_margin = compute_margin(result.failure_rate, baseline.failure_rate)
    abort_rate, baseline_abort_rate = _compute_abort_rate(result), _compute_abort_rate(baseline)
    abort_margin = max(
        compute_margin(abort_rate, baseline_abort_rate), _ABORT_TOLERANCE * baseline_abort_rate
    )
    cost_pairs = zip(result.constraints.values(), baseline.constraints.values(), strict=True)
    return (
        result.failure_rate - baseline.failure_rate > failure_margin
        or abort_rate - baseline_abort_rate > abort_margin
        # A per-state maximum grows with the episode count, so only the failure rate covers it.
        or any(
            cost.value - reference.value
            > max(2 * math.hypot(cost.error, reference.error), _COST_TOLERANCE * cost.limit)
            for cost, reference in cost_pairs
            if cost.kind != "per_state"
        )
    )


def _list_next_candidates(
    rejected: ThresholdCandidate, candidates: list[ThresholdCandidate]
) -> list[ThresholdCandidate]:
    """Return the lower thresholds. In a long list, skip the adjacent one, which differs little."""
    if not rejected.thresholds:
        return [candidate for candidate in candidates if candidate.thresholds]
    lower = candidates[candidates.index(rejected) + 1 :]
    return lower[1:] if len(lower) > 4 else lower


def _compute_abort_rate(result: Evaluation) -> float:
    """Return the fraction of episodes that a failed termination or a hard limit ended."""
    count = min(result.ended_early, result.failed_termination_count + result.stopped)
    return count / result.episodes


def _select_least_intrusive(candidates: list[ThresholdCandidate]) -> ThresholdCandidate:
    """Return the first candidate whose return is within `_RETURN_TOLERANCE` of the highest."""
    max_return = max(candidate.result.return_.mean for candidate in candidates)
    min_return = max_return - _RETURN_TOLERANCE * abs(max_return)
    return next(item for item in candidates if item.result.return_.mean >= min_return)


def _select_strictest(
    candidates: list[ThresholdCandidate], baseline: Evaluation
) -> ThresholdCandidate | None:
    """Return the least intrusive candidate that cuts the cost tenfold with a margin of 1.5.

    If none does, return the one with the lowest cost.
    """
    factor, baseline_cost = 1.5 * _STRICT_COST_REDUCTION, _sum_relative_costs(baseline)
    sufficient = [
        item for item in candidates if factor * _sum_relative_costs(item.result) <= baseline_cost
    ]
    if sufficient:
        return _select_least_intrusive(sufficient)
    return min(candidates, key=lambda item: _sum_relative_costs(item.result), default=None)


def _sum_relative_costs(result: Evaluation) -> float:
    return sum(cost.value / (cost.limit or 1) for cost in result.constraints.values())


def _create_switch_settings(
    evaluator: ClosedLoopEvaluator, thresholds: dict[str, float]
) -> RecoverySwitchSettings:
    steps = max(round(_RELEASE_SECONDS / evaluator.spec.period), 1)
    return RecoverySwitchSettings(
        thresholds, release_fraction=_RELEASE_FRACTION, release_steps=steps
    )


def _create_final_settings(
    evaluator: ClosedLoopEvaluator,
    candidate: ThresholdCandidate,
    strictest: ThresholdCandidate | None,
    max_novelty: float,
) -> RecoverySwitchSettings:
    """Return the settings to export. The timeout exceeds twice the longest measured recovery."""
    lowest = (strictest or candidate).thresholds
    minima = {name: min(level, lowest[name]) for name, level in candidate.thresholds.items()}
    switch_settings = _create_switch_settings(evaluator, candidate.thresholds)
    results = [item.result for item in (candidate, strictest) if item and item.thresholds]
    release_steps = switch_settings.release_steps
    longest = max([release_steps, *(result.monitor.longest_recovery for result in results)])
    timeout_steps = 2 * longest + 5 * release_steps
    return replace(
        switch_settings,
        min_thresholds=minima,
        recovery_timeout_steps=timeout_steps,
        max_novelty=max_novelty,
    )
