"""Readers for `Imu` and `Odometry`, which convert each value to its channel's frame or raise."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.frames import BODY, JOINT, UNKNOWN, WORLD, parse_frames
from safe_agent_deploy.core.spec import Channel
from safe_agent_deploy.ros.schema import ChannelEntry

_QUATERNION_NORM_TOLERANCE = 0.01


class VectorField(NamedTuple):
    """The components of a message field, and the coordinate frame that they are in."""

    axes: str
    frame: str


VECTOR_FIELDS = {
    "Imu": {
        "orientation": VectorField("xyzw", WORLD),
        "angular_velocity": VectorField("xyz", BODY),
        "linear_acceleration": VectorField("xyz", BODY),
    },
    "Odometry": {
        "pose.pose.position": VectorField("xyz", WORLD),
        "pose.pose.orientation": VectorField("xyzw", WORLD),
        "twist.twist.linear": VectorField("xyz", BODY),
        "twist.twist.angular": VectorField("xyz", BODY),
    },
}
"""An Odometry's pose is in `header.frame_id` (world), and its twist in `child_frame_id` (body)."""


class VectorReader:
    """Reads one message path, such as `twist.twist.linear.x`, for each label of `channel`."""

    def __init__(self, entry: ChannelEntry, channel: Channel, paths: list[str]) -> None:
        self._getters: list[Callable[[Any], float]] = []
        self.rotated_labels: list[str] = []
        for (label, frame), path in zip(parse_frames(channel).items(), paths, strict=True):
            if _needs_rotation(entry, label, frame, path.rpartition(".")[0]):
                self._getters.append(_create_world_getter(path))
                self.rotated_labels.append(label)
            else:
                self._getters.append(attrgetter(path))
        self._estimates = {path.partition(".")[0] for path in paths if entry.type == "Imu"}

    def __call__(self, message: Any) -> list[float]:
        for estimate in self._estimates:
            # By the Imu message definition, a first covariance of -1 marks an absent estimate.
            if getattr(message, f"{estimate}_covariance")[0] == -1:
                raise UserError(f"the IMU gives no {estimate}")
        return [get_value(message) for get_value in self._getters]


def _needs_rotation(entry: ChannelEntry, label: str, frame: str, field: str) -> bool:
    """Return whether `field` must be rotated into `frame`. Raise if it cannot be converted."""
    source = VECTOR_FIELDS[entry.type][field].frame
    if frame not in ("", JOINT, UNKNOWN):
        target = WORLD if frame == WORLD else BODY
        if entry.frame not in (None, target):
            raise UserError(f"frame: {entry.frame!r} contradicts the frame of {label!r}, {frame}")
    elif entry.frame:
        target = entry.frame
    elif frame and field == "twist.twist.linear":
        # A planar base's slide joints and a framelinvel sensor are in the world frame.
        raise UserError(
            f"the bundle does not say whether {label!r} is in the world frame or the body frame; "
            "add `frame: world` or `frame: body`"
        )
    else:
        target = source
    if source != target and not field.startswith("twist."):
        raise UserError(
            f"{label!r} is in the {target} frame and {entry.type}.{field} is in the {source} "
            "frame; convert it in a node of your own and publish a Float64MultiArray"
        )
    return source != target


def _create_world_getter(path: str) -> Callable[[Any], float]:
    field, _, axis = path.rpartition(".")
    get_vector, axis_index = attrgetter(field), "xyz".index(axis)

    def get_value(message: Any) -> float:
        vector = get_vector(message)
        row = _get_rotation_matrix(message.pose.pose.orientation)[axis_index]
        return float(np.dot(row, (vector.x, vector.y, vector.z)))

    return get_value


def _get_rotation_matrix(quaternion: Any) -> list[list[float]]:
    components = quaternion.w, quaternion.x, quaternion.y, quaternion.z
    norm = math.hypot(*components)
    if not abs(norm - 1) <= _QUATERNION_NORM_TOLERANCE:
        raise UserError(f"pose.pose.orientation has norm {norm:g}, expected a unit quaternion")
    w, x, y, z = (component / norm for component in components)
    return [
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    ]
