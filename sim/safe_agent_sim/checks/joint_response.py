"""Verification of a task by simulation: its joints follow commands, and its fallback brakes."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.safety.fallback import Fallback
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.common.schema import RandomizationConfig
from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.model.task import Task
from safe_agent_sim.tasks.env_factory import TaskEnvFactory

_COMMAND_SECONDS, _RUN_UP_SECONDS, _BRAKE_SECONDS = 1.5, 0.3, 1.5
_MAX_STEPS = 150
_TARGET_FRACTION, _MAX_TARGET_OFFSET = 0.1, 0.15
"""A servo's test offset: a fraction of its command range, and at most this in rad or m."""
_MIN_TRACKING_FRACTION = 0.5
_MIN_RESPONSE = 1e-3
"""The least motion in rad or m that counts as a response to a torque or velocity command."""
_MAX_RESIDUAL_FRACTION, _REST_SPEED = 0.1, 0.02
"""A joint has stopped below this fraction of its peak speed, or this speed in rad/s or m/s."""


def verify_joint_response(env_factory: TaskEnvFactory) -> list[str]:
    """Return the problems of the task's nominal model, without noise, from its home pose."""
    task = env_factory.task
    config = replace(task.config, randomise=RandomizationConfig(), reset={})
    task = dataclasses.replace(task, config=config)
    return [*_check_commands(task), *_check_fallback(task)]


def _check_commands(task: Task) -> Iterator[str]:
    """Offset each actuator's command in both directions, in two envs, and compare the motions."""
    actuators = list(task.robot.actuators.values())
    env = TaskVecEnv(task, num_envs=2 * len(actuators), threads=1)
    env.reset()
    low, high = np.array([(actuator.low, actuator.high) for actuator in actuators]).T
    gains = np.array([max(map(abs, item.position_gains.values()), default=0) for item in actuators])
    servo_offsets = np.minimum(_TARGET_FRACTION * (high - low), _MAX_TARGET_OFFSET * gains)
    offsets = np.diag(np.where(gains > 0, servo_offsets, (high - low) / 2))
    initial = np.clip(env.world.physics.commands[0], low, high)
    targets = np.clip(initial + np.vstack([offsets, -offsets]), low, high)
    peak_gaps = np.zeros((len(actuators), task.model.nq))
    for _ in range(_count_steps(task, _COMMAND_SECONDS)):
        if env.step(targets).diverged.any():
            yield "the simulation diverges under constant commands; lower physics.timestep"
            return
        gaps = np.subtract(*np.split(env.world.physics.qpos, 2))
        np.maximum(peak_gaps, np.abs(gaps), out=peak_gaps)
    command_gaps = np.subtract(*np.split(targets, 2)).diagonal()
    for row, (name, actuator) in enumerate(task.robot.actuators.items()):
        if actuator.joint not in actuator.position_gains:
            if actuator.law.kind != "adhesion" and peak_gaps[row].max() < _MIN_RESPONSE:
                yield f"the command {name} moves no joint; check its range and its gain"
            continue
        assert actuator.joint is not None
        expected = command_gaps[row] / actuator.position_gains[actuator.joint]
        actual = gaps[row, _get_qpos_column(env, actuator.joint)]
        if actual / expected < _MIN_TRACKING_FRACTION:
            yield (
                f"{actuator.joint} moved {actual / expected:.0%} of its commanded motion in "
                f"{_COMMAND_SECONDS:g} s; check its gain, its torque limit and its contacts"
            )


def _check_fallback(task: Task) -> Iterator[str]:
    """Move all servos at once, engage the runtime's `hold` fallback, and measure their speeds."""
    env = TaskVecEnv(task, num_envs=1, threads=1, limit_rates=False)
    spec, physics, observation = env.spec, env.world.physics, env.reset()[0]
    actuators = task.robot.actuators.values()
    joints = [actuator.joint for actuator in actuators if actuator.joint in actuator.position_gains]
    if spec.fallback.kind != "hold" or not joints:
        return
    guards, measured = Guards(spec), slice(len(spec.labels))
    fallback, command = Fallback(spec, guards), physics.commands.copy()
    widths = guards.action_high - guards.action_low
    directions = np.where(command < guards.action_low + widths / 2, 1, -1)
    target = command + directions * _TARGET_FRACTION * widths
    columns = [_get_qpos_column(env, str(joint)) for joint in joints]
    positions = [physics.qpos[0, columns]]

    def apply_command(command: Floats) -> Floats:
        observation = env.step(command).observation[0]
        positions.append(physics.qpos[0, columns])
        return np.asarray(observation)

    for _ in range(_count_steps(task, _RUN_UP_SECONDS)):
        command = guards.limit_actions(target, command, spec.period)
        fallback.record_policy_step(observation[measured], command[0])
        observation = apply_command(command)
    brake_steps = _count_steps(task, _BRAKE_SECONDS)
    for _ in range(brake_steps):
        command = fallback.compute_action(observation[measured], 0, spec.period)
        observation = apply_command(command[None])
    speeds = np.abs(np.diff(positions, axis=0)) / spec.period
    residuals = speeds[-max(brake_steps // 4, 1) :].max(axis=0)
    is_moving = residuals > np.maximum(_MAX_RESIDUAL_FRACTION * speeds.max(axis=0), _REST_SPEED)
    if names := [str(joint) for joint, moving in zip(joints, is_moving, strict=True) if moving]:
        yield (
            f"the fallback does not stop {', '.join(names)} within {_BRAKE_SECONDS:g} s; "
            "add damping to the servos or the joints"
        )


def _count_steps(task: Task, seconds: float) -> int:
    return min(max(round(seconds / task.config.period), 1), _MAX_STEPS)


def _get_qpos_column(env: TaskVecEnv, joint: str) -> int:
    physics = env.world.physics
    return int(physics.model.jnt_qposadr[physics.find("joint", joint)])
