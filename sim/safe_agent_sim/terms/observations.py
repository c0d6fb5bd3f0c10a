"""Observation terms for the robot's state and goals. Each is one channel, [num_envs, size]."""

from collections.abc import Sequence
from typing import Annotated, Literal

import mujoco
import numpy as np
from msgspec import Meta

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.frames import BODY, JOINT, WORLD, format_frames, get_goal_frame
from safe_agent_sim.common.schema import Positive
from safe_agent_sim.common.term_types import Observation, TermFunction
from safe_agent_sim.model.naming import BALL, FREE, HINGE, SLIDE, get_qpos_columns, get_qvel_columns
from safe_agent_sim.physics.sensors import (
    REQUIRES_ESTIMATOR,
    REQUIRES_TRACKING,
    SIMULATION_ONLY,
    get_sensor_frame,
    get_sensor_unit_and_requirement,
)
from safe_agent_sim.scene.dynamics_parameters import ParameterName
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms.feet import Feet, FootNames
from safe_agent_sim.terms.quantities import build_height_above_ground

_XYZ = ["x", "y", "z"]


def joint_position(
    world: World, *, joints: Sequence[str] | None = None, exclude: Sequence[str] = ()
) -> Observation:
    """Joint positions, in rad or m. Ball and free joints include a quaternion.

    Args:
        joints: Names of the joints. By default, all.
        exclude: Names of joints, or of single values such as `root.x`, to omit.
    """
    joint_ids, columns = _select_joints(world, joints, exclude, velocities=False)
    indices = np.array(list(columns.values()), np.intp)
    needs = REQUIRES_TRACKING if _includes_base_joint(world, joint_ids) else ""
    unit = _get_unit(world, joint_ids, "rad", "m")
    frame = _get_joint_frames(world, joint_ids, columns, velocities=False)
    return Observation(
        lambda: world.physics.qpos.take(indices, axis=1), list(columns), unit, needs, frame=frame
    )


def joint_velocity(
    world: World,
    *,
    joints: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    clip: Positive | None = None,
) -> Observation:
    """Joint velocities, in rad/s or m/s, one value per degree of freedom.

    Args:
        joints: Names of the joints. By default, all.
        exclude: Names of joints, or of single values, to omit.
        clip: If given, values are clipped to ±`clip`.
    """
    joint_ids, columns = _select_joints(world, joints, exclude, velocities=True)
    indices = np.array(list(columns.values()), np.intp)

    def read() -> Floats:
        velocities = world.physics.qvel.take(indices, axis=1)
        return velocities if clip is None else np.minimum(np.maximum(velocities, -clip), clip)

    unit = _get_unit(world, joint_ids, "rad/s", "m/s") + (f", clipped to ±{clip:g}" if clip else "")
    needs = REQUIRES_ESTIMATOR * _includes_base_joint(world, joint_ids)
    frame = _get_joint_frames(world, joint_ids, columns, velocities=True)
    return Observation(read, list(columns), unit, needs, clip=clip, frame=frame)


def sensor(world: World, *, name: str) -> Observation:
    """The output of the model's sensor `name`, with that sensor's size and unit."""
    model, index = world.physics.model, world.physics.find("sensor", name)
    start, size = int(model.sensor_adr[index]), int(model.sensor_dim[index])
    values = world.physics.read_sensors([start])[:, start : start + size]
    labels = _XYZ if size == 3 else [str(column) for column in range(size)]
    unit, needs = get_sensor_unit_and_requirement(model, index)
    return Observation(lambda: values, labels, unit, needs, frame=get_sensor_frame(model, index))


def gravity(world: World, *, body: str) -> Observation:
    """The unit vector of gravity in the frame of `body`, [num_envs, 3]."""
    up = world.rotation(body)[:, 2]
    return Observation(lambda: -up, _XYZ, "unit vector", frame=f"{BODY} {body}")


def base_velocity(world: World, *, body: str) -> Observation:
    """The linear velocity of the origin of `body` in its own frame, [num_envs, 3], in m/s."""
    read = world.to_body_frame(body, world.build_linear_velocity(body))
    return Observation(read, _XYZ, "m/s", REQUIRES_ESTIMATOR, frame=f"{BODY} {body}")


