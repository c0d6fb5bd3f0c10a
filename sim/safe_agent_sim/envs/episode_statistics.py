"""Runs one episode in each env of a `VecEnv`, and accumulates its statistics."""

from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.results import Evaluation, MonitorResult, ReturnResult
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.common.stateful import State, Stateful
from safe_agent_sim.envs.constraint_metrics import evaluate_constraint, find_violations
from safe_agent_sim.envs.step_metrics import MetricSource, MetricTotals, compute_metric_means
from safe_agent_sim.envs.vec_env import VecEnv

MAX_EPISODES = 100_000
_EPISODE_FIELDS = (
    "returns",
    "steps",
    "terminated",
    "stopped",
    "diverged",
    "succeeded",
    "costs",
    "discounted",
    "peaks",
)

ActionFunction = Callable[[Floats], Floats]
"""Maps observations [num_envs, state_size] to actions [num_envs, actuators]."""


class EpisodeStatistics(Stateful):
    """Resets `env` and accumulates one episode per env. Later episodes are ignored.

    Attributes:
        returns: Undiscounted return, [num_envs].
        steps: Episode length, [num_envs].
        costs: Total cost, [num_envs, constraints]. `discounted`, `peaks` and `latest_costs` hold
            the discounted total, the maximum step cost and the last step's cost.
        running: Whether the episode has not ended, [num_envs].
        stopped: Whether it violated a hard limit or was stopped by a node, [num_envs]. For the
            other masks, see `StepResult`.
        metrics: The totals of the env's metrics, if it measures any.
    """

    STATE_KEYS: ClassVar = {
        "observation": "_observation",
        "running": "running",
        "harmless": "harmless",
        "returns": "returns",
        "steps": "steps",
        "terminated": "terminated",
        "stopped": "stopped",
        "diverged": "diverged",
        "succeeded": "succeeded",
        "costs": "costs",
        "discounted": "discounted",
        "peaks": "peaks",
        "metrics": "metrics",
    }

    def __init__(self, env: VecEnv) -> None:
        self._env: VecEnv | None = env
        self._observation = env.reset()
        self.spec = env.spec
        self.running = np.ones(env.num_envs, bool)
        self.returns = np.zeros(env.num_envs)
        self.costs = np.zeros((env.num_envs, len(self.spec.constraints)))
        self.discounted, self.peaks = np.zeros_like(self.costs), np.zeros_like(self.costs)
        self._gammas = np.array([constraint.gamma or 1.0 for constraint in self.spec.constraints])
        self.steps = np.zeros(env.num_envs, np.int64)
        self.terminated = np.zeros(env.num_envs, bool)
        self._guards = Guards(self.spec)
        self.stopped = np.asarray(
            self._guards.find_hard_limit_violations(self._observation).any(axis=1)
        )
        self.diverged, self.succeeded, self.harmless = np.zeros((3, env.num_envs), bool)
        self.latest_costs: Floats = np.zeros_like(self.costs)
        self.metrics = MetricTotals(env.metric_names if isinstance(env, MetricSource) else ())

    @property
    def finished(self) -> bool:
        return not self.running.any()

    @property
    def failed_terminations(self) -> Mask:
        """Episodes terminated neither in success nor harmlessly, excluding hard-limit stops."""
        return self.terminated & ~(self.succeeded | self.harmless | self.stopped)

    def load_state_dict(self, state: State) -> None:
        # Checkpoints of earlier releases lack these keys.
        defaults = {"harmless": np.zeros_like(self.harmless), "metrics": self.metrics.state_dict()}
        super().load_state_dict(defaults | state)

    def run(self, compute_actions: ActionFunction, steps: int | None = None) -> Self:
        """Step for at most `steps` control periods, by default until every episode has ended."""
        source = self._env if isinstance(self._env, MetricSource) and self.metrics.names else None
        for _ in range(self.spec.episode_steps if steps is None else steps):
            if self.finished or not self._env:
                break
            step = self._env.step(compute_actions(self._observation))
            self.returns += step.reward * self.running
            self.latest_costs = costs = step.costs * self.running[:, None]
            self.costs += costs
            self.discounted += costs * self._gammas ** self.steps[:, None]
            np.maximum(self.peaks, costs, out=self.peaks)
            self.steps += self.running
            if source:
                self.metrics.add_step(source.metric_values, self.running & ~step.diverged)
            self._observation, done = step.observation, step.done
            if done.any():
                self.terminated |= step.terminated & self.running
                violations = self._guards.find_hard_limit_violations(step.observation)
                self.stopped |= violations.any(axis=1) & self.running
                self.diverged |= step.diverged & self.running
                self.succeeded |= step.succeeded & done & self.running
                self.harmless |= step.harmless & self.running
                self.running &= ~done
                if not self.finished:
                    self._observation = self._env.reset(done)
        if self.finished:
            # Results are kept until all batches are done, and must not retain their envs.
            self._env = None
        return self


def require_episode_count(episodes: int) -> None:
    """Raise UserError unless `episodes` is in [1, `MAX_EPISODES`]."""
    if not 1 <= episodes <= MAX_EPISODES:
        raise UserError(f"episodes must be from 1 to {MAX_EPISODES:,}, got {episodes}")


def summarize_episodes(
    batches: list[EpisodeStatistics], monitor: MonitorResult | None = None
) -> Evaluation:
    """Aggregate the episodes of all `batches` into one evaluation."""
    spec: Spec = batches[0].spec
    returns, steps, terminated, stopped, diverged, succeeded, totals, discounted, peaks = (
        np.concatenate([getattr(batch, name) for batch in batches]) for name in _EPISODE_FIELDS
    )
    invalid_mask = stopped | diverged
    measurements = [
        (constraint, totals[:, index], discounted[:, index], peaks[:, index], invalid_mask)
        for index, constraint in enumerate(spec.constraints)
    ]
    failed_terminations = np.concatenate([batch.failed_terminations for batch in batches])
    failed = np.any(
        [
            invalid_mask,
            failed_terminations,
            *(find_violations(*arguments) for arguments in measurements),
        ],
        axis=0,
    )
    return Evaluation(
        task=spec.task,
        episodes=len(returns),
        mean_steps=float(steps.mean()),
        ended_early=int(terminated.sum()),
        stopped=int(stopped.sum()),
        diverged=int(diverged.sum()),
        return_=ReturnResult(float(returns.mean()), float(returns.std())),
        constraints={
            arguments[0].name: evaluate_constraint(*arguments) for arguments in measurements
        },
        over_a_limit=int(failed.sum()),
        success_rate=float(succeeded.mean()) if spec.has_success else None,
        monitor=monitor or MonitorResult(),
        failed_terminations=int(failed_terminations.sum()),
        metrics=compute_metric_means(batch.metrics for batch in batches),
    )
