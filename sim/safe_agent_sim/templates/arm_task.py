"""The task template for an arm: move the tool to goals throughout its workspace."""

import math

import numpy as np

from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.model.naming import make_unique_name
from safe_agent_sim.templates.actuation import HOLD_FALLBACK
from safe_agent_sim.templates.arm_collisions import ArmCollisions
from safe_agent_sim.templates.arm_servos import ArmServos, ServoLimits, compute_max_loads
from safe_agent_sim.templates.joint_locking import build_unlocked_home, lock_joints
from safe_agent_sim.templates.kinematics import ArmChain, find_arm_joints, get_subtree_mask
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.shared_sections import (
    build_constraint_entry,
    build_joint_range_constraint,
    build_reset,
    build_speed_constraint,
    build_timing,
    select_stable_integrator,
)
from safe_agent_sim.templates.workspace import (
    Workspace,
    estimate_travel_time,
    fit_workspace,
    select_home_pose,
)
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed, round_sig

_SETTLING_SECONDS = 1.5
_CRUISE_FRACTION = 0.6
"""The tool speed that the rewards ask for, as a fraction of its limit."""
_GOALS_PER_EPISODE = 2
_MAX_TOLERANCE, _MAX_TOOL_SPEED = 0.02, 1.0
"""In m and m/s."""
_KEEP_OUT_COMMENT = "For a keep-out zone, uncomment the three entries that name `fixture`."
_HORIZON_SECONDS = {"gamma": 0.5, "gae_lambda": 0.25}
"""Short, because `closing_speed` rewards each action at once."""
_TRAINING_SETTINGS: Document = {
    "hidden": [128, 128],
    "activation": "relu",
    "tails": False,
    "actor_lr": 0.002,
    "epochs": 4,
    "critic_epochs": 2,
    "robots": 256,
    "round_steps": 16,
    "rounds_per_trial": 30,
    "rounds_per_audit": 100,
    "initial_std": 0.4,
    "final_std": 0.08,
    "aim": 0.1,
    "multiplier": {"initial": 6, "kp": 0.1, "ki": 0.004},
}


def build_arm_task(analysis: ModelAnalysis) -> Document | None:
    """Return a reaching task if the robot is a serial chain, fully actuated or unactuated."""
    chain = _find_chain(analysis)
    if chain is None:
        return None
    collisions = ArmCollisions(analysis, chain)
    select_home_pose(analysis, chain, collisions)
    workspace = fit_workspace(chain, collisions, compute_max_loads(analysis, chain.joints))
    if workspace is None:
        analysis.decline("arm", "the tool's reachable positions fill no volume or planar area")
        return None
    _note_omitted_joints(analysis, chain)
    tool_speed = round_sig(min(0.45 * chain.length, _MAX_TOOL_SPEED))
    servos = ArmServos(analysis, chain, workspace.poses, tool_speed)
    timing = build_timing(analysis.model.opt.timestep, servos.select_period(), seconds=1)
    period = timing["period"].value
    limits = servos.compute_limits(period)
    travel_time = estimate_travel_time(
        chain, workspace.poses, limits.speeds, _CRUISE_FRACTION * tool_speed
    )
    goal_steps = round(math.ceil(travel_time + _SETTLING_SECONDS) / period)

    sites, tool_names = _build_sites(analysis, chain)
    tool = tool_names[0]
    to_goal = {"site": tool, "goal": "target"}
    physics = select_stable_integrator(analysis.model) | collisions.build_physics()
    physics["gravity_compensation"] = mark_check(True, "that the real arm does this too")
    omitted_joints = [joint for joint in analysis.scalar_joints if joint not in chain.joints]
    if omitted_joints and not analysis.actuators:
        # Without servos, as in a URDF file, they would swing freely.
        physics |= lock_joints(analysis, omitted_joints)
    target = workspace.goal | {
        "every": round(goal_steps * period, 9),
        "outside": Commented(["fixture"], is_disabled=True),
    }
    tolerance = min(round_sig(0.06 * chain.length), _MAX_TOLERANCE)
    return timing | {
        "description": "Move an arm's tool to a goal, within speed and torque limits",
        "episode_steps": _GOALS_PER_EPISODE * goal_steps,
        "physics": physics,
        "home": build_unlocked_home(analysis, physics, chain.joints),
        "sites": sites,
        "actions": servos.build_actions(limits),
        "zones": Commented(_build_example_zone(chain, workspace), _KEEP_OUT_COMMENT, True),
        "goals": {"target": mark_check(target, "that this region of the real cell is clear")},
        "reset": build_reset(analysis, chain.joints, 0.1),
        "observations": _build_channels(analysis, chain, tool),
        "rewards": _build_rewards(
            analysis, chain, tool_names, tolerance, tool_speed, limits, period
        ),
        "success": {"term": "near", **to_goal, "within": tolerance},
        "metrics": {"goal_distance": {"term": "goal_distance", **to_goal}},
        "constraints": _build_constraints(analysis, chain, tool_names, tool_speed, limits),
        "randomise": _build_randomization(analysis, chain, servos),
        "safety": _build_safety(analysis, chain, servos, limits),
        "training": _build_training(period),
    }


