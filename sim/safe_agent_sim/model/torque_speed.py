"""The torque-speed curve of an electric motor, as MuJoCo's `dcmotor` actuator.

At the velocity v, the force is clipped to F · (±1 − v / v_max) and then to ±F, where F is the stall
force. That is a motor of constant 1, resistance v_max / F and supply voltage v_max behind a current
controller. MuJoCo evaluates it on every physics step.
"""

import math

import mujoco

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.model.actuators import compute_max_force
from safe_agent_sim.model.control_laws import classify_actuator
from safe_agent_sim.model.transmissions import get_actuated_joint, get_gear


def convert_to_dc_motor(
    actuator: mujoco.MjsActuator, stall_force: float, max_speed: float, kp: float, kd: float
) -> None:
    """Make `actuator` a PD servo on the curve, or a force source if `kp` is 0."""
    control = mujoco.mjtCtrlInput.mjINPUT_POS if kp else mujoco.mjtCtrlInput.mjINPUT_FF
    actuator.gainprm[:] = actuator.biasprm[:] = actuator.dynprm[:] = 0
    actuator.set_to_dcmotor(
        motorconst=[1, 1],
        resistance=max_speed / stall_force,
        controller=[kp, 0, kd, 0, 0, max_speed],
        ctrlspec=int(control),
    )


def limit_model_actuator(
    mj_spec: mujoco.MjSpec, model: mujoco.MjModel, index: int, name: str, max_speed: float
) -> None:
    """Put the actuator `index` of `model` on the curve. `max_speed` is the speed of its joint."""
    law, stall_force = classify_actuator(model, index), compute_max_force(model, index)
    is_servo = law.kind == "position" and law.control_per_unit == 1 and not law.offset
    is_motor = law.kind == "effort" and law.gain == 1
    if not (
        (is_servo or is_motor)
        and model.actuator_gaintype[index] == mujoco.mjtGain.mjGAIN_FIXED
        and model.actuator_plugin[index] < 0
        and not model.actuator_actnum[index]
        and get_actuated_joint(model, index) is not None
    ):
        raise UserError(
            f"`max_speed` requires {name!r} to be an unfiltered <position> or <motor> on a hinge "
            "or slide joint; replace it with the term `position` or `torque`"
        )
    actuator, column = mj_spec.actuators[index], model.actuator_ctrladr[index]
    if is_motor and model.actuator_ctrllimited[column]:
        stall_force = min(stall_force, float(abs(model.actuator_ctrlrange[column]).max()))
    if math.isinf(stall_force):
        raise UserError(f"`max_speed` requires {name!r} to have a forcerange, its stall torque")
    actuator.inheritrange, actuator.ctrlrange = 0, model.actuator_ctrlrange[column]
    length_speed = max_speed * abs(get_gear(model, index))
    convert_to_dc_motor(actuator, stall_force, length_speed, law.stiffness, law.damping)
