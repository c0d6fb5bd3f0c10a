"""Readers for `sensor_msgs/LaserScan`, following its message definition and REP 117."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.lidar import bin_closeness

MAX_SCAN_PERIOD_SECONDS = 0.25
"""Caps the timing that a scanner reports, so that a wrong value cannot mask a failed scanner."""
_ANGLE_TOLERANCE = 1e-4
"""In radians. It covers the rounding of float32 angles and of six-digit labels."""
_MAX_SCAN_SPAN = 1.1 * math.tau
_BEARING_LABEL = re.compile(r"[+-]\d{1,3}(\.\d+)?(e-\d+)?")


def parse_bearings(labels: Sequence[str]) -> Floats | None:
    """Return the bearings in radians, or None unless all `labels` are signed degrees."""
    if not labels or not all(map(_BEARING_LABEL.fullmatch, labels)):
        return None
    return np.asarray(np.radians([float(label) for label in labels]))


def get_scan_timing(message: Any, measured_period: float) -> tuple[float, float]:
    """Return the seconds from the first ray to the last, and the seconds between scans.

    `measured_period` is used if the driver sets neither `scan_time` nor `time_increment`.
    """
    duration = abs(message.time_increment) * len(message.ranges)
    period = next((t for t in (message.scan_time, duration, measured_period) if t > 0), 0.0)
    period = min(period, MAX_SCAN_PERIOD_SECONDS)
    return min(duration, period) if duration > 0 else period, period


def read_distances(message: Any, max_range: float) -> Floats:
    """Return each ray's distance (m), clipped to `max_range`, with NaN for an invalid ray.

    -Inf (too close) reads 0. +Inf (no return) is free space only up to the scanner's `range_max`.
    NaN and finite values outside [`range_min`, `range_max`] are invalid.
    """
    # With limits left unset, every ray would read as nothing in range.
    if not message.range_min < message.range_max:
        raise UserError("its range_max is not above its range_min")
    ranges = np.asarray(message.ranges, np.float64)
    is_measurement = (ranges >= message.range_min) & (ranges <= message.range_max)
    distances = np.where(is_measurement, ranges, np.nan)
    distances[ranges == -np.inf] = 0
    distances[ranges == np.inf] = message.range_max
    return np.asarray(np.minimum(distances, max_range))


def resample_ranges(message: Any, bearings: Floats, max_range: float) -> Floats:
    """Return the shortest valid distance (m) in the sector around each of `bearings` (rad).

    Adjacent sectors touch, so an obstacle between two bearings is never lost.
    """
    distances = read_distances(message, max_range)
    angles, increment = _get_ray_angles(message), abs(message.angle_increment)
    _, starts, ends = _find_sector_rays(angles, bearings, increment)
    _require_rays(starts, ends, bearings, "the scan does not cover")
    sector_width = max(float(np.diff(np.sort(bearings)).max(initial=0)), increment)
    is_valid = np.isfinite(distances)
    order, starts, ends = _find_sector_rays(angles[is_valid], bearings, sector_width / 2)
    _require_rays(starts, ends, bearings, "no valid ray is near")
    # reduceat needs every index, including an end, to be within the array.
    sorted_distances = np.append(distances[is_valid][order], np.inf)
    return np.minimum.reduceat(sorted_distances, np.column_stack([starts, ends]).ravel())[::2]


def compute_closeness(message: Any, bin_count: int, max_range: float) -> Floats:
    """Return the `lidar` term's reading [bin_count] in [0, 1], with each return as an object."""
    distances = read_distances(message, max_range)
    is_valid = np.isfinite(distances)
    closeness = 1 - distances[is_valid] / max_range
    angles = _get_ray_angles(message)[is_valid] % math.tau
    bins = (angles * (bin_count / math.tau)).astype(np.intp) % bin_count
    # A sector without a valid ray must not read as free space.
    if empty_bins := np.flatnonzero(np.bincount(bins, minlength=bin_count) == 0).tolist():
        raise UserError(f"no valid ray falls in bin {empty_bins[0]} of {bin_count}")
    return bin_closeness(closeness[None], angles[None], bin_count).ravel()


def _get_ray_angles(message: Any) -> Floats:
    start, increment, ray_count = message.angle_min, message.angle_increment, len(message.ranges)
    if not (math.isfinite(start) and abs(increment) * (ray_count - 1) <= _MAX_SCAN_SPAN):
        raise UserError(
            f"angle_min {start:g} and angle_increment {increment:g} do not fit "
            f"{ray_count} rays in one revolution; expected radians"
        )
    return np.asarray(start + increment * np.arange(ray_count))


def _find_sector_rays(
    angles: Floats, bearings: Floats, half_width: float
) -> tuple[Indices, Indices, Indices]:
    """Return ray indices sorted by angle, and the slice of them within each bearing's sector.

    The indices repeat for three revolutions, so that a sector can cross the wrap-around.
    """
    wrapped = angles % math.tau
    order = np.argsort(wrapped)
    unrolled = np.concatenate([wrapped[order] + turn * math.tau for turn in (-1, 0, 1)])
    centers, margin = bearings % math.tau, half_width + _ANGLE_TOLERANCE
    starts, ends = np.searchsorted(unrolled, [centers - margin, centers + margin])
    return np.tile(order, 3), starts, ends


def _require_rays(starts: Indices, ends: Indices, bearings: Floats, problem: str) -> None:
    if empty_bearings := bearings[starts == ends].tolist():
        raise UserError(f"{problem} the bearing {math.degrees(empty_bearings[0]):+.4g}°")
