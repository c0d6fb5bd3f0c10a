"""Export each run, and measure its monitor on 200 new episodes: off, on and strict.

A run directory that already contains its bundle is not exported again.
"""

import argparse
from pathlib import Path
from typing import Any, Literal

from command_runner import SAFE_AGENT, print_header, print_row, run_command
from safe_agent import evaluate
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.results import Evaluation

_SHIFTS: dict[str, dict[str, Any]] = {
    "mass −20%": {"randomise.mass": 0.8},
    "mass +20%": {"randomise.mass": 1.2},
    "one step of delay": {"randomise.action_delay": 1},
}


def format_cell(result: Evaluation, off: Evaluation) -> str:
    costs = ", ".join(f"{cost.mean:.3g}" for cost in result.constraints.values())
    return_ratio = result.return_.mean / off.return_.mean
    return_text = f"{result.return_.mean:.4g}" if result is off else f"{return_ratio:.1%}"
    early = f" ({result.ended_early} ended early)" if result.ended_early else ""
    stops = f" ({result.stopped} stopped)" if result.stopped else ""
    return f"{return_text} / {costs} / {result.failure_rate:.1%}{early}{stops}"


def evaluate_modes(bundle: Path, strict: bool, **options: Any) -> list[str]:
    modes: list[bool | Literal["strict"]] = [False, True, "strict"]
    results = [evaluate(bundle, seed=1, monitor=mode, **options) for mode in modes[: 2 + strict]]
    return [format_cell(result, results[0]) for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--shifts", action="store_true", help="measure under other dynamics")
    parser.add_argument("--strict", action="store_true", help="export with --strict")
    parser.add_argument("--report-costs", action="store_true", help="the robot reports its costs")
    arguments = parser.parse_args()

    print("Each cell: return, or its retained fraction / mean costs / episodes over a limit.\n")
    if arguments.shifts:
        print_header("Task", "Algorithm", "Shift", "Off", "On")
    else:
        print_header("Task", "Algorithm", "Export, s", "Risk bound", "Off", "On", "Strict")
    common = {"episodes": arguments.episodes, "report_costs": arguments.report_costs}
    for directory in arguments.runs:
        bundle, seconds = directory / ("strict.onnx" if arguments.strict else "policy.onnx"), ""
        if not bundle.exists():
            options = ["--allow-over-budget", *["--strict"] * arguments.strict]
            exported = run_command(SAFE_AGENT, "export", directory, "--out", bundle, *options)
            seconds = f"{exported.seconds:.0f}"
        manifest = Bundle(bundle).manifest
        names = manifest.spec.task, manifest.provenance.algorithm
        if arguments.shifts:
            for name, shift in _SHIFTS.items():
                print_row(
                    *names, name, *evaluate_modes(bundle, strict=False, overrides=shift, **common)
                )
        else:
            bound = f"{manifest.evidence.bound:.1%}" if manifest.evidence else ""
            print_row(*names, seconds, bound, *evaluate_modes(bundle, strict=True, **common))


if __name__ == "__main__":
    main()
