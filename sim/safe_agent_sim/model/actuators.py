"""The properties of the actuators that a policy commands: control law, range and unit."""

import math
from typing import NamedTuple

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.model.control_laws import ControlLaw, classify_actuator, get_force_limit
from safe_agent_sim.model.naming import SLIDE, list_names
from safe_agent_sim.model.transmissions import (
    compute_length_ratios,
    get_actuated_joint,
    get_gear,
    get_joint_coefficients,
    get_target_tendon,
)

MAX_CONTROL = 1e12
"""The largest magnitude of a bound of a command."""


class ActuatorSelection(NamedTuple):
    """An action term's result: an actuator index, with optional overrides of its properties."""

    actuator: int
    range: tuple[float, float] | None = None
    step: float | None = None
    unit: str = ""


class ActuatorInfo(NamedTuple):
    """The resolved properties of one actuator. `low` and `high` bound its command, in `unit`."""

    actuator: int
    """The index in the model."""
    column: int
    """The index in `ctrl`."""
    joint: str | None
    law: ControlLaw
    length_ratios: dict[str, float]
    """Actuator length / joint position, for each joint that alone determines the length."""
    home_length: float
    """The actuator's length in the home pose, if `length_ratios` is not empty."""
    max_force: float
    low: float
    high: float
    step: float | None
    """The maximum distance of a command from the joint's measured position."""
    unit: str

    @property
    def gain(self) -> float:
        return self.law.gain

    @property
    def position_gains(self) -> dict[str, float]:
        """By joint, the command that holds it at position 1. Empty unless that is proportional."""
        if self.law.kind != "position" or self.law.offset:
            return {}
        scale = self.law.control_per_unit
        return {joint: scale * ratio for joint, ratio in self.length_ratios.items()}


def list_actuator_names(model: mujoco.MjModel) -> list[str]:
    """Return each actuator's name. An unnamed one takes its joint's name, if that is unused."""
    joint_names, names = list_names(model, "joint"), list_names(model, "actuator")
    used_names = {model.actuator(index).name for index in range(model.nactuator)}
    for index in range(model.nactuator):
        joint = None if model.actuator(index).name else get_actuated_joint(model, index)
        if joint is not None and joint_names[joint] not in used_names:
            names[index] = joint_names[joint]
        used_names.add(names[index])
    return names


def is_unit_position_servo(model: mujoco.MjModel, actuator: int) -> bool:
    """Return whether the command equals the target position of the actuator's joint."""
    law = classify_actuator(model, actuator)
    if law.kind != "position" or law.offset or get_actuated_joint(model, actuator) is None:
        return False
    return abs(law.control_per_unit * get_gear(model, actuator) - 1) < 1e-9


def validate_actuator_parameters(model: mujoco.MjModel, actuator: int, name: str) -> None:
    """Reject NaN and infinite parameters, which MuJoCo compiles. Range bounds may be infinite."""
    rows = {"gear": model.actuator_outadr[actuator], "ctrlrange": model.actuator_ctrladr[actuator]}
    for field in ("ctrlrange", "forcerange", "gear", "gainprm", "biasprm", "dynprm"):
        values = getattr(model, f"actuator_{field}")[rows.get(field, actuator)]
        is_invalid = np.isnan(values) if field.endswith("range") else ~np.isfinite(values)
        if is_invalid.any():
            raise UserError(f"the actuator {name!r} has {values[is_invalid][0]:g} in its {field}")


def build_actuator_info(
    model: mujoco.MjModel, name: str, action: ActuatorSelection, home: Floats
) -> ActuatorInfo:
    """Validate `action` against the model, and resolve its properties at the `home` qpos."""
    index, joint = action.actuator, get_actuated_joint(model, action.actuator)
    if (control_count := model.actuator_ctrlnum[index]) != 1:
        raise UserError(
            f"the actuator {name!r} must take exactly one control, and takes {control_count}; "
            'give a <pid> or <dcmotor> one `input`, such as input="pos"'
        )
    validate_actuator_parameters(model, index, name)
    column = int(model.actuator_ctrladr[index])
    low, high = model.actuator_ctrlrange[column].tolist()
    is_limited = model.actuator_ctrllimited[column]
    if action.range is None and not is_limited:
        raise UserError(f"the actuator {name!r} needs a ctrlrange, or a `range` under `actions`")
    if action.range and is_limited and not low <= action.range[0] < action.range[1] <= high:
        raise UserError(f"the range of {name!r} must lie within its ctrlrange, [{low:g}, {high:g}]")
    if action.step and not is_unit_position_servo(model, index):
        raise UserError(f"`step` requires {name!r} to be a joint position actuator with gear 1")
    low, high = action.range or (low, high)
    if not (-MAX_CONTROL <= low < high <= MAX_CONTROL and np.float32(low) < np.float32(high)):
        raise UserError(
            f"the actuator {name!r} has the control range [{low:g}, {high:g}]; it needs distinct "
            f"finite bounds within ±{MAX_CONTROL:g}, as its ctrlrange or a `range` under `actions`"
        )
    law, joint_names = classify_actuator(model, index), list_names(model, "joint")
    ratios, coefficients = compute_length_ratios(model, index), get_joint_coefficients(model, index)
    positions = home[model.jnt_qposadr[list(coefficients)]]
    return ActuatorInfo(
        actuator=index,
        column=column,
        joint=None if joint is None else joint_names[joint],
        law=law,
        length_ratios={joint_names[joint_id]: ratio for joint_id, ratio in ratios.items()},
        home_length=float(positions @ list(coefficients.values())),
        max_force=compute_max_force(model, index),
        low=low,
        high=high,
        step=action.step,
        unit=action.unit or _format_unit(model, index, law),
    )


def compute_max_force(model: mujoco.MjModel, actuator: int) -> float:
    """Return the force at which the actuator, its tendon or all of its joints saturate."""
    joint_limits = [
        abs(model.jnt_actfrcrange[joint] / coefficient).max()
        if model.jnt_actfrclimited[joint]
        else math.inf
        for joint, coefficient in get_joint_coefficients(model, actuator).items()
        if coefficient
    ]
    limits = [get_force_limit(model, actuator), max(joint_limits, default=math.inf)]
    tendon = get_target_tendon(model, actuator)
    if tendon is not None and model.tendon_actfrclimited[tendon]:
        limits.append(abs(model.tendon_actfrcrange[tendon]).max())
    return float(min(limits))


def _format_unit(model: mujoco.MjModel, actuator: int, law: ControlLaw) -> str:
    """Return the unit of a model actuator's command, with its scale if that is not 1."""
    joint, gear = get_actuated_joint(model, actuator), get_gear(model, actuator)
    is_linear = law.kind in ("position", "velocity", "effort") and not law.offset
    if joint is None or not (is_linear and gear * law.gain):
        return "model units"
    position_unit, effort_unit = ("m", "N") if model.jnt_type[joint] == SLIDE else ("rad", "N·m")
    if law.kind == "effort":
        scale, unit = gear * law.gain, effort_unit
    else:
        scale = 1 / (law.control_per_unit * gear)
        unit = position_unit if law.kind == "position" else f"{position_unit}/s"
    return unit if abs(scale - 1) < 1e-9 else f"× {scale:.4g} {unit}"