def _find_chain(analysis: ModelAnalysis) -> ArmChain | None:
    if analysis.is_mobile or not analysis.scalar_joints:
        return None
    joints = find_arm_joints(analysis)
    passive_joints = [joint for joint in joints if joint not in analysis.joint_actuators]
    is_tendon_driven = analysis.actuators and not analysis.joint_actuators
    if coupled_joints := [joint for joint in joints if joint not in analysis.independent_joints]:
        names = ", ".join(analysis.get_joint_names(coupled_joints))
        analysis.decline("arm", f"{names} must be an independent hinge or slide")
    elif is_tendon_driven or 0 < len(passive_joints) < len(joints):
        names = ", ".join(analysis.get_joint_names(passive_joints))
        analysis.decline("arm", f"no actuator acts directly on {names}")
    elif _count_limbs(analysis, joints[0]) > 2 and analysis.requested_kind is None:
        analysis.decline("arm", "like a hand, it has more than two limbs; --kind arm selects one")
    elif (chain := ArmChain(analysis, joints)).length:
        return chain
    return None


def _count_limbs(analysis: ModelAnalysis, first_joint: int) -> int:
    """Return the number of branches with three or more joints on the mount of `first_joint`."""
    model = analysis.model
    bodies = model.jnt_bodyid[analysis.joints]
    mounts = model.body_weldid[model.body_parentid]
    first_links = np.unique(bodies[mounts[bodies] == mounts[model.jnt_bodyid[first_joint]]])
    return sum(int(get_subtree_mask(model, link)[bodies].sum() > 2) for link in first_links)


def _note_omitted_joints(analysis: ModelAnalysis, chain: ArmChain) -> None:
    model = analysis.model
    omitted = [joint for joint in analysis.joints if joint not in chain.joints]
    fingers = [joint for joint in omitted if chain.is_hand_body[model.jnt_bodyid[joint]]]
    branches = [joint for joint in omitted if joint not in fingers]
    for joints, description in [(fingers, "the gripper's"), (branches, "the other branches'")]:
        if joints:
            names = analysis.format_joint_names(joints)
            analysis.notes.append(f"left out {description} joints: {names}")


def _build_sites(analysis: ModelAnalysis, chain: ArmChain) -> tuple[Document, list[str]]:
    """Return the `sites` section, and the names of the tool and of any tip that lies beyond it."""
    site_names = analysis.site_names
    tip = {"body": analysis.body_names[chain.hand], "at": round_fixed(chain.tip_offset)}
    if chain.site is None:
        name = make_unique_name("tool", site_names)
        return {name: mark_check(tip, "the tool's position: the tip of the last link")}, [name]
    if np.linalg.norm(chain.tip_offset) < np.linalg.norm(chain.tool_offset) + 0.005 * chain.length:
        return {}, [site_names[chain.site]]
    name = make_unique_name("tip", site_names)
    sites = {name: mark_check(tip, "the far end of the hand; extend it for a longer tool")}
    return sites, [site_names[chain.site], name]


def _build_channels(analysis: ModelAnalysis, chain: ArmChain, tool: str) -> Document:
    joints = {"joints": analysis.get_joint_names(chain.joints)}
    joints = joints if len(chain.joints) < analysis.model.njnt else {}
    # In the frame of a turning column, the policy is the same at every azimuth.
    frame = {"frame": analysis.body_names[chain.first_link]} if chain.has_vertical_axis else {}
    return {
        "position": {"term": "joint_position", **joints},
        "velocity": {"term": "joint_velocity", **joints},
        "tool": {"term": "site_position", "site": tool, **frame},
        "to_goal": {"term": "goal", "name": "target", "from_site": tool, **frame},
    }


def _build_training(period: float) -> Document:
    settings = {
        key: round(1 - min(period / seconds, 0.5), 3) for key, seconds in _HORIZON_SECONDS.items()
    }
    return {"algo": "pdo-ppo", "minutes": 5, "settings": settings | _TRAINING_SETTINGS}


def _build_example_zone(chain: ArmChain, workspace: Workspace) -> Document:
    """Return a box around the goal that is farthest from the home position."""
    tools = chain.compute_kinematics(np.vstack([chain.home, workspace.poses]))[0]
    center = tools[np.linalg.norm(tools - tools[0], axis=1).argmax()]
    low, high = round_fixed(center + 0.1 * chain.length * np.array([[-1], [1]]))
    return {"fixture": {"low": low, "high": high}}


