"""Readers of a channel's values in a ROS message. They raise `UserError` if one is missing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from safe_agent_deploy.client.io_mapping import find_indices
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_deploy.core.spec import Channel
from safe_agent_deploy.ros import scans
from safe_agent_deploy.ros.schema import ChannelEntry
from safe_agent_deploy.ros.vectors import VECTOR_FIELDS, VectorReader

ChannelReader = Callable[[Any], ArrayLike]


def create_reader(entry: ChannelEntry, channel: Channel) -> ChannelReader:
    """Return a function from a message to the values of `channel`, in the order of its labels.

    Raises:
        UserError: `entry` does not match `channel`.
    """
    labels = channel.labels
    with error_context("names"):
        for label in entry.names.keys() - set(labels):
            raise make_unknown_name_error("label", label, labels)
    names = [entry.names.get(label, label) for label in labels]
    if len(set(names)) < len(names):
        raise UserError(f"names: two labels read the same value, among {', '.join(names)}")
    if entry.type == "JointState":
        read, valid_keys = _create_joint_reader(entry, names), ["field", "names"]
    elif entry.type == "LaserScan":
        read, valid_keys = _create_scan_reader(entry, channel), ["field", "range"]
    elif entry.type in VECTOR_FIELDS:
        read, valid_keys = _create_vector_reader(entry, channel, names), ["field", "names", "frame"]
    else:
        read, valid_keys = _create_array_reader(entry, names), ["order", "names"]
    for key in ("field", "names", "order", "range", "frame"):
        if getattr(entry, key) and key not in valid_keys:
            raise UserError(
                f"{key}: not applicable to this type; valid: topic, type, {', '.join(valid_keys)}"
            )
    return read


def _require_field(entry: ChannelEntry, valid_names: Sequence[str]) -> None:
    if not entry.field:
        raise UserError(f"the key 'field' is missing; valid: {', '.join(valid_names)}")
    if entry.field not in valid_names:
        raise make_unknown_name_error("field", entry.field, valid_names)


def _create_joint_reader(entry: ChannelEntry, names: list[str]) -> ChannelReader:
    _require_field(entry, ["position", "velocity", "effort"])

    def read(message: Any) -> ArrayLike:
        values = _require_size(getattr(message, entry.field), len(message.name), entry.field)
        return np.asarray(values[find_indices("joint", names, message.name)])

    return read


def _create_vector_reader(entry: ChannelEntry, channel: Channel, names: list[str]) -> ChannelReader:
    fields = VECTOR_FIELDS[entry.type]
    valid_names = [f"{name}.{axis}" for name, field in fields.items() for axis in field.axes]
    if entry.field:
        _require_field(entry, list(fields))
        valid_names = list(fields[entry.field].axes)
    for name in names:
        if name not in valid_names:
            error = make_unknown_name_error("value", name, valid_names)
            raise UserError(f"give each label a value under `names`: {error}")
    return VectorReader(entry, channel, [f"{entry.field}.{name}".lstrip(".") for name in names])


def _create_array_reader(entry: ChannelEntry, names: list[str]) -> ChannelReader:
    if entry.names and entry.order is None:
        raise UserError("names: an array has names only with `order`")
    order = names if entry.order is None else entry.order
    with error_context("order"):
        indices = find_indices("value", names, order)

    def read(message: Any) -> ArrayLike:
        values = _require_size(message.data[message.layout.data_offset :], len(order))
        return np.asarray(values[indices])

    return read


def _create_scan_reader(entry: ChannelEntry, channel: Channel) -> ChannelReader:
    _require_field(entry, ["closeness", "ranges"])
    bearings, label_count = scans.parse_bearings(channel.labels), len(channel.labels)
    if channel.max_range:
        expected_field = "closeness" if channel.unit.startswith("closeness") else "ranges"
        if entry.field != expected_field:
            raise UserError(f"field: the channel holds {expected_field}, not {entry.field}")
        if entry.range and not math.isclose(entry.range, channel.max_range):
            raise UserError(f"range: {entry.range:g} is not the task's, {channel.max_range:g}")
    max_range = channel.max_range or entry.range or math.inf
    if entry.field == "closeness":
        if max_range == math.inf:
            raise UserError("the key 'range' is missing; give that of the task's lidar")
        return lambda message: scans.compute_closeness(message, label_count, max_range)
    if bearings is not None:
        return lambda message: scans.resample_ranges(message, bearings, max_range)
    return lambda message: _require_size(
        scans.read_distances(message, max_range), label_count, "ranges"
    )


def _require_size(values: Any, size: int, field_name: str = "data") -> np.ndarray:
    if len(values) != size:
        raise UserError(f"its {field_name} has {len(values)} values, expected {size}")
    return np.asarray(values)
