"""`sweep`: train the runs that are missing from a sweep directory, and compare configurations."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safe_agent.common.console import create_stderr_console
from safe_agent.sweeps.dispatch import dispatch_runs
from safe_agent.sweeps.planning import SweepRun, plan_sweep
from safe_agent.sweeps.plot import render_plot
from safe_agent.sweeps.ray_runtime import connect_ray
from safe_agent.sweeps.summary import ResultRow
from safe_agent.sweeps.sweep_directory import SweepDirectory
from safe_agent.sweeps.table import format_csv, format_table
from safe_agent_deploy.core.errors import UserError

_MAX_REASON_LENGTH = 500


@dataclass(frozen=True)
class SweepResult:
    """One row per configuration, and the paths of `results.csv` and `results.png`."""

    rows: list[ResultRow]
    table: Path
    plot: Path

    @property
    def failure_count(self) -> int:
        return sum(len(row.failures) for row in self.rows)

    def describe(self) -> str:
        """Return the results table as text."""
        return format_table(self.rows)


def sweep(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    address: str | None = None,
    quiet: bool = False,
) -> SweepResult:
    """Train each run of a sweep file that the sweep directory does not contain yet.

    A failed run raises no exception: it is listed in its row's `failures`, and the next call
    retries it.

    Args:
        file: Path of the sweep file.
        out: A new or empty directory, or that of a sweep to resume.
        address: HOST:PORT of a Ray cluster. By default, a private Ray instance starts on this
            machine.
        quiet: Whether to suppress progress messages.

    Raises:
        UserError: The sweep file or `out` is invalid, or Ray is unreachable.
    """
    directory = SweepDirectory(Path(out))
    plan = plan_sweep(Path(file), address is None, directory.read_default_overrides())
    log = partial(create_stderr_console(quiet).print, soft_wrap=True)
    with directory.open_locked():
        missing = [run for run in plan.runs if not directory.read_score(run)]
        log(f"{len(missing)} of {len(plan.runs)} runs pending")
        if stale_count := directory.count_stale_configurations(plan.configurations):
            log(f"Omitting {stale_count} stored configurations that are not in the sweep file")
        failures = _train_runs(missing, directory, address, log) if missing else {}
        rows = []
        for configuration in plan.configurations:
            runs = [SweepRun(configuration, seed) for seed in plan.seeds]
            scores = {run.seed: score for run in runs if (score := directory.read_score(run))}
            failures_by_seed = {run.seed: failures[run] for run in runs if run in failures}
            rows.append(ResultRow(configuration, scores, failures_by_seed))
        table = directory.write_file("results.csv", format_csv(rows))
        return SweepResult(rows, table, directory.write_file("results.png", render_plot(rows)))


def _train_runs(
    runs: list[SweepRun], directory: SweepDirectory, address: str | None, log: Callable[[str], None]
) -> dict[SweepRun, str]:
    """Train and store `runs`, and return the reason for each failure."""
    failures = {}
    try:
        with connect_ray(address):
            for count, (run, reply) in enumerate(dispatch_runs(runs, address is None, log), 1):
                try:
                    score = directory.store_reply(run, reply)
                    run_directory = directory.get_run_directory(run)
                    status = f"return {score.evaluation.return_.mean:.4g}, in {run_directory}"
                except UserError as error:
                    reason = str(error)[:_MAX_REASON_LENGTH]
                    failures[run] = "".join(char if char.isprintable() else " " for char in reason)
                    status = f"FAILED: {failures[run]}"
                log(f"[{count}/{len(runs)}] {run}: {status}")
    except KeyboardInterrupt:
        raise KeyboardInterrupt("finished runs are kept; the same command resumes") from None
    return failures
