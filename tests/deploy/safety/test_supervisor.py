"""`Supervisor.step` against the closed-form outputs of the analytic bundle."""

import math

import numpy as np
import pytest

from safe_agent_deploy import UserError
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.reason_codes import Fault, ReasonCode, parse_reason
from safe_agent_deploy.core.spec import Actuator, HistorySpec, RecoverySwitchSettings, Timing
from safe_agent_deploy.safety.supervisor import Supervisor
from support import analytic_bundle

VALID, HIGH_COST, BEYOND_LIMIT = [0.4, -0.8, 1, 2], [0.4, -0.8, 4, 2], [3, 0, 1, 2]
POLICY, RECOVERY, DAMPED = [-0.4, 0.2], [0.2, -0.1], [-0.2, -0.1]
RATE_LIMITED = (Actuator("right", -1, 1, 5), Actuator("left", -1, 1))


@pytest.fixture
def make_supervisor(tmp_path):
    def make(num_envs=1, settings=analytic_bundle.SWITCH_SETTINGS, blend=0.0, **changes):
        bundle = Bundle(
            analytic_bundle.write_bundle(
                tmp_path / "policy.onnx", recovery_switch=settings, **changes
            )
        )
        supervisor = Supervisor(bundle.network, bundle.spec, [settings] * num_envs, blend)
        for state_machine in supervisor.state_machines:
            state_machine.arm(0)
        return supervisor

    return make


def step(supervisor, *rows, now=0, elapsed=0.02, **options):
    return supervisor.step(np.array(rows, np.float32), now, elapsed, **options)


def step_actions(supervisor, *rows, **options):
    actions = np.array([command.action for command in step(supervisor, *rows, **options)])
    assert actions.dtype == np.float32
    return pytest.approx(actions.ravel().tolist(), abs=1e-6)


def test_robots_in_batch_are_independent(make_supervisor):
    supervisor = make_supervisor(4)
    commands = step(supervisor, VALID, HIGH_COST, BEYOND_LIMIT, [math.nan, 0, 1, 2])
    assert [command.source for command in commands] == [
        "policy",
        "recovery",
        "fallback",
        "fallback",
    ]
    assert [parse_reason(command.reason).prefix for command in commands] == [
        *("", "speed", "stopped", "not finite")
    ]
    assert commands[1].predicted_costs == {"speed": 4, "tilt": 2}
    assert step_actions(supervisor, HIGH_COST, VALID, VALID, VALID) == [
        *RECOVERY,
        *POLICY,
        *DAMPED,
        *POLICY,
    ]
    assert commands[0].action.tolist() == pytest.approx(POLICY)


def test_no_constraints_gives_no_predictions(make_supervisor):
    (command,) = step(make_supervisor(settings=RecoverySwitchSettings(), constraints=()), VALID)
    assert (command.action.tolist(), command.predicted_costs) == (pytest.approx(POLICY), {})


def test_stale_or_malformed_observation_selects_fallback(make_supervisor):
    assert step(make_supervisor(), VALID, age=1)[0].reason.startswith("stale")
    assert step_actions(make_supervisor(), VALID, age=1) == analytic_bundle.DEFAULT_ACTION
    commands = step(
        make_supervisor(3),
        VALID,
        [0, 9, 0, 0],
        BEYOND_LIMIT,
        fault=Fault(ReasonCode.MALFORMED, "size"),
    )
    assert [command.reason[:15] for command in commands] == [
        *["malformed: size"] * 2,
        "stopped: hard l",
    ]


def test_unfamiliar_observation_selects_fallback(make_supervisor):
    commands = step(make_supervisor(2, RecoverySwitchSettings(max_novelty=1)), VALID, [1, 1, 0, 0])
    assert [parse_reason(command.reason).prefix for command in commands] == ["", "unfamiliar"]


def test_watchdog_timeout_disarms(make_supervisor):
    assert "watchdog timeout" in step(make_supervisor(), VALID, now=31)[0].reason


def test_inference_error_latches_stop(make_supervisor):
    supervisor = make_supervisor()
    step(supervisor, VALID)
    supervisor.inference._binding.clear_binding_inputs()
    assert step(supervisor, VALID)[0].reason.startswith("stopped: network")


def test_network_output_is_clipped_to_bounds(make_supervisor):
    narrow_actuators = Actuator("right", -0.3, 0.1), Actuator("left", -1, 1)
    assert step_actions(make_supervisor(2, actuators=narrow_actuators), VALID, HIGH_COST) == [
        -0.3,
        0.2,
        0.1,
        -0.1,
    ]


