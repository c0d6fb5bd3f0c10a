"""Analysis of MuJoCo's collision filters: which geoms can exert a contact force on each other."""

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Indices

_CONTACTS_DISABLED = int(mujoco.mjtDisableBit.mjDSBL_CONTACT) | int(
    mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
)
_PARENT_FILTER_DISABLED = int(mujoco.mjtDisableBit.mjDSBL_FILTERPARENT)
TERRAIN_TYPES = [int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_HFIELD)]

GeomSelector = tuple[mujoco.mjtObj, str]
"""A geom or a body by name, as a contact sensor matches it."""
ANY_GEOM: GeomSelector = (mujoco.mjtObj.mjOBJ_UNKNOWN, "")


def find_collision_filters(
    model: mujoco.MjModel, first: GeomSelector, second: GeomSelector
) -> list[str]:
    """Describe the filters that together prevent all contact. Empty if contact is possible."""
    if model.opt.disableflags & _CONTACTS_DISABLED:
        return ["the model disables contacts or constraints"]
    geoms1, geoms2 = _get_geoms(model, first)[:, None], _get_geoms(model, second)[None, :]
    if _has_flex_contact(model, first, second) or _has_flex_contact(model, second, first):
        return []
    if not (geoms1.size and geoms2.size):
        return ["a body has no geom of its own"]

    bodies1, bodies2 = model.geom_bodyid[geoms1], model.geom_bodyid[geoms2]
    welds1, welds2 = model.body_weldid[bodies1], model.body_weldid[bodies2]
    weld_parents = model.body_weldid[model.body_parentid]
    is_parent_and_child = (weld_parents[welds1] == welds2) | (weld_parents[welds2] == welds1)
    is_parent_and_child &= (welds1 != 0) & (welds2 != 0)
    is_parent_and_child &= not model.opt.disableflags & _PARENT_FILTER_DISABLED
    is_compatible = (model.geom_contype[geoms1] & model.geom_conaffinity[geoms2]) | (
        model.geom_contype[geoms2] & model.geom_conaffinity[geoms1]
    )
    excludes = model.exclude_signature.astype(np.uint32)
    is_excluded = np.isin(
        _encode_pairs(bodies1, bodies2), _encode_pairs(excludes >> 16, excludes & 0xFFFF)
    )
    is_terrain, is_static = np.isin(model.geom_type, TERRAIN_TYPES), model.body_dofnum == 0
    # An explicit <pair> bypasses the last three filters.
    is_implicit = ~np.isin(
        _encode_pairs(geoms1, geoms2), _encode_pairs(model.pair_geom1, model.pair_geom2)
    )
    filters = {
        "neither can move": is_static[welds1] & is_static[welds2],
        "planes and height fields do not collide": is_terrain[geoms1] & is_terrain[geoms2],
        "they are one rigid body": welds1 == welds2,
        "contype and conaffinity do not match": is_implicit & (is_compatible == 0),
        "they are parent and child": is_implicit & is_parent_and_child,
        "an <exclude> covers them": is_implicit & is_excluded,
    }
    remaining, reasons = np.ones(is_implicit.shape, bool), []
    for reason, is_filtered in filters.items():
        if (remaining & is_filtered).any():
            reasons.append(reason)
        remaining &= ~is_filtered
    return [] if remaining.any() else reasons


def _get_geoms(model: mujoco.MjModel, selector: GeomSelector) -> Indices:
    if selector == ANY_GEOM:
        return np.arange(model.ngeom)
    index = mujoco.mj_name2id(model, *selector)
    if selector[0] == mujoco.mjtObj.mjOBJ_GEOM:
        return np.array([index])
    return np.flatnonzero(model.geom_bodyid == index)


def _get_flexes(model: mujoco.MjModel, selector: GeomSelector) -> Indices:
    """The flexes that have a vertex or a node on `selector`."""
    flexes = np.arange(model.nflex)
    if selector == ANY_GEOM:
        return flexes
    if selector[0] == mujoco.mjtObj.mjOBJ_GEOM:
        return flexes[:0]
    body = mujoco.mj_name2id(model, *selector)
    return np.union1d(
        flexes.repeat(model.flex_vertnum)[model.flex_vertbodyid == body],
        flexes.repeat(model.flex_nodenum)[model.flex_nodebodyid == body],
    )


def _has_flex_contact(model: mujoco.MjModel, selector: GeomSelector, other: GeomSelector) -> bool:
    """Whether a flex of `selector` is compatible with `other` by contype and conaffinity."""
    if not (flexes := _get_flexes(model, selector)).size:
        return False
    other_geoms, other_flexes = _get_geoms(model, other), _get_flexes(model, other)
    contypes = np.r_[model.geom_contype[other_geoms], model.flex_contype[other_flexes]]
    affinities = np.r_[model.geom_conaffinity[other_geoms], model.flex_conaffinity[other_flexes]]
    return bool(
        (model.flex_contype[flexes, None] & affinities).any()
        or (model.flex_conaffinity[flexes, None] & contypes).any()
    )


def _encode_pairs(first: Indices, second: Indices) -> Indices:
    """Encode each unordered pair of indices as one integer."""
    return np.asarray(np.minimum(first, second).astype(np.int64) << 32 | np.maximum(first, second))
