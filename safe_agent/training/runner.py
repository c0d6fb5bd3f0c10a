"""The runner: it connects collection, learning and evaluation, without file I/O or a budget."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from safe_agent.algorithms import Learner, Metrics
from safe_agent.algorithms.registry import create_learner
from safe_agent.common.config import OffPolicySettings, Settings
from safe_agent.common.seeding import SeedPurpose, derive_seed
from safe_agent.models.backprop import create_update_thread
from safe_agent.models.networks import Policy, use_single_thread
from safe_agent.training.checkpoint_selection import (
    CheckpointCandidate,
    CheckpointSelector,
    IncrementalEvaluator,
    PolicySnapshot,
    count_evaluation_episodes,
    count_validation_episodes,
)
from safe_agent.training.evaluation_scheduler import EvaluationScheduler
from safe_agent.training.iteration import TrainingCollector, run_learner_iteration
from safe_agent.training.multi_start import MultiStartScheduler
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.results import Evaluation
from safe_agent_sim.common.stateful import State
from safe_agent_sim.envs.symmetry import Symmetry
from safe_agent_sim.envs.vec_env import VecEnv

CreateEnv = Callable[[int, int, int], VecEnv]
"""Takes the number of environments, a seed, and the number of threads (0 for every core)."""


class IterationResult(NamedTuple):
    """The result of `Runner.run_iteration`. `metrics` is None during warm-up."""

    evaluation: Evaluation | None
    """The evaluation that finished in this iteration, if any."""
    episode_totals: Floats
    """[finished training episodes, K + 1]: the K costs, then the return."""
    metrics: Metrics | None


class Runner:
    """Trains `algorithm` one iteration at a time. Its state dict allows an exact resume."""

    def __init__(
        self,
        create_env: CreateEnv,
        algorithm: str,
        settings: Settings,
        seed: int,
        create_evaluation_env: CreateEnv | None = None,
        symmetry: Symmetry | None = None,
    ) -> None:
        self._settings = settings
        create_evaluation_env = create_evaluation_env or create_env
        get_seed = partial(derive_seed, seed)
        spare_cores = max(len(os.sched_getaffinity(0)) - 1, 1)
        threads = spare_cores if isinstance(settings, OffPolicySettings) else 0
        train_env = create_env(settings.num_envs, get_seed(SeedPurpose.EXPLORE), threads)
        train_env.set_curriculum_progress(0.0)
        self.spec = spec = train_env.spec
        self._multi_start = MultiStartScheduler(
            lambda index: create_learner(
                algorithm, spec, settings, get_seed(SeedPurpose.LEARN) + index, symmetry
            ),
            settings,
        )
        self.collector = TrainingCollector(
            train_env, settings.rollout_steps, self.learner.on_policy
        )

        create_policy = partial(Policy, spec, settings)
        episodes = count_evaluation_episodes(spec, settings)
        env = create_evaluation_env(
            episodes, get_seed(SeedPurpose.TRAINING_EVALUATION), spare_cores
        )
        self._evaluator = IncrementalEvaluator(
            env, settings.iterations_per_evaluation, create_policy
        )
        env = create_evaluation_env(
            count_validation_episodes(spec, settings), get_seed(SeedPurpose.VALIDATION), 0
        )
        self.selector = CheckpointSelector(env, settings.iterations_per_validation, create_policy)
        self.evaluation_scheduler = EvaluationScheduler(self._evaluator, self.selector)

    @property
    def learner(self) -> Learner:
        return self._multi_start.learner

    def warm_start(self, policy: Policy, multipliers: Floats) -> None:
        """Start from `policy` and `multipliers` [K], where they are not NaN, without restarts."""
        self._multi_start.cancel_restarts()
        self.learner.warm_start(policy, multipliers)

    def run_iteration(self, executor: Executor, progress: float) -> IterationResult:
        """Run one iteration at `progress`, the fraction of the budget used.

        Raises:
            FloatingPointError: Learning has diverged.
        """
        evaluation: Evaluation | None = None

        def start_evaluation() -> None:
            if not self._evaluator.is_active:
                self._evaluator.start_episodes(self._take_snapshot())

        def continue_evaluation() -> None:
            nonlocal evaluation
            evaluation = self.evaluation_scheduler.run_slices(progress)

        self._use_euler_integrator(progress < self._settings.euler_fraction)
        if fast_fraction := self._settings.fast_fraction:
            self.collector.env.set_fast_physics(progress < fast_fraction)
        self.collector.env.set_curriculum_progress(progress)
        rollout, metrics = run_learner_iteration(
            self.learner,
            executor,
            self._multi_start.get_schedule_progress(progress),
            self.collector.collect_rollout,
            before_update=start_evaluation,
            during_update=continue_evaluation,
        )
        self._check_finite(metrics)
        if evaluation:
            self.learner.update_multipliers(
                np.array([cost.value for cost in evaluation.constraints.values()])
            )
        if self._multi_start.record_iteration(evaluation, progress):
            self.collector.restart_episodes(stagger=True)
            self._evaluator.start_episodes(self._take_snapshot())
        # A state dict omits which bodies are asleep. Discarding that in every iteration makes a
        # resumed run equal to an uninterrupted one.
        for env in (self.collector.env, self._evaluator.env, self.selector.validator.env):
            env.load_state_dict(env.state_dict())
        return IterationResult(evaluation, rollout.episode_totals, metrics)

    def select_best_checkpoint(
        self, get_remaining_seconds: Callable[[], float] | None = None
    ) -> CheckpointCandidate:
        """Return the best checkpoint, after the final validations of a time or a step budget."""
        self._use_euler_integrator(False)
        return self.evaluation_scheduler.select_best(self._take_snapshot(), get_remaining_seconds)

    def state_dict(self) -> State:
        state = {"heats": self._multi_start.state_dict()}
        return state | self.evaluation_scheduler.state_dict() | self.collector.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._multi_start.load_state_dict(state["heats"])
        self.evaluation_scheduler.load_state_dict(state)
        self.collector.load_state_dict(state)

    def _use_euler_integrator(self, enabled: bool) -> None:
        """Validation is exempt, so the best checkpoint is measured with the task's integrator."""
        for env in (self.collector.env, self._evaluator.env):
            env.set_integrator(enabled)

    def _take_snapshot(self) -> PolicySnapshot:
        return PolicySnapshot(
            self.learner.copy_policy(), self.collector.steps, self.learner.multipliers
        )

    def _check_finite(self, metrics: Metrics | None) -> None:
        for name, value in (metrics or {}).items():
            if not isinstance(value, str) and not math.isfinite(value):
                raise FloatingPointError(f"{name} is {value}")
        self.learner.copy_policy().actor.require_finite("actor")


@contextmanager
def start_learner_thread() -> Iterator[Executor]:
    """Yield the one-thread executor for updates, with torch limited to one intra-op thread."""
    with use_single_thread(), create_update_thread() as executor:
        yield executor
