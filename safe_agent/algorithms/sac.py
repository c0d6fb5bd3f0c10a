"""Primal-dual soft actor-critic, with a tuned temperature (Haarnoja et al., arXiv 1812.05905).

The entropy bonus enters only the reward's value: a cost critic must estimate the cost itself.
"""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from safe_agent.algorithms import Metrics
from safe_agent.algorithms.off_policy import OffPolicyLearner, join_critic_inputs
from safe_agent.common.config import SACSettings
from safe_agent_deploy.core.arrays import Floats

_TEMPERATURE_LR = 2e-3
_LOG_STD_CENTER, _LOG_STD_HALF_RANGE = -1.5, 2.5


class SAC(OffPolicyLearner[SACSettings]):
    """The actor outputs a Gaussian's mean, then its log σ. A unit action is a sample's tanh."""

    STATE_KEYS: ClassVar = {"temperature": "_temperature"}
    OUTPUTS_PER_ACTUATOR = 2
    _temperature = 0.02
    """The initial value, in the reward critic's units, where a step's reward is about 0.1."""

    def learn(self, progress: float) -> Metrics | None:
        metrics = super().learn(progress)
        return metrics and metrics | {"temperature": self._temperature}

    def _sample_exploration_actions(self, outputs: Floats) -> Floats:
        noise = self._exploration_rng.standard_normal((len(outputs), self._action_size))
        return np.asarray(squash_sample(torch.from_numpy(outputs), torch.from_numpy(noise))[0])

    def _sample_target_actions(self, features: Tensor) -> tuple[Tensor, Tensor]:
        actions, log_probs = self._sample_actions(self._actor(features)[0])
        return actions, -self._temperature * log_probs[:, None]

    def compute_actor_loss(self, states: Tensor, weights: Tensor) -> Tensor:
        """Return Σ w_R (temperature · log π − min Q_R) − w_C · Q_C, for L1-normalized weights."""
        outputs = self._actor.mlp(states[:, : self._actor_input_size])[0]
        actions, log_probs = self._sample_actions(outputs)
        values = self._critics.mlp(join_critic_inputs(states, actions), slice(None))
        costs, rewards = values[: self._cost_count], values[self._cost_count :]
        soft_rewards = rewards.amin(dim=0, keepdim=True) - self._temperature * log_probs[:, None]
        return -weights / weights.abs().sum() @ torch.cat([costs, soft_rewards]).sum(dim=(1, 2))

    def _update_actor(self, states: Tensor, weights: Tensor, lr: float) -> Tensor:
        outputs = self._actor(states[:, : self._actor_input_size])[0].requires_grad_()
        actions, log_probs = self._sample_actions(outputs)
        values = self._critics(join_critic_inputs(states, actions.detach()))
        costs, rewards = values[: self._cost_count], values[self._cost_count :]
        min_rewards, weights = rewards.amin(dim=0, keepdim=True), weights / weights.abs().sum()
        is_min = (rewards == min_rewards).float()
        value_gradients = torch.cat(
            [weights[:-1, None, None].expand_as(costs), weights[-1] * is_min / is_min.sum(0)]
        )
        gradients = self._critics.compute_input_gradients(value_gradients, self._action_size)
        # The loss with the critics linearized in the action, which has the same gradient.
        loss = weights[-1] * self._temperature * log_probs.sum() - (gradients * actions).sum()
        self._actor.apply_gradients(torch.autograd.grad(loss, outputs)[0][None], lr)
        entropy = -float(log_probs.detach().mean())
        entropy_error = self._settings.target_entropy - entropy / self._action_size
        self._temperature *= math.exp(_TEMPERATURE_LR * math.tanh(2 * entropy_error))
        return torch.cat([costs, min_rewards]).mean(dim=(1, 2))

    def _sample_actions(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return squash_sample(outputs, self._sample_noise(outputs[:, : self._action_size]))


def squash_sample(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return unit actions [batch, actuators] and their log densities [batch].

    `outputs` is the actor's [batch, 2 · actuators], and `noise` is standard normal.
    """
    means, raw_log_std = outputs.chunk(2, dim=1)
    log_std = _LOG_STD_CENTER + _LOG_STD_HALF_RANGE * raw_log_std.tanh()
    samples = means + log_std.exp() * noise
    # log(1 − tanh²), in a form that stays finite where tanh rounds to 1.
    log_jacobian = 2 * (math.log(2) - samples - torch.nn.functional.softplus(-2 * samples))
    log_probs = -noise.square() / 2 - math.log(math.tau) / 2 - log_std - log_jacobian
    return samples.tanh(), log_probs.sum(dim=1)
