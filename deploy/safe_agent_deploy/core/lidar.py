"""Lidar binning, shared by the simulator's `lidar` term and the ROS bridge."""

import math

import numpy as np

from safe_agent_deploy.core.arrays import Floats


def bin_closeness(closeness: Floats, bearings: Floats, bin_count: int) -> Floats:
    """Bin points by bearing, keeping the largest closeness in each bin.

    A point counts in full in its own bin and is interpolated between the two adjacent bins, so
    that the reading is continuous in the bearing.

    Args:
        closeness: 1 - distance / range of each point, in [0, 1]. Shape (num_envs, point_count).
        bearings: Finite angles in radians, counterclockwise from the x axis. Same shape.
        bin_count: Number of equal sectors in a revolution. Bin 0 starts at bearing 0.

    Returns:
        Readings in [0, 1], with 0 where no point contributes. Shape (num_envs, bin_count).
    """
    positions = bearings * (bin_count / math.tau)
    floors = np.floor(positions)
    upper_values = (positions - floors) * closeness
    bins = floors.astype(np.intp)
    readings = np.zeros(len(closeness) * bin_count)
    row_starts = np.arange(0, len(readings), bin_count)[:, None]
    for targets, values in [
        (bins, closeness),
        (bins + 1, upper_values),
        (bins - 1, closeness - upper_values),
    ]:
        np.maximum.at(readings, (row_starts + targets % bin_count).ravel(), values.ravel())
    return readings.reshape(-1, bin_count)
