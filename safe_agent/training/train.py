"""The `train` entry point: it resolves a task and options into a new or a resumed run."""

import os
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from safe_agent.algorithms.registry import apply_overrides, get_setting_keys, load_settings
from safe_agent.common.config import ACTOR_ARCHITECTURE_KEYS, Settings
from safe_agent.evaluation.fallback_baseline import FallbackBaseline
from safe_agent.evaluation.run_record import read_stored_task
from safe_agent.training.algorithm_selection import select_algorithm
from safe_agent.training.budget import TrainingBudget
from safe_agent.training.memory_estimate import check_memory_limit, compute_replay_limits
from safe_agent.training.progress import ProgressDisplay
from safe_agent.training.run_directory import RunDirectory, RunRecord
from safe_agent.training.runner import Runner
from safe_agent.training.trainer import Trainer
from safe_agent_deploy.core.config_io import Document, convert, copy_as_builtins, flatten_document
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_deploy.core.results import Evaluation
from safe_agent_sim.common.overrides import require_distinct_keys
from safe_agent_sim.remote.cluster import Servers, SimulationCluster
from safe_agent_sim.tasks.config_diff import (
    find_first_change,
    find_policy_mismatch,
    to_json_document,
)
from safe_agent_sim.tasks.env_factory import EnvFactory, TaskName, get_task_keys, load_env_factory


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train`. `run` is the run directory."""

    run: Path
    steps: int
    seconds: float
    diverged: int
    """The number of training episodes that ended because the simulation diverged."""
    best_steps: int
    best: Evaluation
    """The validation of the best checkpoint. `best.list_failures()` is empty if it is feasible."""
    algorithm: str
    fallback: Evaluation
    """The result of the task's fallback alone."""
    fallback_shortfall: str | None
    """Why `best` is no better than `fallback`, or None if it is better."""
    contender: Evaluation | None
    """A validation with a clearly higher return than `best`, whose feasibility is undecided."""


def train(
    task: TaskName,
    out: str | os.PathLike[str],
    *,
    algo: str | None = None,
    seed: int | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    init_from: str | os.PathLike[str] | None = None,
    servers: Servers | None = None,
    quiet: bool = False,
    started: float | None = None,
) -> TrainingResult:
    """Train a policy, and write the run to the directory `out`.

    Args:
        task: A built-in name, a task file, `gym:ID`, or a function that creates a Gymnasium env.
        out: A new or empty directory, or with `resume` an existing run directory.
        algo: The algorithm's name. Defaults to the task's, or else depends on the robot.
        seed: Defaults to 0 for a new run.
        minutes: Wall-clock budget. With `resume`, the run's new total.
        steps: Budget in environment steps, instead of `minutes`. With `resume`, the new total.
        overrides: Values by dotted key of the task file or of the algorithm's settings.
        resume: Continue the run in `out`.
        init_from: A run directory whose best policy initializes this run.
        servers: Simulation servers to use instead of this process.
        quiet: Suppress progress output.
        started: The `time.monotonic` reading from which `minutes` counts. Defaults to the call.

    Raises:
        UserError: An argument is invalid, or training cannot continue.
    """
    start_time = time.monotonic() if started is None else started
    directory, servers = RunDirectory(Path(out)), servers or Servers()
    source = None if init_from is None else str(Path(init_from).resolve())
    seed, minutes, steps, plain_overrides = copy_as_builtins(
        [seed, minutes, steps, overrides or {}]
    )
    request = _RunRequest(task, algo, seed, source, *_split_overrides(plain_overrides, task))
    algorithm_reason = ""
    if resume:
        env_factory, record = request.resolve_resumed_run(directory, len(servers.endpoints))
    else:
        env_factory, record, algorithm_reason = request.resolve_new_run(
            directory, len(servers.endpoints)
        )
    if minutes is not None or steps is not None:
        steps = None if steps is None else convert(steps, int, "steps")
        record = replace(record, minutes=minutes, steps=steps)
    budget = TrainingBudget(record.minutes, record.steps, start_time)
    settings = record.parse_settings()
    check_memory_limit(env_factory, settings)
    symmetry = env_factory.find_symmetry()
    with closing(SimulationCluster(env_factory, servers, record.shard_count)) as cluster:
        create_evaluation_env = partial(cluster.create_env, with_metrics=True)
        runner = Runner(
            cluster.create_env,
            record.algorithm,
            settings,
            record.seed,
            create_evaluation_env,
            symmetry,
        )
        trainer = Trainer(runner, cluster, directory, budget, settings.checkpoint_seconds)
        if source and not resume:
            _warm_start(runner, RunDirectory(Path(source)), settings)

        with directory.acquire_lock():
            if resume:
                directory.load_checkpoint(trainer.load_state_dict)
                trainer.check_remaining_budget()
                directory.write_record(record)
            else:
                directory.create_run(record, env_factory, trainer.save_checkpoint)
            display = ProgressDisplay(f"{record.algorithm} on {runner.spec.task}", quiet)
            if algorithm_reason:
                display.show_note(f"Using {record.algorithm}, {algorithm_reason}; see --algo.")
            fallback = FallbackBaseline.measure(
                env_factory, record.seed, settings.validation_episodes, servers
            )
            runner.selector.fallback = fallback
            snapshot, validation = trainer.train_policy(display)
    contender = runner.selector.contender
    return TrainingResult(
        run=directory.path,
        steps=runner.collector.steps,
        seconds=budget.elapsed_seconds,
        diverged=runner.collector.diverged_count,
        best_steps=snapshot.steps,
        best=validation,
        algorithm=record.algorithm,
        fallback=fallback.result,
        fallback_shortfall=fallback.find_shortfall(validation),
        contender=contender.result if contender else None,
    )


@dataclass(frozen=True)
class _RunRequest:
    task: TaskName
    algorithm: str | None
    seed: int | None
    init_from: str | None
    task_overrides: Document
    setting_overrides: Document

    def resolve_new_run(
        self, directory: RunDirectory, server_count: int
    ) -> tuple[EnvFactory, RunRecord, str]:
        """Also return why the algorithm was selected, if neither the user nor the task names it."""
        env_factory, inherited = load_env_factory(self.task, self.task_overrides), {}
        algorithm, reason = self.algorithm, ""
        if not algorithm:
            algorithm, reason = select_algorithm(env_factory, self.setting_overrides)
        if self.init_from:
            source = RunDirectory(Path(self.init_from)).load_record()
            inherited = {key: source.settings[key] for key in ACTOR_ARCHITECTURE_KEYS}
        settings = resolve_settings(env_factory, algorithm, inherited | self.setting_overrides)
        directory.check_unused()
        record = RunRecord(
            algorithm=algorithm,
            seed=convert(self.seed or 0, int, "seed"),
            minutes=env_factory.training_defaults.minutes,
            steps=None,
            init_from=self.init_from,
            settings=to_json_document(settings),
            task_overrides=self.task_overrides,
            task=to_json_document(env_factory.to_document()),
            model_digests=env_factory.compute_digests(),
            spec=env_factory.spec,
            shard_count=server_count or 1,
        )
        return env_factory, record, reason

    def resolve_resumed_run(
        self, directory: RunDirectory, server_count: int
    ) -> tuple[EnvFactory, RunRecord]:
        """Omitted options come from the stored run. Given options must equal the stored ones."""
        record = directory.load_record()
        env_factory = read_stored_task(directory.path).load_env_factory(
            self.task, self.task_overrides
        )
        options = {"algorithm": self.algorithm, "seed": self.seed, "init_from": self.init_from}
        given = {key: value for key, value in options.items() if value is not None}
        stored = to_json_document(record)
        _reject_change(directory, find_first_change({key: stored[key] for key in given}, given))
        _reject_change(directory, directory.find_change(env_factory))
        digests = env_factory.compute_digests() | record.model_digests
        stored_settings = to_json_document(record.parse_settings())
        settings = to_json_document(
            apply_overrides(record.algorithm, stored_settings, self.setting_overrides)
        )
        ignored = {"checkpoint_seconds": None, "device": None}
        _reject_change(directory, find_first_change(stored_settings | ignored, settings | ignored))
        if server_count > record.shard_count:
            _reject_change(directory, f"it was started for at most {record.shard_count} server(s)")
        record = replace(record, model_digests=digests, settings=settings, spec=env_factory.spec)
        return env_factory, record


def resolve_settings(
    env_factory: EnvFactory, algorithm: str, overrides: Document, defaults: Document | None = None
) -> Settings:
    """Return the settings of a new run.

    In rising precedence: the algorithm's defaults, the replay limits for wide observations,
    `defaults`, the task's settings, and `overrides`.
    """
    if env_factory.task:
        settings = load_settings(algorithm, env_factory.task, overrides)
        explicit = env_factory.task.config.training.settings | overrides
    else:
        settings, explicit = apply_overrides(algorithm, {}, overrides), overrides
    explicit_keys = {key.removeprefix(f"{algorithm}.") for key in flatten_document(explicit)}
    limits = compute_replay_limits(env_factory.spec, settings) | (defaults or {})
    limits = {key: value for key, value in limits.items() if key not in explicit_keys}
    return apply_overrides(algorithm, to_json_document(settings), limits)


def _reject_change(directory: RunDirectory, change: str | None) -> None:
    if change:
        raise UserError(
            f"cannot resume {directory.path}: {change}; to change it, start a new run with "
            "--init-from"
        )


def _warm_start(runner: Runner, source: RunDirectory, settings: Settings) -> None:
    record, snapshot, spec = source.load_record(), source.load_best().snapshot, runner.spec
    if mismatch := find_policy_mismatch(replace(record.spec, period=spec.period), spec):
        raise UserError(f"cannot start from {source.path}: {mismatch}")
    for key in ACTOR_ARCHITECTURE_KEYS:
        if to_json_document(settings)[key] != record.settings[key]:
            raise UserError(f"cannot start from {source.path}: its {key} is {record.settings[key]}")
    keys = [(constraint.name, constraint.kind) for constraint in record.spec.constraints]
    stored = dict(zip(keys, snapshot.multipliers, strict=True))
    multipliers = [
        stored.get((constraint.name, constraint.kind), np.nan) for constraint in spec.constraints
    ]
    with error_context(f"cannot start from {source.path}"):
        runner.warm_start(snapshot.policy, np.array(multipliers))


def _split_overrides(overrides: Mapping[str, Any], task: TaskName) -> tuple[Document, Document]:
    """Partition dotted keys into task overrides and algorithm setting overrides."""
    valid_task_keys, valid_setting_keys = get_task_keys(task), get_setting_keys()
    task_overrides, setting_overrides = {}, {}
    for key, value in overrides.items():
        section = key.partition(".")[0]
        if section in valid_task_keys:
            task_overrides[key] = value
        elif section in valid_setting_keys:
            setting_overrides[key] = value
        else:
            raise make_unknown_name_error(
                "setting", section, [*valid_setting_keys, *valid_task_keys]
            )
    require_distinct_keys(task_overrides, replaces_sections=True)
    require_distinct_keys(setting_overrides)
    return task_overrides, setting_overrides
