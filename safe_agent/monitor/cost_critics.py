"""The exported cost critics: Q(s, a) is the cost-to-go of action a, then the recovery policy.

They train on environments that the actor and the recovery policy control in turn. A target spans
one reaction time, mostly under the actor, so a critic warns while recovery is still possible.
"""

import copy
from collections.abc import Iterable
from concurrent.futures import Executor

import numpy as np
import torch
from torch import Tensor, nn

from safe_agent.models.backprop import ComputeConfig, FlatParameterMLP, TrainableMLP
from safe_agent.models.losses import MAX_LOG_RATE, POISSON
from safe_agent.models.networks import EnsembleMLP, Policy
from safe_agent.storage.replay_buffer import ReplayBuffer
from safe_agent.storage.rollout import Rollout, RolloutCollector, compute_transitions
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.envs.vec_env import VecEnv

_HIDDEN_SIZES = (128, 64)
_REACTION_SECONDS, _HORIZON_SECONDS = 0.25, 0.6
_MIN_REACTION_STEPS, _MIN_HORIZON_STEPS = 3, 8
_MAX_UPDATES, _BATCH_SIZE, _LEARNING_RATE, _TARGET_RATE = 250, 256, 2e-3, 0.03
_INPUTS_PER_ITERATION = 250_000
_ACTOR_PROBABILITY = 0.6
_MAX_REPLAY_VALUES, _MAX_ROLLOUT_VALUES = 60_000_000, 5_000_000


def _get_reaction_steps(spec: Spec) -> int:
    return min(max(round(_REACTION_SECONDS / spec.period), _MIN_REACTION_STEPS), 32)


def _get_rollout_steps(spec: Spec) -> int:
    return max(5 * _get_reaction_steps(spec), 40)


def get_critic_env_count(spec: Spec) -> int:
    """Return the number of environments for `fit_critics`, which bounds a rollout's memory."""
    return min(256, max(_MAX_ROLLOUT_VALUES // (_get_rollout_steps(spec) * spec.state_size), 16))


def get_replay_capacity(spec: Spec) -> int:
    """Return a replay buffer capacity, in transitions, that bounds its memory."""
    return min(1_000_000, max(_MAX_REPLAY_VALUES // spec.state_size, 1000))


def compute_cost_discount(spec: Spec) -> float:
    """Return the critics' discount per step, for a horizon of 0.6 s and at least 8 steps."""
    return 1 - 1 / max(_HORIZON_SECONDS / spec.period, _MIN_HORIZON_STEPS)


class CostCritics(nn.Module):
    """One network per constraint, which outputs log cost in units of a typical nonzero step cost.

    With a Poisson loss, that makes them as accurate for small risks as for large ones.
    """

    cost_scales: Tensor
    """[K]: each constraint's typical nonzero step cost."""

    def __init__(self, constraint_count: int, input_size: int) -> None:
        super().__init__()
        self.mlp = EnsembleMLP(constraint_count, [input_size, *_HIDDEN_SIZES, 1], "relu")
        self.register_buffer("cost_scales", torch.ones(constraint_count))

    def forward(self, features: Tensor, unit_actions: Tensor) -> Tensor:
        """Return the predicted costs [batch, K], in each cost's own units."""
        log_costs: Tensor = self.mlp(torch.cat([features, unit_actions], dim=1), slice(None))
        return _exponentiate_costs(log_costs) * self.cost_scales


def _exponentiate_costs(log_costs: Tensor) -> Tensor:
    return log_costs[..., 0].T.clamp(max=MAX_LOG_RATE).exp()


def fit_critics(
    policy: Policy,
    recovery: Policy,
    env: VecEnv,
    seed: int,
    executor: Executor,
    schedule: Iterable[float],
) -> CostCritics:
    """Train cost critics on the features of `policy`.

    Args:
        policy: The actor to monitor.
        recovery: The policy that the targets assume after the reaction time.
        env: The source of rollouts.
        seed: Seeds initialization and sampling.
        executor: Runs the updates while this thread collects.
        schedule: The progress in [0, 1] before each iteration.
    """
    spec, generator = env.spec, torch.Generator().manual_seed(seed)
    cost_count, action_size = len(spec.constraints), len(spec.actuators)
    critics = CostCritics(cost_count, policy.input_size + action_size)
    compute = ComputeConfig.select_fastest()
    target_network = FlatParameterMLP(critics.mlp.initialize(generator), compute)
    online_network = TrainableMLP(copy.deepcopy(critics.mlp), compute)
    buffer = ReplayBuffer(get_replay_capacity(spec), spec.input_size, action_size, cost_count + 1)
    # With many wide critics, the minimum iteration count would otherwise exceed the time budget.
    update_count = min(
        _MAX_UPDATES, max(_INPUTS_PER_ITERATION // (cost_count * policy.input_size), 20)
    )
    collector, rng = RolloutCollector(env, stagger=True), np.random.default_rng(seed)

    def update_critics(progress: float) -> None:
        lr = _LEARNING_RATE * min(1, 2.05 - 2 * progress)
        for _ in range(update_count if len(buffer) else 0):
            batch = buffer.sample(_BATCH_SIZE, generator)
            observations, actions, returns, discounts, next_observations = batch
            next_features = policy.normalizer(next_observations)
            next_inputs = torch.cat(
                [next_features, recovery.compute_unit_actions(next_features)], dim=1
            )
            next_costs = _exponentiate_costs(target_network(next_inputs))
            targets = torch.addcmul(
                returns[:, :-1] / critics.cost_scales, discounts[:, :-1], next_costs
            )
            inputs = torch.cat([policy.normalizer(observations), actions], dim=1)
            online_network.minimize_loss(POISSON, inputs, targets.T[..., None], lr)
            target_network.polyak_update(online_network, _TARGET_RATE)

    def collect_rollout() -> Rollout:
        uses_actor = torch.from_numpy(rng.random(env.num_envs) < _ACTOR_PROBABILITY)[:, None]

        def select_actions(observations: Floats) -> tuple[Floats, Floats]:
            features = policy.normalizer(torch.from_numpy(observations))
            actions = policy.compute_unit_actions(features).where(
                uses_actor, recovery.compute_unit_actions(features)
            )
            return actions.numpy(), policy.compute_commands(actions, observations)

        return collector.collect(select_actions, _get_rollout_steps(spec))

    for progress in schedule:
        update = executor.submit(update_critics, progress)
        rollout = collect_rollout()
        update.result()
        if not len(buffer):
            costs = torch.from_numpy(rollout.outcomes.costs[rollout.valid_mask]).float()
            critics.cost_scales = torch.nan_to_num(costs.square().sum(0) / costs.sum(0), nan=1.0)
        terminal_mask = rollout.outcomes.terminated[..., None].repeat(cost_count + 1, axis=-1)
        transitions = compute_transitions(
            rollout, terminal_mask, compute_cost_discount(spec), _get_reaction_steps(spec)
        )
        buffer.add(
            transitions._replace(
                observations=transitions.observations[:, : spec.input_size],
                next_observations=transitions.next_observations[:, : spec.input_size],
            )
        )
    critics.mlp.require_finite("cost critics")
    return critics.requires_grad_(False)