def test_rate_limit_starts_from_fallback_and_exempts_it(make_supervisor):
    supervisor = make_supervisor(actuators=RATE_LIMITED)
    assert step_actions(supervisor, VALID, elapsed=0.01) == [-0.25, 0.2]
    step(supervisor, VALID)[0].action[:] = 1
    assert step_actions(supervisor, HIGH_COST) == [-0.25, -0.1]
    assert step_actions(supervisor, [3, 0, 0, -9]) == [0.9, 0]


def test_stale_first_reading_is_not_rate_limit_origin(make_supervisor):
    supervisor = make_supervisor(memory=HistorySpec(previous_action=True))
    step(supervisor, VALID, age=1)
    assert supervisor.inference.inputs[0, 4:].tolist() == analytic_bundle.DEFAULT_ACTION


def test_hold_keeps_last_policy_position_until_reset(make_supervisor):
    supervisor = make_supervisor(fallback=analytic_bundle.HOLD_FALLBACK)
    step(supervisor, [0, 0, 0, 0])
    step(supervisor, VALID)
    assert step_actions(supervisor, BEYOND_LIMIT) == [-0.8, 0.4]
    supervisor.reset()
    assert step_actions(supervisor, [0.1, 0.2, 0, 0]) == [0.2, 0.1]
    assert supervisor.state_machines[0].state == "disarmed"


def test_costs_are_charged_per_robot(make_supervisor):
    supervisor = make_supervisor(2)
    step(supervisor, VALID, VALID, costs=[[1, math.nan], [2, 3]])
    spent = [
        state_machine.recovery_switch.spent_costs for state_machine in supervisor.state_machines
    ]
    assert spent == [{"speed": 1}, {"speed": 2, "tilt": 3}]


def test_fault_or_gap_clears_history(make_supervisor):
    supervisor = make_supervisor(2, memory=HistorySpec(indices=(3,), steps=1))

    def step_history(first, second, **options):
        step(supervisor, [0, 0, 0, first], [0, 0, 0, second], **options)
        return supervisor.inference.inputs[:, 4].tolist()

    assert [step_history(1, 2), step_history(3, 99), step_history(5, 6)] == [[1, 2], [1, 2], [3, 6]]
    assert [step_history(7, 8, elapsed=30), step_history(9, 1, elapsed=31)] == [[5, 6], [9, 1]]


def interpolate(fraction, start=DAMPED, end=POLICY):
    return [low + fraction * (high - low) for low, high in zip(start, end, strict=True)]


def test_blend_restarts_on_each_arming(make_supervisor):
    supervisor = make_supervisor(blend=0.08)
    for _ in range(2):
        for elapsed, fraction in [(0.02, 0.25), (0.01, 0.375), (0, 0.375), (-1, 0.375), (9, 0.625)]:
            assert step_actions(supervisor, VALID, elapsed=elapsed) == interpolate(fraction)
        assert step_actions(supervisor, HIGH_COST) == interpolate(0.875, end=RECOVERY)
        assert [step_actions(supervisor, VALID) for _ in range(5)] == [POLICY] * 5
        supervisor.reset()
        assert step_actions(supervisor, VALID) == DAMPED
        supervisor.state_machines[0].arm(0)


def test_blend_pauses_during_faults_and_exempts_fallback(make_supervisor):
    supervisor = make_supervisor(blend=0.08)
    step(supervisor, VALID)
    assert step_actions(supervisor, VALID, age=1) == analytic_bundle.DEFAULT_ACTION
    assert step_actions(supervisor, VALID) == interpolate(0.5)


def test_blend_is_clipped_to_bounds(make_supervisor):
    supervisor = make_supervisor(blend=60)
    supervisor.applied_actions = np.float32([[5, -5]])
    assert step_actions(supervisor, VALID) == [1, -1]


@pytest.mark.parametrize("seconds", [-0.1, 60.5, math.nan])
def test_invalid_blend_duration_is_rejected(make_supervisor, seconds):
    with pytest.raises(UserError, match="blend must be from 0 to 60"):
        make_supervisor(blend=seconds)


@pytest.mark.parametrize("max_faults", [0, 3])
def test_hold_ignores_unfamiliar_reading(make_supervisor, max_faults):
    timing = Timing(0.04, 30, max_faults)
    supervisor = make_supervisor(
        settings=RecoverySwitchSettings(max_novelty=1),
        fallback=analytic_bundle.HOLD_FALLBACK,
        timing=timing,
    )
    step(supervisor, VALID)
    assert step_actions(supervisor, [0.9, 0.9, 0, 0]) == [-0.8, 0.4]
