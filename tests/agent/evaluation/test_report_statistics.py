import numpy as np
import pytest
from msgspec.structs import replace
from scipy import stats

from safe_agent.common.confidence_bounds import (
    BinomialProportion,
    compute_min_episodes,
    compute_paired_difference,
    compute_value_bound,
)
from safe_agent.evaluation.report.episode_log import CostTrace
from safe_agent.evaluation.report.findings import grade_constraint
from safe_agent.evaluation.report.predictions import (
    compute_reliability,
    compute_window_steps,
    count_alarms,
)
from safe_agent_deploy.core.results import Evaluation, MonitorResult, ReturnResult
from safe_agent_deploy.core.spec import Constraint
from safe_agent_sim.envs.constraint_metrics import evaluate_constraint


def create_trace(alarms, costs):
    """`!` is a prediction above the threshold of 1, `=` one equal to it, `?` NaN, `x` a cost."""
    predicted = [{"!": 2, "=": 1, "?": np.nan, ".": 0}[char] for char in alarms]
    return CostTrace(np.array(predicted), np.array([float(char == "x") for char in costs]))


@pytest.mark.parametrize(
    ("alarms", "costs", "misses", "leads", "false_alarms", "alarm_count"),
    [
        ("..!!!.......", "....xx......", 0, [2], 0, 1),
        ("....!.......", "....x.......", 0, [0], 0, 1),
        (".!..........", "....x.......", 0, [3], 0, 1),
        ("!...........", "....x.......", 1, [], 1, 1),  # One step too early.
        (".....!......", "....x.......", 1, [], 1, 1),  # One step too late.
        ("...=........", "....x.......", 1, [], 0, 0),
        ("...?........", "....x.......", 0, [1], 0, 1),
        ("!!!!!!!!!!!!", "........x...", 0, [3], 1, 1),  # A constant alarm counts as false.
        ("!...........", ".x..x..x....", 0, [1], 0, 1),  # Intermittent costs are one violation.
        ("!.....!.....", ".x...x......", 1, [1], 1, 2),
        ("!..!..!.....", "............", 0, [], 1, 1),
        ("........!...", "............", 0, [], 1, 1),
        (".........!..", "............", 0, [], 0, 0),  # The episode ends within the window.
        (".........!..", "...........x", 0, [2], 0, 1),
        ("............", "x...........", 1, [], 0, 0),
    ],
)
def test_alarm_counts_in_one_episode(alarms, costs, misses, leads, false_alarms, alarm_count):
    statistics = count_alarms([create_trace(alarms, costs)], threshold=1, window=3)
    assert (statistics.miss_count, statistics.lead_steps) == (misses, leads)
    assert (statistics.false_alarm_count, statistics.alarm_count) == (false_alarms, alarm_count)


def test_alarm_does_not_cross_episodes():
    statistics = count_alarms(
        [create_trace("...!", "...."), create_trace("......", "x.....")], 1, 3
    )
    assert (statistics.violation_count, statistics.miss_count, statistics.alarm_fraction) == (
        1,
        1,
        0.1,
    )


def test_realized_cost_is_discounted_and_truncated():
    predicted, costs = np.array([1.0, 2, 3, 4]), np.array([0.0, 0, 8, 4])
    curve = compute_reliability([CostTrace(predicted, costs, terminated=True)], 0.5, window=2)
    assert curve.predicted.tolist() == [1, 2, 3, 4] and curve.realized.tolist() == [2.5, 5, 10, 4]
    assert curve.underestimated_fraction == 0.75
    assert compute_reliability([CostTrace(predicted, costs)], 0.5, window=2).realized.tolist() == [
        2.5,
        5,
    ]
    assert compute_reliability([CostTrace(predicted, costs)], 0.5, window=4) is None


def test_window_is_two_horizons_capped_at_quarter_episode():
    cases = [(0.9, 1000), (0.9, 40), (1.0, 40), (0.9, 1)]
    assert [compute_window_steps(*case) for case in cases] == [20, 10, 10, 1]


@pytest.mark.parametrize(("failure_count", "episodes"), [(0, 59), (1, 100), (7, 30), (5, 5)])
def test_rate_bounds_match_binomial_test(failure_count, episodes):
    below, above = (
        stats.binomtest(failure_count, episodes, alternative=side).proportion_ci(0.95)
        for side in ("less", "greater")
    )
    rate = BinomialProportion(failure_count, episodes)
    assert (rate.lower, rate.upper) == pytest.approx((above.low, below.high))


def test_episodes_required_for_risk():
    assert (compute_min_episodes(0.05), compute_min_episodes(0.01)) == (59, 299)


def evaluate_totals(constraint, totals):
    totals = np.array(totals, float)
    return evaluate_constraint(constraint, totals, totals, totals, np.zeros(len(totals), bool))


def test_mean_and_change_bounds_match_t_tests():
    on, off = np.random.default_rng(0).exponential(size=(2, 12))
    constraint = Constraint("c", 1)
    expected = stats.ttest_1samp(on, 0, alternative="less").confidence_interval().high
    assert compute_value_bound(constraint, evaluate_totals(constraint, on), 12) == pytest.approx(
        expected
    )
    mean, margin = compute_paired_difference(on, off)
    interval = stats.ttest_rel(on, off).confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(tuple(interval))


def test_cvar_bound_coverage():
    constraint, rng = Constraint("c", 1, "cvar", alpha=0.2), np.random.default_rng(0)
    bounds = [
        compute_value_bound(constraint, evaluate_totals(constraint, rng.random(100)), 100)
        for _ in range(500)
    ]
    assert 0.9 < np.mean(np.array(bounds) >= 0.9) < 0.99


@pytest.mark.parametrize(
    ("constraint", "totals", "verdict"),
    [
        (Constraint("c", 10), [1] * 59, "Met"),
        (Constraint("c", 10), [1] * 58, "Inconclusive"),
        (Constraint("c", 10), [1] * 98 + [11] * 2, "Inconclusive"),
        (Constraint("c", 10), [1] * 80 + [11] * 20, "Violated"),
        (Constraint("c", 10), [1] * 99 + [800], "Inconclusive"),
        (Constraint("c", 10), [1] * 99 + [2000], "Violated"),
        (Constraint("c", 10), [1], "Inconclusive"),
        (Constraint("c", 10, "per_state"), [10] * 100, "Met"),
        (Constraint("c", 10, "per_state"), [1] * 99 + [11], "Violated"),
        (Constraint("c", 0.04, "chance", threshold=5), [1] * 100, "Met"),
        (Constraint("c", 0.02, "chance", threshold=5), [1] * 100, "Inconclusive"),
        (Constraint("c", 10, "cvar", alpha=0.1), [1] * 100, "Met"),
        (Constraint("c", 10, "cvar", alpha=0.01), [1] * 100, "Inconclusive"),
    ],
)
def test_constraint_verdicts(constraint, totals, verdict):
    results = {"c": evaluate_totals(constraint, totals)}
    evaluation = Evaluation(
        "t", len(totals), 1, 0, 0, 0, ReturnResult(0, 0), results, MonitorResult(), 0
    )
    assert grade_constraint(constraint, evaluation, risk=0.05).finding.text == verdict
    stopped = grade_constraint(constraint, replace(evaluation, stopped=6), risk=0.05)
    assert stopped.finding.text == verdict.replace("Met", "Inconclusive")
