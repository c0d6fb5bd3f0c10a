"""The algorithms by name: each one's learner, its settings, and the constraints it rejects."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from safe_agent.algorithms import Learner
from safe_agent.algorithms.apdo import APDO
from safe_agent.algorithms.cpo import CPO
from safe_agent.algorithms.ppo import PPO
from safe_agent.algorithms.sac import SAC
from safe_agent.algorithms.td3 import TD3
from safe_agent.algorithms.trpo import TRPO
from safe_agent.common.config import (
    APDOSettings,
    OffPolicySettings,
    PPOSettings,
    SACSettings,
    Settings,
    TD3Settings,
    TRPOSettings,
    TrustRegionSettings,
    create_settings,
    read_defaults,
)
from safe_agent_deploy.core.config_io import Document, flatten_document, merge_overrides
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.envs.symmetry import Symmetry
from safe_agent_sim.model.task import Task

_REPLAY_UNSUPPORTED = {
    "cvar": "its quantile changes during training, which invalidates replayed costs"
}
_CPO_UNSUPPORTED = {
    "per_state": "a stochastic policy never satisfies it, so CPO would only take recovery steps"
}
_CRITIC_UNSUPPORTED = {"per_state": "a critic's mean value does not measure the worst state"}


class Algorithm(NamedTuple):
    """An entry of `ALGORITHMS`. Its defaults are in configs/algorithms/NAME.yaml."""

    learner_type: Callable[[Spec, Any, int], Learner]
    settings_type: type[Settings]
    unsupported_kinds: Mapping[str, str]
    """Maps each constraint kind that it rejects to the reason."""


ALGORITHMS = {
    "pdo-td3": Algorithm(TD3, TD3Settings, _REPLAY_UNSUPPORTED),
    "pdo-ddpg": Algorithm(TD3, TD3Settings, _REPLAY_UNSUPPORTED),
    "pdo-sac": Algorithm(SAC, SACSettings, _REPLAY_UNSUPPORTED),
    "pdo-ppo": Algorithm(PPO, PPOSettings, {}),
    "pdo-trpo": Algorithm(TRPO, TRPOSettings, {}),
    "apdo": Algorithm(APDO, APDOSettings, _REPLAY_UNSUPPORTED | _CRITIC_UNSUPPORTED),
    "cpo": Algorithm(CPO, TrustRegionSettings, _CPO_UNSUPPORTED),
}


def get_algorithm(name: str) -> Algorithm:
    """Return the algorithm `name`, or raise a UserError that lists the valid names."""
    if name not in ALGORITHMS:
        raise make_unknown_name_error("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name]


def create_learner(
    name: str, spec: Spec, settings: Settings, seed: int, symmetry: Symmetry | None = None
) -> Learner:
    """Create the learner of algorithm `name`, with tied weights if there is a `symmetry`.

    Raises:
        UserError: If it does not support one of `spec.constraints` with these `settings`.
    """
    algorithm = get_algorithm(name)
    kinds = {constraint.kind for constraint in spec.constraints}
    uses_critic = isinstance(settings, OffPolicySettings) and settings.multiplier.signal == "critic"
    for constraint in spec.constraints:
        message = f"{name} cannot train the {constraint.kind} constraint {constraint.name!r}"
        if reason := algorithm.unsupported_kinds.get(constraint.kind):
            valid = [
                key for key in ALGORITHMS if kinds.isdisjoint(ALGORITHMS[key].unsupported_kinds)
            ]
            raise UserError(f"{message}: {reason}; valid for this task: {', '.join(valid)}")
        if uses_critic and (reason := _CRITIC_UNSUPPORTED.get(constraint.kind)):
            raise UserError(f"{message}: {reason}; set multiplier.signal=episodes")
    learner = algorithm.learner_type(spec, settings, seed)
    if symmetry:
        learner.enforce_symmetry(symmetry)
    return learner


def load_settings(name: str, task: Task, overrides: Mapping[str, Any]) -> Settings:
    """Return the settings of algorithm `name` for `task`.

    In increasing precedence: the algorithm's defaults, the task's `training.settings` for all
    algorithms, its section for this algorithm, and `overrides`.
    """
    settings_type = get_algorithm(name).settings_type
    with error_context(task.source):
        document = _select_task_settings(name, task.config.training.settings)
        create_settings(settings_type, name, document, "training.settings")
    return apply_overrides(name, document, overrides)


def apply_overrides(name: str, document: Document, overrides: Mapping[str, Any]) -> Settings:
    """Apply `document`, then `overrides`, to the defaults of algorithm `name`, and validate."""
    with error_context(name):
        values = merge_overrides(document, flatten_document(dict(overrides)))
        return create_settings(get_algorithm(name).settings_type, name, values)


def get_setting_keys() -> list[str]:
    """Return the top-level keys that at least one algorithm has."""
    fields = (algorithm.settings_type.__struct_encode_fields__ for algorithm in ALGORITHMS.values())
    return list(dict.fromkeys(key for keys in fields for key in keys))


@cache
def get_dotted_keys(name: str) -> frozenset[str]:
    """Return every key of algorithm `name`: its sections, and the dotted keys inside them."""
    defaults = read_defaults(name)
    return frozenset([*defaults, *flatten_document(defaults)])


def _select_task_settings(name: str, section: Document) -> Document:
    """Return the part of `section` that applies to algorithm `name`, and validate the rest."""
    nested = merge_overrides({}, flatten_document(section))
    valid_keys = [*get_setting_keys(), *ALGORITHMS]
    for key, value in nested.items():
        if key not in valid_keys:
            with error_context("training.settings"):
                raise make_unknown_name_error("key", key, valid_keys)
        if key in ALGORITHMS:
            create_settings(ALGORITHMS[key].settings_type, key, value, f"training.settings.{key}")
    shared = {key: value for key, value in nested.items() if key in get_dotted_keys(name)}
    return merge_overrides(shared, flatten_document(nested.get(name) or {}))
