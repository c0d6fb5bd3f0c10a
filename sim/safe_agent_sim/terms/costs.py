"""Cost terms. Each computes a non-negative array [num_envs].

A term with an optional `threshold` is 1 above it and otherwise 0; without a threshold, it is the
quantity itself. A list of thresholds has one value per joint or site, and a mapping has one per
name pattern. `joints` names hinge or slide joints, by default the actuated ones.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import mujoco
import numpy as np
from msgspec import Meta

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.name_patterns import expand_patterns
from safe_agent_sim.common.schema import NonNegative, Positive
from safe_agent_sim.common.term_types import Breach, TermFunction, broadcast_parameter
from safe_agent_sim.model.kinematic_tree import get_joint_ranges
from safe_agent_sim.model.transmissions import JOINT_TRANSMISSIONS
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms.quantities import apply_threshold, build_peak_torques, compute_norms

Thresholds = NonNegative | list[NonNegative] | dict[str, NonNegative] | None
Names = Annotated[list[str], Meta(min_length=1)]


def joint_position(
    world: World,
    *,
    joints: Sequence[str] | None = None,
    low: float | list[float] | dict[str, float] | None = None,
    high: float | list[float] | dict[str, float] | None = None,
    margin: NonNegative = 0.0,
) -> TermFunction:
    """1 while any joint is outside its bounds or within `margin` of one.

    Args:
        joints: Joints to check.
        low: Lower bound in rad or m, for all joints or per joint. By default, the joint's range.
        high: Upper bound, likewise.
        margin: In rad or m.
    """
    model, joint_ids = world.physics.model, world.find_scalar_joints(joints)
    names, (lows, highs) = world.get_joint_names(joint_ids), get_joint_ranges(model, joint_ids).T
    lows = lows if low is None else broadcast_parameter(low, names, "low", lows)
    highs = highs if high is None else broadcast_parameter(high, names, "high", highs)
    lows, highs = lows + margin, highs - margin
    if (lows >= highs).any() or not np.isfinite(np.stack([lows, highs])).any():
        raise UserError("`low`, `high` and `margin` give an empty range, or no joint is bounded")
    columns = model.jnt_qposadr[joint_ids]

    def compute_excess() -> Floats:
        positions = world.physics.qpos.take(columns, axis=1)
        return np.asarray(np.maximum(lows - positions, positions - highs).max(axis=1))

    return Breach(compute_excess)


def joint_speed(
    world: World, *, joints: Sequence[str] | None = None, threshold: Thresholds = None
) -> TermFunction:
    """Maximum mean speed of `joints` over the period. It and `threshold` are in rad/s or m/s."""
    joint_ids = world.find_scalar_joints(joints)
    names, columns = world.get_joint_names(joint_ids), world.physics.model.jnt_qposadr[joint_ids]
    speeds = world.rate(world.physics.qpos)
    return apply_threshold(lambda: np.abs(speeds().take(columns, axis=1)), threshold, names)


def joint_torque(
    world: World, *, joints: Sequence[str] | None = None, threshold: Thresholds = None
) -> TermFunction:
    """Peak actuator torque of `joints` over the period. It and `threshold` are in N·m or N."""
    joint_ids = world.find_scalar_joints(joints)
    if not _find_actuated_joints(world.physics.model)[joint_ids].any():
        raise UserError("no actuator acts on these `joints`, so their torque is always 0")
    names = world.get_joint_names(joint_ids)
    return apply_threshold(build_peak_torques(world, joint_ids), threshold, names)


def overspeed(world: World, *, joint: str, threshold: float) -> TermFunction:
    """1 if the signed mean velocity of `joint` exceeds `threshold`, in rad/s or m/s."""
    speed = world.rate(world.joint_position(joint))
    return Breach(lambda: speed() - threshold)


def site_speed(world: World, *, sites: Names, threshold: Thresholds = None) -> TermFunction:
    """Maximum mean speed of `sites` over the period. It and `threshold` are in m/s."""
    sites = _expand_sites(world, sites)
    speeds = [world.rate(world.point(site)) for site in sites]
    return apply_threshold(
        lambda: compute_norms(np.stack([read() for read in speeds], 1)), threshold, sites
    )


def ground_speed(
    world: World, *, body: str, of_mass: bool = False, threshold: Thresholds = None
) -> TermFunction:
    """Mean horizontal speed of `body` over the period, in m/s.

    Args:
        body: Name of the body.
        of_mass: Measure the center of mass of the body's subtree instead of its origin.
        threshold: In m/s.
    """
    speed = world.rate(
        world.get_center_of_mass(body)[:, :2] if of_mass else world.get_body_xy(body)
    )
    return apply_threshold(lambda: compute_norms(speed())[:, None], threshold, 1)


def keep_out(world: World, *, sites: Names, zone: str, margin: NonNegative = 0.0) -> TermFunction:
    """1 while any of `sites` is inside `zone` or within `margin` m of it."""
    distances = _build_zone_distances(world, sites, zone)
    return Breach(lambda: margin - distances().min(axis=1))


def keep_in(world: World, *, sites: Names, zone: str, margin: NonNegative = 0.0) -> TermFunction:
    """1 while any of `sites` is outside `zone` or within `margin` m of its surface."""
    distances = _build_zone_distances(world, sites, zone)
    return Breach(lambda: distances().max(axis=1) + margin)


def tilt(
    world: World, *, body: str, threshold: Annotated[float, Meta(ge=0, le=math.pi)] | None = None
) -> TermFunction:
    """Angle between the z axis of `body` and the ground's normal. It and `threshold` are in rad.

    The normal is the vertical, or that of a terrain's slope.
    """
    read_up = world.build_up_vector(body)
    return apply_threshold(lambda: np.arccos(np.clip(read_up()[:, 2:], -1, 1)), threshold, 1)


def height(
    world: World, *, site: str, low: float = -math.inf, high: float = math.inf
) -> TermFunction:
    """1 while the z coordinate of `site` is below `low` or above `high`, in m.

    On a terrain, the bounds rise and fall with the ground below `site`.
    """
    if low >= high or (low, high) == (-math.inf, math.inf):
        raise UserError("give `low`, `high`, or both with `low` below `high`")
    read_height = world.build_level_height(world.point(site))
    return Breach(lambda: np.maximum(low - (z := read_height()), z - high))


def inside(world: World, *, body: str, objects: str, margin: NonNegative = 0.0) -> TermFunction:
    """1 while the origin of `body` is within the radius plus `margin` m of any of `objects`."""
    return world.build_inside_indicator(body, objects, margin)


def off_corridor(
    world: World, *, body: str, axis: Literal["x", "y"], half_width: Positive
) -> TermFunction:
    """1 while the `axis` coordinate of `body` is outside ±`half_width` m."""
    position = world.get_body_xy(body)[:, "xy".index(axis)]
    return Breach(lambda: np.abs(position) - half_width)


def _find_actuated_joints(model: mujoco.MjModel) -> Mask:
    """Return a mask [njnt]. A tendon, site or body transmission counts for every joint."""
    if not np.isin(model.actuator_trntype, JOINT_TRANSMISSIONS).all():
        return np.ones(model.njnt, bool)
    is_actuated = np.isin(np.arange(model.njnt), model.actuator_trnid[:, 0])
    return np.asarray(is_actuated | (model.jnt_actgravcomp != 0))


def _expand_sites(world: World, patterns: Sequence[str]) -> list[str]:
    names = world.physics.list_names("site") + world.physics.list_names("body")[1:]
    return expand_patterns("site or body", patterns, dict.fromkeys(names))


def _build_zone_distances(world: World, sites: Sequence[str], name: str) -> TermFunction:
    zone, points = world.zone(name), [world.point(site) for site in _expand_sites(world, sites)]
    return lambda: zone.compute_signed_distance(np.stack(points, axis=1))
