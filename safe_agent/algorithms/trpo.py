"""Primal-dual TRPO: a natural gradient step on the Lagrangian (Schulman et al., 1502.05477)."""

import torch

from safe_agent.algorithms import Metrics
from safe_agent.algorithms.cpo_step import compute_steepest_step
from safe_agent.algorithms.on_policy import OnPolicyBatch, PrimalDualLearner
from safe_agent.algorithms.trust_region import LocalModel
from safe_agent.common.config import TRPOSettings


class TRPO(PrimalDualLearner[TRPOSettings]):
    """Maximizes mean(π′/π · A) subject to KL ≤ `max_kl`, for the Lagrangian's advantages A."""

    def _update_actor(self, batch: OnPolicyBatch, step_scale: float) -> Metrics:
        max_kl = step_scale * self._settings.max_kl
        advantages = self._compute_lagrangian_advantages(batch)[:, None]
        model = LocalModel(self._actor, batch, advantages, self._settings, self._generator)
        step = torch.from_numpy(compute_steepest_step(model.gradients[0], max_kl))
        result = model.run_line_search(step, max_kl, lambda changes: bool(changes[0] >= 0))
        return {"kl": result.kl, "step_fraction": result.fraction}
