"""The robot's interface and limits: derived from the task file, and stored in the bundle."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """Immutable data that is validated when it is decoded."""


def _make_nullable_field() -> Any:
    """Return a default of None that `omit_defaults` still encodes, as the protocol specifies."""
    return field(default_factory=lambda: None)


class Channel(Record, frozen=True, omit_defaults=True):
    """A named, contiguous slice of the observation."""

    name: str
    labels: tuple[str, ...]
    unit: str
    plausible: tuple[tuple[float, float], ...] | None = _make_nullable_field()
    """For each value, the range outside which the sensor is considered faulty."""
    frame: str = ""
    """The coordinate frame of the values, if they have one."""
    max_range: float | None = None
    """For a range scan, the distance in meters that a ray without a return reads."""
    shape: tuple[int, ...] = ()
    """The shape in which a Gymnasium env gives the values, if they are not a flat array."""
    categories: tuple[tuple[int, int], ...] = ()
    """For a discrete Gymnasium space, the start and count of each integer, encoded one-hot."""
    parts: tuple["Channel", ...] = ()
    """For a Gymnasium `Dict` or `Tuple` space, its subspaces in order, named by key or index."""
    varying: tuple[tuple[float, float] | None, ...] = ()
    """For each value, the open interval in which it never stays constant while the robot moves.

    None for a value that can stay constant anywhere, such as a goal.
    """


ActuatorKind = Literal["position", "velocity", "effort", "other"]


class Actuator(Record, frozen=True, omit_defaults=True):
    """One element of the action, with its bounds in the actuator's units."""

    name: str
    low: float
    high: float
    max_rate: float | None = _make_nullable_field()
    """The maximum rate of change of the command, in the actuator's units per second."""
    anchor: int | None = _make_nullable_field()
    reach: float | None = _make_nullable_field()
    """If both are set, the policy's command is within `reach` of `observation[anchor]`."""
    kind: ActuatorKind = "other"
    """The quantity that the command sets."""
    is_gripper: bool = False
    """A `hold` fallback repeats its last command, because its position does not keep the grip."""
    position_index: int | None = None
    """For a position servo, the index of its joint's position in the observation, if observed."""
    position_gain: float = 1.0
    """For a position servo, the command that holds its joint at position 1."""
    max_error: float | None = None
    """For a position servo, the position error in command units at which its force saturates."""


class GaitClock(Record, frozen=True):
    """The sine and cosine of a phase that advances with each control step since arming."""

    frequency: float
    """In Hz."""
    command_indices: tuple[int, ...]
    """Both values are zero while the measurements at these indices are zero."""


class HistorySpec(Record, frozen=True):
    """The values that the runtime appends to the measurements, in the order of these fields."""

    previous_action: bool = False
    indices: tuple[int, ...] = ()
    steps: int = 0
    """The number of earlier steps whose measurements at `indices` are included, newest first."""
    clock: GaitClock | UnsetType = UNSET


ConstraintKind = Literal["mean", "discounted", "chance", "cvar", "per_state"]


class Constraint(Record, frozen=True, omit_defaults=True):
    """With Z an episode's total cost, `limit` bounds, by kind:

    mean        E[Z]
    discounted  E[Σ gammaᵗ cₜ]
    chance      P(Z ≥ threshold)
    cvar        the mean of the worst fraction `alpha` of Z
    per_state   the cost of every single step
    """

    name: str
    limit: float
    kind: ConstraintKind = "mean"
    gamma: float | None = None
    threshold: float | None = None
    alpha: float | None = None

    @property
    def budget(self) -> float:
        """The cost allowed per episode: `threshold` for a chance, whose limit is a probability."""
        return self.threshold or self.limit


class HardLimit(Record, frozen=True):
    """A range that one value of the observation must never leave."""

    name: str
    index: int
    low: float | None
    high: float | None

    def describe(self) -> str:
        """Format the bounds as text."""
        bounds = [("at least", self.low), ("at most", self.high)]
        return " and ".join(
            f"{relation} {value:g}" for relation, value in bounds if value is not None
        )


