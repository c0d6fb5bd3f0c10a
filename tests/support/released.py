"""Helpers for the tests of the released files in tests/data/v1."""

import msgspec
import pytest

from support.helpers import DATA

RELEASED = DATA / "v1"


class Exchange(msgspec.Struct):
    request: bytes
    reply: bytes | None
    time: float = 0.0


def read_exchanges(name):
    return msgspec.json.decode((RELEASED / name).read_bytes(), type=list[Exchange])


def assert_contains(actual, expected, path="the root"):
    """`actual` has every key and value of `expected`. It may have further keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} lacks {key}"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5), path
    else:
        assert actual == expected, path
