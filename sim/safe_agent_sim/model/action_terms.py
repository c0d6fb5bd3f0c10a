"""Action terms. Each returns named actuators for the policy, and may add them to the model.

Names may be patterns. A `PerJoint` parameter is a scalar, a list with one value per joint, or a
mapping from pattern to value. Units are given for hinge joints; slide joints use m and N.

`max_speed` of a position servo or a motor is its no-load speed: the available torque in the
direction of motion falls linearly from the limit at rest to zero at that speed.
"""

from collections.abc import Sequence

import mujoco
import numpy as np

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.name_patterns import expand_mapping, expand_patterns
from safe_agent_sim.common.schema import NonNegative, Positive
from safe_agent_sim.common.term_types import broadcast_parameter
from safe_agent_sim.mjcf.defaults import reset_defaults
from safe_agent_sim.model.actuator_editing import (
    ActuatorBuildContext,
    Range,
    add_actuator,
    disable_joint_actuators,
)
from safe_agent_sim.model.actuators import ActuatorSelection, list_actuator_names
from safe_agent_sim.model.naming import SLIDE, expand_scalar_joints, find_index
from safe_agent_sim.model.torque_speed import convert_to_dc_motor, limit_model_actuator

PerJoint = Positive | list[Positive] | dict[str, Positive]


def actuators(
    context: ActuatorBuildContext,
    *,
    names: Sequence[str] | None = None,
    range: Range | dict[str, Range] | None = None,
    step: PerJoint | None = None,
    max_speed: PerJoint | None = None,
) -> dict[str, ActuatorSelection]:
    """Use the model's actuators.

    Args:
        names: The actuators, in action order. Defaults to all.
        range: Control bounds, within each actuator's `ctrlrange`: for all, or by name.
        step: The maximum distance of a command from the measured position, in rad.
        max_speed: The no-load speed of the actuator's joint, in rad/s.
    """
    indices = {name: index for index, name in enumerate(list_actuator_names(context.model))}
    selected = expand_patterns("actuator", indices if names is None else names, indices)
    steps = _broadcast_optional(step, _require_distinct(selected), "step")
    speeds = _broadcast_optional(max_speed, selected, "max_speed")
    ranges = _expand_ranges("actuator", range, selected)
    for name, speed in zip(selected, speeds, strict=True):
        if speed:
            limit_model_actuator(context.mj_spec, context.model, indices[name], name, speed)
    return {
        name: ActuatorSelection(indices[name], ranges.get(name), steps[item_index])
        for item_index, name in enumerate(selected)
    }


def torque(
    context: ActuatorBuildContext,
    *,
    joints: Sequence[str],
    max_torque: PerJoint,
    max_speed: PerJoint | None = None,
) -> dict[str, ActuatorSelection]:
    """Add a motor to each of `joints`. The command is the torque.

    Args:
        max_torque: The torque limit, in N·m.
        max_speed: The no-load speed, in rad/s.
    """
    joints, actions = _select_joints(context, joints), {}
    limits = broadcast_parameter(max_torque, joints, "max_torque")
    speeds = _broadcast_optional(max_speed, joints, "max_speed")
    for joint, limit, speed in zip(joints, limits, speeds, strict=True):
        actions[joint] = _add_to_joint(context, joint, ("N·m", "N"), (-limit, limit), limit, gain=1)
        if speed:
            convert_to_dc_motor(context.mj_spec.actuators[-1], limit, speed, kp=0, kd=0)
    return actions


def velocity(
    context: ActuatorBuildContext,
    *,
    joints: Sequence[str],
    max_speed: PerJoint,
    kd: PerJoint,
    max_torque: PerJoint,
    armature: NonNegative = 0.0,
) -> dict[str, ActuatorSelection]:
    """Add a velocity servo to each of `joints`: torque = kd · (command − velocity).

    Args:
        max_speed: The command limit, in rad/s.
        kd: The gain, in N·m·s/rad.
        max_torque: The torque limit, in N·m.
        armature: The motor's inertia at each joint, in kg·m², which is added to the joint's.
    """
    joints = _select_joints(context, joints)
    for joint in joints:
        context.mj_spec.joint(joint).armature += armature
    speeds = broadcast_parameter(max_speed, joints, "max_speed")
    gains = broadcast_parameter(kd, joints, "kd")
    limits = broadcast_parameter(max_torque, joints, "max_torque")
    return {
        joint: _add_to_joint(
            context, joint, ("rad/s", "m/s"), (-speed, speed), limit, gain, kd=gain
        )
        for joint, speed, gain, limit in zip(joints, speeds, gains, limits, strict=True)
    }


