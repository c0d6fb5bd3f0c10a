"""A ROS 2 node that is a client of a `NodeServer` in the same process.

ROS therefore gets the same deadline, recorder and `safe-node stop` as any other robot.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.clock import Clock, ClockType
from rclpy.exceptions import ParameterException
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.signals import SignalHandlerOptions
from std_srvs.srv import Trigger

from safe_agent_deploy.client.client import Client
from safe_agent_deploy.client.status_display import get_diagnostic_rows
from safe_agent_deploy.core.command import Command
from safe_agent_deploy.core.errors import NodeError, NoValidPositionError, UserError
from safe_agent_deploy.node.server import NodeServer
from safe_agent_deploy.protocol.transport import KeyDirectory
from safe_agent_deploy.ros.health import summarize_health
from safe_agent_deploy.ros.mapping import RobotMap
from safe_agent_deploy.ros.sensors import SensorBuffer

_NODE_NAME = "safe_node"
_SPIN_TIMEOUT_SECONDS = 0.1
_FINAL_COMMAND_DELAY_SECONDS = 0.2
_QUEUE_DEPTHS = {"JointState": 8, "Float64": 100}
"""For a topic that several drivers share, or whose messages are summed. Otherwise 1."""


class _ControlNode:
    """Reads the topics and publishes a command each period, starting at the first arming."""

    def __init__(self, robot_map: RobotMap, message_types: dict[str, Any], client: Client) -> None:
        namespace, command_entry = robot_map.file.namespace.strip("/"), robot_map.file.command
        try:
            self.node = rclpy.create_node(_NODE_NAME, namespace=f"/{namespace}")
        except ParameterException as error:
            raise UserError(f"--ros-args: {error}") from None
        self._robot_map, self._client, self._sensors = robot_map, client, SensorBuffer(robot_map)
        self._has_commanded = False
        self.problems = ["no message received"]
        self.last_command: Command | None = None
        for topic, type_name in robot_map.topic_types.items():
            depth, callback = _QUEUE_DEPTHS.get(type_name, 1), self._create_callback(topic)
            # A best-effort subscription also matches reliable publishers.
            qos = QoSProfile(depth=depth, reliability=ReliabilityPolicy.BEST_EFFORT)
            self.node.create_subscription(message_types[type_name], topic, callback, qos)
        self._command_type = message_types[command_entry.type]
        self._publisher = self.node.create_publisher(self._command_type, command_entry.topic, 1)
        # A simulated or jumping ROS clock must not pause the fallback.
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        self.node.create_timer(robot_map.spec.period, self._step, clock=steady_clock)

    def publish_final_command(self) -> None:
        """Publish the fallback that needs no reading, since a controller keeps the last command."""
        if self._has_commanded:
            with suppress(NoValidPositionError):
                observation = [math.nan] * len(self._robot_map.spec.labels)
                self._publish_command(self._client.act(observation))
                time.sleep(_FINAL_COMMAND_DELAY_SECONDS)

    def _create_callback(self, topic: str) -> Callable[[Any], None]:
        return lambda message: self._sensors.receive(topic, message, time.monotonic())

    def _step(self) -> None:
        ros_time = 1e-9 * self.node.get_clock().now().nanoseconds
        channels, age, costs, problems = self._sensors.read(time.monotonic(), ros_time)
        if not self._has_commanded:
            # Something else may be moving the robot, and arming must start from where it is.
            self._client.hold_anew()
        try:
            command = self._client.act(channels, age, costs=costs or None)
        except NoValidPositionError as error:
            self.last_command, self.problems = None, [*problems, str(error)]
            return
        self.last_command, self.problems = command, problems
        self._has_commanded |= command.source != "fallback"
        if self._has_commanded:
            self._publish_command(command)

    def _publish_command(self, command: Command) -> None:
        entry, message = self._robot_map.file.command, self._command_type()
        if entry.type == "Float64MultiArray":
            message.data = command.action.tolist()
        else:
            twist = message
            if entry.type == "TwistStamped":
                twist, message.header.frame_id = message.twist, entry.frame
                # diff_drive_controller replaces a zero stamp with its own time of receipt, so its
                # timeout works whatever the offset between the two clocks.
                if self._robot_map.file.stamps:
                    message.header.stamp = self.node.get_clock().now().to_msg()
            for path, value in zip(self._robot_map.outputs, command.action.tolist(), strict=True):
                vector, _, axis = path.partition(".")
                setattr(getattr(twist, vector), axis, value)
        self._publisher.publish(message)


class _OperatorNode:
    """Services and diagnostics. They block on the node, so they run in a separate thread."""

    def __init__(self, control: _ControlNode, client: Client) -> None:
        self._name = control.node.get_name()
        # A node's own remapping overrides a global `__node:=`, which would give both one name.
        self.node = rclpy.create_node(
            f"{_NODE_NAME}_operator",
            namespace=control.node.get_namespace(),
            cli_args=["--ros-args", "-r", f"__node:={self._name}_operator"],
        )
        self._control, self._client = control, client
        handlers = {"arm": self._arm, "stop": client.stop, "reset": client.reset}
        for operation, handler in handlers.items():
            callback = functools.partial(_handle_trigger, handler)
            self.node.create_service(Trigger, f"{self._name}/{operation}", callback)
        self._publisher = self.node.create_publisher(DiagnosticArray, "/diagnostics", 1)
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        self.node.create_timer(1.0, self._publish_diagnostics, clock=steady_clock)

    def _arm(self) -> None:
        if problems := self._control.problems:
            raise UserError(f"cannot arm: {'; '.join(problems)}")
        self._client.arm()

    def _publish_diagnostics(self) -> None:
        report = DiagnosticStatus(name=self._name, hardware_id=self._client.spec.task)
        problems, last_command = self._control.problems, self._control.last_command
        try:
            status = self._client.status()
        except NodeError as error:
            report.level, report.message = DiagnosticStatus.ERROR, str(error)
        else:
            rows = get_diagnostic_rows(status) + (
                [("source", last_command.source)] if last_command else []
            )
            report.values = [KeyValue(key=key, value=value) for key, value in rows]
            level, report.message = summarize_health(status, problems, last_command)
            report.level = getattr(DiagnosticStatus, level)
        message = DiagnosticArray(status=[report])
        message.header.stamp = self._control.node.get_clock().now().to_msg()
        self._publisher.publish(message)


def _handle_trigger(handler: Callable[[], None], request: Any, response: Any) -> Any:
    try:
        handler()
        response.success = True
    except UserError as error:
        response.success, response.message = False, str(error)
    return response


def _spin(node: Any, shutdown: threading.Event) -> None:
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    while not shutdown.is_set():
        executor.spin_once(_SPIN_TIMEOUT_SECONDS)


@contextmanager
def _run_in_thread(
    target: Callable[[threading.Event], None], shutdown: threading.Event
) -> Iterator[None]:
    """Run `target` in a thread until the block ends. If it raises, set `shutdown` and re-raise."""
    finished, errors = threading.Event(), []

    def run_target() -> None:
        try:
            target(finished)
        except Exception as error:
            errors.append(error)
            shutdown.set()

    thread = threading.Thread(target=run_target)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
    if errors:
        raise errors[0]


def run_bridge(
    robot_map: RobotMap,
    message_types: dict[str, Any],
    ros_arguments: Sequence[str],
    server: NodeServer,
    keys: KeyDirectory,
    shutdown: threading.Event,
) -> None:
    """Run `server` and the bridge until `shutdown` is set.

    Args:
        message_types: The ROS message class for each type name in `robot_map.packages`.
        ros_arguments: The `--ros-args` sections of the command line.
        keys: The server's key directory, which the bridge's client also uses.

    Raises:
        UserError: ROS 2 rejects `ros_arguments`.
    """
    arguments = robot_map.get_ros_arguments(ros_arguments)
    try:
        # rclpy's own handlers would close the publisher before the last command.
        rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise UserError(f"ROS 2 cannot start with {' '.join(arguments)!r}: {cause}") from None
    try:
        with _run_in_thread(server.run, shutdown):
            client = Client(server.endpoint, actuators=list(robot_map.outputs.values()), keys=keys)
            control = _ControlNode(robot_map, message_types, client)
            with _run_in_thread(
                functools.partial(_spin, _OperatorNode(control, client).node), shutdown
            ):
                try:
                    _spin(control.node, shutdown)
                finally:
                    client.close()
                    control.publish_final_command()
    finally:
        rclpy.shutdown()
