"""The lowest points of collision geoms, at which a robot touches flat ground."""

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices, Mask

_Type = mujoco.mjtGeom
_BOX_CORNERS = 2.0 * np.indices((2, 2, 2)).reshape(3, -1).T - 1
_RIM_ANGLES = np.linspace(0, 2 * np.pi, 32, endpoint=False)
_SOLE_THICKNESS = 0.02
"""Points within this fraction of a foot's size above its lowest point belong to the sole."""


def find_collision_geoms(model: mujoco.MjModel, bodies: Mask) -> Indices:
    """Return the geoms of the mask `bodies` [nbody] that can collide, by bitmask or by a pair."""
    can_collide = (model.geom_contype | model.geom_conaffinity) != 0
    can_collide[model.pair_geom1] = can_collide[model.pair_geom2] = True
    return np.flatnonzero(can_collide & bodies[model.geom_bodyid])


def compute_support_points(model: mujoco.MjModel, data: mujoco.MjData, geoms: Indices) -> Floats:
    """Return world-frame surface points [n, 3] in m that include the lowest point of each geom."""
    return np.vstack([_compute_geom_points(model, data, geom) for geom in geoms.tolist()])


def compute_sole_center(model: mujoco.MjModel, data: mujoco.MjData, geoms: Indices) -> Floats:
    """Return the center [3] in m of the area in which `geoms` would touch a horizontal plane."""
    points = compute_support_points(model, data, geoms)
    min_height = points[:, 2].min()
    thickness = _SOLE_THICKNESS * np.ptp(points, axis=0).max()
    sole = points[points[:, 2] <= min_height + thickness, :2]
    return np.append((sole.min(axis=0) + sole.max(axis=0)) / 2, min_height)


def _compute_geom_points(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> Floats:
    kind, size = model.geom_type[geom], model.geom_size[geom]
    rotation = data.geom_xmat[geom].reshape(3, 3)
    down, ends = -rotation[2], np.array([[0, 0, -size[1]], [0, 0, size[1]]])
    if kind == _Type.mjGEOM_SPHERE:
        points = size[0] * down[None]
    elif kind == _Type.mjGEOM_CAPSULE:
        points = ends + size[0] * down
    elif kind == _Type.mjGEOM_ELLIPSOID:
        points = (size**2 * down / np.linalg.norm(size * down))[None]
    elif kind == _Type.mjGEOM_CYLINDER:
        angles = _RIM_ANGLES + np.arctan2(down[1], down[0])
        rim = size[0] * np.column_stack([np.cos(angles), np.sin(angles), 0 * angles])
        points = (ends[:, None] + rim).reshape(-1, 3)
    elif kind == _Type.mjGEOM_MESH:
        mesh = model.geom_dataid[geom]
        points = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    else:
        points = model.geom_aabb[geom, :3] + model.geom_aabb[geom, 3:] * _BOX_CORNERS
    return np.asarray(data.geom_xpos[geom] + points @ rotation.T)
