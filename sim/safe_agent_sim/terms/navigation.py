"""Reward terms for a wheeled or flying base. Each computes an array [num_envs]."""

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.common.schema import Positive
from safe_agent_sim.common.term_types import TermFunction
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms.quantities import compute_norms


def object_distance(world: World, *, body: str, objects: str) -> TermFunction:
    """The horizontal distance in m from `body` to the center of the nearest of `objects`."""
    position, discs = world.get_body_xy(body), world.arena.get_discs(objects)
    return lambda: discs.compute_distances(position).min(axis=1)


def approach(
    world: World, *, body: str, goal: str, speed: Positive, braking_distance: Positive
) -> TermFunction:
    """1 / (1 + (2 · error / `speed`)²), for the error from a velocity that points at `goal`.

    Unlike a reward for the distance, it gives no incentive to exceed `speed`.

    Args:
        body: The body whose origin moves to the goal.
        goal: A position goal.
        speed: The magnitude of the desired velocity far from the goal, in m/s.
        braking_distance: Within this many m, the magnitude is proportional to the distance.
    """
    position, target = world.point(body), world.goal(goal, size=3).values
    velocity = world.build_linear_velocity(body)

    def read() -> Floats:
        offset = target - position
        desired = offset / np.maximum(compute_norms(offset), braking_distance)[:, None]
        return np.asarray(1 / (1 + 4 * np.square(velocity() / speed - desired).sum(axis=1)))

    return read


def yaw_rate(world: World, *, body: str) -> TermFunction:
    """The squared angular velocity of `body` about the vertical, in (rad/s)²: a penalty."""
    angular_velocity = world.build_angular_velocity(body)
    return lambda: np.square(angular_velocity()[:, 2])


def relative_action_change(world: World) -> TermFunction:
    """The sum of squared command changes, each in units of half its range. Weight it negatively."""
    actuators, current = world.task.robot.actuators.values(), world.physics.commands
    half_ranges = np.array([(actuator.high - actuator.low) / 2 for actuator in actuators])
    previous = world.physics.track_previous(current)
    return lambda: np.square((current - previous) / half_ranges).sum(axis=1)
