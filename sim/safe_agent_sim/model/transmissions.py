"""The relation between an actuator's length and the positions of joints."""

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Indices
from safe_agent_sim.model.naming import HINGE, SLIDE

JOINT_TRANSMISSIONS = [int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)]


def get_gear(model: mujoco.MjModel, actuator: int) -> float:
    """Return the first component of the actuator's `gear`."""
    return float(model.actuator_gear[model.actuator_outadr[actuator], 0])


def get_target_joint(model: mujoco.MjModel, actuator: int) -> int | None:
    """Return the joint of a `joint` or `jointinparent` transmission, or None."""
    is_joint = model.actuator_trntype[actuator] in JOINT_TRANSMISSIONS
    return int(model.actuator_trnid[actuator, 0]) if is_joint else None


def get_actuated_joint(model: mujoco.MjModel, actuator: int) -> int | None:
    """Return the hinge or slide of a `joint` transmission, or None."""
    joint = int(model.actuator_trnid[actuator, 0])
    is_joint = model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_JOINT
    return joint if is_joint and model.jnt_type[joint] in (HINGE, SLIDE) else None


def get_target_tendon(model: mujoco.MjModel, actuator: int) -> int | None:
    """Return the tendon of a `tendon` transmission, or None."""
    is_tendon = model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_TENDON
    return int(model.actuator_trnid[actuator, 0]) if is_tendon else None


def get_tendon_path(model: mujoco.MjModel, actuator: int, wrap_type: mujoco.mjtWrap) -> Indices:
    """Return the `wrap_*` indices of `wrap_type` on the actuator's tendon, if it has one."""
    if (tendon := get_target_tendon(model, actuator)) is None:
        return np.zeros(0, np.intp)
    wraps = np.arange(model.tendon_num[tendon]) + model.tendon_adr[tendon]
    return np.asarray(wraps[model.wrap_type[wraps] == int(wrap_type)])


def get_tendon_dofs(model: mujoco.MjModel) -> Indices:
    """Return the last DOF that changes each tendon's length, or 0 if none does, [ntendon]."""
    rows = zip(model.ten_J_rowadr, model.ten_J_rownnz, strict=True)
    dofs = [model.ten_J_colind[start : start + count].max(initial=0) for start, count in rows]
    return np.array(dofs, np.intp)


def get_actuator_dofs(model: mujoco.MjModel) -> Indices:
    """Return a DOF of each actuator's joint or tendon, or 0 if it has neither, [nactuator]."""
    dofs, tendon_dofs = np.zeros(model.nactuator, np.intp), get_tendon_dofs(model)
    for actuator in range(model.nactuator):
        if (joint := get_target_joint(model, actuator)) is not None:
            dofs[actuator] = model.jnt_dofadr[joint]
        elif (tendon := get_target_tendon(model, actuator)) is not None:
            dofs[actuator] = tendon_dofs[tendon]
    return dofs


def get_joint_coefficients(model: mujoco.MjModel, actuator: int) -> dict[int, float]:
    """Return c in length = Σ c · position, by joint. Empty unless the length is linear in them."""
    gear = get_gear(model, actuator)
    if (joint := get_target_joint(model, actuator)) is not None:
        return {joint: gear} if model.jnt_type[joint] in (HINGE, SLIDE) else {}
    coefficients: dict[int, float] = {}
    for wrap in get_tendon_path(model, actuator, mujoco.mjtWrap.mjWRAP_JOINT):
        joint = int(model.wrap_objid[wrap])
        coefficients[joint] = coefficients.get(joint, 0) + gear * float(model.wrap_prm[wrap])
    return coefficients


def compute_length_ratios(model: mujoco.MjModel, actuator: int) -> dict[int, float]:
    """Return length / position for each joint that alone determines the actuator's length."""
    coefficients = get_joint_coefficients(model, actuator)
    if not coefficients:
        return {}
    positions = _compute_coupled_positions(model, next(iter(coefficients)))
    if not coefficients.keys() <= positions.keys():
        return {}
    length = sum(coefficient * positions[joint] for joint, coefficient in coefficients.items())
    return {joint: length / position for joint, position in positions.items() if length}


def _compute_coupled_positions(model: mujoco.MjModel, joint: int) -> dict[int, float]:
    """With `joint` at 1, the position of each joint that equalities keep proportional to it."""
    couplings = []
    is_joint_equality = model.eq_type == int(mujoco.mjtEq.mjEQ_JOINT)
    for index in np.flatnonzero(model.eq_active0 & is_joint_equality & (model.eq_obj2id >= 0)):
        first, second = int(model.eq_obj1id[index]), int(model.eq_obj2id[index])
        constant, ratio, *higher_order = model.eq_data[index, :5].tolist()
        has_reference = model.qpos0[model.jnt_qposadr[[first, second]]].any()
        if ratio and not (constant or any(higher_order) or has_reference):
            couplings += [(second, first, ratio), (first, second, 1 / ratio)]
    positions, queue = {joint: 1.0}, [joint]
    for current in queue:
        for source, target, ratio in couplings:
            if source == current and target not in positions:
                positions[target] = ratio * positions[source]
                queue.append(target)
    return positions
