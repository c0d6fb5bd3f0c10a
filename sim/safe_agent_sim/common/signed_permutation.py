"""Signed permutations, and how to find one from samples and their mirror images."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices, Mask

_MIN_SPREAD = 1e-6
"""Relative to a column's magnitude. Below it, variation is float32 rounding error."""
_MIN_MISMATCH_FRACTION = 0.03
"""Of the rows. Fewer mismatches are rare events, such as a contact on only one side."""
_TIE_BREAK = 1e-6


class SignedPermutation(NamedTuple):
    """The map x ↦ signs · x[indices]. Every one here is its own inverse."""

    indices: Indices
    signs: Floats

    @classmethod
    def create_diagonal(cls, size: int, sign: float = 1.0) -> Self:
        """Return the map that multiplies each of `size` values by `sign`."""
        return cls(np.arange(size), np.full(size, sign))

    @classmethod
    def concatenate(cls, blocks: Sequence["SignedPermutation"]) -> Self:
        """Return the map that applies each of `blocks` to its own consecutive slice."""
        starts = np.cumsum([0, *(block.size for block in blocks)])
        indices = [block.indices + start for block, start in zip(blocks, starts, strict=False)]
        return cls(np.concatenate(indices), np.concatenate([block.signs for block in blocks]))

    @property
    def size(self) -> int:
        return len(self.indices)

    @property
    def is_identity(self) -> bool:
        return bool((self.indices == np.arange(self.size)).all() and (self.signs > 0).all())

    def apply(self, values: Floats) -> Floats:
        """Map the last axis of `values`."""
        return np.asarray(self.signs * values[..., self.indices])

    def select_range(self, start: int, stop: int) -> "SignedPermutation":
        """Return the map of the values from `start` to `stop`, which must map among themselves."""
        return SignedPermutation(self.indices[start:stop] - start, self.signs[start:stop])

    def remove_signs(self) -> "SignedPermutation":
        """Return the permutation alone, which is how the map acts on magnitudes."""
        return SignedPermutation(self.indices, np.ones(self.size))


class ColumnMatch(NamedTuple):
    """The result of `match_columns`. A constant or unmatched column maps to itself."""

    permutation: SignedPermutation
    is_unmatched: Mask
    is_constant: Mask


def compute_mirror_errors(expected: Floats, actual: Floats) -> Floats:
    """Return each column's mean absolute error, divided by its mean absolute deviation.

    It is 0 for equal columns, and about 1.4 for independent ones with the same distribution.
    """
    values = np.concatenate([expected, actual])
    magnitudes = np.abs(values).mean(axis=0)
    spreads = np.abs(values - values.mean(axis=0)).mean(axis=0)
    errors = np.abs(actual - expected).mean(axis=0)
    return np.asarray(errors / np.maximum(spreads, _MIN_SPREAD * (magnitudes + _MIN_SPREAD)))


def find_mismatched_columns(expected: Floats, actual: Floats, tolerance: float) -> Mask:
    """Return the columns whose mirror error exceeds `tolerance` in more than a few rows."""
    is_different = ~np.isclose(expected, actual, rtol=0.01, atol=_MIN_SPREAD)
    is_frequent = is_different.mean(axis=0) > _MIN_MISMATCH_FRACTION
    return np.asarray(is_frequent & (compute_mirror_errors(expected, actual) > tolerance))


def match_columns(
    samples: Floats, mirrored: Floats, tolerance: float, groups: Sequence[object] | None = None
) -> ColumnMatch:
    """Find the signed permutation that maps each row of `samples` to that row of `mirrored`.

    Args:
        samples: [rows, columns].
        mirrored: The same quantities in the mirror image of each sample's state.
        tolerance: The largest `compute_mirror_errors` of a matched column.
        groups: A key per column. Among equal candidates, one with the same key is preferred.
    """
    sources = np.concatenate([samples, mirrored], dtype=float)
    targets = np.concatenate([mirrored, samples], dtype=float)
    size, variances = sources.shape[1], sources.var(axis=0)
    squares = np.square(sources).mean(axis=0)
    is_constant = variances <= _MIN_SPREAD**2 * (squares + 1)
    products = targets.T @ sources / len(sources)
    costs = squares + squares[:, None] - 2 * np.abs(products)
    costs /= variances + variances[:, None] + _MIN_SPREAD**2
    if groups is not None:
        keys = np.array([*map(str, groups)])
        costs += _TIE_BREAK * (keys != keys[:, None])
    costs[:, is_constant] = np.inf

    indices, signs, is_assigned = np.arange(size), np.ones(size), is_constant.copy()
    for column in np.argsort(costs.min(axis=1, initial=np.inf), kind="stable"):
        if not is_assigned[column]:
            other = np.where(is_assigned, np.inf, costs[column]).argmin()
            pair = [column, other]
            indices[pair], is_assigned[pair] = pair[::-1], True
            signs[pair] = -1 if products[column, other] < 0 else 1
    is_unmatched = find_mismatched_columns(signs * sources[:, indices], targets, tolerance)
    is_unmatched |= is_unmatched[indices]
    indices[is_unmatched], signs[is_unmatched] = np.flatnonzero(is_unmatched), 1
    return ColumnMatch(SignedPermutation(indices, signs), is_unmatched, is_constant)
