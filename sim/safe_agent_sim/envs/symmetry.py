"""A task's left-right symmetry, found by stepping random states and their mirror images.

Columns are matched by their values, so terms need no declarations, and Python terms work too.
"""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import Channel, Spec
from safe_agent_sim.common.name_patterns import expand_mapping
from safe_agent_sim.common.schema import RandomizationConfig, TerrainConfig
from safe_agent_sim.common.signed_permutation import (
    SignedPermutation,
    compute_mirror_errors,
    find_mismatched_columns,
    match_columns,
)
from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.model.builder import build_robot_model
from safe_agent_sim.model.mirror import (
    REFLECTION,
    ModelMirror,
    find_model_mirror,
    is_mirrored_range,
    sample_commands,
)
from safe_agent_sim.model.task import Task

MAX_COLUMNS = 4096
"""Matching takes memory quadratic in the number of observed values."""
_SAMPLE_COUNT = 128
_MAX_LISTED_CHANGES = 32
_OBSERVATION_TOLERANCE, _SIGNAL_TOLERANCE = 0.35, 0.5
"""See `compute_mirror_errors`. They allow for contacts, which amplify a model's asymmetries."""
_MIN_GOAL_IMPROVEMENT = 0.05
_GOAL_NOISE = 0.1
"""Makes a goal vary even where its range is a single value. A standing command stays zero."""


class Symmetry(NamedTuple):
    """How an observation and an action change when the robot and its goals are mirrored."""

    state: SignedPermutation
    """Of the policy's input, followed by the privileged values."""
    actions: SignedPermutation
    """Of the commands, and equally of the unit actions."""
    asymmetric_keys: tuple[str, ...] = ()
    """The privileged channels, constraints and terminations that rule out invariant critics."""

    def list_rows(self, spec: Spec) -> list[tuple[str, str]]:
        """Return a table of the values that the mirror changes, and the kind of the critics."""
        rows, start, labels = [], 0, spec.labels
        for channel in spec.channels:
            stop = start + len(channel.labels)
            names = [*labels[:start], *channel.labels, *labels[stop:]]
            rows.append((channel.name, _format_changes(self.state, names, range(start, stop))))
            start = stop
        names = [actuator.name for actuator in spec.actuators]
        rows.append(("commands", _format_changes(self.actions, names, range(len(names)))))
        keys = ", ".join(self.asymmetric_keys)
        return [*rows, ("critics", f"not invariant, because of {keys}" if keys else "invariant")]


class _Samples(NamedTuple):
    """The outcome of one step from each of the random states."""

    observations: Floats
    rewards: Floats
    """[rows, reward terms], weighted."""
    signals: Floats
    """[rows, constraints + 1]: each cost or its thresholded quantity, then the termination flag."""
    diverged: Mask

    def select_rows(self, rows: Mask) -> "_Samples":
        return _Samples._make(array[rows] for array in self)


def find_task_symmetry(task: Task) -> Symmetry:
    """Return the symmetry of `task`, whatever its `symmetry` key. The result is deterministic.

    Raises:
        UserError: The model, a goal, a reward or one of the policy's inputs is not symmetric.
    """
    if task.config.terrain:
        # Bumps have no mirror image. Random slopes give each point of a scan its own height.
        config = replace(task.config, terrain=TerrainConfig(slope=[0.0, 15.0]))
        robot = build_robot_model(task.model_path, config)
        task = dataclasses.replace(task, config=config, robot=robot)
    mirror = find_model_mirror(task.robot)
    _verify_rate_limits(task, mirror.actions)
    config = replace(task.config, randomise=RandomizationConfig())
    sampler = _MirrorSampler(dataclasses.replace(task, config=config), mirror)
    spec = sampler.spec
    if (column_count := len(spec.labels) + spec.state_size - spec.input_size) > MAX_COLUMNS:
        raise UserError(f"{column_count:,} observed values exceed the maximum of {MAX_COLUMNS:,}")
    original, mirrored = sampler.sample_pairs(_find_goal_signs(task, sampler))

    def match_channels(channels: Sequence[Channel], start: int) -> tuple[SignedPermutation, Mask]:
        names = [channel.name for channel in channels for _ in channel.labels]
        columns = slice(start, start + len(names))
        pair = original.observations[:, columns], mirrored.observations[:, columns]
        match = match_columns(*pair, _OBSERVATION_TOLERANCE, names)
        # Randomization is off here, so its per-body and per-joint factors look constant.
        is_unknown = match.is_constant & [start > 0 and names.count(name) > 1 for name in names]
        return match.permutation, match.is_unmatched | is_unknown

    measurements, is_unmatched = match_channels(spec.channels, 0)
    for index in np.flatnonzero(is_unmatched):
        raise UserError(
            f"the observation {spec.labels[index]} has no mirror image among the policy's "
            "observations"
        )
    if measurements.is_identity and mirror.actions.is_identity:
        raise UserError("the mirror changes no observation and no command, as in a planar robot")
    _verify_rewards(list(config.rewards), original.rewards, mirrored.rewards)
    blocks = [measurements, *_mirror_runtime_inputs(spec, measurements, mirror.actions)]
    keys = [*(f"constraints.{name}" for name in config.constraints), "terminations"]
    is_asymmetric = find_mismatched_columns(original.signals, mirrored.signals, _SIGNAL_TOLERANCE)
    if spec.privileged:
        privileged, is_unmatched = match_channels(spec.privileged, spec.input_size)
        blocks.append(privileged)
        keys += [f"observations.{item.name}" for item in spec.privileged for _ in item.labels]
        is_asymmetric = np.append(is_asymmetric, is_unmatched)
    asymmetric_keys = dict.fromkeys(keys[index] for index in np.flatnonzero(is_asymmetric))
    return Symmetry(SignedPermutation.concatenate(blocks), mirror.actions, tuple(asymmetric_keys))


