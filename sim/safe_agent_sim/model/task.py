"""Loading of a built-in task or a task file: validation and model compilation."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
import mujoco
import numpy as np

from safe_agent_deploy.core.config_io import (
    Document,
    convert,
    copy_as_builtins,
    merge_overrides,
    read_document,
)
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_sim.common.overrides import require_distinct_keys
from safe_agent_sim.common.schema import TaskConfig, validate_value_ranges
from safe_agent_sim.common.term_loader import PYTHON_TERM
from safe_agent_sim.mjcf.source_files import compute_source_digest
from safe_agent_sim.model.assets import copy_files, list_model_files, make_self_contained
from safe_agent_sim.model.builder import RobotModel, build_robot_model
from safe_agent_sim.model.urdf import is_urdf_model, remove_annotations

GYM_PREFIX = "gym:"
MAX_SUBSTEPS = 10_000
_UNHASHED_FIELDS = re.compile("^_|path|nbuffer|signature")
_BUILTIN_TASKS = Path(str(files("safe_agent_sim")), "configs/tasks")
_MODEL_LIBRARIES = {
    "builtin": ("safe_agent_sim", "configs/models"),
    "gymnasium": ("gymnasium", "envs/mujoco/assets"),
}


@dataclass(frozen=True)
class Task:
    """A validated task config and its compiled model."""

    config: TaskConfig
    robot: RobotModel
    source: str
    """The task's origin, for error messages."""
    directory: Path
    """The base directory of the relative paths in the config."""

    @property
    def model(self) -> mujoco.MjModel:
        return self.robot.model

    @property
    def substeps(self) -> int:
        """The number of physics steps per control period."""
        return round(self.config.period / float(self.model.opt.timestep))

    @property
    def model_digest(self) -> str:
        """SHA-256 of the compiled model. Comparable only within one MuJoCo release."""
        return _compute_model_digest(self.model)

    def matches_model_digest(self, digest: str | None) -> bool:
        """Return whether `digest` is `model_digest`, or that of a URDF model without annotations.

        Released runs recorded the second.
        """
        if digest == self.model_digest:
            return True
        if digest is None or not is_urdf_model(self.model):
            return False
        mj_spec = self.robot.mj_spec.copy()
        remove_annotations(mj_spec)
        with suppress(ValueError):  # An element that the task adds references a link's site.
            return digest == _compute_model_digest(mj_spec.compile())
        return False

    @property
    def model_path(self) -> Path:
        if self._has_custom_model:
            return self._resolve(self.config.model)
        return resolve_model_path(self.config.model, self.directory)

    @property
    def source_digest(self) -> str:
        """SHA-256 of the model's files. Comparable across MuJoCo releases."""
        return compute_source_digest(self.model_path)

    @property
    def code_digest(self) -> str | None:
        """SHA-256 of the custom term files, ignoring line endings. None if there are none."""
        texts = {path.read_bytes() for path in self._code_files if path.is_file()}
        joined = b"\0".join(sorted(b"\n".join(text.splitlines()) for text in texts))
        return hashlib.sha256(joined).hexdigest() if texts else None

    def to_document(self, relative_to: Path | None = None) -> Document:
        """Return the config as plain data, with paths absolute or `relative_to` a directory."""
        base = relative_to and relative_to.resolve()
        return self._map_paths(lambda path: os.path.relpath(path, base) if base else str(path))

    def copy_files_to(self, directory: Path, subdirectory: str) -> Document:
        """Copy the task's files into `directory / subdirectory`.

        Returns:
            The config as plain data, with paths relative to `directory`.
        """
        paths = self._code_files
        model = self._resolve(self.config.model) if self._has_custom_model else None
        paths += list_model_files(model) if model else []
        if not paths:
            return self.to_document()
        root, target = os.path.commonpath([path.parent for path in paths]), directory / subdirectory
        copy_files(paths, root, target)
        document = self._map_paths(lambda path: str(subdirectory / path.relative_to(root)))
        if model:
            copy = directory.resolve() / document["model"]
            copy = make_self_contained(model, copy, target.resolve())
            document["model"] = str(copy.relative_to(directory.resolve()))
        return document

    @property
    def _code_files(self) -> list[Path]:
        return [self._resolve(match["file"]) for _, match in find_python_terms(self.to_document())]

    @property
    def _has_custom_model(self) -> bool:
        return not is_library_model(self.config.model)

    def _resolve(self, reference: str) -> Path:
        path = self.directory / reference
        return path.parent.resolve() / path.name

    def _map_paths(self, format_path: Callable[[Path], str]) -> Document:
        document: Document = copy_as_builtins(msgspec.to_builtins(self.config))
        if self._has_custom_model:
            document["model"] = format_path(self._resolve(self.config.model))
        for entry, match in find_python_terms(document):
            entry["term"] = f"{format_path(self._resolve(match['file']))}:{match['function']}"
        return document


