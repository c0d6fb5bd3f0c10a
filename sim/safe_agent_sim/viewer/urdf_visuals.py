"""The `<visual>` elements of a URDF file, which only the model for rendering contains.

The simulated model omits them, so that they cost no time or memory and no range sensor sees them.
"""

from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.mjcf.mesh_formats import decode_mesh, needs_decoding
from safe_agent_sim.mjcf.urdf_document import get_attribute, parse_vector, read_urdf_document
from safe_agent_sim.mjcf.urdf_meshes import MeshResolver
from safe_agent_sim.model.urdf import get_link_frames
from safe_agent_sim.physics.collisions import TERRAIN_TYPES

MAX_TRIANGLE_COUNT = 4_000_000
"""The limit on the total size of the decoded visual meshes."""

_VISUAL_GROUP, _HIDDEN_GROUP = 2, 3
_DEFAULT_RGBA = [0.7, 0.7, 0.7, 1.0]

type _Attributes = dict[str, Any]


def add_urdf_visuals(mj_spec: mujoco.MjSpec, model: mujoco.MjModel, path: Path) -> None:
    """If `path` is a URDF file, show its visual geometry in `mj_spec`, a copy of `model`'s spec.

    A body shows its collision geoms instead if one of its visual elements cannot be read.
    """
    if (robot := read_urdf_document(path)) is None:
        return
    mj_spec.compiler.discardvisual = False
    frames = get_link_frames(model)
    reader = _VisualReader(mj_spec, robot, MeshResolver(path, robot).find_visual_files())
    geoms_by_body: dict[str, list[_Attributes]] = {}
    unreadable_bodies = set()
    for link in robot.iterfind("link"):
        if (frame := frames.get(link.get("name", ""))) is None:
            continue
        body_name, origin, quat = frame
        for visual in link.iterfind("visual"):
            try:
                geoms = reader.read_geoms(visual, origin, quat)
                geoms_by_body.setdefault(body_name, []).extend(geoms)
            except (UserError, ValueError, OSError):
                unreadable_bodies.add(body_name)
    for body_name, geoms in geoms_by_body.items():
        if body_name in unreadable_bodies:
            continue
        body = mj_spec.body(body_name)
        for geom in body.geoms:
            # The world body also has the task's floor and terrain.
            if geom.contype <= 1 and int(geom.type) not in TERRAIN_TYPES:
                geom.group = _HIDDEN_GROUP
        for attributes in geoms:
            body.add_geom(contype=0, conaffinity=0, density=0, group=_VISUAL_GROUP, **attributes)


class _VisualReader:
    """Converts `<visual>` elements to geom attributes, and adds their meshes to `mj_spec`."""

    def __init__(self, mj_spec: mujoco.MjSpec, robot: Element, files: dict[str, Path]) -> None:
        self._mj_spec, self._files = mj_spec, files
        self._materials = {
            material.get("name", ""): material
            for material in robot.iter("material")
            if material.find("color") is not None
        }
        self._mesh_geoms: dict[tuple[str, tuple[float, ...]], list[_Attributes]] = {}
        self._triangle_count = 0

    def read_geoms(self, visual: Element, origin: Floats, quat: Floats) -> list[_Attributes]:
        """Return the geoms of `visual`, whose link has the pose `origin`, `quat` in its body."""
        local_quat, position, orientation = np.empty(4), np.empty(3), np.empty(4)
        mujoco.mju_euler2Quat(local_quat, parse_vector(visual, "origin", "rpy", [0, 0, 0]), "XYZ")
        offset = parse_vector(visual, "origin", "xyz", [0, 0, 0])
        mujoco.mju_mulPose(position, orientation, origin, quat, offset, local_quat)
        material = visual.find("material[color]")
        if material is None:
            material = self._materials.get(get_attribute(visual, "material", "name"), Element(""))
        rgba = parse_vector(material, "color", "rgba", _DEFAULT_RGBA)
        if not np.isfinite([*position, *orientation, *rgba]).all():
            raise ValueError("the origin or color is not finite")
        common = {"pos": position, "quat": orientation, "rgba": rgba}
        return [common | shape for shape in self._read_shapes(visual)]

    def _read_shapes(self, visual: Element) -> list[_Attributes]:
        def parse_length(tag: str, key: str) -> float:
            return float(parse_vector(visual, f"geometry/{tag}", key, [0])[0])

        if reference := get_attribute(visual, "geometry/mesh", "filename"):
            key = reference, tuple(parse_vector(visual, "geometry/mesh", "scale", [1, 1, 1]))
            if key not in self._mesh_geoms:
                self._mesh_geoms[key] = []  # An unreadable mesh is not decoded again.
                self._mesh_geoms[key] = self._add_meshes(*key)
            if not self._mesh_geoms[key]:
                raise ValueError(f"the mesh {reference!r} is unreadable")
            return self._mesh_geoms[key]
        sizes = {
            "BOX": list(parse_vector(visual, "geometry/box", "size", [0, 0, 0]) / 2),
            "SPHERE": [parse_length("sphere", "radius")] * 3,
        } | {
            tag.upper(): [parse_length(tag, "radius"), parse_length(tag, "length") / 2, 1]
            for tag in ("cylinder", "capsule")
        }
        return [
            {"type": getattr(mujoco.mjtGeom, f"mjGEOM_{name}"), "size": size}
            for name, size in sizes.items()
            if all(0 < length < np.inf for length in size)
        ]

    def _add_meshes(self, reference: str, scale: tuple[float, ...]) -> list[_Attributes]:
        if (file := self._files.get(reference)) is None:
            return []
        sources: list[tuple[_Attributes, tuple[float, ...] | None]] = [({"file": str(file)}, None)]
        if needs_decoding(file):
            parts = decode_mesh(file)
            self._triangle_count += sum(len(part.triangles) for part in parts)
            if self._triangle_count > MAX_TRIANGLE_COUNT:
                return []
            # MuJoCo needs four vertices, which a part with one triangle does not have.
            sources = [
                (_build_mesh_data(part.triangles), part.rgba)
                for part in parts
                if len(part.triangles) > 1
            ]
        geoms = []
        for source, rgba in sources:
            name = f"safe-agent visual {len(self._mj_spec.meshes)}"
            # A visual mesh may be flat or open, and so have no volume.
            attributes = source | {
                "scale": scale,
                "inertia": mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL,
            }
            trial_spec = mujoco.MjSpec()
            trial_spec.add_mesh(name=name, **attributes)
            trial_spec.compile()
            self._mj_spec.add_mesh(name=name, **attributes)
            geom = {"type": mujoco.mjtGeom.mjGEOM_MESH, "meshname": name}
            geoms.append(geom | ({"rgba": rgba} if rgba else {}))
        return geoms


def _build_mesh_data(triangles: Floats) -> _Attributes:
    return {"uservert": triangles.ravel(), "userface": np.arange(3 * len(triangles))}
