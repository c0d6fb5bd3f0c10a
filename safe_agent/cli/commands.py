"""One `run_NAME` function per subcommand. Only those that need torch import it."""

import logging
import shlex
import signal
import threading
import time
from argparse import Namespace
from pathlib import Path

import safe_agent
from safe_agent.common.seeding import SeedPurpose, derive_seed
from safe_agent_deploy.cli.terminal import print_json
from safe_agent_deploy.core.config_io import parse_assignments
from safe_agent_deploy.core.errors import NodeError, UserError
from safe_agent_deploy.protocol import transport
from safe_agent_sim.checks import software_in_the_loop
from safe_agent_sim.gym.env_factory import GymConfig
from safe_agent_sim.model.task import find_python_terms, list_builtin_tasks, load_task
from safe_agent_sim.remote import messages
from safe_agent_sim.remote.cluster import Servers
from safe_agent_sim.remote.server import SimulationServer
from safe_agent_sim.tasks.env_factory import get_task_keys, load_env_factory


def run_demo(arguments: Namespace) -> None:
    """Train, export, serve and drive the demo task."""
    from safe_agent.cli.demo import train_and_drive

    output_directory = Path(arguments.out or time.strftime("runs/demo-%Y%m%d-%H%M%S"))
    train_and_drive(output_directory, arguments.minutes, arguments.seed, arguments.started)


def run_tasks(arguments: Namespace) -> None:
    """Print each built-in task with its limits."""
    for name in list_builtin_tasks():
        config = load_task(name).config
        limits = ", ".join(f"{key} ≤ {entry.limit:g}" for key, entry in config.constraints.items())
        print(f"{name:<22}{config.description}\n{'':<22}{limits}")


def run_init(arguments: Namespace) -> None:
    """Generate a task file from an MJCF file."""
    from safe_agent_sim.templates.task_template import generate_task_file

    draft = generate_task_file(arguments.model, arguments.out, arguments.kind, arguments.terrain)
    print(draft.describe())


def run_check(arguments: Namespace) -> None:
    """Validate a task, and print its channels, costs and speed."""
    from safe_agent_sim.checks.task_check import check_task

    print(check_task(arguments.task, parse_assignments(arguments.set)).describe())


def run_train(arguments: Namespace) -> None:
    """Call `train`, and print the best checkpoint's result."""
    overrides = parse_assignments(arguments.set)
    if arguments.device:
        overrides["device"] = arguments.device
    if arguments.keys and not arguments.sim:
        raise UserError("--keys is for simulation servers; name them with --sim")
    servers = Servers(arguments.sim, arguments.keys, arguments.sim_timeout, arguments.sim_wait)
    if not arguments.resume:
        # Validate before importing torch, which takes seconds. A resumed run has stored overrides.
        keys = get_task_keys(arguments.task)
        task_overrides = {
            key: value for key, value in overrides.items() if key.partition(".")[0] in keys
        }
        load_env_factory(arguments.task, task_overrides)
    result = safe_agent.train(
        arguments.task,
        arguments.out,
        algo=arguments.algo,
        seed=arguments.seed,
        minutes=arguments.minutes,
        steps=arguments.steps,
        overrides=overrides,
        resume=arguments.resume,
        init_from=arguments.init_from,
        servers=servers,
        started=arguments.started,
    )
    print(f"Trained for {result.steps:,} steps in {result.seconds:.0f} s.")
    if result.diverged:
        print(f"The simulation diverged {result.diverged:,} times; those steps were discarded.")
    print(f"Best checkpoint: step {result.best_steps:,}. {result.best.describe()}")
    if contender := result.contender:
        print(
            f"A checkpoint with a return of {contender.return_.mean:.4g} is too close to a limit "
            f"to accept after {contender.episodes} episodes. To validate it further, extend the "
            "run with --resume."
        )
    if result.fallback_shortfall:
        print(f"Warning: {result.fallback_shortfall}. Train for longer, or check the rewards.")
    if failures := result.best.list_failures():
        print(f"No policy met every limit. In the closest, {'; '.join(failures)}.")
    else:
        command = ["safe-agent", "export", str(result.run), "--out", "policy.onnx"]
        print(f"Next: {shlex.join([*command, *_get_trust_options(result.run)])}")


