"""The position servos of a legged robot: the model's own where they suit, or else estimates."""

from typing import NamedTuple

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.model.control_laws import classify_actuator
from safe_agent_sim.model.transmissions import get_gear
from safe_agent_sim.model.urdf import find_mimic_joints, get_velocity_limits
from safe_agent_sim.templates.legs import Leg
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.stance import compute_soles, compute_stance_torques, has_closed_chain
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed, round_sig

_LEG_RANGE, _BIPED_RANGE, _OTHER_RANGE = 0.9, 0.5, 0.25
"""The largest distance in rad of a command from the home pose, for legs and for other joints."""
_SAG = 0.125
"""In rad: the deflection of a servo with the estimated gain under the stance's load."""
_MIN_LEVER = 0.3
"""The shortest lever arm to assume for the force on a foot, as a fraction of the leg's length."""
_BALANCE_STIFFNESS = 1.5
"""A biped's gain, as a multiple of its weight times the height of its center of mass."""
_MIN_GAIN_RATIO, _MAX_GAIN_RATIO = 0.4, 2.5
"""The range in which the model's own gains are kept, as multiples of the estimate."""
_DAMPING_TIME, _MIN_DAMPING_TIME = 1 / 30, 1 / 50
"""The ratio of damping to stiffness in s: for estimates, and the least for the model's servos."""
_MIN_FREQUENCY, _MAX_FRICTION_ERROR = 12.0, 0.02
"""An unloaded servo's least bandwidth in rad/s, and its largest error in rad from dry friction."""
_ESTIMATED_RATING = 6
"""The torque limit of a joint that has none in the model, as a multiple of the knee's load."""
_ROTOR_FREQUENCY = 2 * np.pi * 10
"""The natural frequency in rad/s of a typical geared rotor under its servo."""


class LegServos(NamedTuple):
    """The position servos of a legged robot. Arrays have one value for each of `joints`."""

    joints: list[int]
    max_offsets: Floats
    max_torques: Floats
    knee_load: float
    """The torque in N·m on a knee while all feet are down."""
    entry: Document
    """The entry of `actions`."""
    physics: Document
    fallback: Commented


def build_leg_servos(analysis: ModelAnalysis, legs: list[Leg]) -> LegServos:
    """Return servos for the actuated joints, or for every joint of a model without actuators."""
    model, joints = analysis.model, sorted(analysis.joint_actuators)
    joints = joints or sorted({*analysis.scalar_joints} - find_mimic_joints(model).keys())
    is_leg = np.isin(joints, [joint for leg in legs for joint in leg.joints])
    stance_torques = compute_stance_torques(analysis, legs)
    min_load = _MIN_LEVER * max(leg.length for leg in legs) * analysis.weight / len(legs)
    knee_load = max(float(np.abs(stance_torques[[leg.knee for leg in legs]]).mean()), min_load)
    ratings = [analysis.get_torque_limit(joint) for joint in joints]
    max_torques = np.array(
        [rating or round_sig(_ESTIMATED_RATING * knee_load) for rating in ratings]
    )
    estimates = _estimate_gains(analysis, legs, joints, is_leg, knee_load, max_torques)
    own_gains = np.array([_get_servo_gains(analysis, joint) for joint in joints]).T
    keeps_gains = _check_own_gains(
        analysis, legs, own_gains[0, is_leg], estimates[0, is_leg], knee_load
    )
    kp, kd = np.where(keeps_gains & (own_gains[0] > 0), own_gains, estimates)
    min_kd = _MIN_DAMPING_TIME * kp - model.dof_damping[model.jnt_dofadr[joints]]
    if len(legs) > 2 and (is_underdamped := is_leg & (kd < min_kd)).any():
        kd = np.where(is_underdamped, min_kd, kd)
        analysis.notes.append("the model's leg servos are underdamped, so the task raises their kd")
    max_offsets = np.where(is_leg, _BIPED_RANGE if len(legs) == 2 else _LEG_RANGE, _OTHER_RANGE)
    max_offsets = analysis.select_by_joint_type(joints, max_offsets, max_offsets * legs[0].length)
    gain_origin = "from the model" if keeps_gains else "estimated from the weight and the legs"
    torque_origin = "from the model" if all(ratings) else "estimated"
    entry = {
        "term": "position",
        "joints": analysis.get_joint_names(joints),
        "kp": mark_check(_format_values(kp), f"the real robot's servo gains; {gain_origin}"),
        "kd": _format_values(kd),
        "max_torque": mark_check(_format_values(max_torques), torque_origin),
        "around_home": round_sig(max_offsets),
    }
    if np.isfinite(rated_speeds := get_velocity_limits(model)[joints]).all():
        comment = "For a torque-speed curve, give the no-load speeds. These are the model's limits."
        entry["max_speed"] = Commented(_format_values(rated_speeds), comment, is_disabled=True)
    physics = {}
    if not model.dof_armature[model.jnt_dofadr[joints]].all():
        armature = round_sig(knee_load / _SAG / _ROTOR_FREQUENCY**2)
        physics["armature"] = mark_check(armature, "rotor inertia × gear ratio², in kg·m²")
    # These offsets make the home pose the equilibrium under the robot's weight.
    offsets = stance_torques[joints] / kp * (not has_closed_chain(analysis, legs))
    fallback = _build_fallback(
        analysis, joints, np.clip(offsets, -0.8 * max_offsets, 0.8 * max_offsets)
    )
    return LegServos(joints, max_offsets, max_torques, knee_load, entry, physics, fallback)


