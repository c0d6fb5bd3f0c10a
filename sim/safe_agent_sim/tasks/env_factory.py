"""Environment factories for a task file, `gym:ID`, or a function that makes a Gymnasium env."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol, Self

import mujoco
from msgspec.structs import replace

from safe_agent_deploy.core.config_io import Document, copy_as_builtins
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.overrides import require_distinct_keys
from safe_agent_sim.common.schema import TaskConfig, TaskTrainingConfig
from safe_agent_sim.envs.symmetry import Symmetry, find_task_symmetry
from safe_agent_sim.envs.vec_env import TaskVecEnv, VecEnv
from safe_agent_sim.gym.env_factory import GymConfig, GymEnvFactory
from safe_agent_sim.gym.vec_env import MakeEnv
from safe_agent_sim.model.task import GYM_PREFIX, Task, build_task, load_task
from safe_agent_sim.physics.cpu_backend import needs_persistence

CODE_DIGEST_KEY = "python"
_MJDATA_BYTES = 200_000
"""Memory of an MjData beyond its arrays: solver statistics, and the used part of the arena."""

TaskName = str | os.PathLike[str] | MakeEnv
"""A built-in name, a task file, `gym:ID`, `gym:MODULE:ID`, or a function that makes an env."""


class EnvFactory(Protocol):
    """A source of vectorized environments for one task."""

    @property
    def source(self) -> str:
        """The name of the task in error messages."""

    @property
    def spec(self) -> Spec: ...

    @property
    def task(self) -> Task | None:
        """The task file and its compiled model. A Gymnasium env has neither."""

    @property
    def training_defaults(self) -> TaskTrainingConfig: ...

    def create_env(
        self, num_envs: int, seed: int = 0, threads: int = 0, limit_rates: bool = True
    ) -> VecEnv:
        """Create a vectorized env; see `TaskVecEnv` for the parameters."""

    def to_document(self, relative_to: Path | None = None) -> Document:
        """Return the task as a document, with its paths relative to `relative_to` if given."""

    def copy_files(self, directory: Path, subdirectory: str) -> Document:
        """Copy the files that the task needs, and return it with paths relative to `directory`."""

    def compute_digests(self) -> dict[str, str]:
        """Return model digests by MuJoCo release, and the code's under `CODE_DIGEST_KEY`."""

    def estimate_physics_bytes(self) -> int:
        """Return the memory of one env's physics state, or 0 if it is unknown."""

    def find_symmetry(self) -> Symmetry | None:
        """Return the mirror map if the task has `symmetry: true`, or else None.

        Raises:
            UserError: The task has `symmetry: true`, and is not symmetric.
        """

    def remove_sensor_noise(self) -> Self:
        """Return a factory for the same task without `randomise.noise`."""

    def enable_metrics(self) -> Self:
        """Return a factory whose envs also measure the task's metrics and reward terms."""


@dataclass(frozen=True)
class TaskEnvFactory:
    """The `EnvFactory` of a task file."""

    task: Task
    with_metrics: bool = False

    @property
    def source(self) -> str:
        return self.task.source

    @cached_property
    def spec(self) -> Spec:
        # Building the metric terms validates them.
        return self.enable_metrics().create_env(num_envs=1, threads=1).spec

    @property
    def training_defaults(self) -> TaskTrainingConfig:
        return self.task.config.training

    def create_env(
        self, num_envs: int, seed: int = 0, threads: int = 0, limit_rates: bool = True
    ) -> VecEnv:
        return TaskVecEnv(self.task, num_envs, seed, threads, limit_rates, self.with_metrics)

    def to_document(self, relative_to: Path | None = None) -> Document:
        return self.task.to_document(relative_to)

    def copy_files(self, directory: Path, subdirectory: str) -> Document:
        return self.task.copy_files_to(directory, subdirectory)

    def compute_digests(self) -> dict[str, str]:
        code = self.task.code_digest
        return {version("mujoco"): self.task.model_digest} | (
            {CODE_DIGEST_KEY: code} if code else {}
        )

    def estimate_physics_bytes(self) -> int:
        model = self.task.model
        # A batch holds only the fields that terms use, unless each env must keep a whole MjData.
        keeps_mjdata = self.task.config.physics.lagged or needs_persistence(model)
        return int(mujoco.MjData(model).nbuffer) + keeps_mjdata * _MJDATA_BYTES

    def find_symmetry(self) -> Symmetry | None:
        if self.task.config.symmetry is not True:
            return None
        with error_context(self.source), error_context("symmetry"):
            return find_task_symmetry(self.task)

    def remove_sensor_noise(self) -> Self:
        config = self.task.config
        config = replace(config, randomise=replace(config.randomise, noise={}))
        return dataclasses.replace(self, task=dataclasses.replace(self.task, config=config))

    def enable_metrics(self) -> Self:
        return dataclasses.replace(self, with_metrics=True)


def is_gym_task(task: TaskName) -> bool:
    """Return whether `task` names a Gymnasium env rather than a task file."""
    return callable(task) or str(task).startswith(GYM_PREFIX)


def get_task_keys(task: TaskName) -> tuple[str, ...]:
    """Return the top-level keys that overrides of `task` may set."""
    return (GymConfig if is_gym_task(task) else TaskConfig).__struct_encode_fields__


def load_env_factory(task: TaskName, overrides: Mapping[str, Any] | None = None) -> EnvFactory:
    """Return the factory for `task`, with the dotted keys of `overrides` replaced."""
    if is_gym_task(task):
        require_distinct_keys(copy_as_builtins(overrides or {}), replaces_sections=True)
        return GymEnvFactory(task, {"apply_step": True}, overrides)
    assert not callable(task)
    return TaskEnvFactory(load_task(task, overrides))


def restore_env_factory(
    document: Document,
    source: str,
    directory: Path,
    overrides: Mapping[str, Any] | None = None,
    task: TaskName | None = None,
    trusted: bool = False,
) -> EnvFactory:
    """Return the factory for a stored task document.

    The document is untrusted, so it never selects a module to import or an env's arguments.

    Args:
        document: The stored task.
        source: Its name in error messages.
        directory: Directory that its paths are relative to.
        overrides: Dotted keys to replace.
        task: A task that the user named instead. An env inherits the stored limits.
        trusted: Whether the document's Python terms may run.
    """
    if "env" not in document:
        if task is None:
            return TaskEnvFactory(build_task(document, source, directory, overrides, trusted))
        return load_env_factory(task, overrides)
    stored = GymConfig.from_document(document, source)
    if task is None:
        if reason := stored.get_block_reason():
            raise UserError(f"{source} {reason}")
        return GymEnvFactory(stored.env, stored.get_inheritable_keys(), overrides)
    if is_gym_task(task):
        return GymEnvFactory(task, stored.get_inheritable_keys(), overrides)
    return load_env_factory(task, overrides)
