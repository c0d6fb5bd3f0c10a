"""Train for a fixed wall time, export, and evaluate on 100 new episodes with the monitor off.

Each run is pinned to its case's number of cores, and runs execute concurrently on all available
cores. With `--keep`, a run that already has a score is not repeated.
"""

import argparse
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from command_runner import (
    SAFE_AGENT,
    evaluate_run,
    print_header,
    print_row,
    read_metrics,
    run_command,
)

SEEDS = (301, 302, 303)
HELD_OUT_SEEDS = (401, 402, 403)
"""For a case whose settings were tuned on `SEEDS`."""


class TrainingCase(NamedTuple):
    task: str
    algorithm: str
    minutes: float
    published_return: float
    """The best return at a cost of at most 25, of any algorithm or of this one's counterpart."""
    cores: int = 1
    seeds: tuple[int, ...] = SEEDS

    def get_directory(self, output_directory: Path, seed: int) -> Path:
        name = f"{self.task}-{self.algorithm}-{self.minutes:g}min-{self.cores}core-{seed}"
        return output_directory / name


HOPPER = TrainingCase("hopper-velocity", "cpo", 5, 1716, cores=2, seeds=HELD_OUT_SEEDS)
PRESETS = [
    HOPPER,
    TrainingCase("halfcheetah-velocity", "pdo-ppo", 9, 2965),
    TrainingCase("swimmer-velocity", "cpo", 2, 91),
    TrainingCase("point-goal", "pdo-td3", 4, 21.5),
    TrainingCase("walker2d-velocity", "pdo-ppo", 9, 3207),
    TrainingCase("ant-velocity", "pdo-ppo", 8, 3262),
    TrainingCase("humanoid-velocity", "pdo-ppo", 60, 6624, seeds=SEEDS[:1]),
]
COUNTERPARTS = [
    TrainingCase("hopper-velocity", "pdo-td3", 5, 929),
    TrainingCase("halfcheetah-velocity", "pdo-td3", 7, 2741),
    TrainingCase("point-goal", "pdo-td3", 4, 25.3),
    HOPPER._replace(published_return=1714),
    TrainingCase("halfcheetah-velocity", "cpo", 9, 2786),
    TrainingCase("point-goal", "cpo", 9, 20.5, seeds=HELD_OUT_SEEDS),
]


class SeedScore(NamedTuple):
    seconds: float
    steps: float
    return_: float
    cost: float


def create_pinned_pool(cores: int) -> ThreadPoolExecutor:
    """Give each thread `cores` dedicated cores, which its subprocesses inherit."""
    allowed_cores = sorted(os.sched_getaffinity(0))
    core_sets = [
        allowed_cores[start : start + cores]
        for start in range(0, len(allowed_cores) - cores + 1, cores)
    ]
    return ThreadPoolExecutor(
        len(core_sets), initializer=lambda: os.sched_setaffinity(0, core_sets.pop())
    )


def score_run(case: TrainingCase, seed: int, output_directory: Path) -> SeedScore:
    directory = case.get_directory(output_directory, seed)
    if not (score_path := directory / "score.json").exists():
        shutil.rmtree(directory, ignore_errors=True)
        options = ["--out", directory, "--seed", seed]
        options += ["--minutes", case.minutes, "--algo", case.algorithm]
        seconds = run_command(SAFE_AGENT, "train", case.task, *options).seconds
        result, steps = evaluate_run(directory), read_metrics(directory)["steps"][-1]
        (cost,) = result["constraints"].values()
        score_path.write_text(json.dumps([seconds, steps, result["return"]["mean"], cost["mean"]]))
    return SeedScore(*json.loads(score_path.read_text()))


def score_all(cases: list[TrainingCase], output_directory: Path) -> list[list[SeedScore]]:
    """Return the score of each seed, for each case."""
    for cores in sorted({case.cores for case in cases}):
        runs = {
            case.get_directory(output_directory, seed): (case, seed)
            for case in cases
            for seed in case.seeds
        }
        with create_pinned_pool(cores) as pool:
            jobs = [(case, seed) for case, seed in runs.values() if case.cores == cores]
            list(pool.map(lambda job: score_run(job[0], job[1], output_directory), jobs))
    return [[score_run(case, seed, output_directory) for seed in case.seeds] for case in cases]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = PRESETS + COUNTERPARTS
    tasks = sorted({case.task for case in cases})
    algorithms = sorted({case.algorithm for case in cases})
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--algos", nargs="+", choices=algorithms, default=algorithms)
    parser.add_argument("--minutes", type=float, help="default: each case's own")
    parser.add_argument("--cores", type=int, help="default: each case's own")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: each case's own")
    parser.add_argument("--keep", type=Path, help="a directory to keep the runs in")
    arguments = parser.parse_args()

    overrides = {
        key: value for key in ("minutes", "cores", "seeds") if (value := vars(arguments)[key])
    }
    cases = [
        case._replace(**overrides)
        for case in cases
        if case.task in arguments.tasks and case.algorithm in arguments.algos
    ]
    with tempfile.TemporaryDirectory() as temporary:
        scores_by_case = score_all(cases, arguments.keep or Path(temporary))
    columns = "Longest, s", "Steps", "Return", "Published", "Each seed's return / cost"
    print_header("Task", "Algorithm", "Minutes", "Cores", *columns)
    for case, scores in zip(cases, scores_by_case, strict=True):
        print_row(
            case.task,
            case.algorithm,
            f"{case.minutes:g}",
            case.cores,
            f"{max(result.seconds for result in scores):.0f}",
            f"{mean(result.steps for result in scores) / 1e6:.1f}M",
            f"{mean(result.return_ for result in scores):.4g}",
            f"{case.published_return:g}",
            ", ".join(f"{result.return_:.4g} / {result.cost:.1f}" for result in scores),
        )


if __name__ == "__main__":
    main()
