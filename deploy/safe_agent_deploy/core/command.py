"""The argument and result types of `act`."""

from collections.abc import Mapping
from typing import NamedTuple

from numpy.typing import ArrayLike

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.reason_codes import Source

Observation = ArrayLike | Mapping[str, ArrayLike | Mapping[str, float]]
"""A flat array, or each channel under its name: an array, or each value under its label."""

Costs = Mapping[str, float]
"""The measured cost of the robot's last step, by constraint name."""


class Command(NamedTuple):
    """The result of one control step."""

    action: Floats
    """[A]: finite, within bounds, in the actuators' units and order."""
    source: Source
    reason: str
    """Why the source is not the policy."""
    predicted_costs: dict[str, float]
    """By constraint: the expected discounted future cost if the policy's action were taken."""
