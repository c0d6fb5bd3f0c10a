"""Domain randomization: dynamics parameters, external pushes and delays, sampled per episode."""

from functools import partial
from typing import ClassVar

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_deploy.core.errors import error_context
from safe_agent_sim.common.schema import PushConfig
from safe_agent_sim.common.stateful import State, Stateful
from safe_agent_sim.model.control_laws import get_gain_exponents, read_pid_plugin_config
from safe_agent_sim.model.plugins import replace_pid_plugins
from safe_agent_sim.model.task import Task
from safe_agent_sim.model.transmissions import (
    get_actuator_dofs,
    get_joint_coefficients,
    get_tendon_dofs,
)
from safe_agent_sim.physics.cpu_backend import Physics
from safe_agent_sim.scene.dynamics_parameters import build_parameters, parse_range

__all__ = ["DelayBuffer", "DynamicsRandomizer", "PushRandomizer", "parse_range"]

_INERTIAL_PARAMETERS = {"mass", "armature", "centre_of_mass", "payload"}
"""The parameters that the constants of `mj_setConst` depend on."""


class DynamicsRandomizer:
    """Samples the dynamics parameters of each episode, and writes them to the env's model."""

    def __init__(self, task: Task, physics: Physics, rng: np.random.Generator) -> None:
        self._physics = physics
        self._rng = rng
        model = physics.model
        self.parameters = build_parameters(task)
        self.samples = {
            key: np.full((physics.num_envs, parameter.size), parameter.nominal)
            for key, parameter in self.parameters.items()
        }
        """The live values [num_envs, size] of each parameter."""
        self._randomized = {
            key: parameter for key, parameter in self.parameters.items() if parameter.is_randomized
        }
        if "gains" in self._randomized and any(
            read_pid_plugin_config(model, actuator) for actuator in range(model.nactuator)
        ):
            physics.requested_modifiers["built-in pid"] = partial(replace_pid_plugins, model=model)
        if (shift := self._randomized.get("centre_of_mass")) and model.body_simple[shift.body]:
            name = physics.list_names("body")[shift.body]
            physics.requested_modifiers["full inertia"] = partial(_use_full_inertia, name)
        self._gain_exponents, self._bias_exponents = get_gain_exponents(model)
        # A tendon or an actuator shares the factor of a joint that it acts on.
        self._dofs = {
            "dof": np.arange(model.nv),
            "tendon": get_tendon_dofs(model),
            "actuator": get_actuator_dofs(model),
        }
        actuators = task.robot.actuators.values()
        self._control_columns = np.array([actuator.column for actuator in actuators])
        self._command_shifts = np.zeros((physics.num_envs, len(actuators)))
        self._commands_per_position = np.zeros((model.njnt, len(actuators)))
        for index, info in enumerate(actuators):
            if info.law.kind == "position":
                for joint, ratio in get_joint_coefficients(model, info.actuator).items():
                    self._commands_per_position[joint, index] = ratio * info.law.control_per_unit

    def resample(self, env_indices: Indices) -> None:
        """Sample new parameters for `env_indices` and write them to the model."""
        for key, parameter in self._randomized.items():
            self.samples[key][env_indices] = self._rng.uniform(
                parameter.low, parameter.high, (len(env_indices), parameter.size)
            )
        self._write_model(env_indices)

    def shift_commands(self, commands: Floats) -> Floats:
        """Return the controls that make each servo track `commands` as its encoder measures it."""
        return commands - self._command_shifts if "encoder_offset" in self._randomized else commands

    def state_dict(self) -> State:
        return {key: self.samples[key] for key in self._randomized}

    def load_state_dict(self, state: State) -> None:
        if any((state[key] != self.samples[key]).any() for key in self._randomized):
            for key in self._randomized:
                self.samples[key][...] = state[key]
            self._write_model(np.arange(self._physics.num_envs))

    def _write_model(self, env_indices: Indices) -> None:
        physics, model = self._physics, self._physics.model
        samples = {key: self.samples[key][env_indices] for key in self._randomized}

        def scale_field(field: str, factors: Floats) -> None:
            if (nominal := getattr(model, field)).any():
                multipliers = factors.reshape(
                    factors.shape + (1,) * (nominal.ndim + 1 - factors.ndim)
                )
                physics.get_model_field(field)[env_indices] = nominal * multipliers

        for key, values in samples.items():
            if key == "mass":
                scale_field("body_mass", values)
                scale_field("body_inertia", values)
                # A real controller compensates the nominal weight, not the sampled one.
                scale_field("body_gravcomp", 1 / values)
            elif key == "damping":
                for prefix, dofs in self._dofs.items():
                    scale_field(f"{prefix}_damping", values[:, dofs])
                    scale_field(f"{prefix}_dampingpoly", values[:, dofs])
            elif key == "armature":
                for prefix, dofs in self._dofs.items():
                    scale_field(f"{prefix}_armature", values[:, dofs])
            elif key == "friction":
                for field in ("geom_friction", "pair_friction", "dof_frictionloss"):
                    scale_field(field, values)
            elif key == "gains":
                scale_field("actuator_gainprm", values[..., None] ** self._gain_exponents)
                scale_field("actuator_biasprm", values[..., None] ** self._bias_exponents)
            elif key == "payload":
                self._add_payload(env_indices, values[:, 0])
            elif key == "centre_of_mass":
                body = self.parameters[key].body
                centers = physics.get_model_field("body_ipos")
                centers[env_indices, body] = model.body_ipos[body] + values
            else:
                self._shift_servo_zeros(env_indices, values)
        if _INERTIAL_PARAMETERS & samples.keys():
            physics.update_model_constants(env_indices)

    def _add_payload(self, env_indices: Indices, payloads: Floats) -> None:
        physics, body = self._physics, self.parameters["payload"].body
        nominal_mass = physics.model.body_mass[body]
        masses = nominal_mass * self.samples["mass"][env_indices, body] + payloads
        physics.get_model_field("body_mass")[env_indices, body] = masses
        if compensation := physics.model.body_gravcomp[body] * nominal_mass:
            physics.get_model_field("body_gravcomp")[env_indices, body] = compensation / masses

    def _shift_servo_zeros(self, env_indices: Indices, offsets: Floats) -> None:
        # Unlike a matrix product, this rounds identically for any number of `env_indices`.
        shifts = (offsets[..., None] * self._commands_per_position).sum(axis=1)
        self._command_shifts[env_indices] = shifts
        columns, physics = self._control_columns, self._physics
        ranges = physics.model.actuator_ctrlrange[columns] - shifts[..., None]
        physics.get_model_field("actuator_ctrlrange")[env_indices[:, None], columns] = ranges


