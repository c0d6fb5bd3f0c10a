"""Batched unit quaternions [..., 4], in MuJoCo's order (w, x, y, z)."""

import numpy as np

from safe_agent_deploy.core.arrays import Floats

_LEFT_INDICES = np.array([[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]])
_LEFT_SIGNS = np.array([[1, -1, -1, -1], [1, 1, -1, 1], [1, 1, 1, -1], [1, -1, 1, 1]])


def compute_axis_angle_quaternions(axes: Floats, angles: Floats) -> Floats:
    """Return the rotations [n, 4] by `angles` [n] in rad about the unit `axes`, [n, 3] or [3]."""
    halves = angles[:, None] / 2
    return np.hstack([np.cos(halves), np.sin(halves) * axes])


def multiply_quaternions(left: Floats, right: Floats) -> Floats:
    """Return the rotations `right` followed by `left`."""
    return np.asarray((_build_left_matrices(left) * right[..., None, :]).sum(axis=-1))


def convert_to_matrices(quaternions: Floats) -> Floats:
    """Return the rotation matrices [..., 3, 3]."""
    # With the rows [v, w·I + skew(v)], R = v·vᵀ + (w·I + skew(v))².
    rows = _build_left_matrices(quaternions)[..., 1:, :]
    vectors, blocks = rows[..., :1], rows[..., 1:]
    return np.asarray(vectors * vectors.swapaxes(-1, -2) + blocks @ blocks)


def _build_left_matrices(quaternions: Floats) -> Floats:
    return np.asarray(quaternions[..., _LEFT_INDICES] * _LEFT_SIGNS)
