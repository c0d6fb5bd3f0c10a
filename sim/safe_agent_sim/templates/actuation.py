"""The `actions` section and the fallback of a generated task."""

from itertools import groupby
from typing import NamedTuple

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.config_io import Document
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.model.actuators import ActuatorInfo, ActuatorSelection, build_actuator_info
from safe_agent_sim.model.control_laws import classify_actuator, is_control_limited
from safe_agent_sim.model.grippers import find_gripper_actuators
from safe_agent_sim.model.transmissions import get_actuated_joint, get_gear
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed, round_sig

SERVO_FREQUENCY = 20.0
"""The natural frequency in rad/s: fast, but well damped at common timesteps."""
HOLD_FALLBACK = mark_check({"kind": "hold", "channel": "position"}, "the action without the policy")


class Actuation(NamedTuple):
    """The `actions` section and the fallback, with the properties that templates need."""

    actions: Document
    fallback: Commented
    joints: list[int]
    """The directly actuated joints."""
    command_widths: Floats
    """The width of each command's range."""


def build_actuation(analysis: ModelAnalysis, period: float) -> Actuation:
    """Use the model's actuators, or add position servos around the home pose if it has none."""
    model = analysis.model
    if not analysis.actuators:
        if not analysis.independent_joints:
            raise UserError("the model has no actuator, and no hinge or slide to add one to")
        joints = analysis.independent_joints
        max_offset = analysis.select_by_joint_type(joints, 0.5, 0.1 * analysis.size)
        entry = build_position_servos(analysis, joints, max_offset)
        entry["around_home"] = round_sig(max_offset)
        servos = Commented(entry, "The model has no actuators, so this adds position servos.")
        return Actuation({"servos": servos}, HOLD_FALLBACK, joints, 2 * max_offset)

    mujoco.mj_forward(model, analysis.data)
    ranges = {index: _estimate_control_range(analysis, index) for index in analysis.actuators}
    actions: Document = {}
    for bounds, group in groupby(ranges, ranges.get):
        names = [analysis.actuator_names[index] for index in group]
        entry = {"term": "actuators", "names": names}
        if bounds:
            entry["range"] = mark_check(list(bounds), "estimated: the model has no ctrlrange")
        actions[f"drives_{len(actions) + 1}" if actions else "drives"] = entry
    actuators = {
        index: build_actuator_info(
            model, analysis.actuator_names[index], ActuatorSelection(index, bounds), analysis.home
        )
        for index, bounds in ranges.items()
    }
    joints = sorted(analysis.joint_actuators)
    command_widths = np.array([actuator.high - actuator.low for actuator in actuators.values()])
    fallback = _select_fallback(analysis, actuators, joints, period)
    return Actuation(actions, fallback, joints, command_widths)


def build_position_servos(analysis: ModelAnalysis, joints: list[int], error: Floats) -> Document:
    """Return a `position` entry: critically damped servos that saturate at `error` in rad or m."""
    torque_limits, inertias = analysis.estimate_torque_limits(joints), analysis.get_inertias(joints)
    kp = torque_limits / error
    if not analysis.is_mobile:
        friction_gain = _compute_friction_gain(analysis, joints, error)
        kp = np.minimum(kp, inertias * SERVO_FREQUENCY**2 + friction_gain)
    origin = "from the model" if all(map(analysis.get_torque_limit, joints)) else "estimated"
    return {
        "term": "position",
        "joints": analysis.get_joint_names(joints),
        "kp": mark_check(round_sig(kp), "the gains of the real robot's servos"),
        "kd": round_sig(2 * np.sqrt(kp * inertias)),
        "max_torque": mark_check(round_sig(torque_limits), origin),
    }


def _compute_friction_gain(analysis: ModelAnalysis, joints: list[int], error: Floats) -> Floats:
    """Return the gain that compensates for each joint's passive damping and friction."""
    model, dofs = analysis.model, analysis.model.jnt_dofadr[joints]
    damping, friction = model.dof_damping[dofs], model.dof_frictionloss[dofs]
    return np.asarray(damping * SERVO_FREQUENCY / 2 + 2 * friction / error)


