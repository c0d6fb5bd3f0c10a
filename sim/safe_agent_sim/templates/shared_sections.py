"""The task file sections that all templates share."""

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.model.naming import SLIDE, get_qpos_columns, list_names, make_unique_name
from safe_agent_sim.physics.sensors import get_sensor_type, get_sensor_unit_and_requirement
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.yaml_writer import (
    Commented,
    mark_check,
    round_fixed,
    round_sig,
    unwrap_comment,
)

TD3_TRAINING: Document = {"algo": "pdo-td3", "recovery": "pdo-td3"}
_ONBOARD_SENSOR_NOISE = {
    "GYRO": 0.05,
    "ACCELEROMETER": 0.2,
    "TOUCH": 0.1,
    "FORCE": 0.1,
    "TORQUE": 0.01,
    "RANGEFINDER": 0.01,
}
_TERM_NOISE = {
    "joint_position": 0.002,
    "joint_velocity": 0.05,
    "gravity": 0.02,
    "base_spin": 0.05,
    "base_velocity": 0.05,
    "site_position": 0.002,
    "goal": 0.002,
    "object_position": 0.02,
    "range_scan": 0.01,
}
"""Standard deviations in the term's unit, typical of low-cost sensors."""
_MAX_SENSORS = 16


def build_timing(timestep: float, period: float, seconds: float) -> Document:
    """Return `period`, rounded to a multiple of `timestep`, and `episode_steps` for `seconds`."""
    period = float(f"{max(round(period / timestep), 1) * timestep:.12g}")
    comment = f"the robot's control period in seconds; a multiple of the timestep, {timestep:g}"
    steps = min(max(round(seconds / period), 1), 1000)
    return {"period": mark_check(period, comment), "episode_steps": steps}


def select_stable_integrator(model: mujoco.MjModel) -> Document:
    """Return the `physics` keys that select an implicit integrator, unless the model has one."""
    if model.opt.integrator >= int(mujoco.mjtIntegrator.mjINT_IMPLICIT):
        return {}
    return {"integrator": Commented("implicitfast", "Keeps stiff servos stable.")}


def build_home(analysis: ModelAnalysis, joints: list[int]) -> Commented:
    """Return the `home` section: `joints`, and every other coordinate that differs from `qpos0`."""
    model, pose = analysis.model, {}
    for joint in range(model.njnt):
        for label, column in get_qpos_columns(model, [joint]).items():
            value = analysis.home[column]
            if joint in joints or abs(value - model.qpos0[column]) > 1e-3:
                pose[label] = round_fixed(value)
                if model.jnt_limited[joint] and model.jnt_type[joint] >= SLIDE:
                    pose[label] = np.clip(pose[label], *model.jnt_range[joint])
    origin = "chosen within the joints' ranges" if analysis.keyframe is None else "from a keyframe"
    return mark_check(pose, f"the nominal initial pose, in rad and m; {origin}")


def build_joint_channels(analysis: ModelAnalysis, joints: list[int]) -> Document:
    """Return the `position` and `velocity` observations of `joints`."""
    other_joints = [joint for joint in range(analysis.model.njnt) if joint not in joints]
    selection = {"exclude": analysis.get_joint_names(other_joints)} if other_joints else {}
    if len(other_joints) >= len(joints):
        selection = {"joints": analysis.get_joint_names(joints)}
    terms = {"position": "joint_position", "velocity": "joint_velocity"}
    return {name: {"term": term, **selection} for name, term in terms.items() if joints}


def build_sensor_channels(analysis: ModelAnalysis, channels: Document) -> Document:
    """Return `channels`, then the model's onboard sensors unless there are too many."""
    return _add_sensors(analysis, channels, analysis.model.nsensor <= _MAX_SENSORS)


def _add_sensors(analysis: ModelAnalysis, channels: Document, enable_onboard: bool) -> Document:
    """Return `channels`, then the sensors that it lacks, commented out unless enabled."""
    model, entries = analysis.model, dict(channels)
    terms = map(unwrap_comment, channels.values())
    listed = {term["name"] for term in terms if term["term"] == "sensor"}
    for index, name in enumerate(list_names(model, "sensor")):
        if name in listed:
            continue
        is_enabled = enable_onboard and get_sensor_type(model, index) in _ONBOARD_SENSOR_NOISE
        requirement = get_sensor_unit_and_requirement(model, index)[1]
        comment = requirement and f"Requires: {requirement}."
        entry = Commented({"term": "sensor", "name": name}, comment, not is_enabled)
        entries[make_unique_name(name.replace(".", "_"), entries)] = entry
    return entries


