"""Offscreen rendering of one env, without a display."""

from typing import Self

import mujoco
import numpy as np
from numpy.typing import NDArray

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.model.builder import convert_compile_errors
from safe_agent_sim.model.kinematic_tree import compute_tree_bounds, find_root_body
from safe_agent_sim.model.terrain_geometry import TERRAIN_NAME
from safe_agent_sim.physics.collisions import TERRAIN_TYPES
from safe_agent_sim.scene.world import World
from safe_agent_sim.viewer.markers import find_position_goals, generate_markers
from safe_agent_sim.viewer.opengl import open_context
from safe_agent_sim.viewer.urdf_visuals import add_urdf_visuals

Frame = NDArray[np.uint8]
"""[height, width, 3], RGB."""

_MAX_MARKERS = 10_000
_FIELD_OF_VIEW = 35.0
_TRACKING_AZIMUTH = 100.0
_LOW_COLOR, _HIGH_COLOR = np.array([90, 105, 120]), np.array([255, 255, 250])
_LIGHT_DIRECTION = np.array([0.15, 0.25, -1])


class OffscreenRenderer:
    """Renders one env of `world` at `width` × `height` pixels.

    The camera looks down on an arena, tracks a mobile robot, or frames a fixed robot's workspace.
    """

    def __init__(
        self, world: World, env_index: int = 0, width: int = 640, height: int = 400
    ) -> None:
        self._world, self._env_index = world, env_index
        self._source_data = mujoco.MjData(world.physics.model)
        self._model = model = _build_render_model(world, width, height)
        self._data = data = mujoco.MjData(model)
        data.qpos[:] = world.task.robot.home
        mujoco.mj_forward(model, data)
        self._root = find_root_body(model)
        self._robot_size = float(
            np.linalg.norm(np.ptp(compute_tree_bounds(model, data, self._root), axis=0))
        )
        self._floor_height = world.ground.level
        self._is_mobile = self._root in model.jnt_bodyid[world.find_base_joints()]
        self._view_bounds = self._compute_initial_bounds()
        self._camera, self._options = mujoco.MjvCamera(), mujoco.MjvOption()
        self._options.flags[mujoco.mjtVisFlag.mjVIS_RANGEFINDER] = False
        self._scene = mujoco.MjvScene(model, model.ngeom + _MAX_MARKERS)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._gl = open_context(width, height)
        self._gl.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_100)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the OpenGL context."""
        if self._gl:
            self._gl.make_current()
            self._context.free()
            self._gl.free()
            self._gl = None

    def render_frame(self) -> Frame:
        """Render the current state, without changing the simulation."""
        model, data, scene = self._model, self._data, self._scene
        source = self._world.physics.copy_data(self._env_index, self._source_data)
        for field in ("qpos", "mocap_pos", "mocap_quat"):
            getattr(data, field)[:] = getattr(source, field)
        mujoco.mj_fwdKinematics(model, data)
        self._update_camera()
        categories = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, data, self._options, None, self._camera, categories, scene)
        for geom in scene.geoms[: scene.ngeom]:
            if geom.type in TERRAIN_TYPES:
                # Decor casts no shadow. A self-shadowing floor shows shadow acne.
                geom.category = mujoco.mjtCatBit.mjCAT_DECOR
        for shape, size, position, rgba in generate_markers(
            self._world, self._env_index, self._floor_height, self._robot_size
        ):
            if scene.ngeom < scene.maxgeom:
                geom, identity = scene.geoms[scene.ngeom], np.eye(3).ravel()
                mujoco.mjv_initGeom(geom, shape, size, position, identity, rgba)
                geom.category = mujoco.mjtCatBit.mjCAT_DECOR
                scene.ngeom += 1
        pixels = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        self._gl.make_current()
        mujoco.mjr_render(self._viewport, scene, self._context)
        mujoco.mjr_readPixels(pixels, None, self._viewport, self._context)
        return pixels[::-1].copy()

    def _compute_initial_bounds(self) -> Floats:
        """Return the minimum and maximum corners [2, 3] of the initial view."""
        config = self._world.task.config
        corners = [*compute_tree_bounds(self._model, self._data, self._root)]
        if config.arena:
            half_width = config.arena.half_width
            corners += [
                [-half_width, -half_width, self._floor_height],
                [half_width, half_width, self._floor_height],
            ]
        for name in find_position_goals(self._world):
            corners += [config.goals[name].low, config.goals[name].high]
        for zone in self._world.goals.zones.values():
            if (half_size := zone.half_size + zone.radius).max() < self._robot_size:
                corners += [zone.center - half_size, zone.center + half_size]
        return np.array([np.min(corners, axis=0), np.max(corners, axis=0)])

    def _measure_terrain(self, point: Floats) -> tuple[float, float]:
        """Return the slope's rise in m at `point`, and its ascent in degrees along the view."""
        if not (terrain := self._world.terrain):
            return 0.0, 0.0
        origin = self._data.body(TERRAIN_NAME).xpos
        normal, azimuth = terrain.normals[self._env_index], np.radians(_TRACKING_AZIMUTH)
        gradient = -normal[:2] / normal[2]
        rise = origin[2] + gradient @ (point - origin)[:2] - terrain.level
        ascent = np.degrees(np.arctan(gradient @ [np.cos(azimuth), np.sin(azimuth)]))
        return float(rise), float(ascent)

    def _update_camera(self) -> None:
        camera, arena = self._camera, self._world.task.config.arena
        if self._is_mobile and not arena:
            center = self._data.subtree_com[self._root].copy()
            # Hold the camera's height, because following each stride would hide the gait.
            rise, ascent = self._measure_terrain(center)
            mean_height = self._view_bounds[:, 2].mean() + rise
            center[2] = np.clip(
                mean_height, center[2] - self._robot_size / 4, center[2] + self._robot_size / 4
            )
            radius, camera.azimuth = 0.7 * self._robot_size, _TRACKING_AZIMUTH
            camera.elevation = ascent - (30 if self._world.terrain else 20)
        else:
            # The view bounds grow to include the robot, and never shrink.
            low, high = compute_tree_bounds(self._model, self._data, self._root)
            if np.isfinite([low, high]).all():
                self._view_bounds = np.array(
                    [np.fmin(self._view_bounds[0], low), np.fmax(self._view_bounds[1], high)]
                )
            center, sides = self._view_bounds.mean(axis=0), np.ptp(self._view_bounds, axis=0)
            radius = 0.53 * float(sides.max()) if arena else 0.48 * float(np.linalg.norm(sides))
            camera.azimuth, camera.elevation = (90, -65) if arena else (140, -22)
        camera.lookat[:] = center
        camera.distance = radius / np.sin(np.radians(_FIELD_OF_VIEW / 2))
        self._model.light_pos[-1] = self._data.light_xpos[-1] = (
            center - 3 * radius * _LIGHT_DIRECTION
        )
        self._model.stat.extent, self._context.shadowClip = radius, 2 * radius


