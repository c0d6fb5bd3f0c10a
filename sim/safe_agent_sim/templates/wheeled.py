"""The task template for a wheeled robot."""

import mujoco
import numpy as np

from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.model.control_laws import classify_actuator
from safe_agent_sim.model.naming import list_names, make_unique_name
from safe_agent_sim.model.transmissions import compute_length_ratios
from safe_agent_sim.scene.arena import is_placeable
from safe_agent_sim.templates.base_drives import BaseDrive, build_planar_drive, build_wheel_drive
from safe_agent_sim.templates.floating_base import place_on_floor
from safe_agent_sim.templates.geom_extents import compute_extents
from safe_agent_sim.templates.joint_locking import build_unlocked_home, lock_other_joints
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.shared_sections import (
    TD3_TRAINING,
    build_action_rate_penalty,
    build_constraint_entry,
    build_timing,
    select_stable_integrator,
)
from safe_agent_sim.templates.wheel_analysis import (
    UP,
    Drivetrain,
    Wheel,
    build_drivetrain,
    compute_tipping_speed,
    find_skids,
    find_wheels,
    select_solid_geoms,
)
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed, round_sig

_MAX_SPEED = 1.0
"""In m/s: a slow walk."""
_MAX_TILT = 0.35
"""In rad."""
_RIGID_TIMESTEP = 0.005
"""In s."""
_TRAVEL_KEYFRAMES = ("stow", "stowed", "tuck", "tucked", "travel")


def build_wheeled_task(analysis: ModelAnalysis) -> Document | None:
    """Return a navigation task with obstacles, for a base on wheels or on planar joints."""
    model, root = analysis.model, analysis.root
    if not is_placeable(model, root):
        return None
    base_joints = np.flatnonzero(model.jnt_bodyid == root).tolist()
    _set_travel_pose(analysis, base_joints)
    radius = _compute_footprint_radius(analysis)
    speed = min(4 * radius, _MAX_SPEED)
    physics: Document = {}
    if analysis.has_free_base:
        if len(wheels := find_wheels(analysis)) < 2:
            return None
        physics, floor = place_on_floor(analysis)
        _lower_onto_floor(analysis, floor)
        physics |= _free_rigid_casters(analysis, wheels)
        drivetrain = build_drivetrain(analysis, wheels)
        physics |= _select_timestep(analysis, drivetrain)
        # The fallback brakes as hard as the wheels can.
        speed = min(speed, compute_tipping_speed(analysis, wheels))
        drive = build_wheel_drive(analysis, drivetrain, speed)
        base_joints += [wheel.joint for wheel in drivetrain.wheels]
        base_joints += [*drivetrain.steering_joints, *drivetrain.passive_joints]
    else:
        is_actuated = analysis.joint_actuators.keys() >= set(base_joints)
        if model.jnt_limited[base_joints].any() or not (is_actuated or analysis.requested_kind):
            return None
        drive = build_planar_drive(analysis, speed, radius)
    physics |= select_stable_integrator(model) | lock_other_joints(analysis, base_joints)
    if "locked_joints" in physics:
        analysis.notes.append(
            f"in that pose the footprint has a radius of {radius:.2f} m, which sets the clearance; "
            "a keyframe named `stow` selects another pose"
        )
    _note_scenery(analysis)
    return _build_sections(analysis, drive, physics, radius)


def _build_sections(
    analysis: ModelAnalysis, drive: BaseDrive, physics: Document, radius: float
) -> Document:
    """Lengths scale with the footprint's `radius` in m, and times with the time to drive it."""
    body, time_scale = analysis.body_names[analysis.root], radius / drive.speed
    period = 0.1 if time_scale < 1 else 0.2
    timing = build_timing(analysis.model.opt.timestep, period, seconds=max(25 * time_scale, 12))
    period = timing["period"].value
    height = analysis.compute_bounds()[1, 2] + 0.02
    scanner = make_unique_name("scanner", analysis.site_names)
    site = {"body": body, "at": [0, 0, round_fixed(height - analysis.data.xpos[analysis.root, 2])]}
    scan = {"term": "range_scan", "site": scanner, "range": round_sig(5 * radius), "rays": 24}
    goal, obstacles = {"body": body, "objects": "goal"}, {"body": body, "objects": "obstacles"}
    channels = drive.channels | {
        "scan": scan | {"field_of_view": 240 if drive.faces_x else 360},
        "goal": {"term": "object_position", **goal},
    }
    rewards = {
        "approach": {"term": "progress", **goal, "weight": round_sig(1 / (drive.speed * period))},
        "arrive": {"term": "reached", **goal},
        "alive": {"term": "alive", "weight": 0.3},
        "smooth": build_action_rate_penalty(drive.command_widths),
        "steady": {"term": "yaw_rate", "body": body, "weight": -round_sig(0.1 * time_scale**2)},
    }
    clearance = build_constraint_entry(
        round(1 / period),
        "the margin is the robot's radius plus a clearance, in m",
        term="inside",
        **obstacles,
        margin=round_sig(1.25 * radius),
    )
    collision = {"term": "inside", **obstacles, "margin": round_sig(radius)}
    terminations = {"collided": Commented(collision, "The footprint's circle touches an obstacle.")}
    if analysis.has_free_base:
        terminations["tipped"] = Commented({"term": "tilt", "body": body, "threshold": _MAX_TILT})
    pushes = {"body": body, "force": round_sig(0.1 * analysis.weight), "every": 5}
    return timing | {
        "description": "Drive to a goal, clear of obstacles, and stop there",
        "physics": physics,
        "home": build_unlocked_home(analysis, physics),
        "sites": {scanner: mark_check(site, "the range scanner's position; it faces +x")},
        "actions": drive.actions,
        "arena": _build_arena(body, radius, height),
        "observations": channels,
        "rewards": rewards,
        "success": {"term": "inside", **goal},
        "metrics": {"goal_distance": {"term": "object_distance", **goal}},
        "constraints": {"clearance": clearance},
        "terminations": terminations,
        "randomise": {"gains": [0.9, 1.1], "pushes": pushes},
        "safety": {
            "fallback": drive.fallback,
            "max_rate": mark_check(drive.max_rates, "the base's acceleration limits"),
        },
        "training": _build_training(time_scale / period),
    }


