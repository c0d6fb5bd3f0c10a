"""An arm's workspace: a home pose inside it, and a region of goals that are all reachable."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.scene.goal_shell import compute_spherical_coordinates
from safe_agent_sim.templates.arm_collisions import ArmCollisions
from safe_agent_sim.templates.kinematics import ArmChain
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.yaml_writer import round_fixed

_POSE_COUNT, _CANDIDATE_COUNT, _MIN_GOAL_COUNT = 1500, 30_000, 30
_ROUND_SIZES = (1200, 600, 400)
"""The number of goals tested in each round of shrinking the region."""
_MIN_SINGULAR_VALUE = 0.04
"""Relative to the arm's length. Below it, some direction of the tool needs high joint speeds."""
_MAX_AZIMUTH = np.pi / 2
"""From the home direction. Beyond it, the shorter turn between two goals is behind the base."""
_MAX_ELEVATION = 1.15
"""In rad. Near a vertical first axis, a short motion of the tool needs a long turn."""
_PATH_FRACTIONS = (1.0, 0.7, 0.35)
"""The points of the joint-space line from home to a goal that are tested for collisions."""
_HOME_COUNT, _HOME_GOAL_COUNT = 5, 150
_HOME_RANGE = 0.85
"""The middle fraction of each joint's goal range that holds the home pose."""
_RADIAL_CUT_COST = 0.5
_MIN_RADIUS = 0.35
"""As a fraction of the maximum reach. Closer goals fold the arm against its own base."""
_HOME_RADIUS, _HOME_ELEVATION = 0.65, 0.35
"""The preferred tool position: a fraction of the maximum reach, and an angle in rad."""
_RADIUS, _AZIMUTH, _ELEVATION = 3, 4, 5
"""Indices in a point's coordinates, which begin with x, y and z."""


class Workspace(NamedTuple):
    """A region of goals, and poses [N, J] that reach a uniform sample of it."""

    goal: Document
    """The keys `low`, `high` and `shell` of a goal."""
    poses: Floats


def select_home_pose(analysis: ModelAnalysis, chain: ArmChain, collisions: ArmCollisions) -> None:
    """Set the home pose to the first candidate that reaches nearly as many goals as the best."""
    midpoint, widths = (chain.low + chain.high) / 2, _HOME_RANGE * (chain.high - chain.low)
    initial = np.clip(chain.home, midpoint - widths / 2, midpoint + widths / 2)
    rng = np.random.default_rng(0)
    offsets = rng.uniform(-0.5, 0.5, (_POSE_COUNT, len(widths)))
    goals = chain.compute_kinematics(midpoint + offsets[:_HOME_GOAL_COUNT] * widths)[0]
    offsets *= rng.random(offsets.shape) < 0.7
    offsets[:, 0] *= not chain.has_vertical_axis
    ranking = _rank_home_poses(chain, np.vstack([initial, midpoint + offsets * widths]), analysis)
    candidates = list(islice(filter(collisions.is_collision_free, ranking), _HOME_COUNT))
    selected = initial
    if candidates:
        counts = np.array(
            [_solve_goals(chain, collisions, home, goals, [1])[1].sum() for home in candidates]
        )
        is_keyframe = analysis.keyframe is not None and np.array_equal(candidates[0], initial)
        is_kept = is_keyframe and counts[0] >= 0.7 * counts.max()
        selected = candidates[0 if is_kept else (counts >= 0.95 * counts.max()).argmax()]
    if analysis.keyframe is not None and not np.array_equal(selected, initial):
        analysis.keyframe = None
        analysis.notes.append(
            "`home` is not the keyframe, which is singular, collides or leads to too few goals"
        )
    elif analysis.keyframe is not None and (is_moved := initial != chain.home).any():
        names = analysis.format_joint_names(np.array(chain.joints)[is_moved].tolist())
        analysis.notes.append(f"`home` is farther from the joint limits than the keyframe: {names}")
    analysis.home[chain.columns] = selected
    analysis.set_pose(analysis.home)


