import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safe_agent_deploy import Controller, NoValidPositionError, UserError
from safe_agent_deploy.safety.fallback import Fallback
from safe_agent_deploy.safety.guards import Guards
from support.helpers import SLIDER, create_env, write_bundle

# The arm observes shoulder and elbow positions, then velocities; it commands elbow, shoulder.
VALID_OBSERVATION = np.array([0.2, 0.5, 0.0, 0.0], np.float32)
HOLD_ACTION = pytest.approx([0.5, 0.2])


@pytest.fixture
def armed_controller(arm_bundle):
    controller = Controller(arm_bundle)
    controller.arm()
    return controller


def test_holds_until_armed_then_ramps_to_policy(tmp_path):
    policy = write_bundle(tmp_path / "arm.onnx")
    expected, controller = policy.act(VALID_OBSERVATION[None])[0], Controller(tmp_path / "arm.onnx")
    assert abs(expected[0] - 0.5) > 0.2
    first = controller.act(VALID_OBSERVATION)
    assert (first.source, first.action.tolist()) == ("fallback", HOLD_ACTION)
    controller.arm()
    # The encoders' last bit alternates, so the readings are not frozen.
    readings = [VALID_OBSERVATION + 1e-7 * (index % 2) for index in range(20)]
    actions = np.array([first.action, *(controller.act(row, elapsed=9).action for row in readings)])
    assert np.abs(np.diff(actions[:, 0])).max() == pytest.approx(5 * 0.02, rel=1e-4)
    np.testing.assert_allclose(actions[-1], expected, atol=1e-5)


def test_hold_keeps_stop_position_despite_drift(armed_controller):
    armed_controller.act(VALID_OBSERVATION * 0.9)
    armed_controller.stop()
    for drift in (0, 0.1, 0.2, np.nan):
        assert armed_controller.act(VALID_OBSERVATION + drift).action.tolist() == HOLD_ACTION
    with pytest.raises(UserError, match="reset first"):
        armed_controller.arm()
    armed_controller.reset()
    assert armed_controller.state == "disarmed"


def test_fast_calls_respect_rate_limit(armed_controller):
    start_time, first_action = time.monotonic(), armed_controller.act(VALID_OBSERVATION).action[0]
    last_action = [armed_controller.act(VALID_OBSERVATION) for _ in range(8)][-1].action[0]
    assert 0 < abs(last_action - first_action) <= 5 * (time.monotonic() - start_time)


def test_hold_ignores_glitch(armed_controller):
    armed_controller.act(VALID_OBSERVATION)
    assert armed_controller.act([3.0, 0.5, 0, 0]).action.tolist() == HOLD_ACTION
    assert armed_controller.act(VALID_OBSERVATION).action.tolist() == HOLD_ACTION


def test_reset_recaptures_hold_position(armed_controller):
    armed_controller.stop()
    armed_controller.act(-VALID_OBSERVATION)
    armed_controller.reset()
    assert armed_controller.act([np.nan] * 4).action.tolist() == pytest.approx([-0.5, -0.2])
    assert armed_controller.act([0.85, 0.5, np.nan, np.nan]).action.tolist() == pytest.approx(
        [0.5, 0.85]
    )


def test_hold_rejects_stale_position(armed_controller):
    with pytest.raises(NoValidPositionError, match="stale"):
        armed_controller.act(VALID_OBSERVATION, age=1)
    armed_controller.stop()
    assert armed_controller.act(VALID_OBSERVATION / 2).action.tolist() == pytest.approx([0.25, 0.1])


def test_hold_uses_valid_channel_of_malformed_observation(armed_controller):
    assert (
        armed_controller.act({"position": [0.2, 0.5], "velocty": [0, 0]}).action.tolist()
        == HOLD_ACTION
    )


def test_damping_ignores_stale_reading():
    spec = create_env(
        SLIDER, safety__fallback={"kind": "damp", "channel": "velocity", "gain": 50}
    ).spec
    fallback = Fallback(spec, Guards(spec))
    assert [fallback.compute_action(np.float32([2]), age).item() for age in (0, 60)] == [-0.5, 0]


