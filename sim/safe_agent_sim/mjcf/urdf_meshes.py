"""Resolution of a URDF file's mesh references, and copying of the meshes into a run directory.

A copied URDF file is unchanged, and has its meshes in a mesh store: the directory
`FILE_NAME.meshes` next to it. If that directory exists, no other directory is searched.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.mjcf.urdf_document import get_attribute

MAX_MESH_BYTES = 2**27
MAX_VISUAL_BYTES = 2**28
"""The limit on the total size of the visual mesh files that are rendered and copied."""
MESH_SUFFIXES = (".dae", ".msh", ".obj", ".stl")

_PACKAGE_REFERENCE = re.compile(
    r"(?:(?:package|model):/+|(?:file://)?\$\(find\s+)(?P<package>[^/)]+)\)?/+(?P<path>.*)"
)
_FALLBACK_DEPTH = 3


def get_mesh_store(urdf_path: Path) -> Path:
    """Return the directory for the meshes of a copied URDF file, which need not exist."""
    return urdf_path.with_name(f"{urdf_path.name}.meshes")


class MeshResolver:
    """Finds the mesh files of `robot`, the root element of the file at `urdf_path`.

    Attributes:
        collision_references: The `filename` of each collision mesh, as written.
        strips_paths: Whether the file's `<mujoco>` extension sets `strippath`.
    """

    def __init__(self, urdf_path: Path, robot: Element) -> None:
        self._path, self._robot = urdf_path.absolute(), robot
        self._mesh_directory = get_attribute(robot, "mujoco/compiler", "meshdir") or get_attribute(
            robot, "mujoco/compiler", "assetdir"
        )
        self.strips_paths = get_attribute(robot, "mujoco/compiler", "strippath") == "true"
        self.collision_references = self._list_references("collision")

    def find_file(self, reference: str) -> Path | None:
        """Return the file that the mesh `reference` names, or None if there is none."""
        # Unlike `Path.is_file` before Python 3.14, this is False for a name that is too long.
        return next(filter(os.path.isfile, self._generate_candidates(reference)), None)

    def find_collision_files(self) -> dict[str, Path]:
        """Return the existing collision mesh files of supported formats, by reference."""
        return self._find_mesh_files("collision")

    def find_visual_files(self) -> dict[str, Path]:
        """Return the visual mesh files of supported formats within the size limits, by reference.

        A model in a run directory is untrusted, so its meshes must be in its `task/` directory.
        """
        roots = [
            parent.resolve()
            for parent in self._path.parents
            if parent.name == "task" and (parent.parent / "run.json").is_file()
        ]
        files, remaining_bytes = {}, MAX_VISUAL_BYTES
        for reference, file in self._find_mesh_files("visual").items():
            is_confined = all(file.resolve().is_relative_to(root) for root in roots)
            if is_confined and file.stat().st_size <= min(remaining_bytes, MAX_MESH_BYTES):
                remaining_bytes -= file.stat().st_size
                files[reference] = file
        return files

    def make_collision_error(self, reference: str) -> UserError:
        """Return the error for a collision mesh that `find_collision_files` omits."""
        if self.find_file(reference):
            return UserError(
                f"the collision mesh {reference!r} has an unsupported format; "
                "convert it to STL, OBJ or DAE"
            )
        if (store := get_mesh_store(self._path)).is_dir():
            remedy = f"it is not in {store}, the only directory searched for this file's meshes"
        elif match := _PACKAGE_REFERENCE.fullmatch(reference):
            remedy = (
                f"no package {match['package']!r} with that file is in the URDF file's parent "
                "directories, ROS_PACKAGE_PATH or AMENT_PREFIX_PATH; add the directory that "
                "contains the package to ROS_PACKAGE_PATH"
            )
        else:
            remedy = "a relative path starts at the URDF file's directory"
        return UserError(f"cannot find the collision mesh {reference!r}: {remedy}")

    def copy_meshes(self, urdf_copy: Path) -> None:
        """Create the mesh store of `urdf_copy`, a copy of the URDF file."""
        get_mesh_store(urdf_copy).mkdir(exist_ok=True)
        for reference, file in (self.find_visual_files() | self.find_collision_files()).items():
            target = _get_stored_path(urdf_copy, reference)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)

    def _find_mesh_files(self, tag: str) -> dict[str, Path]:
        # MuJoCo ignores some `<mesh>` elements, so compiling does not show that a file is a mesh.
        return {
            reference: file
            for reference in self._list_references(tag)
            if (file := self.find_file(reference)) and file.suffix.lower() in MESH_SUFFIXES
        }

    def _list_references(self, tag: str) -> list[str]:
        meshes = self._robot.iterfind(f"link/{tag}/geometry/mesh")
        return list(dict.fromkeys(mesh.get("filename", "") for mesh in meshes))

    def _generate_candidates(self, reference: str) -> Iterator[Path]:
        if get_mesh_store(self._path).is_dir():
            yield _get_stored_path(self._path, reference)
            return
        reference = reference.replace("\\", "/")
        # The path that MuJoCo itself opens takes precedence.
        name = reference.rpartition("/")[2] if self.strips_paths else reference
        yield Path(os.path.normpath(self._path.parent / self._mesh_directory / name))
        parents = self._path.resolve().parents
        if match := _PACKAGE_REFERENCE.fullmatch(reference):
            relative_path = match["path"]
            for directory in _generate_package_directories(match["package"], list(parents)):
                yield directory / relative_path
        else:
            relative_path = re.sub("^file://(localhost(?=/))?", "", reference)
        # A package directory is often renamed, as by a download of a branch's archive.
        for parent in parents[:_FALLBACK_DEPTH]:
            yield parent / relative_path
            yield parent / unquote(relative_path)


def _get_stored_path(urdf_path: Path, reference: str) -> Path:
    key = hashlib.sha256(os.fsencode(reference)).hexdigest()[:16]
    return get_mesh_store(urdf_path) / key / reference.replace("\\", "/").rpartition("/")[2]


def _generate_package_directories(package: str, parents: list[Path]) -> Iterator[Path]:
    """Yield the possible directories of `package`, in order of precedence."""
    yield from (parent for parent in parents if parent.name == package)
    for directory in _split_search_path("ROS_PACKAGE_PATH"):
        yield directory if directory.name == package else directory / package
        # A workspace's `src` directory contains repositories, which contain packages.
        manifests = [*directory.glob("*/*/package.xml"), *directory.glob("*/*/*/package.xml")]
        yield from sorted(file.parent for file in manifests if file.parent.name == package)
    for prefix in _split_search_path("AMENT_PREFIX_PATH"):
        yield prefix / "share" / package
    yield from (parent / package for parent in parents)


def _split_search_path(variable: str) -> list[Path]:
    entries = os.environ.get(variable, "").split(os.pathsep)
    return [Path(entry).absolute() for entry in entries if entry]
