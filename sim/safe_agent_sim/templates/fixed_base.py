"""The task template for a mechanism: any robot that no other template fits."""

from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.templates.actuation import build_actuation
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.shared_sections import (
    TD3_TRAINING,
    build_action_rate_penalty,
    build_constraint_entry,
    build_home,
    build_joint_channels,
    build_joint_range_constraint,
    build_reset,
    build_sensor_channels,
    build_timing,
    select_stable_integrator,
)
from safe_agent_sim.templates.yaml_writer import mark_check, round_sig


def build_mechanism_task(analysis: ModelAnalysis) -> Document:
    """Return a task that holds the home pose, which applies to any robot."""
    model = analysis.model
    timing = build_timing(model.opt.timestep, 0.02, seconds=5)
    actuation = build_actuation(analysis, timing["period"].value)
    joints, scalar_joints = sorted({*analysis.joints, *actuation.joints}), analysis.scalar_joints
    rewards: Document = {"alive": {"term": "alive"}}
    constraints: Document = {}
    if scalar_joints:
        names = analysis.get_joint_names(scalar_joints)
        rewards["pose"] = {"term": "posture", "joints": names, "weight": -round_sig(1 / len(names))}
        speeds = round_sig(analysis.select_by_joint_type(scalar_joints, 3, analysis.size))
        cost: Document = {"term": "joint_speed", "joints": names, "threshold": speeds}
        constraints = {"joint_speed": build_constraint_entry(10, "in rad/s or m/s", **cost)}
        constraints |= build_joint_range_constraint(analysis, scalar_joints, limit=5)
    rewards["smooth"] = build_action_rate_penalty(actuation.command_widths)
    return timing | {
        "description": "Return to the home pose, and hold it",
        "physics": {} if analysis.actuators else select_stable_integrator(model),
        "home": build_home(analysis, scalar_joints),
        "actions": actuation.actions,
        "reset": build_reset(analysis, scalar_joints, 0.1),
        "observations": build_sensor_channels(analysis, build_joint_channels(analysis, joints)),
        "rewards": mark_check(rewards, "the objective; these terms only hold the home pose"),
        "constraints": constraints,
        "randomise": {},
        "safety": {"fallback": actuation.fallback},
        "training": TD3_TRAINING | {"minutes": 5},
    }
