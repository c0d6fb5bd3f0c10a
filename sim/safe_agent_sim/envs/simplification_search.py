"""Selection of the cheapest physics that a task cannot distinguish from its own randomization.

A probe env runs random actions in the full model, in short segments. Each segment is then repeated
from its initial state, with the same actions, noise and pushes: once with resampled dynamics and
action delays, and once for each candidate. No wall-clock time is measured, so the result is
deterministic.
"""

import copy
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from msgspec.structs import replace

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_sim.common.stateful import State
from safe_agent_sim.physics.simplification import (
    Simplification,
    list_applicable_options,
    list_substep_counts,
)

if TYPE_CHECKING:
    from safe_agent_sim.envs.vec_env import TaskVecEnv

PROBE_ENV_COUNT = 24
_SEGMENT_SECONDS, _MAX_SEGMENT_STEPS = 0.1, 10
_MIN_SEGMENT_COUNT, _MAX_SEGMENT_COUNT, _SUBSTEP_BUDGET = 2, 5, 500
"""There are fewer segments if they would exceed the budget of physics steps per env."""
_MAX_ERROR_RATIO = 0.5
"""The tolerated mean error of a quantity, relative to its change under resampled dynamics."""
_NEGLIGIBLE_ERROR_RATIO = 0.02
"""The error that is always tolerated, relative to the quantity's mean absolute deviation."""
_MAX_MISMATCH_FRACTION = 0.01
"""The fraction of steps in which a rare event, such as a fall, may differ by any amount."""

Quantities = dict[str, Floats]
"""Each measured quantity by name, [steps, num_envs, size]."""


class _Segment(NamedTuple):
    initial_state: State
    actions: list[Floats]


def select_simplification(probe_env: "TaskVecEnv") -> Simplification:
    """Return the simplification for the task of `probe_env`, whose state this overwrites.

    Changes are added greedily, the longest timestep first. Each must pass with those before it.
    """
    physics, selected = probe_env.world.physics, Simplification()
    comparison = PairedRollouts(probe_env)
    for count in list_substep_counts(physics.model, physics.period):
        if not comparison.find_mismatches(candidate := Simplification(substeps=count)):
            selected = candidate
            break
    for option in list_applicable_options(physics.model, probe_env.world.task.robot):
        candidate = replace(selected, **{option: True})
        # An option without any effect is untested: the probe may have had no contact, for example.
        # Skipped self-collisions have none by construction.
        is_tested = option == "skip_self_collisions" or comparison.has_effect(selected, candidate)
        if is_tested and not comparison.find_mismatches(candidate):
            selected = candidate
    return selected


class PairedRollouts:
    """Measures a simplification's errors against the full model, on the states of `env`."""

    def __init__(self, env: "TaskVecEnv") -> None:
        self._env = env
        self._segments: list[_Segment] = []
        self._expected, self._valid_mask = self._record_segments()
        self._variations = self._compute_errors(Simplification(), resample=True)
        self._get_errors = cache(partial(self._compute_errors, resample=False))

    def has_effect(self, baseline: Simplification, candidate: Simplification) -> bool:
        """Return whether any quantity differs between `baseline` and `candidate`."""
        before, after = self._get_errors(baseline), self._get_errors(candidate)
        return not all(np.array_equal(before[name], after[name]) for name in before)

    def find_mismatches(self, simplification: Simplification) -> list[str]:
        """Return the names of the quantities whose errors exceed their tolerances."""
        if not self._valid_mask.any():
            return ["diverged"]
        errors = self._get_errors(simplification)
        return [name for name in errors if not self._is_tolerated(name, errors[name])]

    def _is_tolerated(self, name: str, errors: Floats) -> bool:
        if name == "diverged":
            return not errors.any()
        if errors.any(axis=1).mean() <= _MAX_MISMATCH_FRACTION:
            return True
        values = self._expected[name][self._valid_mask]
        tolerance = max(
            _MAX_ERROR_RATIO * self._variations[name].mean(),
            _NEGLIGIBLE_ERROR_RATIO * np.abs(values - values.mean(axis=0)).mean(),
        )
        return bool(errors.mean() <= tolerance)

    def _compute_errors(self, simplification: Simplification, resample: bool) -> Quantities:
        """Return the absolute errors of the valid steps, [valid steps, size]."""
        actual = self._replay_segments(simplification, resample)
        return {
            name: np.abs(actual[name] - expected)[self._valid_mask]
            for name, expected in self._expected.items()
        }

    def _record_segments(self) -> tuple[Quantities, Mask]:
        """Return the full model's quantities, and a mask [steps, num_envs] of valid steps."""
        env, rng = self._env, np.random.default_rng(0)
        step_count = min(max(round(_SEGMENT_SECONDS / env.spec.period), 2), _MAX_SEGMENT_STEPS)
        amplitudes = [item.reach or (item.high - item.low) / 2 for item in env.spec.actuators]
        # The envs range from nearly still to as noisy as early exploration.
        scales = np.linspace(0.05, 0.5, env.num_envs)[:, None] * amplitudes
        env.reset()
        centers, noise = env.previous_action.copy(), np.zeros_like(scales)
        rows, valid_masks = [], []
        segment_count = _SUBSTEP_BUDGET // (step_count * env.world.task.substeps)
        for _ in range(min(max(segment_count, _MIN_SEGMENT_COUNT), _MAX_SEGMENT_COUNT)):
            self._segments.append(segment := _Segment(copy.deepcopy(env.state_dict()), []))
            env.load_state_dict(copy.deepcopy(segment.initial_state))
            done_mask = np.zeros(env.num_envs, bool)
            for _ in range(step_count):
                noise = 0.8 * noise + 0.6 * rng.standard_normal(scales.shape)
                segment.actions.append(centers + scales * noise)
                quantities, step_done_mask = self._measure_step(segment.actions[-1])
                rows.append(quantities)
                valid_masks.append(~done_mask & (quantities["diverged"][:, 0] == 0))
                done_mask |= step_done_mask
            env.reset(done_mask)
        return _stack_steps(rows), np.array(valid_masks)

    def _replay_segments(self, simplification: Simplification, resample: bool) -> Quantities:
        env, rows = self._env, []
        for index, segment in enumerate(self._segments):
            env.load_state_dict(copy.deepcopy(segment.initial_state))
            env.world.physics.set_simplification(simplification)
            if resample:
                env.resample_dynamics(seed=index + 1)
            rows += [self._measure_step(actions)[0] for actions in segment.actions]
        return _stack_steps(rows)

    def _measure_step(self, actions: Floats) -> tuple[Quantities, Mask]:
        env = self._env
        step = env.step(actions)
        quantities = {
            "reward": step.reward,
            "terminated": step.terminated,
            "diverged": step.diverged,
        }
        costs = np.where(np.isfinite(step.excesses), step.excesses, step.costs)
        for column, constraint in enumerate(env.spec.constraints):
            quantities[f"constraints.{constraint.name}"] = costs[:, column]
        start = 0
        for channel in env.spec.channels:
            stop = start + len(channel.labels)
            quantities[f"observations.{channel.name}"] = step.observation[:, start:stop]
            start = stop
        return {
            name: np.array(values, float).reshape(env.num_envs, -1)
            for name, values in quantities.items()
        }, step.done


def _stack_steps(rows: list[Quantities]) -> Quantities:
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
