"""Exact extents of geoms along given directions. A rotated bounding box overestimates them."""

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask

_Geom = mujoco.mjtGeom


def compute_extents(
    model: mujoco.MjModel, data: mujoco.MjData, geom_mask: Mask, directions: Floats
) -> Floats:
    """Return max(direction · point) in m over the geoms in `geom_mask`, or −inf without any.

    `directions` holds unit vectors in the world frame, [count, 3]. The result is [count].
    """
    extents = np.full(len(directions), -np.inf)
    for geom in np.flatnonzero(geom_mask).tolist():
        local_extents = _compute_support(
            model, geom, directions @ data.geom_xmat[geom].reshape(3, 3)
        )
        extents = np.maximum(extents, directions @ data.geom_xpos[geom] + local_extents)
    return extents


def _compute_support(model: mujoco.MjModel, geom: int, directions: Floats) -> Floats:
    """Return the geom's support function for `directions` in its own frame."""
    size, axial = model.geom_size[geom], np.abs(directions[:, 2])
    match _Geom(model.geom_type[geom]):
        case _Geom.mjGEOM_SPHERE:
            support = np.full(len(directions), size[0])
        case _Geom.mjGEOM_CAPSULE:
            support = size[0] + size[1] * axial
        case _Geom.mjGEOM_CYLINDER:
            support = size[0] * np.linalg.norm(directions[:, :2], axis=1) + size[1] * axial
        case _Geom.mjGEOM_ELLIPSOID:
            support = np.linalg.norm(directions * size, axis=1)
        case _Geom.mjGEOM_MESH:
            mesh = model.geom_dataid[geom]
            vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
            support = (directions @ vertices.T).max(axis=1)
        case _:
            center, half_size = model.geom_aabb[geom].reshape(2, 3)
            support = directions @ center + np.abs(directions) @ half_size
    return np.asarray(support)
