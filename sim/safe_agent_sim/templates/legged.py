"""The task template for a robot that walks on pairs of legs."""

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.model.soles import find_collision_geoms
from safe_agent_sim.model.task import read_preset
from safe_agent_sim.model.urdf import get_velocity_limits
from safe_agent_sim.templates.floating_base import build_floating_task, place_on_floor
from safe_agent_sim.templates.leg_servos import LegServos, build_leg_servos
from safe_agent_sim.templates.legs import Leg, assign_phase_offsets, find_legs
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.shared_sections import (
    build_constraint_entry,
    build_home,
    build_joint_channels,
    build_reset,
    build_timing,
    select_stable_integrator,
)
from safe_agent_sim.templates.stance import lower_onto_floor, select_standing_pose
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed, round_sig

_FULL_SPEED_LENGTH = 0.38
"""In m. Shorter legs get slower commands, at the same Froude number."""
_STRIDE_RATE, _BIPED_STRIDE_RATE = 0.42, 0.36
"""The stride frequency in Hz, divided by √(g / leg length)."""
_MAX_RATING_FRACTION = 0.85
"""No threshold exceeds this fraction of a joint's rated torque or speed."""
_VIOLATION_LIMIT = 5


class _Robot:
    """The figures of a standing robot from which the task's values are scaled."""

    def __init__(self, analysis: ModelAnalysis, legs: list[Leg], floor: float) -> None:
        self.analysis, self.legs, self.servos = analysis, legs, build_leg_servos(analysis, legs)
        self.body, self.feet = analysis.body_names[analysis.root], [leg.foot for leg in legs]
        self.height = float(analysis.data.xpos[analysis.root, 2] - floor)
        self.leg_length, self.is_biped = max(leg.length for leg in legs), len(legs) == 2
        self.speed = round_sig(min(np.sqrt(self.leg_length / _FULL_SPEED_LENGTH), 1))
        rate = _BIPED_STRIDE_RATE if self.is_biped else _STRIDE_RATE
        self.frequency = round_sig(min(rate * np.sqrt(9.81 / self.leg_length), 4))


def build_legged_task(analysis: ModelAnalysis) -> Document | None:
    """Return a velocity tracking task if the robot is mobile, with a gait if it has legs."""
    legs = find_legs(analysis)
    if not legs or len(analysis.joint_actuators) < len(analysis.actuators):
        if analysis.has_free_base:
            analysis.notes.append(
                f"the task prescribes no gait: {_explain_no_gait(analysis, legs)}"
            )
        return build_floating_task(analysis)
    is_computed = select_standing_pose(analysis, legs)
    if is_computed and analysis.keyframe is not None:
        analysis.notes.append(
            "the keyframe crouches or locks the knees, so `home` is a computed stance"
        )
    physics, floor = place_on_floor(analysis)
    lower_onto_floor(analysis, legs, floor)
    robot = _Robot(analysis, legs, floor)
    servos, body, speed = robot.servos, robot.body, robot.speed
    home = build_home(analysis, analysis.scalar_joints)
    lateral_speed = speed / 2 if _can_step_sideways(analysis, legs) else 0
    command = {
        "low": [-speed, -lateral_speed, -1],
        "high": [speed, lateral_speed, 1],
        "labels": ["forward", "left", "turn"],
        "every": 5,
        "standing": 0.1,
        "axis_zero": 0.15,
    }
    fall = {"term": "ground_clearance", "body": body, "low": round_sig(0.5 * robot.height)}
    tilt_limit = {"channel": "gravity", "labels": ["z"], "high": -0.5}
    return build_timing(analysis.model.opt.timestep, 0.02, seconds=10) | {
        "description": "Walk at a commanded velocity",
        "symmetry": Commented(True, "The policy treats left and right alike."),
        "physics": physics | select_stable_integrator(analysis.model) | servos.physics,
        "home": mark_check(home.value, "a computed stance, in rad and m") if is_computed else home,
        "actions": {"servos": servos.entry},
        "goals": {"command": mark_check(command, "in m/s and rad/s; forward is the base's +x")},
        "reset": build_reset(analysis, servos.joints, 0.005 if robot.is_biped else 0.02),
        "observations": _build_observations(robot),
        "rewards": _build_rewards(robot),
        "metrics": {
            name: {"term": name, "body": body, "goal": "command"}
            for name in ("velocity_error", "turn_rate_error")
        },
        "constraints": _build_constraints(robot),
        "terminations": {"fallen": mark_check(fall, "half the standing height")},
        "randomise": _build_randomization(robot),
        "safety": {
            "fallback": servos.fallback,
            "hard_limits": {"toppled": mark_check(tilt_limit, "a tilt of 60° stops the robot")},
        },
        "training": read_preset("quadruped-velocity") | {"minutes": 60 if robot.is_biped else 10},
    }


