"""`hold` and the first command after arming, through `Controller` and through a real node."""

import math
from collections import deque
from contextlib import contextmanager

import numpy as np
import pytest

import safe_agent_deploy
from safe_agent_deploy import Client, Controller, UserError
from safe_agent_deploy.core.spec import (
    Actuator,
    Channel,
    FallbackSpec,
    HistorySpec,
    RecoverySwitchSettings,
)
from safe_agent_deploy.node.spawn import spawn_node
from support import analytic_bundle

PERIOD, MAX_RATE = analytic_bundle.SPEC.period, 2.0
ARM_OPTIONS = {
    "channels": (
        Channel("position", analytic_bundle.SIDES, "rad", ((-7, 7), (-7, 7))),
        analytic_bundle.SPEC.channels[1],
    ),
    "actuators": (Actuator("right", -1, 1, MAX_RATE), Actuator("left", -1, 1, MAX_RATE)),
    "fallback": analytic_bundle.HOLD_FALLBACK,
    "hard_limits": (),
    "recovery_switch": RecoverySwitchSettings(),
}
INVALID_OBSERVATIONS = {
    "nan": ([math.nan] * 4, 0),
    "wrong size": ([0.3, 0.4, 0], 0),
    "implausible": ([57, 57, 0, 0], 0),
    "stale": ([0.3, 0.4, 0, 0], 1),
    "all zero": ([0, 0, 0, 0], 0),
}


@contextmanager
def connect(interface, bundle):
    if interface == "controller":
        yield Controller(bundle)
    else:
        with spawn_node(bundle) as node, Client(node.endpoint, 30) as client:
            yield client


@pytest.fixture
def make_controller(tmp_path):
    return lambda **changes: Controller(
        analytic_bundle.write_bundle(tmp_path / "arm.onnx", **ARM_OPTIONS | changes)
    )


def get_action(robot, position, elapsed=PERIOD):
    """The action for joints at `position`, both in the order left, right."""
    return robot.act([*position, 0, 0], elapsed=elapsed).action[::-1]


@pytest.mark.parametrize("interface", ["controller", "client"])
@pytest.mark.parametrize("is_armed", [False, True])
def test_no_command_before_the_first_valid_position(tmp_path, interface, is_armed):
    with connect(
        interface, analytic_bundle.write_bundle(tmp_path / "arm.onnx", **ARM_OPTIONS)
    ) as robot:
        if is_armed:
            robot.arm()
        for observation, age in INVALID_OBSERVATIONS.values():
            with pytest.raises(safe_agent_deploy.NoValidPositionError, match="right, left"):
                robot.act(observation, age)
        assert get_action(robot, [1.8, -0.7]) == pytest.approx([1.8, -0.7])


def test_zero_positions_require_confirmation(make_controller):
    robot = make_controller(fallback=FallbackSpec("hold", (0, 0), (1, 0), (1, 1)))
    with pytest.raises(UserError, match="exactly 0"):
        get_action(robot, [0, 0])
    robot.arm()
    assert [robot.act([0, 0, 0, 0]).source for _ in range(50)] == ["policy"] * 50

    robot = make_controller()
    robot.hold_anew()
    assert get_action(robot, [0, 0]).tolist() == [0, 0]

    robot = make_controller()
    robot.arm()
    get_action(robot, [0.8, 0.5])
    for _ in range(50):
        assert get_action(robot, [0, 0]) == pytest.approx([0.8, 0.5])
    assert robot.state == "stopped"


def test_wrapped_angle_does_not_move_target(make_controller):
    robot = make_controller()
    readings = [3.1415, -3.1415, -3.1415, 3.1415] * 20
    assert {get_action(robot, [angle, 0.5]).item(0) for angle in readings} == {np.float32(3.1415)}
    assert get_action(make_controller(), [-3.13, 1.8]) == pytest.approx([-3.13, 1.8])


def test_arming_outside_the_action_range_stops_without_motion(make_controller):
    robot = make_controller()
    robot.arm()
    command = robot.act([1.8, 0.5, 0, 0])
    assert command.reason.startswith("stopped: out of range: left is at 1.8")
    assert command.action == pytest.approx([0.5, 1.8])


@pytest.mark.parametrize("speed", [0.05, 1.0, 1000.0])
@pytest.mark.parametrize("wait_steps", [0, 30])
def test_hold_follows_arm_moved_while_disarmed(make_controller, speed, wait_steps):
    robot, start, end = make_controller(), np.array([0.2, 0.5]), np.array([0.9, 0.2])
    path = np.linspace(start, end, 1 + math.ceil(0.7 / speed / PERIOD))
    for position in [*[start] * wait_steps, *path, *[end] * (30 if speed >= 1 else 250)]:
        action = get_action(robot, position)
    assert action == pytest.approx(end, abs=0.021)


