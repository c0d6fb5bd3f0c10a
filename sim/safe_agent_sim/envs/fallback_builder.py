"""Validation of a task's fallback against its actuators, and the spec that results."""

from collections.abc import Container, Mapping

from msgspec import UNSET
from msgspec.structs import replace

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import FallbackSpec
from safe_agent_sim.common.name_patterns import expand_mapping, expand_patterns
from safe_agent_sim.common.schema import FallbackConfig, TaskConfig
from safe_agent_sim.model.actuators import ActuatorInfo
from safe_agent_sim.model.builder import RobotModel
from safe_agent_sim.model.grippers import find_gripper_actuators

_REQUIRED_KEYS = {
    "zero": [],
    "constant": ["values"],
    "hold": ["channel"],
    "damp": ["channel", "gain"],
}
_CHANNEL_TERMS = {"hold": "joint_position", "damp": "joint_velocity"}
_USE_CONSTANT = "use the kind 'constant', with a safe command for each actuator under `values`"


def select_grippers(fallback: FallbackConfig, robot: RobotModel) -> set[str]:
    """Return the actuator names in `fallback.grippers`, or the detected ones if it is unset."""
    if fallback.grippers is UNSET:
        detected = find_gripper_actuators(robot.model, robot.home)
        return {name for name, actuator in robot.actuators.items() if actuator.actuator in detected}
    return set(expand_patterns("actuator", fallback.grippers, robot.actuators))


def build_fallback(
    config: TaskConfig,
    actuators: Mapping[str, ActuatorInfo],
    indices: Mapping[str, int],
    grippers: Container[str],
) -> FallbackSpec:
    """Validate `safety.fallback` and return its spec.

    Args:
        config: The task config.
        actuators: The robot's actuators by name, in action order.
        indices: Observation index of each label of the fallback's channel.
        grippers: Names of the actuators that are grippers.

    Raises:
        UserError: If the fallback's kind is unsafe or undefined for an actuator.
    """
    fallback = config.safety.fallback
    _validate_keys(fallback)
    fallback = replace(fallback, values=expand_mapping("actuator", fallback.values, actuators))
    if fallback.channel is None:
        commands = tuple(_get_constant_command(fallback, *item) for item in actuators.items())
        return FallbackSpec(fallback.kind, commands)

    if config.observations[fallback.channel]["term"] != (term := _CHANNEL_TERMS[fallback.kind]):
        raise UserError(f"the kind {fallback.kind!r} needs a channel of the term {term}")
    if fallback.kind == "damp":
        rows = [
            _build_damp_row(fallback, name, actuator, indices)
            for name, actuator in actuators.items()
        ]
    elif all(
        actuator.law.kind == "velocity" and name not in grippers
        for name, actuator in actuators.items()
    ):
        raise UserError(
            "'hold' needs position actuators; "
            "velocity actuators stop on a command of zero; use the kind 'zero'"
        )
    else:
        rows = [
            _build_hold_row(fallback, name, actuator, indices, name in grippers)
            for name, actuator in actuators.items()
        ]
    commands, reading_indices, gains = zip(*rows, strict=True)
    # An actuator with gain 0 ignores its reading, but the spec needs a valid index for it.
    default_index = next((index for index in reading_indices if index is not None), 0)
    reading_indices = tuple(default_index if index is None else index for index in reading_indices)
    return FallbackSpec(fallback.kind, commands, reading_indices, gains)


def _suggest_fallback(actuator: ActuatorInfo) -> str:
    return "use 'hold'" if actuator.position_gains else _USE_CONSTANT


def _validate_zero_command(name: str, actuator: ActuatorInfo) -> None:
    """Raise unless a command of zero is known to apply no force that starts a motion."""
    if actuator.law.kind == "position":
        raise UserError(
            f"'zero' would move the position actuator {name!r} to zero; "
            + _suggest_fallback(actuator)
        )
    if actuator.law.kind == "unknown":
        raise UserError(
            f"the control of actuator {name!r} is not a position, velocity or effort, so a "
            f"command of zero may move the robot; {_USE_CONSTANT}"
        )


def _validate_keys(fallback: FallbackConfig) -> None:
    required = _REQUIRED_KEYS[fallback.kind]
    checked = ("channel", "gain") if fallback.kind == "hold" else ("values", "channel", "gain")
    if [key for key in checked if getattr(fallback, key)] != required:
        keys = " and ".join(f"`{key}`" for key in required) or "no other key"
        raise UserError(f"the kind {fallback.kind!r} takes {keys}")


def _get_constant_command(fallback: FallbackConfig, name: str, actuator: ActuatorInfo) -> float:
    if fallback.kind == "zero":
        _validate_zero_command(name, actuator)
    if fallback.kind == "constant" and name not in fallback.values:
        raise UserError(f"`values` lacks the actuator {name!r}")
    value = fallback.values.get(name, 0.0)
    if not actuator.low <= value <= actuator.high:
        raise UserError(
            f"{value:g} is outside the range of {name!r}, [{actuator.low:g}, {actuator.high:g}]"
        )
    return value


def _build_hold_row(
    fallback: FallbackConfig,
    name: str,
    actuator: ActuatorInfo,
    indices: Mapping[str, int],
    is_gripper: bool,
) -> tuple[float, int | None, float]:
    """Return the command without a reading, the reading's index, and the gain on it."""
    if name in fallback.values and not is_gripper:
        raise UserError(
            f"the kind 'hold' takes `values` only for grippers, and {name!r} is not in `grippers`"
        )
    # A velocity servo stops on a command of zero, whatever the reading.
    if name in fallback.values or actuator.law.kind == "velocity":
        return (
            _get_constant_command(fallback, name, actuator),
            indices.get(str(actuator.joint)),
            0.0,
        )
    gains = actuator.position_gains
    if is_gripper and not gains.keys() & indices.keys():
        raise UserError(
            f"the command of gripper {name!r} cannot be derived from the channel "
            f"{fallback.channel!r}; give its initial command under `values`"
        )
    if actuator.law.kind != "position":
        raise UserError(
            f"'hold' needs position actuators, and {name!r} is not one; "
            f"list it under `grippers` if it is a gripper, or {_USE_CONSTANT}"
        )
    if not gains:
        raise UserError(
            f"the command that holds actuator {name!r} is not proportional to the position of "
            f"one joint; {_USE_CONSTANT}"
        )
    joint = _find_observed_joint(fallback, name, actuator, indices)
    home_command = actuator.law.compute_holding_control(actuator.home_length)
    return min(max(home_command, actuator.low), actuator.high), indices[joint], gains[joint]


def _build_damp_row(
    fallback: FallbackConfig, name: str, actuator: ActuatorInfo, indices: Mapping[str, int]
) -> tuple[float, int | None, float]:
    assert fallback.gain is not None
    if actuator.law.kind != "effort" or not actuator.gain:
        raise UserError(
            f"'damp' needs motors, and {name!r} is not one; {_suggest_fallback(actuator)}"
        )
    joint = _find_observed_joint(fallback, name, actuator, indices)
    # The joint's torque is length ratio · gain · command.
    gain = -fallback.gain / (actuator.length_ratios[joint] * actuator.gain)
    return _get_constant_command(fallback, name, actuator), indices[joint], gain


def _find_observed_joint(
    fallback: FallbackConfig, name: str, actuator: ActuatorInfo, indices: Container[str]
) -> str:
    for joint in actuator.length_ratios:
        if joint in indices:
            return joint
    raise UserError(f"the channel {fallback.channel!r} lacks the joint of actuator {name!r}")
