"""Reads hand-written YAML into typed records, with errors that name the key."""

import codecs
import math
import os
import re
import types
import typing
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from safe_agent_deploy.core.errors import (
    UserError,
    error_context,
    make_unknown_name_error,
    quote_value,
    truncate_text,
)
from safe_agent_deploy.core.yaml_loader import MAX_DEPTH, MAX_VALUES, Blank, load_yaml

MAX_BYTES = 256_000

_UNICODE_SPACE = re.compile(
    r"""(?<![^\s\[{,])("(\\.|[^"\\\n])*"|'[^'\n]*'|#.*)"""  # Skips quotes and comments.
    r"|(?P<space>[\xa0\u2000-\u200b\u202f\u3000])"
)

Document = dict[str, Any]


def read_document(path: Path) -> Document:
    """Parse a YAML file. Pass the result to `convert`, which validates its `Blank` values."""
    with error_context(path):
        try:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UserError(error.strerror) from None
        if len(text) > MAX_BYTES:
            raise UserError(f"the file is larger than {MAX_BYTES:,} bytes")
        document = _parse_yaml(text)
        if not isinstance(document, dict) or isinstance(document, Blank):
            raise UserError("expected lines of `key: value`")
        return document


def parse_assignments(assignments: Iterable[str]) -> Document:
    """Parse `dotted.key=value` pairs into values by dotted key. Each value is YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        with error_context(f"--set {truncate_text(assignment)}"):
            if not (key and equals):
                raise UserError("expected key=value")
            overrides[key.strip()] = _parse_yaml(value) if value.strip() else Blank()
            _reject_blanks(overrides[key.strip()])
    return overrides


def merge_overrides(document: Document, overrides: Mapping[str, Any]) -> Document:
    """Return a copy of `document` with each dotted key of `overrides` set."""
    result: Document = copy_as_builtins(document)
    for key, value in overrides.items():
        *parents, leaf = key.split(".")
        section = result
        for parent in parents:
            if isinstance(section.get(parent), Blank | None):
                section[parent] = {}
            section = section[parent]
            if not isinstance(section, dict):
                raise UserError(f"cannot set {key}: {parent} holds a value, not keys")
        section[leaf] = copy_as_builtins(value)
    return result


def flatten_document(document: Document, prefix: str = "", keep_empty: bool = False) -> Document:
    """Return the leaves of `document` by dotted key. `keep_empty` keeps empty sections too."""
    leaves: Document = {}
    for key, value in document.items():
        if isinstance(value, dict) and (value or not keep_empty):
            leaves |= flatten_document(value, f"{prefix}{key}.", keep_empty)
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves


def convert[T](data: Any, target_type: type[T], key: str = "") -> T:
    """Validate `data` and convert it to `target_type`.

    Sections are traversed here because msgspec's errors omit their keys.

    Raises:
        UserError: With the dotted key of the invalid value, relative to the prefix `key`.
    """
    origin, arguments = typing.get_origin(target_type), typing.get_args(target_type)
    is_union = origin in (types.UnionType, typing.Union)
    if isinstance(data, Blank) and _is_section(arguments[0] if is_union else target_type):
        data = None
    if is_union and _is_record(arguments[0]) and data is not None:
        return convert(data, arguments[0], key)  # type: ignore[no-any-return]
    if not _is_section(target_type):
        with error_context(key):
            return _convert_value(data, target_type)

    section = {} if data is None else data
    with error_context(key):
        if not isinstance(section, dict):
            raise UserError(f"expected keys and values, got {quote_value(data)}")
        field_types = (
            dict.fromkeys(section, arguments[1])
            if origin is dict
            else _get_field_types(section, target_type)
        )
    values = {
        str(name): convert(value, field_types[name], f"{key}.{name}" if key else name)
        for name, value in section.items()
    }
    if origin is dict:
        return typing.cast(T, values)
    fields = msgspec.structs.fields(typing.cast(type[msgspec.Struct], target_type))
    names = {field.encode_name: field.name for field in fields}
    return target_type(**{names[name]: value for name, value in values.items()})


def _is_section(target_type: Any) -> bool:
    return _is_record(target_type) or typing.get_origin(target_type) is dict


def _is_record(target_type: Any) -> bool:
    return isinstance(target_type, type) and issubclass(target_type, msgspec.Struct)


def _get_field_types(section: Document, target_type: Any) -> dict[str, Any]:
    fields = msgspec.structs.fields(target_type)
    field_types = {field.encode_name: field.type for field in fields}
    for name in section:
        if name not in field_types:
            raise make_unknown_name_error("key", name, field_types)
    for field in fields:
        if field.required and field.encode_name not in section:
            raise UserError(f"the key {field.encode_name!r} is missing")
    return field_types


def _reject_blanks(value: Any) -> None:
    """An omitted value must not select the default, which can change a term's meaning."""
    if isinstance(value, Blank):
        raise UserError(
            "the value is blank (is a space missing after a colon?); "
            "write a value, or null for none"
        )
    if isinstance(value, dict):
        for key, item in value.items():
            with error_context(key):
                _reject_blanks(item)
    elif isinstance(value, list):
        for item in value:
            _reject_blanks(item)


