"""The position servos of a spec whose joints are observed."""

from typing import NamedTuple

from safe_agent_deploy.core.spec import Spec

_ANGLE_TOLERANCE = 0.02
_RANGE_FRACTION = 0.005


class Servo(NamedTuple):
    """A position actuator, and where its joint is in the observation."""

    actuator_index: int
    position_index: int
    """Index of the joint's position in the observation."""
    gain: float
    """The command that holds the joint at position 1."""
    is_angle: bool
    tolerance: float
    """The smallest displacement that is not sensor noise, in the joint's unit."""


def find_servos(spec: Spec) -> list[Servo]:
    """Return every position servo except grippers, in the order of `spec.actuators`."""
    units = [channel.unit for channel in spec.channels for _ in channel.labels]
    fallback, servos = spec.fallback, []
    for index, actuator in enumerate(spec.actuators):
        position_index, gain = actuator.position_index, actuator.position_gain
        if fallback.kind == "hold":
            position_index, gain = fallback.indices[index], fallback.gains[index]
        elif position_index is None:
            position_index = actuator.anchor
        if position_index is None or not gain or actuator.is_gripper:
            continue
        unit, tolerance = units[position_index], _ANGLE_TOLERANCE
        if unit != "rad":
            tolerance = min(tolerance, _RANGE_FRACTION * (actuator.high - actuator.low) / abs(gain))
        servos.append(Servo(index, position_index, gain, unit.startswith("rad"), tolerance))
    return servos
