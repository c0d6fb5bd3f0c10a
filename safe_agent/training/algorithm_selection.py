"""The algorithm of a new run for which the user names none."""

from collections.abc import Iterable
from typing import NamedTuple

from safe_agent.algorithms.registry import get_algorithm, get_dotted_keys
from safe_agent_deploy.core.config_io import flatten_document
from safe_agent_sim.model.default_algorithm import DEFAULT_ALGORITHMS, classify_robot
from safe_agent_sim.tasks.env_factory import EnvFactory

_GENERAL_ALGORITHM = "pdo-ppo"
"""It supports every constraint kind, and was the default of every task in earlier releases."""


class AlgorithmChoice(NamedTuple):
    """An algorithm's name, and why it was selected. `reason` is empty if the task names it."""

    name: str
    reason: str = ""


def select_algorithm(env_factory: EnvFactory, override_keys: Iterable[str]) -> AlgorithmChoice:
    """Return the task's `training.algo`, or else the default for its kind of robot.

    Args:
        env_factory: The task.
        override_keys: The dotted keys of the settings that the user gave besides the task's.
    """
    defaults = env_factory.training_defaults
    if isinstance(defaults.algo, str):
        return AlgorithmChoice(defaults.algo)
    if env_factory.task is None:
        return AlgorithmChoice(_GENERAL_ALGORITHM, "the default for a Gymnasium env")
    kind = classify_robot(env_factory.task.model)
    name = DEFAULT_ALGORITHMS[kind]
    for constraint in env_factory.task.config.constraints.values():
        if constraint.kind in get_algorithm(name).unsupported_kinds:
            reason = f"since {name} cannot train a {constraint.kind} constraint"
            return AlgorithmChoice(_GENERAL_ALGORITHM, reason)
    general_keys = get_dotted_keys(_GENERAL_ALGORITHM) - get_dotted_keys(name)
    for key in [*override_keys, *flatten_document(defaults.settings)]:
        if key in general_keys:
            return AlgorithmChoice(_GENERAL_ALGORITHM, f"since {name} lacks the setting {key}")
    return AlgorithmChoice(name, f"the default for a {kind} robot")
