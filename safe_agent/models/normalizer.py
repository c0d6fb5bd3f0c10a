"""The observation normalizer, which maps raw observations to network inputs."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from safe_agent.common.outliers import (
    MAX_MAGNITUDE,
    MAX_RARE_DEVIATION,
    OUTLIER_RATIO,
    compute_robust_statistics,
)
from safe_agent.models.stored_module import StoredModule
from safe_agent.models.weight_tying import TensorMirror
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.signed_permutation import SignedPermutation

_TAIL_PROBABILITY, _MAX_TAIL_ROWS = 0.05, 4096
_MIN_TAIL_WIDTH = 0.03
"""In standard deviations. A value that saturates at a bound has no tail there to amplify."""
_CONSTANT_TOLERANCE = 1e-4
"""A column is mostly constant if half of its rows are within this of its median."""


class Normalizer(StoredModule):
    """Running statistics of the observations, and the features computed from them.

    The first `input_size` features are the actor's: each of its values standardized and, with
    `tail_features`, its amplified distance into the top and the bottom 5% of its distribution. A
    constraint is usually active at the edge of some value's range, which a network would otherwise
    need many violations to locate.
    """

    STATE_KEYS: ClassVar = {"lowest": "minimum", "highest": "maximum", "knees": "tail_quantiles"}
    CLIP = 10.0
    MIN_STD = 0.01
    """A channel that is constant in simulation must not amplify a real sensor's noise."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    minimum: Tensor
    maximum: Tensor
    tail_quantiles: Tensor
    tail_squares: Tensor
    offset: Tensor
    scale: Tensor
    floor: Tensor
    """A feature is (value − offset) · scale, clipped from floor to CLIP."""

    def __init__(self, spec: Spec, tail_features: bool) -> None:
        super().__init__()
        self._observation_size, size = spec.input_size, spec.state_size
        self.features_per_value = 3 if tail_features else 1
        self.input_size = self.features_per_value * self._observation_size
        self.feature_size = self.input_size + size - self._observation_size
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("minimum", torch.full((size,), torch.inf))
        self.register_buffer("maximum", torch.full((size,), -torch.inf))
        for name in ("tail_quantiles", "tail_squares"):
            self.register_buffer(
                name, torch.zeros(self.features_per_value - 1, self._observation_size)
            )
        self.register_buffer("offset", torch.zeros(self.feature_size))
        self.register_buffer("scale", torch.ones(self.feature_size))
        self.register_buffer("floor", torch.full((self.feature_size,), -self.CLIP))
        self.floor[self._observation_size : self.input_size] = 0
        self._mirror: TensorMirror | None = None

    def tie_statistics(self, state: SignedPermutation) -> SignedPermutation:
        """Keep the statistics symmetric under the map `state`, and return the features' map.

        Where a value changes sign, its upper and lower tail features swap.
        """
        self._mirror, size = TensorMirror(state), self._observation_size
        inputs, privileged = state.select_range(0, size), state.select_range(size, state.size)
        if self.features_per_value == 1:
            return state
        if self.count == 0:
            self.scale[2 * size : 3 * size] = -1
        upper, lower = (inputs.indices + size * (inputs.signs == sign) for sign in (-1, 1))
        tails = SignedPermutation(np.concatenate([upper, lower]), np.ones(2 * size))
        return SignedPermutation.concatenate([inputs, tails, privileged])

    def freeze(self) -> None:
        """Stop updates by making `count` infinite, which also freezes copies of the state."""
        self.count.fill_(torch.inf)

    def update(self, observations: Tensor) -> None:
        """Merge `observations` [batch, state_size] into the statistics."""
        if self.count.isinf():
            return
        observations, minimum, maximum = self._remove_outliers(observations)
        self.count += len(observations)
        weight = len(observations) / float(self.count)
        variance, mean = torch.var_mean(observations, dim=0, correction=0)
        shift = mean - self.mean
        self.variance.lerp_(variance, weight).add_(shift**2, alpha=weight * (1 - weight))
        self.mean.add_(shift, alpha=weight)
        torch.minimum(self.minimum, minimum, out=self.minimum)
        torch.maximum(self.maximum, maximum, out=self.maximum)
        if self._mirror:
            self._merge_mirrored_statistics(self._mirror)

        size, std = self._observation_size, self.variance.sqrt().clamp_(min=self.MIN_STD)
        offsets, scales = [self.mean[:size]], [1 / std[:size]]
        if len(self.tail_quantiles):
            values, signs = self._sample_tail_rows(observations)[:, :size], [[1.0], [-1.0]]
            quantiles = np.quantile(
                values.numpy(), [1 - _TAIL_PROBABILITY, _TAIL_PROBABILITY], axis=0
            )
            self.tail_quantiles.lerp_(torch.from_numpy(quantiles).float(), weight)
            tail_distances = ((values[:, None] - self.tail_quantiles) * torch.tensor(signs)).relu_()
            self.tail_squares.lerp_(tail_distances.square_().mean(dim=0), weight)
            widths = self.tail_squares.sqrt().clamp_(min=_MIN_TAIL_WIDTH * std[:size])
            offsets += self.tail_quantiles
            scales += torch.tensor(signs) / widths.clamp_(min=self.MIN_STD / 2)
        self.offset = torch.cat([*offsets, self.mean[size:]])
        self.scale = torch.cat([*scales, 1 / std[size:]])

    def _merge_mirrored_statistics(self, mirror: TensorMirror) -> None:
        """Pool the moments and extremes with those of the mirrored observations."""
        mean = mirror.project(self.mean)
        variance = self.variance + (self.mean - mean) ** 2
        self.mean, self.variance = mean, (variance + variance[mirror.indices]) / 2
        extremes = torch.stack([self.minimum, self.maximum])
        extremes = torch.cat([extremes, mirror.apply(extremes)])
        self.minimum, self.maximum = extremes.amin(dim=0), extremes.amax(dim=0)

    def _sample_tail_rows(self, observations: Tensor) -> Tensor:
        """Return at most `_MAX_TAIL_ROWS` rows, half of them mirror images if there is a mirror."""
        row_count = _MAX_TAIL_ROWS // 2 if self._mirror else _MAX_TAIL_ROWS
        rows = observations[:: -(-len(observations) // row_count)]
        return torch.cat([rows, self._mirror.apply(rows)]) if self._mirror else rows

    def _remove_outliers(self, observations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `observations` with medians for outliers, and each column's minimum and maximum.

        An outlier is far from both the running statistics and the rest of its batch. One within
        `MAX_RARE_DEVIATION` may be real, so it counts for the minimum and maximum. In a mostly
        constant column, such as a touch sensor's, it is the only signal and is not replaced.
        """
        minimum, maximum = observations.amin(dim=0), observations.amax(dim=0)
        # Before the first batch there are no running statistics, so every column is examined.
        radius = OUTLIER_RATIO * self.variance.sqrt().clamp_(min=self.MIN_STD) * (self.count > 0)
        lower = (self.mean - radius).clamp_(min=-MAX_MAGNITUDE)
        upper = (self.mean + radius).clamp_(max=MAX_MAGNITUDE)
        columns = (minimum < lower) | (maximum > upper)
        if not columns.any():
            return observations, minimum, maximum

        values = observations[:, columns]
        median, spread = (
            torch.from_numpy(statistic).to(values.dtype)
            for statistic in compute_robust_statistics(values.numpy())
        )
        deviations = (values - median).abs_()
        is_outlier = (values < lower[columns]) | (values > upper[columns])
        is_outlier &= deviations > OUTLIER_RATIO * spread.clamp(min=self.MIN_STD)
        is_implausible = is_outlier & (deviations > MAX_RARE_DEVIATION)
        is_implausible |= values.abs() > MAX_MAGNITUDE
        plausible = torch.where(is_implausible, median, values)
        minimum[columns], maximum[columns] = plausible.amin(dim=0), plausible.amax(dim=0)
        is_varying = deviations.median(dim=0).values > _CONSTANT_TOLERANCE
        cleaned = observations.clone()
        cleaned[:, columns] = torch.where(is_outlier & is_varying, median, plausible)
        return cleaned, minimum, maximum

    def forward(self, observations: Tensor) -> Tensor:
        """Return the features of `observations` [..., size].

        They may end after the actor's values, or continue with a critic's context, which is
        passed through.
        """
        size = len(self.mean)
        if observations.shape[-1] > size:
            return torch.cat([self(observations[..., :size]), observations[..., size:]], dim=-1)
        actor_values = observations[..., : self._observation_size]
        features = torch.cat(
            [*[actor_values] * (self.features_per_value - 1), observations], dim=-1
        )
        width = features.shape[-1]
        features.sub_(self.offset[:width]).mul_(self.scale[:width])
        return features.clamp_(max=self.CLIP).clamp_(min=self.floor[:width])
