"""The per-episode and per-step data that a report needs of one evaluation, in bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safe_agent.evaluation.evaluator import (
    ClosedLoopEvaluator,
    StepCallback,
    StepRecord,
    merge_batches,
)
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.results import Evaluation
from safe_agent_deploy.core.spec import RecoverySwitchSettings
from safe_agent_sim.envs.constraint_metrics import select_episode_scores
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics

MAX_TRACED_VALUES = 4_000_000
"""The limit on stored predictions, and on stored costs. Later episodes have no `CostTrace`."""
_TIMELINE_POINTS = 250


class CostTrace(NamedTuple):
    """One episode of one constraint. `predicted[t]` is computed just before `costs[t]`."""

    predicted: Floats
    costs: Floats
    terminated: bool = False


class EpisodeTimeline(NamedTuple):
    """One episode of one constraint, downsampled to at most `_TIMELINE_POINTS` intervals."""

    episode: int
    seconds: Floats
    scores: Floats
    """The episode's cumulative score at each of `seconds`."""
    intervention_rates: Floats
    """For each interval of `seconds`, the fraction of steps that the policy did not command."""


@dataclass(frozen=True)
class EpisodeLog:
    """An evaluation's result and episode data. `returns` and each of `scores` are [episodes]."""

    result: Evaluation
    returns: Floats
    scores: dict[str, Floats]
    """By constraint, each episode's total, discounted total or peak cost, according to its kind."""
    worst_episodes: dict[str, EpisodeTimeline]
    traces: dict[str, list[CostTrace]]
    """For the constraints that both the task and the bundle have."""


def record_episodes(
    evaluator: ClosedLoopEvaluator,
    episodes: int,
    seed: int,
    settings: RecoverySwitchSettings,
    progress: Callable[[float], None],
    on_step: StepCallback | None = None,
) -> EpisodeLog:
    """Run `evaluator.evaluate`, and keep the episode data with its result.

    `progress` is called with the completed fraction of `episodes`.
    """
    recorder, batches = _EpisodeRecorder(evaluator), []

    def record_step(step: StepRecord) -> None:
        recorder.add_step(step)
        partial_count = step.env.num_envs * recorder.step_index / step.episodes.spec.episode_steps
        progress((recorder.finished_count + partial_count) / episodes)
        if on_step:
            on_step(step)

    for batch in evaluator.run_batches(settings, episodes, seed, record_step):
        recorder.finish_batch(batch.episodes)
        batches.append(batch)
    progress(1.0)
    statistics = [batch.episodes for batch in batches]
    scores = np.concatenate([_compute_scores(batch_statistics) for batch_statistics in statistics])
    result = merge_batches(batches, settings)
    return EpisodeLog(
        result=result,
        returns=np.concatenate([batch_statistics.returns for batch_statistics in statistics]),
        scores=dict(zip(recorder.constraint_names, scores.T, strict=True)),
        worst_episodes=recorder.worst_episodes,
        traces=recorder.traces,
    )


def _compute_scores(episodes: EpisodeStatistics) -> Floats:
    """Return the cumulative scores, [num_envs, num_constraints]."""
    scores = np.empty_like(episodes.costs)
    for index, constraint in enumerate(episodes.spec.constraints):
        all_scores = select_episode_scores(
            constraint, episodes.costs, episodes.discounted, episodes.peaks
        )
        scores[:, index] = all_scores[:, index]
    return scores


class _EpisodeRecorder:
    def __init__(self, evaluator: ClosedLoopEvaluator) -> None:
        self._spec = spec = evaluator.env_factory.spec
        self.constraint_names = [constraint.name for constraint in spec.constraints]
        self._predicted_names = [constraint.name for constraint in evaluator.spec.constraints]
        self.traces: dict[str, list[CostTrace]] = {
            name: [] for name in self.constraint_names if name in self._predicted_names
        }
        self.worst_episodes: dict[str, EpisodeTimeline] = {}
        self.finished_count = self.step_index = 0
        self._stride = -(-spec.episode_steps // _TIMELINE_POINTS)
        column_count = max(len(self.constraint_names), len(self._predicted_names), 1)
        self._max_traced_count = max(MAX_TRACED_VALUES // (spec.episode_steps * column_count), 1)

    def _start_batch(self, num_envs: int) -> None:
        traced_count = int(np.clip(self._max_traced_count - self.finished_count, 0, num_envs))
        self._traced_count = traced_count
        steps = self._spec.episode_steps
        self._predicted = np.zeros((steps, traced_count, len(self._predicted_names)), np.float32)
        self._costs = np.zeros((steps, traced_count, len(self.constraint_names)), np.float32)
        self._score_samples: list[Floats] = []
        self._intervention_counts = np.zeros((_TIMELINE_POINTS, num_envs))

    def add_step(self, step: StepRecord) -> None:
        if self.step_index:
            self._costs[self.step_index - 1] = step.episodes.latest_costs[: self._traced_count]
        else:
            self._start_batch(step.env.num_envs)
        self._predicted[self.step_index] = step.predicted_costs[: self._traced_count]
        interval_index, offset = divmod(self.step_index, self._stride)
        if not offset:
            self._score_samples.append(_compute_scores(step.episodes))
        intervened = np.array([command.source != "policy" for command in step.commands])
        self._intervention_counts[interval_index] += intervened & step.episodes.running
        self.step_index += 1

    def finish_batch(self, episodes: EpisodeStatistics) -> None:
        self._costs[self.step_index - 1] = episodes.latest_costs[: self._traced_count]
        for name, traces in self.traces.items():
            predicted = self._predicted[..., self._predicted_names.index(name)]
            costs = self._costs[..., self.constraint_names.index(name)]
            for env_index, steps in enumerate(episodes.steps[: self._traced_count]):
                valid, terminated = np.s_[:steps, env_index], bool(episodes.terminated[env_index])
                traces.append(CostTrace(predicted[valid], costs[valid], terminated))

        score_samples = np.array([*self._score_samples, _compute_scores(episodes)])
        for index, name in enumerate(self.constraint_names):
            env_index = int(score_samples[-1, :, index].argmax())
            worst = self.worst_episodes.get(name)
            if worst is None or score_samples[-1, env_index, index] > worst.scores[-1]:
                length = episodes.steps[env_index]
                edges = np.append(np.arange(0, length, self._stride), length)
                self.worst_episodes[name] = EpisodeTimeline(
                    self.finished_count + env_index,
                    edges * self._spec.period,
                    score_samples[: len(edges), env_index, index].copy(),
                    self._intervention_counts[: len(edges) - 1, env_index] / np.diff(edges),
                )
        self.finished_count, self.step_index = self.finished_count + len(episodes.steps), 0
