"""Conditions for `terminations` and `success`. Each computes a boolean mask [num_envs].

A cost term is also a valid condition: it is true where the cost is positive.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from safe_agent_deploy.core.arrays import Mask
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.schema import Positive
from safe_agent_sim.model.naming import get_qpos_columns
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms.quantities import compute_norms

Condition = Callable[[], Mask]


def near(world: World, *, site: str, goal: str, within: Positive) -> Condition:
    """True while `site` is at most `within` m from `goal`."""
    point, target = world.point(site), world.goal(goal, size=3).values
    return lambda: compute_norms(target - point) <= within


def joint_outside(
    world: World, *, joint: str, low: float = -math.inf, high: float = math.inf
) -> Condition:
    """True while `joint` is outside the open interval (`low`, `high`), in rad or m.

    On a terrain, the bounds of the free joint's z rise and fall with the ground below it.
    """
    if low >= high:
        raise UserError("`low` must be below `high`")
    position = world.joint_position(joint)
    if world.terrain and np.shares_memory(position, world.terrain.base_positions[:, 2]):
        read_height = world.build_level_height(world.terrain.base_positions)
        return lambda: ((z := read_height()) <= low) | (z >= high)
    return lambda: (position <= low) | (position >= high)


def state_exceeds(
    world: World, *, magnitude: Positive, except_positions: Sequence[str] = ()
) -> Condition:
    """True while any joint position or velocity is at least `magnitude` in absolute value.

    Args:
        magnitude: The bound, in each value's SI unit.
        except_positions: Joints whose positions are not checked.
    """
    physics = world.physics
    columns = list(
        get_qpos_columns(physics.model, physics.find_joints(None, except_positions)).values()
    )

    def read() -> Mask:
        state = np.concatenate([physics.qpos.take(columns, axis=1), physics.qvel], axis=1)
        return np.asarray((np.abs(state) >= magnitude).any(axis=1))

    return read
