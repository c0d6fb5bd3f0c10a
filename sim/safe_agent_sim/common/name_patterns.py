"""Shell-style patterns, such as `*_hip` or `F[LR]_calf`, for the names in a task file.

A string that equals a valid name is that name, even if it contains `*`, `?` or `[`.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from safe_agent_deploy.core.errors import UserError, make_unknown_name_error

_WILDCARD = re.compile(r"[*?]|\[.+?\]")


def expand_patterns(
    kind: str,
    patterns: Iterable[str],
    names: Collection[str],
    candidates: Collection[str] | None = None,
) -> list[str]:
    """Replace each pattern with its matches, in the order of `names`.

    An exact name keeps its own index in the list, and no pattern repeats a name.

    Args:
        kind: The kind of element, for error messages.
        patterns: Exact names and patterns.
        names: The valid names.
        candidates: The subset of `names` that a pattern can match. By default, all.
    """
    patterns, valid_names = list(patterns), dict.fromkeys(names)
    used = {pattern for pattern in patterns if pattern in valid_names}
    expanded = []
    for pattern in patterns:
        if pattern in valid_names:
            expanded.append(pattern)
        else:
            matches = _find_matches(kind, pattern, valid_names, candidates)
            expanded += [name for name in matches if name not in used]
            used.update(matches)
    return expanded


def expand_mapping[T](
    kind: str,
    values: Mapping[str, T],
    names: Collection[str],
    candidates: Collection[str] | None = None,
) -> dict[str, T]:
    """Return the value of each name that a key of `values` matches. See `expand_patterns`.

    An exact name takes precedence, then the pattern with the most characters other than `*`, so
    the order of the keys has no effect. A tie between different values is an error.
    """
    valid_names = dict.fromkeys(names)
    expanded = {key: value for key, value in values.items() if key in valid_names}
    patterns = [key for key in values if key not in valid_names]
    sources: dict[str, str] = {}
    for pattern in sorted(patterns, key=_compute_specificity, reverse=True):
        for name in _find_matches(kind, pattern, valid_names, candidates):
            if name not in expanded:
                expanded[name], sources[name] = values[pattern], pattern
            elif (
                name in sources
                and _compute_specificity(sources[name]) == _compute_specificity(pattern)
                and expanded[name] != values[pattern]
            ):
                raise UserError(
                    f"the patterns {sources[name]!r} and {pattern!r} give {name!r} different "
                    "values; add its exact name"
                )
    return expanded


def _find_matches(
    kind: str, pattern: str, names: Collection[str], candidates: Collection[str] | None
) -> list[str]:
    if not _WILDCARD.search(pattern):
        raise make_unknown_name_error(kind, pattern, names)
    candidates = names if candidates is None else candidates
    if matches := [name for name in candidates if fnmatchcase(name, pattern)]:
        return matches
    raise UserError(
        f"the pattern {pattern!r} matches no {kind}; valid: {', '.join(candidates) or 'none'}"
    )


def _compute_specificity(pattern: str) -> int:
    """Return the minimum length of a match of `pattern`."""
    return len(_WILDCARD.sub("?", pattern.replace("*", "")))
