"""The commands, odometry and fallback of a wheeled robot's task, by the type of its drive."""

import math
from typing import NamedTuple

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.config_io import Document
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.templates.actuation import HOLD_FALLBACK, build_position_servos
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.wheel_analysis import (
    UP,
    Drivetrain,
    Wheel,
    get_forward_direction,
    get_wheel_motor,
)
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed, round_sig


class _MotorSizing(NamedTuple):
    bandwidth: float
    """The inverse of the time constant with which the servos move the robot's mass, in 1/s."""
    acceleration: float
    """Of the base at an estimated torque limit, in m/s²."""


_ROLLING_SIZING, _SKIDDING_SIZING = _MotorSizing(50.0, 3.0), _MotorSizing(800.0, 3.0)
"""More than two driven wheels must overcome their own sideways friction to turn the base."""
_ARMATURE_RATIO = 0.5
"""A geared motor's inertia at the wheel, relative to the wheel's share of the robot's inertia."""
_MAX_TURN_RATE = 2.0
_MAX_SPEED_ERROR = 0.04
"""The tolerated fraction of a wheel's top speed that its damping or friction takes."""
_TURN_SHARE = 0.3
"""The fraction of a differential drive's wheel speed that is reserved for turning."""
_RAMP_SECONDS = 0.5
"""The shortest time in which a command may rise from zero to its limit."""
_ZERO_FALLBACK = mark_check({"kind": "zero"}, "that the base brakes on a command of zero")


class BaseDrive(NamedTuple):
    """The sections of a task that depend on how the base is driven."""

    actions: Document
    channels: Document
    fallback: Commented
    max_rates: dict[str, float]
    command_widths: Floats
    speed: float
    """The top speed, in m/s."""
    faces_x: bool
    """Whether the base moves mainly along its +x axis."""


class _WheelServos(NamedTuple):
    """Values that suit every driven wheel: in N·m·s/rad, and m/s at the rim."""

    kd: float
    damping: float
    max_rim_speed: float
    motor_keys: Document
    """`max_torque`, and `armature` if the model has none."""


def build_wheel_drive(analysis: ModelAnalysis, drivetrain: Drivetrain, speed: float) -> BaseDrive:
    """Return a differential drive if the wheels form one, or else a command for each wheel.

    `speed` is the top speed in m/s, unless the model's limits are lower.
    """
    wheels = drivetrain.wheels
    forward = get_forward_direction(wheels)
    sides = np.array([wheel.offset for wheel in wheels]) @ np.cross(UP, forward)
    sides -= sides.mean()
    is_differential = (
        not drivetrain.steering_joints
        and all(abs(wheel.rolling_direction @ forward) > 0.99 for wheel in wheels)
        and 2 * (sides > 1e-4).sum() == 2 * (sides < -1e-4).sum() == len(wheels)
    )
    if is_differential:
        return _build_differential_drive(analysis, wheels, forward, sides, speed)
    return _build_separate_drives(analysis, drivetrain, speed)


def build_planar_drive(analysis: ModelAnalysis, speed: float, radius: float) -> BaseDrive:
    """Return a holonomic drive for a base on planar joints, whose footprint has `radius` m."""
    body, joint = analysis.body_names[analysis.root], analysis.model.body_jntadr[analysis.root]
    inertias = analysis.get_inertias([joint, joint + 2])
    dofs = analysis.model.jnt_dofadr[[joint, joint + 2]]
    bandwidth, acceleration = _ROLLING_SIZING
    gains = np.maximum(bandwidth * inertias, analysis.model.dof_damping[dofs] / _MAX_SPEED_ERROR)
    max_speed, max_turn = round_sig(speed / 2**0.5), round_sig(min(_MAX_TURN_RATE, speed / radius))
    efforts = inertias * acceleration / [1, radius]
    efforts += analysis.model.dof_damping[dofs] * [max_speed, max_turn]
    entry = {
        "term": "holonomic",
        "body": body,
        "max_speed": mark_check(max_speed, "in m/s along each axis, and the turn rate in rad/s"),
        "max_turn": max_turn,
        "kd": list(map(round_sig, gains)),
        "max_effort": mark_check(list(map(round_sig, efforts)), "estimated, in N and N·m"),
    }
    analysis.notes.append(
        "the base moves on planar joints instead of wheels, so it cannot slip or tip; velocity "
        "commands along the base's axes replace the actuators of those joints"
    )
    limits = {"forward": max_speed, "left": max_speed, "turn": max_turn}
    channels = {
        "base_velocity": Commented({"term": "base_velocity", "body": body}, "From odometry."),
        "spin": {"term": "base_spin", "body": body},
    }
    widths = 2 * np.array([*limits.values()])
    rates = _build_max_rates(limits)
    return BaseDrive({"base": entry}, channels, _ZERO_FALLBACK, rates, widths, speed, False)