def _use_full_inertia(body: str, mj_spec: mujoco.MjSpec) -> None:
    """MuJoCo compiles a diagonal mass matrix for a body whose center of mass is its origin."""
    mj_spec.body(body).simple = False


class PushRandomizer(Stateful):
    """Horizontal forces of random direction, up to `force` N, every `every` s on average."""

    STATE_KEYS: ClassVar = {"steps_left": "_steps_left"}

    def __init__(self, config: PushConfig, physics: Physics, rng: np.random.Generator) -> None:
        with error_context("randomise.pushes.body"):
            body = physics.find("body", config.body)
        self._forces = physics.get_state_field("xfrc_applied")[:, body, :2]
        self._rng = rng
        self._max_force = config.force
        self._probability = physics.period / config.every
        self._duration_steps = max(round(config.duration / physics.period), 1)
        self._steps_left = np.zeros(physics.num_envs, np.int64)

    def step(self) -> None:
        """Expire finished pushes and start new ones. Call it once per control period."""
        self._steps_left = np.maximum(self._steps_left - 1, 0)
        self._forces[self._steps_left == 0] = 0
        env_indices = np.flatnonzero(self._rng.random(len(self._forces)) < self._probability)
        magnitude, bearing = self._rng.uniform(
            0, [self._max_force, 2 * np.pi], (len(env_indices), 2)
        ).T
        self._forces[env_indices] = np.column_stack(
            [magnitude * np.cos(bearing), magnitude * np.sin(bearing)]
        )
        self._steps_left[env_indices] = self._duration_steps


class DelayBuffer(Stateful):
    """Delays each env's values by an integer number of steps, sampled from the range `steps`."""

    STATE_KEYS: ClassVar = {"past": "_history", "delays": "_delays"}

    def __init__(
        self, steps: tuple[float, float], num_envs: int, width: int, rng: np.random.Generator
    ) -> None:
        self._min_delay, self._max_delay = map(int, steps)
        self._rng = rng
        self._history = np.zeros((num_envs, self._max_delay + 1, width))
        self._delays = np.zeros(num_envs, np.int64)

    def reset_envs(self, env_indices: Indices, values: Floats) -> None:
        """Sample delays for `env_indices`, and fill their history with `values`."""
        if self._max_delay:
            self._history[env_indices] = values[:, None]
            self._delays[env_indices] = self._rng.integers(
                self._min_delay, self._max_delay + 1, len(env_indices)
            )

    def apply_delay(self, values: Floats) -> Floats:
        """Append `values` [num_envs, width], and return the delayed values."""
        if not self._max_delay:
            return values
        self._history = np.concatenate([values[:, None], self._history[:, :-1]], axis=1)
        return self._history[np.arange(len(values)), self._delays].astype(values.dtype)
