"""The fields of MjData that MuJoCo computes only on request, and how to request them."""

from collections.abc import Iterable
from functools import partial

import mujoco
import numpy as np
from mujoco.batch import DATA_FIELDS

from safe_agent_deploy.core.arrays import Mask
from safe_agent_deploy.core.errors import UserError, make_unknown_name_error
from safe_agent_sim.model.builder import SpecModifier

_SENSORS_DISABLED = int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
_ENERGY_ENABLED = int(mujoco.mjtEnableBit.mjENBL_ENERGY)
_TRIGGER_STAGES = {
    **dict.fromkeys(["cacc", "cfrc_int", "cfrc_ext"], mujoco.mjtStage.mjSTAGE_ACC),
    **dict.fromkeys(["subtree_linvel", "subtree_angmom"], mujoco.mjtStage.mjSTAGE_VEL),
}
"""MuJoCo computes these fields if the model has a user sensor of the stage."""
_KINEMATIC_FIELDS = frozenset(
    {"xpos", "xquat", "xmat", "xipos", "ximat", "xanchor", "xaxis", "subtree_com", "cinert", "cvel"}
    | {"geom_xpos", "geom_xmat", "site_xpos", "site_xmat"}
)
"""Fields of the position and velocity stages that depend on no collision or constraint."""
_KINEMATIC_SENSORS = [
    int(getattr(mujoco.mjtSensor, f"mjSENS_{name}"))
    for name in (
        *("GYRO", "VELOCIMETER", "MAGNETOMETER", "RANGEFINDER", "JOINTPOS", "JOINTVEL"),
        *("FRAMEPOS", "FRAMEQUAT", "FRAMEXAXIS", "FRAMEYAXIS", "FRAMEZAXIS"),
        *("FRAMELINVEL", "FRAMEANGVEL"),
    )
]
_NEVER_COMPUTED = {"qfrc_inverse", "solver_fwdinv", "qH", "qHDiagInv", "qDeriv", "qLU"}


def needs_dynamics(model: mujoco.MjModel, fields: Iterable[str], sensor_mask: Mask) -> bool:
    """Return whether `fields` need more than kinematics.

    `sensor_mask` [nsensor] selects the sensors that are read from `sensordata`.
    """
    if not _KINEMATIC_FIELDS.issuperset(set(fields) - {"sensordata"}):
        return True
    return not np.isin(model.sensor_type[sensor_mask], _KINEMATIC_SENSORS).all()


def get_trigger_sensor(field: str) -> str | None:
    """Return the name of the added sensor that makes MuJoCo compute `field`, if it needs one."""
    return f"trigger of {_TRIGGER_STAGES[field].name}" if field in _TRIGGER_STAGES else None


def get_required_modifiers(model: mujoco.MjModel, field: str) -> dict[str, SpecModifier]:
    """Return the changes to `model` that make `mj_forward` compute `field`, by name.

    Raises:
        UserError: If `field` is unknown, or forward dynamics never computes it.
    """
    if field not in DATA_FIELDS:
        raise make_unknown_name_error("MjData field", field, sorted(DATA_FIELDS))
    is_discrete = model.opt.integrator == mujoco.mjtIntegrator.mjINT_DISCRETE
    if field in _NEVER_COMPUTED or (field == "qacc_smooth" and is_discrete):
        raise UserError(f"the MjData field {field!r} is not computed by forward dynamics")
    modifiers: dict[str, SpecModifier] = {}
    trigger = get_trigger_sensor(field)
    if trigger and mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SENSOR, trigger) < 0:
        modifiers[trigger] = partial(_add_user_sensor, trigger, _TRIGGER_STAGES[field])
    if (trigger or field == "sensordata") and model.opt.disableflags & _SENSORS_DISABLED:
        modifiers["enable sensors"] = _enable_sensors
    if field == "energy" and not model.opt.enableflags & _ENERGY_ENABLED:
        modifiers["enable energy"] = _enable_energy
    return modifiers


def _add_user_sensor(name: str, stage: mujoco.mjtStage, mj_spec: mujoco.MjSpec) -> None:
    mj_spec.add_sensor(name=name, type=mujoco.mjtSensor.mjSENS_USER, needstage=stage, dim=1)


def _enable_sensors(mj_spec: mujoco.MjSpec) -> None:
    mj_spec.option.disableflags &= ~_SENSORS_DISABLED


def _enable_energy(mj_spec: mujoco.MjSpec) -> None:
    mj_spec.option.enableflags |= _ENERGY_ENABLED
