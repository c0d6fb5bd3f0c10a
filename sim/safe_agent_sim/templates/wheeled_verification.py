"""Verification by simulation that a wheeled robot follows its commands and brakes."""

from collections.abc import Iterator

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.model.naming import find_index
from safe_agent_sim.model.task import Task
from safe_agent_sim.tasks.env_factory import TaskEnvFactory
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.nominal_rollout import NominalRollout
from safe_agent_sim.templates.wheel_analysis import UP, find_wheels

_SPEED_TOLERANCE, _TURN_TOLERANCE, _SKID_TOLERANCE = 0.1, 0.2, 0.5
"""Relative errors. Casters and skidding make a turn less exact."""
_STEERING_TOLERANCE = 0.1
"""In rad."""
_MAX_TILT = 0.2
"""In rad."""
_BRAKING_SECONDS = 1.0
_MAX_RESIDUAL_SPEED = 0.05
"""After braking, as a fraction of the speed before."""


def verify_wheeled_task(env_factory: TaskEnvFactory) -> list[str]:
    """Drive each motion at its limit, apply the fallback, and return the problems."""
    task = env_factory.task
    analysis = ModelAnalysis(task.model)
    analysis.set_pose(task.robot.home)
    names, actuators = list(task.robot.actuators), task.robot.actuators.values()
    limits = np.array([actuator.high for actuator in actuators])
    is_steering = np.array([actuator.law.kind == "position" for actuator in actuators])
    has_wheel_commands = any(actuator.joint for actuator in actuators)
    commands = _build_wheel_commands(task, analysis) if has_wheel_commands else np.diag(limits)

    rollout = NominalRollout(task, analysis.root, len(commands))
    rollout.apply_commands(rollout.physics.commands.copy(), 0.3)
    rollout.apply_commands(commands, 1.0, ramp=True)
    rollout.apply_commands(commands, 1.0)
    initial_qpos, period = rollout.physics.qpos.copy(), task.config.period
    twists = rollout.apply_commands(commands, 5 * period)
    if has_wheel_commands:
        speeds = (rollout.physics.qpos - initial_qpos) / (5 * period)
        problems = [*_check_joints(task, commands, rollout.physics.qpos, speeds)]
        if np.linalg.norm(twists[0, :2]) < 0.01:
            problems.append("the base does not move while its wheels are commanded to roll")
    else:
        problems = [*_check_twists(task, analysis, names, limits, twists)]

    # Both fallbacks command zero to a wheel, and `hold` keeps the steering angle.
    fallback = np.where(is_steering, commands, 0.0)
    rollout.apply_commands(fallback, _BRAKING_SECONDS)
    residuals = np.linalg.norm(rollout.apply_commands(fallback, 0.4), axis=1)
    if (residuals > _MAX_RESIDUAL_SPEED * np.linalg.norm(twists, axis=1) + 0.005).any():
        problems.append(
            f"the fallback does not stop the base within {_BRAKING_SECONDS:g} s; "
            "check the wheels' `kd` and `max_torque`"
        )
    if rollout.has_diverged:
        return ["the simulation diverges while driving; lower physics.timestep"]
    if rollout.max_tilt > _MAX_TILT:
        problems.append(
            f"the base tilts by {rollout.max_tilt:.2g} rad while driving or braking; "
            "check its casters and its center of mass, or lower its speed"
        )
    return problems


def _build_wheel_commands(task: Task, analysis: ModelAnalysis) -> Floats:
    """Return commands [2, actuators] that roll every wheel one way: straight, then steered."""
    directions = {
        analysis.joint_names[wheel.joint]: wheel.rolling_direction
        for wheel in find_wheels(analysis)
    }
    forward = next(iter(directions.values()), np.zeros(3))
    commands = np.zeros((2, len(task.robot.actuators)))
    for column, actuator in enumerate(task.robot.actuators.values()):
        if actuator.law.kind == "position":
            home = actuator.home_length
            commands[:, column] = home, home + min(0.3, actuator.high - home)
        else:
            direction = directions.get(str(actuator.joint), forward)
            commands[:, column] = actuator.high * (direction @ forward) * np.array([1, 0.3])
    return commands


def _check_joints(task: Task, commands: Floats, qpos: Floats, speeds: Floats) -> Iterator[str]:
    """Compare the wheels' speeds in the straight run, and the steering angles in both."""
    for command, (name, actuator) in zip(commands.T, task.robot.actuators.items(), strict=True):
        column = task.model.jnt_qposadr[find_index(task.model, "joint", str(actuator.joint))]
        if actuator.law.kind == "position":
            if (error := np.abs(qpos[:, column] - command).max()) > _STEERING_TOLERANCE:
                yield f"the steering joint {name} stays {error:.2g} rad from its command"
        elif abs(speeds[0, column] - command[0]) > _SPEED_TOLERANCE * actuator.high:
            yield (
                f"the wheel {name} turns at {speeds[0, column]:.2g} rad/s "
                f"on a command of {command[0]:.2g}"
            )


def _check_twists(
    task: Task, analysis: ModelAnalysis, names: list[str], limits: Floats, twists: Floats
) -> Iterator[str]:
    """Compare the base's velocity in run `i`, `twists[i]`, with the command `limits[i]`."""
    left, turn_tolerance = np.array([0.0, 1.0, 0.0]), _TURN_TOLERANCE
    if entry := task.config.actions.get("wheels"):
        joints = [find_index(task.model, "joint", entry[side][0]) for side in ("left", "right")]
        axle, (left_hub, right_hub) = (
            analysis.data.xaxis[joints[0]],
            analysis.data.xipos[task.model.jnt_bodyid[joints]],
        )
        left = axle * np.sign(axle @ (left_hub - right_hub))
        turn_tolerance = _SKID_TOLERANCE if len(entry["left"]) > 1 else _TURN_TOLERANCE
    axes = {
        "forward": [*np.cross(left, UP), 0, 0, 0],
        "left": [*left, 0, 0, 0],
        "turn": np.eye(6)[5],
    }
    for name, limit, twist in zip(names, limits, twists, strict=True):
        tolerance = turn_tolerance if name == "turn" else _SPEED_TOLERANCE
        if abs((measured := twist @ axes[name]) - limit) > tolerance * limit:
            unit = task.robot.actuators[name].unit
            yield (
                f"on a `{name}` command of {limit:g} {unit}, the base reaches {measured:.2g}; "
                "check the dimensions and limits under `actions`, and what touches the floor"
            )
