"""The standing pose of a legged robot, and the joint torques that hold it."""

from functools import partial

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.model.soles import (
    compute_sole_center,
    compute_support_points,
    find_collision_geoms,
)
from safe_agent_sim.physics.collisions import TERRAIN_TYPES
from safe_agent_sim.templates.legs import Leg, get_foot_offsets
from safe_agent_sim.templates.model_analysis import ModelAnalysis

_EXTENSIONS, _BIPED_EXTENSIONS = (0.72, 0.76, 0.8, 0.85), (0.95, 0.98)
"""The candidate distances from hip to tip, as fractions of the leg's length."""
_KEYFRAME_EXTENSIONS = 0.65, 0.985
"""Outside this range, a keyframe crouches or has locked knees."""
_SPRAWL_DIRECTION = np.array([0.8, 0.6])
"""The outward and downward components of the direction from a sprawling leg's hip to its tip."""
_ABDUCTION = 0.08
"""In rad. With its feet exactly under the hips, a narrow robot on soft servos tips over."""
_MAX_RATED_LOAD = 0.5
"""The fraction of a joint's torque limit that it may need to stand on half of the legs."""
_IK_ITERATIONS, _IK_TOLERANCE, _LIMIT_MARGIN = 60, 0.01, 0.05


def select_standing_pose(analysis: ModelAnalysis, legs: list[Leg]) -> bool:
    """Set `analysis.home` to a standing pose, unless a keyframe is one. Return whether it did.

    The legs bend as far as their motors allow, with the feet under the hips.
    """
    initial = analysis.home.copy()
    is_keyframe_standing = analysis.keyframe is not None and _is_standing(analysis, legs)
    has_knees = all(leg.hip != leg.knee for leg in legs)
    if is_keyframe_standing or has_closed_chain(analysis, legs) or not has_knees:
        return False
    solution = None
    for extension in _BIPED_EXTENSIONS if len(legs) == 2 else _EXTENSIONS:
        analysis.home[:] = initial
        if _bend_legs(analysis, legs, extension):
            solution = analysis.home.copy()
            if _is_within_ratings(analysis, legs):
                break
    analysis.home[:] = initial if solution is None else solution
    analysis.set_pose(analysis.home)
    return solution is not None


def has_closed_chain(analysis: ModelAnalysis, legs: list[Leg]) -> bool:
    """Return whether a leg has a passive joint, which a linkage or a spring then determines."""
    actuated = analysis.joint_actuators.keys() or analysis.scalar_joints
    return any(joint not in actuated for leg in legs for joint in leg.joints)


def lower_onto_floor(analysis: ModelAnalysis, legs: list[Leg], floor: float) -> None:
    """Set the base's height in `analysis.home` so that the feet begin to touch `floor`, in m."""
    model = analysis.model
    # A contact begins at the sum of the two geoms' margins.
    margin = max(model.geom_margin[leg.foot_geoms].max() for leg in legs)
    margin += model.geom_margin[np.isin(model.geom_type, TERRAIN_TYPES)].max(initial=0)
    min_height = compute_soles(analysis, legs)[:, 2].min()
    analysis.home[analysis.base_qpos][2] += floor + margin - min_height
    analysis.set_pose(analysis.home)


def compute_soles(analysis: ModelAnalysis, legs: list[Leg]) -> Floats:
    """Return the center of each foot's contact area, [len(legs), 3] in m, at the last pose set."""
    model, data = analysis.model, analysis.data
    return np.array([compute_sole_center(model, data, leg.foot_geoms) for leg in legs])


