"""Train three algorithms with their default settings, on small tasks without a `training` section.

A cell is the return of the exported policy on 100 new episodes with the monitor off, and its
largest cost as a fraction of that cost's limit.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from command_runner import ROOT, SAFE_AGENT, evaluate_run, print_header, print_row, run_command
from training import SEEDS, create_pinned_pool

TASKS = {path.stem: path for path in sorted((ROOT / "benchmarks/small_tasks").glob("*.yaml"))}
ALGORITHMS = ("pdo-ppo", "cpo", "pdo-td3")


def train_and_evaluate(task: str, algorithm: str, minutes: float, seed: int) -> str:
    with tempfile.TemporaryDirectory() as directory:
        options = "--out", directory, "--algo", algorithm, "--seed", seed, "--minutes", minutes
        run_command(SAFE_AGENT, "train", TASKS[task], *options)
        result = evaluate_run(Path(directory))
    fraction = max(cost["value"] / cost["limit"] for cost in result["constraints"].values())
    return f"{result['return']['mean']:.1f} / {fraction:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--algos", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--cores", type=int, default=2, help="for each run")
    parser.add_argument("--seed", type=int, default=SEEDS[0])
    arguments = parser.parse_args()
    print_header("Task", *arguments.algos)
    with create_pinned_pool(arguments.cores) as pool:
        cells = pool.map(
            lambda case: train_and_evaluate(case[0], case[1], arguments.minutes, arguments.seed),
            product(arguments.tasks, arguments.algos),
        )
        for task in arguments.tasks:
            print_row(task, *[next(cells) for _ in arguments.algos])


if __name__ == "__main__":
    main()
