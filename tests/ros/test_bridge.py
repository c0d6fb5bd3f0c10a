"""`safe-node ros` in its own process, against a robot on real rclpy."""

import math
import random
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from geometry_msgs.msg import Twist, TwistStamped
from nav_msgs.msg import Odometry
from rclpy.duration import Duration
from rclpy.executors import SingleThreadedExecutor
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Imu, JointState, LaserScan
from std_msgs.msg import Float32MultiArray, Float64, Float64MultiArray
from std_srvs.srv import Trigger

from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.core.spec import Channel, Timing
from safe_agent_deploy.node.replay import replay_recording
from support import analytic_bundle

TIMING = Timing(max_age=0.5, max_silence=5, max_faults=3)
ARM_MAP = """
version: 1
channels:
  position: {topic: /joint_states, type: JointState, field: position}
  velocity: {topic: /joint_states, type: JointState, field: velocity}
command: {topic: /commands, type: Float64MultiArray, joints: [left, right]}
costs: {speed: /cost}
"""
ROVER_MAP = """
version: 1
namespace: rover
channels:
  position:
    topic: odom
    type: Odometry
    names: {left: pose.pose.position.y, right: twist.twist.linear.x}
  velocity: {topic: imu, type: Imu, field: angular_velocity, names: {left: z, right: x}}
  lidar: {topic: scan, type: LaserScan, field: closeness, range: 4}
  goal: {topic: goal, type: Float32MultiArray, order: [y, spare, x]}
command: {topic: cmd_vel, type: %s, names: {right: linear.x, left: angular.z}}
"""


class FakeRobot:
    """Publishes each of `sensors` at 100 Hz, and stores the commands and diagnostics received."""

    def __init__(self, topic, message_type, namespace="", name="safe_node"):
        self.node, self._service_prefix = rclpy.create_node("robot"), f"{namespace}/{name}"
        self.sensors, self.commands, self.reports, self.stamp_offset = {}, [], [], 0
        self._publishers, self._executor = {}, SingleThreadedExecutor()
        self._executor.add_node(self.node)
        self.node.create_subscription(message_type, topic, self.commands.append, 100)
        self.node.create_subscription(DiagnosticArray, "/diagnostics", self.reports.append, 10)
        self.node.create_timer(0.01, self._publish)

    def _publish(self):
        for topic, message in self.sensors.items():
            if topic not in self._publishers:
                self._publishers[topic] = self.node.create_publisher(type(message), topic, 1)
            if hasattr(message, "header"):
                message.header.stamp = self.node.get_clock().now().to_msg()
                message.header.stamp.sec += self.stamp_offset
            self._publishers[topic].publish(message)

    def spin_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, (self.commands[-1:], self.reports[-1:])
            self._executor.spin_once(0.01)

    def spin_for(self, seconds):
        end = time.monotonic() + seconds
        self.spin_until(lambda: time.monotonic() > end)

    def call_service(self, operation):
        service = self.node.create_client(Trigger, f"{self._service_prefix}/{operation}")
        self.spin_until(service.service_is_ready)
        self.spin_for(0.2)
        future = service.call_async(Trigger.Request())
        self.spin_until(future.result)
        return future.result()

    def wait_for_command(self, *values):
        self.commands.clear()
        self.spin_until(
            lambda: self.commands and list(self.commands[-1].data) == pytest.approx(values)
        )

    def wait_for_diagnostics(self, expected_text):
        self.reports.clear()
        self.spin_until(
            lambda: self.reports and expected_text in self.reports[-1].status[0].message
        )
        return self.reports[-1].status[0]

    def arm(self):
        self.spin_until(lambda: self.call_service("arm").success)


@pytest.fixture
def start_bridge(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path / "log"))

    @contextmanager
    def run_bridge(text, *options, robot=("/commands", Float64MultiArray), **changes):
        (tmp_path / "map.yaml").write_text(text)
        bundle = analytic_bundle.write_bundle(
            tmp_path / "policy.onnx", **{"timing": TIMING} | changes
        )
        command = [sys.executable, "-m", "safe_agent_deploy", "ros", bundle, tmp_path / "map.yaml"]
        rclpy.init()
        with subprocess.Popen([*command, *options]) as bridge:
            try:
                yield FakeRobot(*robot), bridge
            finally:
                bridge.kill()
                rclpy.shutdown()

    return run_bridge


