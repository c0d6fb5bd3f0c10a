"""Builds a task's terms on a `World`, and evaluates them on each step."""

import re
from functools import partial
from types import ModuleType
from typing import Any, Self

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.config_io import convert
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.schema import TermConfig
from safe_agent_sim.common.term_loader import build_term
from safe_agent_sim.common.term_types import Breach, Observation, TermFunction
from safe_agent_sim.envs.step_metrics import list_metric_names
from safe_agent_sim.model.task import Task
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms import (
    collisions,
    contacts,
    costs,
    locomotion,
    metrics,
    navigation,
    observations,
    range_sensors,
    reaching,
    resets,
    rewards,
    terminations,
)
from safe_agent_sim.terms.custom import TermKind, load_custom_term

TERM_MODULES: dict[TermKind, list[ModuleType]] = {
    "observation": [observations, range_sensors],
    "reward": [rewards, locomotion, navigation, reaching],
    "cost": [costs, contacts, collisions],
    "condition": [terminations, costs, contacts, collisions],
    "reset": [resets],
}
TERM_MODULES["metric"] = [metrics, *TERM_MODULES["reward"], *TERM_MODULES["cost"]]
_METRIC_NAME = re.compile(r"[\w-]{1,64}")


class TermManager:
    """The observation, reward, cost, termination and reset terms of a task.

    The metric terms are built only `with_metrics`, since even building one can slow the physics.
    """

    def __init__(self, world: World, with_metrics: bool = False) -> None:
        self.world, config = world, world.task.config
        self.observations: dict[str, Observation] = {}
        self.privileged: dict[str, Observation] = {}
        for name, entry in config.observations.items():
            key = f"observations.{name}"
            term: Observation = self._build_term("observation", entry, key, "privileged")
            is_privileged = convert(entry.get("privileged", False), bool, f"{key}.privileged")
            if is_privileged and term.recalls:
                raise UserError(f"{key}: a history term cannot be privileged")
            if is_privileged and term.clock:
                raise UserError(f"{key}: a gait clock cannot be privileged")
            (self.privileged if is_privileged else self.observations)[name] = term
        if not config.rewards:
            raise UserError("rewards: give at least one term")
        self.rewards: dict[str, tuple[float, TermFunction]] = {
            name: (
                convert(entry.get("weight", 1.0), float, f"rewards.{name}.weight"),
                self._build_term("reward", entry, f"rewards.{name}", "weight"),
            )
            for name, entry in config.rewards.items()
        }
        self._costs: list[TermFunction] = [
            self._build_term("cost", entry.cost, f"constraints.{name}.cost")
            for name, entry in config.constraints.items()
        ]
        self._terminations: dict[str, TermFunction] = {
            name: self._build_term("condition", entry, f"terminations.{name}", "harmless")
            for name, entry in config.terminations.items()
        }
        self._harmless_names = {
            name
            for name, entry in config.terminations.items()
            if convert(entry.get("harmless", False), bool, f"terminations.{name}.harmless")
        }
        self.reward_terms: dict[str, Floats] = {}
        self.termination_terms: dict[str, Mask] = {}
        """Each weighted reward term and each termination [num_envs] of the last step."""
        self._success: TermFunction | None = None
        if config.success is not None:
            self._success = self._build_term("condition", config.success, "success")
        self.resets: list[resets.ResetFunction] = [
            self._build_term("reset", entry, f"reset.{name}")
            for name, entry in config.reset.items()
        ]
        entries = (config.metrics or {}) if with_metrics else {}
        self._metrics = [self._build_metric(name, entry) for name, entry in entries.items()]
        self.metric_names = list_metric_names(world.task) if with_metrics else []
        self.metric_values: Floats = np.zeros((world.physics.num_envs, len(self.metric_names)))
        """The values of the last step, [num_envs, len(metric_names)]."""

    @classmethod
    def create(
        cls, task: Task, num_envs: int, seed: int, threads: int, with_metrics: bool = False
    ) -> Self:
        """Build the terms, and rebuild them on an extended model if they request sensors."""
        terms = cls(World(task, task.model, num_envs, seed, threads), with_metrics)
        if not terms.world.requested_modifiers:
            return terms
        model = task.robot.compile_with(terms.world.requested_modifiers)
        return cls(World(task, model, num_envs, seed, threads), with_metrics)

    def compute_terms(self) -> tuple[Floats, Floats, Floats, Mask, Mask, Mask]:
        """Return reward, costs, excesses, terminated, succeeded and harmless; see `StepResult`."""
        num_envs = self.world.physics.num_envs
        reward = np.zeros(num_envs)
        for name, (weight, read) in self.rewards.items():
            self.reward_terms[name] = weight * read()
            reward += self.reward_terms[name]
        if self.metric_names:
            self.metric_values = np.column_stack(
                [*(read() for read in self._metrics), *self.reward_terms.values()]
            )
        cost = np.empty((num_envs, len(self._costs)))
        excess = np.full_like(cost, np.nan)
        for column, read in enumerate(self._costs):
            if isinstance(read, Breach):
                excess[:, column] = read.excess()
                cost[:, column] = read.compute_cost(excess[:, column])
            else:
                cost[:, column] = read()
        terminated, failed = np.zeros(num_envs, bool), np.zeros(num_envs, bool)
        for name, is_terminal in self._terminations.items():
            self.termination_terms[name] = is_terminal() > 0
            terminated |= self.termination_terms[name]
            if name not in self._harmless_names:
                failed |= self.termination_terms[name]
        succeeded = self._success() > 0 if self._success else np.zeros(num_envs, bool)
        return reward, cost, excess, terminated, succeeded, terminated ^ failed

    def _build_metric(self, name: str, entry: TermConfig) -> TermFunction:
        if not _METRIC_NAME.fullmatch(name):
            raise UserError(f"metrics: {name!r} must be 1 to 64 letters, digits, `_` or `-`")
        term: TermFunction = self._build_term("metric", entry, f"metrics.{name}")
        return term

    def _build_term(self, kind: TermKind, entry: TermConfig, key: str, *shared_keys: str) -> Any:
        load = partial(load_custom_term, self.world.task.directory, kind, key)
        return build_term(TERM_MODULES[kind], self.world, entry, key, shared_keys, load)
