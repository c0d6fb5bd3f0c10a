"""The on-policy actor: a Gaussian with a state-independent standard deviation.

The unit action is the tanh of a sample. Probabilities refer to the sample, so they have no tanh
correction.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from safe_agent.models.networks import EnsembleMLP
from safe_agent.models.weight_tying import TensorMirror
from safe_agent_sim.common.signed_permutation import SignedPermutation


class GaussianActor(nn.Module):
    """N(mean(observation), σ²). Means and samples are [batch, actuators]."""

    def __init__(self, mean: EnsembleMLP, action_size: int, std: float) -> None:
        super().__init__()
        self.mean = mean
        self.log_std = nn.Parameter(torch.full((action_size,), math.log(std)))
        self._log_std_mirror: TensorMirror | None = None
        self._parameter_mirror: TensorMirror | None = None

    def tie_weights(self, inputs: SignedPermutation, actions: SignedPermutation) -> None:
        """Make the mean equivariant, and give mirrored actuators the same σ."""
        layers, log_std = self.mean.tie_weights(inputs, actions), actions.remove_signs()
        # `parameters` yields all weights, then all biases.
        flat = SignedPermutation.concatenate([log_std, *layers[::2], *layers[1::2]])
        self._log_std_mirror = TensorMirror(log_std, self.log_std.device)
        self._parameter_mirror = TensorMirror(flat, self.log_std.device)

    def project_parameters(self, flat: Tensor) -> Tensor:
        """Project parameters or gradients [..., parameters] onto the tied ones, if any are."""
        return self._parameter_mirror.project(flat) if self._parameter_mirror else flat

    def forward(self, observations: Tensor) -> Tensor:
        """Return the means for normalized `observations`."""
        means: Tensor = self.mean(observations)[0]
        return means

    def compute_log_probs(self, means: Tensor, samples: Tensor) -> Tensor:
        """Return the log densities [batch] of `samples`, up to a constant."""
        z_scores = (samples - means) * (-self.log_std).exp()
        return -z_scores.square().sum(dim=1) / 2 - self.log_std.sum()

    def compute_log_prob_gradients(
        self, means: Tensor, samples: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of Σ weights · log_probs with respect to `means` and to log σ."""
        inverse_std = (-self.log_std).exp()
        z_scores = (samples - means) * inverse_std
        log_std_gradients = weights @ (z_scores.square() - 1)
        if self._log_std_mirror:
            log_std_gradients = self._log_std_mirror.project(log_std_gradients)
        return z_scores * inverse_std * weights[:, None], log_std_gradients

    def compute_kl(self, means: Tensor, old_means: Tensor, old_log_std: Tensor) -> Tensor:
        """Return KL(old ‖ current), averaged over the batch."""
        second_moment = (2 * old_log_std).exp() + (means - old_means).square().mean(dim=0)
        terms = self.log_std - old_log_std + second_moment * (-2 * self.log_std).exp() / 2 - 0.5
        return terms.sum()

    def create_fisher_product(self, observations: Tensor) -> Callable[[Tensor], Tensor]:
        """Return v ↦ Fv, where F is the Hessian of `compute_kl` at the current parameters.

        F is Jᵀ diag(σ⁻²) J, averaged over `observations`, for the mean network, and 2 for log σ.
        """
        parameters, means = list(self.mean.parameters()), self(observations)
        precision = (-2 * self.log_std.detach()).exp() / len(observations)
        # Jᵀu is linear in u, so differentiating it with respect to u multiplies by J.
        cotangent = torch.zeros_like(means, requires_grad=True)
        vjp = flatten_tensors(torch.autograd.grad(means, parameters, cotangent, create_graph=True))

        def multiply_vector(vector: Tensor) -> Tensor:
            log_std_part, mean_part = vector[: len(self.log_std)], vector[len(self.log_std) :]
            (jvp,) = torch.autograd.grad(vjp, cotangent, mean_part, retain_graph=True)
            products = torch.autograd.grad(means, parameters, jvp * precision, retain_graph=True)
            return self.project_parameters(flatten_tensors([2 * log_std_part, *products]))

        return multiply_vector

    def get_flat_parameters(self) -> Tensor:
        """Return a flat copy of log σ, followed by the mean network's parameters."""
        return flatten_tensors(list(self.parameters())).detach()

    @torch.no_grad()
    def set_flat_parameters(self, flat: Tensor) -> None:
        """The inverse of `get_flat_parameters`."""
        parameters, flat = list(self.parameters()), self.project_parameters(flat)
        chunks = flat.split_with_sizes([parameter.numel() for parameter in parameters])
        for parameter, chunk in zip(parameters, chunks, strict=True):
            parameter.copy_(chunk.view_as(parameter))


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` into one vector."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
