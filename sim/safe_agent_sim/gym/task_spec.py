"""The parts of a spec that a task's own Gymnasium env inherits from its task."""

import gymnasium
from msgspec.structs import replace

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.gym.env import TaskEnv
from safe_agent_sim.gym.vec_env import Env


def inherit_task_actuators(spec: Spec, env: Env, has_explicit_fallback: bool) -> Spec:
    """If `env` is a task, add its fallback, actuator kinds, steps and rate limits to `spec`."""
    task_env = getattr(env, "unwrapped", env)
    if not isinstance(task_env, TaskEnv):
        return spec
    task_spec = task_env.vec_env.spec
    task_actuators = [
        actuator if task_env.apply_step else replace(actuator, anchor=None, reach=None)
        for actuator in task_spec.actuators
    ]
    if _is_transformed(env, task_env):
        if any(actuator.reach for actuator in task_actuators):
            raise UserError(
                "a wrapper transforms the actions or observations of a task with `step`, so a "
                "bundle could not apply that limit; remove the wrapper or the task's `step`"
            )
        if not has_explicit_fallback and task_spec.fallback.kind in ("hold", "constant"):
            raise UserError(
                "fallback: a wrapper transforms the actions or observations, so the task's "
                f"{task_spec.fallback.kind!r} is invalid; give {len(spec.actuators)} safe values"
            )
        return spec
    actuators = tuple(
        replace(task_actuator, name=actuator.name, low=actuator.low, high=actuator.high)
        for task_actuator, actuator in zip(task_actuators, spec.actuators, strict=True)
    )
    fallback = spec.fallback if has_explicit_fallback else task_spec.fallback
    return replace(spec, actuators=actuators, fallback=fallback)


def _is_transformed(env: Env, task_env: TaskEnv) -> bool:
    """Whether a wrapper may change the meaning of an action or an observation."""
    spaces = env.action_space, env.observation_space
    if spaces != (task_env.action_space, task_env.observation_space):
        return True
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.ActionWrapper | gymnasium.ObservationWrapper):
            return True
        env = env.env
    return False