def test_mutating_command_does_not_affect_rate_limit(armed_controller):
    first = armed_controller.act(VALID_OBSERVATION).action
    elbow, first[0] = float(first[0]), 2.0
    assert abs(armed_controller.act(VALID_OBSERVATION).action[0] - elbow) <= 0.1001


def test_named_channels_equal_flat_array(arm_bundle, armed_controller):
    other = Controller(arm_bundle)
    other.arm()
    named = other.act({"velocity": [0, 0], "position": (0.2, 0.5)})
    assert (
        named.source == "policy"
        and named.action.tolist() == armed_controller.act(VALID_OBSERVATION).action.tolist()
    )


@pytest.mark.parametrize(
    ("observation", "age", "reason"),
    [
        ([np.nan, 0.5, 0, 0], 0, "not finite: position.shoulder is nan"),
        ([0.2, 0.5, np.inf, 0], 0, "not finite: velocity.shoulder is inf"),
        ([0.2, 57.0, 0, 0], 0, "implausible: position.elbow is 57, outside [-4, 4]"),
        (VALID_OBSERVATION, 0.05, "stale"),
        (VALID_OBSERVATION, np.nan, "stale"),
        (VALID_OBSERVATION, None, "age and elapsed must each be one number"),
        (np.ma.array(VALID_OBSERVATION, mask=True), 0, "not finite"),
        (
            [0.2, 0.5, 0],
            0,
            "has 3 values, expected 4 in a flat array; the channels are position (2)",
        ),
        (VALID_OBSERVATION.reshape(2, 2), 0, "the shape (2, 2)"),
        ({"position": [0.2, 0.5]}, 0, "'velocity' is missing"),
        ({"position": [0.2, 0.5], "velocty": [0, 0]}, 0, "did you mean 'velocity'"),
        (["0.2", "0.5", "0", "0"], 0, "not an array of real numbers"),
        (None, 0, "not an array of real numbers"),
    ],
)
def test_invalid_observation_gives_fallback_and_reason(armed_controller, observation, age, reason):
    armed_controller.act(VALID_OBSERVATION)
    command = armed_controller.act(observation, age)
    assert (command.source, command.action.tolist()) == ("fallback", HOLD_ACTION)
    assert reason in command.reason
    assert armed_controller.act(VALID_OBSERVATION).source == "policy"


def test_hard_limit_latches_immediately(armed_controller):
    command = armed_controller.act([0.81, 0.5, 0, 0])
    assert "hard limit: reach: position.shoulder is 0.81" in command.reason
    assert (armed_controller.act(VALID_OBSERVATION).source, armed_controller.state) == (
        "fallback",
        "stopped",
    )


def test_recovery_reason_names_constraint(tmp_path):
    write_bundle(tmp_path / "arm.onnx", thresholds={"shoulder": 1e9, "elbow": -1e9})
    controller = Controller(tmp_path / "arm.onnx")
    controller.arm()
    command = controller.act(VALID_OBSERVATION)
    assert command.source == "recovery" and command.reason.startswith("elbow: predicted cost")
    assert list(command.predicted_costs) == ["shoulder", "elbow"]


@pytest.mark.filterwarnings("ignore:overflow")
@given(st.lists(st.lists(st.floats() | st.floats(-1, 1), min_size=3, max_size=5), max_size=8))
def test_commands_are_finite_and_within_bounds(arm_bundle, observations):
    controller = Controller(arm_bundle)
    controller.arm()
    for observation in [VALID_OBSERVATION, *observations]:
        command = controller.act(observation)
        elbow, shoulder = command.action.tolist()
        if command.source == "fallback":
            assert -4 <= elbow <= 4 and -4 <= shoulder <= 4
        else:
            assert -0.3 <= elbow <= 2.1 and -1 <= shoulder <= 1
