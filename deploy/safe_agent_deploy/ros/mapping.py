"""Loads a ROS map file and validates it against a bundle."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from safe_agent_deploy.client.io_mapping import find_indices
from safe_agent_deploy.core.config_io import convert, read_document
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_deploy.core.frames import complete_channel
from safe_agent_deploy.core.results import format_table
from safe_agent_deploy.core.spec import Channel, Spec
from safe_agent_deploy.ros.readers import ChannelReader, create_reader
from safe_agent_deploy.ros.schema import PACKAGES, CommandEntry, MapFile
from safe_agent_deploy.ros.vectors import VectorReader

_TWIST_FIELDS = [f"{vector}.{axis}" for vector in ("linear", "angular") for axis in "xyz"]


class RobotMap(NamedTuple):
    """A validated map file, with a reader for each channel."""

    file: MapFile
    spec: Spec
    readers: dict[str, ChannelReader]
    """By channel name."""
    outputs: dict[str, str]
    """From each joint or field of the command message, in its order, to its actuator."""

    @property
    def topic_types(self) -> dict[str, str]:
        """The message type of each subscribed topic."""
        channels = {entry.topic: str(entry.type) for entry in self.file.channels.values()}
        return channels | dict.fromkeys(self.file.costs.values(), "Float64")

    @property
    def packages(self) -> dict[str, str]:
        """The ROS package of each message type in use."""
        return {
            name: PACKAGES[name] for name in [*self.topic_types.values(), self.file.command.type]
        }

    def get_ros_arguments(self, command_line: Sequence[str]) -> list[str]:
        """Return the arguments for `rclpy.init`. Those on `command_line` override the map."""
        defaults = ["--ros-args", "-p", "use_sim_time:=true"] if self.file.use_sim_time else []
        return [*defaults, *command_line]

    def describe(self) -> str:
        """Return the table that `safe-node ros --check` prints."""
        rows, command = [], self.file.command
        for channel in self.spec.channels:
            entry = self.file.channels[channel.name]
            values = ", ".join(f"{label} ← {name}" for label, name in sorted(entry.names.items()))
            order = entry.order and f"in the order {', '.join(entry.order)}"
            max_range = channel.max_range or entry.range
            range_text = max_range and f"within {max_range:g} m"
            parts = [entry.topic, entry.type, entry.field, values, order, range_text]
            rows.append((f"channel {channel.name}", "  ".join(str(part) for part in parts if part)))
            rows.append(("  frame", self._describe_frame(channel)))
        rows += [(f"cost {name}", topic) for name, topic in sorted(self.file.costs.items())]
        outputs = ", ".join(f"{name} ← {actuator}" for name, actuator in self.outputs.items())
        rows.append(("command", f"{command.topic}  {command.type}  {outputs}"))
        rows.append(("age", "by stamp and by arrival" if self.file.stamps else "by arrival"))
        return format_table(f"A map for {self.spec.task}", rows)

    def _describe_frame(self, channel: Channel) -> str:
        read = self.readers[channel.name]
        parts = [self.file.channels[channel.name].frame or channel.frame or "not declared"]
        if isinstance(read, VectorReader) and read.rotated_labels:
            parts.append(f"({', '.join(read.rotated_labels)} rotated by pose.pose.orientation)")
        return " ".join(parts)


def load_map(path: Path, spec: Spec, task: Mapping[str, Any]) -> RobotMap:
    """Load the map file at `path`. `spec` and `task` come from the bundle's manifest.

    Raises:
        UserError: The map is invalid or does not match `spec`.
    """
    channels = tuple(complete_channel(channel, task) for channel in spec.channels)
    spec = replace(spec, channels=channels)
    document = read_document(path)
    with error_context(path):
        map_file = convert(document, MapFile)
        channel_names = [channel.name for channel in spec.channels]
        with error_context("channels"):
            _require_known("channel", map_file.channels, channel_names)
            find_indices("channel", channel_names, list(map_file.channels))
        readers = {}
        for channel in spec.channels:
            with error_context(f"channels.{channel.name}"):
                readers[channel.name] = create_reader(map_file.channels[channel.name], channel)
        with error_context("costs"):
            _require_known(
                "constraint", map_file.costs, [constraint.name for constraint in spec.constraints]
            )
        with error_context("command"):
            outputs = _map_outputs(map_file.command, [actuator.name for actuator in spec.actuators])
        _check_topics(map_file)
        return RobotMap(map_file, spec, readers, outputs)


def _map_outputs(entry: CommandEntry, actuators: list[str]) -> dict[str, str]:
    with error_context("names"):
        _require_known("actuator", entry.names, actuators)
    targets = [entry.names.get(actuator, actuator) for actuator in actuators]
    by_target = dict(zip(targets, actuators, strict=True))
    if len(by_target) < len(actuators):
        raise UserError(f"names: two actuators have the same target, among {', '.join(targets)}")
    if entry.frame and entry.type != "TwistStamped":
        raise UserError("frame: only a TwistStamped has one")
    if entry.type != "Float64MultiArray":
        if entry.joints is not None:
            raise UserError("joints: a Twist has none; give each actuator a field under `names`")
        with error_context("give each actuator a field under `names`"):
            _require_known("field", targets, _TWIST_FIELDS)
        return by_target
    if entry.joints is None:
        raise UserError("the key 'joints' is missing; copy the list from the controller's settings")
    with error_context("joints"):
        find_indices("joint", targets, entry.joints)
        _require_known("joint", entry.joints, targets)
    return {joint: by_target[joint] for joint in entry.joints}


def _check_topics(map_file: MapFile) -> None:
    if (namespace := map_file.namespace.strip("/")) and not _is_ros_name(namespace):
        raise UserError(f"namespace: {map_file.namespace!r} is not a ROS name")
    usage_by_topic: dict[str, str] = {}
    usages = [(entry.topic, str(entry.type)) for entry in map_file.channels.values()]
    usages += [(topic, f"the cost {name}") for name, topic in map_file.costs.items()]
    for topic, usage in [*usages, (map_file.command.topic, "the command")]:
        if not _is_ros_name(topic.removeprefix("/")):
            raise UserError(f"{topic!r} is not a ROS topic name")
        if usage_by_topic.setdefault(topic, usage) != usage:
            raise UserError(
                f"the topic {topic} is given as both {usage_by_topic[topic]} and {usage}"
            )


def _is_ros_name(name: str) -> bool:
    return len(name) <= 200 and bool(re.fullmatch(r"[A-Za-z_]\w*(/[A-Za-z_]\w*)*", name, re.ASCII))


def _require_known(kind: str, names: Iterable[str], valid_names: list[str]) -> None:
    for name in names:
        if name not in valid_names:
            raise make_unknown_name_error(kind, name, valid_names)
