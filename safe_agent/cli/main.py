"""The argument parser of `safe-agent`. Heavy libraries are imported only after parsing."""

import importlib
import time
from argparse import ArgumentParser, Namespace

from safe_agent_deploy import DEFAULT_ENDPOINT
from safe_agent_deploy.cli.terminal import CommandLineParser
from safe_agent_deploy.core.errors import UserError

_TRAINING_LIBRARIES = {
    "gymnasium",
    "jinja2",
    "matplotlib",
    "mujoco",
    "onnx",
    "ray",
    "rich",
    "av",
    "PIL",
    "scipy",
    "tensorboard",
    "torch",
}
_TASK_HELP = "a built-in task (see `safe-agent tasks`) or a YAML file"
_TASK_OR_ENV_HELP = "a built-in task (see `safe-agent tasks`), a YAML file, or gym:ID"
_KEYS_HELP = "a directory from `safe-node keygen`; required for any address but loopback"


def main() -> int:
    """Run `safe-agent` on `sys.argv`, and return the exit status."""
    parser = CommandLineParser(
        "safe-agent", "Train a robot policy under cost limits, and export it to ONNX."
    )
    parser.set_defaults(command=_dispatch_command, started=time.monotonic())
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="name")
    for name, summary, add_arguments in [
        ("demo", "train, export, serve and drive, in under two minutes", _add_demo_arguments),
        ("tasks", "list the built-in tasks", None),
        ("init", "generate a task file from an MJCF file", _add_init_arguments),
        ("check", "validate a task, and show its channels, costs and speed", _add_check_arguments),
        ("train", "train a policy into a new run directory", _add_train_arguments),
        (
            "export",
            "evaluate a run's best policy and write it to one ONNX file",
            _add_export_arguments,
        ),
        (
            "evaluate",
            "run an exported policy in simulation, behind its monitor",
            _add_evaluate_arguments,
        ),
        ("sim", "run a simulation server for `train --sim`", _add_sim_arguments),
        ("drive", "drive a simulated robot through a live node", _add_drive_arguments),
        (
            "sweep",
            "train a grid of runs on Ray, and compare them across seeds",
            _add_sweep_arguments,
        ),
    ]:
        command = commands.add_parser(name, help=summary, description=summary)
        if add_arguments:
            add_arguments(command)
    return parser.run()


def _dispatch_command(arguments: Namespace) -> None:
    try:
        commands = importlib.import_module("safe_agent.cli.commands")
        getattr(commands, f"run_{arguments.name}")(arguments)
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in _TRAINING_LIBRARIES:
            raise
        requirement, extra = "the training libraries", "train"
        if arguments.name == "sweep":
            requirement, extra = f"Ray and {requirement}", "sweep"
        raise UserError(
            f'`{arguments.name}` needs {requirement}: pip install ".[{extra}]" in a checkout'
        ) from None


def _add_demo_arguments(command: ArgumentParser) -> None:
    command.add_argument("--out", metavar="RUN", help="default: runs/demo-DATE-TIME")
    command.add_argument("--minutes", type=float, default=0.65, help="of training; default: 0.65")
    _add_seed_option(command)


def _add_init_arguments(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="ROBOT.xml")
    command.add_argument("--out", default="task.yaml", help="a new file; default: %(default)s")
    command.add_argument(
        "--kind",
        choices=["arm", "legged", "wheeled", "flying", "mechanism"],
        help="the kind of robot; default: detected from the model",
    )
    command.add_argument(
        "--terrain", action="store_true", help="train a legged robot on bumps and slopes"
    )


def _add_check_arguments(command: ArgumentParser) -> None:
    command.add_argument("task", metavar="TASK", help=_TASK_OR_ENV_HELP)
    _add_set_option(command, "a key of the task file")


def _add_train_arguments(command: ArgumentParser) -> None:
    command.add_argument("task", metavar="TASK", help=_TASK_OR_ENV_HELP)
    command.add_argument("--out", required=True, metavar="RUN", help="a new or empty directory")
    command.add_argument(
        "--algo",
        help="pdo-td3, pdo-ddpg, pdo-sac, pdo-ppo, pdo-trpo, apdo or cpo; default: the task's, or "
        "by the kind of robot",
    )
    budget = command.add_mutually_exclusive_group()
    budget.add_argument("--minutes", type=float, help="for the whole command; default: the task's")
    budget.add_argument("--steps", type=count, help="training steps, for a reproducible run")
    command.add_argument("--seed", type=int, help="default: 0")
    command.add_argument("--device", help="the training device: cpu (default), cuda or cuda:N")
    command.add_argument(
        "--resume", action="store_true", help="resume RUN; --minutes or --steps is its total"
    )
    command.add_argument("--init-from", metavar="RUN", help="start from another run's best policy")
    _add_set_option(command, "a key of the task file or a setting of the algorithm")
    servers = command.add_argument_group("simulation servers")
    servers.add_argument(
        "--sim",
        action="append",
        default=[],
        metavar="ENDPOINT",
        help="simulate on this `safe-agent sim`; repeat it for several",
    )
    for name, default, description in [
        ("--sim-timeout", 60.0, "until an unresponsive server counts as lost"),
        ("--sim-wait", 120.0, "to wait for a lost server to reconnect"),
    ]:
        summary = f"{description}; default: {default:g}"
        servers.add_argument(name, type=float, default=default, metavar="SECONDS", help=summary)
    servers.add_argument("--keys", metavar="DIR", help=_KEYS_HELP)