def base_spin(world: World, *, body: str) -> Observation:
    """The angular velocity of `body` in its own frame, like a gyro: [num_envs, 3], in rad/s."""
    read = world.to_body_frame(body, world.build_angular_velocity(body))
    return Observation(read, _XYZ, "rad/s", frame=f"{BODY} {body}")


def base_height(world: World, *, body: str) -> Observation:
    """The height of the origin of `body` above the ground, [num_envs, 1], in m."""
    read = build_height_above_ground(world, body)
    return Observation(lambda: read()[:, None], ["z"], "m", REQUIRES_ESTIMATOR)


def foot_contact(world: World, *, feet: FootNames) -> Observation:
    """1 for each of the geoms or bodies `feet` that bears a force, else 0."""
    state = Feet(world, feet)
    read, needs = state.build_contacts(), "contact sensors in the feet"
    return Observation(lambda: read().astype(float), state.names, "0 or 1", needs)


def foot_height(world: World, *, feet: FootNames) -> Observation:
    """The height above the ground of the sole of each of the geoms or bodies `feet`, in m."""
    state = Feet(world, feet)
    return Observation(state.build_heights(), state.names, "m", REQUIRES_ESTIMATOR)


def site_position(world: World, *, site: str, frame: str | None = None) -> Observation:
    """The position of `site`, [num_envs, 3], in m, in the world or in the body `frame`."""
    point = world.point(site)
    if frame is None:
        needs = REQUIRES_TRACKING * _is_on_moving_base(world, site)
        return Observation(lambda: point, _XYZ, "m", needs, frame=WORLD)
    origin = world.physics.derived("xpos")[:, world.physics.find("body", frame)]
    read = world.to_body_frame(frame, lambda: point - origin)
    return Observation(read, _XYZ, "m", frame=f"{BODY} {frame}")


def goal(
    world: World, *, name: str, from_site: str | None = None, frame: str | None = None
) -> Observation:
    """The values of a goal or command, or the vector [num_envs, 3] in m from a site to it.

    Args:
        name: Key under `goals`.
        from_site: If given, the site at which the vector starts.
        frame: The body along whose axes the vector is expressed. Requires `from_site`.
    """
    if from_site is None:
        if frame:
            raise UserError("`frame` needs `from_site`")
        source = world.goal(name)
        goal_frame = get_goal_frame(name, source.labels, world.task.config.rewards)
        return Observation(lambda: source.values, source.labels, frame=goal_frame)
    target, point = world.goal(name, size=3).values, world.point(from_site)

    def compute_offset() -> Floats:
        return target - point

    read = world.to_body_frame(frame, compute_offset) if frame else compute_offset
    needs = REQUIRES_TRACKING * _is_on_moving_base(world, from_site)
    return Observation(read, _XYZ, "m", needs, frame=f"{BODY} {frame}" if frame else WORLD)


def dynamics(world: World, *, of: ParameterName) -> Observation:
    """The episode's sample of `randomise.<of>`, [num_envs, size]. Declare it privileged."""
    parameter = world.dynamics.parameters[of]
    labels = [str(column) for column in range(parameter.size)]
    return Observation(lambda: world.dynamics.samples[of], labels, parameter.unit, SIMULATION_ONLY)


def mujoco_field(
    world: World, *, name: Literal["cinert", "cvel", "qfrc_actuator", "cfrc_ext"]
) -> Observation:
    """The `MjData` field `name`, flattened, in MuJoCo's units."""
    # Gymnasium computes cfrc_ext once after the step, so under RK4 from the last stage.
    is_recomputed = name == "cfrc_ext" and world.task.config.physics.lagged
    # cvel has the same shape, and does not make MuJoCo compute cfrc_ext on every physics step.
    physics, live = world.physics, world.physics.derived("cvel" if is_recomputed else name)
    scratch = mujoco.MjData(physics.model)

    def compute_external_forces() -> Floats:
        forces = np.empty(live.shape)
        for env_index in range(physics.num_envs):
            mujoco.mj_rnePostConstraint(physics.model, physics.copy_data(env_index, scratch))
            forces[env_index] = scratch.cfrc_ext
        return forces

    read: TermFunction = compute_external_forces if is_recomputed else lambda: live
    labels = [str(column) for column in range(live[0].size)]
    # The other fields have the world's axes, and their origin at the tree's center of mass.
    frame = JOINT if name == "qfrc_actuator" else WORLD
    return Observation(
        lambda: read().reshape(physics.num_envs, -1), labels, "", SIMULATION_ONLY, frame=frame
    )