def test_hold_error_is_bounded_by_max_error(make_controller):
    actuators = tuple(Actuator(name, -1, 1, max_error=0.15) for name in ("right", "left"))
    robot = make_controller(actuators=actuators)
    for angle in np.arange(0.1, 2, 0.02):
        assert abs(get_action(robot, [angle, 0.5])[0] - angle) <= 0.15 + 0.021


class LoadedArm:
    """Second-order servos that rest `sag` below their commands, with delay and encoder noise."""

    def __init__(self, sag, frequency, damping_ratio, delay_steps, noise):
        self.sag, self.position, self._velocity = sag, np.array([0.6, 0.4]), np.zeros(2)
        self._frequency, self._damping_ratio, self._noise = frequency, damping_ratio, noise
        self._commands = deque([self.position + sag] * delay_steps)
        self._rng = np.random.default_rng(0)

    def run(self, robot, steps, reset_interval=None):
        for index in range(steps):
            if reset_interval and index % reset_interval == 0:
                robot.reset()
            reading = self.position + self._rng.normal(0, self._noise, 2)
            self._commands.append(get_action(robot, reading))
            equilibrium = self._commands.popleft() - self.sag
            for _ in range(10):
                stiffness_term = self._frequency**2 * (equilibrium - self.position)
                damping = 2 * self._damping_ratio * self._frequency
                self._velocity = (self._velocity + stiffness_term * PERIOD / 10) / (
                    1 + damping * PERIOD / 10
                )
                self.position = self.position + self._velocity * PERIOD / 10


@pytest.mark.parametrize("sag", [0.015, 0.05, 0.3])
@pytest.mark.parametrize(("frequency", "damping_ratio"), [(200, 1), (15, 0.2), (10, 3)])
@pytest.mark.parametrize(("delay_steps", "noise"), [(0, 0), (2, 0.001)])
@pytest.mark.parametrize("reset_interval", [None, 7])
def test_loaded_arm_sags_only_once(
    make_controller, sag, frequency, damping_ratio, delay_steps, noise, reset_interval
):
    robot, arm = make_controller(), LoadedArm(sag, frequency, damping_ratio, delay_steps, noise)
    arm.run(robot, 500, reset_interval)
    assert arm.position == pytest.approx([0.6 - sag, 0.4 - sag], abs=0.005)
    arm.sag += 0.08
    arm.run(robot, 500, reset_interval)
    assert arm.position == pytest.approx([0.52 - sag, 0.32 - sag], abs=0.005)


def test_gripper_keeps_its_last_command_through_stop_reset_and_arming(make_controller):
    gripper = Actuator("right", -1, 1, MAX_RATE, is_gripper=True)
    robot = make_controller(actuators=(gripper, ARM_OPTIONS["actuators"][1]), gain=-1.0)
    assert get_action(robot, [0.2, 0.3]) == pytest.approx([0.2, 0.3])
    robot.arm()
    for index in range(30):
        # An object keeps the gripper at 0.3 while its command closes to -0.3.
        grip = get_action(robot, [0.2 + 1e-4 * index, 0.3])[1]
    assert grip == pytest.approx(-0.3)
    for operation in (robot.stop, robot.reset, robot.hold_anew, robot.arm):
        operation()
        assert get_action(robot, [0.2, 0.3])[1] == grip


@pytest.mark.parametrize("interface", ["controller", "client"])
def test_history_and_previous_action_restart_on_arming(tmp_path, interface):
    memory = HistorySpec(previous_action=True, indices=(0, 1), steps=2)
    changes = ARM_OPTIONS | {
        "memory": memory,
        "actuators": analytic_bundle.SPEC.actuators,
        "gain": 0.1,
    }
    with connect(
        interface, analytic_bundle.write_bundle(tmp_path / "arm.onnx", **changes)
    ) as robot:
        robot.arm()
        get_action(robot, [-0.9, -0.6])
        robot.stop()
        robot.reset()
        robot.arm()
        # The previous action and both history steps each add 0.1 · (0.4 + 0.7).
        assert get_action(robot, [0.4, 0.7]) == pytest.approx([0.04 + 0.33, 0.07 + 0.33])


