"""An upper bound on what an MJCF file expands to, computed before MuJoCo parses it.

MuJoCo expands `replicate`, `attach` and `flexcomp`, and allocates generated assets, while it
parses, so a file of a few hundred bytes can exhaust memory before there is a spec to inspect.
"""

import math
import posixpath
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.mjcf.tokenizer import ARCHIVE_ERRORS, iterate_tags, parse_attributes

MAX_ELEMENT_COUNT = 100_000
MAX_DATA_BYTES = 2**30
MAX_ARENA_BYTES = 2**34
MAX_XML_BYTES = 2**27
MAX_ELEMENT_DEPTH = 1000
MAX_FILE_DEPTH = 50

_REFERENCING_SECTIONS = {"actuator", "sensor", "tendon", "equality", "contact", "deformable"}
_CHUNK_BYTES = 2**20
_NUMBER_BYTES = 8
_MESH_VERTEX_BYTES = 1024
"""Includes the vertex's share of faces, normals, bounding volumes and the convex hull."""

type _Attributes = dict[str, str]
type _File = Path | zipfile.Path


@dataclass
class _Size:
    element_count: float = 0
    data_bytes: float = 0

    def add(self, other: "_Size", copy_count: float = 1) -> None:
        self.element_count += copy_count * other.element_count
        self.data_bytes += copy_count * other.data_bytes
        if self.element_count > MAX_ELEMENT_COUNT:
            raise UserError(
                f"the model expands to more than {MAX_ELEMENT_COUNT:,} elements; "
                "reduce the counts of replicate, attach or flexcomp"
            )
        _check_data_bytes(self.data_bytes)