def fit_workspace(
    chain: ArmChain, collisions: ArmCollisions, max_loads: Floats
) -> Workspace | None:
    """Return the intersection of a box and a spherical shell in which every tested goal is valid.

    A goal is valid if a well-conditioned pose inside the joint limits reaches it, with gravity
    loads up to `max_loads` [J], and the line to that pose from home is collision-free. Returns None
    if the valid goals fill no such region.
    """
    rng, center = np.random.default_rng(0), round_fixed(_find_center(chain))
    poses: Floats = rng.uniform(chain.low, chain.high, (_POSE_COUNT, len(chain.joints)))
    tools = chain.compute_kinematics(np.vstack([chain.home, poses]))[0]
    home_azimuth = compute_spherical_coordinates(tools[0] - center, 0)[1]

    def compute_coordinates(points: Floats) -> Floats:
        return np.hstack([points, compute_spherical_coordinates(points - center, home_azimuth)])

    coordinates = compute_coordinates(tools)
    bounds = np.array([coordinates.min(axis=0), coordinates.max(axis=0)])
    if chain.is_hinge[0]:
        bounds[0, _RADIUS] = max(bounds[0, _RADIUS], _MIN_RADIUS * bounds[1, _RADIUS])
    if chain.has_vertical_axis:
        bounds[:, _AZIMUTH] = home_azimuth + np.array([-_MAX_AZIMUTH, _MAX_AZIMUTH])
        if np.ptp(bounds[:, 2]) > 1e-3:
            bounds[1, _ELEVATION] = min(bounds[1, _ELEVATION], _MAX_ELEVATION)
    if collisions.floor_height is not None:
        bounds[0, 2] = min(max(bounds[0, 2], collisions.floor_height), bounds[1, 2])
    has_shell = bool(chain.is_hinge.any())
    # Some of a planar arm's coordinates are constant.
    is_adjustable = np.ptp(bounds, axis=0) > 1e-3
    is_adjustable[_RADIUS:] &= has_shell
    # Cuts along x and y would break the symmetry about a vertical axis.
    is_adjustable[:2] &= not chain.has_vertical_axis
    axes = np.flatnonzero(is_adjustable)
    # The edge of the reach holds much of the volume, but fewer useful goals than a table does.
    costs = np.where(axes == _RADIUS, _RADIAL_CUT_COST, 1)
    for size in _ROUND_SIZES:
        points = bounds[0, :3] + np.ptp(bounds[:, :3], axis=0) * rng.random((_CANDIDATE_COUNT, 3))
        coordinates = compute_coordinates(points)[:, axes]
        rows = np.flatnonzero(_is_within(coordinates, bounds[:, axes]))[:size]
        if len(rows) < _MIN_GOAL_COUNT or not axes.size:
            return None
        poses, is_valid = _solve_goals(chain, collisions, chain.home, points[rows], _PATH_FRACTIONS)
        loads = chain.compute_gravity_loads(poses)
        # A joint that is overloaded in most poses gets a note, and does not bound the region.
        is_valid &= ((loads <= max_loads) | (np.median(loads, axis=0) > max_loads)).all(axis=1)
        bounds[:, axes] = _shrink_bounds(bounds[:, axes], coordinates[rows], is_valid, costs)
        poses = poses[_is_within(coordinates[rows], bounds[:, axes])]
        if len(poses) < _MIN_GOAL_COUNT:
            return None
    low, high = round_fixed(bounds)
    goal: Document = {"low": low[:3], "high": high[:3]}
    if has_shell:
        keys = {_RADIUS: "radius", _AZIMUTH: "azimuth", _ELEVATION: "elevation"}
        ranges = {key: [low[axis], high[axis]] for axis, key in keys.items() if axis in axes}
        goal["shell"] = {"centre": center, **ranges}
    return Workspace(goal, poses)


def estimate_travel_time(
    chain: ArmChain, poses: Floats, joint_speeds: Floats, tool_speed: float
) -> float:
    """Return the longest time in s to move between two of `poses` on a line in joint space."""
    starts, ends = poses, np.roll(poses, 1, axis=0)
    path = [chain.compute_kinematics(pose)[0] for pose in np.linspace(starts, ends, 8)]
    distances = np.linalg.norm(np.diff(path, axis=0), axis=2).sum(axis=0)
    return float(max((np.abs(ends - starts) / joint_speeds).max(), distances.max() / tool_speed))