def create_joint_state(left=0.4, right=-0.8):
    """Return a JointState in another order than the policy's, with one extra joint."""
    names = ["right", "gripper", "left"]
    return JointState(name=names, position=[right, 9.0, left], velocity=[2.0, 9.0, 1.0])


def start_noisy_encoders(robot):
    """Publish joint states with noise in the last digit, as constant readings count as frozen."""
    rng = random.Random(0)

    def update_joints():
        left, right = (position + rng.uniform(-1e-7, 1e-7) for position in (0.4, -0.8))
        robot.sensors["/joint_states"] = create_joint_state(left, right)

    update_joints()
    robot.node.create_timer(0.01, update_joints)


def test_arm_stop_reset_and_replay(start_bridge, tmp_path):
    with start_bridge(ARM_MAP, "--record", tmp_path / "flight.mcap") as (robot, bridge):
        response = robot.call_service("arm")
        assert not response.success and "no message received" in response.message
        robot.sensors["/joint_states"] = create_joint_state()
        assert (
            robot.wait_for_diagnostics("disarmed").hardware_id == analytic_bundle.SPEC.task
            and not robot.commands
        )
        robot.arm()
        robot.wait_for_command(0.2, -0.4)
        robot.sensors["/cost"] = Float64(data=0.01)
        robot.spin_until(
            lambda: send_control_request("tcp://127.0.0.1:5555", "status").diagnostics.spent.get(
                "speed"
            )
        )
        assert robot.wait_for_diagnostics("armed").level == DiagnosticStatus.OK

        assert robot.call_service("stop").success
        robot.wait_for_command(-0.1, -0.2)
        assert "reset first" in robot.call_service("arm").message
        assert robot.call_service("reset").success
        robot.wait_for_command(-0.1, -0.2)
        robot.arm()
        robot.wait_for_command(0.2, -0.4)
        send_control_request("tcp://127.0.0.1:5555", "stop")
        robot.wait_for_command(-0.1, -0.2)

        bridge.send_signal(signal.SIGINT)
        robot.wait_for_command(-0.25, 0.25)
        assert bridge.wait(30) == 0
    replayed = replay_recording(tmp_path / "flight.mcap", Bundle(tmp_path / "policy.onnx"))
    assert replayed.steps > 50 and not replayed.different


@pytest.mark.parametrize(
    ("inject_fault", "expected_text"),
    [
        (lambda robot: robot.sensors.clear(), "stale: its last message arrived"),
        (lambda robot: setattr(robot, "stamp_offset", 5), "check clock sync"),
        (lambda robot: robot.sensors["/joint_states"].name.__setitem__(2, "lft"), "'left' is miss"),
    ],
)
def test_stale_topic_gives_fallback_until_rearmed(start_bridge, inject_fault, expected_text):
    with start_bridge(ARM_MAP) as (robot, _):
        robot.sensors["/joint_states"] = create_joint_state()
        robot.arm()
        robot.wait_for_command(0.2, -0.4)
        inject_fault(robot)
        robot.wait_for_command(-0.25, 0.25)
        report = robot.wait_for_diagnostics(expected_text)
        assert report.level == DiagnosticStatus.ERROR and "/joint_states" in report.message
        robot.wait_for_diagnostics("stopped")
        robot.sensors["/joint_states"], robot.stamp_offset = create_joint_state(), 0
        robot.wait_for_command(-0.1, -0.2)


def test_blend_starts_from_current_position(start_bridge):
    with start_bridge(ARM_MAP, "--blend", "2", fallback=analytic_bundle.HOLD_FALLBACK) as (
        robot,
        _,
    ):
        robot.sensors["/joint_states"] = create_joint_state(-0.9, 0.9)
        robot.wait_for_diagnostics("disarmed")
        robot.spin_for(1)
        start_noisy_encoders(robot)
        robot.arm()
        robot.spin_until(lambda: robot.commands)
        assert list(robot.commands[0].data) == pytest.approx([0.4, -0.8], abs=0.05)
        robot.wait_for_command(0.2, -0.4)


