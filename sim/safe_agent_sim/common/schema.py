"""The schema of a task file. Field names are the file's keys; see docs/tasks.md."""

import math
import re
from typing import Annotated, Any, Literal, get_args

from msgspec import UNSET, Meta, UnsetType, field

from safe_agent_deploy.core.config_io import Document, flatten_document
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import ConstraintKind, Record

Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0, le=1e100)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TermConfig = dict[str, Any]
"""`term: NAME` and the keyword arguments of that function in `terms/`."""
Point = tuple[float, float, float]
Delay = Annotated[int, Meta(ge=0, le=100)]
Factor = Annotated[float, Meta(gt=0, le=1000)]
# Lists, because msgspec 0.23 crashes on a union of a bounded number and a tuple.
DelayRange = Delay | list[Delay]
FactorRange = Factor | list[Factor]
"""A constant, or a [low, high] range that is sampled for each episode."""
_MIN_ABS, _MAX_ABS = 1e-100, 1e12
_INVALID_CHARACTER = re.compile(r"[\0\ud800-\udfff]")


class PhysicsConfig(Record, frozen=True):
    """Overrides of the MJCF file's options."""

    timestep: Positive | None = None
    integrator: Literal["euler", "rk4", "implicit", "implicitfast"] | None = None
    floor: float | None = None
    """The height in m of a ground plane to add."""
    floating_base: bool | UnsetType = UNSET
    """Add the free joint `root` to the robot's root body."""
    exclude_false_contacts: bool | UnsetType = UNSET
    """Ignore contacts between links whose collision shapes overlap by design."""
    armature: Positive | UnsetType = UNSET
    """The reflected rotor inertia in kg·m² of each hinge joint for which the model gives none."""
    gravity_compensation: bool = False
    lagged: bool = False
    """Read positions of bodies and sensors one substep late, as Gymnasium's environments do."""
    locked_joints: dict[str, float] | UnsetType = UNSET
    """Hinges and slides to make rigid, with their positions in rad or m."""
    frictionless: list[str] | UnsetType = UNSET
    """Geoms whose contacts have no friction."""


class SiteConfig(Record, frozen=True):
    """A site to add to `body`, at the offset `at` in m in that body's frame."""

    body: str
    at: Point = (0.0, 0.0, 0.0)


class ZoneConfig(Record, frozen=True):
    """An axis-aligned box from `low` to `high`, or a sphere, in m in the world frame."""

    low: Point | None = None
    high: Point | None = None
    centre: Point | None = None
    radius: Positive | None = None


class ShellConfig(Record, frozen=True):
    """Ranges of spherical coordinates about `centre`, in m and rad. The azimuth is about +z."""

    centre: Point
    radius: tuple[NonNegative, NonNegative] = (0.0, _MAX_ABS)
    azimuth: tuple[float, float] = (-math.pi, math.pi)
    elevation: tuple[float, float] = (-math.pi / 2, math.pi / 2)


class GoalConfig(Record, frozen=True):
    """A vector sampled uniformly from [`low`, `high`], and resampled every `every` seconds."""

    low: Annotated[list[float], Meta(min_length=1, max_length=64)]
    high: list[float]
    labels: list[str] | None = None
    every: Positive | None = None
    shell: ShellConfig | UnsetType | None = UNSET
    outside: list[str] = field(default_factory=list)
    clearance: NonNegative = 0.0
    standing: Probability | UnsetType = UNSET
    """The probability that a sample is all zeros."""
    axis_zero: Probability | UnsetType = UNSET
    """The probability that each value of another sample is zero. One value always remains."""


class PushConfig(Record, frozen=True):
    """A random horizontal force in N on `body`. `every` and `duration` are in seconds."""

    body: str
    force: NonNegative
    every: Positive
    duration: Positive = 0.1


class CenterOfMassConfig(Record, frozen=True):
    """A shift of the center of mass of `body` by up to `offset` m along each of its axes."""

    body: str
    offset: NonNegative | list[NonNegative]


class PayloadConfig(Record, frozen=True):
    """A point mass in kg at the center of mass of `body`: a constant, or a [low, high] range."""

    body: str
    mass: float | list[float]


class RandomizationConfig(Record, frozen=True):
    """Domain randomization: scale factors, sensor noise, and delays in control steps."""

    mass: FactorRange = 1.0
    friction: FactorRange = 1.0
    damping: FactorRange = 1.0
    gains: FactorRange = 1.0
    noise: dict[str, NonNegative] = field(default_factory=dict)
    action_delay: DelayRange = 0
    sensor_delay: DelayRange = 0
    pushes: PushConfig | None = None
    armature: FactorRange | UnsetType = UNSET
    centre_of_mass: CenterOfMassConfig | UnsetType | None = UNSET
    payload: PayloadConfig | UnsetType | None = UNSET
    encoder_offset: NonNegative | dict[str, NonNegative] | UnsetType = UNSET


class ConstraintConfig(Record, frozen=True):
    """A cost term, and the limit on the statistic of it that `kind` selects."""

    limit: NonNegative
    cost: TermConfig
    kind: ConstraintKind = "mean"
    gamma: Annotated[float, Meta(gt=0, lt=1)] | None = None
    threshold: Positive | None = None
    alpha: Annotated[float, Meta(gt=0, le=1)] | None = None


