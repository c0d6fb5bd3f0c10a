"""Fitting of the monitor's networks to an actor, within a time budget."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch

from safe_agent.common.config import Settings
from safe_agent.constraints.cost_smoothing import compute_smoothing_widths
from safe_agent.models.networks import Policy
from safe_agent.monitor.cost_critics import CostCritics, fit_critics, get_critic_env_count
from safe_agent.monitor.novelty import NoveltyDetector
from safe_agent.monitor.recovery import train_recovery_policy
from safe_agent.monitor.smoothed_env import SmoothedCostEnv
from safe_agent.storage.rollout import Rollout, RolloutCollector
from safe_agent.training.iteration import ALL_DIVERGED_MESSAGE
from safe_agent.training.runner import start_learner_thread
from safe_agent_deploy.bundle.manifest import OutputName
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.tasks.env_factory import EnvFactory

_RECOVERY_TIME_FRACTION = 0.82
_MIN_RECOVERY_ITERATIONS, _MIN_CRITIC_ITERATIONS = 3, 3
_ROLLOUT_ENV_RANGE, _ROLLOUT_STEP_RANGE, _ROLLOUT_VALUE_COUNT = (8, 96), (200, 1000), 10_000_000
_MAX_ACTION_NOISE = 0.2

StageCallback = Callable[[str, float], None]
"""Takes the name of a stage and its completed fraction."""


class MonitorNetworks(NamedTuple):
    """The networks that are exported with the actor. All take the actor's normalized features."""

    recovery: Policy
    critics: CostCritics
    novelty: NoveltyDetector

    @classmethod
    def create_untrained(cls, policy: Policy, spec: Spec) -> Self:
        """Return placeholder networks, for running `policy` without a monitor."""
        critics = CostCritics(len(spec.constraints), policy.input_size + len(spec.actuators))
        size = spec.input_size
        novelty = NoveltyDetector(torch.zeros(size), torch.zeros(size, 1), 1.0)
        return cls(policy, critics.requires_grad_(False), novelty)

    def compute_outputs(self, policy: Policy, observations: Floats) -> dict[OutputName, Floats]:
        """Return the reference outputs of the bundle's graph for `observations` [batch, inputs]."""
        features = policy.normalizer(torch.from_numpy(observations))
        return {
            "action": policy.act(observations),
            "predicted_cost": self.critics(features, policy.compute_unit_actions(features)).numpy(),
            "recovery_action": self.recovery.act(observations),
            "novelty": self.novelty(features).numpy(),
        }


def fit_monitor_networks(
    policy: Policy,
    settings: Settings,
    algorithm: str,
    env_factory: EnvFactory,
    seconds: float,
    seed: int,
    report_stage: StageCallback,
    strict: bool = False,
) -> MonitorNetworks:
    """Train the recovery policy, then fit the cost critics and the novelty detector.

    Args:
        policy: The actor.
        settings: The settings that `policy` was trained with.
        algorithm: The algorithm that trains the recovery policy.
        env_factory: The task.
        seconds: The time budget. It is exceeded if the minimum iteration counts need longer.
        seed: Seeds the environments and the learners.
        report_stage: Receives progress.
        strict: Train the recovery policy with a higher cost penalty.

    Raises:
        FloatingPointError: Learning diverged.
    """
    start_time, spec = time.monotonic(), env_factory.spec

    def generate_schedule(stage: str, end_fraction: float, min_iterations: int) -> Iterator[float]:
        stage_start, iterations, progress = time.monotonic(), 0, 0.0
        duration = max(start_time + end_fraction * seconds - stage_start, 1e-9)
        while progress < 1:
            report_stage(stage, progress)
            yield progress
            iterations += 1
            time_fraction = (time.monotonic() - stage_start) / duration
            progress = min(time_fraction, iterations / min_iterations)
        report_stage(stage, 1.0)

    with start_learner_thread() as executor:
        rollout = _collect_rollout(policy, env_factory, seed)
        recovery, critics, _ = MonitorNetworks.create_untrained(policy, spec)
        if spec.constraints:
            widths = compute_smoothing_widths(rollout)
            stage = "Training the recovery policy"
            schedule = generate_schedule(stage, _RECOVERY_TIME_FRACTION, _MIN_RECOVERY_ITERATIONS)
            recovery = train_recovery_policy(
                policy,
                settings,
                algorithm,
                env_factory,
                rollout,
                widths,
                seed + 1,
                executor,
                schedule,
                strict,
            )
            env = env_factory.create_env(get_critic_env_count(spec), seed + 2, threads=1)
            env.set_fast_physics(settings.fast_fraction > 0)
            schedule = generate_schedule("Fitting the cost critics", 1.0, _MIN_CRITIC_ITERATIONS)
            smoothed_env = SmoothedCostEnv(env, widths)
            critics = fit_critics(policy, recovery, smoothed_env, seed + 3, executor, schedule)
        noisy_rollout = _collect_rollout(recovery, env_factory, seed + 4, _MAX_ACTION_NOISE)
        return MonitorNetworks(recovery, critics, _fit_novelty(policy, [rollout, noisy_rollout]))


def _collect_rollout(
    policy: Policy, env_factory: EnvFactory, seed: int, max_noise: float = 0.0
) -> Rollout:
    """The action noise's standard deviation rises from 0 to `max_noise` across environments."""
    spec, rng = env_factory.spec, np.random.default_rng(seed)
    steps = int(np.clip(spec.episode_steps, *_ROLLOUT_STEP_RANGE))
    num_envs = int(np.clip(_ROLLOUT_VALUE_COUNT // (steps * spec.state_size), *_ROLLOUT_ENV_RANGE))
    num_envs //= 2 if max_noise else 1
    noise_stds = np.linspace(0, max_noise, num_envs)[:, None]

    def sample_actions(observations: Floats) -> tuple[Floats, Floats]:
        action = policy.compute_unit_actions(policy.normalizer(torch.from_numpy(observations)))
        action.add_(torch.from_numpy(noise_stds * rng.standard_normal(action.shape))).clamp_(-1, 1)
        return action.numpy(), policy.compute_commands(action, observations)

    env = SmoothedCostEnv(env_factory.create_env(num_envs, seed), np.zeros(len(spec.constraints)))
    rollout = RolloutCollector(env).collect(sample_actions, steps)
    if not rollout.valid_mask.any():
        raise UserError(ALL_DIVERGED_MESSAGE)
    return rollout


def _fit_novelty(policy: Policy, rollouts: list[Rollout]) -> NoveltyDetector:
    normalizer = policy.normalizer
    size = policy.input_size // normalizer.features_per_value
    observations = [rollout.observations[rollout.valid_mask][:, :size] for rollout in rollouts]
    batches = torch.split(torch.from_numpy(np.concatenate(observations)), 1024)
    features = torch.cat([normalizer(batch)[:, :size].clone() for batch in batches])
    minimum, maximum = normalizer(torch.stack([normalizer.minimum, normalizer.maximum]))[:, :size]
    return NoveltyDetector.fit(features, maximum - minimum)
