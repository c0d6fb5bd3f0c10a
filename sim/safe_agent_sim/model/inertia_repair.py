"""Correction of the link inertias of a URDF file that MuJoCo rejects or infers."""

import mujoco
import numpy as np

from safe_agent_deploy.core.errors import UserError

_MIN_MASS = 1e-3
"""In kg, for a movable link without mass."""
_MIN_GYRATION_RADIUS = 0.01
"""In m, for a principal moment that is not positive."""


def repair_inertias(mj_spec: mujoco.MjSpec) -> list[str]:
    """Raise each invalid mass or principal moment to a valid value, and describe the changes."""
    for mesh in mj_spec.meshes:
        if not _has_volume(mesh):
            mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
    massless, invalid = [], []
    for body in mj_spec.bodies[1:]:
        if not (0 <= body.mass < np.inf) or np.isinf(body.fullinertia).any():
            raise UserError(f"link {body.name!r}: its mass is negative, or its inertia not finite")
        if body.joints and not any(
            link.mass or _infers_mass(link) for link in _list_welded_links(body)
        ):
            massless.append(body.name)
            body.mass, body.ipos, body.explicitinertial = _MIN_MASS, np.nan_to_num(body.ipos), True
            _repair_tensor(body)
        elif body.explicitinertial and _repair_tensor(body) and body.mass:
            invalid.append(body.name)
    names_by_repair = {
        f"these movable links have no mass, and were given {_MIN_MASS:g} kg": massless,
        "these links have a physically impossible inertia, whose smaller principal moments were "
        "increased": invalid,
    }
    return [f"{repair}: {', '.join(names)}" for repair, names in names_by_repair.items() if names]


def remove_inferred_masses(mj_spec: mujoco.MjSpec) -> None:
    """Make each link without `<inertial>` massless, as URDF specifies, unless no mass remains."""
    for links in _list_movable_groups(mj_spec):
        if any(link.mass for link in links):
            for link in filter(_infers_mass, links):
                for geom in link.geoms:
                    geom.density = 0


def list_inferred_masses(mj_spec: mujoco.MjSpec) -> list[str]:
    """Return the movable links whose mass MuJoCo computes from their collision geoms."""
    groups = _list_movable_groups(mj_spec)
    return [link.name for links in groups for link in links if _infers_mass(link)]


def _list_movable_groups(mj_spec: mujoco.MjSpec) -> list[list[mujoco.MjsBody]]:
    return [_list_welded_links(body) for body in mj_spec.bodies if body.joints]


def _list_welded_links(body: mujoco.MjsBody) -> list[mujoco.MjsBody]:
    """Return `body` and the descendants that only fixed joints connect to it."""
    links = [body]
    for link in links:
        links += [child for child in link.bodies if not child.joints]
    return links


def _infers_mass(link: mujoco.MjsBody) -> bool:
    return not link.explicitinertial and any(geom.contype and geom.density for geom in link.geoms)


def _has_volume(mesh: mujoco.MjsMesh) -> bool:
    trial_spec = mujoco.MjSpec()
    trial_spec.add_mesh(name="trial", file=mesh.file, uservert=mesh.uservert, scale=mesh.scale)
    try:
        trial_spec.compile()
    except ValueError:
        return False
    return True


def _repair_tensor(body: mujoco.MjsBody) -> bool:
    """Make the principal moments A ≤ B ≤ C positive with A + B ≥ C. Return whether they changed."""
    xx, yy, zz, xy, xz, yz = np.nan_to_num(body.fullinertia)
    if np.isnan(body.fullinertia[0]):
        xx, yy, zz = body.inertia
    moments, axes = np.linalg.eigh([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])
    if moments[0] > 1e-14 and moments[0] + moments[1] >= moments[2] * (1 + 1e-12):
        return False
    moments = np.sort(np.maximum(moments, body.mass * _MIN_GYRATION_RADIUS**2))
    moments[:2] += max(moments[2] * (1 + 1e-6) - moments[0] - moments[1], 0) / 2
    axes[:, 2] *= np.sign(np.linalg.det(axes))
    rotation, orientation = np.empty(4), np.empty(4)
    mujoco.mju_mat2Quat(rotation, axes.ravel())
    mujoco.mju_mulQuat(orientation, body.iquat, rotation)
    body.fullinertia, body.inertia, body.iquat = [np.nan, 0, 0, 0, 0, 0], moments, orientation
    return True
