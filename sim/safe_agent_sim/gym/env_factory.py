"""The factory of a Gymnasium env, which derives a spec from the env and the user's limits."""

import difflib
import importlib
import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import gymnasium
import msgspec
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from msgspec import Meta, field
from msgspec.structs import replace

from safe_agent_deploy.core.config_io import Document, convert, flatten_document, merge_overrides
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_deploy.core.spec import (
    Actuator,
    Channel,
    Constraint,
    FallbackSpec,
    Record,
    Spec,
    Timing,
)
from safe_agent_sim.common.schema import ConstraintConfig, Positive, TaskTrainingConfig
from safe_agent_sim.envs.spec_builder import build_constraint
from safe_agent_sim.envs.vec_env import VecEnv
from safe_agent_sim.gym.env import TaskEnv
from safe_agent_sim.gym.global_rng import GlobalRngState, preserve_global_rng
from safe_agent_sim.gym.task_spec import inherit_task_actuators
from safe_agent_sim.gym.vec_env import Env, GymVecEnv, MakeEnv, TerminationPolicy, step_env
from safe_agent_sim.model.task import GYM_PREFIX

_FUNCTION_PREFIX = "python:"
MAX_OBSERVATION_SIZE = 4096
_DEFAULT_PERIOD = 0.02
_DEFAULT_SUCCESS_KEYS = ("is_success", "success")
_OPTIONAL_KEYS = ("success_key", "harmless_terminations", "apply_step")


class GymConfig(Record, frozen=True, kw_only=True):
    """The keys of a task file that a Gymnasium env does not supply."""

    version: Literal[1] = 1
    env: str
    """`gym:ID`, `gym:MODULE:ID`, or `python:NAME` for a function, which is only a label."""
    arguments: dict[str, Any] = field(default_factory=dict)
    period: Positive | None = None
    episode_steps: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    constraints: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """As in a task file, without `cost`. None leaves a cost unconstrained."""
    fallback: list[float] | None = None
    success_key: Annotated[str, Meta(min_length=1)] | None = None
    """The key of `info` that reports success, in place of `is_success` or `success`."""
    harmless_terminations: bool = False
    """Whether a termination is harmless when `info` has no `harmless` key."""
    apply_step: bool = False
    """Whether a `SafeAgent/...` env applies its task's `step`. A newly named env sets it.

    The first release stored no such key, and trained policies with absolute commands.
    """

    @property
    def termination_policy(self) -> TerminationPolicy:
        success_keys = (self.success_key,) if self.success_key else _DEFAULT_SUCCESS_KEYS
        return TerminationPolicy(success_keys, self.harmless_terminations)

    @classmethod
    def from_document(cls, document: Document, source: str) -> Self:
        """Parse `document`, naming `source` in errors."""
        with error_context(source):
            return convert(document, cls)

    def get_inheritable_keys(self) -> Document:
        """Return the keys that are safe to take from an untrusted document."""
        keys = ("period", "episode_steps", "constraints", "fallback", *_OPTIONAL_KEYS)
        return {key: getattr(self, key) for key in keys}

    def get_cli_options(self) -> list[str]:
        """Return the command-line options that select this env and its arguments."""
        changes = flatten_document(self.arguments, "arguments.").items()
        set_options = [
            f"--set={key}={msgspec.json.encode(value).decode()}" for key, value in changes
        ]
        return ["--task", self.env, *set_options]

    def get_block_reason(self) -> str | None:
        """Return why a stored config must not be loaded implicitly, or None."""
        if not self.env.startswith(GYM_PREFIX):
            return f"is an env made by a function ({self.env}); pass that function as `task`"
        if ":" in self.env.removeprefix(GYM_PREFIX) or self.arguments:
            return f"names code to run; if you trust it, pass {shlex.join(self.get_cli_options())}"
        return None


