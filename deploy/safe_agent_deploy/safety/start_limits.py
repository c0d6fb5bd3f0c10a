"""The origin of the rate limits and the blend for the first command after arming."""

import math

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.reason_codes import Fault, ReasonCode
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.safety.servos import find_servos


class StartLimits:
    """Rebases the first command after arming. `blend_duration` is in seconds."""

    def __init__(self, spec: Spec, blend_duration: float) -> None:
        self._spec, self._blend_duration, self._servos = spec, blend_duration, find_servos(spec)

    def rebase_command(self, command: Floats, observation: Floats) -> Fault | None:
        """Set each servo's value in `command` [A] to its position in `observation` [D].

        Returns a fault if a joint is so far outside its action range that no command within that
        range respects `step`, `max_rate` and the blend.
        """
        fault, period = None, self._spec.period
        for servo in self._servos:
            actuator = self._spec.actuators[servo.actuator_index]
            position = servo.gain * observation.item(servo.position_index)
            if not math.isfinite(position):
                continue
            command[servo.actuator_index] = position
            action_range, duration = actuator.high - actuator.low, self._blend_duration
            blend_rate = action_range / duration if duration else math.inf
            rate = min(actuator.max_rate or math.inf, blend_rate)
            margin = min(actuator.reach or math.inf, rate * period)
            if not actuator.low - margin <= position <= actuator.high + margin:
                detail = (
                    f"{actuator.name} is at {position:g}, outside the policy's range "
                    f"[{actuator.low:g}, {actuator.high:g}]; move it inside before arming"
                )
                fault = fault or Fault(ReasonCode.OUT_OF_RANGE, detail, latches=True)
        return fault
