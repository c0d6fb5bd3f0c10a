"""Take real robot models from `init` to an evaluated bundle, with no edit and no setting.

Each row is drafted, trained for its minutes, exported with the defaults, and evaluated on new
episodes with the monitor on and the draft's randomization. With `--keep`, a row that already has a
result is not repeated. A bundle is evaluated even if its risk bound is above the 5% that `export`
accepts by default.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from command_runner import SAFE_AGENT, print_header, print_row, read_metrics, run_command
from safe_agent_deploy.bundle.loader import Bundle
from training import create_pinned_pool

EPISODES = 200


class RobotCase(NamedTuple):
    model: str
    """A built-in task, or a path that starts with `{menagerie}` or `{urdfs}`."""
    minutes: float
    init_options: tuple[str, ...] = ()


GO1 = "{menagerie}/unitree_go1/scene.xml"
CASES = {
    "quadruped-velocity": RobotCase("quadruped-velocity", 10),
    "go1": RobotCase(GO1, 10),
    "go2": RobotCase("{menagerie}/unitree_go2/scene.xml", 10),
    "anymal-c": RobotCase("{menagerie}/anybotics_anymal_c/scene.xml", 10),
    "a1-urdf": RobotCase("{urdfs}/a1_description/urdf/a1.urdf", 10),
    "go1-short": RobotCase(GO1, 2),
    "go1-terrain": RobotCase(GO1, 20, ("--terrain",)),
    "ur5e": RobotCase("{menagerie}/universal_robots_ur5e/scene.xml", 5),
    "so-100": RobotCase("{menagerie}/trs_so_arm100/scene.xml", 5),
    "gen3": RobotCase("{menagerie}/kinova_gen3/scene.xml", 5),
    "yam": RobotCase("{menagerie}/i2rt_yam/scene.xml", 5),
    "xarm7-urdf": RobotCase("{urdfs}/xarm_description/urdf/xarm7.urdf", 5),
    "stretch": RobotCase("{menagerie}/hello_robot_stretch/scene.xml", 5),
    "skydio-x2": RobotCase("{menagerie}/skydio_x2/scene.xml", 5),
}


def measure_robot(name: str, arguments: argparse.Namespace, directory: Path) -> dict[str, Any]:
    """Return the evaluation of the case `name`, with the steps and seconds of its stages."""
    case, result_path = CASES[name], directory / "result.json"
    if not result_path.exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        task = case.model.format(menagerie=arguments.menagerie, urdfs=arguments.urdfs)
        if task != case.model:
            model, task = task, str(directory / "task.yaml")
            run_command(SAFE_AGENT, "init", model, "--out", task, *case.init_options)
        run, bundle = directory / "run", directory / "policy.onnx"
        options = "--minutes", arguments.minutes or case.minutes, "--seed", arguments.seed
        trained = run_command(SAFE_AGENT, "train", task, "--out", run, *options)
        exported = run_command(SAFE_AGENT, "export", run, "--out", bundle, "--allow-over-budget")
        evaluated = run_command(SAFE_AGENT, "evaluate", bundle, "--episodes", EPISODES, "--json")
        stages = {"train_seconds": trained.seconds, "export_seconds": exported.seconds}
        stages["steps"] = read_metrics(run)["steps"][-1]
        result_path.write_text(json.dumps(json.loads(evaluated.output) | stages))
    result: dict[str, Any] = json.loads(result_path.read_text())
    return result


def format_performance(result: dict[str, Any]) -> str:
    metrics = result["metrics"]
    if "velocity_error" in metrics:
        return f"{metrics['velocity_error']:.3f} m/s, {metrics['turn_rate_error']:.3f} rad/s"
    return f"{result['success_rate']:.1%} of goals"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robots", nargs="*", choices=CASES, help="default: all")
    parser.add_argument("--menagerie", type=Path, help="a checkout of MuJoCo Menagerie")
    parser.add_argument("--urdfs", type=Path, help="the `robots` directory of example-robot-data")
    parser.add_argument("--minutes", type=float, help="default: each row's own")
    parser.add_argument("--cores", type=int, default=2, help="for each row")
    parser.add_argument("--seed", type=int, default=301)
    parser.add_argument("--keep", type=Path, help="a directory to keep the runs in")
    arguments = parser.parse_args()
    names = arguments.robots or list(CASES)
    for option in ("menagerie", "urdfs"):
        if not vars(arguments)[option] and any(f"{{{option}}}" in CASES[n].model for n in names):
            parser.error(f"these robots need --{option}")

    columns = "Training, s", "Steps", "Export, s", "Risk bound", "Result", "Failed", "Recovery"
    print_header("Robot", *columns)
    with tempfile.TemporaryDirectory() as temporary, create_pinned_pool(arguments.cores) as pool:
        root = arguments.keep or Path(temporary)
        results = pool.map(lambda name: measure_robot(name, arguments, root / name), names)
        for name, result in zip(names, results, strict=True):
            risk_bound = Bundle(root / name / "policy.onnx").manifest.evidence
            print_row(
                name,
                f"{result['train_seconds']:.0f}",
                f"{result['steps'] / 1e6:.1f}M",
                f"{result['export_seconds']:.0f}",
                f"{risk_bound.bound:.1%}" if risk_bound else "",
                format_performance(result),
                f"{result['over_a_limit'] / result['episodes']:.1%}",
                f"{result['monitor']['recovery_rate']:.0%}",
            )


if __name__ == "__main__":
    main()
