"""The left-right mirror map of a model's joints and actuators, found from its geometry.

The mirror plane is the x-z plane of a free body, and otherwise of the world. Names are not used.
"""

import math
from typing import NamedTuple

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices, Mask
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.signed_permutation import (
    SignedPermutation,
    compute_mirror_errors,
    match_columns,
)
from safe_agent_sim.model.builder import RobotModel
from safe_agent_sim.model.kinematic_tree import get_joint_ranges
from safe_agent_sim.model.naming import BALL, FREE, HINGE, SLIDE, list_names

REFLECTION = np.array([1.0, -1.0, 1.0])
"""Multiplies a position or a linear velocity. An axis of rotation takes the opposite signs."""

_AXIS_TOLERANCE = math.radians(3)
_ANCHOR_TOLERANCE, _CENTER_OF_MASS_TOLERANCE = 0.02, 0.05
"""Fractions of the robot's size."""
_MIN_ROBOT_SIZE = 0.1
_HOME_TOLERANCE = {HINGE: 0.02, SLIDE: 0.002}
_RANGE_TOLERANCE = 0.02
"""A fraction of the range's width."""
_PARAMETER_TOLERANCE = 0.05
_MOMENT_TOLERANCE, _ACCELERATION_TOLERANCE = 0.1, 0.15
"""See `compute_mirror_errors`."""
_SAMPLE_COUNT = 32
_ANGLE_NOISE, _LENGTH_NOISE = 0.2, 0.03
"""Standard deviations of a sampled pose, in rad and m."""


