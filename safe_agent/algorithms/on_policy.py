"""The base of the on-policy learners: value functions, advantages and constraint estimates."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from safe_agent.algorithms import WARM_START_ITERATIONS, Metrics
from safe_agent.algorithms.base import BaseLearner, normalize_rms
from safe_agent.common.config import OnPolicySettings, PPOSettings, TRPOSettings
from safe_agent.constraints.cost_estimator import CostEstimator
from safe_agent.constraints.cost_shaping import FailurePredictor
from safe_agent.constraints.cost_smoothing import AdaptiveCostSmoother
from safe_agent.constraints.lagrange import LagrangeMultipliers
from safe_agent.models.backprop import TrainableMLP, create_update_thread
from safe_agent.models.distributions import GaussianActor
from safe_agent.models.losses import SQUARED_ERROR
from safe_agent.models.networks import EnsembleMLP, Policy
from safe_agent.storage.rollout import BehaviorPolicy, Rollout, compute_advantages
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.signed_permutation import SignedPermutation
from safe_agent_sim.common.stateful import State

_MIN_STEP_SCALE = 0.02
"""The actor's step size decays linearly to this fraction of its initial value."""
_MIN_CRITIC_LR_SCALE = 0.2
"""The critics' learning rate decays no further, since they must track the actor to the end."""
_CRITIC_CHUNK_ROWS = 2048
"""Rows per critic call, which keeps the activations in the CPU cache."""
_MIN_STD_FRACTION = 0.15
"""Of the upper bound on the standard deviation."""
_WARM_START_STD_FRACTION = 0.2
"""Of `initial_std`: a trained gait fails under the noise that a new actor needs."""


Minibatches = Iterator[tuple[Tensor, ...]]


class OnPolicyBatch(NamedTuple):
    """The valid steps of a rollout, and the distribution of the actor that sampled them."""

    features: Tensor
    samples: Tensor
    means: Tensor
    log_std: Tensor
    log_probs: Tensor
    advantages: Tensor
    """[batch, K + 1]: for each surrogate cost, then the reward. Centered, but not scaled."""


