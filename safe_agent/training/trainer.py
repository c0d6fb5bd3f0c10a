"""The trainer: it runs iterations within a budget, with metrics, checkpoints and signals."""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager
from typing import ClassVar

from safe_agent.training.budget import TrainingBudget
from safe_agent.training.checkpoint_selection import CheckpointCandidate
from safe_agent.training.metrics_logger import MetricsLogger, build_metrics_row
from safe_agent.training.progress import ProgressDisplay, TrainingStatus
from safe_agent.training.run_directory import RunDirectory
from safe_agent.training.runner import IterationResult, Runner, start_learner_thread
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.stateful import State, Stateful
from safe_agent_sim.remote.cluster import SimulationCluster
from safe_agent_sim.remote.shard import ServerLostError

_TIMING_INTERVAL, _TIMING_DURATION = 0.05, 0.0005
"""How often and for how long the speed of validation is measured, as fractions of a time budget."""


class TrainingAbortedError(UserError):
    """Training cannot continue. `reason` is the message without the advice on how to resume."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Trainer(Stateful):
    """Drives `runner`, and saves a checkpoint to `directory` every `save_interval` seconds."""

    STATE_KEYS: ClassVar = {
        "loop": "_runner",
        "seconds": "_saved_seconds",
        "metrics_size": "_metrics_bytes",
        "finished": "_is_finished",
    }

    def __init__(
        self,
        runner: Runner,
        cluster: SimulationCluster,
        directory: RunDirectory,
        budget: TrainingBudget,
        save_interval: float,
    ) -> None:
        self._runner, self._cluster, self._directory = runner, cluster, directory
        self._budget, self._save_interval = budget, save_interval
        self._saved_seconds = self._save_duration = 0.0
        self._metrics_bytes = self._saved_steps = 0
        self._is_finished = False
        self._iteration_duration = self._next_timing_seconds = 0.0

    @property
    def _steps(self) -> int:
        return self._runner.collector.steps

    @property
    def _reserved_seconds(self) -> float:
        """The time after the start of the last iteration, if the budget is in minutes."""
        scheduler = self._runner.evaluation_scheduler
        selection_seconds = scheduler.estimate_selection_seconds(self._budget.max_seconds)
        return self._iteration_duration + selection_seconds + 2 * self._save_duration

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._budget.previous_seconds, self._saved_steps = self._saved_seconds, self._steps

    def check_remaining_budget(self) -> None:
        """Reject a finished run. An interrupted one may have only its final validations left."""
        tolerance_seconds = 0.05 * self._saved_seconds + 5
        if self._is_finished and self._budget.is_exhausted(self._steps, tolerance_seconds):
            raise UserError(
                f"{self._directory.path} has finished, after {self._steps:,} steps and "
                f"{self._saved_seconds / 60:.3g} minutes; to continue, give a larger total with "
                "--minutes or --steps"
            )

    def train_policy(self, display: ProgressDisplay) -> CheckpointCandidate:
        """Train until the budget is exhausted, and return the best checkpoint.

        Raises:
            KeyboardInterrupt: SIGINT, SIGTERM or SIGHUP arrived. The run is saved first.
            TrainingAbortedError: Learning diverged, a server was lost, or a write failed.
        """
        self._is_finished = False
        try:
            with ExitStack() as stack:
                interrupted = stack.enter_context(_defer_interrupts())
                path = self._directory.path
                logger = MetricsLogger(path, stack, self._steps, self._metrics_bytes)
                stack.enter_context(closing(display))
                executor = stack.enter_context(start_learner_thread())
                self._run_iterations(executor, logger, display, interrupted)
                return self._finish_run(logger, interrupted)
        except FloatingPointError as error:
            reason = f"training diverged to NaN at step {self._steps:,} ({error})"
            advice = "try lower learning rates in a new run"
        except ServerLostError as error:
            reason, advice = str(error), "continue with --resume, with or without --sim"
        except OSError as error:
            reason = f"cannot write {error.filename or self._directory.path}: {error.strerror}"
            advice = "fix the cause, and continue with --resume"
        retained = f"the checkpoint from step {self._saved_steps:,} is kept"
        retained += ", and so is the best policy" if self._runner.selector.best else ""
        raise TrainingAbortedError(f"{reason}; {retained}; {advice}", reason)

    def save_checkpoint(self, metrics_bytes: int = 0) -> None:
        """`metrics_bytes` is the size to which a resume truncates `metrics.csv`."""
        start_time = time.monotonic()
        self._saved_seconds, self._metrics_bytes = self._budget.elapsed_seconds, metrics_bytes
        self._directory.save_checkpoint(self.state_dict())
        self._saved_steps, self._save_duration = self._steps, time.monotonic() - start_time

    def _is_budget_exhausted(self) -> bool:
        return self._steps > 0 and self._budget.is_exhausted(self._steps, self._reserved_seconds)

    def _run_timed_iteration(self, executor: Executor, progress: float) -> IterationResult:
        """Run one iteration, and update the measurements behind `_reserved_seconds`."""
        runner, budget, start_time = self._runner, self._budget, time.monotonic()
        iteration = runner.run_iteration(executor, progress)
        # The first iteration includes one-time setup.
        if self._next_timing_seconds:
            self._iteration_duration += 0.3 * (
                time.monotonic() - start_time - self._iteration_duration
            )
        if budget.is_timed and budget.elapsed_seconds >= self._next_timing_seconds:
            self._measure_validation_speed()
        return iteration

    def _measure_validation_speed(self) -> None:
        runner, budget = self._runner, self._budget
        runner.evaluation_scheduler.measure_validation_speed(
            runner.learner.copy_policy().act, _TIMING_DURATION * budget.max_seconds
        )
        self._next_timing_seconds = budget.elapsed_seconds + _TIMING_INTERVAL * budget.max_seconds
        # `reconnect_servers` and `save_checkpoint` require a state that has just been loaded.
        env = runner.selector.validator.env
        env.load_state_dict(env.state_dict())

    def _run_iterations(
        self,
        executor: Executor,
        logger: MetricsLogger,
        display: ProgressDisplay,
        interrupted: threading.Event,
    ) -> None:
        runner, budget = self._runner, self._budget
        start_time, start_steps = time.monotonic(), self._steps
        evaluation = saved_best = None
        while not (self._is_budget_exhausted() or interrupted.is_set()):
            progress = min(budget.get_progress(self._steps, self._reserved_seconds), 1)
            iteration = self._run_timed_iteration(executor, progress)
            steps, best = self._steps, runner.selector.best
            evaluation = iteration.evaluation or evaluation
            status = TrainingStatus(
                steps=steps,
                seconds=budget.elapsed_seconds,
                remaining_seconds=budget.estimate_remaining_seconds(steps, self._reserved_seconds),
                steps_per_second=(steps - start_steps) / (time.monotonic() - start_time),
                evaluation=evaluation,
                multipliers=runner.learner.multipliers.tolist(),
                best=best.result if best else None,
                diverged_count=runner.collector.diverged_count,
                fallback=fallback.result if (fallback := runner.selector.fallback) else None,
            )
            display.show_status(status)
            if iteration.metrics:
                names = runner.evaluation_scheduler.evaluator.metric_names
                logger.write_row(steps, build_metrics_row(runner.spec, names, status, iteration))
            if best and best is not saved_best:
                self._directory.save_best(saved_best := best)
            if self._cluster.failure_summary and not self._is_budget_exhausted():
                self.save_checkpoint(logger.csv_bytes)
                self._cluster.reconnect_servers(
                    interrupted, lambda: budget.is_out_of_time(self._reserved_seconds)
                )
            elif budget.elapsed_seconds - self._saved_seconds >= self._save_interval:
                self.save_checkpoint(logger.csv_bytes)

    def _finish_run(
        self, logger: MetricsLogger, interrupted: threading.Event
    ) -> CheckpointCandidate:
        if interrupted.is_set():
            self.save_checkpoint(logger.csv_bytes)
            raise KeyboardInterrupt(f"saved at step {self._steps:,}; continue with --resume")
        budget = self._budget

        def get_remaining_seconds() -> float:
            return budget.max_seconds - budget.elapsed_seconds - 2 * self._save_duration

        best = self._runner.select_best_checkpoint(
            get_remaining_seconds if budget.is_timed else None
        )
        self._directory.save_best(best)
        self._is_finished = True
        self.save_checkpoint(logger.csv_bytes)
        if interrupted.is_set():
            raise KeyboardInterrupt("the run had finished, and is saved")
        return best


@contextmanager
def _defer_interrupts() -> Iterator[threading.Event]:
    """The first SIGINT, SIGTERM or SIGHUP sets the event. A second reaches the original handler."""
    interrupted = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main_thread else ()
    # Under nohup SIGHUP is ignored, and must remain ignored.
    handlers = {
        number: handler
        for number in signals
        if (handler := signal.getsignal(number)) != signal.SIG_IGN
    }

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def handle_signal(*_: object) -> None:
        interrupted.set()
        restore_handlers()

    for number in handlers:
        signal.signal(number, handle_signal)
    try:
        yield interrupted
    finally:
        restore_handlers()
