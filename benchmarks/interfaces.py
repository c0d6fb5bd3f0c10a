"""The time and peak memory of every command and Python entry point, on small and large inputs.

Unless a row says otherwise, small is 2 joints, 1 constraint and 60 observations, and large is
30, 10 and 600. Times of commands include start-up.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from command_runner import ROOT, SAFE_AGENT, print_header, print_row, run_command
from generated_tasks import CONSTRAINED, LARGE, SMALL, WIDE, GeneratedTask
from safe_agent_deploy.node.spawn import spawn_node

SAFE_NODE = SAFE_AGENT.with_name("safe-node")
FREE_PORT = ("--bind", "tcp://127.0.0.1:0")
STEPS = 16_384
SHORT_RUN = 24_576
"""Ten times this fills the default replay at 600 observations."""
SHORT_RECORDING = 20
"""In batches of 250 calls."""
OFF_POLICY = ("--algo", "pdo-td3", "--set", "warmup_rounds=2", "--set", "round_updates=16")
COLLECT_ONLY = ("--algo", "pdo-td3", "--set", "warmup_rounds=1000", "--set", "rounds_per_trial=10")
READ_MCAP = """import sys; from mcap.reader import NonSeekingReader as Reader
reader = Reader(open(sys.argv[1], "rb"), validate_crcs=True)
for _ in reader.iter_messages(log_time_order=False): ...
"""


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    status: int
    output: str


class Case(NamedTuple):
    name: str
    measure: Callable[[Any], Measurement]
    inputs: Sequence[object] = (SMALL, LARGE)
    baseline: tuple[str, Callable[[Any], Measurement]] | None = None
    """A label, and a baseline that is measured on the last of `inputs`."""


def measure_command(*command: object, until: str = "", status: int = 0) -> Measurement:
    wrapper = sys.executable, "-S", ROOT / "benchmarks" / "measure_command.py"
    measurement = Measurement(**json.loads(run_command(*wrapper, until, *command).output))
    if measurement.status != status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{measurement.output}")
    return measurement


def measure_call(*arguments: object) -> Measurement:
    measurement = measure_command(
        sys.executable, ROOT / "benchmarks" / "interfaces_python.py", *arguments
    )
    seconds = float(measurement.output.splitlines()[-1])
    return measurement._replace(seconds=seconds, cpu_seconds=seconds)


def create_import_baseline(*modules: str) -> tuple[str, Callable[[Any], Measurement]]:
    code = f"import {', '.join(modules)}"
    return f"`{code}`", lambda _: measure_command(sys.executable, "-c", code)


class InputCache:
    """Builds the runs, bundles and recordings on first use, so that any row can run alone."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.measure_on_policy = cache(self._measure_on_policy)
        self.measure_export = cache(self._measure_export)

    def create_path(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self._directory), name)

    def write_task(self, task: GeneratedTask) -> Path:
        return task.write_files(self._directory)

    def measure_train(
        self, task: GeneratedTask, output_path: Path, steps: int, *options: str
    ) -> Measurement:
        arguments = self.write_task(task), "--out", output_path, "--steps", steps, *options
        return measure_command(SAFE_AGENT, "train", *arguments)

    def get_run(self, task: GeneratedTask) -> Path:
        if not (path := self._directory / task.name).exists():
            self.measure_on_policy(task)
        return path

    def get_bundle(self, task: GeneratedTask) -> Path:
        if not (path := self._directory / f"{task.name}.onnx").exists():
            self.measure_export(task)
        return path

    def get_recording(self, batch_count: int) -> Path:
        if not (path := self._directory / f"{batch_count}.mcap").exists():
            measure_call("act", "client", self.get_bundle(SMALL), batch_count, "--record", path)
        return path

    def measure_resume(self, steps: int) -> Measurement:
        """Time one more iteration, between loading a checkpoint and saving one."""
        self.measure_train(WIDE, output_path := self.create_path("run"), steps, *COLLECT_ONLY)
        measurement = self.measure_train(WIDE, output_path, steps + 1, "--resume")
        shutil.rmtree(output_path)
        return measurement

    def measure_with_node(self, task: GeneratedTask, *command: object) -> Measurement:
        with spawn_node(self.get_bundle(task)) as node:
            return measure_command(*command, "--node", node.endpoint)

    def _measure_on_policy(self, task: GeneratedTask) -> Measurement:
        return self.measure_train(task, self._get_output_path(task.name), STEPS, "--algo", "cpo")

    def _measure_export(self, task: GeneratedTask) -> Measurement:
        options = "--out", self._get_output_path(f"{task.name}.onnx"), "--minutes", 0.001
        return measure_command(SAFE_AGENT, "export", self.get_run(task), *options, "--risk", 0.5)

    def _get_output_path(self, name: str) -> Path:
        """Return an unused path. A file that `--keep` preserved stays in place for other rows."""
        return (
            self.create_path(name) if (self._directory / name).exists() else self._directory / name
        )