def compute_stance_torques(analysis: ModelAnalysis, legs: list[Leg]) -> Floats:
    """Return the torques [njnt] in N·m that hold the last pose set against gravity.

    The feet bear the least vertical forces that balance the weight and its moment.
    """
    model, data = analysis.model, analysis.data
    mujoco.mj_fwdVelocity(model, data)
    points, center = compute_soles(analysis, legs), data.subtree_com[analysis.root]
    if len(legs) == 2:
        # Flat feet also exert a moment, which moves their centers of pressure.
        points[:, :2] += center[:2] - points[:, :2].mean(axis=0)
    balance = np.vstack([np.ones(len(legs)), (points - center)[:, :2].T])
    weight = -model.opt.gravity[2] * model.body_subtreemass[analysis.root]
    forces = np.linalg.lstsq(balance, np.array([weight, 0, 0]), rcond=1e-3)[0]
    torques, jacobian = data.qfrc_bias - data.qfrc_passive, np.zeros((3, model.nv))
    for leg, point, force in zip(legs, points, forces, strict=True):
        mujoco.mj_jac(model, data, jacobian, None, point, leg.foot_body)
        torques -= force * jacobian[2]
    return np.asarray(torques[model.jnt_dofadr])


def _is_standing(analysis: ModelAnalysis, legs: list[Leg]) -> bool:
    """Return whether the feet are level and lowest, and upright legs are moderately bent."""
    model, data = analysis.model, analysis.data
    heights, length = compute_soles(analysis, legs)[:, 2], max(leg.length for leg in legs)
    geoms = find_collision_geoms(model, model.body_rootid == analysis.root)
    min_height = compute_support_points(model, data, geoms)[:, 2].min()
    extensions = [
        (data.xanchor[leg.hip, 2] - leg.get_tip_position(analysis)[2]) / leg.length
        for leg in legs
        if not _is_sprawling(analysis, leg)
    ]
    low, high = _KEYFRAME_EXTENSIONS
    is_level = heights.max() - min_height < 0.02 * length
    return bool(is_level) and all(low <= extension <= high for extension in extensions)


def _is_sprawling(analysis: ModelAnalysis, leg: Leg) -> bool:
    """Return whether the knee's axis is far from lateral, as an insect's is."""
    lateral_axis = analysis.data.xmat[analysis.root].reshape(3, 3)[:, 1]
    return bool(abs(analysis.data.xaxis[leg.knee] @ lateral_axis) < 0.9)


def _is_within_ratings(analysis: ModelAnalysis, legs: list[Leg]) -> bool:
    torques = 2 * np.abs(compute_stance_torques(analysis, legs))
    return all(
        torques[leg.knee] <= _MAX_RATED_LOAD * (analysis.get_torque_limit(leg.knee) or np.inf)
        for leg in legs
    )


def _bend_legs(analysis: ModelAnalysis, legs: list[Leg], extension: float) -> bool:
    """Solve each leg's pose in `analysis.home`, and return whether all have a solution."""
    model, data = analysis.model, analysis.data
    # The model's reference pose has an upright base, no abduction, and level feet.
    analysis.home[analysis.base_qpos][3:] = model.qpos0[analysis.base_qpos][3:]
    for leg in legs:
        others = [joint for joint in leg.joints if joint not in (leg.hip, leg.knee)]
        analysis.home[model.jnt_qposadr[others]] = np.clip(
            model.qpos0[model.jnt_qposadr[others]], *analysis.get_joint_ranges(others)
        )
    analysis.set_pose(analysis.home)
    forward = data.xmat[analysis.root].reshape(3, 3)[:, 0].copy()
    center = data.xanchor[[leg.hip for leg in legs]].mean(axis=0)
    is_biped, targets, knee_directions = len(legs) == 2, [], []
    for leg, offset in zip(legs, get_foot_offsets(analysis, legs), strict=True):
        hip, axis = data.xanchor[leg.hip], data.xaxis[leg.knee]
        target = hip + axis * ((leg.get_tip_position(analysis) - hip) @ axis)
        if _is_sprawling(analysis, leg) and not is_biped:
            outward = np.cross(axis, [0, 0, 1])
            outward *= np.sign(outward @ (hip - center))
            direction = _SPRAWL_DIRECTION @ np.array([outward, [0, 0, -1]])
            knee_directions.append(np.array([0, 0, 1.0]))
        else:
            direction = np.array([0, 0, -1.0])
            # Unless the joint ranges decide, a biped's knees point forward, and others inward.
            knee_directions.append(forward if is_biped else -np.sign(offset[0] or 1) * forward)
        targets.append(target + extension * leg.length * direction)
    if is_biped:
        return _balance_biped(analysis, legs, np.array(targets), forward)
    if not all(map(partial(_solve_leg, analysis), legs, targets, knee_directions)):
        return False
    _abduct_legs(analysis, legs, forward)
    return True


