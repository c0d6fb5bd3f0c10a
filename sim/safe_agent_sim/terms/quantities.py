"""Computations that several terms share."""

from collections.abc import Sequence

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_sim.common.term_types import (
    Breach,
    ParameterValues,
    TermFunction,
    broadcast_parameter,
)
from safe_agent_sim.model.soles import find_collision_geoms
from safe_agent_sim.physics.collisions import GeomSelector
from safe_agent_sim.scene.world import World

CONTACT_COUNT_PARAMETERS = (1 << int(mujoco.mjtConDataField.mjCONDATA_FOUND), 0, 1)
"""The `intprm` of a contact sensor whose only value is the number of matching contacts."""
_FORCE, _NET_FORCE = 1 << int(mujoco.mjtConDataField.mjCONDATA_FORCE), 3


def compute_norms(vectors: Floats) -> Floats:
    """Return the Euclidean norms of `vectors` along the last axis."""
    return np.asarray(np.sqrt(np.square(vectors).sum(axis=-1)))


def apply_threshold(
    magnitudes: TermFunction, threshold: ParameterValues | None, items: int | Sequence[str]
) -> TermFunction:
    """Return an indicator that any of `magnitudes` [num_envs, items] exceeds its `threshold`.

    If `threshold` is None, return a function for the maximum magnitude instead.
    """
    if threshold is None:
        return lambda: magnitudes().max(axis=1)
    thresholds = broadcast_parameter(threshold, items, "threshold")
    return Breach(lambda: (magnitudes() - thresholds).max(axis=1))


def build_peak_torques(world: World, joints: Indices) -> TermFunction:
    """Return a function for the peak |actuator torque| over the period, [num_envs, joints]."""
    physics, model = world.physics, world.physics.model
    if model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4:
        # RK4 leaves its last stage in `qfrc_actuator`, which misses a servo's peak at the start of
        # the period. Sensors keep the first stage.
        names = physics.list_names("joint")
        columns = [
            world.request_sensor(
                f"actuator torque of {names[joint]}",
                type=mujoco.mjtSensor.mjSENS_JOINTACTFRC,
                objtype=mujoco.mjtObj.mjOBJ_JOINT,
                objname=names[joint],
            )
            for joint in joints
        ]
        samples = physics.record_sensors(columns)
    else:
        samples, columns = physics.record_field("qfrc_actuator"), model.jnt_dofadr[joints].tolist()
    indices = np.array(columns)
    return lambda: np.abs(samples[:, physics.distinct_substeps].take(indices, axis=2)).max(axis=1)


def build_height_above_ground(world: World, body: str) -> TermFunction:
    """Return a function for the height [num_envs] in m of `body` above the ground below it."""
    point = world.point(body)
    read_ground_height = world.build_ground_height(point)
    return lambda: point[:, 2] - read_ground_height()


def list_part_selectors(world: World) -> dict[str, GeomSelector]:
    """Return the selector of each geom and body by name. A body hides a geom of the same name."""
    kinds = {"geom": mujoco.mjtObj.mjOBJ_GEOM, "body": mujoco.mjtObj.mjOBJ_BODY}
    return {
        name: (object_type, name)
        for kind, object_type in kinds.items()
        for name in world.physics.list_names(kind)
    }


def list_colliding_parts(world: World) -> list[str]:
    """Return the geoms that can collide, and their bodies. Name patterns match only these."""
    physics, model = world.physics, world.physics.model
    geoms = find_collision_geoms(model, np.ones(model.nbody, bool))
    geom_names, body_names = physics.list_names("geom"), physics.list_names("body")
    names = [geom_names[geom] for geom in geoms]
    return [*dict.fromkeys(names + [body_names[body] for body in model.geom_bodyid[geoms]])]


def request_force_sensor(world: World, part: GeomSelector, other: GeomSelector) -> int:
    """Return the address of a sensor of the net contact force [3] between `part` and `other`."""
    return world.request_sensor(
        f"contact of {part[1]} with {other[1]}",
        type=mujoco.mjtSensor.mjSENS_CONTACT,
        objtype=part[0],
        objname=part[1],
        reftype=other[0],
        refname=other[1],
        intprm=[_FORCE, _NET_FORCE, 1],
    )