def _build_differential_drive(
    analysis: ModelAnalysis, wheels: list[Wheel], forward: Floats, sides: Floats, speed: float
) -> BaseDrive:
    """`forward` is a unit vector, and `sides` each wheel's offset to the left of it in m."""
    names = np.array(analysis.get_joint_names([wheel.joint for wheel in wheels]))
    servos = _estimate_servos(analysis, wheels, speed / (1 - _TURN_SHARE), has_feedforward=True)
    speed = _round_down(min(speed, (1 - _TURN_SHARE) * servos.max_rim_speed))
    half_track = np.abs(sides).mean()
    # Wheels ahead of and behind the center skid sideways, which acts like a wider track.
    half_track += np.var([wheel.offset @ forward for wheel in wheels]) / half_track
    max_turn = _round_down(min(_MAX_TURN_RATE, (servos.max_rim_speed - speed) / half_track))
    entry = {
        "term": "differential",
        "left": names[sides > 0].tolist(),
        "right": names[sides < 0].tolist(),
        "wheel_radius": round(float(np.mean([wheel.radius for wheel in wheels])), 4),
        "track": round_fixed(2 * half_track),
        "forward": mark_check([-round_sig(speed / 4), speed], "in m/s, and the turn rate in rad/s"),
        "max_turn": max_turn,
        "kd": round_sig(servos.kd),
        **servos.motor_keys,
    }
    is_reversed = [wheel.rolling_direction @ forward < 0 for wheel in wheels]
    if any(is_reversed):
        entry["reversed"] = names[is_reversed].tolist()
    if servos.damping:
        comment = "Compensates for the damping of the wheel joints."
        entry["feedforward"] = Commented(float(f"{servos.damping:.4g}"), comment)
    if len(wheels) > 2:
        entry["independent"] = True
        entry["track"] = mark_check(entry["track"], "the effective track, which includes skidding")
        analysis.notes.append(
            f"the {len(wheels)} driven wheels are modeled as skid steering; if they are mecanum "
            "wheels, the policy does not use their sideways motion"
        )
    return BaseDrive(
        {"wheels": Commented(entry, "The commands are a forward speed and a turn rate.")},
        {"wheels": {"term": "joint_velocity", "joints": [*entry["left"], *entry["right"]]}},
        _ZERO_FALLBACK,
        _build_max_rates({"forward": speed, "turn": max_turn}),
        np.array([1.25 * speed, 2 * max_turn]),
        speed,
        faces_x=bool(forward[0] > 0.99),
    )


def _build_separate_drives(
    analysis: ModelAnalysis, drivetrain: Drivetrain, speed: float
) -> BaseDrive:
    wheels, steering_joints = drivetrain.wheels, drivetrain.steering_joints
    servos = _estimate_servos(analysis, wheels, speed, has_feedforward=False)
    names = analysis.get_joint_names([wheel.joint for wheel in wheels])
    max_speed = _round_down(servos.max_rim_speed / max(wheel.radius for wheel in wheels))
    entry = {
        "term": "velocity",
        "joints": names,
        "max_speed": mark_check(max_speed, "in rad/s"),
        "kd": round_sig(servos.kd),
        **servos.motor_keys,
    }
    # Wheel angles grow without bound, so they are not observed.
    actions, channels = {"wheels": entry}, {"wheels": {"term": "joint_velocity", "joints": names}}
    fallback, widths = _ZERO_FALLBACK, [2 * max_speed] * len(wheels)
    if steering_joints:
        actions["steering"] = _build_steering_servos(analysis, steering_joints)
        joint_names = analysis.get_joint_names(steering_joints)
        channels["position"] = {"term": "joint_position", "joints": joint_names}
        fallback = mark_check(HOLD_FALLBACK.value, "the wheels brake, and the steering holds")
        ranges = np.ptp(analysis.get_joint_ranges(steering_joints), axis=0)
        widths += np.minimum(ranges, math.pi).tolist()
    rates = _build_max_rates(dict.fromkeys(names, max_speed))
    speed = servos.max_rim_speed
    return BaseDrive(actions, channels, fallback, rates, np.array(widths), speed, faces_x=False)


