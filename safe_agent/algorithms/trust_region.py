"""Steps inside a trust region ½ xᵀHx ≤ δ, where H is known only by its products with vectors."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from safe_agent.algorithms.on_policy import OnPolicyBatch
from safe_agent.common.config import TrustRegionSettings
from safe_agent.models.distributions import GaussianActor, flatten_tensors

MatrixVectorProduct = Callable[[Tensor], Tensor]

_FISHER_SAMPLE_SIZE = 1024
_MAX_BACKTRACKS, _BACKTRACK_RATIO = 15, 0.8
_RANK_TOLERANCE = 1e3
"""In machine epsilons: directions with a smaller eigenvalue count as linearly dependent."""


class LineSearchResult(NamedTuple):
    """If no step was accepted, every field is zero."""

    fraction: float
    kl: float
    changes: Tensor
    """[batch, columns]: each sample's term of the surrogates' change, (π′/π − 1) · advantage."""


def solve_conjugate_gradients(
    product: MatrixVectorProduct, target: Tensor, iterations: int
) -> Tensor:
    """Approximate H⁻¹ `target`, where `product` multiplies a vector by H."""
    solution, residual, direction = torch.zeros_like(target), target, target
    error = initial_error = residual @ residual
    for _ in range(iterations):
        if error <= torch.finfo(target.dtype).eps ** 2 * initial_error:
            break
        h_direction = product(direction)
        step_size = error / (direction @ h_direction)
        solution, residual = solution + step_size * direction, residual - step_size * h_direction
        error, last_error = residual @ residual, error
        direction = residual + error / last_error * direction
    return solution


def compute_natural_basis(
    product: MatrixVectorProduct, gradients: Tensor, iterations: int
) -> Tensor:
    """Return H-orthonormal rows that span H⁻¹g for each row g of `gradients`.

    The best step lies in that span, and on this basis the trust region is a ball. The basis is
    orthonormal even where conjugate gradients stop early, so predicted changes stay exact.
    """
    targets = [row / row.abs().max() for row in gradients if row.any()]
    if not targets:
        return gradients[:0]
    solutions = torch.stack(
        [solve_conjugate_gradients(product, row, iterations) for row in targets]
    )
    gram = solutions.double() @ torch.stack([product(row) for row in solutions]).double().T
    norms = gram.diagonal().sqrt()
    if not gram.isfinite().all():
        raise FloatingPointError("the policy's gradient is not finite")
    eigenvalues, eigenvectors = torch.linalg.eigh(gram / norms / norms[:, None])
    is_independent = eigenvalues > _RANK_TOLERANCE * torch.finfo(gradients.dtype).eps
    whitening = eigenvectors[:, is_independent] / eigenvalues[is_independent].sqrt()
    coefficients: Tensor = whitening.T / norms
    return coefficients.to(solutions.dtype) @ solutions


class LocalModel:
    """The surrogates mean(π′/π · advantage), one per column, linearized at the current actor.

    `gradients` is [columns, directions], on a basis where the trust region is a ball.
    """

    def __init__(
        self,
        actor: GaussianActor,
        batch: OnPolicyBatch,
        advantages: Tensor,
        settings: TrustRegionSettings,
        generator: torch.Generator,
    ) -> None:
        self._actor = actor
        self._batch = batch
        self._advantages = advantages
        log_probs = actor.compute_log_probs(actor(batch.features), batch.samples)
        parameters = list(actor.parameters())
        backpropagate = partial(torch.autograd.grad, log_probs, parameters, retain_graph=True)
        columns = advantages.T / len(advantages)
        gradients = torch.stack([flatten_tensors(backpropagate(column)) for column in columns])
        gradients = actor.project_parameters(gradients)
        rows = torch.randperm(len(advantages), generator=generator)[:_FISHER_SAMPLE_SIZE]
        rows = rows.to(advantages.device)
        fisher = actor.create_fisher_product(batch.features[rows])
        self._basis = compute_natural_basis(
            lambda vector: fisher(vector) + settings.damping * vector,
            gradients,
            settings.cg_iterations,
        )
        self.gradients = (gradients.double() @ self._basis.double().T).cpu().numpy()

    @torch.no_grad()
    def run_line_search(
        self, step: Tensor, max_kl: float, accept: Callable[[Tensor], bool]
    ) -> LineSearchResult:
        """Apply the largest fraction of `step` within `max_kl` whose mean changes pass `accept`."""
        actor, batch = self._actor, self._batch
        start, full_step = actor.get_flat_parameters(), step.to(self._basis) @ self._basis
        for index in range(_MAX_BACKTRACKS):
            fraction = _BACKTRACK_RATIO**index
            actor.set_flat_parameters(start + fraction * full_step)
            means = actor(batch.features)
            kl = float(actor.compute_kl(means, batch.means, batch.log_std))
            log_ratios = actor.compute_log_probs(means, batch.samples) - batch.log_probs
            changes = log_ratios.expm1()[:, None] * self._advantages
            if kl <= max_kl and accept(changes.mean(dim=0).cpu()):
                return LineSearchResult(fraction, max(kl, 0), changes.cpu())
        actor.set_flat_parameters(start)
        return LineSearchResult(0.0, 0.0, torch.zeros(self._advantages.shape))
