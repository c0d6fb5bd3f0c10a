import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safe_agent_deploy.core.reason_codes import Fault, ReasonCode
from safe_agent_deploy.core.spec import Constraint, RecoverySwitchSettings
from safe_agent_deploy.safety.recovery_switch import RecoverySwitch
from support import analytic_bundle

NAN = math.nan


def make_switch(spec=analytic_bundle.SPEC, **settings):
    """The spec has budgets of 10 for speed and 5 for tilt, over 10 steps."""
    return RecoverySwitch(spec, RecoverySwitchSettings(**{"thresholds": {"speed": 4.0}} | settings))


def select_sources(switch, speeds):
    return "".join(switch.select_source({"speed": speed, "tilt": 0.0})[0][0] for speed in speeds)


def find_threshold(switch):
    """Find the speed threshold by bisection on the selected source."""
    low, high = -1.0, 100.0
    for _ in range(60):
        middle = (low + high) / 2
        switch.restart()
        low, high = (middle, high) if select_sources(switch, [middle]) == "p" else (low, middle)
    return round(low, 9)


def test_defaults_never_intervene():
    switch = RecoverySwitch(analytic_bundle.SPEC, RecoverySwitchSettings())
    assert switch.select_source({"speed": NAN}) == ("policy", "") and not switch.check_novelty(1e30)


def test_no_hysteresis_by_default():
    assert select_sources(make_switch(), [4, 4.1, 4, NAN, 0]) == "prprp"


def test_release_requires_consecutive_low_cost_steps():
    switch = make_switch(release_fraction=0.5, release_steps=3)
    assert select_sources(switch, [3, 5, 2, 2, 2.1, 2, 2, 5, 0, 0, 2, 3, 3]) == "prrrrrrrrrppp"


def test_release_requires_all_constraints_and_reason_names_trigger():
    switch = make_switch(thresholds={"speed": 4.0, "tilt": 1.0}, release_fraction=0.5)
    above = ("recovery", "tilt: predicted cost 1.23 is above 1")
    assert switch.select_source({"speed": 0, "tilt": 1.2345}) == above
    waiting = ("recovery", "tilt: waiting for the predicted cost to stay low")
    assert switch.select_source({"speed": 3, "tilt": 0}) == waiting
    assert switch.select_source({"speed": 0, "tilt": 0.6}) == waiting
    assert switch.select_source({"speed": 2, "tilt": 0.5}) == ("policy", "")


def test_recovery_timeout_requests_stop():
    switch = make_switch(recovery_timeout_steps=2)
    assert select_sources(switch, [5, 5, 0, 5, 5]) == "rrprr"
    reason = "recovery: timed out after 2 steps (speed: predicted cost 5 is above 4)"
    assert switch.select_source({"speed": 5}) == ("fallback", reason)
    switch.restart()
    assert select_sources(switch, [5, 5, 5]) == "rrf"


def test_restart_ends_recovery_and_keeps_budget():
    switch = make_switch(release_steps=5)
    switch.add_costs([3, NAN])
    assert select_sources(switch, [5, 0]) == "rr"
    switch.restart()
    assert select_sources(switch, [0]) == "p" and switch.spent_costs == {"speed": 3}


def test_novelty_fault_does_not_latch():
    switch = make_switch(max_novelty=3.0)
    assert switch.check_novelty(3.0) is None and switch.check_novelty(NAN)
    fault = Fault(ReasonCode.UNFAMILIAR, "novelty 3.14 exceeds max_novelty 3")
    assert switch.check_novelty(3.14159) == fault and str(fault).startswith("unfamiliar: novelty")


@given(st.lists(st.tuples(*[st.sampled_from([0, 0.1, 1, 7, -1, NAN])] * 2), max_size=40))
def test_spent_is_sum_over_window(reports):
    switch = make_switch()
    for report in reports:
        switch.add_costs(report)
    columns = {"speed": [row[0] for row in reports], "tilt": [row[1] for row in reports]}
    valid_costs = {name: [cost for cost in costs if cost >= 0] for name, costs in columns.items()}
    expected = {name: sum(costs[-10:]) for name, costs in valid_costs.items() if costs}
    assert switch.spent_costs == pytest.approx(expected, abs=1e-9)
    assert all(total >= 0 for total in switch.spent_costs.values())


@pytest.mark.parametrize(
    ("spent", "expected"), [(0, 4), (2.5, 2.6875), (5, 1.75), (10, 1), (30, 1)]
)
def test_threshold_decreases_with_remaining_budget(spent, expected):
    switch = make_switch(min_thresholds={"speed": 1.0})
    switch.add_costs([spent, 100])
    assert find_threshold(switch) == expected


@pytest.mark.parametrize("minimums", [{}, {"speed": 9.0}])
def test_costs_never_raise_threshold(minimums):
    switch = make_switch(min_thresholds=minimums)
    switch.add_costs([5, NAN])
    assert find_threshold(switch) == 4


@pytest.mark.parametrize(("budget", "capped_cost"), [(0, 1e6), (10, 1e7)])
def test_infinite_cost_is_capped_and_expires(budget, capped_cost):
    switch = make_switch(
        analytic_bundle.make_spec(constraints=(Constraint("speed", budget),)),
        min_thresholds={"speed": 1.0},
    )
    switch.add_costs([math.inf])
    assert (switch.spent_costs, find_threshold(switch)) == ({"speed": capped_cost}, 1)
    for _ in range(10):
        switch.add_costs([0])
    assert (switch.spent_costs, find_threshold(switch)) == ({"speed": 0}, 4)


def test_cost_count_must_match_constraints():
    with pytest.raises(ValueError):
        make_switch().add_costs([1.0])


def test_no_rounding_residue_after_window():
    switch = make_switch(
        analytic_bundle.make_spec(constraints=(Constraint("speed", 0),)),
        min_thresholds={"speed": 1.0},
    )
    for cost in [0.1, 0.2, *[0] * 9]:
        switch.add_costs([cost])
    assert find_threshold(switch) == 1
    switch.add_costs([0])
    assert (switch.spent_costs, find_threshold(switch)) == ({"speed": 0}, 4)