def list_builtin_tasks() -> dict[str, Path]:
    """Return the path of each built-in task file, by task name."""
    return {path.stem: path for path in sorted(_BUILTIN_TASKS.glob("*.yaml"))}


def read_preset(name: str) -> Document:
    """Return the `training` section of the built-in task `name`."""
    return read_document(_BUILTIN_TASKS.parent / "presets" / f"{name}.yaml")


def load_task(name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Task:
    """Load a built-in task or a task file, with the dotted keys of `overrides` replaced."""
    document, directory = read_task_document(name)
    with error_context(name):
        require_distinct_keys(copy_as_builtins(overrides or {}), replaces_sections=True)
        require_distinct_keys(document)
    return build_task(document, str(name), directory, overrides, trusted=True)


def read_task_document(name: str | os.PathLike[str]) -> tuple[Document, Path]:
    """Return the unvalidated keys of a task, and the base directory of its relative paths."""
    if str(name).startswith(GYM_PREFIX):
        raise UserError(f"{name}: expected a built-in task or a task file, not a Gymnasium env")
    builtin = list_builtin_tasks()
    path = builtin.get(str(name), Path(name))
    if not (path.suffix or path.is_file()):
        raise UserError(
            f"{make_unknown_name_error('task', str(name), builtin)}, or the path of a YAML file"
        )
    document = {"name": path.stem} | read_document(path)
    if str(name) in builtin:
        document["training"] = read_preset(str(name))
    return document, path.parent


def build_task(
    document: Document,
    source: str,
    directory: Path,
    overrides: Mapping[str, Any] | None = None,
    trusted: bool = False,
) -> Task:
    """Validate `document` and compile its model.

    Args:
        document: The keys of a task file.
        source: The task's origin, for error messages.
        directory: The base directory of relative paths.
        overrides: Replacement values, by dotted key.
        trusted: Whether `document` may name Python code to run.
    """
    with error_context(source):
        if not trusted and (code := next(find_python_terms(document), None)):
            raise UserError(
                f"it names the Python code {code[1][0]}, which is never run unasked; "
                "pass the task file with --task"
            )
        document = merge_overrides(document, overrides or {})
        validate_value_ranges(document)
        config = convert(document, TaskConfig)
        with error_context("model"):
            path = resolve_model_path(config.model, directory)
        task = Task(config, build_robot_model(path, config), source, directory)
        timestep = task.model.opt.timestep
        if not config.period <= MAX_SUBSTEPS * timestep:
            raise UserError(
                f"period: {config.period:g} s is over {MAX_SUBSTEPS:,} timesteps of {timestep:g} s"
            )
        if not math.isclose(task.substeps * timestep, config.period):
            raise UserError(
                f"period: {config.period:g} s is not a multiple of the timestep, {timestep:g} s; "
                f"the nearest is {max(task.substeps, 1) * timestep:g}"
            )
        return task


def find_python_terms(section: Any) -> Iterator[tuple[Document, re.Match[str]]]:
    """Yield each entry whose term is `FILE.py:FUNCTION`, with the match of that reference."""
    if isinstance(section, dict):
        if match := PYTHON_TERM.fullmatch(str(section.get("term"))):
            yield section, match
        for value in section.values():
            yield from find_python_terms(value)


def is_library_model(reference: str) -> bool:
    """Return whether `reference` has the prefix `builtin:` or `gymnasium:`."""
    return reference.partition(":")[0] in _MODEL_LIBRARIES


def resolve_model_path(reference: str, directory: Path) -> Path:
    """Return the path of a library model, or of a file relative to a directory."""
    library, _, name = reference.partition(":")
    if library not in _MODEL_LIBRARIES:
        return directory / reference
    package, subdirectory = _MODEL_LIBRARIES[library]
    models = {path.name: path for path in Path(str(files(package)), subdirectory).glob("*.xml")}
    if name not in models:
        raise make_unknown_name_error(f"{library} model", name, sorted(models))
    return models[name]


def _compute_model_digest(model: mujoco.MjModel) -> str:
    digest = hashlib.sha256()
    for structure in (model, model.opt):
        # Asset paths are excluded, because they change when the model is moved.
        for key in sorted(key for key in dir(structure) if not _UNHASHED_FIELDS.search(key)):
            if isinstance(value := getattr(structure, key), np.ndarray | bytes | int | float):
                digest.update(np.asarray(value).tobytes())
    return digest.hexdigest()
