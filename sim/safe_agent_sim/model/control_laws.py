"""Classification of MuJoCo actuators by the quantity that their control sets."""

import math
from functools import cache
from typing import Literal, NamedTuple

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats

ControlKind = Literal["position", "velocity", "effort", "muscle", "damper", "adhesion", "unknown"]

_Bias, _Dynamics, _Gain = mujoco.mjtBias, mujoco.mjtDyn, mujoco.mjtGain
_POSITION_INPUT, _VELOCITY_INPUT, _FEEDFORWARD_INPUT, _VOLTAGE_INPUT = (
    int(getattr(mujoco.mjtCtrlInput, f"mjINPUT_{name}")) for name in ("POS", "VEL", "FF", "VOLTAGE")
)
_UNIT_GAIN_DYNAMICS = [
    int(getattr(_Dynamics, f"mjDYN_{name}"))
    for name in ("NONE", "FILTER", "FILTEREXACT", "PID", "DCMOTOR")
]
"""The dynamics types whose steady-state output equals the control."""


class ControlLaw(NamedTuple):
    """force = gain · control + offset − stiffness · length − damping · velocity.

    Filters and integral terms are omitted. The coefficients describe the kinds `position`,
    `velocity`, `effort` and `adhesion`. With zero control, a `muscle` and a `damper` (any gain that
    depends on the state) apply no active force. Nothing is assumed of the kind `unknown`.
    """

    kind: ControlKind
    gain: float = 0.0
    offset: float = 0.0
    stiffness: float = 0.0
    damping: float = 0.0
    control_per_unit: float = 1.0
    """For a servo, the change in control per unit of target length or target velocity."""

    def compute_holding_control[T: (float, Floats)](self, length: T) -> T:
        """Return the control at which a position servo applies no force at `length`."""
        return self.control_per_unit * length - (self.offset / self.gain if self.offset else 0.0)


class PidPluginConfig(NamedTuple):
    """The attributes of `mujoco.pid`, in the order of `mjModel.plugin_attr`. None if unset."""

    kp: float | None
    ki: float | None
    kd: float | None
    imax: float | None
    slewmax: float | None


_UNKNOWN = ControlLaw("unknown")


def classify_actuator(model: mujoco.MjModel, actuator: int) -> ControlLaw:
    """Return the law of the actuator's first control, with any further controls at zero."""
    law, dynamics = _get_static_law(model, actuator), int(model.actuator_dyntype[actuator])
    if dynamics == _Dynamics.mjDYN_INTEGRATOR and law.kind == "position":
        # The control is the setpoint's rate of change, so zero control keeps the setpoint.
        return ControlLaw("velocity", law.gain, control_per_unit=law.control_per_unit)
    if dynamics == _Dynamics.mjDYN_MUSCLE and law.kind in ("effort", "muscle"):
        return law._replace(kind="muscle")
    return law if dynamics in _UNIT_GAIN_DYNAMICS else _UNKNOWN._replace(gain=law.gain)


def get_force_limit(model: mujoco.MjModel, actuator: int) -> float:
    """Return the maximum magnitude of the actuator's force at rest; infinite if unlimited."""
    limit = math.inf
    if model.actuator_forcelimited[actuator]:
        limit = float(abs(model.actuator_forcerange[actuator]).max())
    if model.actuator_gaintype[actuator] == _Gain.mjGAIN_DCMOTOR:
        resistance, motor_constant, max_voltage = model.actuator_gainprm[actuator, [0, 1, 7]]
        if max_voltage and not model.actuator_ctrlspec[actuator] & _VOLTAGE_INPUT:
            limit = min(limit, float(max_voltage * motor_constant / resistance))
    return limit


def is_control_limited(model: mujoco.MjModel, actuator: int) -> bool:
    """Return whether the actuator's first control has a `ctrlrange`."""
    return bool(model.actuator_ctrllimited[model.actuator_ctrladr[actuator]])


def get_gain_exponents(model: mujoco.MjModel) -> tuple[Floats, Floats]:
    """For `actuator_gainprm` and `actuator_biasprm`, the power of a gain factor on each entry.

    The scaled parameters multiply the active force by that factor, and keep each setpoint.
    """
    gain_exponents = np.zeros_like(model.actuator_gainprm)
    bias_exponents = np.zeros_like(model.actuator_biasprm)
    for actuator in range(model.nactuator):
        gain_type = int(model.actuator_gaintype[actuator])
        if gain_type == _Gain.mjGAIN_MUSCLE:
            # A negative peak `force` means that it is derived from `scale`.
            gain_exponents[actuator, 2 if model.actuator_gainprm[actuator, 2] >= 0 else 3] = 1
        elif gain_type == _Gain.mjGAIN_DCMOTOR:
            if model.actuator_ctrlspec[actuator] == _VOLTAGE_INPUT:
                gain_exponents[actuator, 0] = -1  # The resistance.
            gain_exponents[actuator, 4:7] = 1  # The controller's kp, ki and kd.
        elif gain_type != _Gain.mjGAIN_USER:
            gain_exponents[actuator, :3] = 1
        if model.actuator_biastype[actuator] in (int(_Bias.mjBIAS_AFFINE), int(_Bias.mjBIAS_SO3)):
            bias_exponents[actuator, :3] = 1
    return gain_exponents, bias_exponents


