"""Training of the recovery policy: a copy of the actor, fine-tuned with a much higher cost penalty.

It still optimizes the task reward, so switching to it loses little return and does not leave the
robot pushing toward a hazard. TD3 is fastest at learning a new path around an obstacle; TRPO
preserves a gait that is sensitive to updates.
"""

import copy
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from safe_agent.algorithms.registry import apply_overrides
from safe_agent.algorithms.td3 import TD3
from safe_agent.algorithms.trpo import TRPO
from safe_agent.common.config import ACTOR_ARCHITECTURE_KEYS, Settings, read_defaults
from safe_agent.constraints.cost_smoothing import smooth_costs
from safe_agent.constraints.penalties import (
    AdaptivePenalty,
    RewardScaledPenalty,
    compute_cost_targets,
)
from safe_agent.models.networks import Policy
from safe_agent.monitor.cost_critics import get_replay_capacity
from safe_agent.monitor.smoothed_env import SmoothedCostEnv
from safe_agent.storage.rollout import BehaviorPolicy, Rollout, RolloutCollector
from safe_agent.training.iteration import run_learner_iteration
from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.tasks.config_diff import to_json_document
from safe_agent_sim.tasks.env_factory import EnvFactory


class _RecoveryConfig(NamedTuple):
    """The keys of a file in configs/algorithms/recovery."""

    penalty_fraction: float
    """The initial penalty for the actor's smoothed costs, as a fraction of its reward."""
    width_scale: float
    """Scales the critics' smoothing widths. Large widths block gaps that are safe to pass."""
    settings: dict[str, Any]


_LEARNER_CLASSES: dict[str, type[TD3] | type[TRPO]] = {"pdo-td3": TD3, "pdo-trpo": TRPO}
_STRICT_PENALTY_SCALE = 1.75
_ACTION_REPEAT_SECONDS, _MAX_ACTION_REPEAT = 0.08, 4
"""TD3 repeats each action, because the effect of a single step is below a critic's error."""


def train_recovery_policy(
    policy: Policy,
    policy_settings: Settings,
    algorithm: str,
    env_factory: EnvFactory,
    policy_rollout: Rollout,
    smoothing_widths: Floats,
    seed: int,
    executor: Executor,
    schedule: Iterable[float],
    strict: bool = False,
) -> Policy:
    """Fine-tune a copy of `policy` to avoid cost. The normalizer stays frozen.

    Args:
        policy: The actor.
        policy_settings: The settings that `policy` was trained with.
        algorithm: `pdo-td3` or `pdo-trpo`.
        env_factory: The task.
        policy_rollout: A rollout of `policy`, which sets the scales of reward and cost.
        smoothing_widths: [K], the cost critics' smoothing widths.
        seed: Seeds the environment and the learner.
        executor: Runs the updates.
        schedule: The completed fraction before each iteration.
        strict: Use a higher penalty, or a lower cost target.

    Raises:
        FloatingPointError: Learning diverged.
    """
    config = _RecoveryConfig(**read_defaults(f"recovery/{algorithm}"))
    learner_class, spec = _LEARNER_CLASSES[algorithm], env_factory.spec
    on_policy, widths = learner_class.on_policy, config.width_scale * smoothing_widths
    action_repeat = 1
    if not on_policy and policy.anchored_mask is None:
        action_repeat = min(max(round(_ACTION_REPEAT_SECONDS / spec.period), 1), _MAX_ACTION_REPEAT)
    inherited = {key: to_json_document(policy_settings)[key] for key in ACTOR_ARCHITECTURE_KEYS}
    inherited["gamma"] = policy_settings.gamma**action_repeat
    if not on_policy:
        inherited["replay_size"] = get_replay_capacity(spec)
    settings: Any = apply_overrides(algorithm, inherited, config.settings)

    results, valid_mask = policy_rollout.outcomes, policy_rollout.valid_mask
    reward_scale = float(np.abs(results.reward[valid_mask]).mean()) or 1.0
    # A failed termination forfeits an episode's reward, which a critic's short horizon misses.
    failure_penalty = reward_scale * spec.episode_steps
    task_env = env_factory.create_env(settings.num_envs, seed, threads=0 if on_policy else 1)
    task_env.set_fast_physics(policy_settings.fast_fraction > 0)
    env = SmoothedCostEnv(task_env, widths, action_repeat, failure_penalty)
    collector = RolloutCollector(env, stagger=True)
    learner, initial_policy = learner_class(env.spec, settings, seed), copy.deepcopy(policy)
    if symmetry := env_factory.find_symmetry():
        learner.enforce_symmetry(symmetry)
    initial_policy.normalizer.freeze()
    learner.warm_start(initial_policy, np.full(len(widths), np.nan))

    budgets = np.array([constraint.budget or 1 for constraint in spec.constraints])
    mean_costs = smooth_costs(results.costs, results.excesses, widths)[valid_mask].mean(axis=0)
    cost_rates = np.maximum(mean_costs, budgets / spec.episode_steps)
    step_penalty = config.penalty_fraction * reward_scale / len(widths)
    penalty = (
        RewardScaledPenalty(step_penalty * (_STRICT_PENALTY_SCALE if strict else 1), cost_rates)
        if on_policy
        else AdaptivePenalty(
            step_penalty / cost_rates, compute_cost_targets(budgets, strict) / spec.episode_steps
        )
    )
    multipliers = learner.multipliers

    def collect_rollout(behavior_policy: BehaviorPolicy) -> Rollout:
        nonlocal multipliers
        rollout = collector.collect(behavior_policy, settings.rollout_steps)
        multipliers = penalty.update_multipliers(rollout.outcomes, action_repeat)
        return rollout

    for progress in schedule:
        run_learner_iteration(
            learner,
            executor,
            progress,
            collect_rollout,
            lambda: learner.lagrange.set_values(multipliers),
        )
    recovery = learner.copy_policy()
    recovery.actor.require_finite("recovery")
    return recovery
