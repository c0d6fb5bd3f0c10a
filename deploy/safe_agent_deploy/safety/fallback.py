"""The declared command for a robot while neither the policy nor recovery may command."""

import math

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import NoValidPositionError
from safe_agent_deploy.core.reason_codes import Fault, ReasonCode, parse_reason
from safe_agent_deploy.core.spec import FallbackSpec, Spec
from safe_agent_deploy.safety.guards import Guards
from safe_agent_deploy.safety.joint_hold import JointHold
from safe_agent_deploy.safety.servos import find_servos

_GAP_SECONDS, _GAP_PERIODS = 0.5, 5
"""After a longer time between two calls, the robot may have been moved unobserved."""
ALL_ZERO_FAULT = Fault(
    ReasonCode.IMPLAUSIBLE, "every joint position is exactly 0, as from a driver without data"
)


def compute_fallback_actions(spec: FallbackSpec, guards: Guards, observations: Floats) -> Floats:
    """Return the stateless fallback [..., A] for `observations` [..., D], within the action bounds.

    An action that depends on an implausible reading is NaN.
    """
    if not spec.indices:
        return guards.clip_actions(
            np.full((*observations.shape[:-1], len(spec.rest)), spec.rest, "f4")
        )
    gains = np.array(spec.gains, np.float32)
    readings = guards.mask_implausible(observations)[..., spec.indices]
    return guards.clip_actions(
        np.where(gains == 0, np.array(spec.rest, np.float32), readings * gains)
    )


