"""Training progress output: a live table on a terminal, plain lines otherwise."""

import math
from contextlib import suppress
from typing import NamedTuple

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from safe_agent.common.console import LOG_INTERVAL_SECONDS, create_stderr_console
from safe_agent_deploy.core.results import REWARD_PREFIX, Evaluation, format_metric_label


class TrainingStatus(NamedTuple):
    """The progress of a run after one iteration."""

    steps: int
    seconds: float
    remaining_seconds: float
    steps_per_second: float
    evaluation: Evaluation | None
    """The latest finished evaluation."""
    multipliers: list[float]
    best: Evaluation | None
    """The validation of the best checkpoint."""
    diverged_count: int
    fallback: Evaluation | None = None
    """The result of the task's fallback alone."""


class ProgressDisplay:
    """Writes to standard error. Write errors are ignored, so training survives a closed stream."""

    def __init__(self, title: str, quiet: bool) -> None:
        self._title = title
        self._console = create_stderr_console(quiet)
        self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False)
        self._last_log_seconds = -math.inf

    def show_status(self, status: TrainingStatus) -> None:
        """Update the table, or print a line if one is due."""
        if status.evaluation is None:
            return
        is_due = status.seconds - self._last_log_seconds >= LOG_INTERVAL_SECONDS
        with suppress(OSError):
            if self._console.is_interactive:
                self._live.start()
                self._live.update(
                    _build_table(self._title, status, status.evaluation), refresh=True
                )
            elif is_due or not status.remaining_seconds:
                self._last_log_seconds = status.seconds
                self._console.print(_format_line(status, status.evaluation), soft_wrap=True)

    def show_note(self, text: str) -> None:
        """Print one line above the table."""
        with suppress(OSError):
            self._console.print(text, soft_wrap=True)

    def close(self) -> None:
        """Stop updating the table."""
        with suppress(OSError):
            self._live.stop()


def _format_throughput(status: TrainingStatus) -> str:
    minutes, seconds = divmod(round(status.remaining_seconds), 60)
    divergences = f", {status.diverged_count:,} diverged" if status.diverged_count else ""
    return (
        f"{status.steps:,} steps, {status.steps_per_second:,.0f} steps/s, "
        f"{minutes}:{seconds:02} left{divergences}"
    )


def _format_multiplier(value: float) -> str:
    return "none" if math.isnan(value) else f"{value:.3g}"


def _format_failed_terminations(result: Evaluation) -> str:
    return f"{result.failed_termination_count}/{result.episodes}"


def _format_line(status: TrainingStatus, evaluation: Evaluation) -> str:
    multipliers = map(_format_multiplier, status.multipliers)
    costs = [
        f"cost {name} {cost.value:.3g}/{cost.limit:g} (multiplier {multiplier})"
        for (name, cost), multiplier in zip(
            evaluation.constraints.items(), multipliers, strict=True
        )
    ]
    parts = [_format_throughput(status), f"return {evaluation.return_.mean:.4g}", *costs]
    if evaluation.failed_termination_count:
        parts.append(f"failed terminations {_format_failed_terminations(evaluation)}")
    metrics = evaluation.metrics.items()
    parts += [f"{name} {mean:.3g}" for name, mean in metrics if not name.startswith(REWARD_PREFIX)]
    return " | ".join(parts)


def _build_table(title: str, status: TrainingStatus, evaluation: Evaluation) -> Group:
    columns = {"latest": evaluation, "best": status.best, "fallback": status.fallback}
    results = [result for result in columns.values() if result]
    table = Table("", box=None)
    for heading in ("limit", "multiplier", *filter(columns.get, columns)):
        table.add_column(heading, justify="right", min_width=9)
    table.add_row("return", "", "", *(f"{result.return_.mean:.4g}" for result in results))
    multipliers = map(_format_multiplier, status.multipliers)
    for name, multiplier in zip(evaluation.constraints, multipliers, strict=True):
        costs = [result.constraints[name] for result in results]
        cells = [
            Text(f"{cost.value:.3g}", "green" if cost.is_satisfied else "red") for cost in costs
        ]
        table.add_row(Text(f"cost {name}"), f"{costs[0].limit:g}", multiplier, *cells)
    if any(result.failed_termination_count for result in results):
        table.add_row("failed terminations", "", "", *map(_format_failed_terminations, results))
    for name in evaluation.metrics:
        means = [
            f"{result.metrics[name]:.3g}" if name in result.metrics else "" for result in results
        ]
        style = "dim" if name.startswith(REWARD_PREFIX) else None
        table.add_row(Text(format_metric_label(name)), "", "", *means, style=style)
    bar = ProgressBar(status.seconds + status.remaining_seconds, status.seconds, width=60)
    return Group(Text(title, "bold"), bar, Text(""), Text(_format_throughput(status)), table)
