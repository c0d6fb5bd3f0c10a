"""The base of the off-policy learners: replay buffer, critics, target networks and multipliers."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from safe_agent.algorithms import WARM_START_ITERATIONS, Metrics
from safe_agent.algorithms.base import BaseLearner
from safe_agent.common.config import OffPolicySettings
from safe_agent.constraints.cost_smoothing import compute_smoothing_widths, smooth_costs
from safe_agent.constraints.lagrange import LagrangeMultipliers
from safe_agent.models.backprop import ComputeConfig, FlatParameterMLP, TrainableMLP
from safe_agent.models.losses import SQUARED_ERROR
from safe_agent.models.networks import EnsembleMLP, Policy
from safe_agent.storage.replay_buffer import ReplayBuffer
from safe_agent.storage.rollout import BehaviorPolicy, Rollout, compute_transitions
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.signed_permutation import SignedPermutation

TARGET_CHUNK_ROWS = 2048
"""Targets are computed for this many rows per call."""


class OffPolicyLearner[S: OffPolicySettings](BaseLearner[S]):
    """The critics are one ensemble: a cost critic per constraint, then the reward critics."""

    STATE_KEYS: ClassVar = {
        "replay": "_replay_buffer",
        "dual": "lagrange",
        "actor": "_actor",
        "average_actor": "_average_actor",
        "critics": "_critics",
        "target_critics": "_target_critics",
        "updates": "_update_count",
        "widths": "_smoothing_widths",
        "critic_estimate": "_critic_estimate",
        "warm_started": "_is_warm_started",
    }
    OUTPUTS_PER_ACTUATOR: ClassVar[int] = 1
    on_policy = False

    def __init__(self, spec: Spec, settings: S, seed: int) -> None:
        super().__init__(spec, settings, seed)
        self._cost_count = cost_count = len(spec.constraints)
        action_size, compute = self._action_size, self._compute
        self.lagrange = LagrangeMultipliers(
            self._surrogates.limits, settings.cost_target_fraction, settings.multiplier
        )
        stored_size = spec.state_size + self._surrogates.context_size
        self._replay_buffer = ReplayBuffer(
            settings.replay_size, stored_size, action_size, cost_count + 1
        )

        sizes = [
            self._actor_input_size,
            *settings.hidden_sizes,
            self.OUTPUTS_PER_ACTUATOR * action_size,
        ]
        actor = EnsembleMLP(1, sizes, settings.activation).initialize(self._generator)
        critics = EnsembleMLP(
            cost_count + settings.reward_critics,
            [
                self._state_size + action_size,
                *(settings.critic_hidden_sizes or settings.hidden_sizes),
                1,
            ],
            "relu" if settings.critic_hidden_sizes else settings.activation,
        ).initialize(self._generator)
        self._actor, self._critics = TrainableMLP(actor, compute), TrainableMLP(critics, compute)
        self._target_critics = FlatParameterMLP(copy.deepcopy(critics), compute)
        # The deterministic policy is a moving average of the actor, which varies far less.
        self._average_actor = FlatParameterMLP(copy.deepcopy(actor), ComputeConfig(compute.device))
        self._update_count = 0
        self._smoothing_widths: Floats = np.zeros(cost_count)
        self._critic_estimate: Floats | None = None
        self._is_warm_started = False

    @abstractmethod
    def _sample_exploration_actions(self, outputs: Floats) -> Floats:
        """Return noisy unit actions for the actor's `outputs`."""

    @abstractmethod
    def _sample_target_actions(self, features: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the next actions for the critics' targets, and a bonus on their reward value."""

    @abstractmethod
    def compute_actor_loss(self, states: Tensor, weights: Tensor) -> Tensor:
        """Return the actor's loss on `states` [batch, size], differentiable by autograd.

        `weights` [K + 1] combines the critics' values into the Lagrangian Q_R − Σ λ Q_C.
        """

    @abstractmethod
    def _update_actor(self, states: Tensor, weights: Tensor, lr: float) -> Tensor:
        """Take one Adam step on `compute_actor_loss`, and return the mean values [K + 1]."""

    @property
    def multipliers(self) -> Floats:
        return self.lagrange.values

    @property
    def _is_warming_up(self) -> bool:
        return self._iteration < self._settings.warmup_iterations or not len(self._replay_buffer)

    def _tie_actor(self, inputs: SignedPermutation, actions: SignedPermutation) -> None:
        log_stds = [actions.remove_signs()] * (self.OUTPUTS_PER_ACTUATOR - 1)
        for actor in (self._actor, self._average_actor):
            actor.tie_weights(inputs, SignedPermutation.concatenate([actions, *log_stds]))

    def _tie_critics(self, states: SignedPermutation, actions: SignedPermutation) -> None:
        for critics in (self._critics, self._target_critics):
            critics.tie_weights(SignedPermutation.concatenate([states, actions]))

    def warm_start(self, policy: Policy, multipliers: Floats) -> None:
        self._normalizer.load_state_dict(policy.normalizer.state_dict())
        self._actor.copy_weights_from(policy.actor)
        self._average_actor.copy_weights_from(policy.actor)
        self.lagrange.warm_start(multipliers)
        self._is_warm_started = True

    def create_behavior_policy(self) -> BehaviorPolicy:
        policy = self.copy_policy()
        actor = copy.deepcopy(self._actor.mlp).cpu().requires_grad_(False)
        is_random = self._is_warming_up and not self._is_warm_started
        queued_actions: list[Floats] = []

        def sample_actions(observations: Floats) -> Floats:
            if is_random:
                return self._exploration_rng.uniform(-1, 1, (len(observations), self._action_size))
            features = policy.normalizer(torch.from_numpy(observations))[:, : policy.input_size]
            return self._sample_exploration_actions(actor(features)[0].numpy())

        def select_actions(observations: Floats) -> tuple[Floats, Floats]:
            if not queued_actions:
                sampled = sample_actions(observations).astype(np.float32)
                queued_actions.extend([sampled] * self._settings.action_repeat)
            actions = queued_actions.pop()
            return actions, policy.compute_commands(torch.from_numpy(actions), observations)

        return select_actions

    def copy_policy(self) -> Policy:
        policy = Policy(self._spec, self._settings)
        return policy.copy_weights_from(self._normalizer, self._average_actor.mlp)

    def add_rollout(self, rollout: Rollout) -> None:
        settings, surrogates = self._settings, self._surrogates
        surrogates.update(rollout)
        transitions = compute_transitions(
            surrogates.transform_rollout(self._smooth_costs(rollout)),
            surrogates.compute_terminal_mask(rollout),
            settings.gamma,
            settings.return_steps,
            settings.action_repeat,
        )
        if not len(transitions.observations):
            return
        if self._is_warming_up:
            # These scales give the critics' outputs a similar magnitude on every task.
            scales = surrogates.signal_scales * [*[1.0] * self._cost_count, 10.0]
            self._value_scales = torch.tensor(scales).float()
        self._iteration += 1
        self._replay_buffer.add(transitions)
        observations = transitions.observations[:, : self._spec.state_size]
        self._normalizer.update(torch.from_numpy(observations))

    def _smooth_costs(self, rollout: Rollout) -> Rollout:
        """Add cost for near misses. The multipliers track the true costs, so the limits hold."""
        settings, outcomes = self._settings, rollout.outcomes
        # Later widths would be inconsistent with the replay buffer, and a multiplier that tracks
        # a critic would track the smoothed cost.
        if self._is_warming_up and settings.multiplier.signal == "episodes":
            is_mean = self._surrogates.get_kind_mask("mean")
            self._smoothing_widths = (
                settings.cost_smoothing_scale * compute_smoothing_widths(rollout) * is_mean
            )
        costs = smooth_costs(outcomes.costs, outcomes.excesses, self._smoothing_widths)
        return rollout._replace(outcomes=outcomes._replace(costs=costs))

    def update_multipliers(self, constraint_values: Floats) -> None:
        if self._settings.multiplier.signal == "critic":
            self.update_multipliers_from_critics()
        elif self._update_count:
            self.lagrange.update(constraint_values, self._surrogates.signal_scales)

    def update_multipliers_from_critics(self) -> None:
        """Take one multiplier step on the cost critics' latest estimate, if there is one."""
        if self._critic_estimate is not None:
            self.lagrange.update(self._critic_estimate, self._surrogates.signal_scales)

    def learn(self, progress: float) -> Metrics | None:
        if self._is_warming_up:
            return None
        settings = self._settings
        lr_scale = 1 + progress * (settings.final_lr_fraction - 1)
        is_early = self._iteration < settings.warmup_iterations + WARM_START_ITERATIONS
        actor_lr = 0.0 if self._is_warm_started and is_early else lr_scale * settings.actor_lr
        critic_lr = lr_scale * settings.critic_lr
        weights = torch.tensor([*-self.multipliers, 1.0]).float() * self._value_scales
        weights = weights.to(self._compute.device)
        critic_losses: list[Tensor] = []
        values: list[Tensor] = []
        for inputs, targets in self._sample_batches():
            errors = self._critics.minimize_loss(SQUARED_ERROR, inputs, targets, critic_lr)
            self._update_count += 1
            if self._update_count % settings.actor_delay == 0 or not values:
                critic_losses.append(errors.square_().mean())
                states = inputs[:, : -self._action_size]
                values.append(self._update_actor(states, weights, actor_lr))
                self._target_critics.polyak_update(self._critics, settings.target_rate)
                self._average_actor.polyak_update(self._actor, settings.average_rate)
        self._critics.mlp.require_finite("critics")
        means = (torch.stack(values).mean(dim=0).cpu() * self._value_scales).double().numpy()
        self._critic_estimate = self._surrogates.estimate_episode_costs(means[:-1], settings.gamma)
        return {"critic_loss": float(torch.stack(critic_losses).mean()), "value": float(means[-1])}

    def _sample_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one iteration's critic inputs and targets.

        The target networks change slowly, so several batches are prepared per call.
        """
        size, (device, dtype) = self._settings.batch_size, self._compute
        group_size = max(TARGET_CHUNK_ROWS // size, 1)
        for remaining in range(self._settings.updates_per_iteration, 0, -group_size):
            rows = self._replay_buffer.sample(min(remaining, group_size) * size, self._generator)
            observations, actions, returns, discounts, next_observations = rows
            inputs = torch.cat([self._normalizer(observations), actions], dim=1).to(device, dtype)
            targets = self._compute_targets(
                (returns / self._value_scales).to(device),
                discounts.to(device),
                self._normalizer(next_observations).to(device, dtype),
            )
            yield from zip(torch.split(inputs, size), torch.split(targets, size, 1), strict=True)

    def _sample_noise(self, like: Tensor) -> Tensor:
        """Sample N(0, 1) on the CPU, so that a seed gives the same noise on any device."""
        return torch.randn(like.shape, generator=self._generator).to(like.device)

    def _compute_targets(self, returns: Tensor, discounts: Tensor, next_states: Tensor) -> Tensor:
        """Return [critics, batch, 1]: returns + discounts · Q′(s′, a′)."""
        actions, bonus = self._sample_target_actions(next_states[:, : self._actor_input_size])
        values = self._target_critics(join_critic_inputs(next_states, actions))
        # The minimum over twin critics is pessimistic for reward, but would be optimistic for cost.
        costs, rewards = values[: self._cost_count], values[self._cost_count :]
        costs.clamp_(min=0).mul_(discounts.T[:-1, :, None]).add_(returns.T[:-1, :, None])
        rewards[...] = torch.addcmul(
            returns[:, -1:], discounts[:, -1:], rewards.amin(dim=0) + bonus
        )
        return values


def join_critic_inputs(states: Tensor, actions: Tensor) -> Tensor:
    """Concatenate `states` and `actions` by column, in the dtype of `states`."""
    return torch.cat([states, actions.to(states.dtype)], dim=1)
