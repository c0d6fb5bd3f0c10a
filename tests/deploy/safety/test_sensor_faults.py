"""Frozen readings, intermittent faults and a wrong call rate."""

import logging
import math

import numpy as np
import pytest

from safe_agent_deploy import Client, Controller
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.client.status_display import format_status
from safe_agent_deploy.core.spec import Actuator, Channel, RecoverySwitchSettings
from safe_agent_deploy.node.replay import replay_recording
from safe_agent_deploy.node.spawn import spawn_node
from support import analytic_bundle

PERIOD = analytic_bundle.SPEC.period
VALID = [0.4, -0.8, 1, 2]
UNCALIBRATED = (
    Channel("position", analytic_bundle.SIDES, "rad"),
    Channel("velocity", analytic_bundle.SIDES, "rad/s"),
)
ARM_OPTIONS = {
    "channels": UNCALIBRATED,
    "fallback": analytic_bundle.HOLD_FALLBACK,
    "recovery_switch": RecoverySwitchSettings(),
}


def make_armed(tmp_path, **changes):
    robot = Controller(analytic_bundle.write_bundle(tmp_path / "policy.onnx", **changes))
    robot.arm()
    return robot


def run_arm(robot, steps, corrupt=lambda index, reading: reading, sag=0.0):
    """Return the commands for servos with 12-bit encoders and a first-order lag of 1 s."""
    position, velocity, commands = np.array([0.9, -0.8]), np.zeros(2), []
    for index in range(steps):
        reading = np.round(np.concatenate([position, velocity]) / 0.0015) * 0.0015
        commands.append(robot.act(corrupt(index, reading), elapsed=PERIOD))
        velocity = commands[-1].action[::-1] - sag - position
        position = position + velocity * PERIOD
    return commands


def make_freeze_fault(indices, start):
    frozen = {}

    def corrupt(index, reading):
        if index >= start:
            reading[indices] = frozen.setdefault("values", reading[indices])
        return reading

    return corrupt


@pytest.mark.parametrize("start", [0, 11, 12, 13, 14, 15])
@pytest.mark.parametrize(
    ("indices", "name"),
    [([0, 1, 2, 3], "the observation"), ([0, 1], "channel 'position'"), ([1], "position.right")],
)
def test_frozen_readings_stop_within_half_second(tmp_path, indices, name, start):
    commands = run_arm(make_armed(tmp_path, **ARM_OPTIONS), 100, make_freeze_fault(indices, start))
    stop_index = [command.source for command in commands].index("fallback")
    assert start < stop_index <= start + 0.5 / PERIOD
    assert commands[-1].reason.startswith("stopped: frozen:") and name in commands[-1].reason
    # The joint is not pulled back to its frozen reading.
    assert commands[-1].action[0] == commands[stop_index - 1].action[0]


@pytest.mark.parametrize("sag", [0.0, 0.1, 0.3])
def test_arm_at_rest_with_noiseless_encoders_is_not_frozen(tmp_path, sag):
    commands = run_arm(make_armed(tmp_path, **ARM_OPTIONS), 3000, sag=sag)
    assert {command.source for command in commands} == {"policy"}
    assert commands[-1].action.tolist() == commands[-500].action.tolist()


def test_damping_ignores_frozen_velocity_after_reset(tmp_path):
    robot = make_armed(tmp_path, channels=UNCALIBRATED)
    commands = [robot.act(VALID, elapsed=PERIOD) for _ in range(25)]
    assert commands[-1].reason.startswith("stopped: frozen")
    robot.reset()
    assert (
        commands[-1].action.tolist()
        == robot.act(VALID).action.tolist()
        == analytic_bundle.DEFAULT_ACTION
    )
    assert robot.act([0.4, -0.8, 2, 3]).action == pytest.approx([-0.3, -0.2])


@pytest.mark.parametrize(("value", "is_frozen"), [(0.5, True), (0.0, False)])
def test_saturated_value_or_goal_may_stay_constant(tmp_path, value, is_frozen):
    scan = Channel("scan", ("ahead",), "closeness", varying=((0.0, 1.0),))
    goal = Channel("goal", ("x",), "m", varying=(None,))
    wheels = tuple(Actuator(name, -1, 1, kind="velocity") for name in ("right", "left"))
    robot = make_armed(
        tmp_path, channels=(*analytic_bundle.SPEC.channels, scan, goal), actuators=wheels
    )
    for _ in range(25):
        command = robot.act([0.4, -0.8, 0, 0, value, 0.3], elapsed=PERIOD)
    assert ("frozen: the channel 'scan'" in command.reason) == is_frozen
    assert (command.source == "policy") != is_frozen


