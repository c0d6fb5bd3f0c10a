"""Metric terms: measurements [num_envs] that evaluations average over steps, and nothing optimizes.

A step whose value is NaN is left out of the mean.
"""

import numpy as np

from safe_agent_sim.common.term_types import TermFunction
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms.quantities import compute_norms

_MAX_STANDING_PROBABILITY = 0.1


def goal_distance(world: World, *, site: str, goal: str) -> TermFunction:
    """The distance in m from `site` to `goal`. A goal of 2 values gives the horizontal distance."""
    size = 2 if len(world.goal(goal).labels) == 2 else 3
    point, target = world.point(site)[:, :size], world.goal(goal, size).values
    return lambda: compute_norms(target - point)


def velocity_error(world: World, *, body: str, goal: str) -> TermFunction:
    """The norm in m/s of the error in the forward and leftward velocity of `body`, in its frame.

    `goal` holds the forward speed (m/s), leftward speed (m/s) and yaw rate (rad/s).
    """
    command = world.goal(goal, size=3).values[:, :2]
    velocity = world.to_body_frame(body, world.build_linear_velocity(body))
    return _limit_standing(world, goal, lambda: compute_norms(velocity()[:, :2] - command))


def turn_rate_error(world: World, *, body: str, goal: str) -> TermFunction:
    """The absolute error in rad/s of the angular velocity of `body` about its own z axis.

    `goal` is as for `velocity_error`.
    """
    command = world.goal(goal, size=3).values[:, 2]
    velocity = world.to_body_frame(body, world.build_angular_velocity(body))
    return _limit_standing(world, goal, lambda: np.abs(velocity()[:, 2] - command))


def _limit_standing(world: World, goal: str, read_error: TermFunction) -> TermFunction:
    """Exclude all-zero commands if `goal` draws over 10% of them, since they lower the mean."""
    if (world.task.config.goals[goal].standing or 0) <= _MAX_STANDING_PROBABILITY:
        return read_error
    command = world.goal(goal).values
    return lambda: np.where(command.any(axis=1), read_error(), np.nan)
