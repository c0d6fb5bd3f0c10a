"""The types that terms return."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_sim.common.name_patterns import expand_mapping

ParameterValues = float | Sequence[float] | Mapping[str, float]
TermFunction = Callable[[], Floats]
"""Computes a quantity for every environment from the current state, with shape [num_envs, ...]."""


@dataclass(frozen=True)
class Breach:
    """An indicator cost: 1 where `excess` is positive.

    `excess` returns the signed distance beyond the threshold, [num_envs]. The monitor uses it to
    learn from near misses.
    """

    excess: TermFunction

    def __call__(self) -> Floats:
        return self.compute_cost(self.excess())

    @staticmethod
    def compute_cost(excess: Floats) -> Floats:
        """Return 1 where `excess` is positive. NaN propagates, so it counts as a divergence."""
        return np.asarray(np.heaviside(excess, 0.0), float)


class Observation(NamedTuple):
    """An observation term: `read` returns [num_envs, len(labels)], in `unit`."""

    read: TermFunction
    labels: list[str]
    unit: str = ""
    needs: str = ""
    """What a real robot requires to measure it, in addition to its onboard sensors."""
    recalls: tuple[Sequence[str], int] | None = None
    """For an observation history: the channels and the step count, which is 0 for the last action.
    """
    clip: float | None = None
    """The magnitude at which values are clipped."""
    frame: str = ""
    """The coordinate frame of the values, if they have one."""
    max_range: float | None = None
    """For a range scan, the distance in metres that a ray without a return reads."""
    clock: tuple[float, str] | None = None
    """For a gait clock: the frequency in Hz, and the name of the goal that gates it."""


def broadcast_parameter(
    values: ParameterValues,
    items: int | Sequence[str],
    key: str,
    default: float | Floats | None = None,
) -> Floats:
    """Broadcast the parameter `key` to one value per item.

    Args:
        values: A scalar, a list with one value per item, or a mapping from name pattern to value.
        items: The names of the items. A count suffices if a mapping is not allowed.
        key: The parameter's name, for error messages.
        default: The values of the items that a mapping omits. If None, it must cover all.
    """
    count = items if isinstance(items, int) else len(items)
    if isinstance(values, Mapping):
        if isinstance(items, int):
            raise UserError(f"`{key}` needs one number, or {count} of them; got a mapping")
        with error_context(key):
            by_name = expand_mapping("name", values, items)
        if default is None and (missing := [name for name in items if name not in by_name]):
            raise UserError(f"`{key}` has no value for {', '.join(missing)}")
        defaults = np.broadcast_to(np.array(default, float), count)
        return np.array([by_name.get(*item) for item in zip(items, defaults, strict=True)], float)
    if np.ndim(values) and np.size(values) != count:
        raise UserError(f"`{key}` needs one number, or {count} of them; got {np.size(values)}")
    return np.broadcast_to(np.array(values, float), count)