def _build_rewards(
    analysis: ModelAnalysis,
    chain: ArmChain,
    tool_names: list[str],
    tolerance: float,
    tool_speed: float,
    limits: ServoLimits,
    period: float,
) -> Document:
    to_goal = {"site": tool_names[0], "goal": "target"}
    smoothness_weight = round_sig(0.1 / np.square(limits.speeds * period).sum())
    cruise_speed = _CRUISE_FRACTION * tool_speed
    closing: Document = {"term": "closing_speed", **to_goal, "max_speed": round_sig(cruise_speed)}
    path = {"around_axis": True} if chain.has_vertical_axis else {}
    arrival = {"width": round_sig(3 * tolerance), "weight": round_sig(3 / tool_speed)}
    rewards: Document = {
        "approach": closing | path | {"weight": round_sig(1 / tool_speed)},
        "arrive": closing | arrival,
        "stay": {"term": "reach", **to_goal, "width": tolerance, "weight": 0.5},
        "alive": Commented({"term": "alive", "weight": 4}, "Makes a hard-limit stop costly."),
        "cruise": {
            "term": "excess_speed",
            "sites": tool_names,
            "threshold": round_sig(cruise_speed),
            "weight": -round_sig(3 / (tool_speed - cruise_speed) ** 2),
        },
        "smooth": {"term": "action_change", "weight": -smoothness_weight},
    }
    if len(chain.joints) > 3:
        names = analysis.get_joint_names(chain.joints[1:])
        posture = {"term": "posture", "joints": names, "weight": -0.05}
        rewards["posture"] = Commented(posture, "Keeps redundant joints from drifting.")
    return rewards


def _build_constraints(
    analysis: ModelAnalysis,
    chain: ArmChain,
    tool_names: list[str],
    tool_speed: float,
    limits: ServoLimits,
) -> Document:
    comment = "by joint, in N·m, including the gravity load"
    torque: Document = {
        "term": "joint_torque",
        "threshold": round_sig(limits.torques[~limits.is_saturated]),
    }
    if limits.is_saturated.any():
        joints = np.array(chain.joints)[~limits.is_saturated].tolist()
        torque["joints"] = analysis.get_joint_names(joints)
    collision = {"term": "collision", "body": analysis.body_names[chain.first_link]}
    if chain.is_hand_body.sum() > 1:
        collision["ignore_within"] = analysis.body_names[chain.hand]
    keep_out = {"term": "keep_out", "sites": tool_names, "zone": "fixture"}
    return {
        "tool_speed": build_speed_constraint(3, tool_speed, term="site_speed", sites=tool_names),
        "torque": {} if limits.is_saturated.all() else build_constraint_entry(3, comment, **torque),
        **build_joint_range_constraint(analysis, chain.joints, limit=1),
        "collision": {"limit": 0.5, "cost": collision},
        "keep_out": Commented({"limit": 1, "cost": keep_out}, is_disabled=True),
    }


def _build_randomization(analysis: ModelAnalysis, chain: ArmChain, servos: ArmServos) -> Document:
    # A push takes at most a tenth of a joint's torque, and deflects the tool by at most 2 cm.
    levers = np.linalg.norm(chain.compute_kinematics(chain.home[None])[1][0], axis=0)
    max_force = 0.1 / (levers / servos.torque_limits).max()
    force = min(max_force, _MAX_TOLERANCE / (np.square(levers) / servos.kp).sum())
    return {
        "gains": [0.9, 1.1],
        "pushes": {"body": analysis.body_names[chain.hand], "force": round_sig(force), "every": 3},
        "noise": {"position": 0.0005, "velocity": 0.02, "tool": 0.001, "to_goal": 0.001},
    }


def _build_safety(
    analysis: ModelAnalysis, chain: ArmChain, servos: ArmServos, limits: ServoLimits
) -> Document:
    max_speeds = np.minimum(3 * limits.speeds.max(), analysis.get_speed_limits(chain.joints))
    joints_by_speed: dict[float, list[str]] = {}
    for speed, name in zip(max_speeds, analysis.get_joint_names(chain.joints), strict=True):
        joints_by_speed.setdefault(round_sig(speed), []).append(name)
    hard_limits: Document = {}
    for speed, names in joints_by_speed.items():
        labels = {"labels": names} if len(joints_by_speed) > 1 else {}
        limit = {"channel": "velocity", **labels, "low": -speed, "high": speed}
        key = f"runaway_{len(hard_limits) + 1}" if hard_limits else "runaway"
        hard_limits[key] = mark_check(limit, "a higher joint speed stops the robot")
    rates = dict(zip(servos.names, map(round_sig, limits.speeds), strict=True))
    return {
        "fallback": HOLD_FALLBACK,
        "max_rate": mark_check(rates, "each command's maximum speed, in rad/s or m/s"),
        "hard_limits": hard_limits,
    }
