"""Cost terms for contact and ground clearance. A contact counts in any physics step."""

from collections.abc import Mapping, Sequence
from itertools import chain, product

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.name_patterns import expand_patterns
from safe_agent_sim.common.schema import NonNegative, Positive
from safe_agent_sim.common.term_types import Breach, TermFunction
from safe_agent_sim.model.builder import list_obstacle_bodies
from safe_agent_sim.model.kinematic_tree import list_ancestors
from safe_agent_sim.physics.collisions import (
    ANY_GEOM,
    TERRAIN_TYPES,
    GeomSelector,
    find_collision_filters,
)
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms.costs import Names
from safe_agent_sim.terms.quantities import (
    CONTACT_COUNT_PARAMETERS,
    apply_threshold,
    build_height_above_ground,
    list_colliding_parts,
    list_part_selectors,
    request_force_sensor,
)

_MAX_PAIRS = 1024


def contact(world: World, *, parts: Names, against: Sequence[str] = ()) -> TermFunction:
    """1 if any of `parts` exerted a force on any of `against` in the period, else 0.

    Args:
        parts: Names of bodies, geoms or solid arena objects.
        against: Names of the same kinds. By default, anything.
    """
    return contact_force(world, parts=parts, against=against, threshold=0)


def contact_force(
    world: World, *, parts: Names, against: Sequence[str] = (), threshold: NonNegative | None = None
) -> TermFunction:
    """Peak net contact force, in N, over all pairs of `parts` and `against`.

    Args:
        parts: Names of bodies, geoms or solid arena objects.
        against: Names of the same kinds. By default, anything.
        threshold: In N. If given, the cost is 1 above it, else 0.
    """
    named_parts = _resolve_parts(world, parts)
    named_others = _resolve_parts(world, against) or {"anything": [ANY_GEOM]}
    others = list(chain.from_iterable(named_others.values()))
    pairs = list(product(chain.from_iterable(named_parts.values()), others))
    if len(pairs) > _MAX_PAIRS:
        raise UserError(f"{len(pairs):,} pairs of parts exceed the maximum of {_MAX_PAIRS:,}")
    _check_collisions(world.physics.model, named_parts, named_others)
    addresses = [request_force_sensor(world, *pair) for pair in pairs]
    samples = world.physics.record_sensors(addresses)
    columns = np.add.outer(np.arange(3), addresses)

    def compute_peak_forces() -> Floats:
        squares = np.square(samples[:, world.physics.distinct_substeps].take(columns, axis=2))
        return np.asarray(np.sqrt(squares.sum(axis=2).max(axis=1)))

    return apply_threshold(compute_peak_forces, threshold, len(pairs))


def ground_contact(world: World, *, body: str, allowed: Sequence[str] = ()) -> TermFunction:
    """1 if the subtree of `body` touched the ground in the period, except with `allowed`, else 0.

    The ground is every body that has a plane or a height field, and otherwise the world body.

    Args:
        body: The root of the subtree, such as the robot's base.
        allowed: Names of geoms, and of bodies with their subtrees, such as feet or shanks.
    """
    physics, model = world.physics, world.physics.model
    ground = set(model.geom_bodyid[np.isin(model.geom_type, TERRAIN_TYPES)].tolist()) or {0}
    parts = [(mujoco.mjtObj.mjOBJ_XBODY, body), *_select_disjoint_parts(world, body, allowed)]
    ground_names = [physics.list_names("body")[index] for index in sorted(ground)]
    addresses = [
        world.request_sensor(
            f"contact count of {object_type.name} {name} with {ground_name}",
            type=mujoco.mjtSensor.mjSENS_CONTACT,
            objtype=object_type,
            objname=name,
            reftype=mujoco.mjtObj.mjOBJ_BODY,
            refname=ground_name,
            intprm=CONTACT_COUNT_PARAMETERS,
        )
        for (object_type, name), ground_name in product(parts, ground_names)
    ]
    # The subtree's contact count, minus those of the allowed parts.
    signs = np.where(np.arange(len(addresses)) < len(ground), 1.0, -1.0)
    samples, columns = physics.record_sensors(addresses), np.array(addresses)

    def detect_contact() -> Floats:
        counts = samples[:, physics.distinct_substeps].take(columns, axis=2) @ signs
        return np.asarray(np.minimum(counts.max(axis=1), 1.0))

    return detect_contact


def ground_clearance(world: World, *, body: str, low: Positive) -> TermFunction:
    """1 while the origin of `body` is less than `low` m above the ground below it."""
    read_height = build_height_above_ground(world, body)
    return Breach(lambda: low - read_height())


def _select_disjoint_parts(world: World, root: str, names: Sequence[str]) -> list[GeomSelector]:
    """Return selectors of the geoms and subtrees `names`, omitting those inside another one."""
    physics, selectors = world.physics, list_part_selectors(world)
    root_index, enclosing_bodies, subtrees = physics.find("body", root), {}, {}
    for name in expand_patterns("body or geom", names, selectors, list_colliding_parts(world)):
        if selectors[name][0] == mujoco.mjtObj.mjOBJ_BODY:
            subtrees[name] = physics.find("body", name)
            parent = physics.model.body_parentid[subtrees[name]]
        else:
            parent = physics.model.geom_bodyid[physics.find("geom", name)]
        enclosing_bodies[name] = {0, *list_ancestors(physics.model, int(parent))}
        if root_index not in enclosing_bodies[name]:
            raise UserError(f"`allowed`: {name!r} is not a part below the body {root!r}")
    return [
        (mujoco.mjtObj.mjOBJ_XBODY, name) if name in subtrees else selectors[name]
        for name, bodies in enclosing_bodies.items()
        if bodies.isdisjoint(subtrees.values())
    ]


def _check_collisions(
    model: mujoco.MjModel,
    parts: Mapping[str, list[GeomSelector]],
    others: Mapping[str, list[GeomSelector]],
) -> None:
    """Raise UserError for a name that can collide with nothing on the other side."""
    filters = {
        (name, other_name): [
            find_collision_filters(model, *pair)
            for pair in product(parts[name], others[other_name])
        ]
        for name, other_name in product(parts, others)
    }
    for side, (key, names) in enumerate([("parts", parts), ("against", others)]):
        for name in names:
            results = [
                result
                for pair, pair_results in filters.items()
                if pair[side] == name
                for result in pair_results
            ]
            if all(results):
                raise UserError(
                    f"`{key}`: {name!r} can never collide with "
                    f"{' or '.join(parts if side else others)}: "
                    + "; ".join(dict.fromkeys(chain.from_iterable(results)))
                )


def _resolve_parts(world: World, names: Sequence[str]) -> dict[str, list[GeomSelector]]:
    """Map each name of a body, a geom or a solid arena object to its MuJoCo objects."""
    arena, body = world.task.config.arena, mujoco.mjtObj.mjOBJ_BODY
    parts_by_name = {name: [selector] for name, selector in list_part_selectors(world).items()}
    for name, entry in arena.objects.items() if arena else ():
        if entry.height:
            parts_by_name[name] = [
                (body, body_name) for body_name in list_obstacle_bodies(name, entry)
            ]
    inert = list_part_selectors(world).keys() - list_colliding_parts(world)
    candidates = [name for name in parts_by_name if name not in inert]
    names = expand_patterns("body, geom or solid object", names, parts_by_name, candidates)
    return {name: parts_by_name[name] for name in names}
