import math

import numpy as np
import pytest

from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.reason_codes import Fault, ReasonCode
from safe_agent_deploy.core.spec import Actuator, Channel, HardLimit
from safe_agent_deploy.safety.guards import FastBoundsCheck, Guards, find_output_faults
from support import analytic_bundle

GUARDS = Guards(analytic_bundle.SPEC)
NAN, INF = math.nan, math.inf


def make_batch(*values):
    return np.array(values, np.float32)


def make_limit_fault(detail):
    return Fault(ReasonCode.HARD_LIMIT, detail, latches=True)


@pytest.mark.parametrize(
    ("observation", "fault"),
    [
        ([2, 4, 50, 50], None),
        ([-2, -4, -50, -50], None),
        ([2.01, 0, 0, 0], make_limit_fault("reach: position.left is 2.01, outside [-2, 2]")),
        ([-9, NAN, 0, 0], make_limit_fault("reach: position.left is -9, outside [-2, 2]")),
        ([2, 4.5, 0, 0], Fault(ReasonCode.IMPLAUSIBLE, "position.right is 4.5, outside [-4, 4]")),
        (
            [-2, 0, 0, -51],
            Fault(ReasonCode.IMPLAUSIBLE, "velocity.right is -51, outside [-50, 50]"),
        ),
        ([INF, 0, 0, 0], Fault(ReasonCode.NOT_FINITE, "position.left is inf")),
        ([0, 0, NAN, 99], Fault(ReasonCode.NOT_FINITE, "velocity.left is nan")),
    ],
)
def test_most_severe_fault_is_reported_per_robot(observation, fault):
    faults = GUARDS.find_observation_faults(make_batch([0] * 4, observation, [1] * 4))
    assert faults == ({1: fault} if fault else {})


@pytest.mark.parametrize(
    ("age", "is_stale"), [(0.04, False), (-0.04, False), (0.041, True), (-1, True), (NAN, True)]
)
def test_stale_fault_has_lowest_priority(age, is_stale):
    faults = GUARDS.find_observation_faults(make_batch([0] * 4, [3] * 4), age)
    stale = Fault(ReasonCode.STALE, f"the observation is {age} s old; max_age is 0.04 s")
    assert (faults.get(0), faults[1].code) == (stale if is_stale else None, ReasonCode.HARD_LIMIT)


def test_one_sided_limits_on_same_value():
    limits = HardLimit("floor", 1, -1, None), HardLimit("ceiling", 1, None, 1.5)
    guards = Guards(analytic_bundle.make_spec(hard_limits=limits))
    observations = make_batch(*([0, value, 0, 0] for value in (-1.25, 1.75, 1.5, -1)))
    assert guards.find_observation_faults(observations) == {
        0: make_limit_fault("floor: position.right is -1.25, outside [-1, inf]"),
        1: make_limit_fault("ceiling: position.right is 1.75, outside [-inf, 1.5]"),
    }
    assert guards.find_hard_limit_violations(observations).tolist() == [
        [1, 0],
        [0, 1],
        [0, 0],
        [0, 0],
    ]


def test_default_plausible_range():
    guards = Guards(
        analytic_bundle.make_spec(channels=(Channel("any", ("a", "b"), ""),), hard_limits=())
    )
    assert list(
        guards.find_observation_faults(make_batch([1e6, -1e6], [0, 1.1e6], [-1.1e6, 0]))
    ) == [
        1,
        2,
    ]


def test_bounds_are_compared_in_float32():
    channels = (Channel("any", ("a", "b"), "", ((-0.1, 0.1), (-1, 1))),)
    guards = Guards(
        analytic_bundle.make_spec(channels=channels, hard_limits=(HardLimit("b", 1, -0.1, 0.1),))
    )
    assert not guards.find_observation_faults(make_batch([0.1, 0.1], [-0.1, -0.1]))
    assert not guards.find_hard_limit_violations(make_batch([0.1, 0.1], [-0.1, -0.1])).any()


def test_action_bounds_round_inward():
    guards = Guards(
        analytic_bundle.make_spec(actuators=(Actuator("a", -0.1, 0.1), Actuator("b", 0.7, 1)))
    )
    (low_a, low_b), (high_a, high_b) = guards.clip_actions(make_batch([-9, -9], [9, 9])).tolist()
    assert -0.1 <= low_a < -0.0999999 and 0.0999999 < high_a <= 0.1
    assert 0.7 <= low_b < 0.7000001 and high_b == 1


@pytest.mark.parametrize(
    ("elapsed", "change"), [(0.01, 0.05), (0.02, 0.1), (9, 0.1), (0, 0), (-1, 0), (NAN, 0)]
)
def test_rate_limit_counts_at_most_one_period(elapsed, change):
    guards = Guards(
        analytic_bundle.make_spec(actuators=(Actuator("a", -1, 1, 5), Actuator("b", -1, 1)))
    )
    limited = guards.limit_actions(
        make_batch([1, 3], [-1, -3]), make_batch([0.5, 0], [0.5, 0]), elapsed
    )
    np.testing.assert_allclose(limited, [[0.5 + change, 1], [0.5 - change, -1]], rtol=1e-6)
    assert limited.dtype == np.float32


def test_only_bounds_apply_without_rate_limit():
    assert GUARDS.limit_actions(make_batch([3, -0.5]), make_batch([-1, 1]), 0).tolist() == [
        [1, -0.5]
    ]


def test_non_finite_output_latches():
    fault = Fault(ReasonCode.NETWORK, "the policy's output is not finite", latches=True)
    outputs = [make_batch([0, 0], [0, INF], [0, 0], [0, 0]), make_batch([0], [0], [0], [NAN])]
    assert find_output_faults(outputs) == {1: fault, 3: fault}


def test_bounds_check_covers_whole_buffer(tmp_path):
    inference = Bundle(analytic_bundle.write_bundle(tmp_path / "policy.onnx")).network.bind(
        analytic_bundle.SPEC, 2
    )
    bounds_check, float32_max = FastBoundsCheck(GUARDS, inference), np.finfo(np.float32).max
    upper_bounds = [[2, 4, 50, 50], [1, 1], [float32_max] * 2, [1, 1], [float32_max]]
    for array, bounds in zip([inference.inputs, *inference.outputs], upper_bounds, strict=True):
        for index in np.ndindex(array.shape):
            bound = float(bounds[index[1]])
            outside = INF if bound == float32_max else 1.001 * bound
            for value in (bound, -bound, outside, -outside, NAN):
                array[index] = value
                assert bounds_check.is_within_bounds() == (abs(value) == bound)
            array[index] = 0