def _build_render_model(world: World, width: int, height: int) -> mujoco.MjModel:
    """Compile the model with one light, a skybox and an infinite floor of 0.5 m squares."""
    mj_spec, floor_name = world.task.robot.mj_spec.copy(), "safe-agent floor"
    add_urdf_visuals(mj_spec, world.task.model, world.task.model_path)
    for light in mj_spec.lights:
        light.active = False
    directional = {"type": mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, "dir": _LIGHT_DIRECTION}
    mj_spec.worldbody.add_body().add_light(diffuse=[0.4] * 3, specular=[0.1] * 3, **directional)
    for texture in mj_spec.textures:
        if texture.type == mujoco.mjtTexture.mjTEXTURE_SKYBOX:
            texture.type = mujoco.mjtTexture.mjTEXTURE_CUBE
            texture.name = texture.name or f"unused sky {texture.id}"
    for name, kind, pattern, first_color, second_color in [
        ("safe-agent sky", "SKYBOX", "GRADIENT", [0.7, 0.8, 0.95], [0.15, 0.2, 0.3]),
        (floor_name, "2D", "CHECKER", [0.86, 0.87, 0.88], [0.77, 0.79, 0.81]),
    ]:
        mj_spec.add_texture(
            name=name,
            type=getattr(mujoco.mjtTexture, f"mjTEXTURE_{kind}"),
            builtin=getattr(mujoco.mjtBuiltin, f"mjBUILTIN_{pattern}"),
            rgb1=first_color,
            rgb2=second_color,
            width=128,
            height=128,
        )
    material = mj_spec.add_material(
        name=floor_name, texuniform=True, texrepeat=[2, 2], specular=0, rgba=[1] * 4
    )
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = floor_name
    for geom in mj_spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE:
            geom.material, geom.size, geom.rgba = floor_name, [0, 0, 1], [1] * 4
        elif geom.hfieldname == TERRAIN_NAME:
            geom.material, geom.rgba = _add_bump_material(mj_spec), [1] * 4
    with convert_compile_errors():
        model = mj_spec.compile()
    visual = model.vis
    visual.global_.offwidth, visual.global_.offheight = width, height
    visual.global_.fovy, visual.global_.orthographic = _FIELD_OF_VIEW, False
    visual.map.znear, visual.map.zfar = 0.05, 50
    visual.quality.shadowsize, visual.quality.offsamples = 1024, 4
    visual.quality.numslices, visual.quality.numstacks = 20, 10
    light = visual.headlight
    light.active, light.ambient, light.diffuse, light.specular = 1, [0.4] * 3, [0.35] * 3, [0] * 3
    return model


def _add_bump_material(mj_spec: mujoco.MjSpec) -> str:
    """Add a material that shades the terrain by height, and return its name."""
    field = mj_spec.hfield(TERRAIN_NAME)
    heights = np.reshape(field.userdata, (field.nrow, field.ncol))[::-1]
    # A texel is centered on a cell, where a height is on its corner.
    cells = (heights[:-1, :-1] + heights[:-1, 1:] + heights[1:, :-1] + heights[1:, 1:]) / 4
    colors = _LOW_COLOR + cells[..., None] * (_HIGH_COLOR - _LOW_COLOR)
    texture = mj_spec.add_texture(
        name=TERRAIN_NAME,
        type=mujoco.mjtTexture.mjTEXTURE_2D,
        width=cells.shape[1],
        height=cells.shape[0],
        nchannel=3,
    )
    texture.data = colors.astype(np.uint8).tobytes()
    material = mj_spec.add_material(name=TERRAIN_NAME, specular=0, rgba=[1] * 4)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = TERRAIN_NAME
    return TERRAIN_NAME
