"""Assembles observations from sensor measurements, observation history and privileged values."""

from collections.abc import Mapping

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_deploy.core.errors import error_context
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.safety.observation_history import ObservationHistory
from safe_agent_sim.common.schema import RandomizationConfig
from safe_agent_sim.common.stateful import State
from safe_agent_sim.common.term_types import Observation, TermFunction
from safe_agent_sim.model.naming import require_known_names
from safe_agent_sim.scene.randomization import DelayBuffer, parse_range
from safe_agent_sim.scene.world import World


class ObservationManager:
    """Applies encoder offsets, noise and delay to measurements. Privileged values are exact."""

    def __init__(
        self,
        spec: Spec,
        terms: Mapping[str, Observation],
        world: World,
        config: RandomizationConfig,
    ) -> None:
        channel_sizes = {channel.name: len(channel.labels) for channel in spec.channels}
        self._measurement_terms = [
            _add_encoder_offsets(world, name, terms[name]) for name in channel_sizes
        ]
        self._privileged_terms = [terms[channel.name].read for channel in spec.privileged]
        self._rng = world.rng
        with error_context("randomise.noise"):
            require_known_names("channel", config.noise, channel_sizes)
        noise_std = np.repeat(
            [config.noise.get(name, 0.0) for name in channel_sizes], [*channel_sizes.values()]
        )
        self._noise_std = noise_std.astype(np.float32) if noise_std.any() else None
        num_envs = world.physics.num_envs
        delays = parse_range(config.sensor_delay, "sensor_delay")
        self._delay = DelayBuffer(delays, num_envs, len(noise_std), world.rng)
        self._history = ObservationHistory(spec, num_envs)

    def reset_measurements(self, env_indices: Indices) -> Floats:
        """Reset the delay and history of `env_indices`, and return their first measurements."""
        measurements = self._read_measurements()[env_indices]
        self._delay.reset_envs(env_indices, measurements)
        self._history.restart(env_indices)
        return self._add_noise(measurements)

    def step_measurements(self) -> Floats:
        """Return delayed, noisy measurements [num_envs, labels]. Call it once per step."""
        return self._add_noise(self._delay.apply_delay(self._read_measurements()))

    def assemble_observations(
        self,
        measurements: Floats,
        applied_actions: Floats,
        env_indices: Indices | slice = slice(None),
    ) -> Floats:
        """Append the history and privileged values, giving [len(env_indices), state_size]."""
        inputs = self._history.build_inputs(measurements, applied_actions, env_indices)
        if not self._privileged_terms:
            return inputs
        privileged = [read()[env_indices] for read in self._privileged_terms]
        return np.concatenate([inputs, *privileged], axis=1, dtype=np.float32)

    def state_dict(self) -> State:
        return {
            "delay": self._delay.state_dict(),
            "past": self._history.readings,
            "clock_steps": self._history.clock_steps,
        }

    def load_state_dict(self, state: State) -> None:
        self._delay.load_state_dict(state["delay"])
        self._history.readings[...] = state["past"]
        self._history.clock_steps[...] = state.get("clock_steps", 0)

    def _read_measurements(self) -> Floats:
        return np.concatenate(
            [read() for read in self._measurement_terms], axis=1, dtype=np.float32
        )

    def _add_noise(self, measurements: Floats) -> Floats:
        if self._noise_std is None:
            return measurements
        return measurements + self._noise_std * self._rng.standard_normal(
            measurements.shape, np.float32
        )


def _add_encoder_offsets(world: World, channel: str, term: Observation) -> TermFunction:
    """Return `term.read`, plus the encoder offsets if the channel holds joint positions."""
    physics, dynamics = world.physics, world.dynamics
    entry = world.task.config.observations[channel]
    if not dynamics.parameters["encoder_offset"].is_randomized:
        return term.read
    joint_names = physics.list_names("joint")
    if entry["term"] == "joint_position":
        measured_joints = term.labels
    elif entry["term"] == "sensor":
        sensor = physics.model.sensor(physics.find("sensor", entry["name"]))
        if sensor.type[0] != mujoco.mjtSensor.mjSENS_JOINTPOS:
            return term.read
        measured_joints = [joint_names[sensor.objid[0]]]
    else:
        return term.read
    selection = np.equal.outer(joint_names, measured_joints).astype(float)
    return lambda: term.read() + dynamics.samples["encoder_offset"] @ selection
