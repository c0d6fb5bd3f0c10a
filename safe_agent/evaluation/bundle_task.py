"""The task stored in a bundle. Its model comes from a library or from the exported run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from safe_agent.evaluation.run_record import is_run_directory, read_stored_task
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.config_io import Document, copy_as_builtins
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.overrides import require_distinct_keys
from safe_agent_sim.model.task import build_task, is_library_model, list_builtin_tasks
from safe_agent_sim.tasks.env_factory import (
    EnvFactory,
    TaskEnvFactory,
    TaskName,
    restore_env_factory,
)
from safe_agent_sim.tasks.stored_task import (
    FILES_DIRECTORY,
    SOURCE_DIGEST_KEY,
    StoredTask,
    find_model_change,
)

MODEL_DIGESTS_KEY = "safe_agent.model_digests"


def describe_bundle_task(
    stored_task: StoredTask, env_factory: EnvFactory, output_directory: Path
) -> tuple[Document, dict[str, str]]:
    """Return the task document and model digests for a bundle in `output_directory`."""
    document = env_factory.to_document(relative_to=output_directory)
    if env_factory.task is None:
        return document, {}
    model = stored_task.get_model_reference()
    if not is_library_model(model):
        model = os.path.relpath(model, output_directory.resolve())
    digests = {SOURCE_DIGEST_KEY: env_factory.task.source_digest} | stored_task.digests
    return document | {"model": model}, digests


def load_bundle_env_factory(
    bundle: Bundle, task: TaskName | None, overrides: Mapping[str, Any]
) -> EnvFactory:
    """Load the task to evaluate `bundle` on.

    Args:
        bundle: The exported policy.
        task: A task name, task file or run directory. None selects the bundle's own task.
        overrides: Values by dotted key of the task file.

    Raises:
        UserError: The stored task's model has changed since training.
    """
    require_distinct_keys(copy_as_builtins(overrides), replaces_sections=True)
    document, source = bundle.manifest.task, f"the task in {bundle.path}"
    directory = bundle.path.resolve().parent
    is_path = isinstance(task, str | os.PathLike) and str(task) not in list_builtin_tasks()
    if is_path and is_run_directory(run_directory := Path(str(task))):
        stored_task = read_stored_task(run_directory)
        if change := stored_task.find_change(stored_task.load_env_factory(task, {})):
            raise UserError(f"{run_directory} was trained on another task: {change}")
        return stored_task.load_env_factory(task, overrides)
    if task is None and "env" not in document and "model" not in overrides:
        digests = _read_model_digests(bundle)
        if not is_library_model(reference := str(document.get("model"))):
            model = Path(os.path.normpath(directory / reference))
            stored_task = _find_stored_task(bundle, model)
            stored_task.require_confined_model(str(model))
            document = document | {"model": str(model)}
            digests = digests or stored_task.get_model_digests()
        # Without `overrides`, which may change the compiled model.
        trained_task = build_task(document, source, directory)
        if change := find_model_change(trained_task, digests):
            raise UserError(
                f"{change} since {bundle.path} was trained; to evaluate on another model, name "
                "its task with --task"
            )
        if not overrides:
            return TaskEnvFactory(trained_task)
    return restore_env_factory(document, source, directory, overrides, task)


def _read_model_digests(bundle: Bundle) -> dict[str, str]:
    text = bundle.network.metadata.get(MODEL_DIGESTS_KEY, "{}")
    try:
        return msgspec.json.decode(text, type=dict[str, str])
    except msgspec.DecodeError as error:
        raise UserError(f"{bundle.path}: {MODEL_DIGESTS_KEY} is corrupt: {error}") from None


def _find_stored_task(bundle: Bundle, model: Path) -> StoredTask:
    """Return the task of the run directory that contains `model`."""
    for parent in model.parents:
        if parent.name == FILES_DIRECTORY and is_run_directory(parent.parent):
            return read_stored_task(parent.parent)
    raise UserError(
        f"{bundle.path} names the model {model}, which is in no run directory; pass the task "
        "file with --task"
    )