def find_asymmetry(task: Task) -> str | None:
    """Return why `symmetry: true` would be an error in `task`, or None if it would not."""
    try:
        find_task_symmetry(task)
    except UserError as error:
        return str(error)
    return None


class _MirrorSampler:
    """Steps the same random states, or their mirror images, in one env without randomization."""

    def __init__(self, task: Task, mirror: ModelMirror) -> None:
        self._mirror = mirror
        self._env = env = TaskVecEnv(task, _SAMPLE_COUNT, threads=1, limit_rates=False)
        self.spec, self._initial_state = env.spec, copy.deepcopy(env.state_dict())
        self._commands = sample_commands(task.robot, _SAMPLE_COUNT, np.random.default_rng(1))
        self._set_random_states()
        self._original = self._step_env(self._commands)

    def sample_pairs(self, goal_signs: Mapping[str, Floats]) -> tuple[_Samples, _Samples]:
        """Return the samples and their mirror images, without the pairs that diverged."""
        self._set_random_states()
        world, physics, state_mirror = self._env.world, self._env.world.physics, self._mirror.state
        physics.qpos[...] = state_mirror.mirror_positions(physics.qpos)
        physics.qvel[...] = state_mirror.mirror_velocities(physics.qvel)
        world.arena.load_state_dict({"xy": world.arena.state_dict()["xy"] * REFLECTION[:2]})
        if physics.model.nmocap:
            physics.get_state_field("mocap_pos")[...] *= REFLECTION
        if world.terrain:
            world.terrain.reflect_slopes()
        for name, signs in goal_signs.items():
            world.goal(name).values[...] *= signs
        self._advance_clock(0.5)
        mirrored = self._step_env(self._mirror.actions.apply(self._commands))
        is_valid = ~(self._original.diverged | mirrored.diverged)
        if is_valid.mean() < 0.5:
            raise UserError("the simulation diverges from most of the poses near the home pose")
        return self._original.select_rows(is_valid), mirrored.select_rows(is_valid)

    def _set_random_states(self) -> None:
        """Start episodes in random states, which are the same on every call."""
        env = self._env
        env.load_state_dict(copy.deepcopy(self._initial_state))
        env.reset()
        physics, rng = env.world.physics, np.random.default_rng(0)
        physics.qpos[...], physics.qvel[...] = self._mirror.state.sample_states(physics.qpos, rng)
        for goal in env.world.goals.by_name.values():
            is_nonzero = goal.values.any(axis=1, keepdims=True)
            goal.values += is_nonzero * rng.normal(0, _GOAL_NOISE, goal.values.shape)
            goal.resample_steps = None
        self._advance_clock(np.linspace(0, 1, env.num_envs))

    def _advance_clock(self, cycles: Floats | float) -> None:
        """Advance the phase that gait rewards read. A gait's mirror image is half a cycle later."""
        if clock := self.spec.memory.clock:
            physics, seconds = self._env.world.physics, np.divide(cycles, clock.frequency)
            physics.get_state_field("time")[...] += seconds
            if physics.model.nuserdata:
                # These are the times of the feet's last contacts.
                physics.get_state_field("userdata")[...] += np.reshape(seconds, (-1, 1))

    def _step_env(self, commands: Floats) -> _Samples:
        env = self._env
        env.world.physics.finalize_reset(np.arange(env.num_envs))
        result = env.step(commands)
        rewards = np.column_stack([*env.terms.reward_terms.values()])
        costs = np.where(np.isfinite(result.excesses), result.excesses, result.costs)
        signals = np.column_stack([costs, result.terminated])
        return _Samples(result.observation, rewards, signals, result.diverged)


