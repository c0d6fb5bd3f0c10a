"""The terrain's geometry: a plane or a height field on a mocap body, in place of the floor.

The bumps are a periodic square tile. Environments share one height field, which holds a patch of
2 × 2 tiles for each amplitude of the curriculum, side by side along y.
"""

import math

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.schema import TaskConfig, TerrainConfig
from safe_agent_sim.model.kinematic_tree import compute_tree_bounds, find_free_base_joint

TERRAIN_NAME = "safe-agent terrain"
"""The name of the mocap body and of the height field."""
AMPLITUDES = np.array([0.25, 0.5, 0.75, 1.0])
"""The bump height of each patch, as a fraction of `TerrainConfig.bumps`."""
_MIN_TILE_SIZE, _MIN_TILE_CELLS = 8.0, 32
_BASE_DEPTH = 0.5
_CONTACT_ATTRIBUTES = (
    *("contype", "conaffinity", "condim", "priority", "friction"),
    *("solref", "solimp", "margin", "gap", "adhesion"),
)


def count_tile_cells(config: TerrainConfig) -> int:
    """Return the number of cells along each side of the tile."""
    return max(math.ceil(_MIN_TILE_SIZE / config.spacing), _MIN_TILE_CELLS)


def generate_tile(config: TerrainConfig) -> Floats:
    """Return the tile's node heights [y, x], which span [0, 1]."""
    cell_count = count_tile_cells(config)
    heights = np.random.default_rng(config.seed).random((cell_count, cell_count))
    return np.asarray((heights - heights.min()) / np.ptp(heights))


def compute_patch_centers(config: TerrainConfig) -> Floats:
    """Return the y coordinate in m of each patch's center in the mocap body's frame."""
    pitch = (2 * count_tile_cells(config) + 1) * config.spacing
    return pitch * (np.arange(len(AMPLITUDES)) - (len(AMPLITUDES) - 1) / 2)


def find_floors(model: mujoco.MjModel) -> dict[int, float]:
    """Return the z in m of each horizontal plane, by geom ID."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    is_floor = (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (data.geom_xmat[:, 8] > 1 - 1e-9)
    return {int(geom): float(data.geom_xpos[geom, 2]) for geom in np.flatnonzero(is_floor)}


def add_terrain(mj_spec: mujoco.MjSpec, task_config: TaskConfig) -> None:
    """Replace every floor. The terrain takes the highest one's name, z and contact parameters."""
    config, model = task_config.terrain, mj_spec.compile()
    assert config
    _validate_terrain(config, task_config, model)
    levels = find_floors(model)
    floors = [geom for geom in mj_spec.geoms if geom.id in levels]
    paired = {*model.pair_geom1.tolist(), *model.pair_geom2.tolist()}
    solid = [geom for geom in floors if geom.contype or geom.conaffinity or geom.id in paired]
    if not solid:
        raise UserError("the model has no floor plane to replace; set physics.floor")
    floor = max(solid, key=lambda geom: levels[geom.id])
    body = mj_spec.worldbody.add_body(name=TERRAIN_NAME, mocap=True, pos=[0, 0, levels[floor.id]])
    attributes = {key: getattr(floor, key) for key in _CONTACT_ATTRIBUTES}
    geom = body.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], group=0, **attributes)
    geom.pos = [0, 0, 0]
    if config.bumps:
        _add_height_field(mj_spec, config)
        geom.type, geom.hfieldname = mujoco.mjtGeom.mjGEOM_HFIELD, TERRAIN_NAME
    for exclude in list(mj_spec.excludes):
        names = {exclude.bodyname1, exclude.bodyname2}
        if floor.parent.name in names:
            for name in names - {floor.parent.name}:
                mj_spec.add_exclude(bodyname1=TERRAIN_NAME, bodyname2=name)
    # Pairs and sensors refer to the floor by name, so they now refer to the terrain.
    name, floor.name = floor.name, f"{TERRAIN_NAME} replaces this"
    geom.name = name
    for floor in floors:
        mj_spec.delete(floor)


def _add_height_field(mj_spec: mujoco.MjSpec, config: TerrainConfig) -> None:
    tile = generate_tile(config)
    patch = np.pad(tile, (0, len(tile) + 1), mode="wrap")
    heights = np.vstack([amplitude * patch for amplitude in AMPLITUDES])
    row_count, column_count = heights.shape
    half_sizes = config.spacing * np.array([column_count - 1, row_count - 1]) / 2
    mj_spec.add_hfield(
        name=TERRAIN_NAME,
        nrow=row_count,
        ncol=column_count,
        size=[*half_sizes, config.bumps, _BASE_DEPTH],
        userdata=heights.ravel(),
    )


def _validate_terrain(
    config: TerrainConfig, task_config: TaskConfig, model: mujoco.MjModel
) -> None:
    root = int(model.jnt_bodyid[find_free_base_joint(model)])
    if task_config.arena or (model.body_rootid[model.jnt_bodyid] != root).any():
        raise UserError("the robot must be the only moving object, and the task have no `arena`")
    if config.bumps > config.spacing / 2:
        raise UserError(
            f"`bumps` must be at most half of `spacing`, {config.spacing:g} m; got {config.bumps:g}"
        )
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    offsets = compute_tree_bounds(model, data, root) - data.xpos[root]
    radius = float(np.linalg.norm(np.abs(offsets).max(axis=0)))
    if config.bumps and radius > count_tile_cells(config) * config.spacing / 2:
        raise UserError(
            f"a robot of radius {radius:.3g} m needs a `spacing` above "
            f"{2 * radius / _MIN_TILE_CELLS:.3g} m"
        )
