"""Verification by simulation that a generated legged robot stands, and that its joints move."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.common.schema import RandomizationConfig
from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.model.naming import FREE
from safe_agent_sim.model.task import Task
from safe_agent_sim.tasks.env_factory import TaskEnvFactory

_STANDING_SECONDS, _RESPONSE_SECONDS, _DISTURBANCE_SECONDS = 2.0, 0.4, 0.2
_MAX_HEIGHT_ERROR = 0.1
"""As a fraction of the standing height."""
_STEP_FRACTION = 0.15
"""The size of a test command, as a fraction of its actuator's range."""
_MIN_RESPONSE = 0.6
"""The fraction of a commanded step that a joint must complete."""
_LIFT_HEIGHT = 2.0
"""In m: more than the robot falls in `_RESPONSE_SECONDS`."""
_FALLBACK_ENVS = 6
_MAX_STEP_RANGE = 1.2
"""In rad. A wider command range does not enlarge the test commands."""


def verify_legged_task(env_factory: TaskEnvFactory) -> list[str]:
    """Return the problems of a task from `build_legged_task`. One without a gait has none."""
    task = env_factory.task
    if "gait" not in task.config.rewards:
        return []
    config = replace(task.config, randomise=RandomizationConfig(), reset={})
    nominal_task = dataclasses.replace(task, config=config)
    problems = _verify_standing(nominal_task) or _verify_fallback(task)
    return problems + _verify_joint_responses(nominal_task)


def _verify_standing(task: Task) -> list[str]:
    """Check that the nominal robot stays in its home pose, on all feet and within all limits."""
    env = TaskVecEnv(task, num_envs=1, threads=1)
    env.reset()
    read_height, read_contacts = (
        env.terms.privileged[name].read for name in ("base_height", "foot_contact")
    )
    initial_height, costs = read_height().item(), np.zeros(len(env.spec.constraints))
    for index in range(round(_STANDING_SECONDS / env.spec.period)):
        result = env.step(np.array([env.spec.fallback.rest]))
        if result.terminated.any() or result.diverged.any():
            event = "diverges" if result.diverged.any() else "falls"
            return [
                f"the robot {event} after {(index + 1) * env.spec.period:.1f} s in its home pose, "
                "so the fallback cannot keep it standing; check `home` and the servos' `kp`, and "
                "use a harness if it must balance actively"
            ]
        costs += result.costs[0]
    problems = [
        f"standing still violates the constraint {constraint.name!r} on {cost:g} steps"
        for constraint, cost in zip(env.spec.constraints, costs, strict=True)
        if cost
    ]
    feet = env.terms.privileged["foot_contact"].labels
    if lifted := [
        foot for foot, contact in zip(feet, read_contacts()[0], strict=True) if not contact
    ]:
        problems.append(f"in the home pose, {', '.join(lifted)} does not touch the ground")
    if abs((height := read_height().item()) / initial_height - 1) > _MAX_HEIGHT_ERROR:
        problems.append(
            f"the base settles from a height of {initial_height:.3f} m to {height:.3f} m; "
            "check the servos' `kp` and `max_torque`"
        )
    return problems


def _compute_steps(env: TaskVecEnv) -> Floats:
    """Return the size of each actuator's test command, as an offset."""
    return np.asarray(_STEP_FRACTION * np.minimum(env.spec.action_ranges, _MAX_STEP_RANGE))


def _verify_fallback(task: Task) -> list[str]:
    """Check that the fallback keeps randomized robots standing after arbitrary commands."""
    config = replace(task.config, randomise=replace(task.config.randomise, pushes=None))
    env = TaskVecEnv(dataclasses.replace(task, config=config), _FALLBACK_ENVS, threads=1)
    env.reset()
    rest = np.tile(env.spec.fallback.rest, (_FALLBACK_ENVS, 1))
    offsets = np.random.default_rng(0).uniform(-1, 1, rest.shape) * _compute_steps(env)
    has_fallen = np.zeros(_FALLBACK_ENVS, bool)
    for time in np.arange(0, _STANDING_SECONDS, env.spec.period):
        result = env.step(rest + (time < _DISTURBANCE_SECONDS) * offsets)
        has_fallen |= result.terminated | result.diverged
    if not has_fallen.any():
        return []
    return [
        f"the fallback holds a pose and does not balance: after {_DISTURBANCE_SECONDS:g} s of "
        f"arbitrary commands, {has_fallen.sum()} of {_FALLBACK_ENVS} robots fell; use a harness"
    ]


def _verify_joint_responses(task: Task) -> list[str]:
    """Check that each joint follows a step, in at least one direction, while the robot is aloft."""
    names, model = list(task.robot.actuators), task.model
    env = TaskVecEnv(task, 2 * len(names), threads=1)
    env.reset()
    physics = env.world.physics
    physics.qpos[:, model.jnt_qposadr[model.jnt_type == FREE] + 2] += _LIFT_HEIGHT
    columns = model.jnt_qposadr[physics.find_joints(names)]
    home = task.robot.home[columns]
    steps = _compute_steps(env)
    commands = home + np.vstack([np.diag(steps), -np.diag(steps)])
    for _ in range(round(_RESPONSE_SECONDS / env.spec.period)):
        env.step(commands)
    upward, downward = map(np.diag, np.split((physics.qpos[:, columns] - home) / steps, 2))
    return [
        f"the joint {name!r} follows only {response:.0%} of a step of {step:.2g} in "
        f"{_RESPONSE_SECONDS:g} s; check its `kp`, its `max_torque` and collisions of its link"
        for name, step, response in zip(names, steps, np.maximum(upward, -downward), strict=True)
        if not response >= _MIN_RESPONSE
    ]