def _build_training(steps_per_radius: float) -> Document:
    """Scale the horizon and the exploration to the steps in which the base drives its radius."""
    gamma = round_fixed(np.clip(1 - 0.2 / steps_per_radius, 0.95, 0.99))
    settings = {"gamma": gamma}
    if (hold_steps := min(round(steps_per_radius / 6), 5)) > 1:
        settings["pdo-td3"] = {"hold_steps": hold_steps, "return_steps": 2 * hold_steps}
    return TD3_TRAINING | {"minutes": 5, "settings": settings}


def _build_arena(body: str, radius: float, height: float) -> Document:
    """The keepouts leave room to pass between any two obstacles, so every goal is reachable."""
    size = round_sig(0.6 * radius)
    obstacles = {"count": 6, "radius": size, "keepout": round_sig(2.1 * radius)}
    objects = {
        "robot": {"body": body, "keepout": size},
        "goal": mark_check({"radius": size, "keepout": size}, "the tolerance of a goal, in m"),
        "obstacles": obstacles | {"height": round_sig(2 * max(height, radius))},
    }
    return {"half_width": round_sig(8 * radius), "objects": objects}


def _set_travel_pose(analysis: ModelAnalysis, base_joints: list[int]) -> None:
    """Set the home pose for driving: the base at its origin, and any arm stowed if possible."""
    model, names = analysis.model, list_names(analysis.model, "key")
    key = next((names.index(name) for name in _TRAVEL_KEYFRAMES if name in names), None)
    if key is not None:
        analysis.keyframe, analysis.home[:] = key, model.key_qpos[key]
        # Such a keyframe may consist of servo targets alone.
        for index in analysis.actuators if (model.key_qpos[key] == model.qpos0).all() else []:
            if (law := classify_actuator(model, index)).kind == "position":
                control = model.key_ctrl[key, model.actuator_ctrladr[index]]
                length = (control - law.compute_holding_control(0.0)) / law.control_per_unit
                for joint, ratio in compute_length_ratios(model, index).items():
                    analysis.home[model.jnt_qposadr[joint]] = length / ratio
    # The arena samples the initial position and heading.
    start = model.jnt_qposadr[base_joints[0]]
    columns = slice(start, start + (7 if analysis.has_free_base else 3))
    analysis.home[columns] = model.qpos0[columns]
    analysis.set_pose(analysis.home)


def _lower_onto_floor(analysis: ModelAnalysis, floor: float) -> None:
    """Put the lowest solid point at the height `floor` in m, so that no episode starts falling."""
    depth = compute_extents(analysis.model, analysis.data, select_solid_geoms(analysis), -UP[None])
    analysis.home[analysis.base_qpos][2] += floor + depth[0]
    analysis.set_pose(analysis.home)


def _free_rigid_casters(analysis: ModelAnalysis, wheels: list[Wheel]) -> Document:
    """Return the `physics` keys that stop the base's own geoms from dragging on the floor."""
    model, names = analysis.model, list_names(analysis.model, "geom")
    skids = [
        names[geom]
        for geom in find_skids(analysis, wheels)
        if model.geom_condim[geom] > 1 or model.geom_priority[geom] <= 0
    ]
    if not skids:
        return {}
    analysis.notes.append(
        "the geoms in physics.frictionless are rigid with the base and touch the floor, "
        "so they are taken to be casters"
    )
    return {"frictionless": mark_check(skids, "that these are casters")}


def _select_timestep(analysis: ModelAnalysis, drivetrain: Drivetrain) -> Document:
    """Lengthen the timestep, in `analysis` too, if locking leaves one rigid body on two wheels."""
    model = analysis.model
    has_other_joints = drivetrain.steering_joints or drivetrain.passive_joints
    if has_other_joints or len(drivetrain.wheels) > 2 or model.opt.timestep >= _RIGID_TIMESTEP:
        return {}
    comment = f"A rigid body on two wheels does not need the model's {model.opt.timestep:g}."
    model.opt.timestep = _RIGID_TIMESTEP
    return {"timestep": Commented(_RIGID_TIMESTEP, comment)}


def _compute_footprint_radius(analysis: ModelAnalysis) -> float:
    """Return the robot's largest horizontal distance from the base's origin, in m."""
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)])
    model, data = analysis.model, analysis.data
    extents = compute_extents(model, data, select_solid_geoms(analysis), directions)
    return max(float((extents - directions @ data.xpos[analysis.root]).max()), 0.01)


def _note_scenery(analysis: ModelAnalysis) -> None:
    model = analysis.model
    is_scenery = (model.body_rootid[model.geom_bodyid] != analysis.root) & (
        model.geom_type != int(mujoco.mjtGeom.mjGEOM_PLANE)
    )
    is_scenery &= (model.geom_contype | model.geom_conaffinity) != 0
    top = compute_extents(model, analysis.data, is_scenery, UP[None])[0]
    if top > (analysis.floor_height or 0.0) + 0.01:
        analysis.notes.append(
            "the model has solid objects besides the robot, which neither the arena's layout nor "
            "the clearance accounts for; pass a file with the robot alone"
        )
