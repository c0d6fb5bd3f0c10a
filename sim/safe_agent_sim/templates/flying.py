"""The task template for a multirotor, and its verification by simulation."""

import numpy as np

from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.model.kinematic_tree import find_root_body
from safe_agent_sim.tasks.env_factory import TaskEnvFactory
from safe_agent_sim.templates.floating_base import place_on_floor
from safe_agent_sim.templates.joint_locking import build_unlocked_home, lock_other_joints
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.nominal_rollout import NominalRollout
from safe_agent_sim.templates.rotor_analysis import (
    RotorAuthority,
    compute_rotor_authority,
    find_thrusters,
)
from safe_agent_sim.templates.shared_sections import (
    build_constraint_entry,
    build_speed_constraint,
    build_timing,
    select_stable_integrator,
)
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed, round_sig

_AXES = ("roll", "pitch", "yaw")
_MAX_RATES = np.array([1.5, 1.5, 0.5])
"""In rad/s."""
_RATE_BANDWIDTH = 20.0
"""Of the flight controller's rate loop, in rad/s."""
_MIN_ACCELERATIONS = np.array([3.0, 3.0, 0.5])
"""In rad/s². A model with less cannot reach `_MAX_RATES` in time to hold a position."""
_TYPICAL_LEVERS = np.array([0.17, 0.17, 0.03])
"""A quadrotor's torque per unit of thrust margin, as a fraction of its size."""
_MASS_RANGE = (0.8, 1.2)
_MAX_THRUST_MARGIN = 0.5
_FALLBACK_THRUST = 0.78
"""Fractions of the nominal weight. The fallback's is below that of the lightest robot."""
_PPO_SETTINGS = {"initial_std": 1.0, "actor_lr": 0.001, "tighten_share": 0.3}


def build_flying_task(analysis: ModelAnalysis) -> Document | None:
    """Return a position tracking task if the robot is a free body with thrusters."""
    thrusters = find_thrusters(analysis) if analysis.has_free_base else []
    # A robot with actuated limbs and a thruster or two walks or swims.
    is_assisted = analysis.joint_actuators and len(thrusters) < 3 and not analysis.requested_kind
    if not thrusters or is_assisted:
        return None
    body, half_width = analysis.body_names[analysis.root], round_sig(max(1.6 * analysis.size, 0.5))
    analysis.home[analysis.base_qpos][3:] = [1, 0, 0, 0]
    analysis.set_pose(analysis.home)
    physics, floor = place_on_floor(analysis)
    physics |= select_stable_integrator(analysis.model) | lock_other_joints(analysis, [])
    if (authority := compute_rotor_authority(analysis, thrusters)) is None:
        return None
    action, fallback_thrust = _build_rate_action(analysis, authority)
    center = analysis.home[analysis.base_qpos][:3]
    center[2] = floor + 2 * half_width
    low, high = round_fixed([center - half_width, center + half_width])
    goal = {"site": body, "goal": "target"}
    max_speed = 1.5 * np.sqrt(half_width)
    speed_constraint = build_speed_constraint(5, max_speed, term="site_speed", sites=[body])
    approach = {
        "term": "approach",
        "body": body,
        "goal": "target",
        "speed": round_sig(0.7 * max_speed),
        "braking_distance": round_sig(0.6 * half_width),
    }
    tilt_constraint = build_constraint_entry(
        5, "the maximum tilt, in rad", term="tilt", body=body, threshold=0.5
    )
    fence = {
        "low": round_fixed(center - np.array([3, 3, 1.75]) * half_width),
        "high": round_fixed(center + 3 * half_width),
    }
    flipped = {"channel": "gravity", "labels": ["z"], "high": -0.5}
    fallback = {"kind": "constant", "values": {"thrust": fallback_thrust} | dict.fromkeys(_AXES, 0)}
    return build_timing(analysis.model.opt.timestep, 0.04, seconds=8) | {
        "description": "Fly to a goal, and stay there",
        "physics": physics,
        "home": build_unlocked_home(analysis, physics),
        "actions": {"flight": action},
        "zones": {"fence": mark_check(fence, "the airspace, in m")},
        "goals": {"target": mark_check({"low": low, "high": high, "every": 4}, "in m")},
        "reset": {"motion": {"term": "velocity_noise", "scale": 0.2}},
        "observations": _build_channels(body),
        "rewards": {
            "approach": approach,
            "arrive": {
                "term": "reach",
                **goal,
                "width": round_sig(0.5 * half_width),
                "weight": 0.3,
            },
            "alive": {"term": "alive", "weight": 0.6},
            "smooth": {"term": "relative_action_change", "weight": -0.12},
            "steady": {"term": "roll_pitch_rate", "body": body, "weight": -0.1},
            "heading": {"term": "yaw_rate", "body": body, "weight": -1},
        },
        "success": {"term": "near", **goal, "within": round_sig(max(0.15 * half_width, 0.1))},
        "metrics": {"goal_distance": {"term": "goal_distance", **goal}},
        "constraints": {"speed": speed_constraint, "tilt": tilt_constraint},
        "terminations": {"escaped": {"term": "keep_in", "sites": [body], "zone": "fence"}},
        "randomise": {
            "mass": list(_MASS_RANGE),
            "pushes": {"body": body, "force": round_sig(0.15 * authority.weight), "every": 3},
        },
        "safety": {
            "fallback": mark_check(fallback, "it stops rotating and sinks, but does NOT level"),
            "hard_limits": {"flipped": mark_check(flipped, "a tilt of 60° stops the policy")},
        },
        "training": {
            "algo": "pdo-ppo",
            "minutes": 5,
            "settings": {"gamma": 0.96, "aim": 0.2, "pdo-ppo": _PPO_SETTINGS},
        },
    }