def _convert_value[T](value: Any, target_type: type[T]) -> T:
    if isinstance(value, Blank) and typing.get_origin(target_type) is not typing.Literal:
        _convert_value(None, target_type)  # Names the type, if it is not optional.
    _reject_blanks(value)
    if typing.get_origin(target_type) is typing.Literal and str(value) not in map(
        str, typing.get_args(target_type)
    ):
        raise make_unknown_name_error("value", value, map(str, typing.get_args(target_type)))
    if target_type is not Any and not _is_finite(value):
        raise UserError(f"expected a finite number, got {quote_value(value)}")
    # YAML reads 1e6 as a float, and counts are often written that way.
    is_integer = isinstance(value, float) and value.is_integer()
    try:
        return msgspec.convert(int(value) if is_integer else value, target_type)
    except msgspec.ValidationError as error:
        expected = str(error).partition(", got")[0].replace("`", "").replace("Expected", "expected")
        blank_hint = "nothing (is a space missing after a colon?)"
        actual = blank_hint if value is None else quote_value(value)
        raise UserError(f"{expected}, got {actual}") from None


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return _is_finite(list(value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_finite, value))
    return not isinstance(value, float) or math.isfinite(value)


def _reject_unicode_spaces(text: bytes | str) -> None:
    """Unicode spaces occur in text pasted from web pages, and YAML parses them as letters."""
    if isinstance(text, bytes):
        is_utf16 = text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = text.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    for match in _UNICODE_SPACE.finditer(text):
        if space := match["space"]:
            line = 1 + text.count("\n", 0, match.start())
            character = f"U+{ord(space):04X} {unicodedata.name(space)}"
            raise UserError(
                f"line {line}: it contains a {character}; type an ordinary space instead"
            )


def _parse_yaml(text: bytes | str) -> Any:
    _reject_unicode_spaces(text)
    return copy_as_builtins(load_yaml(text))


def copy_as_builtins(document: Any) -> Any:
    """Return a deep copy of bounded size and depth, with YAML aliases expanded.

    Paths and numpy values, which the Python API accepts, are converted to built-in types.
    """
    remaining = MAX_VALUES

    def copy_value(value: Any, depth: int) -> Any:
        nonlocal remaining
        remaining -= 1
        if depth > MAX_DEPTH:
            raise UserError(f"nested more than {MAX_DEPTH} deep")
        if remaining < 0:
            raise UserError(f"holds more than {MAX_VALUES:,} values")
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Blank):
            return Blank()
        if isinstance(value, Mapping):
            return {str(key): copy_value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy_value(item, depth + 1) for item in value]
        return value

    return copy_value(document, 0)