class ObjectConfig(Record, frozen=True):
    """A group of discs in the arena, with lengths in m."""

    count: Annotated[int, Meta(ge=1, le=256)] = 1
    radius: NonNegative = 0.0
    keepout: NonNegative = 0.0
    body: str | None = None
    at: tuple[float, float] | None = None
    height: Positive | None = None
    """Makes each disc a fixed, solid cylinder."""
    redraw_when_reached_by: str | None = None
    remove_when_reached_by: str | None = None


class ArenaConfig(Record, frozen=True):
    """A square of ±`half_width` m about the origin, and the objects placed in it."""

    half_width: Positive
    objects: dict[str, ObjectConfig]


SlopeDegrees = Annotated[float, Meta(ge=0, le=30)]


class TerrainConfig(Record, frozen=True):
    """Bumps of up to `bumps` m, on a grid of `spacing` m, on a slope of `slope` degrees."""

    bumps: NonNegative = 0.0
    spacing: Annotated[float, Meta(ge=0.05, le=10)] = 0.25
    slope: SlopeDegrees | list[SlopeDegrees] = 0.0
    curriculum: Annotated[float, Meta(ge=0, le=1)] = 0.4
    """The fraction of the training budget after which rollouts have the full difficulty."""
    seed: Annotated[int, Meta(ge=0)] = 0


class FallbackConfig(Record, frozen=True):
    """The action that is sent when the policy is not in control."""

    kind: Literal["zero", "constant", "hold", "damp"]
    values: dict[str, float] = field(default_factory=dict)
    channel: str | None = None
    gain: Positive | None = None
    grippers: list[str] | UnsetType = UNSET
    """Replaces the detected grippers. If unset it is not stored, so stored tasks compare equal."""


class HardLimitConfig(Record, frozen=True):
    """Bounds on a channel. A bound may be omitted, but not null."""

    channel: str
    labels: list[str] | None = None
    low: float | UnsetType = UNSET
    high: float | UnsetType = UNSET


class SafetyConfig(Record, frozen=True):
    """The fallback and the runtime guards. `max_age` and `max_silence` are in seconds."""

    fallback: FallbackConfig
    hard_limits: dict[str, HardLimitConfig] = field(default_factory=dict)
    max_rate: dict[str, Positive] = field(default_factory=dict)
    plausible: dict[str, tuple[float, float]] = field(default_factory=dict)
    max_age: Positive | None = None
    max_silence: Positive | None = None
    max_faults: Annotated[int, Meta(ge=0)] = 3


RecoveryAlgorithm = Literal["pdo-trpo", "pdo-td3"]
RECOVERY_ALGORITHMS = get_args(RecoveryAlgorithm)


class TaskTrainingConfig(Record, frozen=True):
    """The task's defaults for training: algorithms, duration and settings overrides."""

    algo: str | UnsetType = UNSET
    minutes: Positive = 10.0
    recovery: RecoveryAlgorithm = "pdo-trpo"
    settings: dict[str, Any] = field(default_factory=dict)


class TaskConfig(Record, frozen=True, kw_only=True):
    """The top-level keys of a task file. `period` is the control period in seconds."""

    version: Literal[1] = 1
    name: str
    description: str = ""
    model: str
    period: Positive
    episode_steps: Annotated[int, Meta(ge=1, le=100_000)]
    physics: PhysicsConfig = field(default_factory=PhysicsConfig)
    home: dict[str, float] = field(default_factory=dict)
    sites: dict[str, SiteConfig] = field(default_factory=dict)
    actions: dict[str, TermConfig] = field(default_factory=dict)
    arena: ArenaConfig | None = None
    terrain: TerrainConfig | UnsetType | None = UNSET
    zones: dict[str, ZoneConfig] = field(default_factory=dict)
    goals: dict[str, GoalConfig] = field(default_factory=dict)
    reset: dict[str, TermConfig] = field(default_factory=dict)
    observations: dict[str, TermConfig]
    rewards: dict[str, TermConfig]
    constraints: dict[str, ConstraintConfig] = field(default_factory=dict)
    terminations: dict[str, TermConfig] = field(default_factory=dict)
    success: TermConfig | None = None
    metrics: dict[str, TermConfig] | UnsetType = UNSET
    randomise: RandomizationConfig = field(default_factory=RandomizationConfig)
    symmetry: bool | UnsetType = UNSET
    """Whether the policy is left-right symmetric. If unset it is false, and is not stored."""
    safety: SafetyConfig
    training: TaskTrainingConfig = field(default_factory=TaskTrainingConfig)


def validate_value_ranges(document: Document) -> None:
    """Reject numbers that would overflow in arithmetic, and strings that C would truncate."""
    for key, values in flatten_document(document).items():
        is_unbounded = key.startswith("training.") or key.endswith(".limit")
        for value in [key, *(values if isinstance(values, list) else [values])]:
            if isinstance(value, str) and _INVALID_CHARACTER.search(value):
                raise UserError(f"{key!a}: {value!a} is not valid text")
            magnitude = abs(value) if isinstance(value, int | float) and not is_unbounded else 0
            if 0 < magnitude < _MIN_ABS or _MAX_ABS < magnitude < math.inf:
                raise UserError(f"{key}: magnitude must be in [{_MIN_ABS}, {_MAX_ABS:g}]")