def verify_flying_task(env_factory: TaskEnvFactory) -> list[str]:
    """Simulate hover, each command at its limit, and the fallback. Return the problems."""
    task, problems = env_factory.task, []
    model, root = task.model, find_root_body(task.model)
    limits = np.array([actuator.high for actuator in task.robot.actuators.values()])
    hover = np.array([model.body_subtreemass[root] * -model.opt.gravity[2], 0, 0, 0])
    # Run 0 hovers, and run 1 + i sets command i to its limit.
    commands = np.vstack([hover, np.where(np.eye(4, dtype=bool), limits, hover)])
    commands = np.minimum(commands, limits)
    rollout = NominalRollout(task, root, len(commands))
    rollout.apply_commands(commands, 0.6)
    twists = rollout.apply_commands(commands, task.config.period)
    if (drift := np.linalg.norm(twists[0])) > 0.05:
        problems.append(f"the robot does not hover: after 0.6 s it moves at {drift:.2g} m/s")
    if twists[1, 2] < 0.5:
        problems.append(
            f"the robot climbs at only {twists[1, 2]:.2g} m/s after 0.6 s of full thrust"
        )
    for axis, limit, rate in zip(_AXES, limits[1:], np.diag(twists[2:, 3:]), strict=True):
        if not 0.5 * limit < rate < 1.2 * limit:
            problems.append(f"on a `{axis}` command of {limit:g} rad/s, it reaches {rate:.2g}")

    # Without the floor, so that a landing does not count as braking.
    rollout.physics.qpos[:, model.jnt_qposadr[model.body_jntadr[root]] + 2] += 100
    fallback = np.tile(env_factory.spec.fallback.rest, (len(commands), 1))
    rollout.apply_commands(fallback, 1.0)
    twists = rollout.apply_commands(fallback, task.config.period)
    if (rate := np.abs(twists[:, 3:]).max()) > 0.1:
        problems.append(f"after 1 s of the fallback, the robot still rotates at {rate:.2g} rad/s")
    if twists[0, 2] >= 0:
        problems.append("the robot does not descend under the fallback")
    return ["the simulation diverges in flight"] if rollout.has_diverged else problems


def _build_rate_action(
    analysis: ModelAnalysis, authority: RotorAuthority
) -> tuple[Commented, float]:
    """Return the `body_rates` entry, and the fallback's thrust in N."""
    weight, notes = authority.weight, analysis.notes
    margin = min(authority.thrust_margin, _MAX_THRUST_MARGIN * weight)
    notes.append(
        "the commands are the collective thrust and the body rates, which the robot's flight "
        "controller must track; they replace the model's actuators"
    )
    notes.append(
        "the fallback stops the rotation and sinks, but neither levels the robot nor stops its "
        "motors; have the flight controller take over and land when the policy stops"
    )
    if authority.has_estimated_range:
        notes.append("a thruster has no limit, so twice its hover force is assumed")
    if margin < 1.25 * (_MASS_RANGE[1] - 1) * weight:
        notes.append(
            f"the thrust can differ from the weight by only {margin / weight:.0%}, which is too "
            "little to maneuver over the range of randomise.mass; narrow that range"
        )
    is_weak = authority.max_torques < _MIN_ACCELERATIONS * authority.inertias
    estimates = np.maximum(
        _TYPICAL_LEVERS * analysis.size * margin, 2 * _MIN_ACCELERATIONS * authority.inertias
    )
    origin = "within the model's limits at any thrust"
    if is_weak.any():
        axes = ", ".join(np.array(_AXES)[is_weak])
        accelerations = (authority.max_torques / authority.inertias)[is_weak]
        origin = f"estimated for {axes}"
        notes.append(
            f"the model's actuators give at most {accelerations.max():.2g} rad/s² in {axes}, which "
            "is too little to fly; `max_torque` is estimated from the robot's size instead"
        )
    max_torques = np.where(is_weak, estimates, authority.max_torques)
    thrusts = [float(f"{thrust:.3g}") for thrust in (weight - margin, weight + margin)]
    entry = {
        "term": "body_rates",
        "body": analysis.body_names[analysis.root],
        "thrust": mark_check(thrusts, f"in N, centered on the weight of {weight:.3g}"),
        "max_rate": _MAX_RATES.tolist(),
        "kd": mark_check(
            list(map(round_sig, _RATE_BANDWIDTH * authority.inertias)),
            f"a rate loop with a time constant of {1 / _RATE_BANDWIDTH:g} s",
        ),
        "max_torque": mark_check(list(map(round_sig, max_torques)), f"in N·m; {origin}"),
    }
    fallback_thrust = max(float(f"{_FALLBACK_THRUST * weight:.3g}"), thrusts[0])
    comment = "The commands are the thrust, and the roll, pitch and yaw rates in rad/s."
    return Commented(entry, comment), fallback_thrust


def _build_channels(body: str) -> Document:
    return {
        "gravity": {"term": "gravity", "body": body},
        "spin": {"term": "base_spin", "body": body},
        "base_velocity": Commented(
            {"term": "base_velocity", "body": body}, "From the flight controller's estimator."
        ),
        "to_goal": {"term": "goal", "name": "target", "from_site": body, "frame": body},
    }
