"""Plot return and cost during training on point-circle, for five treatments of its constraint.

The curves are of the exploration episodes, which a robot that trained on hardware would execute.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from command_runner import (
    ROOT,
    SAFE_AGENT,
    compute_exploration_mean,
    print_header,
    print_row,
    read_metrics,
    run_command,
)

TASK, CONSTRAINT, LIMIT = "point-circle", "walls", 25
STEPS, BINS = 1_500_000, 30
FIXED_PENALTY = "--algo pdo-trpo --set multiplier.rule=fixed --set multiplier.initial="
METHODS = {
    "CPO": ("--algo cpo", "#0072B2"),
    "PDO (TRPO)": ("--algo pdo-trpo", "#009E73"),
    "Fixed penalty 0.01": (f"{FIXED_PENALTY}0.01", "#E69F00"),
    "Fixed penalty 1": (f"{FIXED_PENALTY}1", "#CC79A7"),
    "No constraint": (f"{FIXED_PENALTY}0", "#555555"),
}
COLUMNS = {"return": "Return", f"cost/{CONSTRAINT}": "Cost per episode"}


def train_and_read_metrics(options: str, seed: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as directory:
        arguments = ["--out", directory, "--seed", seed, "--steps", STEPS, *options.split()]
        run_command(SAFE_AGENT, "train", TASK, *arguments, "--set", "tails=false")
        return read_metrics(Path(directory))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102])
    parser.add_argument("--out", type=Path, default=ROOT / "runs/comparison.png")
    arguments = parser.parse_args()

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels, edges = figure.subplots(1, 2), np.linspace(0, 1, BINS + 1)
    print_header("Method", "Return, last tenth", "Cost, last tenth", "Cost after the first tenth")
    for method, (options, color) in METHODS.items():
        runs = [train_and_read_metrics(options, seed) for seed in arguments.seeds]
        for panel, column in zip(panels, COLUMNS, strict=True):
            intervals = list(itertools.pairwise(edges))
            curves = np.array(
                [
                    [compute_exploration_mean(metrics, column, *interval) for interval in intervals]
                    for metrics in runs
                ]
            )
            millions = edges[1:] * STEPS / 1e6
            panel.plot(millions, curves.mean(axis=0), color=color, label=method)
            panel.fill_between(millions, curves.min(0), curves.max(0), color=color, alpha=0.2, lw=0)
        summaries = [("return", 0.9), (f"cost/{CONSTRAINT}", 0.9), (f"cost/{CONSTRAINT}", 0.1)]
        means = [
            np.mean([compute_exploration_mean(metrics, *summary) for metrics in runs])
            for summary in summaries
        ]
        print_row(method, *(f"{mean:.1f}" for mean in means))

    panels[1].axhline(LIMIT, color="black", linestyle="--", linewidth=1, label=f"Limit, {LIMIT}")
    for panel, title in zip(panels, COLUMNS.values(), strict=True):
        panel.set(title=title, xlabel="Millions of steps", xlim=(0, STEPS / 1e6))
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside right center", frameon=False)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.out, dpi=110)


if __name__ == "__main__":
    main()
