"""A safe PyYAML loader for YAML 1.2 that rejects duplicate keys and bounds alias expansion."""

import re
from collections.abc import Hashable
from typing import Any, ClassVar

import yaml

from safe_agent_deploy.core.errors import UserError, quote_value

MAX_VALUES = 100_000
MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 20
MAX_INTEGER_DIGITS = 1000

_TAG = "tag:yaml.org,2002:"
_BLANK_TAG = "!blank"
_WHITESPACE = "\0 \t\r\n\x85\u2028\u2029"
_SEPARATORS = _WHITESPACE + ",[]{}"
_YAML_1_2_SCALARS = {
    "bool": re.compile("true|True|TRUE|false|False|FALSE"),
    "int": re.compile(r"[-+]?(0b[01_]+|0o[0-7_]+|0x[0-9a-fA-F_]+)|[-+0-9][0-9_]*(?<![-+])"),
    "float": re.compile(
        r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?([eE][-+]?[0-9]+)?|\.[0-9_]+([eE][-+][0-9]+)?"
        r"|\.(inf|Inf|INF))|\.(nan|NaN|NAN)"
    ),
}


class Blank(dict[str, Any]):
    """An omitted value, as in `key:`. Unlike `null`, it is valid only as an empty mapping."""


def load_yaml(text: bytes | str) -> Any:
    """Parse one document. Aliased values are shared, and each omitted value is a `Blank`."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"line {line_number}: {error.problem!s:.300}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"not readable as YAML in UTF-8: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise UserError(f"nested more than {MAX_DEPTH} deep") from None


class ScalarResolver(yaml.resolver.Resolver):
    """Types plain scalars as YAML 1.2 does: `1e-3` is a float, `010` is 10 and `no` is a string."""

    yaml_version: tuple[int, int] | None = None

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Return the tag of a node of class `kind`. `implicit[0]` is true for a plain scalar."""
        tag: str = super().resolve(kind, value, implicit)
        if kind is not yaml.ScalarNode or not implicit[0]:
            return tag
        if self.yaml_version == (1, 1):  # Selected by a `%YAML 1.1` directive.
            if value in ("y", "Y", "n", "N"):
                return _TAG + "bool"
            if tag != _TAG + "str" or _YAML_1_2_SCALARS["int"].fullmatch(value):
                return tag
        for name, pattern in _YAML_1_2_SCALARS.items():
            if pattern.fullmatch(value):
                return _TAG + name
        return _TAG + "str" if tag.removeprefix(_TAG) in _YAML_1_2_SCALARS else tag


class _Scanner(yaml.SafeLoader):
    """The syntax that YAML 1.2 adds: any anchor name, and `?`, `:` and tabs in flow context."""

    _in_plain_scalar = False

    def peek(self, index: int = 0) -> str:
        character: str = super().peek(index)
        # `scan_plain` uses `peek` only to find the scalar's end, which `?` must not be.
        return "x" if character == "?" and self._in_plain_scalar else character

    def scan_plain(self) -> Any:
        self._in_plain_scalar = True
        token = super().scan_plain()
        self._in_plain_scalar = False
        return token

    def check_plain(self) -> bool:
        return self.peek() == ":" or super().check_plain()

    def check_value(self) -> bool:
        if self.flow_level:
            return self.flow_level in self.possible_simple_keys or self.peek(1) in _SEPARATORS
        return self.peek(1) in _WHITESPACE

    def scan_to_next_token(self) -> None:
        while True:
            super().scan_to_next_token()
            if self.peek() != "\t":
                return
            if not self.flow_level:
                mark = self.get_mark()
                raise yaml.MarkedYAMLError(problem="found a tab; use spaces", problem_mark=mark)
            self.forward()

    def scan_anchor(self, token_class: Any) -> Any:
        start_mark, length = self.get_mark(), 1
        while self.peek(length) not in _SEPARATORS:
            length += 1
        if length == 1:
            return super().scan_anchor(token_class)  # type: ignore[no-untyped-call]
        name = self.prefix(length)[1:]
        self.forward(length)
        return token_class(name, start_mark, self.get_mark())