def _estimate_gains(
    analysis: ModelAnalysis,
    legs: list[Leg],
    joints: list[int],
    is_leg: Mask,
    knee_load: float,
    max_torques: Floats,
) -> Floats:
    """Return kp and kd, [2, len(joints)], that hold the stance and move each link promptly."""
    model, dofs = analysis.model, analysis.model.jnt_dofadr[joints]
    stiffness, damping_time = knee_load / _SAG, _DAMPING_TIME
    if len(legs) == 2:
        height = analysis.data.subtree_com[analysis.root, 2] - compute_soles(analysis, legs)[0, 2]
        stiffness, damping_time = _BALANCE_STIFFNESS * analysis.weight * height, 2 * _DAMPING_TIME
    inertias, damping = analysis.get_inertias(joints, others_free=True), model.dof_damping[dofs]
    min_kp = _MIN_FREQUENCY * (inertias * _MIN_FREQUENCY + damping)
    min_kp += model.dof_frictionloss[dofs] / _MAX_FRICTION_ERROR
    kp = np.where(is_leg, stiffness, np.minimum(stiffness, max_torques / _OTHER_RANGE))
    kp = np.maximum(kp, min_kp)
    kd = np.maximum(np.maximum(damping_time * kp, np.sqrt(kp * inertias)) - damping, 0)
    return np.array([np.broadcast_to(round_sig(gains), len(joints)) for gains in (kp, kd)])


def _check_own_gains(
    analysis: ModelAnalysis, legs: list[Leg], own_kp: Floats, estimates: Floats, knee_load: float
) -> bool:
    """Return whether the model's leg gains `own_kp` suit walking, and note why if they do not."""
    if not own_kp.all():
        return False
    stiffness, estimate = float(np.median(own_kp)), float(np.median(estimates))
    if stiffness < _MIN_GAIN_RATIO * knee_load / _SAG:
        flaw = "too soft to stand"
    elif len(legs) > 2 and stiffness > _MAX_GAIN_RATIO * estimate:
        flaw = "too stiff to absorb a footfall"
    else:
        return True
    analysis.notes.append(
        f"the model's leg servos, with kp {stiffness:g}, are {flaw}; the task uses {estimate:g}"
    )
    return False


def _build_fallback(analysis: ModelAnalysis, joints: list[int], offsets: Floats) -> Commented:
    """Return a fallback that commands the home pose plus `offsets`, within the joint ranges."""
    low, high = analysis.get_joint_ranges(joints)
    commands = analysis.home[analysis.model.jnt_qposadr[joints]] + offsets
    commands = round_fixed(np.clip(commands, low + 1e-3, high - 1e-3))
    values = dict(zip(analysis.get_joint_names(joints), commands, strict=True))
    comment = "on fallback, the servos step to these commands, which hold the standing pose"
    return mark_check({"kind": "constant", "values": values}, comment)


def _get_servo_gains(analysis: ModelAnalysis, joint: int) -> tuple[float, float]:
    """Return kp and kd of the model's PD servo at `joint`, in joint units; zeros if it has none."""
    model, index = analysis.model, analysis.joint_actuators.get(joint)
    if index is None or classify_actuator(model, index).kind != "position":
        return 0.0, 0.0
    if model.actuator_biastype[index] != mujoco.mjtBias.mjBIAS_AFFINE:
        return 0.0, 0.0
    kp, kd = np.abs(model.actuator_biasprm[index, 1:3]) * get_gear(model, index) ** 2
    return float(kp), float(kd)


def _format_values(values: Floats) -> float | list[float]:
    """Return `values` with the digits that a model gives them, as a scalar if all are equal."""
    rounded = [float(f"{value:.4g}") for value in values]
    return rounded[0] if len(set(rounded)) == 1 else rounded