def test_shadow_mode_publishes_nothing(start_bridge):
    with start_bridge(ARM_MAP, "--shadow") as (robot, bridge):
        robot.sensors["/joint_states"] = create_joint_state()
        robot.arm()
        robot.wait_for_diagnostics("the policy would command")
        bridge.terminate()
        robot.spin_until(lambda: bridge.poll() is not None)
        assert not robot.commands


@pytest.mark.parametrize("message_type", [Twist, TwistStamped])
def test_rover_sensors_command_twist(start_bridge, message_type):
    extra_channels = Channel("lidar", ("0", "1", "2", "3"), ""), Channel("goal", ("x", "y"), "m")
    rover = "/rover/cmd_vel", message_type, "/rover"
    with start_bridge(
        ROVER_MAP % message_type.__name__,
        robot=rover,
        channels=analytic_bundle.SPEC.channels + extra_channels,
    ) as (robot, _):
        odometry, imu = Odometry(), Imu()
        odometry.pose.pose.position.y, odometry.twist.twist.linear.x = 0.2, -0.6
        imu.angular_velocity.z, imu.angular_velocity.x = 1.0, 2.0
        scan = LaserScan(angle_min=math.pi / 4, angle_increment=math.pi / 2, range_max=10.0)
        scan.ranges = [2.0, math.inf, math.inf, math.inf]
        goal = Float32MultiArray(data=[0.5, 99.0, 0.25])
        sensors = {"odom": odometry, "imu": imu, "scan": scan, "goal": goal}
        robot.sensors = {f"/rover/{name}": message for name, message in sensors.items()}

        def has_received_twist(forward, turn):
            twist = robot.commands and getattr(robot.commands[-1], "twist", robot.commands[-1])
            expected = pytest.approx([forward, turn, 0], abs=1e-6)
            return twist and [twist.linear.x, twist.angular.z, twist.linear.y] == expected

        robot.arm()
        # The lidar reads 0.5, 0.25, 0, 0.25, and the goal sums to 0.75.
        robot.spin_until(lambda: has_received_twist(-0.3 + 0.175, 0.1 + 0.175))
        del robot.sensors["/rover/scan"]
        robot.spin_until(lambda: has_received_twist(-0.2, -0.1))


TWIST_MAP = """
version: 1
channels:
  position: {topic: joint_states, type: JointState, field: position}
  velocity: {topic: joint_states, type: JointState, field: velocity}
command: {topic: cmd_vel, type: TwistStamped, names: {right: linear.x, left: angular.z}}
"""


@pytest.mark.parametrize(("stamps", "stamp_offset"), [(True, 0), (False, 60), (False, -60)])
def test_command_stamp_is_zero_unless_clocks_agree(start_bridge, stamps, stamp_offset):
    text = f"{TWIST_MAP}stamps: {str(stamps).lower()}"
    with start_bridge(text, robot=("/cmd_vel", TwistStamped)) as (robot, _):
        robot.sensors["/joint_states"], robot.stamp_offset = create_joint_state(), stamp_offset
        robot.arm()
        robot.spin_until(lambda: robot.commands)
        stamp = robot.commands[-1].header.stamp
        if stamps:
            assert stamp.sec == pytest.approx(time.time(), abs=30)
        else:
            assert (stamp.sec, stamp.nanosec) == (0, 0)


def test_launch_arguments_set_name_namespace_remappings_and_parameters(start_bridge, tmp_path):
    parameters = tmp_path / "parameters.yaml"
    parameters.write_text("/fleet/driver: {ros__parameters: {use_sim_time: true}}")
    arguments = ["--ros-args", "-r", "__node:=driver", "-r", "__ns:=/fleet"]
    arguments += ["--params-file", parameters, "-r", "cmd_vel:=/base/cmd_vel", "--", "--quiet"]
    options = "/base/cmd_vel", TwistStamped, "/fleet", "driver"
    with start_bridge(f"{TWIST_MAP}namespace: overridden", *arguments, robot=options) as (robot, _):
        clock, state = Clock(), create_joint_state()
        clock.clock.sec = 1234
        robot.sensors["/clock"] = clock
        # `FakeRobot.sensors` would stamp it with the wall clock.
        publisher = robot.node.create_publisher(JointState, "/fleet/joint_states", 1)
        robot.node.create_timer(0.01, lambda: publisher.publish(state))
        robot.arm()
        robot.spin_until(lambda: robot.commands and robot.commands[-1].header.stamp.sec == 1234)
        assert robot.wait_for_diagnostics("armed").name == "driver"
        nodes = set(robot.node.get_node_names_and_namespaces())
        assert {("driver", "/fleet"), ("driver_operator", "/fleet")} <= nodes