def previous_action(world: World) -> Observation:
    """The last command, [num_envs, actuators], in actuator units. The runtime supplies it."""
    return Observation(lambda: np.empty(0), [], recalls=((), 0))


def history(
    world: World, *, steps: Annotated[int, Meta(ge=1, le=100)], channels: Sequence[str] = ()
) -> Observation:
    """Earlier observations, which the runtime supplies.

    Args:
        steps: Number of past control periods.
        channels: Names of the channels to repeat. By default, all.
    """
    return Observation(lambda: np.empty(0), [], recalls=(channels, steps))


def gait_clock(world: World, *, frequency: Positive, goal: str) -> Observation:
    """The sine and cosine of the gait's phase, which the runtime supplies.

    Args:
        frequency: Strides per second, in Hz.
        goal: The command. Both values are 0 while it is zero.
    """
    world.goal(goal)
    if frequency >= (max_frequency := 0.5 / world.physics.period):
        raise UserError(f"`frequency` must be below {max_frequency:g} Hz, half the control rate")
    return Observation(lambda: np.empty(0), [], clock=(frequency, goal))


def _select_joints(
    world: World, joints: Sequence[str] | None, exclude: Sequence[str], velocities: bool
) -> tuple[list[int], dict[str, int]]:
    """Return the selected joint IDs, and their `qvel` or `qpos` column by label."""
    physics, get_columns = world.physics, get_qvel_columns if velocities else get_qpos_columns
    labels = get_columns(physics.model, physics.find_joints(None))
    excluded = [
        name for name in exclude if name in physics.list_names("joint") or name not in labels
    ]
    joint_ids = physics.find_joints(joints, excluded)
    columns = get_columns(physics.model, joint_ids)
    return joint_ids, {label: column for label, column in columns.items() if label not in exclude}


def _get_joint_frames(
    world: World, joints: list[int], columns: dict[str, int], velocities: bool
) -> str:
    """A free joint is in the world frame, except that an angular velocity is in the body's."""
    model, body_names = world.physics.model, world.physics.list_names("body")
    frames: dict[int, str] = {}
    for joint in joints:
        body = f"{BODY} {body_names[model.jnt_bodyid[joint]]}"
        if velocities:
            start = model.jnt_dofadr[joint]
            by_type = {FREE: [WORLD] * 3 + [body] * 3, BALL: [body] * 3}
        else:
            start, by_type = model.jnt_qposadr[joint], {FREE: [WORLD] * 7}
        frames |= dict(enumerate(by_type.get(int(model.jnt_type[joint]), []), int(start)))
    return format_frames({label: frames.get(column, JOINT) for label, column in columns.items()})


def _get_unit(world: World, joints: list[int], hinge_unit: str, slide_unit: str) -> str:
    joint_types = set(world.physics.model.jnt_type[joints].tolist())
    if joint_types <= {HINGE} or joint_types == {SLIDE}:
        return slide_unit if SLIDE in joint_types else hinge_unit
    return f"{hinge_unit} or {slide_unit}"


def _includes_base_joint(world: World, joints: list[int]) -> bool:
    return bool(set(joints) & set(world.find_base_joints()))


def _is_on_moving_base(world: World, site: str) -> bool:
    """Return whether joint encoders alone cannot determine the position of `site`."""
    physics, model = world.physics, world.physics.model
    is_site = site in physics.list_names("site")
    body = model.site_bodyid[physics.find("site", site)] if is_site else physics.find("body", site)
    return model.body_rootid[body] in model.jnt_bodyid[world.find_base_joints()]
