"""Task templates for a robot that walks or swims."""

import numpy as np

from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.model.naming import SLIDE
from safe_agent_sim.templates.actuation import build_actuation
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.shared_sections import (
    build_action_rate_penalty,
    build_constraint_entry,
    build_home,
    build_joint_channels,
    build_reset,
    build_speed_constraint,
    build_timing,
    select_stable_integrator,
)
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed, round_sig

_FLOOR_CLEARANCE = 0.005
"""The initial gap between the robot and the floor, in m."""


def place_on_floor(analysis: ModelAnalysis) -> tuple[Document, float]:
    """Move a free base's home pose onto the floor.

    Returns:
        The `physics` keys that add a floor if the model has none, and the floor's height in m.
    """
    min_height = float(analysis.compute_bounds()[0, 2])
    floor, physics = analysis.floor_height, {}
    if floor is None:
        floor = 0.0 if analysis.has_free_base else round_fixed(min_height - _FLOOR_CLEARANCE)
        physics["floor"] = Commented(floor, "The model has no floor, so this adds one.")
    if analysis.has_free_base and not floor <= min_height <= floor + 0.05 * analysis.size:
        analysis.home[analysis.base_qpos][2] += floor + _FLOOR_CLEARANCE - min_height
        analysis.set_pose(analysis.home)
    return physics, floor


def build_floating_task(analysis: ModelAnalysis) -> Document | None:
    """Return a velocity tracking task without a prescribed gait, if the robot is mobile."""
    if not analysis.is_mobile:
        return None
    model, data, body = analysis.model, analysis.data, analysis.body_names[analysis.root]
    slides = [joint for joint in analysis.base_joints if model.jnt_type[joint] == SLIDE]
    has_slide = np.abs(data.xaxis[slides]).max(axis=0, initial=0) > 0.5
    moves_laterally, can_fall = analysis.has_free_base | has_slide[1:]
    physics, floor = place_on_floor(analysis) if can_fall else ({}, 0.0)
    if not analysis.actuators:
        physics |= select_stable_integrator(model)
    timing = build_timing(model.opt.timestep, 0.02, seconds=10)
    actuation = build_actuation(analysis, timing["period"].value)
    speed = round_sig(np.sqrt(analysis.size) * (1 if can_fall else 0.2))
    lateral_speed, yaw_rate = (round_sig(0.3 * speed), 0.5) if moves_laterally else (0, 0)
    command = {
        "low": [0, -lateral_speed, -yaw_rate],
        "high": [speed, lateral_speed, yaw_rate],
        "labels": ["forward", "left", "turn"],
        "every": 5,
    }
    channels = build_joint_channels(analysis, sorted({*analysis.joints, *actuation.joints}))
    channels |= _build_inertial_channels(body) | {"command": {"term": "goal", "name": "command"}}
    width = round_sig(speed / 2)
    tracking_term = {"term": "track_velocity", "body": body, "goal": "command", "width": width}
    rewards = {"track": tracking_term, "alive": {"term": "alive", "weight": 0.3}}
    constraints = {"speed": build_speed_constraint(10, 1.3 * speed, term="ground_speed", body=body)}
    if actuation.joints:
        thresholds = round_sig(0.8 * analysis.estimate_torque_limits(actuation.joints))
        names = analysis.get_joint_names(actuation.joints)
        cost: Document = {"term": "joint_torque", "threshold": thresholds, "joints": names}
        constraints["torque"] = build_constraint_entry(
            50, "continuous ratings by joint, in N·m", **cost
        )
    terminations = {}
    safety: Document = {"fallback": actuation.fallback}
    if can_fall:
        standing_height = data.xpos[analysis.root, 2] - analysis.compute_bounds()[0, 2]
        min_height = round_fixed(floor + 0.5 * standing_height)
        height_term = {"term": "height", "site": body, "low": min_height}
        terminations["fallen"] = mark_check(height_term, "half the standing height")
        if _is_upright(analysis):
            constraints["tilt"] = _build_tilt_constraint(body)
            limit = {"channel": "gravity", "labels": ["z"], "high": -0.5}
            safety["hard_limits"] = {"toppled": mark_check(limit, "a tilt of 60° stops the robot")}
    return timing | {
        "description": "Follow a commanded velocity",
        "physics": physics,
        "home": build_home(analysis, analysis.scalar_joints),
        "actions": actuation.actions,
        "goals": {"command": mark_check(command, "in m/s and rad/s; forward is the base's +x")},
        "reset": build_reset(analysis, analysis.scalar_joints, 0.05),
        "observations": channels,
        "rewards": rewards | {"smooth": build_action_rate_penalty(actuation.command_widths)},
        "constraints": constraints,
        "terminations": terminations,
        "randomise": {"friction": [0.7, 1.2], "gains": [0.9, 1.1]},
        "safety": safety,
        "training": {"algo": "pdo-ppo", "minutes": 30},
    }


def _build_inertial_channels(body: str) -> Document:
    velocity = {"term": "base_velocity", "body": body}
    comment = "Requires an estimator. Without one, add `privileged: true`, and a `history` channel."
    return {
        "gravity": {"term": "gravity", "body": body},
        "spin": {"term": "base_spin", "body": body},
        "base_velocity": Commented(velocity, comment),
    }


def _build_tilt_constraint(body: str) -> Commented:
    return build_constraint_entry(
        10, "the maximum tilt, in rad", term="tilt", body=body, threshold=0.5
    )


def _is_upright(analysis: ModelAnalysis) -> bool:
    return bool(analysis.data.xmat[analysis.root, 8] > 0.95)
