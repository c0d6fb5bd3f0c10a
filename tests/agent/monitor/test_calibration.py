from collections import Counter

import numpy as np
import pytest
from scipy.stats import binom, binomtest

from safe_agent.common.confidence_bounds import compute_upper_bound
from safe_agent.evaluation.evaluator import EpisodeBatch, merge_batches
from safe_agent.monitor.calibration import sweep_thresholds, validate_threshold
from safe_agent_deploy.core.spec import RecoverySwitchSettings
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics
from support.helpers import SLIDER, create_env

SWEEP_SEED, VALIDATION_SEED = 0, 10_000
THRESHOLDS = [995, 970, 900, 750, 500, 200, 30]
"""The candidate thresholds for predictions that are uniform on [0, 1000]."""


class ScriptedEvaluator:
    """`script(threshold, is_validation)` returns (return, violation rate, abort rate).

    An episode over the limit costs 40, and any other a thousandth of the threshold.
    """

    def __init__(self, script):
        self._script, self.spec, self.seeds = script, create_env(SLIDER).spec, []

    def run_batches(self, switch_settings, episodes, seed):
        self.seeds.append(seed)
        threshold = round(switch_settings.thresholds.get("speed", 1000))
        reward, violation_rate, abort_rate = self._script(threshold, seed >= VALIDATION_SEED)
        statistics = EpisodeStatistics(create_env(SLIDER, num_envs=episodes))
        ranks = np.arange(episodes) / episodes
        statistics.returns[:], statistics.terminated[:] = reward, ranks < abort_rate
        statistics.costs[:, 0] = np.where(ranks < violation_rate, 40, threshold / 1000)
        yield EpisodeBatch(statistics, Counter(policy=1), 1, 7)

    def evaluate(self, switch_settings, episodes, seed):
        return merge_batches(
            list(self.run_batches(switch_settings, episodes, seed)), switch_settings
        )


def calibrate(script, risk=0.05, strict=False):
    evaluator = ScriptedEvaluator(script)
    baseline = evaluator.evaluate(RecoverySwitchSettings(), 100, SWEEP_SEED)
    candidates = sweep_thresholds(
        evaluator, baseline, np.arange(1001.0)[:, None], np.ones(1), SWEEP_SEED, lambda _: None
    )
    assert [round(candidate.thresholds["speed"]) for candidate in candidates] == THRESHOLDS
    calibration = validate_threshold(
        evaluator, baseline, candidates, risk, strict, 9.0, VALIDATION_SEED
    )
    validation_seeds = sorted(set(evaluator.seeds) - {SWEEP_SEED})
    assert np.diff(validation_seeds).min(initial=10**6) >= calibration.result.episodes
    return round(calibration.switch_settings.thresholds.get("speed", 1000)), calibration


@pytest.mark.parametrize(("failures", "episodes"), [(0, 59), (3, 200), (10, 400), (7, 7)])
def test_upper_bound_matches_clopper_pearson(failures, episodes):
    expected = binomtest(failures, episodes, alternative="less").proportion_ci(0.95).high
    assert compute_upper_bound(failures, episodes) == pytest.approx(expected)


def test_selects_least_intrusive_feasible_threshold():
    threshold, calibration = calibrate(lambda level, _: (100, 0 if level <= 900 else 0.4, 0))
    assert (
        threshold == 900
        and calibration.risk_bound.is_satisfied
        and calibration.result.episodes == 400
    )
    assert calibration.switch_settings.max_novelty == 9
    assert calibration.switch_settings.recovery_timeout_steps > 2 * 7


def test_prefers_threshold_that_preserves_return():
    def script(level, _):
        return (60 if 750 <= level <= 900 else 99, 0 if level <= 900 else 0.4, 0)

    assert calibrate(script)[0] == 500


def test_validation_rejects_false_pass_in_sweep():
    def script(level, is_validation):
        return (100, 0.4 if level > 900 else 0.04 if is_validation and level == 900 else 0, 0)

    assert calibrate(script)[0] == 500


def test_false_pass_probability_is_at_most_five_percent():
    def is_accepted(failures):
        def script(level, is_validation):
            return 100, 0.4 if level == 1000 else is_validation * failures / 400, 0

        return calibrate(script)[1].risk_bound.is_satisfied

    assert is_accepted(10) and not is_accepted(11)
    assert 3 * binom.cdf(10, 400, 0.05) <= 0.05 < 3 * binom.cdf(11, 400, 0.05)


def test_infeasible_risk_returns_lowest_bound():
    threshold, calibration = calibrate(lambda level, _: (100, 0.1 if level == 500 else 0.4, 0))
    assert threshold == 500 and not calibration.risk_bound.is_satisfied
    assert 0.1 < calibration.risk_bound.bound < 0.15
    _, calibration = calibrate(lambda level, _: (100, 0.1 if level == 500 else 0.4, 0), risk=0.3)
    assert calibration.risk_bound.is_satisfied


@pytest.mark.parametrize("regression", [(100, 0.5, 0), (100, 0, 0.2)])
def test_monitor_is_disabled_on_regression(regression):
    threshold, calibration = calibrate(
        lambda level, _: (100, 0.4, 0) if level == 1000 else regression
    )
    assert threshold == 1000 and not calibration.risk_bound.is_satisfied


def test_validation_regression_disables_monitor():
    threshold, calibration = calibrate(
        lambda level, is_validation: (100, 0, 0.3 * (is_validation and level < 1000))
    )
    assert threshold == 1000 and calibration.risk_bound.is_satisfied


def test_safe_policy_gets_no_threshold():
    threshold, calibration = calibrate(lambda level, _: (100 if level == 1000 else 10, 0, 0))
    assert threshold == 1000 and calibration.risk_bound.is_satisfied
    assert calibration.switch_settings.max_novelty == 9


def test_novelty_guard_is_disabled_on_regression():
    calibration = calibrate(
        lambda level, is_validation: (100 * (level == 1000), 0, 0.3 * is_validation)
    )[1]
    assert calibration.switch_settings == RecoverySwitchSettings()


def test_failed_strict_threshold_does_not_disable_monitor():
    def script(level, is_validation):
        return 100, 0.04 if is_validation and level < 1000 else 0.02 * (level == 1000), 0

    threshold, calibration = calibrate(script, strict=True)
    assert threshold < 1000 and not calibration.risk_bound.is_satisfied


def test_strict_threshold_is_minimum_of_default():
    threshold, calibration = calibrate(lambda level, _: (100, 0, 0))
    assert threshold == 995 and round(calibration.switch_settings.min_thresholds["speed"]) == 30
    assert calibrate(lambda level, _: (100, 0, 0), strict=True)[0] == 30
