"""Expansion of a sweep file into configurations, each validated as `train` would validate it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec

from safe_agent.algorithms.registry import (
    ALGORITHMS,
    apply_overrides,
    create_learner,
    get_algorithm,
    get_dotted_keys,
    get_setting_keys,
)
from safe_agent.sweeps.config_names import build_configuration_name
from safe_agent.sweeps.messages import RunConfig, encode, read_files
from safe_agent.sweeps.schema import SweepFile, read_sweep
from safe_agent.training.algorithm_selection import select_algorithm
from safe_agent.training.memory_estimate import check_memory_limit, compute_replay_limits
from safe_agent.training.train import resolve_settings
from safe_agent_deploy.core.config_io import Document
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_sim.common.overrides import require_distinct_keys
from safe_agent_sim.model.task import list_builtin_tasks
from safe_agent_sim.tasks.config_diff import to_json_document
from safe_agent_sim.tasks.env_factory import (
    EnvFactory,
    get_task_keys,
    is_gym_task,
    load_env_factory,
)


@dataclass(frozen=True, eq=False)
class SweepConfiguration:
    """One task, algorithm and grid point. It is trained once per seed."""

    task: str
    """The task's name in the sweep file."""
    point: Document
    name: str
    """Its directory name. It ends in a digest of `run_config`, so a change gives a new one."""
    cores: int
    run_config: RunConfig = field(repr=False)
    files: bytes = field(repr=False)

    @property
    def gpus(self) -> int:
        return int(str(self.run_config.settings.get("device")).startswith("cuda"))

    @property
    def label(self) -> str:
        overrides = (f"{key}={format_value(value)}" for key, value in self.point.items())
        return " ".join([self.run_config.algorithm, *overrides])


class SweepRun(NamedTuple):
    """One configuration with one seed."""

    configuration: SweepConfiguration
    seed: int

    def __str__(self) -> str:
        return f"{self.configuration.task}, {self.configuration.label}, seed {self.seed}"


class SweepPlan(NamedTuple):
    """The validated configurations of a sweep file, and its seeds."""

    configurations: list[SweepConfiguration]
    seeds: list[int]

    @property
    def runs(self) -> list[SweepRun]:
        """All runs, ordered by seed, so that an interrupted sweep covers every configuration."""
        return [SweepRun(config, seed) for seed in self.seeds for config in self.configurations]


def plan_sweep(path: Path, is_local: bool = True, defaults: Document | None = None) -> SweepPlan:
    """Read and validate the sweep file at `path`.

    If `is_local`, each run must also fit in this machine's memory. `defaults` replaces the
    algorithms' defaults.
    """
    sweep_file = read_sweep(path)
    with error_context(path):
        with error_context("algos"):
            for name in sweep_file.algos or ():
                get_algorithm(name)
        configs: dict[str, SweepConfiguration] = {}
        for config in _expand_configurations(sweep_file, path.parent, is_local, defaults):
            # An algorithm that lacks a grid setting gives the same configuration for each value.
            first = configs.setdefault(config.name, config)
            if first.task != config.task:
                raise UserError(f"tasks: {first.task} and {config.task} are the same task")
        algorithms = dict.fromkeys(config.run_config.algorithm for config in configs.values())
        for key in sweep_file.set | sweep_file.grid:
            if not any(_is_applicable(key, algorithm) for algorithm in algorithms):
                raise UserError(f"{key} is not a setting of {' or '.join(algorithms)}")
    return SweepPlan(list(configs.values()), sweep_file.seeds)


def _expand_configurations(
    sweep_file: SweepFile, directory: Path, is_local: bool, defaults: Document | None
) -> Iterator[SweepConfiguration]:
    # Configurations with the same model share one copy of its files.
    file_cache: dict[bytes, bytes] = {}
    for task, point in itertools.product(sweep_file.tasks, sweep_file.iterate_points()):
        overrides, valid_task_keys = sweep_file.set | point, get_task_keys(task)
        require_distinct_keys(sweep_file.set, point)
        for root_key in map(_get_root_key, overrides):
            if root_key not in (valid_keys := [*get_setting_keys(), *valid_task_keys]):
                raise make_unknown_name_error("setting", root_key, valid_keys)
        keys = [key for key in overrides if _get_root_key(key) in valid_task_keys]
        task_overrides = {key: overrides.pop(key) for key in keys}
        is_named = is_gym_task(task) or task in list_builtin_tasks()
        is_relative_path = not is_named and (Path(task).suffix or (directory / task).is_file())
        env_factory = load_env_factory(
            directory / task if is_relative_path else task, task_overrides
        )
        spec = env_factory.spec
        with error_context(task):
            document, files = _pack_task(env_factory)
        files = file_cache.setdefault(files, files)
        # A directory's former on-policy defaults also keep its former default algorithm.
        setting_keys = overrides | (defaults or {})
        for algorithm in sweep_file.algos or [select_algorithm(env_factory, setting_keys).name]:
            own_defaults = _filter_applicable(defaults or {}, algorithm)
            with error_context(task):
                run_config = RunConfig(
                    task=document,
                    model_digests=env_factory.compute_digests(),
                    algorithm=algorithm,
                    settings=_resolve_settings(
                        env_factory, algorithm, overrides, is_local, own_defaults
                    ),
                    minutes=sweep_file.minutes,
                    steps=sweep_file.steps,
                )
            applicable = _filter_applicable(point, algorithm)
            name = build_configuration_name(spec.task, run_config, sweep_file.cores, own_defaults)
            yield SweepConfiguration(task, applicable, name, sweep_file.cores, run_config, files)


def _resolve_settings(
    env_factory: EnvFactory,
    algorithm: str,
    overrides: Document,
    is_local: bool,
    defaults: Document | None,
) -> Document:
    settings = resolve_settings(
        env_factory, algorithm, _filter_applicable(overrides, algorithm), defaults
    )
    if ":" in settings.device:
        raise UserError("device: Ray chooses the GPU of each run, so use `cuda`")
    if is_local:
        check_memory_limit(env_factory, settings)
    # Constructing a learner rejects the constraint kinds that it does not support. Use the default
    # sizes and device, because the driver may lack the workers' memory and GPUs.
    document, spec = to_json_document(settings), env_factory.spec
    multiplier = {key: value for key, value in document.items() if key == "multiplier"}
    replay_limits = compute_replay_limits(spec, apply_overrides(algorithm, {}, {}))
    create_learner(algorithm, spec, apply_overrides(algorithm, multiplier, replay_limits), 0)
    return document


def _pack_task(env_factory: EnvFactory) -> tuple[Document, bytes]:
    with TemporaryDirectory() as directory:
        document = env_factory.copy_files(Path(directory), "task")
        return to_json_document(document), encode(read_files(Path(directory)))


def _is_applicable(key: str, algorithm: str) -> bool:
    """Return False for a setting that only other algorithms have."""
    owners = {name for name in ALGORITHMS if key in get_dotted_keys(name)}
    return algorithm in owners or not owners


def _filter_applicable(overrides: Document, algorithm: str) -> Document:
    return {key: value for key, value in overrides.items() if _is_applicable(key, algorithm)}


def _get_root_key(key: str) -> str:
    return key.partition(".")[0]


def format_value(value: object) -> str:
    """Format `value` as it is written after `--set KEY=`."""
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
