"""The arming state machine of one robot. It does no I/O, and time is an argument.

disarmed ──arm──▶ armed ──watchdog timeout, disarm──▶ disarmed
any state ──stop──▶ stopped ──reset──▶ disarmed
armed ──a latching fault, too many faults──▶ stopped
"""

import math
from collections.abc import Mapping
from typing import ClassVar, Literal

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.reason_codes import Fault, Source
from safe_agent_deploy.core.spec import Timing
from safe_agent_deploy.safety.recovery_switch import RecoverySwitch

ArmingState = Literal["disarmed", "armed", "stopped"]

FIRST_OBSERVATION_SECONDS = 10.0
"""Arming expires after this, so that a robot that is connected later does not start to move."""
_FAULT_DECAY = 1 / 9
"""Subtracted from the fault score per valid observation, so one fault in ten never latches."""
_MAX_FAULT_BURSTS = 3


class ArmingStateMachine:
    """Tracks the arming state, and selects the source of each command. Times are in seconds."""

    STATE_KEYS: ClassVar = {
        "state": "state",
        "reason": "reason",
        "armings": "arming_count",
        "_lapses_at": "_watchdog_deadline",
        "_faults_in_a_row": "_consecutive_faults",
        "_fault_count": "_fault_score",
        "is_starting": "is_starting",
        "was_driving": "was_in_control",
    }

    def __init__(self, timing: Timing, switch: RecoverySwitch) -> None:
        self._timing = timing
        self.recovery_switch = switch
        self.state: ArmingState = "disarmed"
        self.reason = "not armed yet"
        self.arming_count = 0
        self._watchdog_deadline = -math.inf
        self._consecutive_faults = 0
        self._fault_score = 0.0
        self.is_starting = False
        """Whether neither the policy nor recovery has commanded since the last arming."""
        self.was_in_control = False
        """Whether the policy or recovery commanded on the last observation."""

    def arm(self, now: float) -> None:
        """Enter `armed`. Raises `UserError` while a stop is latched."""
        self.check_watchdog(now)
        if self.state == "stopped":
            raise UserError(f"cannot arm: stopped ({self.reason}); reset first")
        if self.state == "disarmed":
            self.state, self.reason = "armed", ""
            self._watchdog_deadline = now + max(FIRST_OBSERVATION_SECONDS, self._timing.max_silence)
            self._consecutive_faults, self._fault_score, self.is_starting = 0, 0.0, True
            self.arming_count += 1
            self.recovery_switch.restart()

    def disarm(self, reason: str) -> None:
        """Leave `armed`. A latched stop is unaffected."""
        if self.state == "armed":
            self.state, self.reason = "disarmed", reason

    def stop(self, reason: str) -> None:
        """Latch a stop. If one is latched already, it keeps its reason."""
        if self.state != "stopped":
            self.state, self.reason = "stopped", reason

    def reset(self) -> None:
        """Enter `disarmed` from any state."""
        self.state, self.reason = "disarmed", "reset"

    def check_watchdog(self, now: float) -> None:
        """Disarm if the watchdog has expired at `now`."""
        if not now <= self._watchdog_deadline:
            self.disarm("no observation before the watchdog timeout")

    def select_source(
        self, now: float, fault: Fault | None, predicted_costs: Mapping[str, float]
    ) -> tuple[Source, str]:
        """Process one observation. Return the command's source, and a reason unless `policy`."""
        self.check_watchdog(now)
        self.was_in_control = False
        if self.state == "armed":
            self._watchdog_deadline = now + self._timing.max_silence
            if fault is None:
                self._consecutive_faults = 0
                if self._fault_score:
                    self._fault_score = max(self._fault_score - _FAULT_DECAY, 0.0)
                source, reason = self.recovery_switch.select_source(predicted_costs)
                if source != "fallback":
                    self.is_starting, self.was_in_control = False, True
                    return source, reason
            else:
                self._consecutive_faults += 1
                self._fault_score += 1
                reason, max_faults = str(fault), self._timing.max_faults
                if not fault.latches and self._consecutive_faults <= max_faults:
                    if self._fault_score <= _MAX_FAULT_BURSTS * (max_faults + 1):
                        return "fallback", reason
                    reason += " (over one observation in ten is faulty)"
            self.stop(reason)
        # Report faults while disarmed too, so that a wrong I/O mapping shows before arming.
        suffix = f"; {fault}" if fault and self.state == "disarmed" else ""
        return "fallback", f"{self.state}: {self.reason}{suffix}"