class StateMirror(NamedTuple):
    """Mirrors `qpos` and `qvel`. It is linear in the displacement from a symmetric pose."""

    model: mujoco.MjModel
    reference: Floats
    """`qpos0`, with each free body at the origin and unrotated."""
    matrix: Floats
    """[nv, nv]: maps a velocity or a displacement to its mirror image."""

    def mirror_positions(self, qpos: Floats) -> Floats:
        """Return the mirror image of each row of `qpos` [rows, nq]."""
        mirrored, displacement = np.tile(self.reference, (len(qpos), 1)), np.zeros(self.model.nv)
        for source, target in zip(np.array(qpos), mirrored, strict=True):
            mujoco.mj_differentiatePos(self.model, displacement, 1, self.reference, source)
            mujoco.mj_integratePos(self.model, target, self.matrix @ displacement, 1)
        return mirrored

    def mirror_velocities(self, qvel: Floats) -> Floats:
        """Return the mirror image of each row of `qvel` [rows, nv]."""
        return np.asarray(qvel @ self.matrix.T)

    def sample_states(self, qpos: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Return random positions near the rows of `qpos`, and random velocities."""
        model = self.model
        is_linear = (model.jnt_type[model.dof_jntid] == SLIDE) | _find_free_translations(model)
        noise = rng.standard_normal((2, len(qpos), model.nv))
        displacements = noise[0] * np.where(is_linear, _LENGTH_NOISE, _ANGLE_NOISE)
        positions = np.array(qpos)
        for position, displacement in zip(positions, displacements, strict=True):
            mujoco.mj_integratePos(model, position, displacement, 1)
        return positions, noise[1] * np.where(is_linear, 0.5, 1.0)


class ModelMirror(NamedTuple):
    """The mirror map of a robot's state, and of the commands of the policy's actuators."""

    state: StateMirror
    actions: SignedPermutation


def find_model_mirror(robot: RobotModel) -> ModelMirror:
    """Match the joints and actuators of `robot`, and verify that the model is symmetric.

    Raises:
        UserError: A joint or an actuator has no mirror image, or differs from it.
    """
    model, data, rng = robot.model, mujoco.MjData(robot.model), np.random.default_rng(0)
    for address in model.jnt_qposadr[model.jnt_type == FREE]:
        data.qpos[address : address + 7] = [0, 0, 0, 1, 0, 0, 0]
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    joints = _match_joints(model, data)
    mirror = StateMirror(model, data.qpos.copy(), _build_velocity_matrix(model, data, joints))
    _verify_joints(robot, mirror, joints)

    qpos, qvel = mirror.sample_states(np.tile(robot.home, (_SAMPLE_COUNT, 1)), rng)
    states = (qpos, qvel), (mirror.mirror_positions(qpos), mirror.mirror_velocities(qvel))
    actions = _match_actuators(robot, *(_compute_actuator_velocities(robot, *s) for s in states))
    _verify_actuators(robot, actions)
    commands = sample_commands(robot, _SAMPLE_COUNT, rng)
    errors = compute_mirror_errors(
        mirror.mirror_velocities(_compute_accelerations(robot, *states[0], commands)),
        _compute_accelerations(robot, *states[1], actions.apply(commands)),
    )
    # A free body's origin swings about its center of mass, which amplifies an offset of a few mm.
    errors[_find_free_translations(model)] = 0
    if errors.max(initial=0) > _ACCELERATION_TOLERANCE:
        joint = model.dof_jntid[errors.argmax()]
        subject = _format_pair("joint", list_names(model, "joint"), joints, joint)
        raise UserError(
            f"the acceleration of {subject} differs by {errors.max():.0%} between mirrored states, "
            f"and the tolerance is {_ACCELERATION_TOLERANCE:.0%}; compare the masses, inertias, "
            "damping and springs"
        )
    return ModelMirror(mirror, actions)


def sample_commands(robot: RobotModel, row_count: int, rng: np.random.Generator) -> Floats:
    """Return uniformly random commands [row_count, actuators]."""
    low, high = np.transpose([(info.low, info.high) for info in robot.actuators.values()])
    return rng.uniform(low, high, (row_count, len(low)))


def is_mirrored_range(bounds: Floats, other_bounds: Floats, sign: float) -> bool:
    """Return whether `other_bounds` is `sign` times the range `bounds`, within a tolerance."""
    width = bounds[1] - bounds[0]
    tolerance = _RANGE_TOLERANCE * width if math.isfinite(width) else 0
    return bool(np.allclose(np.sort(sign * bounds), other_bounds, rtol=1e-9, atol=tolerance))


def _find_free_translations(model: mujoco.MjModel) -> Mask:
    """Return a mask [nv] of the linear degrees of freedom of the free joints."""
    offsets = np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]
    return np.asarray((model.jnt_type[model.dof_jntid] == FREE) & (offsets < 3))


def _match_joints(model: mujoco.MjModel, data: mujoco.MjData) -> Indices:
    """Return each joint's mirror image, [njnt], which is a child of its parent's mirror image."""
    names, types = list_names(model, "joint"), model.jnt_type
    parent_dofs = model.dof_parentid[model.jnt_dofadr]
    parents = np.where(parent_dofs < 0, -1, model.dof_jntid[parent_dofs])
    centers, roots = data.subtree_com[model.jnt_bodyid], model.body_rootid[model.jnt_bodyid]
    extents = np.concatenate([centers - data.xpos[roots], data.xanchor - data.xpos[roots]])
    size = np.linalg.norm(extents, axis=1).max(initial=_MIN_ROBOT_SIZE)
    mirrors = np.full(model.njnt, -1)
    for joint in range(model.njnt):
        if mirrors[joint] >= 0:
            continue
        offsets, axis = data.xanchor - REFLECTION * data.xanchor[joint], data.xaxis[joint]
        angles = np.arccos(np.minimum(np.abs(data.xaxis @ (REFLECTION * axis)), 1))
        if types[joint] == HINGE:
            # An anchor may be anywhere along its axis.
            offsets = np.cross(offsets, data.xaxis)
        anchor_errors = np.linalg.norm(offsets, axis=1) * (types[joint] != SLIDE)
        center_errors = np.linalg.norm(centers - REFLECTION * centers[joint], axis=1)
        errors = np.array([angles * (types[joint] in (HINGE, SLIDE)), anchor_errors, center_errors])
        tolerances = [_AXIS_TOLERANCE, _ANCHOR_TOLERANCE * size, _CENTER_OF_MASS_TOLERANCE * size]
        ratios = errors.T / tolerances
        parent = mirrors[parents[joint]] if parents[joint] >= 0 else -1
        is_candidate = (types == types[joint]) & (parents == parent) & (mirrors < 0)
        if types[joint] == FREE:
            is_candidate = np.arange(model.njnt) == joint
        message = f"the joint {names[joint]!r} has no mirror image about the x-z plane"
        if not is_candidate.any():
            raise UserError(message)
        best = np.where(is_candidate, ratios.sum(axis=1), np.inf).argmin()
        mirrors[[joint, best]] = best, joint
        if ratios[best].max() > 1:
            angle, anchor_error, center_error = errors[:, best]
            raise UserError(
                f"{message}: the nearest, {names[best]!r}, is off by {math.degrees(angle):.1f}° "
                f"in its axis, {anchor_error:.3f} m in its position, and {center_error:.3f} m in "
                "the center of the mass that it moves"
            )
    return mirrors


def _build_velocity_matrix(model: mujoco.MjModel, data: mujoco.MjData, joints: Indices) -> Floats:
    matrix, frames = np.zeros((model.nv, model.nv)), data.xmat[model.jnt_bodyid].reshape(-1, 3, 3)
    for joint, other in enumerate(joints):
        if model.jnt_type[joint] == FREE:
            block = np.diag([*REFLECTION, *-REFLECTION])
        elif model.jnt_type[joint] == BALL:
            block = frames[other].T @ np.diag(-REFLECTION) @ frames[joint]
        else:
            sign = np.sign(data.xaxis[other] @ (REFLECTION * data.xaxis[joint]))
            block = np.array([[-sign if model.jnt_type[joint] == HINGE else sign]])
        row, column = model.jnt_dofadr[[other, joint]]
        matrix[row : row + len(block), column : column + len(block)] = block
    return matrix


def _verify_joints(robot: RobotModel, mirror: StateMirror, joints: Indices) -> None:
    """Compare each hinge's and slide's zero position, home position and range with its mirror's."""
    model, names = robot.model, list_names(robot.model, "joint")
    for joint in np.flatnonzero(np.isin(model.jnt_type, [HINGE, SLIDE])).tolist():
        pair, subject = [joint, joints[joint]], _format_pair("joint", names, joints, joint)
        sign = mirror.matrix[*model.jnt_dofadr[pair]]
        for quantity, qpos in [("`ref`", model.qpos0), ("home position", robot.home)]:
            value, other = qpos[model.jnt_qposadr[pair]]
            if abs(sign * value - other) > _HOME_TOLERANCE[int(model.jnt_type[joint])]:
                raise _make_mismatch_error(quantity, subject, sign * value, other)
        bounds, other_bounds = get_joint_ranges(model, pair)
        if not is_mirrored_range(bounds, other_bounds, sign):
            raise _make_mismatch_error("range", subject, np.sort(sign * bounds), other_bounds)


def _match_actuators(robot: RobotModel, velocities: Floats, mirrored: Floats) -> SignedPermutation:
    """Match transmissions by their velocities, which applies to joints, tendons and sites alike."""
    laws = [info.law for info in robot.actuators.values()]
    match = match_columns(velocities, mirrored, _MOMENT_TOLERANCE, [law.kind for law in laws])
    for index in np.flatnonzero(match.is_unmatched | match.is_constant):
        raise UserError(
            f"the actuator {list(robot.actuators)[index]!r} has no mirror image among the "
            "commanded actuators"
        )
    indices, signs = match.permutation
    gain_signs = np.array([math.copysign(1, law.gain) for law in laws])
    return SignedPermutation(indices, signs * gain_signs * gain_signs[indices])


def _verify_actuators(robot: RobotModel, actions: SignedPermutation) -> None:
    names, infos = list(robot.actuators), list(robot.actuators.values())
    for index, (info, sign) in enumerate(zip(infos, actions.signs, strict=True)):
        other = infos[actions.indices[index]]
        subject = _format_pair("actuator", names, actions.indices, index)
        bounds, other_bounds = np.array([[info.low, info.high], [other.low, other.high]])
        if not is_mirrored_range(bounds, other_bounds, sign):
            raise _make_mismatch_error("range", subject, np.sort(sign * bounds), other_bounds)
        for quantity, value, other_value in [
            ("gain", abs(info.gain), abs(other.gain)),
            ("stiffness", info.law.stiffness, other.law.stiffness),
            ("damping", info.law.damping, other.law.damping),
            ("force limit", info.max_force, other.max_force),
            ("`step`", info.step or 0, other.step or 0),
        ]:
            if not math.isclose(value, other_value, rel_tol=_PARAMETER_TOLERANCE):
                raise _make_mismatch_error(quantity, subject, value, other_value)


def _compute_actuator_velocities(robot: RobotModel, qpos: Floats, qvel: Floats) -> Floats:
    columns = robot.model.actuator_outadr[[info.actuator for info in robot.actuators.values()]]
    commands = np.zeros((len(qpos), len(columns)))
    return _compute_field(robot, "actuator_velocity", qpos, qvel, commands)[:, columns]


def _compute_accelerations(
    robot: RobotModel, qpos: Floats, qvel: Floats, commands: Floats
) -> Floats:
    """Return the accelerations [rows, nv] without contacts and other constraints."""
    return _compute_field(robot, "qacc_smooth", qpos, qvel, commands)


def _compute_field(
    robot: RobotModel, field: str, qpos: Floats, qvel: Floats, commands: Floats
) -> Floats:
    model, data, rows = robot.model, mujoco.MjData(robot.model), []
    columns = [info.column for info in robot.actuators.values()]
    for data.qpos[:], data.qvel[:], data.ctrl[columns] in zip(qpos, qvel, commands, strict=True):
        mujoco.mj_forward(model, data)
        rows.append(getattr(data, field).copy())
    return np.array(rows)


def _format_pair(kind: str, names: list[str], mirrors: Indices, index: int) -> str:
    if mirrors[index] == index:
        return f"the {kind} {names[index]!r}, which is its own mirror image,"
    return f"the {kind} {names[mirrors[index]]!r}, the mirror image of {names[index]!r},"


def _make_mismatch_error(
    quantity: str, subject: str, expected: Floats | float, actual: Floats | float
) -> UserError:
    expected_text, actual_text = (np.add(np.round(x, 4), 0.0).tolist() for x in (expected, actual))
    return UserError(f"the {quantity} of {subject} is {actual_text}; expected {expected_text}")