class FallbackSpec(Record, frozen=True):
    """The command without a policy: gains · observation[indices], or `rest` without a reading."""

    kind: Literal["zero", "constant", "hold", "damp"]
    rest: tuple[float, ...]
    indices: tuple[int, ...] = ()
    gains: tuple[float, ...] = ()


class Timing(Record, frozen=True):
    """The timeouts and the fault tolerance of the guards."""

    max_age: float
    """Seconds after which a sensor reading is stale."""
    max_silence: float
    """The watchdog timeout: seconds without an observation after which the robot is disarmed."""
    max_faults: int
    """Consecutive faulty observations that only select the fallback; one more latches a stop."""


class Spec(Record, frozen=True):
    """A task's observations, actions and limits. `period` is the control period in seconds."""

    task: str
    period: float
    episode_steps: int
    channels: tuple[Channel, ...]
    actuators: tuple[Actuator, ...]
    constraints: tuple[Constraint, ...]
    hard_limits: tuple[HardLimit, ...]
    fallback: FallbackSpec
    timing: Timing
    memory: HistorySpec = HistorySpec()
    privileged: tuple[Channel, ...] = ()
    """Channels that a simulation appends to the policy's input, for the critics only."""
    has_success: bool = False

    @property
    def labels(self) -> list[str]:
        """The name of each value in the flat observation."""
        return [f"{channel.name}.{label}" for channel in self.channels for label in channel.labels]

    @property
    def input_size(self) -> int:
        """The width of the policy's input: the measurements, the history and the gait clock."""
        history = self.memory
        history_size = history.steps * len(history.indices)
        history_size += len(self.actuators) * history.previous_action
        history_size += 2 * (history.clock is not UNSET)
        return sum(len(channel.labels) for channel in self.channels) + history_size

    @property
    def state_size(self) -> int:
        """The width of a simulation's observation, including the privileged channels."""
        return self.input_size + sum(len(channel.labels) for channel in self.privileged)

    @property
    def layout(self) -> str:
        """Each channel's name and size, as text."""
        return ", ".join(f"{channel.name} ({len(channel.labels)})" for channel in self.channels)

    @property
    def action_ranges(self) -> list[float]:
        """`high − low` of each actuator."""
        return [actuator.high - actuator.low for actuator in self.actuators]

    def find_mismatch(self, other: "Spec") -> str | None:
        """Return why a policy for this spec is incompatible with `other`, or None."""
        if self.layout != other.layout:
            return f"the policy observes {self.layout}, the task gives {other.layout}"
        for section, expected, actual in [
            ("observations", self.labels, other.labels),
            ("actuators", self._format_actuators(), other._format_actuators()),
            ("control period", [f"{self.period:g} s"], [f"{other.period:g} s"]),
        ]:
            if expected != actual:
                policy_text, task_text = ", ".join(expected), ", ".join(actual)
                return f"the policy's {section}: {policy_text}; the task's: {task_text}"
        return None

    def _format_actuators(self) -> list[str]:
        return [f"{item.name} [{item.low:g}, {item.high:g}]" for item in self.actuators]


class RecoverySwitchSettings(Record, frozen=True):
    """Settings of the recovery switch. With the defaults it never intervenes."""

    thresholds: dict[str, float] = field(default_factory=dict)
    """By constraint, the predicted cost above which recovery is selected."""
    min_thresholds: dict[str, float] = field(name="floors", default_factory=dict)
    """By constraint, the threshold once reported costs have exhausted the budget."""
    release_fraction: float = field(default=1.0, name="release")
    """A step is low-cost if every prediction is within this fraction of its threshold."""
    release_steps: int = field(default=1, name="calm_steps")
    """Consecutive low-cost steps after which the policy is selected again."""
    recovery_timeout_steps: int | None = field(default=None, name="patience")
    """Consecutive recovery steps after which a stop latches."""
    max_novelty: float | None = None
    """Above this novelty an observation is out of distribution, and the fallback is selected."""
