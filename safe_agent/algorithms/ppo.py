"""Primal-dual PPO: the clipped objective (Schulman et al., arXiv 1707.06347) on the Lagrangian."""

import math
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safe_agent.algorithms import Metrics
from safe_agent.algorithms.on_policy import OnPolicyBatch, PrimalDualLearner
from safe_agent.common.config import PPOSettings
from safe_agent.models.backprop import Adam, ComputeConfig, TrainableMLP
from safe_agent_deploy.core.spec import Spec

_MAX_RATIO = 3.0
"""Beyond it, one bad sample would outweigh the whole minibatch (dual clip, arXiv 1912.09729)."""
_MAX_KL_FACTOR = 2.0
_KL_TOLERANCE = 1e-4
"""Above float32's rounding error for a zero step, so that backtracking always terminates."""
_LR_FACTOR_RANGE, _MIN_LR_SCALE = (0.8, 1.1), 0.01


class PPOMinibatch(NamedTuple):
    """Rows of an `OnPolicyBatch`, with the Lagrangian's advantages [batch]."""

    features: Tensor
    samples: Tensor
    log_probs: Tensor
    advantages: Tensor


class PPO(PrimalDualLearner[PPOSettings]):
    """PPO with a learning rate that adapts to each iteration's KL divergence.

    Clipping alone does not bound a step: as σ decreases, the same parameter change gives a larger
    divergence.
    """

    STATE_KEYS: ClassVar = {
        "mean": "_mean",
        "spread_adam": "_log_std_optimizer",
        "pace": "_lr_scale",
    }

    def __init__(self, spec: Spec, settings: PPOSettings, seed: int) -> None:
        super().__init__(spec, settings, seed)
        # In float32: a narrow Gaussian's density would amplify the rounding error of its mean.
        self._mean = TrainableMLP(self._actor.mean, ComputeConfig(self._device))
        self._log_std_optimizer = Adam(self._actor.log_std)
        self._lr_scale = 1.0

    def compute_actor_loss(self, batch: PPOMinibatch) -> Tensor:
        """Return −Σ min(min(r, 3) A, clip(r, 1 ± clip) A), differentiable by autograd."""
        ratios, clip = self._compute_ratios(self._actor(batch.features), batch), self._settings.clip
        unclipped = ratios.clamp(max=_MAX_RATIO) * batch.advantages
        return -torch.minimum(unclipped, ratios.clamp(1 - clip, 1 + clip) * batch.advantages).sum()

    @torch.no_grad()
    def _step_actor(self, batch: PPOMinibatch, lr: float) -> None:
        """Take one Adam step on `compute_actor_loss`."""
        means = self._mean(batch.features)[0]
        ratios = self._compute_ratios(means, batch)
        is_unclipped = (ratios - 1) * batch.advantages.sign() < self._settings.clip
        weights = torch.where(is_unclipped & (ratios < _MAX_RATIO), ratios * batch.advantages, 0)
        mean_gradients, log_std_gradients = self._actor.compute_log_prob_gradients(
            means, batch.samples, weights.neg_()
        )
        self._mean.apply_gradients(mean_gradients[None], self._lr_scale * lr)
        self._log_std_optimizer.step(log_std_gradients, lr)

    def _update_actor(self, batch: OnPolicyBatch, step_scale: float) -> Metrics:
        actor, settings = self._actor, self._settings
        advantages, start = self._compute_lagrangian_advantages(batch), actor.get_flat_parameters()
        tensors = batch.features, batch.samples, batch.log_probs, advantages
        for minibatch in self._sample_minibatches(settings.epochs, *tensors):
            self._step_actor(PPOMinibatch(*minibatch), step_scale * settings.actor_lr)
        kl = self._compute_kl(batch)
        factor = np.clip(math.sqrt(settings.max_kl / max(kl, 1e-12)), *_LR_FACTOR_RANGE)
        self._lr_scale = float(np.clip(self._lr_scale * factor, _MIN_LR_SCALE, 1))
        while math.isfinite(kl) and kl > max(_MAX_KL_FACTOR * settings.max_kl, _KL_TOLERANCE):
            fraction = math.sqrt(settings.max_kl / kl)
            actor.set_flat_parameters(start.lerp(actor.get_flat_parameters(), fraction))
            kl = self._compute_kl(batch)
        return {"kl": kl}

    def _compute_ratios(self, means: Tensor, batch: PPOMinibatch) -> Tensor:
        return (self._actor.compute_log_probs(means, batch.samples) - batch.log_probs).exp()

    @torch.no_grad()
    def _compute_kl(self, batch: OnPolicyBatch) -> float:
        means = self._actor(batch.features)
        return float(self._actor.compute_kl(means, batch.means, batch.log_std))
