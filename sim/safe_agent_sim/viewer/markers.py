"""Visual markers for what a task adds to its model: arena discs, goals, zones and corridors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from safe_agent_sim.common.schema import TermConfig
from safe_agent_sim.scene.arena import REMOVED_POSITION
from safe_agent_sim.scene.world import World

_REWARD_COLOR, _COST_COLOR, _NEUTRAL_COLOR = (0.1, 0.75, 0.25), (0.9, 0.1, 0.1), (0.2, 0.45, 0.9)
_SPHERE, _BOX = mujoco.mjtGeom.mjGEOM_SPHERE, mujoco.mjtGeom.mjGEOM_BOX
_WALL_LENGTH = 100.0


class Marker(NamedTuple):
    """The arguments of `mjv_initGeom` for one marker."""

    shape: mujoco.mjtGeom
    size: ArrayLike
    position: ArrayLike
    rgba: tuple[float, ...]


def generate_markers(
    world: World, env_index: int, floor_height: float, scale: float
) -> Iterator[Marker]:
    """Yield the markers of one env: green for rewards, red for costs, otherwise blue.

    Args:
        world: The simulated envs.
        env_index: The env to draw.
        floor_height: The z coordinate of the floor, in m.
        scale: The size of the robot, in m.
    """
    config = world.task.config
    costs = [constraint.cost for constraint in config.constraints.values()]
    costs += config.terminations.values()
    colors = dict.fromkeys(_collect_values(config.rewards.values(), "objects"), _REWARD_COLOR)
    colors |= dict.fromkeys(_collect_values(costs, "objects"), _COST_COLOR)
    for name, entry in config.arena.objects.items() if config.arena else ():
        if entry.radius and not (entry.body or entry.height):
            size, rgba = [entry.radius, 0.01 * scale, 0], (*colors.get(name, _NEUTRAL_COLOR), 0.7)
            for x, y in world.arena.get_discs(name).centers[env_index].tolist():
                if x < REMOVED_POSITION:
                    yield Marker(mujoco.mjtGeom.mjGEOM_CYLINDER, size, [x, y, floor_height], rgba)

    for name in find_position_goals(world):
        position = world.goal(name).values[env_index]
        radius = _get_goal_radius(config.success, name, scale)
        yield Marker(_SPHERE, [radius] * 3, position, (*_REWARD_COLOR, 0.55))

    cost_zones = _collect_values([cost for cost in costs if cost.get("term") != "keep_in"], "zone")
    for name, zone in world.goals.zones.items():
        rgba = (*_COST_COLOR, 0.3) if name in cost_zones else (*_NEUTRAL_COLOR, 0.12)
        yield Marker(
            _SPHERE if zone.radius else _BOX, zone.half_size + zone.radius, zone.center, rgba
        )

    for cost in costs:
        if cost.get("term") == "off_corridor":
            normal = np.eye(3)["xy".index(cost["axis"])]
            extent = np.where(normal, 0.03 * scale, [_WALL_LENGTH, _WALL_LENGTH, 0.1 * scale])
            for side in (-cost["half_width"], cost["half_width"]):
                yield Marker(
                    _BOX, extent, side * normal + [0, 0, floor_height], (*_COST_COLOR, 0.7)
                )


def find_position_goals(world: World) -> list[str]:
    """Return the names of the goals that are positions, as opposed to velocity commands."""
    rewards = world.task.config.rewards.values()
    commands = _collect_values(
        [reward for reward in rewards if reward["term"] == "track_velocity"], "goal"
    )
    positions = _collect_values([reward for reward in rewards if reward["term"] == "reach"], "goal")
    return [
        name
        for name, goal in world.goals.by_name.items()
        if name in positions or (goal.labels == list("xyz") and name not in commands)
    ]


def _get_goal_radius(success: TermConfig | None, goal: str, scale: float) -> float:
    if success and success["term"] == "near" and success["goal"] == goal:
        return float(success["within"])
    return 0.04 * scale


def _collect_values(entries: Iterable[TermConfig], key: str) -> set[str]:
    return {str(entry[key]) for entry in entries if key in entry}