def _estimate_noise(analysis: ModelAnalysis, channels: Document) -> dict[str, float]:
    """Return the standard deviation of each enabled channel that a sensor measures."""
    noise, sensor_names = {}, list_names(analysis.model, "sensor")
    for name, entry in channels.items():
        term = unwrap_comment(entry)
        is_disabled = isinstance(entry, Commented) and entry.is_disabled
        is_command = term["term"] == "goal" and "from_site" not in term
        if is_disabled or is_command or unwrap_comment(term.get("privileged")):
            continue
        std = _TERM_NOISE.get(term["term"])
        if term["term"] == "sensor":
            sensor_type = get_sensor_type(analysis.model, sensor_names.index(term["name"]))
            std = _ONBOARD_SENSOR_NOISE.get(sensor_type)
        if std:
            noise[name] = std
    return noise


def build_joint_range_constraint(
    analysis: ModelAnalysis, joints: list[int], limit: float
) -> Document:
    """Return a range constraint on the limited `joints` whose home is well inside their range."""
    low, high = analysis.get_joint_ranges(joints)
    home = analysis.home[analysis.model.jnt_qposadr[joints]]
    is_inside = np.isfinite(low) & (np.minimum(home - low, high - home) > 0.1 * (high - low))
    if not is_inside.any():
        return {}
    cost = {
        "term": "joint_position",
        "joints": analysis.get_joint_names(np.array(joints)[is_inside].tolist()),
        "margin": round_sig(0.02 * (high - low)[is_inside].min()),
    }
    return {"joint_range": Commented({"limit": limit, "cost": cost}, "Avoid the joint limits.")}


def build_reset(analysis: ModelAnalysis, joints: list[int], radians: float) -> Document:
    """Return the `reset` section: uniform noise of `radians`, scaled by size for a slide."""
    if not joints:
        return {}
    scales = analysis.select_by_joint_type(joints, radians, 0.2 * radians * analysis.size)
    names = analysis.get_joint_names(joints)
    return {"pose": {"term": "joint_noise", "scale": round_sig(scales.min()), "joints": names}}


def _note_other_robots(analysis: ModelAnalysis) -> None:
    """Add a note on the actuated joints outside the robot's tree, such as a second arm's."""
    model = analysis.model
    roots = model.body_rootid[model.jnt_bodyid]
    is_articulated = model.jnt_type >= SLIDE
    joints = sorted(analysis.joint_actuators) or np.flatnonzero(is_articulated).tolist()
    for root in dict.fromkeys(roots[joints].tolist()):
        if root != analysis.root:
            names = analysis.format_joint_names([joint for joint in joints if roots[joint] == root])
            analysis.notes.append(
                f"the robot is {analysis.body_names[analysis.root]}; the objective and the "
                f"constraints leave out {analysis.body_names[root]} and its joints: {names}"
            )


def complete_sections(analysis: ModelAnalysis, sections: Document) -> Document:
    """Add the hardware defaults that a template has not set, and the comments that all share.

    The defaults are the previous action, noise by channel, an action delay, and mass and friction
    ranges. The model's other sensors are listed, commented out.
    """
    _note_other_robots(analysis)
    channels = dict(sections["observations"])
    if all(unwrap_comment(entry)["term"] != "previous_action" for entry in channels.values()):
        channels["previous_action"] = {"term": "previous_action"}
    channels = _add_sensors(analysis, channels, enable_onboard=False)
    overrides = sections["randomise"]
    noise = _estimate_noise(analysis, channels) | unwrap_comment(overrides.get("noise", {}))
    randomization = {
        "mass": [0.8, 1.2],
        "friction": [0.7, 1.3],
        "action_delay": Commented([0, 1], "In control periods."),
        **overrides,
        "noise": Commented(noise, "Standard deviations, in each channel's unit."),
    }
    limit_comment = "Each `limit` is the allowed mean number of violating steps per episode."
    return sections | {
        "observations": mark_check(channels, "that the real robot can send these, in this order"),
        "constraints": Commented(sections["constraints"], limit_comment),
        "randomise": mark_check(randomization, "the model's uncertainty; ranges are scale factors"),
    }


def build_action_rate_penalty(command_widths: Floats) -> Document:
    """Return an action-rate penalty that averages 0.1 per step for uniform random commands."""
    return {"term": "action_change", "weight": -round_sig(0.6 / np.square(command_widths).sum())}


def build_constraint_entry(limit: float, comment: str, **cost: object) -> Commented:
    """Return a constraint entry with the `cost` term, marked CHECK with `comment`."""
    return mark_check({"limit": limit, "cost": cost}, comment)


def build_speed_constraint(limit: float, speed: float, **cost: object) -> Commented:
    """Return a constraint entry whose threshold is `speed`, in m/s."""
    comment = "in m/s, a safe speed near people"
    return build_constraint_entry(limit, comment, **cost, threshold=round_sig(speed))
