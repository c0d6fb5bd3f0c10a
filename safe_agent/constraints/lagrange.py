"""Lagrange multipliers λ, in reward per unit of cost, and the rules that control them."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from safe_agent.common.config import MultiplierSettings
from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.common.stateful import Stateful

_MAX_ERROR = 3.0
_MAX_GAIN_FACTOR = 30.0


def compute_control_error(
    values: Floats, targets: Floats, scales: Floats, maximum: float
) -> Floats:
    """Return min((values − targets) / scales, maximum), the input of every multiplier controller.

    A cost can be 40 limits above its target but at most one below, so λ would wind up without a
    `maximum`.
    """
    return np.asarray(np.minimum((values - targets) / scales, maximum))


class ControlErrors(NamedTuple):
    """The excess of each constraint value over its target, [K], in the units of λ."""

    proportional: Floats
    derivative: Floats
    integral: Floats
    """`initial` plus the sum of ki · error, clamped at 0."""


def apply_ascent_rule(errors: ControlErrors, settings: MultiplierSettings) -> Floats:
    """λ ← [λ + ki · error]₊"""
    return errors.integral


def apply_pid_rule(errors: ControlErrors, settings: MultiplierSettings) -> Floats:
    """Ascent, plus proportional and derivative terms that damp the oscillation of λ."""
    increase = np.maximum(errors.derivative, 0)
    return errors.integral + settings.kp * errors.proportional + settings.kd * increase


RULES: dict[str, Callable[[ControlErrors, MultiplierSettings], Floats]] = {
    "ascent": apply_ascent_rule,
    "pid": apply_pid_rule,
}


class LagrangeMultipliers(Stateful):
    """Controls `values` [K], to drive each constraint value to `target_fraction` of its limit."""

    STATE_KEYS: ClassVar = {
        "values": "values",
        "integral": "_integral",
        "last_excess": "_last_error",
    }

    def __init__(
        self, limits: Floats, target_fraction: float, settings: MultiplierSettings
    ) -> None:
        self._limits, self._targets = limits, target_fraction * limits
        self._settings = settings
        self.values: Floats = np.full(len(limits), settings.initial)
        self._integral = self.values
        self._last_error: Floats | None = None

    def set_values(self, values: Floats) -> None:
        """Set the multipliers and the integral term to `values`."""
        self.values = self._integral = values

    def warm_start(self, values: Floats) -> None:
        """Set the multipliers to the entries of `values` that are not NaN, unless fixed."""
        if self._settings.rule != "fixed":
            self.set_values(np.where(np.isnan(values), self.values, values))

    def update(self, constraint_values: Floats, signal_scales: Floats) -> None:
        """Take one control step.

        Args:
            constraint_values: [K]: an estimate of each, in the units of its limit.
            signal_scales: [K + 1]: the typical nonzero step cost of each constraint, then the
                typical reward. Their ratio is the natural scale of λ, so the gains have no units.
        """
        settings = self._settings
        if settings.rule == "fixed":
            return
        # With a target far below the limit, λ would otherwise fall much more slowly than it rises.
        scales = np.minimum(self._limits, 2 * self._targets)
        scales = np.where(scales > 0, scales, signal_scales[:-1])
        error = compute_control_error(constraint_values, self._targets, scales, _MAX_ERROR)
        change = error - (error if self._last_error is None else self._last_error)
        # Above its natural scale, λ grows in proportion to itself; linear growth would be too slow.
        natural_scale = signal_scales[-1] / signal_scales[:-1]
        gain = np.clip(self._integral, natural_scale, _MAX_GAIN_FACTOR * natural_scale)
        self._last_error = error
        self._integral = np.maximum(self._integral + settings.ki * gain * error, 0)
        errors = ControlErrors(gain * error, gain * change, self._integral)
        self.values = np.maximum(RULES[settings.rule](errors, settings), 0)
