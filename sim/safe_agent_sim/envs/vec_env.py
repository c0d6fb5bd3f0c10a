"""The vectorized environment protocol, and its implementation for task files."""

from functools import cached_property
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.safety.fallback import compute_fallback_actions
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.common.stateful import State, Stateful
from safe_agent_sim.envs.observation_manager import ObservationManager
from safe_agent_sim.envs.simplification_search import PROBE_ENV_COUNT, select_simplification
from safe_agent_sim.envs.spec_builder import build_spec
from safe_agent_sim.envs.term_manager import TermManager
from safe_agent_sim.model.task import Task
from safe_agent_sim.physics.simplification import Simplification
from safe_agent_sim.scene.randomization import DelayBuffer, PushRandomizer, parse_range


class StepResult(NamedTuple):
    """The result of one control period, one row per env. Envs are not reset automatically."""

    observation: Floats
    """[num_envs, spec.state_size], float32."""
    reward: Floats
    costs: Floats
    """[num_envs, constraints], in the order of `spec.constraints`."""
    terminated: Mask
    truncated: Mask
    diverged: Mask
    """The simulation diverged. The row is invalid: the last observation, with zero reward."""
    succeeded: Mask
    """The task's success condition is true. Only an episode's last step counts."""
    excesses: Floats
    """[num_envs, constraints]: each cost's quantity minus its threshold; NaN if it has none."""
    harmless: Mask = np.zeros(1, bool)
    """Every termination that fired is declared harmless. The default broadcasts to all rows."""

    @property
    def done(self) -> Mask:
        return self.terminated | self.truncated | self.diverged

    @property
    def failed(self) -> Mask:
        """A hard limit or a termination ended the episode, neither in success nor harmlessly."""
        return self.terminated & ~(self.succeeded | self.harmless)


