"""Rejection of overrides in which one value would silently replace another."""

from collections.abc import Iterator, Mapping
from typing import Any

from safe_agent_deploy.core.errors import UserError


def require_distinct_keys(*layers: Mapping[str, Any], replaces_sections: bool = False) -> None:
    """Raise `UserError` if `layers` set a key twice, as `a.b: 1` and `a: {b: 2}` do.

    Args:
        layers: Mappings from dotted keys to values, in order of application.
        replaces_sections: Whether a mapping replaces its whole section, as in a task's overrides.
            It must then also precede the keys inside that section.
    """
    seen_keys: dict[str, None] = {}
    for key, value in (item for layer in layers for item in layer.items()):
        for leaf in seen_keys if replaces_sections else ():
            if leaf.startswith(f"{key}."):
                raise UserError(f"{leaf} is set, and then replaced by the value of {key}")
        for leaf in _iterate_leaves(key, value):
            if leaf in seen_keys:
                raise UserError(f"{leaf} is set twice")
            seen_keys[leaf] = None


def _iterate_leaves(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and value:
        for name, item in value.items():
            yield from _iterate_leaves(f"{key}.{name}", item)
    else:
        yield key