@pytest.mark.parametrize(
    ("arguments", "expected_seconds"),
    [([], 1234), (["-p", "use_sim_time:=false"], time.time())],
    ids=["map", "command line"],
)
def test_command_line_use_sim_time_overrides_map(start_bridge, arguments, expected_seconds):
    text, options = f"{TWIST_MAP}use_sim_time: true", ("/cmd_vel", TwistStamped)
    with start_bridge(text, "--ros-args", *arguments, robot=options) as (robot, _):
        robot.sensors["/clock"] = clock = Clock()
        clock.clock.sec = 1234
        publisher = robot.node.create_publisher(JointState, "/joint_states", 1)
        robot.node.create_timer(0.01, lambda: publisher.publish(create_joint_state()))
        robot.arm()
        expected = pytest.approx(expected_seconds, abs=1000)
        robot.spin_until(lambda: robot.commands and robot.commands[-1].header.stamp.sec == expected)


@pytest.mark.parametrize("arguments", [["--bogus"], ["-r", "a:="], ["-p", "use_sim_time:=maybe"]])
def test_invalid_ros_arguments_give_one_line_error(start_bridge, arguments, capfd):
    with start_bridge(ARM_MAP, "--ros-args", *arguments) as (_, bridge):
        assert bridge.wait(30) == 2
    error = capfd.readouterr().err
    assert "Traceback" not in error and "--ros-args" in error.splitlines()[-1]


def test_slow_scanner_drives_until_it_stops_publishing(start_bridge):
    scan_period = 1 / 5.5
    channels = *analytic_bundle.SPEC.channels, Channel("scan", ("-45", "+45"), "m", max_range=1.5)
    text = ARM_MAP.replace(
        "command:", "  scan: {topic: /scan, type: LaserScan, field: ranges}\ncommand:"
    )
    # rover-goal's period and time limits.
    with start_bridge(text, channels=channels, period=0.1, timing=Timing(0.2, 5, 3)) as (robot, _):
        scan = LaserScan(angle_increment=math.tau / 360, range_min=0.1, range_max=12.0)
        scan.scan_time, scan.time_increment = scan_period, scan_period / 360
        scan.ranges = [0.5 if degrees == 10 else math.inf for degrees in range(360)]
        publisher = robot.node.create_publisher(LaserScan, "/scan", 1)

        def publish_scan():
            first_ray_time = robot.node.get_clock().now() - Duration(seconds=scan_period)
            scan.header.stamp = first_ray_time.to_msg()
            publisher.publish(scan)

        timer = robot.node.create_timer(scan_period, publish_scan)
        robot.sensors["/joint_states"] = create_joint_state()
        robot.arm()
        robot.wait_for_command(0.4, -0.2)
        robot.commands.clear()
        robot.spin_until(lambda: len(robot.commands) >= 20)
        assert send_control_request("tcp://127.0.0.1:5555", "status").state == "armed"
        timer.cancel()
        assert "/scan: stale" in robot.wait_for_diagnostics("stopped").message


def test_hold_without_valid_position_publishes_nothing(start_bridge):
    with start_bridge(ARM_MAP, fallback=analytic_bundle.HOLD_FALLBACK) as (robot, bridge):
        robot.sensors["/joint_states"] = create_joint_state(left=math.nan)
        assert robot.wait_for_diagnostics("position").level == DiagnosticStatus.ERROR
        assert not robot.call_service("arm").success and not robot.commands
        start_noisy_encoders(robot)
        robot.arm()
        robot.wait_for_command(0.2, -0.4)
        assert bridge.poll() is None
