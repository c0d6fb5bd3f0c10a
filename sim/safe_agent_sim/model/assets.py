"""Copying of a model with its includes and assets into a run directory."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import mujoco

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.mjcf.source_files import find_source_files
from safe_agent_sim.mjcf.urdf_document import read_urdf_document
from safe_agent_sim.mjcf.urdf_meshes import MeshResolver
from safe_agent_sim.model.builder import convert_compile_errors, read_model


def list_model_files(path: Path) -> list[Path]:
    """Return the files that the model at `path` loads.

    `mju_getXMLDependencies` resolves assets incorrectly when two files set `meshdir`, so the spec's
    assets are added. `find_source_files` returns a superset, which may contain unused files.
    The meshes of a URDF file are omitted, because `make_self_contained` copies them.
    """
    if read_urdf_document(path) is not None:
        return [path]
    mj_spec, _ = read_model(path)
    dependencies = mujoco.mju_getXMLDependencies(str(path)) if path.suffix == ".xml" else []
    candidates = [path, *map(Path, dependencies)]
    for asset in [*mj_spec.meshes, *mj_spec.hfields, *mj_spec.skins]:
        candidates.append(path.parent / mj_spec.meshdir / asset.file)
    for texture in mj_spec.textures:
        names = [texture.file, *texture.cubefiles]
        candidates += [path.parent / mj_spec.texturedir / name for name in names]
    return sorted({Path(os.path.normpath(file)) for file in candidates if file.is_file()})


def copy_files(paths: Iterable[Path], root: str, target: Path) -> None:
    """Copy `paths` into `target`, keeping their paths relative to `root`."""
    for path in paths:
        copy = target / path.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def make_self_contained(original: Path, copy: Path, directory: Path) -> Path:
    """Return `copy` if it loads from `directory` alone, or else a new archive of `original`.

    The archive, written next to `copy`, is for a model with absolute paths. It keeps six
    significant digits of each number. A URDF file gets a mesh store instead.
    """
    if (robot := read_urdf_document(original)) is not None:
        MeshResolver(original, robot).copy_meshes(copy)
        return copy
    try:
        find_source_files(copy, directory)
        if all(file.is_relative_to(directory) for file in list_model_files(copy)):
            return copy
    except UserError:
        pass
    archive = copy.with_suffix(".mjz")
    with convert_compile_errors():
        mj_spec = mujoco.MjSpec.from_file(str(original))
        mj_spec.encode(str(archive), mj_spec.compile())
    return archive