def read_pid_plugin_config(model: mujoco.MjModel, actuator: int) -> PidPluginConfig | None:
    """Return the actuator's `mujoco.pid` attributes, or None if it does not use that plugin."""
    instance = model.actuator_plugin[actuator]
    if instance < 0 or model.plugin[instance] != _find_pid_plugin_slot():
        return None
    attributes = bytes(model.plugin_attr)[model.plugin_attradr[instance] :].split(b"\0")
    count = len(PidPluginConfig._fields)
    try:
        return PidPluginConfig(*(float(text) if text else None for text in attributes[:count]))
    except ValueError:
        return None


@cache
def _find_pid_plugin_slot() -> int:
    """A compiled model stores only the registry slot of a plugin, and Python cannot look it up."""
    reference = mujoco.MjModel.from_xml_string(
        '<mujoco><extension><plugin plugin="mujoco.pid"/></extension>'
        '<worldbody><body><joint name="joint"/><geom size="1"/></body></worldbody>'
        '<actuator><plugin plugin="mujoco.pid" joint="joint"/></actuator></mujoco>'
    )
    return int(reference.plugin[0])


def _get_static_law(model: mujoco.MjModel, actuator: int) -> ControlLaw:
    """The law of the input to the force computation, which is the activation if there is one."""
    if model.actuator_plugin[actuator] >= 0:
        if (config := read_pid_plugin_config(model, actuator)) is None:
            return _UNKNOWN
        return _classify_pid(_POSITION_INPUT, config.kp or 0, config.ki or 0, config.kd or 0)

    gain_type = int(model.actuator_gaintype[actuator])
    bias_type = int(model.actuator_biastype[actuator])
    gains, inputs = model.actuator_gainprm[actuator].tolist(), model.actuator_ctrlspec[actuator]
    if gain_type == _Gain.mjGAIN_DCMOTOR and bias_type == _Bias.mjBIAS_DCMOTOR:
        if inputs == _VOLTAGE_INPUT:
            resistance, motor_constant = gains[:2]
            gain = motor_constant / resistance
            return ControlLaw("effort", gain, damping=gain * motor_constant)
        return _classify_pid(inputs, *gains[4:7])

    offset = stiffness = damping = 0.0
    if bias_type == _Bias.mjBIAS_AFFINE:
        offset, stiffness, damping = (model.actuator_biasprm[actuator, :3] * [1, -1, -1]).tolist()
    elif bias_type not in (int(_Bias.mjBIAS_NONE), int(_Bias.mjBIAS_MUSCLE)):
        return _UNKNOWN._replace(gain=gains[0])
    has_bias = bool(offset or stiffness or damping)
    if gain_type == _Gain.mjGAIN_PID and not offset:
        return _classify_pid(inputs, stiffness, gains[0], damping)
    is_affine = gain_type == _Gain.mjGAIN_AFFINE
    if gain_type == _Gain.mjGAIN_FIXED or (is_affine and not any(gains[1:3])):
        if model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_BODY and not has_bias:
            return ControlLaw("adhesion", gains[0])
        return _classify_affine(gains[0], offset, stiffness, damping)
    if not has_bias and (is_affine or gain_type == _Gain.mjGAIN_MUSCLE):
        return ControlLaw("damper" if is_affine else "muscle", gains[0])
    return _UNKNOWN._replace(gain=gains[0])


def _classify_affine(gain: float, offset: float, stiffness: float, damping: float) -> ControlLaw:
    law = ControlLaw("unknown", gain, offset, stiffness, damping)
    if not (offset or stiffness or damping):
        return law._replace(kind="effort")
    if gain and stiffness > 0:
        return law._replace(kind="position", control_per_unit=stiffness / gain)
    if gain and damping > 0 and not (offset or stiffness):
        return law._replace(kind="velocity", control_per_unit=damping / gain)
    return law


def _classify_pid(inputs: int, kp: float, ki: float, kd: float) -> ControlLaw:
    """`inputs` is a set of `mjtCtrlInput` bits. A setpoint without an input is fixed at zero."""
    if inputs & _POSITION_INPUT:
        is_servo = min(kp, ki) >= 0 and max(kp, ki) > 0
        return ControlLaw("position" if is_servo else "unknown", kp, 0.0, kp, kd)
    # With a nonzero `kp`, zero control would pull the joint to position zero.
    if inputs & _VELOCITY_INPUT:
        return ControlLaw("velocity" if kd > 0 and not kp else "unknown", kd, 0.0, kp, kd)
    is_effort = inputs & _FEEDFORWARD_INPUT and kd >= 0 and not kp
    return ControlLaw("effort" if is_effort else "unknown", 1.0, 0.0, kp, kd)
