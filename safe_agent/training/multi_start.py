"""Multi-start training: several short runs from different seeds, of which the best continues.

A policy converges on a gait early and at random, and further training does not fix a poor one.
"""

from collections.abc import Callable
from typing import ClassVar

from safe_agent.algorithms import Learner
from safe_agent.common.config import OnPolicySettings, Settings
from safe_agent.training.checkpoint_scores import compute_score
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.results import Evaluation
from safe_agent_sim.common.stateful import Stateful

_MAX_RESTART_PROGRESS = 0.7
"""A start that would end after this fraction of the run is skipped, so a short run has only one."""
_INITIAL_SCORE = [-1, 0.0]


class MultiStartScheduler(Stateful):
    """Trains each start for a fixed number of iterations, and scores it by its best evaluation."""

    STATE_KEYS: ClassVar = {
        "learner": "learner",
        "merit": "_score",
        "leader": "_best_learner",
        "leader_merit": "_best_score",
        "starts_left": "_remaining_starts",
        "rounds": "_iterations",
        "began": "_run_offset",
        "head_start": "_schedule_offset",
    }

    def __init__(self, create_learner: Callable[[int], Learner], settings: Settings) -> None:
        """`create_learner` takes the index of a start, from 0."""
        self._create_learner = create_learner
        self._validation_episodes = settings.validation_episodes
        self._start_count, self._max_iterations = 1, 0
        if isinstance(settings, OnPolicySettings):
            self._start_count = settings.start_count
            self._max_iterations = settings.iterations_per_start
        minimum = 2 * settings.iterations_per_evaluation
        if self._start_count > 1 and self._max_iterations < minimum:
            raise UserError(
                f"heat_rounds must be at least {minimum}, twice rounds_per_trial: a start's first "
                "evaluation measures its untrained network"
            )
        self.learner = create_learner(0)
        self._best_learner = create_learner(0) if self._start_count > 1 else None
        self._score = self._best_score = _INITIAL_SCORE
        self._remaining_starts, self._iterations = self._start_count - 1, 0
        self._run_offset = self._schedule_offset = 0.0
        """The run progress and the schedule progress at which `learner` became active."""

    def cancel_restarts(self) -> None:
        """Keep the active learner for the rest of the run."""
        self._best_learner = None

    def get_schedule_progress(self, run_progress: float) -> float:
        """Map `run_progress` in [0, 1] to the active learner's learning-rate schedule, in [0, 1].

        Each start begins at 0. The best continues from where the last start ended.
        """
        fraction = max(run_progress - self._run_offset, 0) / (1 - self._run_offset)
        return self._schedule_offset + fraction * (1 - self._schedule_offset)

    def record_iteration(self, evaluation: Evaluation | None, run_progress: float) -> bool:
        """Count one iteration, and return whether `learner` was replaced."""
        # Extending a run lowers its progress.
        self._run_offset = min(self._run_offset, run_progress)
        if not self._best_learner:
            return False
        self._iterations += 1
        if evaluation:
            self._score = max(self._score, [*compute_score(evaluation, self._validation_episodes)])
        if self._iterations < self._max_iterations:
            return False
        previous_learner, duration = self.learner, run_progress - self._run_offset
        if self._score >= self._best_score:
            self._best_learner, self._best_score = previous_learner, self._score
        if self._remaining_starts and run_progress + duration <= _MAX_RESTART_PROGRESS:
            self.learner = self._create_learner(self._start_count - self._remaining_starts)
            self._remaining_starts -= 1
            self._score, self._iterations, self._run_offset = _INITIAL_SCORE, 0, run_progress
        else:
            self.learner, self._best_learner = self._best_learner, None
            if run_progress < 1:
                self._schedule_offset = self.get_schedule_progress(run_progress)
                self._run_offset = run_progress
        return self.learner is not previous_learner
