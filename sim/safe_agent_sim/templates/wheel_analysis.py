"""The wheels of a mobile base, and the roles and limits of the joints around them."""

import math
from typing import NamedTuple

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_sim.model.control_laws import classify_actuator, get_force_limit, is_control_limited
from safe_agent_sim.model.kinematic_tree import include_descendants, list_ancestors
from safe_agent_sim.model.naming import HINGE
from safe_agent_sim.model.transmissions import get_joint_coefficients
from safe_agent_sim.model.urdf import get_velocity_limits
from safe_agent_sim.templates.geom_extents import compute_extents
from safe_agent_sim.templates.model_analysis import ModelAnalysis

UP = np.array([0.0, 0.0, 1.0])
_MIN_UNLIMITED_RANGE = 1e4
"""In rad."""


class Wheel(NamedTuple):
    """A wheel in the home pose. Vectors are in the world frame, and lengths in m."""

    joint: int
    radius: float
    offset: Floats
    """From the base's origin to the wheel's center, [3]."""
    rolling_direction: Floats
    """The unit vector along which a positive joint velocity rolls the wheel, [3]."""
    swivel_joint: int | None
    """The nearest vertical hinge between the base and the wheel: a steering joint or a caster's."""


class Drivetrain(NamedTuple):
    """The wheels that a task drives, its steering joints, and the joints that it leaves passive."""

    wheels: list[Wheel]
    steering_joints: list[int]
    passive_joints: list[int]
    """Idle wheels, casters, rollers and suspensions."""


class WheelMotor(NamedTuple):
    """The limits and the gain that the model gives a wheel. Absent limits are infinite."""

    max_torque: float
    """In N·m."""
    max_speed: float
    """In rad/s."""
    kd: float
    """The gain of its velocity servo in N·m·s/rad, or 0 without one."""


def select_solid_geoms(analysis: ModelAnalysis, body_mask: Mask | None = None) -> Mask:
    """Return the colliding geoms of `body_mask`, by default the robot, or all if none collides."""
    model = analysis.model
    if body_mask is None:
        body_mask = model.body_rootid == analysis.root
    is_included = body_mask[model.geom_bodyid]
    is_solid = is_included & ((model.geom_contype | model.geom_conaffinity) != 0)
    return np.asarray(is_solid if is_solid.any() else is_included)


def find_wheels(analysis: ModelAnalysis) -> list[Wheel]:
    """Return the unlimited horizontal hinges at the center of a round body near the ground."""
    model, data, candidates = analysis.model, analysis.data, []
    is_roller = np.zeros(model.nbody, bool)
    for joint in analysis.scalar_joints:
        body, axis, hub = int(model.jnt_bodyid[joint]), data.xaxis[joint], data.xanchor[joint]
        is_horizontal_hinge = model.jnt_type[joint] == HINGE and abs(axis[2]) < 0.2
        if not is_horizontal_hinge or is_roller[body] or _is_limited(analysis, joint):
            continue
        subtree = include_descendants(model, np.arange(model.nbody) == body)
        rolling_direction = np.cross(axis, UP) / np.linalg.norm(np.cross(axis, UP))
        directions = np.array([-UP, UP, rolling_direction, -rolling_direction])
        geom_mask = select_solid_geoms(analysis, subtree)
        radii = compute_extents(model, data, geom_mask, directions) - directions @ hub
        if radii[0] > 0 and np.ptp(radii) < 0.2 * radii[0]:
            is_roller |= subtree
            axial = compute_extents(model, data, geom_mask, np.array([axis, -axis]))
            center = hub + axis * ((axial[0] - axial[1]) / 2 - axis @ hub)
            offset, swivel = center - data.xpos[analysis.root], _find_swivel(analysis, joint)
            candidates.append(Wheel(joint, float(radii[0]), offset, rolling_direction, swivel))
    depth = compute_extents(model, data, select_solid_geoms(analysis), -UP[None])[0]
    ground = -depth - data.xpos[analysis.root, 2]
    return [wheel for wheel in candidates if wheel.offset[2] < ground + 1.5 * wheel.radius]