class Fallback:
    """One robot's fallback. For `hold`, it maintains each joint's target."""

    def __init__(self, spec: Spec, guards: Guards) -> None:
        self._spec, self._guards = spec, guards
        self._default_action = guards.clip_actions(np.array(spec.fallback.rest, np.float32))
        is_hold = spec.fallback.kind == "hold"
        self._servos = find_servos(spec) if is_hold else []
        self._position_indices = [servo.position_index for servo in self._servos]
        self._joints = []
        for servo in self._servos:
            max_error = spec.actuators[servo.actuator_index].max_error or math.inf
            self._joints.append(JointHold(servo, spec.period, max_error / abs(servo.gain)))
        self._is_home_zero = not any(
            self._default_action[servo.actuator_index] for servo in self._servos
        )
        self._is_gripper = np.array(
            [is_hold and actuator.is_gripper for actuator in spec.actuators]
        )
        self._gripper_action = np.full_like(self._default_action, np.nan)
        self._max_call_gap = max(_GAP_SECONDS, _GAP_PERIODS * spec.period)
        self._policy_step: tuple[Floats, Floats] | None = None
        """The observation and action of the last step, unless the fallback commanded it."""
        self._frozen_values: Floats | None = None
        """Readings that stay invalid until they change, and NaN for the others."""
        self._outliers = [math.nan] * len(self._joints)
        """By joint, the reading that jumped as a fault ended the policy's control."""
        self._was_reset = self._was_moved = False

    def record_policy_step(self, observation: Floats, action: Floats) -> None:
        """Record that the policy commanded `action` at `observation`. Neither array is copied."""
        self._policy_step = observation, action
        self._was_reset = self._was_moved = False

    def reset(self) -> None:
        """After an operator's reset, follow a joint that was moved without waiting for rest."""
        self._was_reset = True

    def hold_anew(self) -> None:
        """Hold the next valid position unconditionally: the caller knows that the robot moved."""
        self._was_reset = self._was_moved = True

    def is_uninitialized(self, observation: Floats, is_starting: bool) -> bool:
        """Whether every held position is exactly 0, and nothing shows that the robot is there.

        `is_starting` means that the robot was just armed, which confirms a home pose of zeros.
        """
        indices = self._position_indices
        if not indices or observation.item(indices[0]) or observation[indices].any():
            return False
        if self._was_moved or (is_starting and self._is_home_zero):
            return False
        last_positions = [joint.position for joint in self._joints]
        if self._policy_step:
            last_positions = self._policy_step[0][indices].tolist()
        return not all(map(JointHold.is_near, self._joints, last_positions, [0.0] * len(indices)))

    def fill_missing(self, action: Floats) -> Floats:
        """Replace NaN in `action` with `rest`, for internal state and never as a command."""
        return np.where(np.isnan(action), self._default_action, action)

    def compute_resting_action(self, observation: Floats, age: float) -> Floats:
        """Return a finite fallback action [A] for `observation` [D], without changing any state."""
        action = compute_fallback_actions(self._spec.fallback, self._guards, observation)
        action = action if self._guards.is_fresh(age) else self._default_action
        grip = self._policy_step[1] if self._policy_step else self._gripper_action
        return self.fill_missing(np.where(self._is_gripper & ~np.isnan(grip), grip, action))

    def compute_action(
        self, observation: Floats, age: float, elapsed: float = 0.0, reason: str = ""
    ) -> Floats:
        """Compute one step's fallback command.

        Args:
            observation: [D].
            age: Seconds since the sensors were read.
            elapsed: Seconds since the last command.
            reason: The command's reason. Only its code identifies an unfamiliar or a frozen
                observation, and a client receives it as text.

        Returns:
            The action [A], with NaN for a held joint that has had no valid position yet, or none
            since a gap in the calls.
        """
        code = parse_reason(reason).code
        readings = self._mask_invalid(observation, age, code)
        action = compute_fallback_actions(self._spec.fallback, self._guards, readings)
        if self._spec.fallback.kind != "hold":
            self._policy_step = None
            return self.fill_missing(action)

        positions = readings[self._position_indices].tolist()
        is_gap = elapsed > self._max_call_gap and code is not ReasonCode.FROZEN
        if self._policy_step:
            faults = self._guards.find_observation_faults(observation[None], age)
            is_faulty = code is ReasonCode.UNFAMILIAR or bool(faults)
            self._start_hold(*self._policy_step, positions, is_faulty and not is_gap)
            for joint, position in zip(self._joints, positions, strict=True):
                joint.is_position_stale = is_gap and math.isnan(position)
        else:
            self._update_targets(positions, elapsed, is_gap)
        self._gripper_action = np.where(
            np.isnan(self._gripper_action), action, self._gripper_action
        )
        action = np.where(self._is_gripper, self._gripper_action, action)
        # Not clipped: the action range bounds the policy, and the joint may be outside it.
        for servo, joint in zip(self._servos, self._joints, strict=True):
            target = math.nan if joint.is_position_stale else joint.target
            action[servo.actuator_index] = servo.gain * target
        return action

    def _mask_invalid(self, observation: Floats, age: float, code: ReasonCode | None) -> Floats:
        """Return `observation` with NaN for each stale, implausible, frozen or missing value."""
        if self._policy_step:
            unchanged = np.where(observation == self._policy_step[0], observation, np.nan)
            self._frozen_values = unchanged if code is ReasonCode.FROZEN else None
        if not self._guards.is_fresh(age) or self.is_uninitialized(observation, False):
            return np.full_like(observation, np.nan)
        readings = self._guards.mask_implausible(observation)
        if (frozen := self._frozen_values) is not None and not self._was_moved:
            frozen[(readings != frozen) & ~np.isnan(readings)] = np.nan
            readings[readings == frozen] = np.nan
        return readings

    def _start_hold(
        self, observation: Floats, action: Floats, positions: list[float], is_faulty: bool
    ) -> None:
        """Start to hold. `observation` and `action` are those of the policy's last step."""
        self._policy_step, self._gripper_action = None, action
        for index, (servo, joint) in enumerate(zip(self._servos, self._joints, strict=True)):
            position, last = positions[index], observation.item(servo.position_index)
            # A jump that comes with a fault may be a glitch, and holding it would move the joint.
            is_outlier = is_faulty and not (self._was_reset or joint.is_near(position, last))
            self._outliers[index] = position if is_outlier else math.nan
            if self._frozen_values is not None and math.isnan(position):
                # The joint has moved to the last command while its reading was frozen.
                position = action.item(servo.actuator_index) / servo.gain
            elif is_outlier or math.isnan(position):
                position = last
            joint.set_target(position)
        self._clear_requests(positions)

    def _update_targets(self, positions: list[float], elapsed: float, is_gap: bool) -> None:
        is_robot_moving = any(joint.is_moving for joint in self._joints)
        for index, (joint, position) in enumerate(zip(self._joints, positions, strict=True)):
            if is_gap:
                joint.mark_gap()
                self._outliers[index] = math.nan
            is_outlier = joint.is_near(position, self._outliers[index]) and not self._was_reset
            if math.isnan(position) or is_outlier:
                continue
            self._outliers[index] = math.nan
            if self._was_moved:
                joint.move_to(position)
            else:
                joint.update(position, elapsed, self._was_reset, is_robot_moving)
        self._clear_requests(positions)

    def _clear_requests(self, positions: list[float]) -> None:
        if not any(map(math.isnan, positions)):
            if self._was_moved:
                self._frozen_values = None
            self._was_reset = self._was_moved = False


def require_position(spec: Spec, action: Floats, reason: str) -> None:
    """Raise `NoValidPositionError` if the fallback's `action` lacks a value."""
    if (missing := np.isnan(action)).any():
        names = ", ".join(spec.actuators[index].name for index in np.flatnonzero(missing))
        raise NoValidPositionError(
            f"no safe command: `hold` has no valid position for {names} ({reason}); "
            "send nothing to the actuators, and call act again with a valid observation"
        )
