"""Out-of-distribution detection, so that no network is trusted far from its training data."""

from typing import NamedTuple

import torch
from torch import Tensor

_MIN_VARIANCE = 0.02
"""Of standardized features. Values that are exactly correlated in simulation are not on a robot."""
_TAIL_FRACTION, _THRESHOLD_MARGIN = 1e-4, 2.0


class NoveltyDetector(NamedTuple):
    """The Mahalanobis distance divided by √D, which is about 1 for in-distribution data.

    Unlike per-feature ranges, it detects readings that are each in range but jointly inconsistent.
    """

    mean: Tensor
    """[D]."""
    whitening: Tensor
    """[D, D]."""
    threshold: float

    @classmethod
    def fit(cls, features: Tensor, spans: Tensor) -> "NoveltyDetector":
        """Fit standardized `features` [N, D]. `spans` [D] are their ranges during training."""
        size, mean = features.shape[1], features.mean(dim=0)
        centered = (features - mean).double()
        covariance = centered.T @ centered / len(centered)
        # A feature that is constant here, such as a touch sensor, may still cover its span.
        is_constant = covariance.diagonal() < _MIN_VARIANCE
        covariance.diagonal().add_(is_constant * (spans / 4).square())
        variances, axes = torch.linalg.eigh(covariance)
        whitening = (axes / ((variances + _MIN_VARIANCE) * size).sqrt()).float()
        quantile = cls(mean, whitening, 0.0)(features).quantile(1 - _TAIL_FRACTION)
        return cls(mean, whitening, _THRESHOLD_MARGIN * max(float(quantile), 2.0))

    def __call__(self, features: Tensor) -> Tensor:
        """Return the novelty [batch, 1] of the first D columns of `features`."""
        whitened = (features[:, : len(self.mean)] - self.mean) @ self.whitening
        return whitened.square().sum(dim=1, keepdim=True).sqrt()
