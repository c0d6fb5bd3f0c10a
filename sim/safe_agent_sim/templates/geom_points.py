"""Points on the convex hull of a geom, for bounds that are tighter than its bounding box."""

import itertools

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats

_GRID = np.array(
    [point for point in itertools.product(range(-2, 3), repeat=3) if 2 in np.abs(point)]
)
_DIRECTIONS = _GRID / np.linalg.norm(_GRID, axis=1, keepdims=True)
POINT_COUNT = len(_DIRECTIONS)
_GeomType = mujoco.mjtGeom


def compute_support_points(model: mujoco.MjModel, geom: int) -> Floats:
    """Return the extreme points of `geom` in fixed directions, [POINT_COUNT, 3] in its frame."""
    geom_type, size, signs = model.geom_type[geom], model.geom_size[geom], np.sign(_GRID)
    if geom_type == _GeomType.mjGEOM_MESH:
        mesh = model.geom_dataid[geom]
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        points = vertices[(_DIRECTIONS.astype(vertices.dtype) @ vertices.T).argmax(axis=1)]
    elif geom_type == _GeomType.mjGEOM_SPHERE:
        points = size[0] * _DIRECTIONS
    elif geom_type == _GeomType.mjGEOM_CAPSULE:
        points = size[0] * _DIRECTIONS + signs * [0, 0, size[1]]
    elif geom_type == _GeomType.mjGEOM_CYLINDER:
        rim = _GRID[:, :2] / np.maximum(np.linalg.norm(_GRID[:, :2], axis=1, keepdims=True), 1)
        points = np.column_stack([size[0] * rim, size[1] * signs[:, 2]])
    else:
        points = model.geom_aabb[geom, :3] + signs * model.geom_aabb[geom, 3:]
    return np.asarray(points, float)


def compute_world_points(model: mujoco.MjModel, data: mujoco.MjData, geom: int) -> Floats:
    """Return the support points of `geom` in the world frame, at the pose in `data`."""
    rotation = data.geom_xmat[geom].reshape(3, 3)
    return np.asarray(data.geom_xpos[geom] + compute_support_points(model, geom) @ rotation.T)
