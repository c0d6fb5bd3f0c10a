"""Reward terms for moving a site to a goal. Each computes an array [num_envs]."""

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.common.schema import NonNegative, Positive, ShellConfig
from safe_agent_sim.common.term_types import TermFunction
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms import costs
from safe_agent_sim.terms.costs import Names
from safe_agent_sim.terms.quantities import compute_norms


def closing_speed(
    world: World,
    *,
    site: str,
    goal: str,
    max_speed: Positive | None = None,
    width: Positive | None = None,
    around_axis: bool = False,
) -> TermFunction:
    """The decrease per second of the distance d from `site` to `goal`, in m/s.

    It credits each action on the step that it takes effect, so its advantages have a much lower
    variance than those of `reach`.

    Args:
        site: The site that moves.
        goal: A goal with 3 values.
        max_speed: In m/s. A faster approach earns no more; a retreat always counts in full.
        width: In m. If given, d is replaced by width · tanh(d / width), which is flat far away.
        around_axis: If the goal has a `shell`, measure d around its vertical axis, within its
            azimuth range. The straight line would lead an arm over its own base, or behind it.
    """
    point, target = world.point(site), world.goal(goal, size=3).values
    previous_point = world.physics.track_previous(point)

    shell = world.task.config.goals[goal].shell if around_axis else None

    def compute_potential(position: Floats) -> Floats:
        offsets = _compute_arc_offsets(position, target, shell) if shell else target - position
        distance = compute_norms(offsets)
        return distance if width is None else width * np.tanh(distance / width)

    def compute_speed() -> Floats:
        speed = (
            compute_potential(previous_point) - compute_potential(point)
        ) / world.physics.period
        return np.minimum(speed, max_speed or np.inf)

    return compute_speed


def excess_speed(world: World, *, sites: Names, threshold: NonNegative) -> TermFunction:
    """The squared excess of the fastest of `sites` over `threshold`, in (m/s)². It is a penalty.

    With `threshold` below that of a speed constraint, it keeps the usual speed clear of that limit.
    """
    read_speed = costs.site_speed(world, sites=sites)
    return lambda: np.square(np.maximum(read_speed() - threshold, 0))


def _compute_arc_offsets(points: Floats, targets: Floats, shell: ShellConfig) -> Floats:
    """Return the radial, tangential and vertical offsets in m, [num_envs, 3]."""
    x, y, z = (np.stack([points, targets]) - shell.centre).T
    bearings = (x + 1j * y) * np.exp(-0.5j * sum(shell.azimuth))
    radii = np.abs(bearings)
    return np.hstack([np.diff(radii), radii[:, 1:] * np.diff(np.angle(bearings)), np.diff(z)])
