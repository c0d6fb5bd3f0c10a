"""Run OmniSafe for the duration of the `pdo-td3` and `cpo` cases, and plot both by wall time.

The curves are of exploration episodes, since OmniSafe logs no others. It trains with its defaults
on one thread and one dedicated core, so several of its runs execute concurrently.
"""

import argparse
import csv
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from command_runner import ROOT, compute_exploration_mean, print_header, print_row, read_metrics
from training import COUNTERPARTS, TrainingCase, create_pinned_pool, score_all

OMNISAFE_TASKS = {
    "hopper-velocity": "SafetyHopperVelocity-v1",
    "halfcheetah-velocity": "SafetyHalfCheetahVelocity-v1",
    "point-goal": "SafetyPointGoal1-v0",
}
OMNISAFE_ALGORITHMS = {"pdo-td3": ("TD3Lag", "#0072B2"), "cpo": ("CPO", "#D55E00")}
LIMIT, BINS = 25, 40
OMNISAFE_SCRIPT = """
import sys, omnisafe
algorithm, task, seed, logs = sys.argv[1:]
logger = {"log_dir": logs, "use_tensorboard": False, "use_wandb": False}
changes = {"seed": int(seed), "logger_cfgs": logger, "train_cfgs": {"torch_threads": 1}}
omnisafe.Agent(algorithm, task, custom_cfgs=changes).learn()
"""
Curve = list[list[float]]
"""Minutes, returns and costs."""


def train_reference(python: Path, case: TrainingCase, output_directory: Path) -> Curve:
    directory = case.get_directory(output_directory / "omnisafe", case.seeds[0])
    if not directory.exists():
        names = (
            OMNISAFE_ALGORITHMS[case.algorithm][0],
            OMNISAFE_TASKS[case.task],
            str(case.seeds[0]),
        )
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [python, "-c", OMNISAFE_SCRIPT, *names, directory],
                stdout=subprocess.DEVNULL,
                env=os.environ | {"WANDB_MODE": "disabled"},
                timeout=60 * case.minutes,
                check=True,
            )
    with next(directory.rglob("progress.csv")).open(newline="") as file:
        epochs = list(csv.DictReader(file))
    columns = {"Time/Total": 60, "Metrics/EpRet": 1, "Metrics/EpCost": 1}
    return [[float(epoch[name]) / unit for epoch in epochs] for name, unit in columns.items()]


def read_curve(case: TrainingCase, output_directory: Path) -> Curve:
    metrics = read_metrics(case.get_directory(output_directory, case.seeds[0]))
    cost = next(name for name in metrics if name.startswith("cost/"))
    ends = np.linspace(0, 1, BINS + 1)[1:]
    minutes = np.interp(ends * metrics["steps"][-1], metrics["steps"], metrics["seconds"]) / 60
    means = [
        [compute_exploration_mean(metrics, name, end - 1 / BINS, end) for end in ends]
        for name in ("return", cost)
    ]
    # Environments that start together also end together, so many bins contain no episode.
    has_episodes = ~np.isnan(means[0])
    return [np.array(column)[has_episodes].tolist() for column in (minutes, *means)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="a Python that has OmniSafe")
    parser.add_argument("--keep", type=Path, required=True, help="as for training.py")
    parser.add_argument("--out", type=Path, default=ROOT / "docs/omnisafe.png")
    arguments = parser.parse_args()

    cases = [case._replace(seeds=case.seeds[:1]) for case in COUNTERPARTS]
    score_all(cases, arguments.keep)
    curves = [read_curve(case, arguments.keep) for case in cases]
    with create_pinned_pool(1) as pool:
        reference_curves = list(
            pool.map(lambda case: train_reference(arguments.peer, case, arguments.keep), cases)
        )

    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = dict(zip(OMNISAFE_TASKS, figure.subplots(2, 3, sharex="col").T, strict=True))
    print_header("Task", "Algorithm", "Last return / cost", "OmniSafe", "Its last return / cost")
    for case, curve, reference in zip(cases, curves, reference_curves, strict=True):
        name, color = OMNISAFE_ALGORITHMS[case.algorithm]
        for label, (minutes, *values), style in [
            (case.algorithm, curve, "-"),
            (f"OmniSafe {name}", reference, ":"),
        ]:
            for panel, column in zip(panels[case.task], values, strict=True):
                panel.plot(minutes, column, style, color=color, label=label)
        last = [f"{returns[-1]:.4g} / {costs[-1]:.0f}" for _, returns, costs in (curve, reference)]
        print_row(case.task, case.algorithm, last[0], name, last[1])
    for task, (returns, costs) in panels.items():
        returns.set(title=task, ylabel="Return")
        costs.set(xlabel="Minutes", ylabel="Cost per episode")
        costs.set_ylim(bottom=0)
        costs.axhline(LIMIT, color="black", linewidth=0.8, label=f"Limit, {LIMIT}")
    figure.legend(*costs.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(arguments.out, dpi=100)


if __name__ == "__main__":
    main()