def build_drivetrain(analysis: ModelAnalysis, wheels: list[Wheel]) -> Drivetrain:
    """Assign roles by the model's actuators, or by the geometry if no wheel has an actuator."""
    model = analysis.model
    actuated = {
        joint for index in analysis.actuators for joint in get_joint_coefficients(model, index)
    }
    swivels = sorted({wheel.swivel_joint for wheel in wheels if wheel.swivel_joint is not None})
    driven = [wheel for wheel in wheels if wheel.joint in actuated]
    if driven:
        steering = [joint for joint in swivels if joint in actuated]
    else:
        fixed_wheels = [wheel for wheel in wheels if wheel.swivel_joint is None]
        driven = fixed_wheels or wheels
        # Beside fixed wheels, an unactuated swivel without a range is a caster's.
        steering = [
            joint
            for joint in swivels
            if joint in actuated or _is_limited(analysis, joint) or not fixed_wheels
        ]
    wheel_bodies = model.jnt_bodyid[[wheel.joint for wheel in wheels]]
    is_in_wheel = include_descendants(model, np.isin(np.arange(model.nbody), wheel_bodies))
    supports = {ancestor for body in wheel_bodies for ancestor in list_ancestors(model, body)}
    commanded = {*(wheel.joint for wheel in driven), *steering}

    def is_passive(joint: int) -> bool:
        # Without any actuator, a joint above a wheel may be a leg's, and only a spring supports it.
        is_unpowered = joint not in actuated if actuated else model.jnt_stiffness[joint] > 0
        body = model.jnt_bodyid[joint]
        return bool(is_in_wheel[body] or joint in swivels or (body in supports and is_unpowered))

    others = [joint for joint in analysis.scalar_joints if joint not in commanded]
    return Drivetrain(driven, steering, list(filter(is_passive, others)))


def find_skids(analysis: ModelAnalysis, wheels: list[Wheel]) -> dict[int, Floats]:
    """Return the geoms that are rigid with the base and about as low as `wheels`.

    Each maps to its center's offset from the base's origin, [3] in m.
    """
    model, data = analysis.model, analysis.data
    origin = data.xpos[analysis.root]
    max_height = origin[2] + min(wheel.offset[2] - 0.95 * wheel.radius for wheel in wheels)
    is_solid = select_solid_geoms(analysis) & (
        model.body_weldid[model.geom_bodyid] == analysis.root
    )
    return {
        geom: data.geom_xpos[geom] - origin
        for geom in np.flatnonzero(is_solid).tolist()
        if -compute_extents(model, data, np.arange(model.ngeom) == geom, -UP[None])[0] < max_height
    }


def compute_tipping_speed(analysis: ModelAnalysis, wheels: list[Wheel]) -> float:
    """Return the speed in m/s whose kinetic energy can tip the robot over its foremost support.

    It is infinite for a robot that has no static stability to lose, such as a balancing one.
    """
    data, forward = analysis.data, get_forward_direction(wheels)
    center = data.subtree_com[analysis.root] - data.xpos[analysis.root]
    supports = [*(wheel.offset for wheel in wheels), *find_skids(analysis, wheels).values()]
    lever = ((np.array(supports) - center) @ forward).max()
    height = center[2] - wheels[0].offset[2] + wheels[0].radius
    if lever < 0.05 * height:
        return math.inf
    return math.sqrt(2 * 9.81 * (math.hypot(lever, height) - height))


def get_forward_direction(wheels: list[Wheel]) -> Floats:
    """Return the first wheel's rolling direction, signed so that its main component is positive."""
    direction = wheels[0].rolling_direction
    return np.asarray(direction * np.sign(direction[np.abs(direction).argmax()]))


def get_wheel_motor(analysis: ModelAnalysis, joint: int) -> WheelMotor:
    """Combine the actuators that act on `joint`, directly or through a fixed tendon."""
    model, torque, kd = analysis.model, 0.0, 0.0
    max_speed = get_velocity_limits(model)[joint]
    for index in analysis.actuators:
        coefficients = get_joint_coefficients(model, index)
        if not (ratio := abs(coefficients.get(joint, 0))):
            continue
        law, max_control = classify_actuator(model, index), math.inf
        if is_control_limited(model, index):
            max_control = np.abs(model.actuator_ctrlrange[model.actuator_ctrladr[index]]).max()
        max_force = get_force_limit(model, index)
        if law.kind == "effort" and law.gain:
            max_force = min(max_force, abs(law.gain) * max_control)
        elif law.kind == "velocity" and len(coefficients) == 1:
            max_speed = min(max_speed, max_control / abs(law.control_per_unit * ratio))
            kd += law.damping * ratio**2
        torque += ratio * max_force
    max_torque = torque or math.inf
    if model.jnt_actfrclimited[joint]:
        max_torque = min(max_torque, np.abs(model.jnt_actfrcrange[joint]).max())
    return WheelMotor(float(max_torque), float(max_speed), kd)


def _is_limited(analysis: ModelAnalysis, joint: int) -> bool:
    """Some exporters write an unlimited joint as one with a huge range."""
    return bool(np.ptp(analysis.get_joint_ranges([joint])) < _MIN_UNLIMITED_RANGE)


def _find_swivel(analysis: ModelAnalysis, wheel_joint: int) -> int | None:
    model = analysis.model
    ancestors = list_ancestors(model, int(model.jnt_bodyid[wheel_joint]))
    swivels = [
        joint
        for joint in analysis.scalar_joints
        if joint < wheel_joint
        and model.jnt_bodyid[joint] in ancestors
        and model.jnt_type[joint] == HINGE
        and abs(analysis.data.xaxis[joint, 2]) > 0.9
    ]
    return max(swivels, default=None)
