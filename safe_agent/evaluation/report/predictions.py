"""Statistics of the cost critic's predictions against the realized costs."""

from typing import NamedTuple

import numpy as np

from safe_agent.evaluation.report.episode_log import CostTrace
from safe_agent_deploy.core.arrays import Floats, Indices, Mask

_BIN_QUANTILES = (0.2, 0.4, 0.6, 0.75, 0.85, 0.92, 0.96, 0.99)
"""Quantiles of the predictions. Bins are narrower at high values, where the monitor acts."""


class AlarmStatistics(NamedTuple):
    """Alarms and violations of one constraint, as `count_alarms` defines them."""

    violation_count: int
    lead_steps: list[int]
    """For each detected violation, the steps since the first alarm in its window."""
    alarm_count: int
    false_alarm_count: int
    alarm_fraction: float
    """The fraction of all steps whose prediction exceeds the threshold."""

    @property
    def miss_count(self) -> int:
        return self.violation_count - len(self.lead_steps)


class ReliabilityCurve(NamedTuple):
    """Mean predicted and realized cost in bins of steps, by increasing prediction."""

    predicted: Floats
    realized: Floats
    step_counts: Indices

    @property
    def underestimated_fraction(self) -> float:
        """The fraction of steps in bins whose realized cost exceeds the prediction."""
        return float(np.average(self.realized > self.predicted, weights=self.step_counts))


def compute_window_steps(discount: float, episode_steps: int) -> int:
    """Return two critic horizons (86% of the discount weight), capped at a quarter episode."""
    horizons = 2 / (1 - discount) if discount < 1 else episode_steps
    return max(round(min(horizons, episode_steps / 4)), 1)


def count_alarms(traces: list[CostTrace], threshold: float, window: int) -> AlarmStatistics:
    """Count violations, missed violations and false alarms.

    Steps with a cost at most `window` steps apart are one violation, and steps with a prediction
    above `threshold` likewise one alarm. A violation is missed if there is no alarm on its first
    step or in the preceding `window`. An alarm is false if no cost occurs within `window` steps of
    its start. It is not counted if the episode ends before that is known.
    """
    violation_count = alarm_count = false_alarm_count = alarmed_steps = 0
    lead_steps = []
    for trace in traces:
        # As in the monitor, a NaN prediction raises an alarm.
        is_alarmed, has_cost = ~(trace.predicted.astype(float) <= threshold), trace.costs > 0
        alarmed_steps += int(is_alarmed.sum())
        for start in _find_onsets(has_cost, window):
            violation_count += 1
            if (preceding := is_alarmed[max(start - window, 0) : start + 1]).any():
                lead_steps.append(len(preceding) - 1 - int(preceding.argmax()))
        for start in _find_onsets(is_alarmed, window):
            is_true_alarm = bool(has_cost[start : start + window + 1].any())
            if is_true_alarm or start + window < len(has_cost):
                alarm_count += 1
                false_alarm_count += not is_true_alarm
    steps = sum(len(trace.costs) for trace in traces)
    fraction = alarmed_steps / steps
    return AlarmStatistics(violation_count, lead_steps, alarm_count, false_alarm_count, fraction)


def _find_onsets(mask: Mask, window: int) -> list[int]:
    steps = np.flatnonzero(mask)
    return [*steps[np.diff(steps, prepend=-window - 1) > window]]


def compute_reliability(
    traces: list[CostTrace], discount: float, window: int
) -> ReliabilityCurve | None:
    """Bin the predictions against the realized cost Σ discountⁱ costs[t + i].

    The last `window` steps of a truncated episode are excluded, because their future costs are
    unknown. Returns None if no step remains.
    """
    pairs = []
    for trace in traces:
        cost_to_go = _compute_discounted_sums(trace.costs, discount)
        length = len(cost_to_go) if trace.terminated else max(len(cost_to_go) - window, 0)
        pairs.append(np.array([trace.predicted[:length], cost_to_go[:length]], np.float32))
    table = np.concatenate(pairs, axis=1)
    predicted, realized = table[:, np.isfinite(table).all(axis=0)]
    if not predicted.size:
        return None
    bin_indices = np.searchsorted(np.quantile(predicted, _BIN_QUANTILES), predicted)
    step_counts = np.bincount(bin_indices)
    is_populated = step_counts > 0
    sums = [np.bincount(bin_indices, values)[is_populated] for values in (predicted, realized)]
    step_counts = step_counts[is_populated]
    return ReliabilityCurve(sums[0] / step_counts, sums[1] / step_counts, step_counts)


def _compute_discounted_sums(costs: Floats, discount: float) -> Floats:
    """Sum by recursive doubling, because `scipy.signal.lfilter` is slow to import."""
    sums, span = costs.astype(float), 1
    while span < len(sums):
        sums[:-span] += discount**span * sums[span:]
        span *= 2
    return sums
