"""Regression and classification losses, each with its analytic gradient."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

MAX_LOG_RATE = 10.0


class Loss(NamedTuple):
    """Both functions take a network's outputs, and targets of the same shape."""

    compute: Callable[[Tensor, Tensor], Tensor]
    """The loss, summed over all elements."""
    compute_gradient: Callable[[Tensor, Tensor], Tensor]
    """Its gradient with respect to the outputs."""


def _compute_poisson_loss(log_rates: Tensor, targets: Tensor) -> Tensor:
    """Σ exp(x) − target · x, where exp continues along its tangent above `MAX_LOG_RATE`."""
    clamped = log_rates.clamp(max=MAX_LOG_RATE)
    return (clamped.exp() * (1 + log_rates - clamped) - targets * log_rates).sum()


SQUARED_ERROR = Loss(lambda outputs, targets: (outputs - targets).square().sum() / 2, torch.sub)
CROSS_ENTROPY = Loss(
    partial(binary_cross_entropy_with_logits, reduction="sum"),
    lambda logits, targets: logits.sigmoid() - targets,
)
POISSON = Loss(
    _compute_poisson_loss,
    lambda log_rates, targets: log_rates.clamp(max=MAX_LOG_RATE).exp() - targets,
)