def _add_sim_arguments(command: ArgumentParser) -> None:
    command.add_argument("task", metavar="TASK", help=_TASK_OR_ENV_HELP)
    command.add_argument(
        "--bind",
        default="tcp://127.0.0.1:5560",
        metavar="ENDPOINT",
        help="tcp://HOST:PORT (0 for any free port) or ipc://PATH; default: %(default)s",
    )
    command.add_argument("--keys", metavar="DIR", help=_KEYS_HELP)
    _add_set_option(command, "a key of the task file, as for `train`")


def _add_export_arguments(command: ArgumentParser) -> None:
    command.add_argument("run", metavar="RUN")
    command.add_argument("--out", required=True, metavar="POLICY.onnx", help="a new file")
    command.add_argument(
        "--risk",
        type=fraction,
        default=0.05,
        metavar="P",
        help="the fraction of episodes that may violate a limit, as 0.05 or 5%%; default: 0.05",
    )
    command.add_argument(
        "--strict", action="store_true", help="also reduce the cost tenfold, or as far as possible"
    )
    command.add_argument(
        "--minutes",
        type=float,
        help="for fitting the monitor; default: the training time, from 8 s to 1.75 min",
    )
    command.add_argument(
        "--recovery", help="pdo-trpo or pdo-td3, to train the recovery policy; default: the task's"
    )
    command.add_argument(
        "--allow-over-budget",
        action="store_true",
        help="export a policy that measures over a limit or the risk, and mark the bundle",
    )
    command.add_argument(
        "--task",
        help="for a run with Python code: its task file or gym:ID again, or RUN to trust its terms",
    )
    _add_set_option(command, "a Python term or an env's argument to what the run had")


def _add_evaluate_arguments(command: ArgumentParser) -> None:
    command.add_argument("bundle", metavar="POLICY.onnx")
    command.add_argument("--task", help=f"{_TASK_OR_ENV_HELP}; default: the one it was trained on")
    command.add_argument(
        "--monitor", choices=["on", "off", "strict"], default="on", help="default: on"
    )
    command.add_argument(
        "--video", metavar="FILE", help="record the first episode, as .mp4 or .gif"
    )
    command.add_argument(
        "--report",
        metavar="REPORT.html",
        help="also compare the monitor on and off, under shifts too, and write a new HTML file",
    )
    _add_evaluation_options(command, episodes=100)


def _add_drive_arguments(command: ArgumentParser) -> None:
    command.add_argument("task", metavar="TASK", help=_TASK_HELP)
    command.add_argument(
        "--node", default=DEFAULT_ENDPOINT, metavar="ENDPOINT", help="default: %(default)s"
    )
    command.add_argument("--timeout", type=float, help="seconds per step; default: one period")
    command.add_argument("--realtime", action="store_true", help="step once per control period")
    command.add_argument("--keys", metavar="DIR", help=_KEYS_HELP)
    _add_evaluation_options(command, episodes=10)


def _add_sweep_arguments(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="SWEEP.yaml")
    command.add_argument(
        "--out", required=True, metavar="DIR", help="a new directory, or a sweep's to resume"
    )
    command.add_argument(
        "--address", metavar="HOST:PORT", help="a Ray cluster that you trust; default: this machine"
    )


def _add_evaluation_options(command: ArgumentParser, episodes: int) -> None:
    command.add_argument("--episodes", type=count, default=episodes, help="default: %(default)s")
    command.add_argument(
        "--report-costs", action="store_true", help="report each step's costs to the monitor"
    )
    command.add_argument("--json", action="store_true", help="print one JSON object")
    _add_seed_option(command)
    _add_set_option(command, "a key of the task file")


def _add_seed_option(command: ArgumentParser) -> None:
    command.add_argument("--seed", type=int, default=0, help="default: 0")


def _add_set_option(command: ArgumentParser, target: str) -> None:
    command.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help=f"override {target}"
    )


# argparse names a `type` function in its errors, as in "invalid count value", hence the nouns.
def fraction(text: str) -> float:
    """Parse a fraction, written as 0.05 or 5%."""
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def count(text: str) -> int:
    """Parse an integer, which may be written as 1e6."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))
