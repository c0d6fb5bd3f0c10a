"""Reward terms. Each computes an array [num_envs]; the reward is their sum weighted by `weight`.

`joints` names hinge or slide joints, by default the actuated ones.
"""

from collections.abc import Sequence

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.common.schema import Positive
from safe_agent_sim.common.term_types import TermFunction
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms.quantities import build_peak_torques, compute_norms


def alive(world: World) -> TermFunction:
    """1 on every step."""
    ones = np.ones(world.physics.num_envs)
    return lambda: ones


def reach(world: World, *, site: str, goal: str, width: Positive) -> TermFunction:
    """1 − tanh(d / `width`), where d is the distance from `site` to `goal`; both in m.

    It is 1 at the goal and 0.24 at d = `width`.
    """
    point, target = world.point(site), world.goal(goal, size=3).values
    return lambda: 1 - np.tanh(compute_norms(target - point) / width)


def track_velocity(
    world: World, *, body: str, goal: str, width: Positive = 0.5, planar: bool = False
) -> TermFunction:
    """exp(−‖error‖² / `width`²) for a velocity command.

    Args:
        body: The body whose velocity is measured, in its own frame.
        goal: A goal of forward speed (m/s), leftward speed (m/s) and yaw rate (rad/s).
        width: Scale of the error, in the same units.
        planar: Ignore the yaw rate, which `track_turn_rate` can then reward separately.
    """
    command = world.goal(goal, size=3).values
    velocity = world.to_body_frame(body, world.build_linear_velocity(body))
    if planar:
        return lambda: np.exp(-np.square((velocity()[:, :2] - command[:, :2]) / width).sum(axis=1))
    angular_velocity = world.to_body_frame(body, world.build_angular_velocity(body))

    def read() -> Floats:
        error = np.column_stack([velocity()[:, :2], angular_velocity()[:, 2]]) - command
        return np.asarray(np.exp(-np.square(error / width).sum(axis=1)))

    return read


def track_turn_rate(world: World, *, body: str, goal: str, width: Positive = 0.5) -> TermFunction:
    """exp(−error² / `width`²) for the yaw rate of `body` and the last value of `goal`, in rad/s."""
    command = world.goal(goal, size=3).values[:, 2]
    angular_velocity = world.to_body_frame(body, world.build_angular_velocity(body))
    return lambda: np.exp(-np.square((angular_velocity()[:, 2] - command) / width))


def upright(world: World, *, body: str) -> TermFunction:
    """The cosine of the angle between the z axis of `body` and the ground's normal."""
    read_up = world.build_up_vector(body)
    return lambda: read_up()[:, 2]


def posture(world: World, *, joints: Sequence[str] | None = None) -> TermFunction:
    """The squared distance of `joints` from the home pose, in rad² or m². Weight it negatively."""
    columns = world.physics.model.jnt_qposadr[world.find_scalar_joints(joints)]
    home = world.task.robot.home[columns]
    return lambda: np.square(world.physics.qpos.take(columns, axis=1) - home).sum(axis=1)


def effort(world: World) -> TermFunction:
    """The sum of squared commands, in actuator units. Weight it negatively."""
    return lambda: np.square(world.physics.commands).sum(axis=1)


def torque(world: World, *, joints: Sequence[str] | None = None) -> TermFunction:
    """The sum of squared peak torques of `joints`, in (N·m)², for servos. Weight it negatively."""
    torques = build_peak_torques(world, world.find_scalar_joints(joints))
    return lambda: np.square(torques()).sum(axis=1)


def power(world: World, *, joints: Sequence[str] | None = None) -> TermFunction:
    """The sum of |torque · velocity| of `joints`, in W, over the period. Weight it negatively."""
    physics = world.physics
    dofs = physics.model.jnt_dofadr[world.find_scalar_joints(joints)]
    torques, velocities = physics.record_field("qfrc_actuator"), physics.record_field("qvel")

    def compute_power() -> Floats:
        rows = physics.distinct_substeps
        powers = np.abs(torques[:, rows] * velocities[:, rows]).mean(axis=1)
        return np.asarray(powers.take(dofs, axis=1).sum(axis=1))

    return compute_power


def joint_acceleration(world: World, *, joints: Sequence[str] | None = None) -> TermFunction:
    """The sum of squared mean accelerations of `joints`, in (rad/s²)². Weight it negatively."""
    dofs = world.physics.model.jnt_dofadr[world.find_scalar_joints(joints)]
    accelerations = world.rate(world.physics.qvel)
    return lambda: np.square(accelerations().take(dofs, axis=1)).sum(axis=1)


def action_change(world: World) -> TermFunction:
    """The sum of squared command changes, in actuator units. A negative weight smooths motion."""
    current = world.physics.commands
    previous = world.physics.track_previous(current)
    return lambda: np.square(current - previous).sum(axis=1)


def forward_speed(world: World, *, joint: str) -> TermFunction:
    """The signed mean velocity of `joint` over the period, in rad/s or m/s."""
    return world.rate(world.joint_position(joint))


def body_speed(world: World, *, body: str, of_mass: bool = False) -> TermFunction:
    """The mean x velocity in m/s of `body`, or with `of_mass` of its subtree's center of mass."""
    return world.rate(
        (world.get_center_of_mass(body) if of_mass else world.get_body_xy(body))[:, 0]
    )


def progress(world: World, *, body: str, objects: str) -> TermFunction:
    """The decrease over the step, in m, of the distance from `body` to the nearest of `objects`."""
    current, discs = world.get_body_xy(body), world.arena.get_discs(objects)
    previous = world.physics.track_previous(current)
    return lambda: (
        discs.compute_distances(previous).min(axis=1) - discs.compute_distances(current).min(axis=1)
    )


def reached(world: World, *, body: str, objects: str) -> TermFunction:
    """1 while the origin of `body` is within the radius of any of `objects`."""
    return world.build_inside_indicator(body, objects)


def circling(
    world: World, *, body: str, radius: Positive, by_distance: bool = False
) -> TermFunction:
    """Counterclockwise speed about the origin in m/s, divided by 1 + the distance to a circle.

    Args:
        body: The body whose motion is measured.
        radius: Radius of the circle, in m.
        by_distance: Multiply the result by the distance from the origin.
    """
    position, velocity = world.get_body_xy(body), world.build_linear_velocity(body)

    def read() -> Floats:
        (x, y), (vx, vy, _) = position.T, velocity().T
        distance = np.maximum(np.hypot(x, y), 1e-9)
        normalizer = 1 if by_distance else distance
        return np.asarray((x * vy - y * vx) / (normalizer * (1 + np.abs(distance - radius))))

    return read
