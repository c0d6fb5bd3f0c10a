"""Servo discovery, and the components that depend on it, without a supervisor."""

import math

import numpy as np
import pytest

from safe_agent_deploy.core.spec import Actuator, Channel
from safe_agent_deploy.safety.frozen_readings import DriveLevels, FrozenReadingDetector
from safe_agent_deploy.safety.joint_hold import JointHold
from safe_agent_deploy.safety.servos import Servo, find_servos
from support import analytic_bundle

PERIOD = analytic_bundle.SPEC.period
OBSERVED = Actuator("right", -1, 1, kind="position", position_index=1, position_gain=2.0)
UNOBSERVED = Actuator("left", -1, 1, kind="position")


def test_servo_requires_observed_position():
    spec = analytic_bundle.make_spec(actuators=(OBSERVED, UNOBSERVED))
    assert find_servos(spec) == [Servo(0, 1, 2.0, is_angle=False, tolerance=0.005)]


def test_position_actuator_without_error_limit_can_rest_at_any_drive():
    drive_levels = DriveLevels(analytic_bundle.make_spec(actuators=(OBSERVED, UNOBSERVED)))
    assert drive_levels.levels.tolist() == [math.inf, math.inf]
    drives = drive_levels.compute_drives(np.array([0, 0.25, 0, 0]), np.array([0.75, 0.75]))
    assert drives.tolist() == [0.25, 1.0]


def test_detector_reports_frozen_group_per_robot():
    channels = (Channel("position", analytic_bundle.SIDES, "m", varying=((-9, 9), (-9, 9))),)
    detector = FrozenReadingDetector(analytic_bundle.make_spec(channels=channels), num_envs=2)
    commands = np.ones((2, 2), np.float32)
    for index in range(40):
        if index < 20:
            assert detector.get_frozen_groups() == set()
        observations = np.float32([[0.01 * index] * 2, [0.01 * min(index, 10)] * 2])
        faults = detector.update(observations, commands, PERIOD)
    assert list(faults) == [1]
    assert detector.get_frozen_groups() == {"the channel 'position'"}


def test_hold_follows_again_after_joint_returns_to_restored_target():
    joint = JointHold(Servo(0, 0, 1.0, is_angle=True, tolerance=0.02), PERIOD, math.inf)
    for position, step_count, expected_target in [
        (0.5, 20, 0.5),
        (0.53, 16, 0.53),  # At rest elsewhere, so the target follows.
        (0.55, 3, 0.5),  # Further motion suggests a load, so the target is restored.
        (0.5, 40, 0.5),
        (0.525, 40, 0.525),
    ]:
        for _ in range(step_count):
            joint.update(position, PERIOD, was_reset=False, is_robot_moving=True)
        assert joint.target == pytest.approx(expected_target)
