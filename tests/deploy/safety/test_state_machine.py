import math

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from safe_agent_deploy import UserError
from safe_agent_deploy.core.reason_codes import Fault, ReasonCode
from safe_agent_deploy.core.spec import RecoverySwitchSettings, Timing
from safe_agent_deploy.safety.recovery_switch import RecoverySwitch
from safe_agent_deploy.safety.state_machine import ArmingStateMachine
from support.analytic_bundle import SPEC

LOW_COST = {"speed": 0.0}
TRANSIENT_FAULT = Fault(ReasonCode.STALE, "old")
LATCHING_FAULT = Fault(ReasonCode.HARD_LIMIT, "far", True)


def make_state_machine(is_armed=True, max_silence=1.0, **options):
    switch = RecoverySwitch(SPEC, RecoverySwitchSettings({"speed": 3.0}, **options))
    machine = ArmingStateMachine(Timing(max_age=0.1, max_silence=max_silence, max_faults=2), switch)
    if is_armed:
        machine.arm(0.0)
    return machine


def test_starts_disarmed_and_reports_faults_without_latching():
    machine = make_state_machine(is_armed=False)
    assert machine.select_source(0, None, LOW_COST) == ("fallback", "disarmed: not armed yet")
    assert machine.select_source(0, LATCHING_FAULT, LOW_COST)[1].endswith("hard limit: far")
    assert machine.state == "disarmed"


@pytest.mark.parametrize(
    ("cost", "source"), [(3.0, "policy"), (3.01, "recovery"), (math.nan, "recovery")]
)
def test_cost_above_threshold_selects_recovery(cost, source):
    assert make_state_machine().select_source(0, None, {"speed": cost})[0] == source


def test_consecutive_faults_latch_after_max_faults():
    machine = make_state_machine()
    faults = [
        TRANSIENT_FAULT,
        TRANSIENT_FAULT,
        None,
        TRANSIENT_FAULT,
        TRANSIENT_FAULT,
        None,
        TRANSIENT_FAULT,
        TRANSIENT_FAULT,
        TRANSIENT_FAULT,
        None,
    ]
    sources = "".join(machine.select_source(0, fault, LOW_COST)[0][0] for fault in faults)
    assert (sources, machine.state) == ("ffpffpffff", "stopped")


def test_stop_keeps_first_reason_and_requires_reset():
    machine = make_state_machine()
    machine.select_source(0, LATCHING_FAULT, LOW_COST)
    machine.stop("later")
    machine.disarm("later")
    with pytest.raises(UserError, match="hard limit: far"):
        machine.arm(0)
    machine.reset()
    assert machine.select_source(0, None, LOW_COST)[0] == "fallback"
    machine.arm(0)
    assert machine.select_source(0, None, LOW_COST)[0] == "policy"


@pytest.mark.parametrize(
    ("times", "source"),
    [([9.9], "policy"), ([10.1], "fallback"), ([0, 1], "policy"), ([0, 1.1, 1.2], "fallback")],
)
def test_watchdog_timeout_disarms(times, source):
    machine = make_state_machine()
    assert [machine.select_source(now, None, LOW_COST)[0] for now in times][-1] == source


def test_first_observation_timeout_is_at_least_max_silence():
    assert make_state_machine(max_silence=30).select_source(30, None, LOW_COST)[0] == "policy"


def test_repeated_arm_does_not_feed_watchdog():
    machine = make_state_machine()
    machine.arm(10)
    assert machine.select_source(10.5, None, LOW_COST)[0] == "fallback"
    machine.arm(20)
    machine.arm(31)
    assert (machine.arming_count, machine.select_source(41, None, LOW_COST)[0]) == (3, "policy")


def test_arming_clears_fault_counts():
    machine = make_state_machine()
    for _ in range(2):
        machine.disarm("on request")
        assert machine.reason == "on request"
        machine.arm(0)
        assert [machine.select_source(0, TRANSIENT_FAULT, LOW_COST)[1] for _ in range(2)] == [
            "stale: old"
        ] * 2


