"""Errors caused by user input, and helpers that format their messages."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_MESSAGE_LENGTH = 4000
_MAX_VALUE_LENGTH = 200
_REPR = reprlib.Repr(maxlevel=3, maxlist=12, maxtuple=12, maxdict=8, maxstring=120, maxother=120)


class UserError(Exception):
    """Bad input. The command line prints the message alone and exits with status 2."""

    def __str__(self) -> str:
        return truncate_text(super().__str__(), MAX_MESSAGE_LENGTH)


class NodeError(UserError):
    """The node did not respond to a request, or rejected it."""


class NoValidPositionError(UserError):
    """A `hold` fallback has not read a valid position yet, so there is no safe command."""


def truncate_text(text: str, max_length: int = _MAX_VALUE_LENGTH) -> str:
    """Return `text`, with its middle replaced by an ellipsis if it exceeds `max_length`."""
    if len(text) <= max_length:
        return text
    end_length = (max_length - 3) // 2
    return f"{text[:end_length]}...{text[-end_length:]}"


def quote_value(value: object) -> str:
    """Return a `repr` of bounded length, for user input in an error message."""
    return truncate_text(_REPR.repr(value))


@contextmanager
def error_context(location: object) -> Iterator[None]:
    """Prefix the message of any `UserError` raised inside with `location`, a path or a key."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{location}: {error}" if location else str(error)) from None


def make_unknown_name_error(category: str, name: object, choices: Iterable[str]) -> UserError:
    """Return an error for a `name` not in `choices`, with the closest match and all choices."""
    valid_names = list(choices)
    folded = {choice.casefold(): choice for choice in valid_names}
    matches = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    hint = f" (did you mean {folded[matches[0]]!r}?)" if matches else ""
    return UserError(
        f"unknown {category} {quote_value(name)}{hint}; valid: {', '.join(valid_names) or 'none'}"
    )