def _explain_no_gait(analysis: ModelAnalysis, legs: list[Leg]) -> str:
    if legs:
        return "not every actuator drives a joint of its own"
    if not find_collision_geoms(analysis.model, analysis.model.body_rootid == analysis.root).size:
        return "no geom of the robot can collide; if a scene file adds its contacts, pass that file"
    return "the robot has no left and right pairs of legs with at least two joints each"


def _can_step_sideways(analysis: ModelAnalysis, legs: list[Leg]) -> bool:
    """Return whether each leg has a joint whose axis is not lateral."""
    lateral_axis = analysis.data.xmat[analysis.root].reshape(3, 3)[:, 1]
    return all(np.abs(analysis.data.xaxis[leg.joints] @ lateral_axis).min() < 0.9 for leg in legs)


def _build_observations(robot: _Robot) -> Document:
    body, clock = robot.body, {"term": "gait_clock", "frequency": robot.frequency}
    velocity = {"term": "base_velocity", "body": body, "privileged": True}
    return build_joint_channels(robot.analysis, robot.servos.joints) | {
        "gravity": {"term": "gravity", "body": body},
        "spin": {"term": "base_spin", "body": body},
        "command": {"term": "goal", "name": "command"},
        "previous_action": Commented(
            {"term": "previous_action"}, "The runtime supplies these two."
        ),
        "clock": clock | {"goal": "command"},
        "base_velocity": Commented(velocity, "Only the critics see privileged channels."),
        "base_height": {"term": "base_height", "body": body, "privileged": True},
        "foot_contact": {"term": "foot_contact", "feet": robot.feet, "privileged": True},
        "foot_height": {"term": "foot_height", "feet": robot.feet, "privileged": True},
    }


def _build_rewards(robot: _Robot) -> Document:
    """Each penalty's weight is a dimensionless factor over the square of a typical value."""
    servos, length, speed = robot.servos, robot.leg_length, robot.speed
    count, base, command = len(servos.joints), {"body": robot.body}, {"goal": "command"}
    feet = {"feet": robot.feet}
    gait: Document = feet | {"offsets": assign_phase_offsets(robot.analysis, robot.legs)}
    gait |= {"duty": 0.6} if robot.is_biped else {}
    frequency, swing = max(robot.frequency, 2), gait | {"height": round_sig(0.165 * length)}
    planar = base | command | {"planar": True}
    acceleration = 0.3 * (2 * np.pi * frequency) ** 2
    terms: dict[str, tuple[str, float, Document]] = {
        "track": ("track_velocity", 2.5, planar | {"width": round_sig(0.7 * speed)}),
        "precise": ("track_velocity", 1, planar | {"width": round_sig(0.25 * speed)}),
        "turn": ("track_turn_rate", 1.5, base | command | {"width": 0.5}),
        "gait": ("gait", 0.7, gait),
        "alive": ("alive", 8.5, {}),
        "unload": ("swing_load", -2, gait),
        "path": ("foot_path", -0.5 if robot.is_biped else -2.5, base | swing),
        "clearance": ("foot_clearance", -0.5, swing),
        "slip": ("foot_slip", -0.4 / len(robot.legs) / speed**2, feet),
        "height": ("base_height", -3 / length**2, base | {"target": round_fixed(robot.height)}),
        "bounce": ("vertical_speed", -1 / speed**2, base),
        "wobble": ("roll_pitch_rate", -0.12 / frequency**2, base),
        "level": ("roll_pitch", -4, base),
        # The path sets the posture of a leg with three joints.
        "posture": ("posture", (-1.8 if count > 3 * len(robot.legs) else -0.3) / count, {}),
        "rest": ("standing_posture", -6 / count, command),
        "smooth": ("action_change", -1 / count, {}),
        "acceleration": ("joint_acceleration", -0.005 / count / acceleration**2, {}),
        "power": ("power", -0.06 / (robot.analysis.weight * speed), {}),
    }
    return {
        name: {"term": term, **arguments, "weight": round_sig(weight)}
        for name, (term, weight, arguments) in terms.items()
    }