def position(
    context: ActuatorBuildContext,
    *,
    joints: Sequence[str],
    kp: PerJoint,
    kd: NonNegative | list[NonNegative] | dict[str, NonNegative],
    max_torque: PerJoint,
    range: Range | dict[str, Range] | None = None,
    around_home: PerJoint | None = None,
    step: PerJoint | None = None,
    max_speed: PerJoint | None = None,
) -> dict[str, ActuatorSelection]:
    """Add a PD servo to each of `joints`: torque = kp · (command − position) − kd · velocity.

    Commands are limited to the joint's range.

    Args:
        kp: The stiffness, in N·m/rad.
        kd: The damping, in N·m·s/rad.
        max_torque: The torque limit, in N·m.
        range: Narrower bounds of the command, in rad: for all joints, or by name.
        around_home: The maximum distance of a command from the home position, in rad.
        step: The maximum distance of a command from the measured position, in rad.
        max_speed: The no-load speed, in rad/s.
    """
    joints, model, actions = _select_joints(context, joints), context.model, {}
    stiffness = broadcast_parameter(kp, joints, "kp")
    damping = broadcast_parameter(kd, joints, "kd")
    limits = broadcast_parameter(max_torque, joints, "max_torque")
    max_offsets = _broadcast_optional(around_home, joints, "around_home")
    steps = _broadcast_optional(step, joints, "step")
    speeds = _broadcast_optional(max_speed, joints, "max_speed")
    ranges = _expand_ranges("joint", range, joints)
    for item_index, joint in enumerate(joints):
        index = find_index(model, "joint", joint)
        low, high = model.jnt_range[index] if model.jnt_limited[index] else (-np.inf, np.inf)
        if joint in ranges:
            low, high = max(low, ranges[joint][0]), min(high, ranges[joint][1])
        if max_offset := max_offsets[item_index]:
            home = context.home[model.jnt_qposadr[index]]
            low, high = max(low, home - max_offset), min(high, home + max_offset)
        if not -np.inf < low < high:
            raise UserError(f"the joint {joint!r} has no valid command range; set `around_home`")
        gain, limit = stiffness[item_index], limits[item_index]
        bounds, joint_kd = (low, high), damping[item_index]
        action = _add_to_joint(context, joint, ("rad", "m"), bounds, limit, gain, gain, joint_kd)
        if speed := speeds[item_index]:
            convert_to_dc_motor(context.mj_spec.actuators[-1], limit, speed, gain, joint_kd)
        actions[joint] = action._replace(step=steps[item_index])
    return actions


