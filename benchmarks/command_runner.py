"""Running and timing the installed commands, reading their metrics, and printing tables."""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

ROOT = Path(__file__).parents[1]
SAFE_AGENT = Path(sys.executable).with_name("safe-agent")
_MINIMAL_EXPORT = ("--minutes", 0.001, "--risk", 0.5)
"""Minimal monitor fitting, since the monitor will be off."""


class CommandResult(NamedTuple):
    output: str
    seconds: float


def run_command(*command: object, cwd: Path | None = None) -> CommandResult:
    """Run `command`, and exit with its output if it fails."""
    start_time = time.monotonic()
    process = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{process.stdout}{process.stderr}")
    return CommandResult(process.stdout, time.monotonic() - start_time)


def evaluate_run(directory: Path) -> dict[str, Any]:
    """Export a run, and evaluate the file on 100 new episodes with the monitor off."""
    bundle = directory / "policy.onnx"
    run_command(
        SAFE_AGENT, "export", directory, "--out", bundle, "--allow-over-budget", *_MINIMAL_EXPORT
    )
    evaluated = run_command(
        SAFE_AGENT, "evaluate", bundle, "--episodes", 100, "--monitor", "off", "--json"
    )
    result: dict[str, Any] = json.loads(evaluated.output)
    return result


def read_metrics(directory: Path) -> dict[str, list[float]]:
    """Return the numeric columns of a run's metrics.csv, with NaN for an empty cell."""
    with (directory / "metrics.csv").open(newline="", encoding="utf-8") as file:
        columns = [column for column in zip(*csv.reader(file), strict=True) if column[0] != "case"]
    return {name: [float(cell or "nan") for cell in cells] for name, *cells in columns}


def compute_exploration_mean(
    metrics: dict[str, list[float]], column: str, start: float, end: float = 1.0
) -> float:
    """Average `column` over the exploration episodes that ended in (`start`, `end`], or NaN.

    `start` and `end` are fractions of the run's steps.
    """
    fractions = np.array(metrics["steps"]) / metrics["steps"][-1]
    counts = np.array(metrics["exploring/episodes"]) * ((fractions > start) & (fractions <= end))
    return float(np.nansum(counts * metrics[f"exploring/{column}"]) / (counts.sum() or np.nan))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
