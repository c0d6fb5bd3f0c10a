"""The schema of the ROS map file."""

from typing import Annotated, Literal

import msgspec

from safe_agent_deploy.core.spec import Record

InputType = Literal[
    "JointState", "Imu", "Odometry", "LaserScan", "Float32MultiArray", "Float64MultiArray"
]
OutputType = Literal["Float64MultiArray", "Twist", "TwistStamped"]

PACKAGES = {
    "JointState": "sensor_msgs",
    "Imu": "sensor_msgs",
    "LaserScan": "sensor_msgs",
    "Odometry": "nav_msgs",
    "Float32MultiArray": "std_msgs",
    "Float64MultiArray": "std_msgs",
    "Float64": "std_msgs",
    "Twist": "geometry_msgs",
    "TwistStamped": "geometry_msgs",
}


class ChannelEntry(Record, frozen=True):
    """The source of one observation channel."""

    topic: str
    type: InputType
    field: str = ""
    names: dict[str, str] = msgspec.field(default_factory=dict)
    """By label, the message's name for that value, where the two differ."""
    order: list[str] | None = None
    """For an array: the name of each element."""
    range: Annotated[float, msgspec.Meta(gt=0)] | None = None
    """For a scan: the channel's maximum distance, where the bundle does not give it."""
    frame: Literal["world", "body"] | None = None
    """For an Imu or an Odometry: the channel's frame, where the bundle does not give it."""


class CommandEntry(Record, frozen=True):
    """The topic on which commands are published."""

    topic: str
    type: OutputType
    joints: list[str] | None = None
    """For an array: the controller's joints, in its order."""
    names: dict[str, str] = msgspec.field(default_factory=dict)
    """By actuator, the joint or the field of a Twist."""
    frame: str = ""


class MapFile(Record, frozen=True):
    """The top level of a map file."""

    version: Literal[1]
    channels: dict[str, ChannelEntry]
    command: CommandEntry
    costs: dict[str, str] = msgspec.field(default_factory=dict)
    """By constraint, a Float64 topic."""
    namespace: str = ""
    """Of the bridge's services, and of topic names that do not start with a slash."""
    use_sim_time: bool = False
    stamps: bool = True
    """Whether this machine's ROS clock agrees with the robot's.

    If so, a header's stamp counts towards a message's age, and commands are stamped.
    """
