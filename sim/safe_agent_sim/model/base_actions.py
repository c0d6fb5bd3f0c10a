"""Action terms that model a base's own controller, which tracks commands along the body's axes."""

from collections.abc import Callable
from functools import partial

import mujoco
import numpy as np

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.schema import Positive
from safe_agent_sim.model.actuator_editing import (
    ActuatorBuildContext,
    Range,
    add_actuator,
    disable_actuator,
    disable_joint_actuators,
)
from safe_agent_sim.model.actuators import ActuatorSelection
from safe_agent_sim.model.naming import FREE, find_index, list_names

PerAxis = tuple[Positive, Positive, Positive]
_AXES = ("forward", "left", "up", "roll", "pitch", "yaw")


def holonomic(
    context: ActuatorBuildContext,
    *,
    body: str,
    max_speed: Positive,
    max_turn: Positive,
    kd: tuple[Positive, Positive],
    max_effort: tuple[Positive, Positive],
) -> dict[str, ActuatorSelection]:
    """Add `forward`, `left` and `turn` velocity commands to a base that moves on planar joints.

    Args:
        body: The base. The actuators on its joints are disabled.
        max_speed: The limit of `forward` and of `left`, in m/s.
        max_turn: The yaw rate limit, in rad/s.
        kd: The linear and the angular gain, in N·s/m and N·m·s/rad.
        max_effort: The force limit along each axis in N, and the torque limit in N·m.
    """
    model, index = context.model, find_index(context.model, "body", body)
    joints = np.array(list_names(model, "joint"))[model.jnt_bodyid == index].tolist()
    if not joints:
        raise UserError(f"the body {body!r} has no joint")
    for joint in joints:
        disable_joint_actuators(context, joint)
    add_actuator = _bind_body_axes(context, body, np.zeros(3).tolist())
    speeds, turn_rates = (-max_speed, max_speed), (-max_turn, max_turn)
    return {
        "forward": add_actuator("forward", "m/s", speeds, kd[0], max_effort[0]),
        "left": add_actuator("left", "m/s", speeds, kd[0], max_effort[0]),
        "turn": add_actuator("yaw", "rad/s", turn_rates, kd[1], max_effort[1]),
    }


def body_rates(
    context: ActuatorBuildContext,
    *,
    body: str,
    thrust: Range,
    max_rate: PerAxis,
    kd: PerAxis,
    max_torque: PerAxis,
) -> dict[str, ActuatorSelection]:
    """Add a `thrust` command, and `roll`, `pitch` and `yaw` rates that a flight controller tracks.

    The thrust acts along the body's z axis, through the robot's nominal center of mass. About each
    axis, torque = kd · (command − rate).

    Args:
        body: The free body. The actuators on its sites are disabled.
        thrust: The range of the collective thrust, in N.
        max_rate: The command limit about x, y and z, in rad/s.
        kd: The gains, in N·m·s/rad.
        max_torque: The torque limits, in N·m.
    """
    model, index = context.model, find_index(context.model, "body", body)
    if FREE not in model.jnt_type[model.jnt_bodyid == index]:
        raise UserError(f"the body {body!r} has no free joint")
    if not 0 <= thrust[0] < thrust[1]:
        raise UserError(f"thrust: expected [low, high] with 0 <= low < high, got {list(thrust)}")
    for actuator in np.flatnonzero(model.actuator_trntype == int(mujoco.mjtTrn.mjTRN_SITE)):
        if model.body_weldid[model.site_bodyid[model.actuator_trnid[actuator, 0]]] == index:
            disable_actuator(context.mj_spec, context.mj_spec.actuators[actuator])
    data = mujoco.MjData(model)
    data.qpos[:] = context.home
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    center = (data.subtree_com[index] - data.xpos[index]) @ data.xmat[index].reshape(3, 3)
    add_actuator = _bind_body_axes(context, body, center.tolist())
    actions = {"thrust": add_actuator("up", "N", thrust, 0.0, None)}
    for axis, rate, gain, limit in zip(_AXES[3:], max_rate, kd, max_torque, strict=True):
        actions[axis] = add_actuator(axis, "rad/s", (-rate, rate), gain, limit)
    return actions


def _bind_body_axes(
    context: ActuatorBuildContext, body: str, position: list[float]
) -> Callable[[str, str, Range, float, float | None], ActuatorSelection]:
    """Add a site to `body` at `position` in m, and return `_add_site_actuator` for it."""
    site = context.mj_spec.body(body).add_site(name=f"drive of {body}", pos=position, group=5)
    site.quat, site.alt.type = [1, 0, 0, 0], mujoco.mjtOrientation.mjORIENTATION_QUAT
    return partial(_add_site_actuator, context, site.name)


def _add_site_actuator(
    context: ActuatorBuildContext,
    site: str,
    axis: str,
    unit: str,
    bounds: Range,
    kd: float,
    max_force: float | None,
) -> ActuatorSelection:
    """Add a velocity servo along `axis`, or a motor if `kd` is 0."""
    trntype = mujoco.mjtTrn.mjTRN_SITE
    action = add_actuator(context, trntype, site, unit, bounds, kd or 1.0, 0, kd, max_force)
    context.mj_spec.actuators[action.actuator].gear = np.eye(6)[_AXES.index(axis)]
    return action