@pytest.mark.parametrize("interface", ["controller", "client"])
def test_commands_are_continuous_over_random_operations(tmp_path, interface):
    """The servos follow each command at once, unless the arm is being moved while disarmed."""
    rng, check_counts = np.random.default_rng(7), {"hold": 0, "first": 0}
    with connect(
        interface, analytic_bundle.write_bundle(tmp_path / "arm.onnx", **ARM_OPTIONS, gain=-0.9)
    ) as robot:
        position, state, is_first = np.array([0.3, -0.6]), "disarmed", False
        get_action(robot, position)
        for _ in range(1500):
            operation = rng.choice(["read"] * 6 + ["fault", "stop", "reset", "arm", "arm", "move"])
            if operation in ("stop", "reset"):
                getattr(robot, operation)()
                state = "stopped" if operation == "stop" else "disarmed"
            elif operation == "arm" and state == "disarmed":
                robot.arm()
                state, is_first = "armed", True
            elif operation == "move" and state != "armed":
                position = rng.uniform(0.15, 0.9, 2) * rng.choice([-1, 1], 2)
                command = robot.act([*position, 0, 0], elapsed=1.0)
                assert command.action[::-1] == pytest.approx(position, abs=0.1)
                for _ in range(80):
                    action = get_action(robot, position)
                assert action == pytest.approx(position, abs=0.1)
                position = action
            elif operation == "fault":
                observation, age = INVALID_OBSERVATIONS[rng.choice(list(INVALID_OBSERVATIONS)[:4])]
                command = robot.act(observation, age, PERIOD)
                assert command.action[::-1] == pytest.approx(position, abs=MAX_RATE * PERIOD + 1e-6)
                position = command.action[::-1]
                state = "stopped" if command.reason.startswith("stopped") else state
            elif operation == "read":
                command = robot.act([*position, 0, 0], elapsed=PERIOD)
                change = np.abs(command.action[::-1] - position).max()
                if command.source == "fallback":
                    assert change < 1e-6
                    check_counts["hold"] += 1
                else:
                    assert change <= MAX_RATE * PERIOD + 1e-6
                    check_counts["first"] += is_first
                    is_first = False
                position = command.action[::-1]
    assert check_counts["hold"] > 100 and check_counts["first"] > 20


@pytest.mark.parametrize("interface", ["controller", "client"])
def test_first_command_starts_from_measured_position(tmp_path, interface):
    rng = np.random.default_rng(3)
    with connect(
        interface, analytic_bundle.write_bundle(tmp_path / "arm.onnx", **ARM_OPTIONS, gain=-0.9)
    ) as robot:
        for _ in range(40):
            for _ in range(rng.integers(3)):
                get_action(robot, rng.uniform(-1, 1, 2))
            robot.reset()
            robot.arm()
            position = rng.uniform(-1, 1, 2)
            command = robot.act([*position, 0, 0], elapsed=PERIOD)
            assert command.source == "policy"
            assert np.abs(command.action[::-1] - position).max() <= MAX_RATE * PERIOD + 1e-6
            robot.stop()


def test_hold_does_not_follow_creep_under_friction(make_controller):
    robot, position = make_controller(), np.array([0.6, 0.4])
    for _ in range(3000):
        # The joints creep towards a rest position 0.15 rad below their targets.
        position = position + 0.1 * PERIOD * (get_action(robot, position) - 0.15 - position)
    assert position == pytest.approx([0.45, 0.25], abs=0.005)


def test_hold_follows_a_compliant_hand(make_controller):
    robot, position = make_controller(), np.array([0.2, 0.5])
    for hand in [*[0.2] * 30, *np.linspace(0.2, 0.6, 50), *[0.6] * 150]:
        action = get_action(robot, position)
        # The hand is three times as stiff as the servo.
        position = np.array([0.75 * hand + 0.25 * action[0], 0.5])
    assert position[0] > 0.58 and action == pytest.approx(position, abs=0.03)


@pytest.mark.parametrize("last_positions", [[], [[0.24, 0.5], [0.28, 0.5]]])
@pytest.mark.parametrize("first_reading", ["valid", "invalid velocity", "invalid position"])
def test_hold_discards_positions_from_before_a_gap(make_controller, last_positions, first_reading):
    robot = make_controller()
    robot.arm()
    get_action(robot, [0.2, 0.5])
    robot.stop()
    for position in last_positions:
        get_action(robot, position)
    if first_reading == "invalid position":
        with pytest.raises(UserError, match="no safe command"):
            get_action(robot, [math.nan] * 2, elapsed=1.0)
    else:
        speed = math.nan if first_reading == "invalid velocity" else 0
        assert robot.act([1.3, -0.4, speed, 0], elapsed=1.0).action == pytest.approx([-0.4, 1.3])
    for _ in range(100):
        assert get_action(robot, [1.3, -0.4]) == pytest.approx([1.3, -0.4])


def test_hold_follows_two_moves_in_successive_gaps(make_controller):
    robot = make_controller()
    for angle in (0.2, 0.6, 1.0):
        assert get_action(robot, [angle, 0.5], elapsed=1.0) == pytest.approx([angle, 0.5])
        for _ in range(3):
            assert get_action(robot, [angle, 0.5]) == pytest.approx([angle, 0.5])
