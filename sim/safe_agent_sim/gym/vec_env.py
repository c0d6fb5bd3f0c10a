"""A `VecEnv` of independent Gymnasium envs."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.common.stateful import State
from safe_agent_sim.envs.vec_env import StepResult
from safe_agent_sim.gym.env import TaskEnv
from safe_agent_sim.gym.global_rng import GlobalRngState, preserve_global_rng

Env = gymnasium.Env[Any, Any]
MakeEnv = Callable[..., Env]


class GymStepResult(NamedTuple):
    """One env's step, with its costs by name."""

    observation: Any
    reward: float
    costs: Mapping[str, Any]
    terminated: bool
    truncated: bool
    info: Mapping[str, Any]


class TerminationPolicy(NamedTuple):
    """How to classify an episode's last step from its `info`."""

    success_keys: tuple[str, ...]
    """The keys that can report success. The first that `info` has applies."""
    harmless_by_default: bool
    """Whether a termination is harmless when `info` has no `harmless` key."""

    def is_success(self, info: Mapping[str, Any]) -> bool:
        """Return whether `info` reports success."""
        return _read_flag(info, self.success_keys, default=False)

    def is_harmless(self, info: Mapping[str, Any]) -> bool:
        """Return whether a termination with `info` does not count as a failure."""
        return _read_flag(info, ("harmless",), self.harmless_by_default)


def step_env(env: Env, action: Floats) -> GymStepResult:
    """Step `env`, which returns Gymnasium's five values or Safety-Gymnasium's six."""
    space = env.action_space
    values: tuple[Any, ...] = env.step(action.astype(space.dtype).reshape(space.shape or ()))
    if len(values) == 6:
        observation, reward, cost, terminated, truncated, info = values
    elif len(values) == 5:
        observation, reward, terminated, truncated, info = values
        if "cost" not in info:
            raise UserError(
                'a step reported no cost: it must set info["cost"] or return six values'
            )
        # A task's env reports the sum as `cost`, for libraries that know one cost only.
        cost = (
            info["costs"] if isinstance(getattr(env, "unwrapped", env), TaskEnv) else info["cost"]
        )
    else:
        raise UserError(f"a step must return five or six values, got {len(values)}")
    costs = cost if isinstance(cost, Mapping) else {"cost": cost}
    flags, info = (bool(terminated), bool(truncated)), info if isinstance(info, Mapping) else {}
    return GymStepResult(observation, _to_float(reward, "reward"), costs, *flags, info)