def test_each_state_has_reason():
    machine = make_state_machine()
    assert (machine.reason, machine.select_source(0, TRANSIENT_FAULT, LOW_COST)) == (
        "",
        ("fallback", "stale: old"),
    )
    assert (
        machine.select_source(5, TRANSIENT_FAULT, LOW_COST)[1]
        == "disarmed: no observation before the watchdog timeout; stale: old"
    )
    machine.stop("on request")
    assert machine.select_source(5, TRANSIENT_FAULT, LOW_COST)[1] == "stopped: on request"
    machine.reset()
    assert machine.select_source(5, None, LOW_COST)[1] == "disarmed: reset"


def test_recovery_timeout_latches_and_arming_clears_it():
    machine = make_state_machine(recovery_timeout_steps=2, release_steps=5)
    sources = [machine.select_source(0, None, {"speed": 9})[0] for _ in range(3)]
    assert sources == ["recovery", "recovery", "fallback"]
    assert machine.state == "stopped" and machine.reason.startswith("recovery")
    machine.reset()
    machine.arm(0)
    assert machine.select_source(0, None, LOW_COST)[0] == "policy"


class RandomEvents(RuleBasedStateMachine):
    """The oracle is stateless: it derives each expected value from the event history."""

    def __init__(self):
        super().__init__()
        self.machine, self.now, self.history = make_state_machine(is_armed=False), 0.0, []

    def is_stopped(self):
        return "stop" in self.get_events_since("reset")

    def is_armed(self):
        return "arm" in self.get_events_since("stop", "reset", "disarm", "timeout")

    def get_events_since(self, *names):
        events = [name for name, _ in self.history]
        return events[max((i + 1 for i, name in enumerate(events) if name in names), default=0) :]

    def record_event(self, name):
        self.history.append((name, self.now))

    def check_timeout(self):
        if self.is_armed():
            name, event_time = [
                event for event in self.history if event[0] in ("arm", "valid", "fault")
            ][-1]
            if self.now - event_time > (10 if name == "arm" else 1):
                self.record_event("timeout")

    @rule(
        seconds=st.sampled_from([0.25, 0.5, 1, 1.25, 10, 10.25, -3]), checks_watchdog=st.booleans()
    )
    def advance_clock(self, seconds, checks_watchdog):
        self.now += seconds
        if checks_watchdog:
            self.machine.check_watchdog(self.now)
            self.check_timeout()

    @rule()
    def arm(self):
        self.check_timeout()
        if self.is_stopped():
            with pytest.raises(UserError, match="reset first"):
                self.machine.arm(self.now)
            return
        self.machine.arm(self.now)
        if not self.is_armed():
            self.record_event("arm")

    @rule(operation=st.sampled_from(["stop", "disarm", "reset", "reset"]))
    def apply_operation(self, operation):
        if operation == "reset":
            self.machine.reset()
        else:
            getattr(self.machine, operation)("on request")
        self.record_event(operation)

    @rule(
        faults=st.lists(
            st.sampled_from(
                [None, None, TRANSIENT_FAULT, TRANSIENT_FAULT, TRANSIENT_FAULT, LATCHING_FAULT]
            ),
            max_size=4,
        ),
        cost=st.sampled_from([0, 3, 3.5, math.nan]),
    )
    def observe(self, faults, cost):
        for fault in faults:
            self.check_timeout()
            expected = "fallback"
            if self.is_armed():
                self.record_event("fault" if fault else "valid")
                if fault is None:
                    expected = "policy" if cost <= 3 else "recovery"
                elif (
                    fault is LATCHING_FAULT
                    or self.get_events_since("arm", "valid").count("fault") > 2
                ):
                    self.record_event("stop")
            source, reason = self.machine.select_source(self.now, fault, {"speed": cost})
            assert source == expected and bool(reason) == (source != "policy")

    @invariant()
    def check_state(self):
        expected = "stopped" if self.is_stopped() else "armed" if self.is_armed() else "disarmed"
        assert self.machine.state == expected
        assert self.machine.arming_count == self.get_events_since().count("arm")


TestRandomEvents = RandomEvents.TestCase
TestRandomEvents.settings = settings(
    max_examples=100, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