def _abduct_legs(analysis: ModelAnalysis, legs: list[Leg], forward: Floats) -> None:
    """Rotate each leg outward in `analysis.home`, if its first joint has a forward axis."""
    for leg, offset in zip(legs, get_foot_offsets(analysis, legs), strict=True):
        joint = leg.joints[0]
        alignment = analysis.data.xaxis[joint] @ forward
        if joint != leg.hip and abs(alignment) > 0.9 and not _is_sprawling(analysis, leg):
            column = analysis.model.jnt_qposadr[joint]
            position = analysis.home[column] + _ABDUCTION * np.sign(alignment * offset[1])
            analysis.home[column] = np.clip(position, *analysis.get_joint_ranges([joint])[:, 0])
    analysis.set_pose(analysis.home)


def _balance_biped(
    analysis: ModelAnalysis, legs: list[Leg], targets: Floats, forward: Floats
) -> bool:
    """Solve the legs, moving `targets` along `forward` until the soles are under the weight."""
    for _ in range(4):
        for leg, target in zip(legs, targets, strict=True):
            if not _solve_leg(analysis, leg, target, forward):
                return False
        center = analysis.data.subtree_com[analysis.root]
        targets = targets + forward * ((center - compute_soles(analysis, legs).mean(0)) @ forward)
    return True


def _solve_leg(analysis: ModelAnalysis, leg: Leg, target: Floats, knee_direction: Floats) -> bool:
    """Move the tip to `target` in `analysis.home`, and return whether the joint ranges allow it.

    Of two solutions, the one whose knee is farther along `knee_direction` is selected.
    """
    model, data = analysis.model, analysis.data
    axis = data.xaxis[leg.knee].copy()
    after_knee = leg.joints[leg.joints.index(leg.knee) + 1 :]
    ankles = [joint for joint in after_knee if abs(data.xaxis[joint] @ axis) > 0.9]
    joints = [leg.hip, leg.knee, *ankles[:1]]
    columns, (low, high) = model.jnt_qposadr[joints], analysis.get_joint_ranges(joints)
    low, high = low + _LIMIT_MARGIN, high - _LIMIT_MARGIN
    signs, reference = np.sign(data.xaxis[joints] @ axis), model.qpos0[columns]
    solutions = []
    for bend in (1.0, -1.0):
        pose = np.clip(reference + bend * signs * [0.6, -1.2, 0.6][: len(joints)], low, high)
        jacobian = np.zeros((3, model.nv))
        for _ in range(_IK_ITERATIONS):
            data.qpos[columns] = pose
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            tip = leg.get_tip_position(analysis)
            mujoco.mj_jac(model, data, jacobian, None, tip, leg.foot_body)
            rows, errors = jacobian[:, model.jnt_dofadr[joints]], target - tip
            errors -= axis * (errors @ axis)
            if ankles:
                # The sole keeps the pitch that it has in the model's reference pose.
                rows = np.vstack([rows, leg.length * signs])
                errors = np.append(errors, leg.length * signs @ (reference - pose))
            if np.linalg.norm(errors) < 1e-5 * leg.length:
                break
            step = np.linalg.lstsq(rows, errors, rcond=1e-3)[0]
            pose = np.clip(pose + np.clip(step, -0.3, 0.3), low, high)
        if np.linalg.norm(errors) < _IK_TOLERANCE * leg.length:
            solutions.append((float(data.xanchor[leg.knee] @ knee_direction), pose.tolist()))
    if solutions:
        analysis.home[columns] = max(solutions)[1]
    analysis.set_pose(analysis.home)
    return bool(solutions)