@dataclass
class _Element:
    tag: str
    attributes: _Attributes
    size: _Size = field(default_factory=_Size)
    """The size of one copy, including its descendants."""
    references: list[str] = field(default_factory=list)
    name_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By tag and name, how often each named element occurs in one copy."""

    def add_copies(self, other: "_Element") -> None:
        copy_count = int(_get_product(other.attributes, "count")) if other.tag == "replicate" else 1
        self.size.add(other.size, copy_count)
        for key, count in other.name_counts.items():
            self.name_counts[key] += copy_count * count


def check_model_size(path: Path) -> None:
    """Raise UserError if the model at `path`, with its includes and attachments, is too large."""
    try:
        _SizeEstimator().estimate_model(path, 0)
    except OSError as error:
        raise UserError(f"cannot read the model: {error}") from None


class _SizeEstimator:
    def __init__(self) -> None:
        self._models: dict[str, tuple[str, _Size]] = {}
        self._tag_count = 0

    def estimate_model(self, file: _File, depth: int) -> tuple[str, _Size]:
        """Return the model's name and expanded size."""
        if str(file) not in self._models:
            is_archive = isinstance(file, Path) and file.suffix.lower() in (".mjz", ".zip")
            estimate = self._estimate_archive if is_archive else self._estimate_xml
            self._models[str(file)] = estimate(file, depth)
        return self._models[str(file)]

    def _estimate_archive(self, file: _File, depth: int) -> tuple[str, _Size]:
        stem = file.stem
        try:
            with zipfile.ZipFile(str(file)) as archive:
                _check_data_bytes(sum(member.file_size for member in archive.infolist()))
                for name in ("model.xml", f"{stem}.xml", f"{stem}/{stem}.xml", f"{stem}/model.xml"):
                    if name in archive.namelist():
                        return self._estimate_xml(zipfile.Path(archive, name), depth)
        except ARCHIVE_ERRORS as error:
            raise UserError(f"cannot read the archive: {error}") from None
        raise UserError(f"the archive contains neither model.xml nor {stem}.xml")

    def _estimate_xml(self, file: _File, depth: int) -> tuple[str, _Size]:
        tags = list(self._read_tags(file, file, depth))
        model_name, stack = "", [_Element("", {})]
        # MuJoCo parses each child model first, wherever it is declared, even if it is unused.
        child_models: dict[str, _Size] = {}
        for tag, attributes, source in tags:
            if tag == "model" and attributes and "file" in attributes:
                for child in _resolve_file(attributes["file"], file, source):
                    child_name, size = self.estimate_model(child, depth + 1)
                    child_models.setdefault(attributes.get("name") or child_name, _Size()).add(size)
        subtrees: dict[tuple[str, str], _Element] = {}
        referrers: list[_Element] = []
        dimensions: Counter[str] = Counter()
        for tag, attributes, _ in tags:
            parent = stack[-1]
            if attributes is None:
                if len(stack) > 1:
                    stack.pop()
                    stack[-1].add_copies(parent)
                    if stack[-1].tag in _REFERENCING_SECTIONS:
                        referrers.append(parent)
                    elif len(stack) > 2 and stack[-2].tag in _REFERENCING_SECTIONS:
                        stack[-1].references += parent.references
                continue
            element = _Element(tag, attributes)
            element.references = [value for key, value in attributes.items() if key != "name"]
            element.size.add(_estimate_element(tag, attributes))
            stack.append(element)
            if len(stack) > MAX_ELEMENT_DEPTH:
                raise UserError(f"elements are nested more than {MAX_ELEMENT_DEPTH:,} deep")
            name = attributes.get("name", "")
            if name:
                element.name_counts[tag, name] = 1
            if tag == "mujoco":
                model_name = model_name or attributes.get("model", "MuJoCo Model")
            elif tag in ("body", "frame"):
                subtrees[tag, name] = element
            elif tag == "size":
                _check_arena_bytes(attributes.get("memory", ""))
                dimensions |= Counter(
                    {key: int(_get_product(attributes, key)) for key in attributes}
                )
            elif tag == "attach" and attributes.get("model"):
                element.size.add(child_models.get(attributes["model"], _Size()))
            elif tag == "attach":
                kind = "body" if "body" in attributes else "frame"
                subtree = subtrees.get((kind, attributes.get(kind, "")))
                is_closed = subtree is not None and all(subtree is not other for other in stack)
                # An ancestor, or a subtree named by an expansion, is at most all that precedes.
                for source_element in [subtree] if subtree and is_closed else stack[:-1]:
                    element.add_copies(source_element)
        total = stack[0].size
        for size in child_models.values():
            total.add(size)
        # An actuator, a sensor or the like is copied with each copy of the element that it names.
        copy_counts: dict[str, int] = {}
        for (_, name), count in stack[0].name_counts.items():
            copy_counts[name] = max(copy_counts.get(name, 1), count)
        for referrer in referrers:
            copy_count = max((copy_counts.get(name, 1) for name in referrer.references), default=1)
            total.add(referrer.size, copy_count - 1)
        # Each keyframe and each user parameter has up to one value for every element.
        width = sum(size for key, size in dimensions.items() if key.startswith(("nkey", "nuser_")))
        value_count = width * total.element_count + dimensions["nuserdata"]
        total.add(_Size(dimensions["nkey"], _NUMBER_BYTES * value_count))
        return model_name, total

    def _read_tags(
        self, file: _File, model_file: _File, depth: int
    ) -> Iterator[tuple[str, _Attributes | None, _File]]:
        """Yield start tags with attributes and end tags with None, with includes inlined."""
        if depth > MAX_FILE_DEPTH:
            raise UserError(
                f"{file.name}: includes and attached models are circular, "
                f"or nested more than {MAX_FILE_DEPTH} deep"
            )
        # The root element of an included file is dropped.
        level, top_level = 0, int(file is not model_file)
        for tag, is_end_tag, markup in iterate_tags(read_xml(file)):
            if not is_end_tag:
                self._tag_count += 1
                _Size().add(_Size(self._tag_count))
                attributes = dict(parse_attributes(markup))
                if tag == "include" and "file" in attributes:
                    for included in _resolve_file(attributes["file"], model_file, file):
                        yield from self._read_tags(included, model_file, depth + 1)
                if level >= top_level:
                    yield tag, attributes, file
                level += 1
            if is_end_tag or markup.endswith(b"/"):
                level -= 1
                if level >= top_level:
                    yield tag, None, file