def test_node_replays_frozen_stop(tmp_path):
    bundle, path = (
        analytic_bundle.write_bundle(tmp_path / "policy.onnx", **ARM_OPTIONS),
        tmp_path / "flight.mcap",
    )
    with spawn_node(bundle, "--record", str(path)) as node:
        with Client(node.endpoint, 30) as robot:
            robot.arm()
            commands = run_arm(robot, 60, make_freeze_fault([0, 1, 2, 3], 10))
        node.process.terminate()
        node.process.wait()
    result = replay_recording(path, Bundle(bundle))
    assert commands[-1].reason.startswith("stopped: frozen")
    assert (result.steps, result.different) == (60, 0)


@pytest.mark.parametrize(
    ("fault_count", "cycle_length", "max_steps"), [(3, 4, 20), (1, 2, 30), (1, 5, 120)]
)
def test_frequent_faults_latch_a_stop(tmp_path, fault_count, cycle_length, max_steps):
    robot = make_armed(tmp_path)
    for index in range(max_steps):
        is_faulty = index % cycle_length < fault_count
        command = robot.act([math.nan] * 4 if is_faulty else VALID)
    assert command.reason.startswith("stopped: not finite")
    assert "one observation in" in command.reason


def test_occasional_faults_are_tolerated_indefinitely(tmp_path):
    robot = make_armed(tmp_path)
    for index in range(3000):
        robot.act([math.nan] * 4 if index % 40 < 3 else VALID)
    assert robot.state == "armed"


@pytest.mark.parametrize("factor", [0.2, 4])
def test_wrong_call_rate_is_reported_once_and_does_not_stop(tmp_path, caplog, factor):
    robot = make_armed(tmp_path)
    with caplog.at_level(logging.WARNING):
        sources = {robot.act(VALID, elapsed=factor * PERIOD).source for _ in range(50)}
    (record,) = caplog.records
    assert sources == {"policy"}
    assert f"every {factor * PERIOD:.3g} s" in record.message and robot.warning == record.message
    for _ in range(20):
        robot.act(VALID, elapsed=PERIOD)
    assert not robot.warning


def test_jitter_and_single_pauses_do_not_warn(tmp_path):
    robot, rng = make_armed(tmp_path), np.random.default_rng(0)
    for index in range(500):
        robot.act(VALID, elapsed=2.0 if index % 7 == 0 else PERIOD * rng.uniform(0.85, 1.15))
        assert not robot.warning


def test_node_reports_a_wrong_call_rate_in_log_status_and_diagnostics(tmp_path, capfd):
    bundle = analytic_bundle.write_bundle(tmp_path / "policy.onnx")
    with spawn_node(bundle) as node, Client(node.endpoint, 30) as robot:
        robot.arm()
        for _ in range(20):
            robot.act(VALID, elapsed=4 * PERIOD)
        status = robot.status()
    assert status.state == "armed" and "every 0.08 s" in status.diagnostics.warning
    assert (
        "wrong call rate" in format_status(status) and "wrong call rate" in capfd.readouterr().err
    )


def make_rover(tmp_path):
    scan = Channel("scan", ("ahead",), "m", varying=((0.2, 3.0),))
    wheels = tuple(Actuator(name, -1, 1, kind="velocity") for name in ("right", "left"))
    return make_armed(tmp_path, channels=(*analytic_bundle.SPEC.channels, scan), actuators=wheels)


def test_fast_calls_with_a_slow_sensor_do_not_stop(tmp_path):
    robot = make_rover(tmp_path)
    for index in range(500):
        # Five calls per period, and a scan every 0.2 s.
        robot.act([0.4, -0.8, 0, 0, 1 + 0.01 * (index // 50)], elapsed=PERIOD / 5)
    assert robot.state == "armed" and "call rate" in robot.warning


@pytest.mark.parametrize(("distance", "expected_state"), [(0.0, "stopped"), (3.0, "armed")])
def test_scan_of_zeros_is_frozen_and_free_space_is_not(tmp_path, distance, expected_state):
    robot = make_rover(tmp_path)
    for _ in range(25):
        robot.act([0.4, -0.8, 0, 0, distance], elapsed=PERIOD)
    assert robot.state == expected_state


def test_velocity_that_contradicts_the_positions_is_frozen(tmp_path):
    position = Channel("position", ("left", "right"), "rad")
    velocity = Channel("velocity", ("left", "right"), "rad/s", varying=((-3, 3), (-3, 3)))
    options = {
        "channels": (position, velocity),
        "fallback": analytic_bundle.HOLD_FALLBACK,
        "gain": 1.0,
    }
    robot = make_armed(tmp_path, **options)
    # The command equals the position, so the drive is no sign of motion.
    for index in range(25):
        command = robot.act([0.1 + 0.5 * index * PERIOD, 0.3, 0, 0], elapsed=PERIOD)
    assert "frozen: the channel 'velocity'" in command.reason
