"""Serialization of a document with comments as readable, editable YAML."""

import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import yaml
from numpy.typing import ArrayLike

from safe_agent_deploy.core.config_io import Document, copy_as_builtins
from safe_agent_deploy.core.yaml_loader import ScalarResolver

_LINE_WIDTH = 100


class Commented(NamedTuple):
    """A value with a comment above it. With `is_disabled`, the entry itself is commented out."""

    value: Any
    comment: str = ""
    is_disabled: bool = False


def mark_check(value: Any, comment: str) -> Commented:
    """Mark `value` as an estimate that the user must confirm."""
    return Commented(value, f"CHECK {comment}")


def unwrap_comment(entry: Any) -> Any:
    """Return the value of `entry`, which may be `Commented`."""
    return entry.value if isinstance(entry, Commented) else entry


def round_sig(values: ArrayLike, digits: int = 2) -> Any:
    """Round to `digits` significant figures. Returns a scalar if all values are then equal."""
    rounded = [float(f"{value:.{digits}g}") for value in np.ravel(values)]
    return rounded[0] if len(set(rounded)) == 1 else rounded


def round_fixed(values: ArrayLike) -> Any:
    """Round to three decimal places, as plain floats without negative zero."""
    return (np.round(np.asarray(values, float), 3) + 0.0).tolist()


def format_document(heading: str, document: Document) -> str:
    """Return `document` as YAML, with `heading` as its leading comment."""
    lines = [*_format_comment(heading, 0), ""]
    for key, value in document.items():
        section = list(_format_entry(key, value, 0))
        is_block = any(line.startswith(" ") for line in section) or len(section) > 2
        lines += [""] * (is_block and lines[-1] != "") + section + [""] * is_block
    return "\n".join(lines).rstrip() + "\n"


def _format_entry(key: str, entry: Any, depth: int) -> Iterator[str]:
    value, comment, is_disabled = entry if isinstance(entry, Commented) else Commented(entry)
    if isinstance(value, dict) and not value:
        return
    indent, name = "  " * depth, _format_flow(key)
    if isinstance(value, dict) and (
        (depth == 0 and "term" not in value)
        or _has_comments(value)
        or len(f"{indent}{name}: {_format_flow(value)}") > _LINE_WIDTH
    ):
        lines = [f"{indent}{name}:"]
        lines += [line for item in value.items() for line in _format_entry(*item, depth + 1)]
    elif isinstance(value, list) and len(f"{indent}{name}: {_format_flow(value)}") > _LINE_WIDTH:
        lines = [f"{indent}{name}:", *_wrap_list(value, f"{indent}  ")]
    else:
        lines = [f"{indent}{name}: {_format_flow(value)}"]
    yield from _format_comment(comment, depth)
    yield from (f"{indent}# {line.removeprefix(indent)}" if is_disabled else line for line in lines)


def _wrap_list(items: list[Any], indent: str) -> list[str]:
    first, *rest = (_format_flow([item])[1:-1] for item in items)
    lines = [f"{indent}[{first}"]
    for item in rest:
        if len(f"{lines[-1]}, {item}]") > _LINE_WIDTH:
            lines[-1:] = [f"{lines[-1]},", f"{indent} {item}"]
        else:
            lines[-1] += f", {item}"
    return [*lines[:-1], f"{lines[-1]}]"]


def _has_comments(value: Any) -> bool:
    has_nested = isinstance(value, dict) and any(map(_has_comments, value.values()))
    return has_nested or isinstance(value, Commented)


def _format_comment(comment: str, depth: int) -> list[str]:
    prefix = "  " * depth + "# "
    return textwrap.wrap(comment, _LINE_WIDTH, initial_indent=prefix, subsequent_indent=prefix)


def _format_flow(value: Any) -> str:
    """Format `value` on one line, quoting the strings that would parse as another type."""
    text: str = yaml.dump(
        copy_as_builtins(value),
        Dumper=_Dumper,
        default_flow_style=True,
        width=2**30,
        allow_unicode=True,
        sort_keys=False,
    )
    return text.partition("\n")[0]


class _Dumper(yaml.SafeDumper, ScalarResolver):
    def represent_scalar(self, tag: Any, value: Any, style: Any = None) -> Any:
        if tag.endswith(":float") and value.endswith(".0"):
            tag, value = "tag:yaml.org,2002:int", value.removesuffix(".0")
        # Only the double-quoted style can escape a line break.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')
