"""Coordinate frames of observation channels, as stored in `Channel.frame`.

A frame is `world`, `joint` (each joint's own coordinate), or an object type and its name, such as
`body torso` or `site imu`. Labels in another frame than the rest follow in clauses:
`joint; root.vx, root.vy, root.vz in world`.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from safe_agent_deploy.core.spec import Channel

WORLD, JOINT, BODY = "world", "joint", "body"
UNKNOWN = "unknown"
"""The frame of a MuJoCo sensor in a bundle that does not store it."""

_FREE_JOINT_FRAMES = dict.fromkeys(["x", "y", "z", "vx", "vy", "vz"], WORLD)
_FREE_JOINT_FRAMES |= dict.fromkeys(["wx", "wy", "wz"], BODY)


class _ObservationEntry(msgspec.Struct):
    """The keys of a task's observation entry that determine its frame and range."""

    term: str
    name: str = ""
    from_site: str | None = None
    body: str = ""
    site: str = ""
    frame: str | None = None
    range: Annotated[float, msgspec.Meta(gt=0)] | None = None


def format_frames(label_frames: Mapping[str, str]) -> str:
    """Encode the frame of each label as one `Channel.frame` string."""
    groups: dict[str, list[str]] = {JOINT: []} if JOINT in label_frames.values() else {}
    for label, frame in label_frames.items():
        groups.setdefault(frame, []).append(label)
    default, *others = groups or [""]
    return "; ".join([default, *(f"{', '.join(groups[frame])} in {frame}" for frame in others)])


def parse_frames(channel: Channel) -> dict[str, str]:
    """Return the frame of each label of `channel`, or "" where it declares none."""
    default, *clauses = channel.frame.split("; ")
    overrides: dict[str, str] = {}
    for clause in clauses:
        labels, _, frame = clause.partition(" in ")
        overrides |= dict.fromkeys(labels.split(", "), frame)
    return {label: overrides.get(label, default) for label in channel.labels}


def get_goal_frame(name: str, labels: Sequence[str], rewards: Mapping[str, Any]) -> str:
    """Return the frame of a sampled goal: a body for a velocity command, the world for a point."""
    for reward in rewards.values():
        if reward["term"] == "track_velocity" and reward.get("goal") == name:
            return f"{BODY} {reward.get('body')}"
    return WORLD if list(labels) == ["x", "y", "z"] else ""


def complete_channel(channel: Channel, task: Mapping[str, Any]) -> Channel:
    """Fill in `frame` and `max_range` from the manifest's `task`, if the bundle omits them."""
    if channel.frame:
        return channel
    with suppress(AttributeError, KeyError, TypeError, msgspec.ValidationError):
        entry = msgspec.convert(task["observations"][channel.name], _ObservationEntry)
        return msgspec.structs.replace(
            channel,
            frame=_infer_frame(channel, entry, task),
            max_range=entry.range if entry.term in ("range_scan", "lidar") else channel.max_range,
        )
    return channel


def _infer_frame(channel: Channel, entry: _ObservationEntry, task: Mapping[str, Any]) -> str:
    match entry.term:
        case "joint_position" | "joint_velocity":
            labels = channel.labels
            return format_frames({label: _infer_joint_frame(label, labels) for label in labels})
        case "gravity" | "base_velocity" | "base_spin" | "object_position" | "lidar":
            return f"{BODY} {entry.body}"
        case "range_scan":
            return f"site {entry.site}"
        case "goal" if entry.from_site is None:
            return get_goal_frame(entry.name, channel.labels, task["rewards"])
        case "mujoco_field":
            return JOINT if entry.name == "qfrc_actuator" else WORLD
        case "site_position" | "goal":
            return f"{BODY} {entry.frame}" if entry.frame else WORLD
        case "sensor":
            # The task names the sensor but not its type. The built-in models' are all site-local.
            return "site" if task["model"].startswith("builtin:") else UNKNOWN
    return ""


def _infer_joint_frame(label: str, labels: tuple[str, ...]) -> str:
    joint, _, component = label.rpartition(".")
    if component in ("qw", "qx", "qy", "qz"):
        # A free joint has a position too. A ball joint's orientation is relative to its parent.
        return WORLD if any(f"{joint}.{axis}" in labels for axis in "xyz") else JOINT
    return _FREE_JOINT_FRAMES.get(component, JOINT) if joint else JOINT
