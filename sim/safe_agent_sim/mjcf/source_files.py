"""Discovery of the files that a model references, without MuJoCo, which would open any path."""

import hashlib
import itertools
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.mjcf.tokenizer import ARCHIVE_ERRORS, iterate_tags, parse_attributes
from safe_agent_sim.mjcf.urdf_document import read_urdf_document
from safe_agent_sim.mjcf.urdf_meshes import MeshResolver, get_mesh_store

MAX_DOCUMENT_BYTES = 512_000_000
"""The limit on the total size of a model's XML documents and expanded archives."""
MAX_CANDIDATE_PATHS = 250_000

_DIRECTORY_ATTRIBUTES = ("meshdir", "texturedir", "assetdir")
_DOCUMENT_TAGS = ("include", "model")


def find_source_files(model: Path, root: Path | None = None) -> list[Path]:
    """Return `model` and every file that one of its references can resolve to.

    Raises:
        UserError: Before opening any file outside `root`, a resolved path, if it is given.
    """
    return sorted(set(_find_named_files(model.absolute(), root).values()))


def compute_source_digest(model: Path) -> str:
    """Hash the names and contents of a model's files, independently of the MuJoCo release."""
    names, digest = _find_named_files(model.absolute(), None), hashlib.sha256()
    for name in sorted(names):
        with names[name].open("rb") as file:
            digest.update(os.fsencode(name) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def require_inside(path: Path, root: Path) -> None:
    """Raise `UserError` unless `path` resolves to a path inside `root`, itself a resolved path."""
    if not Path(os.path.realpath(path)).is_relative_to(root):
        raise UserError(f"{path} resolves to a path outside {root}")


def _find_named_files(model: Path, root: Path | None) -> dict[str, Path]:
    """Return the source files by relative path, or by reference for a mesh found by a search."""
    if root:
        require_inside(model, root)
    robot = read_urdf_document(model)
    has_mesh_store = robot is not None and get_mesh_store(model).is_dir()
    files = _ReferenceScanner(root, has_mesh_store).scan(model)
    names = {os.path.relpath(path, model.parent): path for path in files}
    meshes = {} if robot is None else MeshResolver(model, robot).find_collision_files()
    for reference, path in meshes.items():
        if root:
            require_inside(path, root)
        if path not in files:
            names[reference] = path
    return names


class _ReferenceScanner:
    """Tries each reference from every directory that MuJoCo might resolve it against."""

    def __init__(self, root: Path | None, has_mesh_store: bool) -> None:
        self._root = root
        # A mesh store replaces the paths in a URDF file's `filename` attributes.
        self._ignored_attribute = "filename" if has_mesh_store else None
        self._remaining_bytes = MAX_DOCUMENT_BYTES
        self._files: set[Path] = set()
        self._scanned: set[str] = set()
        self._document_directories: set[Path] = set()
        self._asset_directories = {""}
        self._references: set[tuple[str, bool]] = set()
        """Each path as written, and whether it names a further document."""

    def scan(self, model: Path) -> list[Path]:
        self._visit(model, is_document=True)
        visited: set[tuple[Path, str, tuple[str, bool]]] = set()
        while True:
            axes = self._document_directories, self._asset_directories, self._references
            count = len(axes[0]) * len(axes[1]) * len(axes[2])
            if count == len(visited):
                return sorted(self._files)
            if count > MAX_CANDIDATE_PATHS:
                raise UserError(f"{model} refers to more than {MAX_CANDIDATE_PATHS:,} paths")
            for candidate in itertools.product(*axes):
                if candidate not in visited:
                    visited.add(candidate)
                    directory, asset_directory, (reference, is_document) = candidate
                    # `strippath` keeps only the last component.
                    for name in {reference, reference.rpartition("/")[2]}:
                        path = directory / asset_directory / name
                        # The two variants differ where `..` follows a symbolic link.
                        for variant in {path, Path(os.path.normpath(path))}:
                            self._visit(variant, is_document)

    def _visit(self, path: Path, is_document: bool) -> None:
        # MuJoCo also opens a path that leads through an archive.
        path = next(filter(os.path.exists, (path, *path.parents)))
        if path.is_dir():
            return
        if self._root:
            require_inside(path, self._root)
        if not path.is_file():
            raise UserError(f"{path} is not a regular file")
        if (normalized := Path(os.path.normpath(path))).is_file():
            self._files.add(normalized)
        if is_document:
            self._document_directories.add(normalized.parent)
            self._document_directories.add(path.parent.resolve())
            if (real_path := os.path.realpath(path)) not in self._scanned:
                self._scanned.add(real_path)
                for content in self._read_documents(path):
                    self._collect_references(content)

    def _read_documents(self, path: Path) -> Iterator[bytes]:
        try:
            self._reserve_bytes(path, path.stat().st_size)
            if path.suffix != ".mjz":
                yield path.read_bytes()
            if zipfile.is_zipfile(path):
                yield from self._read_archive(path)
            elif path.suffix == ".mjz":
                raise zipfile.BadZipFile("not a zip archive")
        except (OSError, *ARCHIVE_ERRORS) as error:
            raise UserError(f"cannot read {path}: {error}") from None

    def _read_archive(self, path: Path) -> Iterator[bytes]:
        with zipfile.ZipFile(path) as archive:
            self._reserve_bytes(path, sum(member.file_size for member in archive.infolist()))
            for member in archive.infolist():
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise zipfile.BadZipFile("unsupported compression method")
                with archive.open(member) as file:
                    content = file.read(member.file_size)
                if content.startswith(b"PK\x03\x04"):
                    raise zipfile.BadZipFile("it contains another archive")
                self._document_directories.add((path / member.filename).parent)
                yield content

    def _reserve_bytes(self, path: Path, size: int) -> None:
        self._remaining_bytes -= size
        if self._remaining_bytes < 0:
            raise UserError(f"{path} expands the model to over {MAX_DOCUMENT_BYTES:,} bytes")

    def _collect_references(self, content: bytes) -> None:
        for tag, _, markup in iterate_tags(content):
            if b"file" not in markup and b"dir" not in markup:
                continue
            for name, value in parse_attributes(markup):
                path = value.replace("\\", "/")  # MuJoCo accepts both separators.
                if name in _DIRECTORY_ATTRIBUTES:
                    self._asset_directories.add(path)
                elif name.startswith("file") and name != self._ignored_attribute:
                    self._references.add((path, tag.lower() in _DOCUMENT_TAGS))