class GymEnvFactory:
    """The `EnvFactory` of a Gymnasium env. It steps one probe env to derive the spec."""

    task = None
    training_defaults = TaskTrainingConfig()

    def __init__(
        self,
        env: str | os.PathLike[str] | MakeEnv,
        document: Document,
        overrides: Mapping[str, Any] | None,
    ) -> None:
        label = getattr(env, "__qualname__", type(env).__name__)
        self.source = _FUNCTION_PREFIX + label if callable(env) else str(env)
        # A fixed seed, so that every process imports the same module and derives the same spec.
        with error_context(self.source), preserve_global_rng(), GlobalRngState(seed=0):
            if "env" in (overrides or {}):
                raise UserError("cannot set env; name the env as the task")
            document = merge_overrides(document | {"env": self.source}, overrides or {})
            self.config = convert(document, GymConfig)
            env_spec: EnvSpec | None = None
            if not callable(env):
                env_spec = _find_env_spec(self.source)
                env = partial(_make_registered_env, env_spec)
            self._make_env: MakeEnv = env
            with closing(_create_probe_env(self._create_single_env)) as probe:
                env_spec = env_spec or getattr(probe, "spec", None)
                self.spec = _build_spec(probe, self.config, env_spec)
        if not any(actuator.reach for actuator in self.spec.actuators):
            self.config = replace(self.config, apply_step=False)

    def create_env(
        self, num_envs: int, seed: int = 0, threads: int = 0, limit_rates: bool = True
    ) -> VecEnv:
        """Ignores `threads` and `limit_rates`: envs step on one thread, without rate limits."""
        return GymVecEnv(
            self._create_single_env, self.spec, num_envs, seed, self.config.termination_policy
        )

    def to_document(self, relative_to: Path | None = None) -> Document:
        document: Document = msgspec.to_builtins(self.config)
        # Unset keys are omitted, because stored runs and sweeps are compared by their documents.
        return {key: value for key, value in document.items() if value or key not in _OPTIONAL_KEYS}

    def copy_files(self, directory: Path, subdirectory: str) -> Document:
        return self.to_document()

    def compute_digests(self) -> dict[str, str]:
        return {}

    def estimate_physics_bytes(self) -> int:
        return 0

    def find_symmetry(self) -> None:
        return None

    def remove_sensor_noise(self) -> Self:
        return self

    def enable_metrics(self) -> Self:
        return self

    def _create_single_env(self) -> Env:
        env: Env = self._make_env(**self.config.arguments)
        if isinstance(task_env := getattr(env, "unwrapped", env), TaskEnv):
            task_env.apply_step = self.config.apply_step
        return env


def _find_env_spec(name: str) -> EnvSpec:
    module, _, env_id = name.removeprefix(GYM_PREFIX).rpartition(":")
    if module:
        # An installed command does not look in the working directory, where such a module may be.
        sys.path.append(str(Path.cwd()))
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:
            raise UserError(f"cannot import {module}: {error}") from None
    if env_id not in gymnasium.registry:
        matches = difflib.get_close_matches(env_id, gymnasium.registry, n=1)
        hint = f" (did you mean {matches[0]!r}?)" if matches else ""
        raise UserError(
            f"unknown env {env_id!r}{hint}; gym:MODULE:ID imports the module that registers one"
        )
    return gymnasium.registry[env_id]


def _make_registered_env(env_spec: EnvSpec, **arguments: Any) -> Env:
    # Gymnasium's checker and time limit both fail on a step of six values.
    return gymnasium.make(env_spec, max_episode_steps=-1, disable_env_checker=True, **arguments)


def _create_probe_env(make_env: MakeEnv) -> Env:
    try:
        env = make_env()
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        raise UserError(f"cannot make the env: {str(error).partition(' was raised')[0]}") from error
    if not all(hasattr(env, name) for name in ("step", "action_space", "observation_space")):
        raise UserError(f"expected one Gymnasium env, got {type(env).__name__}")
    return env


