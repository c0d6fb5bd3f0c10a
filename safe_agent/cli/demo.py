"""The end-to-end demo: train, export, serve from another process, and drive."""

import time
from pathlib import Path

from safe_agent.common.console import StageProgress
from safe_agent.common.seeding import SeedPurpose, derive_seed
from safe_agent.exporting.export import export
from safe_agent.training.train import train
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_sim.checks.software_in_the_loop import drive_simulated_robot
from safe_agent_sim.model.task import load_task

TASK, ALGORITHM = "point-circle", "pdo-td3"
_EPISODES = 20


def train_and_drive(output_directory: Path, minutes: float, seed: int, start_time: float) -> None:
    """Run the four stages on `TASK`.

    Args:
        output_directory: The new run directory, which also receives the bundle.
        minutes: The training time budget.
        seed: Seed of training and driving.
        start_time: The `time.monotonic()` at which the command started.
    """
    task = load_task(TASK)
    _print_flushed(f"1/4 Training {ALGORITHM} for {60 * minutes:.0f} s. {task.config.description}")
    train(TASK, output_directory, algo=ALGORITHM, seed=seed, minutes=minutes, started=start_time)

    bundle = output_directory / "policy.onnx"
    _print_flushed(f"\n2/4 Fitting its monitor, and exporting to {bundle}")
    with StageProgress() as stages:
        # A slow machine may end over budget, which is harmless for a simulated robot.
        manifest = export(output_directory, bundle, allow_over_budget=True, report=stages)
    _print_flushed(manifest.describe_results())
    if manifest.over_budget:
        _print_flushed(
            f"Marked OVER BUDGET: {'; '.join(manifest.list_failures())}. Try more --minutes."
        )

    with spawn_node(bundle, *["--allow-over-budget"] * manifest.over_budget) as node:
        _print_flushed(f"\n3/4 Serving it from process {node.process.pid}, on {node.endpoint}")
        _print_flushed("\n4/4 Driving a simulated robot through the node")
        _print_flushed(
            drive_simulated_robot(
                task, node.endpoint, _EPISODES, derive_seed(seed, SeedPurpose.DRIVE)
            ).describe()
        )
    _print_flushed(
        f"\nDone in {time.monotonic() - start_time:.0f} s. Next: safe-node inspect {bundle}"
    )


def _print_flushed(text: str) -> None:
    print(text, flush=True)
