"""Compare the multiplier's signals and rules under pdo-td3, at equal steps.

Each cell is the exported policy's return / mean cost on 100 new episodes, for each seed.
"""

import argparse
import tempfile
from pathlib import Path

from command_runner import SAFE_AGENT, evaluate_run, print_header, print_row, run_command

STEPS = {"point-circle": 250_000, "halfcheetah-velocity": 400_000}
VARIANTS = [("episodes", "pid"), ("episodes", "ascent"), ("critic", "pid"), ("critic", "ascent")]


def train_and_evaluate(task: str, signal: str, rule: str, seed: int) -> str:
    with tempfile.TemporaryDirectory() as temporary:
        options = ["--algo", "pdo-td3", "--seed", seed, "--steps", STEPS[task]]
        options += ["--set", "tails=false"]
        options += ["--set", f"multiplier.signal={signal}", "--set", f"multiplier.rule={rule}"]
        run_command(SAFE_AGENT, "train", task, "--out", temporary, *options)
        result = evaluate_run(Path(temporary))
    (cost,) = result["constraints"].values()
    return f"{result['return']['mean']:.4g} / {cost['mean']:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101])
    seeds = parser.parse_args().seeds
    print_header("Signal", "Rule", *(f"{task}, {steps:,} steps" for task, steps in STEPS.items()))
    for signal, rule in VARIANTS:
        cells = [
            "; ".join(train_and_evaluate(task, signal, rule, seed) for seed in seeds)
            for task in STEPS
        ]
        print_row(signal, rule, *cells)


if __name__ == "__main__":
    main()