class VecEnv(Protocol):
    """A batch of `num_envs` envs of one task, stepped together."""

    @property
    def spec(self) -> Spec: ...

    @property
    def num_envs(self) -> int: ...

    @property
    def terms(self) -> TermManager | None:
        """The task's terms and their world, if this process simulates a task file."""

    def reset(self, reset_mask: Mask | None = None) -> Floats:
        """Reset the envs in `reset_mask`, by default all. Return the observations of all envs."""

    def step(self, actions: Floats) -> StepResult:
        """Apply `actions` [num_envs, actuators], in actuator units, for one control period."""

    def set_integrator(self, use_euler: bool) -> None:
        """Select the faster, less accurate Euler integrator if possible, or the model's own."""

    def set_fast_physics(self, enabled: bool) -> None:
        """Select the task's simplified physics, if it has any, or the full model."""

    def set_curriculum_progress(self, progress: float) -> None:
        """Start later episodes at the difficulty for this fraction of training. Initially 1."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


class TaskVecEnv(Stateful):
    """A `VecEnv` on `mujoco.batch`.

    Like the robot's guards, it clips and rate-limits commands, and terminates an episode that
    violates a hard limit.

    Args:
        task: The task to simulate.
        num_envs: Number of envs.
        seed: Seed of all randomization.
        threads: Physics threads; 0 uses every core. Results do not depend on it.
        limit_rates: Pass False under a real controller, whose fallback may exceed rate limits.
        with_metrics: Whether each step measures `metric_values`; see `MetricSource`.
    """

    STATE_KEYS: ClassVar = {
        "world": "world",
        "senses": "_observation_manager",
        "delay": "_action_delay",
        "pushes": "_pushes",
        "elapsed": "_elapsed_steps",
        "observation": "_observation",
        "previous_action": "_previous_action",
    }

    def __init__(
        self,
        task: Task,
        num_envs: int,
        seed: int = 0,
        threads: int = 0,
        limit_rates: bool = True,
        with_metrics: bool = False,
    ) -> None:
        self.num_envs = num_envs
        self._source = task.source
        self._limit_rates = limit_rates
        with error_context(task.source):
            self.terms = terms = TermManager.create(task, num_envs, seed, threads, with_metrics)
            self.metric_names = terms.metric_names
            self.world = world = terms.world
            self.spec = build_spec(task, terms.observations, terms.privileged)
            randomization = task.config.randomise
            self._observation_manager = ObservationManager(
                self.spec, terms.observations | terms.privileged, world, randomization
            )
            delays = parse_range(randomization.action_delay, "action_delay")
            self._action_delay = DelayBuffer(delays, num_envs, len(self.spec.actuators), world.rng)
            self._randomizes_dynamics = bool(world.dynamics.state_dict()) or delays[0] < delays[1]
            self._pushes = randomization.pushes and PushRandomizer(
                randomization.pushes, world.physics, world.rng
            )
        self._guards = Guards(self.spec)
        self._elapsed_steps = np.zeros(num_envs, np.int64)
        self._observation: Floats = np.zeros((num_envs, self.spec.state_size), np.float32)
        self._previous_action: Floats = np.zeros((num_envs, len(self.spec.actuators)))

    @property
    def metric_values(self) -> Floats:
        return self.terms.metric_values

    def reset(self, reset_mask: Mask | None = None) -> Floats:
        env_indices = np.arange(self.num_envs) if reset_mask is None else np.flatnonzero(reset_mask)
        if env_indices.size:
            world = self.world
            world.dynamics.resample(env_indices)
            world.physics.reset(env_indices)
            with error_context(self._source):
                world.arena.sample_layout(env_indices)
                world.goals.resample(env_indices)
            for reset_term in self.terms.resets:
                reset_term(env_indices)
            if world.terrain:
                world.terrain.resample(env_indices)
            world.physics.finalize_reset(env_indices)
            world.arena.sync_body_positions()
            self._elapsed_steps[env_indices] = 0
            self._observation = self._observation.copy()
            with np.errstate(all="ignore"):
                measurements = self._observation_manager.reset_measurements(env_indices)
                initial_actions = np.nan_to_num(
                    compute_fallback_actions(self.spec.fallback, self._guards, measurements)
                )
                self._observation[env_indices] = self._observation_manager.assemble_observations(
                    measurements, initial_actions, env_indices
                )
            self._previous_action[env_indices] = initial_actions
            self._action_delay.reset_envs(env_indices, initial_actions)
        return self._observation

    def set_integrator(self, use_euler: bool) -> None:
        self.world.physics.set_integrator(use_euler)

    def set_fast_physics(self, enabled: bool) -> None:
        self.world.physics.set_simplification(self.simplification if enabled else Simplification())

    def set_curriculum_progress(self, progress: float) -> None:
        if self.world.terrain:
            self.world.terrain.set_curriculum_progress(progress)

    @cached_property
    def simplification(self) -> Simplification:
        """The task's fast physics. It does not depend on this env's size, seed or state."""
        if not self._randomizes_dynamics:
            return Simplification()
        return select_simplification(TaskVecEnv(self.world.task, PROBE_ENV_COUNT, threads=1))

    @property
    def previous_action(self) -> Floats:
        """The last command [num_envs, actuators]; after a reset, the fallback's."""
        return self._previous_action

    def resample_dynamics(self, seed: int) -> None:
        """Resample all dynamics and action delays in mid-episode, without advancing `world.rng`."""
        generator, env_indices = self.world.rng.bit_generator, np.arange(self.num_envs)
        saved_state = generator.state
        generator.state = type(generator)(seed).state
        self.world.dynamics.resample(env_indices)
        self._action_delay.reset_envs(env_indices, self._previous_action)
        generator.state = saved_state

    def step(self, actions: Floats) -> StepResult:
        if np.shape(actions) != self._previous_action.shape:
            names = ", ".join(actuator.name for actuator in self.spec.actuators)
            raise UserError(
                f"expected actions of shape {self._previous_action.shape} for {names}, "
                f"got {np.shape(actions)}"
            )
        if self._limit_rates:
            actions = self._guards.limit_actions(actions, self._previous_action, self.spec.period)
        else:
            actions = self._guards.clip_actions(actions)
        self._previous_action = actions
        if self._pushes:
            self._pushes.step()
        controls = self.world.dynamics.shift_commands(self._action_delay.apply_delay(actions))
        diverged = self.world.physics.step(controls)
        self._elapsed_steps += 1
        # Diverged rows hold arbitrary values, and are replaced below.
        with np.errstate(all="ignore"):
            self.world.arena.sync_body_positions()
            if self.world.terrain:
                self.world.terrain.follow_robots()
            reward, cost, excess, terminated, succeeded, harmless = self.terms.compute_terms()
            self.world.arena.update_reached_objects()
            self.world.goals.resample_expired(self._elapsed_steps)
            measurements = self._observation_manager.step_measurements()
            observation = self._observation_manager.assemble_observations(measurements, actions)
            diverged |= ~np.isfinite(observation.sum(axis=1) + reward + cost.sum(axis=1))
        if self.spec.hard_limits:
            beyond_limits = self._guards.find_hard_limit_violations(observation).any(axis=1)
            terminated |= beyond_limits
            harmless &= ~beyond_limits
        if diverged.any():
            observation[diverged] = self._observation[diverged]
            reward[diverged] = cost[diverged] = 0
            excess[diverged] = np.nan
            terminated &= ~diverged
            succeeded &= ~diverged
            harmless &= ~diverged
        self._observation = observation
        truncated = self._elapsed_steps >= self.spec.episode_steps
        flags = terminated, truncated, diverged, succeeded
        return StepResult(observation, reward, cost, *flags, excess, harmless)
