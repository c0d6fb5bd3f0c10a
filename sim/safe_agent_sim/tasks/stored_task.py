"""The task stored in a run directory.

The directory is untrusted: it never selects Python code to run, or a model file outside its own
`task/` directory.
"""

import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safe_agent_deploy.core.config_io import Document, merge_overrides
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_sim.gym.env_factory import GymConfig
from safe_agent_sim.mjcf.source_files import (
    compute_source_digest,
    find_source_files,
    require_inside,
)
from safe_agent_sim.model.task import (
    Task,
    build_task,
    find_python_terms,
    is_library_model,
    list_builtin_tasks,
    read_task_document,
    resolve_model_path,
)
from safe_agent_sim.tasks.config_diff import find_task_change, to_json_document
from safe_agent_sim.tasks.env_factory import (
    CODE_DIGEST_KEY,
    EnvFactory,
    TaskEnvFactory,
    TaskName,
    is_gym_task,
    restore_env_factory,
)

FILES_DIRECTORY = "task"
SOURCE_DIGEST_KEY, COPY_DIGEST_KEY = "source", "copy_source"
"""Keys of model digests: of the files that the task named, and of the run's copies of them."""


def store_task_files(task: Task, directory: Path) -> tuple[Document, dict[str, str]]:
    """Copy what `task` needs into the run `directory`. Returns its document and source digests."""
    document = to_json_document(task.copy_files_to(directory, FILES_DIRECTORY))
    copy = directory / document["model"]
    if is_library_model(task.config.model):
        copy = _get_library_copy(directory, task.config.model)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(task.model_path, copy)
    return document, {
        SOURCE_DIGEST_KEY: task.source_digest,
        COPY_DIGEST_KEY: compute_source_digest(copy),
    }


def find_model_change(task: Task, digests: Mapping[str, str]) -> str | None:
    """Report a change unless the model's source or compiled digest is in `digests`."""
    path, compiled = task.model_path, digests.get(version("mujoco"))
    sources = {digests[key] for key in (SOURCE_DIGEST_KEY, COPY_DIGEST_KEY) if key in digests}
    if task.matches_model_digest(compiled) or (sources and task.source_digest in sources):
        return None
    # An archive that a run made of its model rounds each number, so it compiles differently.
    is_rounded = path.suffix == ".mjz" and any(
        path.with_suffix(suffix).is_file() for suffix in (".xml", ".urdf")
    )
    if not (compiled or sources) or (is_rounded and COPY_DIGEST_KEY not in digests):
        return None
    return f"the model {path.name} has changed"


