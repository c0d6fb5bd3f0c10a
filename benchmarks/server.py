"""Compare the result and the speed of a run with embedded simulation and with one local server.

The two modes alternate. Speeds are of the training iterations, and the ratio is of their medians.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from command_runner import SAFE_AGENT, print_header, print_row, read_metrics, run_command

CASES = [
    "point-circle:pdo-td3:200000",
    "point-goal:pdo-ppo:300000",
    "hopper-velocity:cpo:300000",
    "halfcheetah-velocity:pdo-td3:150000",
]


@contextmanager
def start_local_server(task: str, bind: str) -> Iterator[str]:
    command = [str(SAFE_AGENT), "sim", task, "--bind", bind]
    pipes = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, stdout=pipes[0], stderr=pipes[1], text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def read_checkpoint_arrays(directory: Path) -> list[bytes]:
    """Return every checkpoint array: the networks, any replay buffer and the environment state."""
    with np.load(directory / "checkpoint.npz") as arrays:
        return [arrays[key].tobytes() for key in arrays if key != "outline"]


def compare_modes(case: str, repeats: int, bind: str, directory: Path) -> None:
    task, algorithm, steps = case.rsplit(":", 2)
    speeds: dict[str, list[float]] = {"embedded": [], "served": []}
    with start_local_server(task, bind) as endpoint:
        for repeat in range(repeats):
            for mode, options in [("embedded", []), ("served", ["--sim", endpoint])]:
                run_directory = directory / f"{mode}{repeat}"
                common_options = "--algo", algorithm, "--steps", steps, "--out", run_directory
                # With `--sim-wait 0`, a lost server fails the run, so it cannot distort the timing.
                run_command(SAFE_AGENT, "train", task, *common_options, *options, "--sim-wait", 0)
                speeds[mode].append(read_metrics(run_directory)["steps_per_second"][-1])
    reference = read_checkpoint_arrays(directory / "embedded0")
    is_identical = all(
        read_checkpoint_arrays(run_directory) == reference for run_directory in directory.iterdir()
    )
    embedded, served = (np.median(values) for values in speeds.values())
    cells = f"{embedded:,.0f}", f"{served:,.0f}", f"{served / embedded:.0%}"
    print_row(task, algorithm, *cells, "identical" if is_identical else "DIFFERENT")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="TASK:ALGORITHM:STEPS")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bind", default="tcp://127.0.0.1:0")
    arguments = parser.parse_args()

    print_header("Task", "Algorithm", "Embedded steps/s", "Served steps/s", "Ratio", "Result")
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as directory:
            compare_modes(case, arguments.repeats, arguments.bind, Path(directory))


if __name__ == "__main__":
    main()