def list_command_cases(inputs: InputCache) -> list[Case]:
    agent, node = partial(measure_command, SAFE_AGENT), partial(measure_command, SAFE_NODE)
    write_task, get_bundle, create_path = inputs.write_task, inputs.get_bundle, inputs.create_path
    python, mujoco, onnxruntime = map(create_import_baseline, ["argparse", "mujoco", "onnxruntime"])
    torch = create_import_baseline("mujoco", "torch")
    both = create_import_baseline("mujoco", "onnxruntime")
    read_mcap = partial(measure_command, sys.executable, "-c", READ_MCAP)
    return [
        Case("safe-agent --help", agent, ["--help"], python),
        Case("safe-agent, a typo", lambda typo: agent("tasks", typo, status=2), ["--al"], python),
        Case("safe-node --help", node, ["--help"], python),
        Case("safe-node, a typo", lambda typo: node("status", typo, status=2), ["--nod"], python),
        Case("tasks", agent, ["tasks"], python),
        Case(
            "init",
            lambda task: agent(
                "init", write_task(task).with_suffix(".xml"), "--out", create_path("task.yaml")
            ),
            baseline=mujoco,
        ),
        Case("check", lambda task: agent("check", write_task(task)), baseline=mujoco),
        Case(
            "train, off-policy",
            lambda task: inputs.measure_train(task, create_path("run"), STEPS, *OFF_POLICY),
            baseline=torch,
        ),
        Case("train, on-policy", inputs.measure_on_policy, baseline=torch),
        Case(
            "train --resume, a run 10× longer",
            inputs.measure_resume,
            [SHORT_RUN, 10 * SHORT_RUN],
            torch,
        ),
        Case("export", inputs.measure_export, baseline=torch),
        Case("evaluate", lambda task: agent("evaluate", get_bundle(task)), baseline=both),
        Case(
            "evaluate --report",
            lambda task: agent(
                "evaluate", get_bundle(task), "--report", create_path("report.html")
            ),
            baseline=create_import_baseline("mujoco", "onnxruntime", "matplotlib.figure"),
        ),
        Case(
            "sim, until ready",
            lambda task: agent("sim", write_task(task), *FREE_PORT, until="Simulating"),
            baseline=mujoco,
        ),
        Case(
            "drive",
            lambda task: inputs.measure_with_node(
                task, SAFE_AGENT, "drive", write_task(task), "--timeout", 1
            ),
            baseline=mujoco,
        ),
        Case(
            "serve, until ready",
            lambda task: node("serve", get_bundle(task), *FREE_PORT, until="Serving"),
            baseline=onnxruntime,
        ),
        Case(
            "status",
            lambda task: inputs.measure_with_node(task, SAFE_NODE, "status"),
            baseline=create_import_baseline("zmq"),
        ),
        Case("inspect", lambda task: node("inspect", get_bundle(task)), baseline=onnxruntime),
        Case(
            "replay, a recording 10× longer",
            lambda batch_count: node(
                "replay", inputs.get_recording(batch_count), get_bundle(SMALL)
            ),
            [SHORT_RECORDING, 10 * SHORT_RECORDING],
            (
                "reading it with `mcap`",
                lambda batch_count: read_mcap(inputs.get_recording(batch_count)),
            ),
        ),
    ]


def list_python_cases(inputs: InputCache) -> list[Case]:
    def create_act_measure(caller: str) -> Callable[[GeneratedTask], Measurement]:
        return lambda task: measure_call("act", caller, inputs.get_bundle(task))

    return [
        Case(
            "train(), 1 and 10 constraints",
            lambda task: measure_call(
                "train", inputs.write_task(task), inputs.create_path("run"), STEPS
            ),
            [SMALL, CONSTRAINED],
        ),
        Case(
            "export(), 60 and 600 observations",
            lambda task: measure_call(
                "export", inputs.get_run(task), inputs.create_path("policy.onnx")
            ),
            [SMALL, WIDE],
        ),
        Case("evaluate()", lambda task: measure_call("evaluate", inputs.get_bundle(task))),
        Case(
            "Controller.act",
            create_act_measure("controller"),
            baseline=("`session.run`", create_act_measure("session")),
        ),
        Case(
            "Client.act",
            create_act_measure("client"),
            baseline=("ZeroMQ + onnxruntime", create_act_measure("socket")),
        ),
    ]


def print_case(case: Case, clock: str) -> None:
    def format_duration(measurement: Measurement) -> str:
        seconds = getattr(measurement, clock)
        return f"{1e6 * seconds:.0f} µs" if seconds < 0.005 else f"{seconds:.2f} s"

    small, *large = results = [case.measure(value) for value in case.inputs]
    ratio = f"{getattr(large[0], clock) / getattr(small, clock):.1f}" if large else ""
    baseline = (
        f"{format_duration(case.baseline[1](case.inputs[-1]))}, {case.baseline[0]}"
        if case.baseline
        else ""
    )
    memory = " / ".join(f"{result.megabytes:,.0f}" for result in results)
    print_row(
        case.name,
        format_duration(small),
        format_duration(large[0]) if large else "",
        ratio,
        memory,
        baseline,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="run only the rows whose names contain one of these"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse the inputs here")
    parser.add_argument("--cpu", action="store_true", help="commands' CPU time, on a busy machine")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = arguments.keep or Path(temporary)
        directory.mkdir(parents=True, exist_ok=True)
        inputs = InputCache(directory)
        cases = [*list_command_cases(inputs), *list_python_cases(inputs)]
        selected = [
            case for case in cases if any(word in case.name for word in arguments.words or [""])
        ]
        if not selected:
            parser.error(f"no such row; there are: {'; '.join(case.name for case in cases)}")
        print_header("Interface", "Small", "Large", "Ratio", "Peak MB", "Baseline, large")
        for case in selected:
            print_case(case, "cpu_seconds" if arguments.cpu else "seconds")


if __name__ == "__main__":
    main()