def _format_changes(permutation: SignedPermutation, names: Sequence[str], indices: range) -> str:
    changes = [
        f"{names[index]} ↔ {'−' * (sign < 0)}{names[other]}"
        for index in indices
        for other, sign in [(int(permutation.indices[index]), float(permutation.signs[index]))]
        if other > index or other not in indices or (other == index and sign < 0)
    ]
    if len(changes) > _MAX_LISTED_CHANGES:
        changes = [*changes[:3], "…", changes[-1]]
    return ", ".join(changes) or "unchanged"


def _find_goal_signs(task: Task, sampler: _MirrorSampler) -> dict[str, Floats]:
    """Return the sign of each goal value under which the rewards are invariant.

    The search starts from a position's signs for a goal of two or three values, and flips one
    value at a time. That finds the yaw rate of a velocity command.
    """
    goals = task.config.goals
    signs: dict[str, Floats] = {
        name: REFLECTION[:size].copy() if (size := len(goal.low)) <= 3 else np.ones(size)
        for name, goal in goals.items()
    }

    def compute_reward_error() -> float:
        original, mirrored = sampler.sample_pairs(signs)
        return float(compute_mirror_errors(original.rewards, mirrored.rewards).sum())

    error = compute_reward_error() if goals else 0.0
    for name, goal in goals.items():
        for index in reversed(range(len(goal.low))):
            if error > _MIN_GOAL_IMPROVEMENT:
                signs[name][index] *= -1
                if (flipped_error := compute_reward_error()) < error - _MIN_GOAL_IMPROVEMENT:
                    error = flipped_error
                else:
                    signs[name][index] *= -1
            bounds = np.array([goal.low[index], goal.high[index]])
            if not is_mirrored_range(bounds, bounds, signs[name][index]):
                raise UserError(
                    f"value {index} of goals.{name} changes sign in the mirror image, so its "
                    f"range must be centered on 0, and is {bounds.tolist()}"
                )
    return signs


def _verify_rate_limits(task: Task, actions: SignedPermutation) -> None:
    names = list(task.robot.actuators)
    rates = expand_mapping("actuator", task.config.safety.max_rate, names)
    for name, index in zip(names, actions.indices, strict=True):
        if not math.isclose(rates.get(name, math.inf), rates.get(names[index], math.inf)):
            raise UserError(
                f"safety.max_rate differs between {name!r} and its mirror image, {names[index]!r}"
            )


def _verify_rewards(names: Sequence[str], rewards: Floats, mirrored: Floats) -> None:
    """Require each reward term to be invariant, or to swap with another one."""
    match = match_columns(rewards, mirrored, _SIGNAL_TOLERANCE)
    is_changed = find_mismatched_columns(rewards, mirrored, _SIGNAL_TOLERANCE)
    for index in np.flatnonzero(is_changed & (match.is_unmatched | (match.permutation.signs < 0))):
        raise UserError(f"rewards.{names[int(index)]} differs between a state and its mirror image")


def _mirror_runtime_inputs(
    spec: Spec, measurements: SignedPermutation, actions: SignedPermutation
) -> list[SignedPermutation]:
    """Return the maps of the inputs that the runtime appends to the measurements, in order."""
    memory = spec.memory
    positions = {index: position for position, index in enumerate(memory.indices)}
    if len(positions) < len(memory.indices):
        raise UserError("the history names a channel twice")
    for index in memory.indices:
        if (other := measurements.indices[index]) not in positions:
            raise UserError(
                f"the history includes {spec.labels[index]} but not its mirror image, "
                f"{spec.labels[other]}"
            )
    history = SignedPermutation(
        np.array([positions[measurements.indices[index]] for index in memory.indices], np.intp),
        measurements.signs[list(memory.indices)],
    )
    # Half a cycle negates the sine and the cosine.
    clocks = [SignedPermutation(np.arange(2), -np.ones(2))] if memory.clock else []
    return [actions] * memory.previous_action + [history] * memory.steps + clocks
