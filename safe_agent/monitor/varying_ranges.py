"""The observations that vary whenever the robot moves, for the frozen-reading guard."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.safety.frozen_readings import (
    DriveLevels,
    FrozenReadingDetector,
    get_group_name,
    get_sample_stride,
)
from safe_agent_sim.tasks.env_factory import EnvFactory

_NUM_ENVS, _MAX_STEPS = 16, 1000
_MIN_STD = 0.01
"""In a value's own unit. A real sensor may not resolve less."""
_MIN_MOVING_CHANGE, _MAX_CONSTANT_CHANGE = 1e-2, 1e-3
"""Changes between two samples, as fractions of a value's standard deviation."""
_MAX_CONSTANT_FRACTION, _MIN_SAMPLES = 0.2, 20


def add_varying_ranges(
    spec: Spec, env_factory: EnvFactory, compute_actions: Callable[[Floats], Floats], seed: int
) -> Spec:
    """Return `spec` with each `Channel.varying` set, from rollouts of `compute_actions`.

    The rollouts have no sensor noise, which would hide that a goal or a saturated ray is constant.
    """
    observations, commands, is_first = _collect_rollouts(spec, env_factory, compute_actions, seed)
    intervals = iter(_find_intervals(spec, observations, commands, is_first))
    channels = [
        replace(channel, varying=tuple(next(intervals) for _ in channel.labels))
        for channel in spec.channels
    ]
    spec = replace(spec, channels=tuple(channels))
    # The sensors work in these rollouts, so a channel that trips the guard is exempt from it.
    frozen_groups = _find_frozen_groups(spec, observations, commands, is_first)
    for index, channel in enumerate(channels):
        if get_group_name(channel) in frozen_groups:
            channels[index] = replace(channel, varying=(None,) * len(channel.labels))
    return replace(spec, channels=tuple(channels))


def _collect_rollouts(
    spec: Spec, env_factory: EnvFactory, compute_actions: Callable[[Floats], Floats], seed: int
) -> tuple[Floats, Floats, Mask]:
    """Observations [T, N, D], the commands before them [T, N, A], and episode starts [T, N]."""
    env = env_factory.remove_sensor_noise().create_env(_NUM_ENVS, seed)
    state, rows = env.reset(), []
    for _ in range(min(2 * spec.episode_steps, _MAX_STEPS)):
        command = compute_actions(state)
        step = env.step(command)
        state = env.reset(step.done) if step.done.any() else step.observation
        rows.append((state[:, : len(spec.labels)].copy(), command, step.done))
    observations, commands, is_first = map(np.stack, zip(*rows, strict=True))
    return observations, commands, is_first


def _find_intervals(
    spec: Spec, observations: Floats, commands: Floats, is_first: Mask
) -> list[tuple[float, float] | None]:
    """Return each value's observed range, or None if it can be constant while the robot moves."""
    stride, drive_levels = get_sample_stride(spec), DriveLevels(spec)
    low, high = observations.min(axis=(0, 1)), observations.max(axis=(0, 1))
    std = observations.std(axis=(0, 1))
    values, episodes = observations[stride:], is_first.cumsum(axis=0)
    changes = np.abs(values - observations[:-stride]) / np.maximum(std, _MIN_STD)
    is_driven = (
        np.abs(drive_levels.compute_drives(values, commands[stride:])) > drive_levels.levels
    ).any(axis=2)
    is_moving = (changes > _MIN_MOVING_CHANGE).any(axis=2) | is_driven
    is_moving &= episodes[stride:] == episodes[:-stride]
    # At its extremes a value may be saturated, as a ray without a return is.
    is_counted = is_moving[..., None] & (values > low) & (values < high)
    counts = is_counted.sum(axis=(0, 1))
    constant_counts = (is_counted & (changes < _MAX_CONSTANT_CHANGE)).sum(axis=(0, 1))
    is_varying = (std > _MIN_STD) & (counts >= _MIN_SAMPLES)
    is_varying &= constant_counts <= _MAX_CONSTANT_FRACTION * counts
    intervals = zip(low.tolist(), high.tolist(), strict=True)
    return [
        bounds if varies else None for bounds, varies in zip(intervals, is_varying, strict=True)
    ]


def _find_frozen_groups(
    spec: Spec, observations: Floats, commands: Floats, is_first: Mask
) -> set[str]:
    detector, names = FrozenReadingDetector(spec, _NUM_ENVS), set()
    for observation, command, starts in zip(observations, commands, is_first, strict=True):
        for env_index in np.flatnonzero(starts).tolist():
            detector.restart(env_index, observation[env_index], command[env_index])
        if detector.update(observation, command, spec.period):
            names |= detector.get_frozen_groups()
    return names
