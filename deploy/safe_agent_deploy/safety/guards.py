"""Stateless checks and limits that need no learning. Arrays have one row per robot."""

import math
from typing import TYPE_CHECKING

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.reason_codes import Fault, ReasonCode
from safe_agent_deploy.core.spec import Spec

if TYPE_CHECKING:  # A client uses the guards without loading onnxruntime.
    from safe_agent_deploy.bundle.loader import Inference

_DEFAULT_PLAUSIBLE_RANGE = (-1e6, 1e6)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MIN_ELAPSED_SECONDS = 1e-9
"""Nonzero, because an infinite rate times zero is NaN."""


class Guards:
    """The ranges, hard limits, action bounds and rate limits of `spec`."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._labels, self._max_age = spec, spec.labels, spec.timing.max_age
        ranges = [
            bounds
            for channel in spec.channels
            for bounds in channel.plausible or [_DEFAULT_PLAUSIBLE_RANGE] * len(channel.labels)
        ]
        self.plausible_low, self.plausible_high = np.array(ranges, np.float32).T.copy()

        self._hard_indices = np.array([limit.index for limit in spec.hard_limits], np.intp)
        self._hard_low = _fill_none([limit.low for limit in spec.hard_limits], -math.inf)
        self._hard_high = _fill_none([limit.high for limit in spec.hard_limits], math.inf)

        # The intersection of all ranges, so that a valid observation takes two comparisons.
        self.valid_low, self.valid_high = self.plausible_low.copy(), self.plausible_high.copy()
        np.maximum.at(self.valid_low, self._hard_indices, self._hard_low)
        np.minimum.at(self.valid_high, self._hard_indices, self._hard_high)

        self.action_low = _round_up([actuator.low for actuator in spec.actuators])
        self.action_high = -_round_up([-actuator.high for actuator in spec.actuators])
        rates = [actuator.max_rate for actuator in spec.actuators]
        self.has_rate_limits = any(rates)
        # Shape [1, A] avoids broadcasting, which is slow, for a batch of one.
        self._max_rates = _fill_none(rates, math.inf)[None]
        self._action_bounds = self.action_low[None], self.action_high[None]

    def find_observation_faults(self, observations: Floats, age: float = 0.0) -> dict[int, Fault]:
        """Return the most severe fault of each faulty row of `observations` [N, D], by index.

        `age` is the seconds since the sensors were read.
        """
        # NaN fails every comparison, so test for being inside the range, not outside.
        is_valid = (observations >= self.valid_low) & (observations <= self.valid_high)
        faults = {
            env_index: self._diagnose_fault(observations[env_index], is_valid[env_index])
            for env_index in np.flatnonzero(~is_valid.all(axis=1)).tolist()
        }
        if self.is_fresh(age):
            return faults
        detail = f"the observation is {age:g} s old; max_age is {self._max_age:g} s"
        return dict.fromkeys(range(len(observations)), Fault(ReasonCode.STALE, detail)) | faults

    def is_fresh(self, age: float) -> bool:
        """Whether `age`, in seconds, is within ±`max_age`. False for NaN."""
        return abs(age) <= self._max_age

    def mask_implausible(self, observations: Floats) -> Floats:
        """Return a copy of `observations` with NaN for each value outside its plausible range."""
        is_plausible = (observations >= self.plausible_low) & (observations <= self.plausible_high)
        return np.where(is_plausible, observations, np.nan)

    def find_hard_limit_violations(self, observations: Floats) -> Mask:
        """Return a mask [..., len(hard_limits)] of the limits that finite readings violate."""
        values = observations[..., self._hard_indices]
        return np.isfinite(values) & ((values < self._hard_low) | (values > self._hard_high))

    def limit_actions(self, actions: Floats, previous_actions: Floats, elapsed: float) -> Floats:
        """Clip `actions` [N, A] to the rate limits, and then to the action bounds.

        `elapsed` is the seconds since `previous_actions`, and counts as at most one period.
        """
        if self.has_rate_limits:
            is_positive = elapsed > _MIN_ELAPSED_SECONDS
            seconds = min(elapsed, self._spec.period) if is_positive else _MIN_ELAPSED_SECONDS
            max_change = self._max_rates * seconds
            actions = _clip(actions, previous_actions - max_change, previous_actions + max_change)
        return _clip(actions, *self._action_bounds)

    def clip_actions(self, actions: Floats) -> Floats:
        """Clip `actions` [..., A] to the action bounds."""
        return _clip(actions, self.action_low, self.action_high)

    def _diagnose_fault(self, observation: Floats, is_valid: Mask) -> Fault:
        violations = self.find_hard_limit_violations(observation)
        if violations.any():
            index = int(violations.argmax())
            limit = self._spec.hard_limits[index]
            reading = f"{self._labels[limit.index]} is {observation[limit.index]:g}"
            bounds = f"[{self._hard_low[index]:g}, {self._hard_high[index]:g}]"
            detail = f"{limit.name}: {reading}, outside {bounds}"
            return Fault(ReasonCode.HARD_LIMIT, detail, latches=True)
        index = int(is_valid.argmin())
        reading = f"{self._labels[index]} is {observation[index]:g}"
        if not math.isfinite(observation[index]):
            return Fault(ReasonCode.NOT_FINITE, reading)
        bounds = f"[{self.plausible_low[index]:g}, {self.plausible_high[index]:g}]"
        return Fault(ReasonCode.IMPLAUSIBLE, f"{reading}, outside {bounds}")


class FastBoundsCheck:
    """Checks the whole buffer of `inference` with two comparisons."""

    def __init__(self, guards: Guards, inference: "Inference") -> None:
        self._values = inference.values
        self._low = _build_bounds(inference, -_FLOAT32_MAX, guards.valid_low, guards.action_low)
        self._high = _build_bounds(inference, _FLOAT32_MAX, guards.valid_high, guards.action_high)
        self._all_true = b"\1" * len(self._values)

    def is_within_bounds(self) -> bool:
        """Whether observations are valid, actions within bounds, and all other values finite."""
        # Comparing bytes is much faster than `ndarray.all`.
        is_above, is_below = self._values >= self._low, self._values <= self._high
        return is_above.tobytes() == is_below.tobytes() == self._all_true


def find_output_faults(outputs: list[Floats]) -> dict[int, Fault]:
    """Return a latching fault for each row in which any of `outputs` [N, ...] is not finite."""
    is_finite = np.isfinite(np.concatenate(outputs, axis=1))
    fault = Fault(ReasonCode.NETWORK, "the policy's output is not finite", latches=True)
    return dict.fromkeys(np.flatnonzero(~is_finite.all(axis=1)).tolist(), fault)


def _clip(values: Floats, low: Floats, high: Floats) -> Floats:
    clipped: Floats = np.minimum(np.maximum(values, low), high)
    return clipped


def _fill_none(values: list[float | None], default: float) -> Floats:
    return np.array([default if value is None else value for value in values], np.float32)


def _round_up(values: list[float]) -> Floats:
    """Round up to float32, because rounding to nearest can cross a bound."""
    rounded = np.array(values, np.float32)
    return np.where(rounded < np.array(values), np.nextafter(rounded, np.float32("inf")), rounded)


def _build_bounds(
    inference: "Inference", default: float, observation_bound: Floats, action_bound: Floats
) -> Floats:
    """Return one bound for each of `inference.values`."""
    bounds = np.full_like(inference.values, default)
    inputs, policy_actions, _, recovery_actions, _ = inference.split_buffer(bounds)
    inputs[:, : len(observation_bound)] = observation_bound
    policy_actions[:] = recovery_actions[:] = action_bound
    return bounds
