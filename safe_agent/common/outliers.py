"""Detection of finite outliers in a batch, such as a sensor glitch of 1e6."""

from typing import NamedTuple

import numpy as np

from safe_agent_deploy.core.arrays import Floats

OUTLIER_RATIO = 100.0
"""An outlier is more than this many spreads from the median."""
MAX_RARE_DEVIATION = 1e4
"""Up to this far from the median, a rare value may be real: an impact in newtons, or a bonus."""
MAX_MAGNITUDE = 1e15
"""Larger values are outliers however frequent, since sums of their squares overflow float32."""
_RARE_FRACTION = 0.02
"""More than the rows of one environment in 64. More frequent values belong to the distribution."""
_MIN_RARE_ROWS = 3


class RobustStatistics(NamedTuple):
    """One value for each column."""

    median: Floats
    spread: Floats
    """The largest absolute deviation from `median`, apart from the most distant 2% of the rows."""


def compute_robust_statistics(values: Floats) -> RobustStatistics:
    """Return the column statistics of `values` [rows, columns], which has at least one row."""
    row_count = len(values)
    rare_count = min(max(int(_RARE_FRACTION * row_count), _MIN_RARE_ROWS), (row_count - 1) // 2)
    bounded = np.clip(values.astype(np.float64), -MAX_MAGNITUDE, MAX_MAGNITUDE)
    median = np.median(bounded, axis=0)
    index = row_count - 1 - rare_count
    return RobustStatistics(median, np.partition(np.abs(bounded - median), index, axis=0)[index])


def clip_outliers(values: Floats, min_spreads: Floats) -> Floats:
    """Clip outliers beyond `MAX_RARE_DEVIATION` to `OUTLIER_RATIO` spreads from the median.

    `values` is [rows, columns]. A column's spread counts as at least its entry of `min_spreads`.
    """
    median, spread = compute_robust_statistics(values)
    radius = OUTLIER_RATIO * np.maximum(spread, min_spreads)
    is_outlier = np.abs(values - median) > MAX_RARE_DEVIATION
    clipped = np.where(is_outlier, np.clip(values, median - radius, median + radius), values)
    return np.asarray(np.clip(clipped, -MAX_MAGNITUDE, MAX_MAGNITUDE))