class OnPolicyLearner[S: OnPolicySettings](BaseLearner[S]):
    """A Gaussian actor, and one state-value critic per signal."""

    STATE_KEYS: ClassVar = {
        "estimates": "_cost_estimator",
        "predictor": "_predictor",
        "actor": "_actor",
        "values": "_critics",
        "centres": "_value_means",
        "frozen_rounds": "_frozen_iterations",
        "smoother": "_smoother",
    }
    on_policy = True

    def __init__(self, spec: Spec, settings: S, seed: int) -> None:
        super().__init__(spec, settings, seed)
        self._cost_estimator = CostEstimator(spec, self._surrogates, settings.tightening_fraction)
        # A smoothed cost would replace the shaping cost that is added to the true one.
        is_smoothed = settings.smooth_costs and not settings.shaping.weight
        self._smoother = AdaptiveCostSmoother(self._surrogates.get_kind_mask("mean") & is_smoothed)

        def create_mlp(member_count: int, input_size: int, output_size: int) -> EnsembleMLP:
            sizes = [input_size, *settings.hidden_sizes, output_size]
            return EnsembleMLP(member_count, sizes, settings.activation).initialize(self._generator)

        signal_count, self._device = len(spec.constraints) + 1, self._compute.device
        mean = create_mlp(1, self._actor_input_size, self._action_size)
        self._actor = GaussianActor(mean, self._action_size, settings.initial_std).to(self._device)
        member_count, head_count = signal_count, 1
        if settings.shared_cost_critic and spec.constraints:
            member_count, head_count = 2, len(spec.constraints)
        critics = create_mlp(member_count, self._state_size, head_count)
        self._critics = TrainableMLP(critics, self._compute)
        heads = torch.arange(member_count * head_count).view(member_count, head_count)
        self._head_signals = heads.clamp(max=signal_count - 1)
        """[members, heads]: the signal that each output predicts. Spare heads repeat the reward."""
        self._value_means = torch.zeros(signal_count)
        self._predictor = None
        if settings.shaping.weight and spec.constraints:
            self._predictor = FailurePredictor(
                spec, self._actor_input_size, settings.shaping, self._generator
            )
        self._frozen_iterations = 0
        self._rollout: Rollout | None = None

    @abstractmethod
    def _update_actor(self, batch: OnPolicyBatch, step_scale: float) -> Metrics:
        """Update the actor, with `step_scale` times the configured step size."""

    def load_state_dict(self, state: State) -> None:
        # A version 1 checkpoint may lack the smoother.
        super().load_state_dict({"smoother": self._smoother.state_dict()} | state)

    def _tie_actor(self, inputs: SignedPermutation, actions: SignedPermutation) -> None:
        self._actor.tie_weights(inputs, actions)

    def _tie_critics(self, states: SignedPermutation, actions: SignedPermutation) -> None:
        self._critics.tie_weights(states)

    def warm_start(self, policy: Policy, multipliers: Floats) -> None:
        self._normalizer.load_state_dict(policy.normalizer.state_dict())
        self._actor.mean.copy_weights_from(policy.actor)
        self._actor.log_std.detach().add_(math.log(_WARM_START_STD_FRACTION))
        self._frozen_iterations = WARM_START_ITERATIONS

    def create_behavior_policy(self) -> BehaviorPolicy:
        policy, std = self.copy_policy(), self._actor.log_std.detach().exp().cpu()

        def select_actions(observations: Floats) -> tuple[Floats, Floats]:
            features = policy.normalizer(torch.from_numpy(observations))[:, : policy.input_size]
            means = policy.actor(features)[0]
            noise = self._exploration_rng.standard_normal(means.shape, np.float32)
            samples = means.addcmul_(std, torch.from_numpy(noise))
            return samples.numpy(), policy.compute_commands(samples.tanh(), observations)

        return select_actions

    def copy_policy(self) -> Policy:
        policy = Policy(self._spec, self._settings)
        return policy.copy_weights_from(self._normalizer, self._actor.mean)

    def add_rollout(self, rollout: Rollout) -> None:
        self._rollout = rollout

    def update_multipliers(self, constraint_values: Floats) -> None:
        self._cost_estimator.add_evaluation(constraint_values)

    def learn(self, progress: float) -> Metrics | None:
        rollout, self._rollout = self._rollout, None
        if rollout is None or not rollout.valid_mask.any():
            return None
        self._iteration += 1
        self._surrogates.update(rollout)
        metrics = None
        if self._iteration > self._settings.warmup_iterations:
            step_scale = max(1 - progress, _MIN_STEP_SCALE)
            self._cost_estimator.set_progress(progress)
            with create_update_thread() as executor:
                batch, critic_minibatches = self._process_rollout(rollout)
                # The actor's update does not read the critics, so the two run concurrently.
                critic_loss = executor.submit(self._fit_critics, critic_minibatches, step_scale)
                if self._iteration > self._settings.warmup_iterations + self._frozen_iterations:
                    metrics = self._update_actor(batch, step_scale)
                    self._clamp_std(progress)
                    std = float(self._actor.log_std.detach().exp().mean())
                    metrics |= {"critic_loss": critic_loss.result(), "std": std}
                critic_loss.result()
        # Last, because it changes the policy, and the update needs the one that sampled the batch.
        self._normalizer.update(torch.from_numpy(rollout.observations[rollout.valid_mask]))
        return metrics

    def _clamp_std(self, progress: float) -> None:
        """Clamp σ between two decaying bounds.

        The upper bound brings the behavior policy to the deterministic one. The lower bound stops
        σ, which both lowers reward and raises cost, from collapsing before training ends.
        """
        initial, final = self._settings.initial_std, self._settings.final_std
        maximum = math.log(final + (1 - progress) ** 2 * (initial - final))
        self._actor.log_std.detach().clamp_(maximum + math.log(_MIN_STD_FRACTION), maximum)

    def _process_rollout(self, raw_rollout: Rollout) -> tuple[OnPolicyBatch, Minibatches]:
        """Estimate constraints and advantages. Return the actor's batch and the critics' data."""
        settings, valid = self._settings, raw_rollout.valid_mask
        rollout = self._surrogates.transform_rollout(raw_rollout)
        states = self._normalizer(torch.from_numpy(rollout.observations))
        if self._predictor:
            features = states[..., : self._actor_input_size]
            rollout.outcomes.costs[...] += self._predictor.fit_shaping_costs(raw_rollout, features)
        self._cost_estimator.add_rollout(rollout)
        rollout = self._smoother.smooth_rollout(rollout)
        if self._iteration == settings.warmup_iterations + 1:
            self._initialize_values(rollout)
        values = self._compute_values(states.flatten(end_dim=1)).reshape(*valid.shape, -1)
        # The next value is the next step's value, except where the episode or the rollout ends.
        next_values, is_last = np.roll(values, -1, axis=0), rollout.outcomes.done
        is_last[-1] = True
        next_observations = torch.from_numpy(rollout.outcomes.observation[is_last])
        next_values[is_last] = self._compute_values(self._normalizer(next_observations))
        terminal_mask = self._surrogates.compute_terminal_mask(raw_rollout)
        advantages = compute_advantages(
            rollout, terminal_mask, values, next_values, settings.gamma, settings.gae_lambda
        )[valid]
        states = torch.from_numpy(states.numpy()[valid]).to(self._device)
        returns = torch.from_numpy(advantages + values[valid]).float()
        self._update_value_statistics(returns)
        targets = ((returns - self._value_means) / self._value_scales)[:, self._head_signals]
        critic_minibatches = self._sample_minibatches(
            settings.critic_epochs, states.to(self._critics.dtype), targets.to(self._device)
        )

        features = states[:, : self._actor_input_size]
        samples = torch.from_numpy(raw_rollout.actions[valid]).to(self._device)
        with torch.no_grad():
            means, log_std = self._actor(features), self._actor.log_std.clone()
            log_probs = self._actor.compute_log_probs(means, samples)
        # If a cost never occurs in the batch, its advantages are only its critic's noise.
        advantages[:, :-1] *= rollout.outcomes.costs[valid].any(axis=0)
        advantages[:, :-1] *= self._smoother.true_cost_ratios
        centered = torch.from_numpy(advantages - advantages.mean(axis=0)).float().to(self._device)
        batch = OnPolicyBatch(features, samples, means, log_std, log_probs, centered)
        return batch, critic_minibatches

    def _initialize_values(self, rollout: Rollout) -> None:
        """Start the reward's value at the discounted sum of its mean, until a typical termination.

        From zero, bootstrapping takes dozens of iterations to get there, and meanwhile the
        advantages are mostly the critic's error.
        """
        valid, outcomes = rollout.valid_mask, rollout.outcomes
        discount = self._settings.gamma * (1 - outcomes.terminated[valid].mean())
        horizon = min(1 / (1 - discount), self._spec.episode_steps)
        self._value_means[-1] = float(outcomes.reward[valid].mean() * horizon)

    def _compute_values(self, states: Tensor) -> Floats:
        chunks = torch.split(states.to(self._device), _CRITIC_CHUNK_ROWS)
        outputs = torch.cat([self._critics(chunk) for chunk in chunks], dim=1)
        outputs = outputs.transpose(0, 1).flatten(1)[:, : len(self._value_means)].cpu()
        return np.asarray(outputs * self._value_scales + self._value_means)

    def _fit_critics(self, minibatches: Minibatches, step_scale: float) -> float:
        lr = self._settings.critic_lr * max(step_scale, _MIN_CRITIC_LR_SCALE)
        errors = [
            self._critics.minimize_loss(SQUARED_ERROR, inputs, targets.transpose(0, 1), lr)
            for inputs, targets in minibatches
        ]
        self._critics.mlp.require_finite("critics")
        return float(torch.cat(errors, dim=1).square_().mean())

    def _update_value_statistics(self, returns: Tensor) -> None:
        """Track the mean and σ of `returns` while preserving the values (PopArt, arXiv 1602.07714).

        A steady gait's values differ by 0.1% of their magnitude, and only differences matter.
        """
        stds, means = torch.std_mean(returns, dim=0, correction=0)
        scales = torch.maximum(stds, torch.from_numpy(self._surrogates.signal_scales).float())
        if self._iteration > self._settings.warmup_iterations + 1:
            old_means, old_scales = self._value_means, self._value_scales
            means, scales = old_means.lerp(means, 0.1), old_scales.lerp(scales, 0.1)
            factors, shifts = old_scales / scales, (old_means - means) / scales
            self._critics.transform_outputs(factors[self._head_signals], shifts[self._head_signals])
        self._value_means, self._value_scales = means, scales

    def _sample_minibatches(self, epochs: int, *tensors: Tensor) -> Minibatches:
        """Iterate over the same random rows of each of `tensors`, every row once per epoch.

        The permutations are drawn at once, so that any thread can consume the result.
        """
        row_count = len(tensors[0])
        batch_count = max(row_count // self._settings.batch_size, 1)
        orders = [torch.randperm(row_count, generator=self._generator) for _ in range(epochs)]
        return (
            tuple(data.index_select(0, rows) for data in tensors)
            for order in orders
            for rows in order.to(self._device).tensor_split(batch_count)
        )


class PrimalDualLearner[S: PPOSettings | TRPOSettings](OnPolicyLearner[S]):
    """Maximizes the Lagrangian, with multipliers that track the constraint estimates."""

    STATE_KEYS: ClassVar = {"dual": "lagrange"}

    def __init__(self, spec: Spec, settings: S, seed: int) -> None:
        super().__init__(spec, settings, seed)
        self.lagrange = LagrangeMultipliers(
            self._surrogates.limits, settings.cost_target_fraction, settings.multiplier
        )

    @property
    def multipliers(self) -> Floats:
        return self.lagrange.values

    def warm_start(self, policy: Policy, multipliers: Floats) -> None:
        super().warm_start(policy, multipliers)
        self.lagrange.warm_start(multipliers)

    def _compute_lagrangian_advantages(self, batch: OnPolicyBatch) -> Tensor:
        """Update the multipliers, and return A_R − Σ λ A_C with a root mean square of 1."""
        self.lagrange.update(self._cost_estimator.scheduled_values, self._surrogates.signal_scales)
        weights = batch.advantages.new_tensor([*-self.multipliers, 1.0])
        return normalize_rms(batch.advantages @ weights)
