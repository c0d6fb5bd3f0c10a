"""The edits that action terms make to a model: disabling its actuators, and adding others."""

from typing import NamedTuple

import mujoco

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.mjcf.defaults import reset_defaults
from safe_agent_sim.model.actuators import ActuatorSelection
from safe_agent_sim.model.naming import HINGE, SLIDE, find_index
from safe_agent_sim.model.plugins import remove_plugin
from safe_agent_sim.model.transmissions import get_target_joint

Range = tuple[float, float]
_CONTROLLER_GAIN_TYPES = (mujoco.mjtGain.mjGAIN_PID, mujoco.mjtGain.mjGAIN_DCMOTOR)


class ActuatorBuildContext(NamedTuple):
    """The `mj_spec` to edit, the `model` compiled from the unedited file, and the home `qpos`."""

    mj_spec: mujoco.MjSpec
    model: mujoco.MjModel
    home: Floats


def disable_joint_actuators(context: ActuatorBuildContext, joint: str) -> int:
    """Disable the model's actuators on `joint`, and return the joint's type."""
    model, index = context.model, find_index(context.model, "joint", joint)
    if model.jnt_type[index] not in (HINGE, SLIDE):
        raise UserError(f"{joint!r} is not a hinge or slide joint")
    for actuator_index, actuator in enumerate(context.mj_spec.actuators[: model.nactuator]):
        if get_target_joint(model, actuator_index) == index:
            disable_actuator(context.mj_spec, actuator)
    return int(model.jnt_type[index])


def disable_actuator(mj_spec: mujoco.MjSpec, actuator: mujoco.MjsActuator) -> None:
    """Make its force zero. Deleting it would break the sensors and keyframes that refer to it."""
    if actuator.plugin.active or actuator.gaintype in _CONTROLLER_GAIN_TYPES:
        if actuator.plugin.active:
            remove_plugin(mj_spec, actuator)
        actuator.dyntype, actuator.ctrlspec, actuator.actdim = mujoco.mjtDyn.mjDYN_NONE, 0, -1
        actuator.actlimited = False
        for key in mj_spec.keys:
            key.act = []
    actuator.gaintype = mujoco.mjtGain.mjGAIN_FIXED
    actuator.biastype = mujoco.mjtBias.mjBIAS_NONE
    actuator.gainprm[:] = actuator.biasprm[:] = 0


def add_actuator(
    context: ActuatorBuildContext,
    trntype: mujoco.mjtTrn,
    target: str,
    unit: str,
    bounds: Range,
    gain: float,
    kp: float,
    kd: float,
    max_force: float | None = None,
) -> ActuatorSelection:
    """Add an actuator with force = `gain` · control − `kp` · length − `kd` · velocity."""
    mj_spec = context.mj_spec
    for key in mj_spec.keys:
        key.ctrl = []
    actuator = mj_spec.add_actuator(trntype=trntype, target=target)
    reset_defaults(actuator)
    if max_force:
        actuator.forcelimited, actuator.forcerange = True, [-max_force, max_force]
    actuator.gainprm[0], actuator.biasprm[1:3] = gain, (-kp, -kd)
    actuator.biastype = mujoco.mjtBias.mjBIAS_AFFINE if kp or kd else mujoco.mjtBias.mjBIAS_NONE
    actuator.ctrllimited, actuator.ctrlrange = True, bounds
    return ActuatorSelection(len(mj_spec.actuators) - 1, unit=unit)
