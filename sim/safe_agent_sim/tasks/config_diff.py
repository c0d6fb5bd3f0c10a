"""Reports the first difference between two task documents or specs."""

import re
from contextlib import suppress
from pathlib import PurePath

import msgspec

from safe_agent_deploy.core.config_io import Document, convert, flatten_document
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.schema import TaskConfig
from safe_agent_sim.gym.env_factory import GymConfig

_CHANGE_TEMPLATE = "{key} was {before} and is now {now}"
_REPORTING_KEY = re.compile(
    r"terminations\..+\.harmless|harmless_terminations|success_key|metrics(\..+)?"
)
_STATEFUL_TERM = "foot_air_time"
"""It adds values to the physics state."""


def parse_task_document(document: Document) -> TaskConfig | GymConfig:
    """Parse a document as a Gymnasium config if it has the key `env`, else as a task file."""
    return convert(document, GymConfig) if "env" in document else convert(document, TaskConfig)


def find_task_change(
    before: Document,
    after: Document,
    template: str = _CHANGE_TEMPLATE,
    *,
    compare_harmless: bool = False,
) -> str | None:
    """Describe the first difference between two task documents, or return None.

    A missing key has its default, so documents from earlier releases compare equal. Keys that only
    classify terminations or define metrics do not change what a policy learns, and are ignored
    unless `compare_harmless` is set.
    """
    before, after = (
        document if compare_harmless else _remove_reporting_keys(document)
        for document in map(_normalize_task, (before, after))
    )
    return find_first_change(before, after, template)


def _remove_reporting_keys(document: Document) -> Document:
    """Keep the metrics whose state is part of a checkpoint. `document` has dotted keys."""
    prefixes = tuple(
        key.removesuffix("term")
        for key, value in document.items()
        if key.startswith("metrics.") and key.endswith(".term") and value == _STATEFUL_TERM
    )
    return {
        key: value
        for key, value in document.items()
        if key.startswith(prefixes) or not _REPORTING_KEY.fullmatch(key)
    }


def _normalize_task(document: Document) -> Document:
    # A document that does not parse is compared as it is, which names the unknown key.
    with suppress(UserError):
        placeholder = {} if "env" in document else {"model": ""}
        document = to_json_document(parse_task_document(document | placeholder))
    # The model may have moved with its task file, and `training` only holds defaults.
    return _strip_term_directories(
        document | {"model": None, "training": None, "description": None}
    )


def find_policy_mismatch(trained: Spec, current: Spec) -> str | None:
    """Why networks trained for `trained` would misread `current`'s inputs or scale its actions."""
    if mismatch := trained.find_mismatch(current):
        return mismatch
    if trained.memory != current.memory:
        return "its memory channels differ"
    specs = trained, current
    privileged = [[(channel.name, channel.labels) for channel in spec.privileged] for spec in specs]
    if privileged[0] != privileged[1]:
        return "its privileged channels differ"
    steps = [[(actuator.anchor, actuator.reach) for actuator in spec.actuators] for spec in specs]
    return "its actions have another `step`" if steps[0] != steps[1] else None


def _strip_term_directories(document: Document) -> Document:
    """Flatten `document`, and drop the directories of Python terms, which a run copies."""
    return {
        key: PurePath(value).name if key.endswith(".term") and isinstance(value, str) else value
        for key, value in flatten_document(to_json_document(document)).items()
    }


def find_first_change(
    before: Document, after: Document, template: str = _CHANGE_TEMPLATE
) -> str | None:
    """Format `template` with the first key that differs, or return None if none does."""
    before = flatten_document(to_json_document(before))
    after = flatten_document(to_json_document(after))
    for key in before | after:
        if before.get(key) != after.get(key):
            return template.format(key=key, before=before.get(key), now=after.get(key))
    return None


def to_json_document(value: object) -> Document:
    """Return `value` after a round trip through JSON."""
    document: Document = msgspec.json.decode(msgspec.json.encode(value))
    return document