class _Loader(_Scanner, ScalarResolver):
    bool_values: ClassVar = yaml.SafeLoader.bool_values | {"y": True, "n": False}

    def __init__(self, text: bytes | str) -> None:
        super().__init__(text)
        self._value_count = self._character_count = 0
        self._expanded_sizes: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        """Count each alias at its expanded size, before any merge or copy expands it."""
        event = self.peek_event()  # type: ignore[no-untyped-call]
        is_alias = isinstance(event, yaml.AliasEvent)
        if not is_alias:
            self.anchors.pop(event.anchor, None)  # An anchor may be redefined.
        value_start, character_start = self._value_count, self._character_count
        node = super().compose_node(parent, index)
        assert node is not None
        if is_alias:
            if node not in self._expanded_sizes:
                raise _make_error(event, "an alias refers to a value that contains it")
            self._add_size(event, *self._expanded_sizes[node])
            return node
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._add_size(event, int(not is_key), len(node.value) if is_scalar else 0)
        if event.anchor is not None:
            self._expanded_sizes[node] = (
                self._value_count - value_start + is_key,
                self._character_count - character_start,
            )
        if isinstance(node, yaml.MappingNode):
            self._require_unique_keys(node)
        elif node.tag == _TAG + "null" and not (node.value or event.tag or is_key):
            node.tag = _BLANK_TAG
        return node

    def _add_size(self, event: yaml.Event, value_count: int, character_count: int) -> None:
        self._value_count += value_count
        self._character_count += character_count
        if self._value_count > MAX_VALUES:
            raise _make_error(event, f"more than {MAX_VALUES:,} values with aliases expanded")
        if self._character_count > MAX_CHARACTERS:
            limit = f"{MAX_CHARACTERS:,} characters"
            raise _make_error(event, f"more than {limit} with aliases expanded")

    def _require_unique_keys(self, node: yaml.MappingNode) -> None:
        """Keys collide if they are equal as values (1 and 1.0) or as strings (1 and '1')."""
        seen_keys: set[object] = set()
        for key_node, _ in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise _make_error(key_node, "a key must be a scalar")
            is_special = key_node.tag in (_TAG + "merge", _TAG + "value")
            key = key_node.value if is_special else self.construct_object(key_node, deep=True)
            if not isinstance(key, Hashable):
                raise _make_error(key_node, "a key must be a scalar")
            if key in seen_keys or str(key) in seen_keys:
                raise _make_error(key_node, f"found duplicate key {quote_value(key_node.value)}")
            seen_keys |= {key, str(key)}

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError):
            # PyYAML's scalar constructors assume that the text matches the tag.
            value = quote_value(node.value) if isinstance(node, yaml.ScalarNode) else "the value"
            raise _make_error(
                node, f"{value} is not a valid {node.tag.removeprefix(_TAG)}"
            ) from None

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        digits = self.construct_scalar(node).replace("_", "")
        if len(digits) > MAX_INTEGER_DIGITS:
            raise _make_error(node, f"an integer has more than {MAX_INTEGER_DIGITS:,} digits")
        if self.yaml_version == (1, 1):
            return self.construct_yaml_int(node)
        return int(digits, 0 if digits.lstrip("+-").startswith(("0b", "0o", "0x")) else 10)

    def construct_ordered_mapping(self, node: yaml.SequenceNode) -> Any:
        pairs = [pair for item in node.value for pair in item.value]
        mapping = yaml.MappingNode(_TAG + "map", pairs)
        self._require_unique_keys(mapping)
        return self.construct_mapping(mapping, deep=True)


_Loader.add_constructor(_TAG + "int", _Loader.construct_integer)
_Loader.add_constructor(_TAG + "omap", _Loader.construct_ordered_mapping)
_Loader.add_constructor(_BLANK_TAG, lambda loader, node: Blank())


def _make_error(source: yaml.Node | yaml.Event, problem: str) -> yaml.MarkedYAMLError:
    mark: Any = source.start_mark
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