def read_xml(file: _File) -> bytes:
    """Return the content of `file`, or raise `UserError` if it exceeds `MAX_XML_BYTES`."""
    content = bytearray()
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            content += chunk
            if len(content) > MAX_XML_BYTES:
                raise UserError(f"{file.name} exceeds {MAX_XML_BYTES >> 20} MiB of XML")
    return bytes(content)


def _resolve_file(name: str, model_file: _File, source: _File) -> list[_File]:
    """Return every match of `name` relative to the main file or the including file."""
    name = name.replace("\\", "/")
    candidates: list[_File] = []
    for base in (model_file, source):
        if isinstance(base, Path):
            candidates.append(Path(posixpath.normpath(base.parent / name)))
        else:
            member = posixpath.normpath(posixpath.join(posixpath.dirname(base.at), name))
            candidates.append(zipfile.Path(base.root, member))
    files = {str(file): file for file in candidates if file.is_file()}
    if not files:
        raise UserError(f"there is no file {name!r}, which {source.name} refers to")
    return list(files.values())


def _estimate_element(tag: str, attributes: _Attributes) -> _Size:
    """Return the size of an element, excluding its children."""
    size = _Size(1, sum(map(len, attributes.values())))
    size.data_bytes += _NUMBER_BYTES * _get_product(attributes, "nsample")
    if tag == "flexcomp":
        # Each point becomes a body with three joints.
        size.element_count += 4 * (
            _get_product(attributes, "count") + _get_product(attributes, "cellcount")
        )
    elif tag == "texture" and "builtin" in attributes:
        width = _get_product(attributes, "width")
        is_flat = attributes.get("type") == "2d"
        height = _get_product(attributes, "height") if is_flat else 6 * width
        size.data_bytes += width * height * max(_get_product(attributes, "nchannel"), 3)
    elif tag == "hfield":
        size.data_bytes += _NUMBER_BYTES * _get_product(attributes, "nrow", "ncol")
    elif tag == "mesh" and "builtin" in attributes:
        first, second, *_ = [*_parse_numbers(attributes.get("params", "")), 1, 1]
        columns = {"supersphere": first, "supertorus": first, "wedge": second, "plate": second}
        size.data_bytes += _MESH_VERTEX_BYTES * first * columns.get(attributes["builtin"], 2)
    elif tag in ("numeric", "user", "contact"):
        size.data_bytes += _NUMBER_BYTES * _get_product(attributes, "size", "dim", "num")
    return size


def _get_product(attributes: _Attributes, *keys: str) -> float:
    """Return the product of every number in the attributes `keys`, clamped to 1e18."""
    numbers = [number for key in keys for number in _parse_numbers(attributes.get(key, ""))]
    return min(math.prod(numbers), 1e18)


def _parse_numbers(text: str) -> list[float]:
    """Parse numbers, clamped to at least 1. MuJoCo reports the tokens that are not numbers."""
    numbers = []
    for token in text.split():
        try:
            number = float.fromhex(token) if "x" in token.lower() else float(token)
        except (ValueError, OverflowError):
            number = 1
        numbers.append(number if number > 1 else 1)
    return numbers


def _check_data_bytes(byte_count: float) -> None:
    if byte_count > MAX_DATA_BYTES:
        raise UserError(
            f"the model expands to more than {MAX_DATA_BYTES >> 30} GiB of data; reduce its "
            "textures, height fields, generated meshes, buffers or archive members"
        )


def _check_arena_bytes(memory: str) -> None:
    match = re.fullmatch(r"\+?(\d+)([KMGTPE]?)", memory.strip().upper())
    if match and float(match[1]) * 1024 ** " KMGTPE".index(match[2] or " ") > MAX_ARENA_BYTES:
        raise UserError(f"the model's <size memory> exceeds {MAX_ARENA_BYTES >> 30} GiB")
