"""When evaluations and validations run, and how much of a run they may take."""

import time
from collections.abc import Callable
from typing import ClassVar

from safe_agent.training.checkpoint_selection import (
    CheckpointCandidate,
    CheckpointSelector,
    IncrementalEvaluator,
    PolicySnapshot,
)
from safe_agent.training.iteration import ALL_DIVERGED_MESSAGE
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.results import Evaluation
from safe_agent_sim.common.stateful import State, Stateful
from safe_agent_sim.envs.episode_statistics import (
    ActionFunction,
    EpisodeStatistics,
    summarize_episodes,
)

_EARLY_PROGRESS, _EARLY_VALIDATION_INTERVAL = 0.85, 8
"""Until this progress, a validation starts at most once in this many validations' iterations."""
_MIN_RESERVED_VALIDATIONS, _MAX_FINAL_VALIDATIONS = 2, 6
"""The minimum covers the final evaluation, one validation, and the error of their estimate."""
_RESERVED_FRACTION = 0.04
"""The fraction of a time budget for the final selection, within the bounds above."""
_FINAL_SLICES_PER_ITERATION, _MIN_FINAL_STEPS = 0.2, 40_000
"""The final validations of a step budget: the larger of this many slices and this many steps."""
_MIN_TIMED_STEPS, _TIMING_WEIGHT = 3, 0.4


class EvaluationScheduler(Stateful):
    """Interleaves evaluation and validation with training, one slice of each per iteration."""

    STATE_KEYS: ClassVar = {
        "selector": "selector",
        "trials": "evaluator",
        "rounds": "_iterations",
        "next_validation": "_next_validation",
    }

    def __init__(self, evaluator: IncrementalEvaluator, selector: CheckpointSelector) -> None:
        self.evaluator = evaluator
        self.selector = selector
        self._iterations = 0
        self._next_validation = 0
        """The iteration from which the next early validation may start."""
        self._validation_seconds = 0.0
        """The estimated duration of a validation that does not share the CPU with an update."""

    def load_state_dict(self, state: State) -> None:
        # Checkpoints of earlier releases lack the key.
        super().load_state_dict({"next_validation": 0} | state)

    def run_slices(self, progress: float) -> Evaluation | None:
        """Run this iteration's slices, and return the evaluation if one finished."""
        evaluation = self._continue_evaluation(self.evaluator.slice_steps)
        self._iterations += 1
        selector, validator = self.selector, self.selector.validator
        # Early policies are soon superseded. They are validated only in case the run is killed.
        is_due = progress >= _EARLY_PROGRESS or self._iterations >= self._next_validation
        if is_due and not validator.is_active and selector.start_validation():
            interval = _EARLY_VALIDATION_INTERVAL * validator.slice_count
            self._next_validation = self._iterations + interval
        selector.continue_validation(validator.slice_steps)
        return evaluation

    def measure_validation_speed(self, compute_actions: ActionFunction, seconds: float) -> None:
        """Time validation steps for about `seconds`, between two iterations.

        The active validation advances. Without one, `compute_actions` drives discarded episodes.
        The run then depends on the clock, so this is only for a time budget.
        """
        validator = self.selector.validator
        episodes = None if validator.is_active else EpisodeStatistics(validator.env)
        start_time, steps = time.monotonic(), 0
        while steps < _MIN_TIMED_STEPS or time.monotonic() - start_time < seconds:
            if episodes and not episodes.finished:
                episodes.run(compute_actions, 1)
            elif validator.is_active:
                self.selector.continue_validation(1)
            else:
                break
            steps += 1
        estimate = (time.monotonic() - start_time) / steps * validator.env.spec.episode_steps
        weight = _TIMING_WEIGHT if self._validation_seconds else 1
        self._validation_seconds += weight * (estimate - self._validation_seconds)

    def estimate_selection_seconds(self, budget_seconds: float) -> float:
        """Return the time to reserve for `select_best`, out of `budget_seconds`."""
        seconds = self._validation_seconds
        preferred = min(_RESERVED_FRACTION * budget_seconds, _MAX_FINAL_VALIDATIONS * seconds)
        return max(preferred, _MIN_RESERVED_VALIDATIONS * seconds)

    def select_best(
        self, final_snapshot: PolicySnapshot, get_remaining_seconds: Callable[[], float] | None
    ) -> CheckpointCandidate:
        """Evaluate `final_snapshot`, run the final validations, and return the best checkpoint.

        With `get_remaining_seconds`, they last until it reaches 0, or longer only to complete the
        run's first validation. Without it, their number depends on the iterations so far.
        """
        self.evaluator.start_episodes(final_snapshot)
        if get_remaining_seconds:
            self._select_until_deadline(get_remaining_seconds)
        else:
            self._select_within_count()
        if not self.selector.best:
            raise UserError(ALL_DIVERGED_MESSAGE)
        return self.selector.best

    def _select_within_count(self) -> None:
        selector, validator = self.selector, self.selector.validator
        episode_steps = validator.env.spec.episode_steps
        self._continue_evaluation(episode_steps)
        selector.continue_validation(episode_steps)
        count = max(
            _FINAL_SLICES_PER_ITERATION * self._iterations / validator.slice_count,
            _MIN_FINAL_STEPS / (validator.env.num_envs * episode_steps),
            1,
        )
        for _ in range(min(int(count), _MAX_FINAL_VALIDATIONS)):
            if selector.start_validation():
                selector.continue_validation(episode_steps)

    def _select_until_deadline(self, get_remaining_seconds: Callable[[], float]) -> None:
        selector, validator = self.selector, self.selector.validator

        def has_time() -> bool:
            return not selector.best or get_remaining_seconds() > 0

        while self.evaluator.is_active and has_time():
            self._continue_evaluation(1)
        # If only one validation fits, the active one is usually of a superseded policy.
        required_seconds = (validator.remaining_fraction + 1.25) * self._validation_seconds
        if selector.has_candidates and get_remaining_seconds() < required_seconds:
            selector.start_validation()
        while has_time() and (
            validator.is_active or selector.start_validation() or selector.start_refinement()
        ):
            selector.continue_validation(1)

    def _continue_evaluation(self, steps: int) -> Evaluation | None:
        if not (finished := self.evaluator.run_steps(steps)):
            return None
        snapshot, episodes = finished
        result = summarize_episodes([episodes])
        # Export derives plausible ranges from the normalizer, so it must have seen an observation.
        if snapshot.policy.normalizer.count:
            self.selector.add_candidate(CheckpointCandidate(snapshot, result))
        return result
