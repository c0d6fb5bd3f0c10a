"""Soak a node at 1 kHz beside a baseline, then measure start-up, CPU load and data loss on kill."""

import argparse
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from baselines import load_valid_observations, start_baseline_server
from command_runner import print_header, print_row
from safe_agent_deploy import Client
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.node.replay import replay_recording
from safe_agent_deploy.node.spawn import spawn_node

PERIOD = 1e-3
ALLOW_OVER_BUDGET = "--allow-over-budget"


def generate_ticks(period: float, seconds: float) -> Iterator[int]:
    """Yield each tick index at its scheduled time, or as soon after as possible, skipping none."""
    start_time = time.perf_counter()
    for tick in range(round(seconds / period)):
        if (delay := start_time + tick * period - time.perf_counter()) > 0:
            time.sleep(delay)
        yield tick


def read_rss_megabytes(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def read_cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return 1e-9 * sum(int(path.read_text().split()[0]) for path in threads)


def get_writer_pid(pid: int) -> int:
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def arm_client(client: Client, rows: Floats) -> Callable[[int], None]:
    client.arm()
    # The loop does not run at the policy's period, which would trigger the call rate warning.
    period = client.spec.period

    def act(tick: int) -> None:
        if (command := client.act(rows[tick % len(rows)], elapsed=period)).source != "policy":
            raise SystemExit(f"the {command.source} was timed: {command.reason}")

    return act


def run_soak(path: str, minutes: float, options: list[str]) -> None:
    """Call the node and the baseline half a period apart, so that both see the same noise."""
    measurements, inputs = load_valid_observations(Bundle(path))
    seconds, memory = np.full((round(minutes * 60 / PERIOD), 2), np.nan), []
    with (
        spawn_node(path, ALLOW_OVER_BUDGET, *options) as node,
        Client(node.endpoint, timeout=10) as client,
        start_baseline_server(path) as baseline,
    ):
        baseline(inputs[0])
        calls = arm_client(client, measurements), lambda tick: baseline(inputs[tick % len(inputs)])
        for half_tick in generate_ticks(PERIOD / 2, len(seconds) * PERIOD):
            tick, call_index = divmod(half_tick, 2)
            start_time = time.perf_counter()
            calls[call_index](tick)
            seconds[tick, call_index] = time.perf_counter() - start_time
            if half_tick % 2000 == 1:
                memory.append(read_rss_megabytes(node.process.pid))
        pid = node.process.pid
        writer = f"; the recorder {read_rss_megabytes(get_writer_pid(pid)):.1f}" if options else ""
    for name, durations, target in zip(
        ["node", "baseline"], seconds.T, ["≥ 99.9%", ""], strict=True
    ):
        tail = f"99th percentile {1e6 * np.percentile(durations, 99):.0f} µs"
        on_time = f"{np.mean(durations <= PERIOD):.3%} of {len(durations):,} ({tail})"
        print_row(f"Replies within 1 ms at 1 kHz for {minutes:g} min, {name}", on_time, target)
    sizes = f"{memory[len(memory) // 10]:.1f}, {memory[-1]:.1f}, {max(memory):.1f}{writer}"
    print_row("The node's MB after a tenth, at the end, at most", sizes, "flat, < 80")


def measure_start_up(path: str) -> None:
    seconds = []
    for _ in range(5):
        start_time = time.perf_counter()
        with spawn_node(path, ALLOW_OVER_BUDGET) as node, Client(node.endpoint):
            seconds.append(time.perf_counter() - start_time)
    print_row(
        "Seconds until a client is connected, median of 5", f"{np.median(seconds):.2f}", "≤ 0.5"
    )


def measure_load_and_kill(path: str, recording: Path, seconds: float) -> None:
    bundle = Bundle(path)
    measurements = load_valid_observations(bundle)[0]
    with (
        spawn_node(path, ALLOW_OVER_BUDGET, "--record", str(recording)) as node,
        Client(node.endpoint, timeout=10) as client,
    ):
        time.sleep(1)
        pids = [node.process.pid, get_writer_pid(node.process.pid)]
        act = arm_client(client, measurements)
        before = [read_cpu_seconds(pid) for pid in pids]
        for tick in generate_ticks(0.02, seconds):
            act(tick)
        cpu_fractions = np.subtract([read_cpu_seconds(pid) for pid in pids], before) / seconds
        for pid in reversed(pids):
            os.kill(pid, signal.SIGKILL)
    print_row(
        "Fraction of a core at 50 Hz",
        f"{cpu_fractions[0]:.1%}, and the recorder {cpu_fractions[1]:.1%}",
        "≤ 3%",
    )
    lost_seconds = 0.02 * (tick + 1 - replay_recording(recording, bundle).steps)
    print_row("Seconds of recording lost to `kill -9` of both", f"{lost_seconds:.2f}", "≤ 1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--record", action="store_true", help="record during the soak too")
    arguments = parser.parse_args()
    print_header("Measure", "Value", "Target")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        options = ["--record", f"{directory}/soak.mcap"] * arguments.record
        run_soak(arguments.bundle, arguments.minutes, options)
        measure_start_up(arguments.bundle)
        measure_load_and_kill(
            arguments.bundle, Path(directory) / "recording.mcap", min(10, 60 * arguments.minutes)
        )


if __name__ == "__main__":
    main()