class GymVecEnv:
    """Steps `num_envs` envs from `make_env` in sequence.

    An env's state cannot be read, so `state_dict` holds each episode's seed and actions. Loading
    replays them, which is exact for an env that its seed determines. The seed also determines the
    env's draws from `np.random` and `random`.
    """

    terms = None

    def __init__(
        self,
        make_env: MakeEnv,
        spec: Spec,
        num_envs: int,
        seed: int,
        terminations: TerminationPolicy,
    ) -> None:
        self.spec, self.num_envs = spec, num_envs
        self._make_env, self._terminations = make_env, terminations
        self._envs: list[Env] = []
        weakref.finalize(self, _close_envs, self._envs)
        self._create_envs(seed)
        self._guards = Guards(spec)
        self._rng = np.random.default_rng(seed)
        self._observation: Floats = np.zeros((num_envs, spec.state_size), np.float32)

    def reset(self, reset_mask: Mask | None = None) -> Floats:
        self._observation = self._observation.copy()
        env_indices = np.arange(self.num_envs) if reset_mask is None else np.flatnonzero(reset_mask)
        with error_context(self.spec.task), preserve_global_rng():
            for env_index in env_indices.tolist():
                self._reset_env(env_index, int(self._rng.integers(2**31)))
        return self._observation

    def step(self, actions: Floats) -> StepResult:
        if np.shape(actions) != (shape := (self.num_envs, len(self.spec.actuators))):
            raise UserError(f"expected actions of shape {shape}, got {np.shape(actions)}")
        self._observation = self._observation.copy()
        step = self._allocate_result()
        with error_context(self.spec.task), preserve_global_rng():
            for env_index, action in enumerate(self._guards.clip_actions(actions)):
                self._step_env(env_index, action, step)
        return step

    def set_curriculum_progress(self, progress: float) -> None:
        """A Gymnasium env has no curriculum."""

    def set_fast_physics(self, enabled: bool) -> None:
        """Do nothing: a Gymnasium env owns its physics."""

    def set_integrator(self, use_euler: bool) -> None:
        """Do nothing: a Gymnasium env's integrator is not accessible."""

    def state_dict(self) -> State:
        action_size = len(self.spec.actuators)
        return {
            "rng": self._rng.bit_generator.state,
            "constructor_seed": self._constructor_seed,
            "seeds": list(self._seeds),
            "actions": [
                np.array(actions, float).reshape(-1, action_size) for actions in self._action_logs
            ],
        }

    def load_state_dict(self, state: State) -> None:
        if state.get("constructor_seed", self._constructor_seed) != self._constructor_seed:
            self._create_envs(state["constructor_seed"])
        self._rng.bit_generator.state = state["rng"]
        self._observation = self._observation.copy()
        ignored = self._allocate_result()
        episodes = zip(state["seeds"], state["actions"], self.state_dict()["actions"], strict=True)
        with error_context(self.spec.task), preserve_global_rng():
            for env_index, (seed, actions, current_actions) in enumerate(episodes):
                if seed is not None and not (
                    seed == self._seeds[env_index] and np.array_equal(actions, current_actions)
                ):
                    self._reset_env(env_index, seed)
                    for action in actions:
                        self._step_env(env_index, action, ignored)

    def _create_envs(self, seed: int) -> None:
        """Replace every env. `seed` determines what the constructors draw globally."""
        _close_envs(self._envs)
        self._envs.clear()
        self._constructor_seed = int(seed)
        env_seeds = np.random.SeedSequence(seed).spawn(1)[0].generate_state(self.num_envs)
        self._rng_states = [GlobalRngState(env_seed) for env_seed in env_seeds.tolist()]
        with preserve_global_rng():
            for rng_state in self._rng_states:
                with rng_state:
                    self._envs.append(self._make_env())
        if len({id(getattr(env, "unwrapped", env)) for env in self._envs}) < self.num_envs:
            raise UserError(f"{self.spec.task}: the function must make a new env each time")
        self._seeds: list[int | None] = [None] * self.num_envs
        self._action_logs: list[list[Floats]] = [[] for _ in range(self.num_envs)]
        self._done_mask = np.ones(self.num_envs, bool)

    def _allocate_result(self) -> StepResult:
        terminated, truncated, diverged, succeeded, harmless = np.zeros((5, self.num_envs), bool)
        costs = np.zeros((self.num_envs, len(self.spec.constraints)))
        reward = np.zeros(self.num_envs)
        flags = terminated, truncated, diverged, succeeded
        return StepResult(
            self._observation, reward, costs, *flags, np.full_like(costs, np.nan), harmless
        )

    def _reset_env(self, env_index: int, seed: int) -> None:
        self._rng_states[env_index].set_seed(seed)
        with self._rng_states[env_index]:
            observation = self._flatten_observation(
                env_index, self._envs[env_index].reset(seed=seed)[0]
            )
        if not np.isfinite(observation).all():
            raise UserError("reset() returned an observation that is not finite")
        self._observation[env_index] = observation
        self._seeds[env_index], self._action_logs[env_index] = seed, []
        self._done_mask[env_index] = False

    def _step_env(self, env_index: int, action: Floats, step: StepResult) -> None:
        """Fill in row `env_index` of `step`. An env is never stepped past its episode's end."""
        if self._done_mask[env_index]:
            step.truncated[env_index] = True
            return
        with self._rng_states[env_index]:
            result = step_env(self._envs[env_index], action)
        self._action_logs[env_index].append(action)
        observation = self._flatten_observation(env_index, result.observation)
        if not (math.isfinite(result.reward) and np.isfinite(observation).all()):
            step.diverged[env_index] = self._done_mask[env_index] = True
            return
        step.observation[env_index], step.reward[env_index] = observation, result.reward
        step.costs[env_index] = [
            _read_cost(result.costs, constraint.name) for constraint in self.spec.constraints
        ]
        truncated = result.truncated or len(self._action_logs[env_index]) >= self.spec.episode_steps
        step.terminated[env_index], step.truncated[env_index] = result.terminated, truncated
        if result.terminated or truncated:
            self._done_mask[env_index] = True
            step.succeeded[env_index] = self._terminations.is_success(result.info)
        if result.terminated:
            step.harmless[env_index] = self._terminations.is_harmless(result.info)

    def _flatten_observation(self, env_index: int, observation: Any) -> Floats:
        space = self._envs[env_index].observation_space
        flat = np.asarray(spaces.flatten(space, observation), np.float32)
        if flat.shape != self._observation.shape[1:]:
            raise UserError(f"an observation has {flat.size} values, and the space is {space}")
        return flat


def _read_cost(costs: Mapping[str, Any], name: str) -> float:
    if name not in costs:
        raise UserError(f"a step omitted the cost {name!r}; report 0 when there is none")
    cost = _to_float(costs[name], f"cost {name!r}")
    if not 0 <= cost < math.inf:
        raise UserError(f"the cost {name!r} must be finite and at least 0, got {cost}")
    return cost


def _read_flag(info: Mapping[str, Any], keys: tuple[str, ...], default: bool) -> bool:
    """The value of the first of `keys` in `info`. NaN is false, and None counts as absent."""
    for key in keys:
        if info.get(key) is not None:
            return _to_float(info[key], f"flag info[{key!r}]") > 0
    return default


def _to_float(value: Any, description: str) -> float:
    try:
        return float(value.item() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError):
        raise UserError(f"the {description} must be one number, got {value!r:.60}") from None


def _close_envs(envs: list[Env]) -> None:
    for env in envs:
        env.close()
