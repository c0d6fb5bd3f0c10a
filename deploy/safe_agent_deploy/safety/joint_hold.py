"""The target that keeps one position-controlled joint where it is.

One reading cannot distinguish two causes of a position error. If an external force moved the joint,
the target must follow, or the servo pulls the joint back. If it sags under load, the target must
stay, or it sags again at every step. So the target tentatively follows a joint that is at rest
elsewhere. If the joint then moves further in that direction it is loaded, and the target reverts.
"""

import math
from enum import Enum, auto

from safe_agent_deploy.safety.servos import Servo

_REST_SECONDS = 0.25
_MIN_REST_STEPS = 4
_JUMP_TOLERANCES = 5
_MAX_BACKOFF = 8


class _Phase(Enum):
    SETTLING = auto()
    """The target is new, so a small displacement is the sag under the joint's load."""
    HOLDING = auto()
    PROBING = auto()
    """The target has followed the joint, and is restored if the joint moves further."""
    RESTORING = auto()
    """The target was restored. If the joint returns, its displacement was due to load."""


class JointHold:
    """Maintains `target` for one servo. Positions are in the joint's unit.

    `max_error` is the position error at which the servo's force saturates.
    """

    def __init__(self, servo: Servo, period: float, max_error: float) -> None:
        self._is_angle, self._tolerance = servo.is_angle, servo.tolerance
        self._jump_threshold = _JUMP_TOLERANCES * servo.tolerance
        self._period, self._max_error = period, max_error
        self._rest_steps = max(math.ceil(_REST_SECONDS / period), _MIN_REST_STEPS)
        self.set_target(math.nan)

    @property
    def position(self) -> float:
        """The median of the last three readings, which ignores a single outlier."""
        return sorted(self._readings)[1]

    @property
    def is_moving(self) -> bool:
        """Whether the joint has moved by half of its tolerance within the rest duration."""
        return self._steps_at_rest < self._rest_steps

    def set_target(self, target: float, sag: float = 0.0) -> None:
        """Restart at `target`. `sag` is the target minus the position at which the joint rests."""
        self.target, self._sag = target, sag
        self._readings = [target - sag] * 3
        self._rest_position, self._steps_at_rest = target - sag, 0
        self._has_jumped, self._backoff = False, 1
        self.is_position_stale = False
        """There has been no reading since a gap in the calls, so `target` is unsafe to command."""
        self._phase = _Phase.SETTLING
        self._probe_origin = self._probe_shift = self._probe_seconds = self._saved_target = 0.0

    def move_to(self, reading: float) -> None:
        """Hold the joint at `reading`, against the load that it is known to carry."""
        self.set_target(reading + self._sag, self._sag)

    def mark_gap(self) -> None:
        """Record a gap in the calls, during which the joint may have been moved."""
        self.is_position_stale = True
        is_probing = self._phase is _Phase.PROBING and self._probe_seconds > self._period
        if is_probing and self._get_response(self.position) <= self._tolerance / 2:
            self._phase = _Phase.HOLDING

    def is_near(self, first: float, second: float) -> bool:
        """Whether a joint can plausibly move between the two positions in one period."""
        return abs(self._subtract(first, second)) <= self._jump_threshold

    def update(
        self, reading: float, elapsed: float, was_reset: bool, is_robot_moving: bool
    ) -> None:
        """Update `target` from a valid `reading`, taken `elapsed` seconds after the last one.

        Unless `is_robot_moving`, a drift that is too slow to count as motion is creep under load.
        """
        if math.isnan(self.target):
            self.set_target(reading)
            return
        has_relocated = self._add_reading(reading, was_reset)
        position = self.position
        if self._phase is _Phase.PROBING and self._check_probe(position, elapsed, has_relocated):
            return
        is_at_rest = self._steps_at_rest >= self._backoff * self._rest_steps
        if has_relocated or (is_at_rest and self._phase is not _Phase.PROBING):
            self._handle_rest(position, has_relocated)
            if self._phase is _Phase.HOLDING and not is_robot_moving:
                self._sag = self._subtract(self.target, position)
        # The force saturates at max_error, so this clamp does not weaken a loaded joint.
        if abs(error := self._subtract(self.target, position)) > self._max_error:
            self.target = position + math.copysign(self._max_error, error)

    def _add_reading(self, reading: float, was_reset: bool) -> bool:
        """Return whether the joint is now elsewhere, with no observed motion.

        That holds after a gap in the calls, or after a jump that a reset or `reading` confirms.
        """
        _, earlier, last = self._readings
        change = abs(self._subtract(reading, last))
        was_steady = abs(self._subtract(last, earlier)) <= self._tolerance / 2
        is_confirmed = self._has_jumped and change <= self._tolerance / 2
        self._has_jumped = was_steady and change > self._jump_threshold
        was_moved_in_gap = self.is_position_stale and change > self._tolerance
        is_unobserved = was_moved_in_gap or (was_reset and self._has_jumped)
        self.is_position_stale = False
        self._readings = [reading] * 3 if is_unobserved else [earlier, last, reading]
        self._steps_at_rest += 1
        if abs(self._subtract(self.position, self._rest_position)) > self._tolerance / 2:
            self._rest_position, self._steps_at_rest = self.position, 0
        return is_unobserved or is_confirmed

    def _handle_rest(self, position: float, has_relocated: bool) -> None:
        sag = self._subtract(self.target, position)
        displacement = self._sag - sag
        if self._phase is _Phase.RESTORING:
            is_load = -self._tolerance <= self._get_response(position) <= self._tolerance / 4
        else:
            is_new = self._phase is _Phase.SETTLING and not has_relocated
            is_load = is_new and abs(displacement) <= self._jump_threshold
        if is_load:
            self._sag, self._phase = sag, _Phase.HOLDING
        elif abs(displacement) > self._tolerance:
            self._saved_target, self.target = self.target, position + self._sag
            self._probe_origin, self._probe_shift = position, displacement
            self._probe_seconds, self._phase = 0.0, _Phase.PROBING
        elif self._phase is _Phase.RESTORING:
            self._phase = _Phase.HOLDING

    def _check_probe(self, position: float, elapsed: float, has_relocated: bool) -> bool:
        """Restore the target if the joint has responded to its shift, and return whether so."""
        response = self._get_response(position)
        is_too_far = has_relocated and response > 2 * abs(self._probe_shift)
        # A loaded joint moves by the whole shift, and one in a compliant hand by much less.
        if response > abs(self._probe_shift) / 2 and not is_too_far:
            self.target, self._phase = self._saved_target, _Phase.RESTORING
            self._steps_at_rest, self._has_jumped = 0, False
            # A slow servo can appear to be at rest while it moves, so double the next wait.
            self._backoff = min(2 * self._backoff, _MAX_BACKOFF)
            return True
        self._probe_seconds += min(elapsed, self._period) if elapsed > 0 else 0
        # A slow servo takes longer to start its response to a small shift, and to complete any.
        scale = max(self._jump_threshold / abs(self._probe_shift), 1)
        scale = _JUMP_TOLERANCES if response > self._tolerance / 2 else scale
        if self._probe_seconds > scale * self._rest_steps * self._period:
            self._phase, self._backoff = _Phase.HOLDING, 1
        return False

    def _get_response(self, position: float) -> float:
        """Return the joint's displacement in the direction of the probe's shift."""
        return self._subtract(position, self._probe_origin) * math.copysign(1, self._probe_shift)

    def _subtract(self, first: float, second: float) -> float:
        """Return `first − second`, in [−π, π) for an angle, since a driver may wrap it."""
        difference = first - second
        return (difference + math.pi) % math.tau - math.pi if self._is_angle else difference