def _estimate_control_range(analysis: ModelAnalysis, index: int) -> tuple[float, float] | None:
    model, joint = analysis.model, get_actuated_joint(analysis.model, index)
    if is_control_limited(model, index):
        return None
    actuator = build_actuator_info(model, "", ActuatorSelection(index, (-1, 1)), analysis.home)
    if actuator.law.kind == "position" and joint is not None and model.jnt_limited[joint]:
        lengths = get_gear(model, index) * model.jnt_range[joint]
        low, high = sorted(map(actuator.law.compute_holding_control, lengths.tolist()))
        return round_fixed(low), round_fixed(high)
    half_range = 1.0
    if actuator.law.kind == "effort" and actuator.gain:
        if joint is not None and (gear := get_gear(model, index)):
            torque_limit = analysis.estimate_torque_limits([joint])[0]
            half_range = round_sig(torque_limit / abs(gear * actuator.gain))
        elif np.isfinite(actuator.max_force):
            half_range = round_sig(actuator.max_force / abs(actuator.gain))
    center = round_fixed(_compute_home_command(analysis, index))
    return center - half_range, center + half_range


def _compute_home_command(analysis: ModelAnalysis, index: int) -> float:
    law = classify_actuator(analysis.model, index)
    length = float(analysis.data.actuator_length[analysis.model.actuator_outadr[index]])
    return law.compute_holding_control(length) if law.kind == "position" else 0.0


def _select_fallback(
    analysis: ModelAnalysis, actuators: dict[int, ActuatorInfo], joints: list[int], period: float
) -> Commented:
    names, grippers = analysis.actuator_names, find_gripper_actuators(analysis.model, analysis.home)
    observed = set(analysis.get_joint_names([*analysis.joints, *joints]))
    values, without_feedback, has_feedback, are_passive_at_zero = {}, [], False, True
    for index, actuator in actuators.items():
        command = round_fixed(_compute_home_command(analysis, index))
        values[names[index]] = float(np.clip(command, actuator.low, actuator.high))
        kind, accepts_zero = actuator.law.kind, actuator.low <= 0 <= actuator.high
        are_passive_at_zero &= accepts_zero and kind not in ("position", "unknown")
        if actuator.position_gains.keys() & observed:
            has_feedback = True
        elif not (accepts_zero and kind == "velocity"):
            without_feedback.append(index)
    if (has_feedback or without_feedback) and grippers.issuperset(without_feedback) and observed:
        if not without_feedback:
            return HOLD_FALLBACK
        initial_commands = {names[index]: values[names[index]] for index in without_feedback}
        comment = "`values` are the grippers' commands until the policy's first command"
        return mark_check(HOLD_FALLBACK.value | {"values": initial_commands}, comment)
    if are_passive_at_zero:
        if all(map(_supports_damping, actuators.values())):
            # A larger gain would overshoot within one period, and destabilize the lightest joint.
            inertia = analysis.get_inertias(joints, others_free=True).min()
            gain = round_sig(0.5 * inertia / period)
            entry = {"kind": "damp", "channel": "velocity", "gain": gain}
            return mark_check(entry, "the fallback only damps the joints, so the robot sinks")
        return mark_check({"kind": "zero"}, "that zero commands are a safe fallback")
    unclassified = [names[index] for index in actuators if actuators[index].law.kind == "unknown"]
    if unclassified:
        raise UserError(
            f"cannot generate a fallback: the control of actuator {unclassified[0]!r} is not a "
            "position, velocity or effort; write the task with a fallback of the kind 'constant'"
        )
    comment = "on fallback, servos step to these commands: the home pose"
    return mark_check({"kind": "constant", "values": values}, comment)


def _supports_damping(actuator: ActuatorInfo) -> bool:
    is_motor = actuator.law.kind == "effort" and actuator.gain != 0
    return is_motor and actuator.joint in actuator.length_ratios
