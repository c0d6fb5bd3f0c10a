"""Primal-dual TD3, and DDPG as its special case.

Liang, Que and Modiano (arXiv 1802.06480) give the primal-dual DDPG; Fujimoto, van Hoof and Meger
(arXiv 1802.09477) the twin critics, the delayed actor and the smoothed target.
"""

import copy
from typing import ClassVar

import numpy as np
from torch import Tensor

from safe_agent.algorithms.base import normalize_rms
from safe_agent.algorithms.off_policy import OffPolicyLearner, join_critic_inputs
from safe_agent.common.config import TD3Settings
from safe_agent.models.backprop import FlatParameterMLP
from safe_agent.models.networks import Policy
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.signed_permutation import SignedPermutation


class TD3(OffPolicyLearner[TD3Settings]):
    """A deterministic actor, whose unit action is the tanh of its output."""

    STATE_KEYS: ClassVar = {"target_actor": "_target_actor"}

    def __init__(self, spec: Spec, settings: TD3Settings, seed: int) -> None:
        super().__init__(spec, settings, seed)
        self._target_actor = FlatParameterMLP(copy.deepcopy(self._actor.mlp), self._compute)
        # From twice the setting to 0: some environments explore while others refine the gait.
        max_std = 2 * settings.exploration_noise
        self._noise_stds = np.linspace(max_std, 0, settings.num_envs)[:, None]

    def _tie_actor(self, inputs: SignedPermutation, actions: SignedPermutation) -> None:
        super()._tie_actor(inputs, actions)
        self._target_actor.tie_weights(inputs, actions)

    def warm_start(self, policy: Policy, multipliers: Floats) -> None:
        super().warm_start(policy, multipliers)
        self._target_actor.copy_weights_from(policy.actor)

    def _sample_exploration_actions(self, outputs: Floats) -> Floats:
        noise = self._noise_stds * self._exploration_rng.standard_normal(outputs.shape)
        return np.asarray(np.clip(np.tanh(outputs) + noise, -1, 1))

    def _sample_target_actions(self, features: Tensor) -> tuple[Tensor, float]:
        actions = self._target_actor(features)[0].tanh_()
        if std := self._settings.target_noise:
            actions.add_(self._sample_noise(actions).clamp_(-2.5, 2.5), alpha=std).clamp_(-1, 1)
        return actions, 0.0

    def compute_actor_loss(self, states: Tensor, weights: Tensor) -> Tensor:
        """Return −Σ weights · Q(s, tanh u) + ½ saturation_penalty · ‖u‖², for actor outputs u.

        The action gradient is normalized, so its scale is independent of λ and the rewards, and one
        penalty suits every task. Without the penalty, a saturated action never recovers.
        """
        outputs: Tensor = self._actor.mlp(states[:, : self._actor_input_size])[0]
        actions = outputs.tanh()
        actions.register_hook(normalize_rms)  # type: ignore[no-untyped-call]
        values: Tensor = self._critics.mlp(join_critic_inputs(states, actions), slice(len(weights)))
        penalty = self._settings.saturation_penalty * outputs.square().sum() / 2
        return penalty - weights @ values.sum(dim=(1, 2))

    def _update_actor(self, states: Tensor, weights: Tensor, lr: float) -> Tensor:
        outputs = self._actor(states[:, : self._actor_input_size])[0]
        actions = outputs.tanh()
        values = self._critics(join_critic_inputs(states, actions), len(weights))
        value_gradients = weights.view(-1, 1, 1).expand_as(values)
        gradients = self._critics.compute_input_gradients(value_gradients, self._action_size)
        gradients = normalize_rms(gradients).mul_(actions.square_().sub_(1))  # −tanh′ = tanh² − 1
        gradients.add_(outputs, alpha=self._settings.saturation_penalty)
        self._actor.apply_gradients(gradients[None], lr)
        self._target_actor.polyak_update(self._actor, self._settings.target_rate)
        return values.mean(dim=(1, 2))
