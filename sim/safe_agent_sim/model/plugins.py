"""Removal and replacement of actuator plugins in a model specification."""

import mujoco

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.model.control_laws import read_pid_plugin_config


def remove_plugin(mj_spec: mujoco.MjSpec, actuator: mujoco.MjsActuator) -> None:
    """Detach the actuator's plugin, and delete an unused instance, which would not compile."""
    name = actuator.plugin.name
    actuator.plugin.active, actuator.actdim = False, -1
    if not name:
        mj_spec.delete(actuator.plugin)
    elif not any(other.plugin.active and other.plugin.name == name for other in mj_spec.actuators):
        mj_spec.delete(next(instance for instance in mj_spec.plugins if instance.name == name))


def replace_pid_plugins(mj_spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    """Replace each `mujoco.pid` plugin with the equivalent built-in `<pid>`.

    A plugin reads its gains once, so they cannot differ between the environments of a batch.
    `model` must be compiled from `mj_spec`.
    """
    for index, actuator in enumerate(mj_spec.actuators):
        if (config := read_pid_plugin_config(model, index)) is None:
            continue
        if actuator.dyntype != mujoco.mjtDyn.mjDYN_NONE:
            raise UserError(
                f"randomise.gains cannot scale actuator {actuator.name or index!r}, a mujoco.pid "
                "plugin with a `dyntype`; use <position> or <intvelocity>, or remove `gains`"
            )
        remove_plugin(mj_spec, actuator)
        ki = config.ki or 0.0
        actuator.set_to_pid(
            kp=config.kp or 0.0,
            kv=config.kd or 0.0,
            ki=ki,
            # The plugin's `imax` limits a force, and the built-in one limits the error integral.
            imax=(config.imax or 0.0) / ki if ki else 0.0,
            slewmax=config.slewmax or 0.0,
            ctrlspec=int(mujoco.mjtCtrlInput.mjINPUT_POS),
        )
