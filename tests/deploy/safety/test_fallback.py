import math

import numpy as np
import pytest

from safe_agent_deploy.core.spec import FallbackSpec
from safe_agent_deploy.safety.fallback import Fallback, compute_fallback_actions
from safe_agent_deploy.safety.guards import Guards
from support import analytic_bundle

GUARDS, NAN, STALE_AGE = Guards(analytic_bundle.SPEC), math.nan, 1.0


def make_observation(left, right):
    return np.array([left, right, 0, 0], np.float32)


def get_action(fallback, observation, age=0.0):
    """Return the fallback's action in the order left, right."""
    return pytest.approx(fallback.compute_action(observation, age).tolist()[::-1], nan_ok=True)


@pytest.fixture
def hold():
    return Fallback(analytic_bundle.make_spec(fallback=analytic_bundle.HOLD_FALLBACK), GUARDS)


def test_constant_is_clipped_and_needs_no_reading():
    constant = FallbackSpec("constant", (0.5, -3))
    actions = compute_fallback_actions(constant, GUARDS, np.full((3, 4), NAN))
    assert (actions.tolist(), actions.dtype) == ([[0.5, -1]] * 3, np.float32)
    for age in (0, STALE_AGE):
        action = Fallback(analytic_bundle.make_spec(fallback=constant), GUARDS).compute_action(
            make_observation(0, 0), age
        )
        assert (action.tolist(), action.dtype) == ([0.5, -1], np.float32)


@pytest.mark.parametrize(
    ("velocities", "age", "expected"),
    [
        ([1, -2], 0, [0.2, -0.1]),
        ([50, -50], 0, [1, -1]),
        ([51, 2], 0, [-0.2, -0.25]),
        ([1, -51], 0, [0.25, -0.1]),
        ([1, NAN], 0, [0.25, -0.1]),
        ([1, 2], STALE_AGE, analytic_bundle.DEFAULT_ACTION),
    ],
)
def test_damping_uses_only_valid_velocities(velocities, age, expected):
    damp = Fallback(analytic_bundle.SPEC, GUARDS)
    for _ in range(2):
        action = damp.compute_action(np.float32([0, 0, *velocities]), age)
        assert (action.tolist(), action.dtype) == (pytest.approx(expected), np.float32)
        action[:] = 9


def test_hold_keeps_first_valid_reading(hold):
    assert get_action(hold, make_observation(NAN, NAN)) == [NAN, NAN]
    assert get_action(hold, make_observation(0.3, NAN), STALE_AGE) == [NAN, NAN]
    assert get_action(hold, make_observation(0.1, NAN)) == [0.1, NAN]
    assert get_action(hold, make_observation(0.9, 0.2)) == [0.1, 0.2]
    assert get_action(hold, make_observation(0.1, 0.9)) == [0.1, 0.2]


@pytest.mark.parametrize(
    ("observation", "age", "expected"),
    [
        (make_observation(0.3, 0.4), 0, [0.3, 0.4]),
        (make_observation(3, 0.4), 0, [0.1, 0.2]),
        (make_observation(0.3, 0.4), 1, [0.1, 0.2]),
    ],
)
def test_hold_starts_at_last_position_unless_outlier(hold, observation, age, expected):
    hold.compute_action(make_observation(-1, -1), 0)
    hold.record_policy_step(make_observation(0.1, 0.2), np.zeros(2, np.float32))
    assert get_action(hold, observation, age) == expected
    assert get_action(hold, make_observation(0.9, 0.9)) == expected


def test_hold_anew_waits_for_valid_position(hold):
    hold.record_policy_step(make_observation(0.1, 0.2), np.zeros(2, np.float32))
    hold.hold_anew()
    assert get_action(hold, make_observation(NAN, 0.5)) == [0.1, 0.5]
    hold.hold_anew()
    assert get_action(hold, make_observation(0.7, NAN)) == [0.7, 0.5]