def _build_constraints(robot: _Robot) -> Document:
    analysis, servos, legs = robot.analysis, robot.servos, robot.legs
    rated_speeds = get_velocity_limits(analysis.model)[servos.joints]
    max_speeds = np.minimum(7 * robot.frequency, _MAX_RATING_FRACTION * rated_speeds)
    # A multiple of the weight on each foot while half of them are down.
    max_force = (2.5 if robot.is_biped else 3) * analysis.weight / (len(legs) / 2)
    links = [leg.joints[-1] if robot.is_biped else leg.knee for leg in legs]
    allowed = [analysis.body_names[body] for body in analysis.model.jnt_bodyid[links]]
    return {
        "torque": build_constraint_entry(
            _VIOLATION_LIMIT,
            "in N·m, by joint in the order of `actions`",
            term="joint_torque",
            threshold=round_sig(_estimate_torque_thresholds(analysis, servos, legs, max_speeds)),
        ),
        "joint_speed": build_constraint_entry(
            _VIOLATION_LIMIT, "in rad/s", term="joint_speed", threshold=round_sig(max_speeds)
        ),
        "foot_impact": build_constraint_entry(
            _VIOLATION_LIMIT,
            "the peak force on a foot, in N",
            term="contact_force",
            parts=robot.feet,
            threshold=round_sig(max_force),
        ),
        "tilt": build_constraint_entry(
            _VIOLATION_LIMIT, "in rad", term="tilt", body=robot.body, threshold=0.2
        ),
        "body_contact": build_constraint_entry(
            1,
            "the links that may touch the ground",
            term="ground_contact",
            body=robot.body,
            allowed=allowed,
        ),
    }


def _estimate_torque_thresholds(
    analysis: ModelAnalysis, servos: LegServos, legs: list[Leg], max_speeds: Floats
) -> Floats:
    """Return the torques in N·m that a careful gait needs, within the joints' ratings."""
    # A gait loads half of the legs at a time, and the knees most.
    is_knee = np.isin(servos.joints, [leg.knee for leg in legs])
    support = 2 * servos.knee_load * np.where(is_knee, 2.0, 1.65)
    dofs = analysis.model.jnt_dofadr[servos.joints]
    swing = 0.5 * support + 0.5 * max_speeds * analysis.model.dof_damping[dofs]
    return np.asarray(
        np.minimum(np.maximum(support, swing), _MAX_RATING_FRACTION * servos.max_torques)
    )


def _build_randomization(robot: _Robot) -> Document:
    body, mass = robot.body, robot.analysis.weight / 9.81
    # The strongest push changes the velocity by 0.4 times the top speed, or half that for a biped.
    force = mass * robot.speed * (0.2 if robot.is_biped else 0.4) / 0.2
    return {
        "gains": [0.9, 1.1],
        "armature": [0.8, 1.2],
        "centre_of_mass": Commented(
            {"body": body, "offset": round_sig(0.05 * robot.leg_length)}, "In m."
        ),
        "payload": Commented({"body": body, "mass": [0, round_sig(0.08 * mass)]}, "In kg."),
        "encoder_offset": Commented(0.01, "In rad."),
        "pushes": {"body": body, "force": round_sig(force), "every": 5, "duration": 0.2},
        "noise": {"position": 0.005, "velocity": 0.3, "spin": 0.1},
    }