def _build_spec(env: Env, config: GymConfig, env_spec: EnvSpec | None) -> Spec:
    actuators = _build_actuators(env.action_space)
    channels = _build_channels(env.observation_space)
    fallback_action = config.fallback or [
        min(max(0.0, actuator.low), actuator.high) for actuator in actuators
    ]
    if len(fallback_action) != len(actuators) or not all(
        actuator.low <= value <= actuator.high
        for value, actuator in zip(fallback_action, actuators, strict=True)
    ):
        raise UserError(f"fallback: expected {len(actuators)} values within {env.action_space}")
    env.reset(seed=0)
    result = step_env(env, np.array(fallback_action))
    constraints = _build_constraints(config, list(result.costs))
    reports_success = any(key in result.info for key in config.termination_policy.success_keys)
    unwrapped = getattr(env, "unwrapped", env)
    registered_steps = env_spec and env_spec.max_episode_steps
    episode_steps = (
        config.episode_steps or registered_steps or getattr(unwrapped, "max_episode_steps", None)
    )
    if not episode_steps:
        raise UserError("the env declares no time limit; give one, as in --set episode_steps=1000")
    period = config.period or float(getattr(unwrapped, "dt", _DEFAULT_PERIOD))
    spec = Spec(
        task=config.env,
        period=period,
        episode_steps=episode_steps,
        channels=channels,
        actuators=actuators,
        constraints=constraints,
        hard_limits=(),
        fallback=FallbackSpec(
            "constant" if any(fallback_action) else "zero", tuple(fallback_action)
        ),
        timing=Timing(2 * period, max(0.5, 5 * period), max_faults=3),
        has_success=reports_success or config.success_key is not None,
    )
    return inherit_task_actuators(spec, env, has_explicit_fallback=bool(config.fallback))


def _build_actuators(space: spaces.Space[Any]) -> tuple[Actuator, ...]:
    if not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
        raise UserError(f"the actions must be continuous, a Box of floats; the env has {space}")
    if not (space.is_bounded() and (space.low < space.high).all()):
        raise UserError(f"each action needs finite bounds, low below high; the env has {space}")
    bounds = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True)
    return tuple(Actuator(f"action{index}", *bound) for index, bound in enumerate(bounds))


def _build_channels(space: spaces.Space[Any]) -> tuple[Channel, ...]:
    if not (space.is_np_flattenable and 1 <= spaces.flatdim(space) <= MAX_OBSERVATION_SIZE):
        raise UserError(
            f"an observation must hold 1 to {MAX_OBSERVATION_SIZE:,} numbers; the env has {space}"
        )
    parts = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
    return tuple(_build_space_channel(name, part) for name, part in parts.items())


def _build_space_channel(name: object, space: spaces.Space[Any]) -> Channel:
    """A channel with the structure that a controller needs to flatten a sample of `space`."""
    channel = Channel(str(name), tuple(map(str, range(spaces.flatdim(space)))), "")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        return replace(channel, parts=tuple(_build_space_channel(key, part) for key, part in items))
    if isinstance(space, spaces.Discrete):
        return replace(channel, categories=((int(space.start), int(space.n)),))
    if isinstance(space, spaces.MultiDiscrete):
        categories = zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)
        return replace(channel, shape=space.shape, categories=tuple(categories))
    if isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) > 1:
        return replace(channel, shape=space.shape)
    return channel


def _build_constraints(config: GymConfig, cost_names: list[str]) -> tuple[Constraint, ...]:
    for name, entry in config.constraints.items():
        if name not in cost_names:
            raise UserError(f"constraints: {make_unknown_name_error('cost', name, cost_names)}")
        if "cost" in (entry or {}):
            raise UserError(f"constraints.{name}: an env reports its own cost")
    if unlimited := [name for name in cost_names if name not in config.constraints]:
        options = " ".join(f"--set constraints.{name}.limit=25" for name in unlimited)
        raise UserError(f"each cost needs a limit on its total in an episode, as in {options}")
    return tuple(
        build_constraint(
            name, convert(entry | {"cost": {}}, ConstraintConfig, f"constraints.{name}")
        )
        for name in cost_names
        if (entry := config.constraints[name]) is not None
    )