def _build_steering_servos(analysis: ModelAnalysis, joints: list[int]) -> Document:
    """Return a `position` entry whose servos saturate at an error of 0.2 rad."""
    entry = build_position_servos(analysis, joints, np.full(len(joints), 0.2))
    return entry | {"around_home": round_fixed(math.pi / 2)}


def _estimate_servos(
    analysis: ModelAnalysis, wheels: list[Wheel], speed: float, has_feedforward: bool
) -> _WheelServos:
    """Use the model's gain and limits where it has them. `speed` bounds the rim speed, in m/s."""
    model, joints = analysis.model, [wheel.joint for wheel in wheels]
    sizing = _SKIDDING_SIZING if len(wheels) > 2 else _ROLLING_SIZING
    radius, dofs = float(np.mean([wheel.radius for wheel in wheels])), model.jnt_dofadr[joints]
    damping, friction = model.dof_damping[dofs].mean(), model.dof_frictionloss[dofs].max()
    motors = [get_wheel_motor(analysis, joint) for joint in joints]
    max_torque, max_speed, model_kd = np.min(motors, axis=0)
    if 0.9 * max_torque <= friction:
        raise UserError(
            f"the wheels' torque limit, {max_torque:g} N·m, cannot overcome their frictionloss, "
            f"{friction:g} N·m"
        )
    if damping:
        max_speed = min(max_speed, (0.9 * max_torque - friction) / damping)
    if max_speed * radius < speed:
        analysis.notes.append(
            f"the model limits the wheels to {max_speed:.2g} rad/s, which is "
            f"{max_speed * radius:.2g} m/s; raise the limits under `actions` if the robot is faster"
        )
    max_speed = min(max_speed, speed / radius)

    load_inertia = model.body_subtreemass[analysis.root] * radius**2 / len(wheels)
    kd = max(sizing.bandwidth * load_inertia, friction / (_MAX_SPEED_ERROR * max_speed))
    if not has_feedforward:
        kd = max(kd, damping / _MAX_SPEED_ERROR)
    # MuJoCo's contact solver ignores a servo's implicit damping, so the wheel chatters unless its
    # own inertia gives the servo a time constant of two timesteps.
    min_time_constant, own_inertia = 2 * model.opt.timestep, analysis.get_inertias(joints).min()
    stable_inertia = (kd + damping) * min_time_constant
    wheel_inertia = max(own_inertia, _ARMATURE_RATIO * load_inertia, stable_inertia)
    kd = max(kd, min(model_kd, wheel_inertia / min_time_constant - damping))
    if model_kd and round_sig(kd) != round_sig(model_kd):
        reason = "can chatter at this timestep" if model_kd > kd else "is too low to track a speed"
        analysis.notes.append(
            f"the gain of the model's wheel servos, {model_kd:.3g} N·m·s/rad, {reason}; "
            f"`kd` is {round_sig(kd):g}"
        )

    origin = "from the model"
    if math.isinf(max_torque):
        inertial_torque = (load_inertia + wheel_inertia) * sizing.acceleration / radius
        max_torque, origin = inertial_torque + damping * max_speed + friction, "estimated"
    keys = {"max_torque": mark_check(round_sig(max_torque), f"of each wheel, in N·m; {origin}")}
    if wheel_inertia > own_inertia:
        armature = round_sig(wheel_inertia - own_inertia)
        keys["armature"] = mark_check(armature, "rotor inertia × gear ratio², in kg·m²; estimated")
    return _WheelServos(float(kd), float(damping), float(max_speed * radius), keys)


def _build_max_rates(limits: dict[str, float]) -> dict[str, float]:
    return {name: round_sig(limit / _RAMP_SECONDS) for name, limit in limits.items()}


def _round_down(value: float) -> float:
    """Round toward zero to two significant figures, so that a limit is not exceeded."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(round_sig(math.floor(value / unit + 1e-6) * unit))