@dataclass(frozen=True)
class StoredTask:
    """The task fields of the run record in `directory`."""

    directory: Path
    task_document: Document
    overrides: Document
    """The overrides that the run was started with."""
    digests: dict[str, str]

    def load_env_factory(self, task: TaskName | None, overrides: Mapping[str, Any]) -> EnvFactory:
        """Return the factory to check with `find_change`. The arguments come from the user.

        The name of the run's built-in task selects the stored document, not the installed one. So
        does the path of the run directory, which also permits the stored Python terms.
        """
        source = f"the task in {self.directory}"
        names_run = (
            task is not None and not is_gym_task(task) and _is_same_directory(task, self.directory)
        )
        if "env" in self.task_document or (task is not None and is_gym_task(task)):
            return self._load_gym_env_factory(source, None if names_run else task, overrides)

        names_builtin = str(task) in list_builtin_tasks() and task == self.task_document.get("name")
        if task is None or names_run or names_builtin:
            base_directory, requested = self.directory, merge_overrides({}, overrides)
            with error_context(source):
                document = merge_overrides(self.task_document, overrides)
        else:
            source, (named_document, base_directory) = str(task), read_task_document(str(task))
            with error_context(source):
                requested = merge_overrides(named_document, overrides)
                document = merge_overrides(named_document, self.overrides | dict(overrides))

        permitted = {match[0] for _, match in find_python_terms(requested)}
        for _, match in find_python_terms(document):
            if match[0] in permitted:
                continue
            if not names_run:
                raise UserError(
                    f"{self.directory} names the Python code {match[0]}, which is never run "
                    "unasked; name your task file (export takes it as --task) and repeat any --set "
                    f"of that term, or name {self.directory} as the task if you trust its code"
                )
            require_inside(self.directory / match["file"], self._files_root)
        model = document.get("model")
        is_same_library = is_library_model(str(model)) and model == self.task_document.get("model")
        if is_same_library or model != requested.get("model"):
            document["model"] = self.get_model_reference()
            self.require_confined_model(document["model"])
        return TaskEnvFactory(build_task(document, source, base_directory, trusted=True))

    def find_change(self, env_factory: EnvFactory) -> str | None:
        """Describe how `env_factory` differs from the trained task, without running its terms."""
        if change := find_task_change(self.task_document, env_factory.to_document()):
            return change
        if env_factory.task is None:
            return None
        if env_factory.task.code_digest != self.digests.get(CODE_DIGEST_KEY):
            return "the Python code of its terms has changed"
        return find_model_change(env_factory.task, self.get_model_digests())

    def get_model_reference(self) -> str:
        """Return a library model's name if the installed file is unchanged, else a path."""
        reference = str(self.task_document.get("model"))
        if not is_library_model(reference):
            return str(self.directory.resolve() / reference)
        with suppress(UserError):
            installed = resolve_model_path(reference, self.directory)
            if compute_source_digest(installed) == self.digests.get(SOURCE_DIGEST_KEY):
                return reference
        copy = _get_library_copy(self.directory.resolve(), reference)
        return str(copy) if copy.is_file() else reference

    def get_model_digests(self) -> dict[str, str]:
        """Return `digests`, plus that of the run's copy if this MuJoCo can check no other."""
        if self.digests.keys().isdisjoint((SOURCE_DIGEST_KEY, version("mujoco"))):
            reference = self.get_model_reference()
            if not (is_library_model(reference) or reference.endswith(".mjz")):
                with suppress(UserError):
                    self.require_confined_model(reference)
                    return self.digests | {
                        SOURCE_DIGEST_KEY: compute_source_digest(Path(reference))
                    }
        return self.digests

    def require_confined_model(self, reference: str) -> None:
        """Raise `UserError` if the model refers to a file outside the run's `task/` directory."""
        if is_library_model(reference):
            return
        try:
            if "\0" in reference:
                raise UserError(f"{reference!a} is not a valid path")
            find_source_files(Path(reference), self._files_root)
        except UserError as error:
            raise UserError(
                f"the model in {self.directory} is not loaded: {error}; name your own task file "
                "(export and evaluate take it as --task)"
            ) from None

    @property
    def _files_root(self) -> Path:
        return self.directory.resolve() / FILES_DIRECTORY

    def _load_gym_env_factory(
        self, source: str, task: TaskName | None, overrides: Mapping[str, Any]
    ) -> EnvFactory:
        # An env's arguments can name files and code, so only the user supplies them.
        def is_argument(key: str) -> bool:
            return key.partition(".")[0] == "arguments"

        inherited = {}
        if "env" in self.task_document and task is not None and is_gym_task(task):
            stored = GymConfig.from_document(self.task_document, source)
            if stored.arguments and not any(map(is_argument, overrides)):
                options = shlex.join(stored.get_cli_options()[2:])
                raise UserError(f"{source} has env arguments; if you trust them, pass {options}")
            inherited = {
                key: value for key, value in self.overrides.items() if not is_argument(key)
            }
        return restore_env_factory(
            self.task_document, source, self.directory, inherited | dict(overrides), task
        )


def _get_library_copy(directory: Path, reference: str) -> Path:
    library, _, name = reference.partition(":")
    return directory / FILES_DIRECTORY / library / name


def _is_same_directory(task: TaskName, directory: Path) -> bool:
    """A built-in name is never a path, even where a run directory has that name."""
    return (
        str(task) not in list_builtin_tasks() and Path(str(task)).resolve() == directory.resolve()
    )
