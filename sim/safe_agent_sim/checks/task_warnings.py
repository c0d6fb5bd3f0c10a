"""Warnings about tasks that load, but would waste a training run or be unsafe on a robot."""

from collections.abc import Iterator

import mujoco
import numpy as np

from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.checks.random_rollout import DIVERGED, TRUNCATED, UNFINISHED, RandomRollout
from safe_agent_sim.common.term_loader import PYTHON_TERM
from safe_agent_sim.model.kinematic_tree import find_root_body, is_outside_range
from safe_agent_sim.model.naming import list_names
from safe_agent_sim.model.task import Task
from safe_agent_sim.model.terrain_geometry import TERRAIN_NAME

_BODY = int(mujoco.mjtObj.mjOBJ_BODY)
_MAX_PENETRATION = 0.01
"""The tolerated penetration depth of two geoms, in m."""


def check_rollout(rollout: RandomRollout, can_terminate: bool) -> Iterator[str]:
    """Yield warnings about a random rollout. `can_terminate` is whether the task can end early."""
    spec, num_envs = rollout.spec, rollout.num_envs
    if diverged_count := rollout.end_causes[DIVERGED]:
        yield (
            f"the simulation diverged in {diverged_count} of {num_envs} episodes; "
            "lower physics.timestep, set physics.integrator to implicitfast, "
            "or reduce the actuator gains"
        )
    names = np.array([limit.name for limit in spec.hard_limits])
    for name in dict.fromkeys(names.tolist()):
        if violation_count := rollout.initial_violations[:, names == name].any(axis=1).sum():
            yield (
                f"{violation_count} of {num_envs} episodes start beyond the hard limit {name}; "
                "change `home`, `reset` or the limit"
            )
    count = rollout.first_step_termination_count
    if count > num_envs / 2 and not rollout.initial_violations.any():
        yield f"{count} of {num_envs} episodes end on their first step"
    termination_causes = set(rollout.end_causes) - {DIVERGED, TRUNCATED, UNFINISHED}
    if rollout.total_reward < 0 and (can_terminate or termination_causes):
        yield (
            f"the mean reward per step is {rollout.total_reward / rollout.step_count:.3g}, so "
            "early termination increases the return; add an `alive` reward, or reduce the penalties"
        )
    guards, measured = Guards(spec), slice(len(spec.labels))
    low, high = rollout.observation_min[measured], rollout.observation_max[measured]
    for index in np.flatnonzero((low < guards.plausible_low) | (high > guards.plausible_high))[:3]:
        yield (
            f"{spec.labels[index]} ranged from {low[index]:.3g} to {high[index]:.3g}, beyond its "
            "plausible range; the runtime would treat that as a sensor fault"
        )


def check_hard_limits(spec: Spec) -> Iterator[str]:
    """Warn once for each hard limit with a bound outside its channel's plausible range."""
    guards = Guards(spec)
    warnings: dict[str, str] = {}
    for limit in reversed(spec.hard_limits):
        low, high = guards.plausible_low[limit.index], guards.plausible_high[limit.index]
        for bound in (limit.low, limit.high):
            if bound is not None and not low <= np.float32(bound) <= high:
                warnings[limit.name] = (
                    f"the hard limit {limit.name} has the bound {bound:g}, outside the plausible "
                    f"range of {spec.labels[limit.index]}, [{low:g}, {high:g}]; a reading between "
                    "the two counts as a sensor fault, so widen safety.plausible or move the bound"
                )
    yield from reversed(warnings.values())


def check_task_config(task: Task) -> Iterator[str]:
    """Yield warnings about the task's config, and about its model in the home pose."""
    config, model, actuators = task.config, task.model, task.robot.actuators
    data = mujoco.MjData(model)
    data.qpos[:] = task.robot.home
    if config.terrain:
        # A reset places the robot on the terrain, so it cannot overlap with the home pose.
        data.mocap_pos[model.body(TERRAIN_NAME).mocapid, 2] -= 1 + config.terrain.bumps
    mujoco.mj_forward(model, data)
    if not config.constraints:
        yield "there is no constraint, so the policy is unconstrained and has no monitor"

    terms = [term for term in config.observations.values() if not term.get("privileged")]
    if not any(PYTHON_TERM.fullmatch(term["term"]) for term in terms):
        observed_goals = [term["name"] for term in terms if term["term"] == "goal"]
        for name, goal in config.goals.items():
            if name not in observed_goals and goal.low != goal.high:
                yield f"the policy does not observe the goal {name}; add a `goal` observation"

    for joint, name in enumerate(list_names(model, "joint")):
        (low, high), value = model.jnt_range[joint], data.qpos[model.jnt_qposadr[joint]]
        if is_outside_range(model, joint, value):
            yield f"{name} starts at {value:g}, outside [{low:.3g}, {high:.3g}]; set `home`"
        # Commands are relative to the measured position, so an overloaded servo drifts downward.
        dof = model.jnt_dofadr[joint]
        load = abs(data.qfrc_bias[dof] - data.qfrc_gravcomp[dof])
        for actuator in actuators.values():
            if actuator.joint == name and actuator.step and load > actuator.step * actuator.gain:
                yield (
                    f"{name} cannot hold its gravity load within one `step`; "
                    "set physics.gravity_compensation, or raise the gain or the step"
                )

    for index in np.flatnonzero(model.eq_active0 & (model.eq_objtype == _BODY)):
        bodies = np.array([model.eq_obj1id[index], model.eq_obj2id[index]])
        is_robot = model.body_rootid[bodies] == find_root_body(model)
        is_mocap = model.body_mocapid[bodies] >= 0
        if is_robot.any() and is_mocap.any():
            yield "an <equality> attaches the robot to an unactuated mocap body; remove it"

    # Arena objects are placed at each reset, so their contacts in the home pose are irrelevant.
    if not config.arena and data.ncon and data.contact.dist.min() < -_MAX_PENETRATION:
        deepest = data.contact.dist.argmin()
        geoms = data.contact.geom[deepest]
        first, second = (list_names(model, "body")[model.geom_bodyid[geom]] for geom in geoms)
        depth = -100 * data.contact.dist[deepest]
        yield f"in the home pose, {first} and {second} overlap by {depth:.1f} cm; change `home`"
