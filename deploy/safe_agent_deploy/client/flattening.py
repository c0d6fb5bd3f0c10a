"""Converting a caller's values to flat float32 arrays, as `gymnasium.spaces.flatten` does.

Malformed values become NaN, and their description is appended to `problems`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.ma  # A lazy import would delay the first `act`.

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import Channel

_FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


def require_valid_structure(channel: Channel) -> None:
    """Check that a channel's structure, which comes from a file or a node, fits its labels."""
    counts = [count for _, count in channel.categories]
    element_count = math.prod(channel.shape)
    if channel.parts:
        for part in channel.parts:
            require_valid_structure(part)
        is_valid = sum(len(part.labels) for part in channel.parts) == len(channel.labels)
    elif counts:
        is_valid = min(counts) > 0 and sum(counts) == len(channel.labels)
        is_valid = is_valid and element_count == len(counts)
    else:
        is_valid = not channel.shape or element_count == len(channel.labels)
    if not is_valid:
        raise UserError(f"the structure of the channel {channel.name!r} does not fit its labels")


def is_structured(channel: Channel) -> bool:
    """Return whether a Gymnasium env gives the channel's values other than as a flat array."""
    return bool(channel.shape or channel.categories or channel.parts)


def flatten_channel(channel: Channel, data: Any, path: str, problems: list[str]) -> Floats:
    """Return the channel's values with shape (len(channel.labels),).

    Args:
        data: A flat array, a mapping from labels to values, or the env's own structure.
        path: The channel's dotted name, for the messages in `problems`.
    """
    if channel.parts and (by_name := _split_parts(channel, data)) is not None:
        missing = (part.name for part in channel.parts if part.name not in by_name)
        problems += [f"the value '{path}.{name}' is missing" for name in missing]
        arrays = [
            flatten_channel(part, by_name.get(part.name, ()), f"{path}.{part.name}", problems)
            for part in channel.parts
        ]
        return np.concatenate(arrays)
    labels, subject = channel.labels, f"the channel {path!r}"
    if isinstance(data, Mapping):
        problems += [f"the value '{path}.{key}' is missing" for key in labels if key not in data]
        data = [data.get(label, math.nan) for label in labels]
    if channel.categories:
        return _encode_one_hot(channel, data, subject, problems)
    return flatten_array(data, (len(labels),), subject, problems, channel.shape)


def flatten_array(
    data: Any, shape: tuple[int], subject: str, problems: list[str], env_shape: tuple[int, ...] = ()
) -> Floats:
    """Return a float32 copy of `data`, which must have the flat `shape` or else `env_shape`."""
    try:
        if type(data) is np.ndarray and data.dtype in _FLOAT_DTYPES and data.shape == shape:
            return data.astype(np.float32)
        values = _convert_array(data, np.float32)
    except Exception:  # Converting runs the caller's own code, which may raise anything.
        problems.append(f"{subject} is not an array of real numbers")
    else:
        if values.shape in (shape, env_shape):
            return values.ravel()
        actual = f"{values.size} values" if values.ndim == 1 else f"the shape {values.shape}"
        alternative = f" or the shape {env_shape}" if env_shape else ""
        problems.append(f"{subject} has {actual}, expected {shape[0]} in a flat array{alternative}")
    return np.full(shape, np.nan, np.float32)


def _split_parts(channel: Channel, data: Any) -> dict[str, Any] | None:
    """Return the value of each of `channel.parts` by name, or None if `data` is flat."""
    names = [part.name for part in channel.parts]
    if isinstance(data, Mapping):
        by_name = {str(key): value for key, value in data.items()}
        is_by_label = by_name.keys() != set(names) and by_name.keys() >= set(channel.labels)
        return None if is_by_label else by_name
    if isinstance(data, tuple | list) and len(data) == len(names):
        return dict(zip(names, data, strict=True))
    return None


def _convert_array(data: Any, dtype: type[np.floating[Any]]) -> Floats:
    """Return a copy with at least one dimension, and NaN for each masked element."""
    values = np.array(data, ndmin=1, copy=None, subok=True)
    return np.asarray(numpy.ma.filled(values.astype(dtype, casting="same_kind"), np.nan))


def _encode_one_hot(channel: Channel, data: Any, subject: str, problems: list[str]) -> Floats:
    """Encode `data`, which has an integer for each of `channel.categories` or is one-hot."""
    size, env_shape = len(channel.labels), channel.shape or (1,)
    try:
        # float32 cannot represent every integer above 2**24.
        integers = _convert_array(data, np.float64)
    except Exception:  # `flatten_array` reports it.
        integers = np.empty(0)
    if integers.shape != env_shape:
        return flatten_array(data, (size,), subject, problems, env_shape)
    one_hot, offset = np.zeros(size, np.float32), 0
    for value, (start, count) in zip(integers.ravel().tolist(), channel.categories, strict=True):
        if value.is_integer() and start <= value < start + count:
            one_hot[offset + int(value) - start] = 1
        elif integers.shape == (size,):
            # Every count is 1, so the one-hot form has the same shape.
            return integers.astype(np.float32)
        else:
            maximum = start + count - 1
            problems.append(
                f"{subject} has {value:g}, expected an integer from {start} to {maximum}"
            )
            one_hot[offset : offset + count] = np.nan
        offset += count
    return one_hot