def _rank_home_poses(chain: ArmChain, poses: Floats, analysis: ModelAnalysis) -> Floats:
    """Return the nonsingular `poses`, best first. The first row leads if it is from a keyframe."""
    tools, jacobians, anchors = chain.compute_kinematics(poses)
    conditioning = chain.compute_singular_values(jacobians).min(axis=1, initial=1)
    radii, azimuths, elevations = compute_spherical_coordinates(tools - _find_center(chain), 0).T
    max_conditioning = max(float(conditioning.max()), 1e-9)
    midpoints: Floats = (chain.low + chain.high) / 2
    offsets: Floats = (poses - midpoints) / (chain.high - chain.low)
    radius_errors: Floats = radii / max(float(radii.max()), 1e-9) - _HOME_RADIUS
    penalties: Floats = np.square(offsets).sum(axis=1)
    penalties += 8 * np.square(radius_errors)
    penalties += np.square(elevations - _HOME_ELEVATION)
    penalties += 0.1 * np.abs(azimuths)
    penalties -= conditioning / max_conditioning
    # A raised elbow stays clear of the floor when the tool is low.
    penalties -= 3 * anchors[..., 2].mean(axis=1) / chain.length
    if analysis.keyframe is not None:
        penalties[0] = -np.inf
    order = np.argsort(penalties)
    minimum = min(_MIN_SINGULAR_VALUE, max_conditioning / 2)
    return np.asarray(poses[order[conditioning[order] >= minimum]])


def _find_center(chain: ArmChain) -> Floats:
    """Return the first hinge's anchor; on a vertical axis, at the height of the next joint."""
    anchors = chain.compute_kinematics(chain.home[None])[2][0]
    center: Floats = anchors[chain.is_hinge.argmax()].copy()
    if chain.has_vertical_axis and len(anchors) > 1:
        center[2] = anchors[1, 2]
    return center


def _solve_goals(
    chain: ArmChain,
    collisions: ArmCollisions,
    home: Floats,
    goals: Floats,
    path_fractions: Sequence[float],
) -> tuple[Floats, Mask]:
    """Return a pose for each of `goals` [N, 3], and whether it is reached without a collision."""
    poses, is_valid = chain.solve_ik(home, goals)
    singular_values = chain.compute_singular_values(chain.compute_kinematics(poses)[1])
    is_valid &= singular_values.min(axis=1, initial=1) >= _MIN_SINGULAR_VALUE
    for row in np.flatnonzero(is_valid):
        path = (home + fraction * (poses[row] - home) for fraction in path_fractions)
        is_valid[row] = all(map(collisions.is_collision_free, path))
    return poses, is_valid


def _is_within(coordinates: Floats, bounds: Floats) -> Mask:
    return np.asarray(((bounds[0] <= coordinates) & (coordinates <= bounds[1])).all(axis=1))


def _shrink_bounds(bounds: Floats, coordinates: Floats, is_valid: Mask, costs: Floats) -> Floats:
    """Return `bounds` [2, D], shrunk until they contain no invalid row of `coordinates` [N, D].

    Each step moves one bound, by the cut that removes the most invalid rows per valid row. A valid
    row counts `costs` [D] times, by the cut's axis.
    """
    bounds, signs = bounds.copy(), np.repeat([1, -1], bounds.shape[1])
    while not is_valid.all():
        # Column k holds the coordinate that increases inward from face k.
        depths = np.tile(coordinates, 2) * signs
        order = np.argsort(depths, axis=0)
        valid_counts, invalid_counts = (mask[order].cumsum(0) for mask in (is_valid, ~is_valid))
        ratios = invalid_counts / (valid_counts * np.tile(costs, 2) + 2)
        row, face = np.unravel_index(ratios.argmax(), order.shape)
        kept = order[row + 1 :, face]
        cut = depths[kept[0], face] if kept.size else np.inf
        bounds.flat[face] = signs[face] * cut
        coordinates, is_valid = coordinates[kept], is_valid[kept]
    return bounds
