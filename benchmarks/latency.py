"""Latency of the node and `Controller`, against plain ZeroMQ, onnxruntime and rclpy."""

import argparse
import itertools
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from baselines import create_baseline_inference, load_valid_observations, start_baseline_server
from command_runner import ROOT, print_header, print_row
from safe_agent_deploy import Client, Controller
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.node.spawn import spawn_node

BATCH_SIZE = 250
"""The callers alternate by batch, so that background load affects all of them equally."""

TimedBatch = Callable[[], list[float]]
NODE, RECORDING, BASELINE = "`Client.act`", "`Client.act`, recording", "ZeroMQ + onnxruntime"
CONTROLLER, SESSION, RCLPY = "`Controller.act`", "`session.run`", "rclpy + onnxruntime"
TARGETS = [
    (NODE, BASELINE, 1.5),
    (NODE, RCLPY, 0.5),
    (CONTROLLER, SESSION, 2),
    (RECORDING, NODE, 1.2),
]


def create_timed_batch(call: Callable[[Floats], object], rows: Floats) -> TimedBatch:
    observations = list(itertools.islice(itertools.cycle(rows), BATCH_SIZE))

    def run_batch() -> list[float]:
        seconds = []
        for observation in observations:
            start_time = time.perf_counter()
            call(observation)
            seconds.append(time.perf_counter() - start_time)
        return seconds

    return run_batch


def create_act_batch(controller: Client | Controller, rows: Floats) -> TimedBatch:
    """Time `act`. Each batch arms again, because the watchdog expires during the other batches."""
    # Without `elapsed`, back-to-back calls would trigger the call rate warning.
    act = partial(controller.act, elapsed=controller.spec.period)
    run_batch = create_timed_batch(act, rows)

    def run_checked_batch() -> list[float]:
        controller.reset()
        controller.arm()
        seconds = run_batch()
        if (command := act(rows[BATCH_SIZE % len(rows)])).source != "policy":
            raise SystemExit(f"the {command.source} was timed: {command.reason}")
        return seconds

    return run_checked_batch


@contextmanager
def start_rclpy_pair(python: str, path: str, inputs: Floats) -> Iterator[TimedBatch]:
    script = ROOT / "benchmarks" / "rclpy_pair.py"
    command = [str(ROOT / "tests" / "ros" / "isolated"), python, str(script), path]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as pair:

        def run_batch() -> list[float]:
            assert pair.stdin and pair.stdout
            rows = list(itertools.islice(itertools.cycle(inputs.tolist()), BATCH_SIZE))
            print(json.dumps(rows), file=pair.stdin, flush=True)
            seconds: list[float] = json.loads(pair.stdout.readline())
            return seconds

        yield run_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--turns", type=int, default=80, help=f"batches of {BATCH_SIZE} calls each")
    parser.add_argument("--ros-python", help="the interpreter of an environment with rclpy")
    arguments = parser.parse_args()
    path = arguments.bundle
    measurements, inputs = load_valid_observations(Bundle(path))
    with ExitStack() as stack:

        def connect_client(*options: str) -> Client:
            node = stack.enter_context(spawn_node(path, "--allow-over-budget", *options))
            return stack.enter_context(Client(node.endpoint, timeout=1))

        directory = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        recording_client = connect_client("--record", str(Path(directory) / "recording.mcap"))
        batches = {
            NODE: create_act_batch(connect_client(), measurements),
            BASELINE: create_timed_batch(stack.enter_context(start_baseline_server(path)), inputs),
            RECORDING: create_act_batch(recording_client, measurements),
            CONTROLLER: create_act_batch(Controller(path, allow_over_budget=True), measurements),
            SESSION: create_timed_batch(create_baseline_inference(path), inputs[:, None]),
        }
        if arguments.ros_python:
            batches[RCLPY] = stack.enter_context(
                start_rclpy_pair(arguments.ros_python, path, inputs)
            )
        seconds: dict[str, list[float]] = {name: [] for name in batches}
        for _, (name, run_batch) in itertools.product(range(arguments.turns), batches.items()):
            seconds[name] += run_batch()
        assert recording_client.status().diagnostics.recorder == "recording"

    print_header("Call", "Median µs", "99th percentile µs")
    for name, durations in seconds.items():
        print_row(name, *(f"{1e6 * value:.1f}" for value in np.percentile(durations, [50, 99])))
    print()
    print_header("Median of", "Over that of", "Ratio", "Target")
    for name, baseline, target in TARGETS:
        if baseline in seconds:
            ratio = np.median(seconds[name]) / np.median(seconds[baseline])
            print_row(name, baseline, f"{ratio:.2f}", f"≤ {target:g}")


if __name__ == "__main__":
    main()
