"""Decoding of the mesh files that MuJoCo cannot read: COLLADA, and some STL files."""

import io
import re
import warnings
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.parsers import expat

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError, truncate_text
from safe_agent_sim.mjcf.urdf_meshes import MAX_MESH_BYTES

MAX_TRIANGLE_COUNT = 2_000_000
_MAX_NODE_COUNT = 100_000
_MUJOCO_MAX_STL_TRIANGLES = 200_000
_STL_HEADER_BYTES = 84
_STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("flags", "<u2")])
_STL_VERTEX = re.compile(rb"\bvertex\s+(\S+)\s+(\S+)\s+(\S+)", re.IGNORECASE)


class MeshPart(NamedTuple):
    """The triangles of one material, [count, 3, 3] in m, and its diffuse color, if it has one."""

    triangles: Floats
    rgba: tuple[float, ...] | None = None


def needs_decoding(path: Path) -> bool:
    """Return whether the mesh at `path` needs `decode_mesh`, because MuJoCo cannot read it."""
    if path.suffix.lower() != ".stl":
        return path.suffix.lower() == ".dae"
    with path.open("rb") as file:
        count, byte_count = _parse_stl_header(file.read(_STL_HEADER_BYTES))
    return byte_count != path.stat().st_size or count > _MUJOCO_MAX_STL_TRIANGLES


def decode_mesh(path: Path) -> list[MeshPart]:
    """Decode a `.dae` or `.stl` file. No file that it references is opened."""
    if path.stat().st_size > MAX_MESH_BYTES:
        raise UserError(f"the mesh {path} exceeds {MAX_MESH_BYTES >> 20} MiB")
    decode = _decode_collada if path.suffix.lower() == ".dae" else _decode_stl
    try:
        # pycollada uses deprecated NumPy features.
        with warnings.catch_warnings(action="ignore"):
            parts = decode(path.read_bytes())
        _check_triangle_count(sum(len(part.triangles) for part in parts))
        if not any(part.triangles.size for part in parts):
            raise ValueError("it has no triangles")
        if not all(np.isfinite(part.triangles).all() for part in parts):
            raise ValueError("a vertex is not finite")
    except Exception as error:  # pycollada raises arbitrary built-in errors for a corrupt file.
        raise UserError(f"cannot read the mesh {path}: {truncate_text(str(error))}") from None
    return parts


def read_mesh_vertices(path: Path) -> Floats:
    """Return the distinct vertices [count, 3] of a mesh, cached until its file changes."""
    status = path.stat()
    return _read_cached_vertices(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=64)
def _read_cached_vertices(path: Path, _file_version: tuple[int, ...]) -> Floats:
    vertices = np.concatenate([part.triangles.reshape(-1, 3) for part in decode_mesh(path)])
    return np.unique(vertices, axis=0)


def _check_triangle_count(count: int) -> None:
    if count > MAX_TRIANGLE_COUNT:
        raise ValueError(f"it has more than {MAX_TRIANGLE_COUNT:,} triangles")


def _parse_stl_header(header: bytes) -> tuple[int, int]:
    """Return the triangle count and file size of a binary STL. For ASCII, the size is gigabytes."""
    count = int.from_bytes(header[_STL_HEADER_BYTES - 4 : _STL_HEADER_BYTES], "little")
    return count, _STL_HEADER_BYTES + count * _STL_TRIANGLE.itemsize


def _decode_stl(content: bytes) -> list[MeshPart]:
    count, byte_count = _parse_stl_header(content)
    triangles: Floats
    if byte_count > len(content):
        triangles = np.array(_STL_VERTEX.findall(content), dtype=float).reshape(-1, 3, 3)
    else:
        triangles = np.frombuffer(content, _STL_TRIANGLE, count, _STL_HEADER_BYTES)["vertices"]
    return [MeshPart(triangles.astype(float))]


def _decode_collada(content: bytes) -> list[MeshPart]:
    """Apply the node transforms and the unit. `up_axis` is ignored, as it is by ROS."""
    import collada  # Only a model with a COLLADA mesh pays for the import.

    _require_plain_xml(content)
    ignored = [collada.common.DaeUnsupportedError, collada.common.DaeBrokenRefError]
    document = collada.Collada(io.BytesIO(content), ignore=ignored)
    scene = document.scene or document.scenes[0]
    unit = document.assetInfo.unitmeter or 1.0
    stack = [(node, np.eye(4)) for node in scene.nodes]
    triangles_by_color: dict[tuple[float, ...] | None, list[Floats]] = {}
    node_count = triangle_count = 0
    # `scene.objects` would expand nested `instance_node` elements without a bound.
    while stack:
        node, transform = stack.pop()
        if (node_count := node_count + 1) > _MAX_NODE_COUNT:
            raise ValueError(f"its scene expands to more than {_MAX_NODE_COUNT:,} nodes")
        if isinstance(node, collada.scene.Node):
            stack += [(child, transform @ node.matrix) for child in node.children]
        elif isinstance(node, collada.scene.GeometryNode):
            for primitive in next(node.objects("geometry", transform)).primitives():
                surface = (
                    primitive.triangleset() if hasattr(primitive, "triangleset") else primitive
                )
                if isinstance(surface, collada.triangleset.BoundTriangleSet) and len(surface):
                    _check_triangle_count(triangle_count := triangle_count + len(surface))
                    triangles = unit * surface.vertex[surface.vertex_index].astype(float)
                    color = _get_diffuse_color(primitive.material)
                    triangles_by_color.setdefault(color, []).append(triangles)
    return [MeshPart(np.concatenate(group), color) for color, group in triangles_by_color.items()]


def _require_plain_xml(content: bytes) -> None:
    """Reject archives and XML entities, which pycollada would expand beyond `MAX_MESH_BYTES`."""

    def reject_entity(name: str, *_: object) -> None:
        raise ValueError(f"it declares the XML entity {name!r}")

    if zipfile.is_zipfile(io.BytesIO(content)):
        raise ValueError("it is an archive")
    parser = expat.ParserCreate()
    parser.EntityDeclHandler = reject_entity
    parser.Parse(content, True)


def _get_diffuse_color(material: Any) -> tuple[float, ...] | None:
    diffuse = material and material.effect.diffuse
    return (*map(float, diffuse[:3]), 1.0) if isinstance(diffuse, tuple) else None