def differential(
    context: ActuatorBuildContext,
    *,
    left: Sequence[str],
    right: Sequence[str],
    wheel_radius: Positive,
    track: Positive,
    forward: Range,
    max_turn: Positive,
    kd: Positive,
    max_torque: Positive,
    reversed: Sequence[str] = (),
    feedforward: NonNegative = 0.0,
    independent: bool = False,
    armature: NonNegative = 0.0,
) -> dict[str, ActuatorSelection]:
    """Add `forward` and `turn` commands, which a velocity servo on each wheel tracks.

    Args:
        left: The left wheel joints.
        right: The right wheel joints, equal in number.
        wheel_radius: In m.
        track: The distance between the left and right wheels, in m.
        forward: The range of the forward speed, in m/s. It must contain zero.
        max_turn: The yaw rate limit, in rad/s.
        kd: The gain of each wheel's servo, in N·m·s/rad.
        max_torque: The torque limit of each wheel, in N·m.
        reversed: The wheels whose positive rotation moves the robot backward.
        feedforward: Each wheel's additional torque per commanded speed, in N·m·s/rad.
        independent: Servo each wheel's own speed, instead of the mean speed of its side.
        armature: The motor's inertia at each wheel, in kg·m², which is added to the joint's.
    """
    left, right = _select_joints(context, left), _select_joints(context, right)
    wheels = _require_distinct([*left, *right])
    if not left or len(left) != len(right):
        raise UserError("`left` and `right` need the same nonzero number of wheels")
    if not forward[0] <= 0 <= forward[1] or forward[0] == forward[1]:
        raise UserError("forward: expected a [low, high] range that contains zero")
    reversed = expand_patterns("wheel", reversed, wheels)
    for wheel in wheels:
        disable_joint_actuators(context, wheel)
        joint = context.mj_spec.joint(wheel)
        joint.actfrcrange, joint.actfrclimited = [-max_torque, max_torque], True
        joint.armature += armature
    # Each command drives a weighted mean of wheel speeds. The two forces sum to the servo torques.
    forward_weight = wheel_radius / len(wheels)
    turn_weight = 2 * wheel_radius / (track * len(wheels))
    actions = {}
    for name, unit, bounds, weights in [
        ("forward", "m/s", forward, (forward_weight, forward_weight)),
        ("turn", "rad/s", (-max_turn, max_turn), (-turn_weight, turn_weight)),
    ]:
        tendon = context.mj_spec.add_tendon(name=f"{name} of {wheels[0]}")
        reset_defaults(tendon)
        for wheel in wheels:
            tendon.wrap_joint(wheel, weights[wheel in right] * (-1 if wheel in reversed else 1))
        gain = kd / (len(wheels) * weights[0] ** 2)
        trntype = mujoco.mjtTrn.mjTRN_TENDON
        actions[name] = add_actuator(context, trntype, tendon.name, unit, bounds, gain, 0, gain)
        context.mj_spec.actuators[-1].gainprm[0] *= 1 + feedforward / kd
    for side in (left, right) if independent else ():
        _add_slip_dampers(context, {wheel: -1 if wheel in reversed else 1 for wheel in side}, kd)
    return actions


def _add_slip_dampers(context: ActuatorBuildContext, signs: dict[str, int], kd: float) -> None:
    """Apply −`kd` · (speed − mean speed) to each wheel, with speeds multiplied by `signs`."""
    for wheel in signs:
        tendon = context.mj_spec.add_tendon(name=f"slip of {wheel}")
        reset_defaults(tendon)
        for other, sign in signs.items():
            tendon.wrap_joint(other, sign * ((other == wheel) - 1 / len(signs)))
        add_actuator(context, mujoco.mjtTrn.mjTRN_TENDON, tendon.name, "", (-1, 1), kd, 0, kd)


def _add_to_joint(
    context: ActuatorBuildContext,
    joint: str,
    units: tuple[str, str],
    bounds: Range,
    max_torque: float,
    gain: float,
    kp: float = 0.0,
    kd: float = 0.0,
) -> ActuatorSelection:
    unit = units[disable_joint_actuators(context, joint) == SLIDE]
    trntype = mujoco.mjtTrn.mjTRN_JOINT
    return add_actuator(context, trntype, joint, unit, bounds, gain, kp, kd, max_torque)


def _select_joints(context: ActuatorBuildContext, patterns: Sequence[str]) -> Sequence[str]:
    return _require_distinct(expand_scalar_joints(context.model, patterns))


def _expand_ranges(
    kind: str, ranges: Range | dict[str, Range] | None, names: Sequence[str]
) -> dict[str, Range]:
    if not isinstance(ranges, dict):
        ranges = dict.fromkeys(names, ranges) if ranges else {}
    if any(low >= high for low, high in ranges.values()):
        raise UserError("range: expected [low, high] with low below high")
    return expand_mapping(kind, ranges, names)


def _require_distinct(names: Sequence[str]) -> Sequence[str]:
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{duplicates[0]!r} is named twice")
    return names


def _broadcast_optional(
    values: PerJoint | None, names: Sequence[str], key: str
) -> Sequence[float | None]:
    """Return None for the names that have no value."""
    numbers = broadcast_parameter(0 if values is None else values, names, key, default=0)
    return [value or None for value in numbers.tolist()]