def _get_trust_options(run_directory: Path) -> list[str]:
    """Return the options that `export` needs to load the Python code of a run's task."""
    from safe_agent.training.run_directory import RunDirectory

    document = RunDirectory(run_directory).load_record().task
    if any(find_python_terms(document)):
        return ["--task", str(run_directory)]
    gym_config = (
        GymConfig.from_document(document, str(run_directory)) if "env" in document else None
    )
    return gym_config.get_cli_options() if gym_config and gym_config.get_block_reason() else []


def run_sim(arguments: Namespace) -> None:
    """Run a simulation server until SIGINT or SIGTERM."""
    env_factory = load_env_factory(arguments.task, parse_assignments(arguments.set))
    server, shutdown = SimulationServer(env_factory), threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: shutdown.set())
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    with transport.listen(arguments.bind, arguments.keys, messages.MAX_FRAME_BYTES) as router:
        print(
            f"Simulating {env_factory.spec.task} on {transport.get_bound_endpoint(router)}",
            flush=True,
        )
        server.run(router, shutdown)


def run_export(arguments: Namespace) -> None:
    """Call `export`, and print the manifest's results."""
    if not Path(arguments.run, "run.json").is_file():
        # Validate before importing torch, which takes seconds.
        raise UserError(f"{arguments.run} is not a run directory: it has no run.json")
    from safe_agent.common.console import StageProgress

    with StageProgress() as stages:
        manifest = safe_agent.export(
            arguments.run,
            arguments.out,
            risk=arguments.risk,
            strict=arguments.strict,
            minutes=arguments.minutes,
            recovery=arguments.recovery,
            task=arguments.task,
            overrides=parse_assignments(arguments.set),
            allow_over_budget=arguments.allow_over_budget,
            report=stages,
        )
    print(manifest.describe_results())
    print(f"Wrote {arguments.out}" + ", marked OVER BUDGET" * manifest.over_budget)


def run_evaluate(arguments: Namespace) -> None:
    """Call `evaluate`, and print the result as text or JSON."""
    from safe_agent.common.console import StageProgress

    with StageProgress() as stages:
        result = safe_agent.evaluate(
            arguments.bundle,
            task=arguments.task,
            episodes=arguments.episodes,
            seed=arguments.seed,
            monitor="strict" if arguments.monitor == "strict" else arguments.monitor == "on",
            report_costs=arguments.report_costs,
            overrides=parse_assignments(arguments.set),
            video=arguments.video,
            report=arguments.report,
            progress=stages,
        )
    if arguments.json:
        print_json(result)
    else:
        print(result.describe())
        if arguments.report:
            print(f"Wrote {arguments.report}")


def run_drive(arguments: Namespace) -> None:
    """Drive a simulated robot through a node. Raises `NodeError` if that is aborted."""
    result = software_in_the_loop.drive_simulated_robot(
        load_task(arguments.task, parse_assignments(arguments.set)),
        arguments.node,
        arguments.episodes,
        derive_seed(arguments.seed, SeedPurpose.DRIVE),
        arguments.timeout,
        arguments.realtime,
        report_costs=arguments.report_costs,
        keys=arguments.keys,
    )
    if arguments.json:
        print_json(result)
    else:
        print(result.describe())
    if result.abort_reason:
        raise NodeError(result.abort_reason)


def run_sweep(arguments: Namespace) -> None:
    """Call `sweep`, and print its table. Raises `UserError` if a run failed."""
    from safe_agent.sweeps.schema import read_sweep

    # Validate before importing torch and Ray, which take seconds.
    read_sweep(Path(arguments.file))
    result = safe_agent.sweep(arguments.file, arguments.out, address=arguments.address)
    print(result.describe())
    print(f"Wrote {result.table} and {result.plot}")
    if result.failure_count:
        raise UserError(f"{result.failure_count} runs failed; the same command retries them")
