"""The schema of each algorithm's settings. Their defaults are in configs/algorithms."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from safe_agent_deploy.core.config_io import (
    Document,
    convert,
    flatten_document,
    merge_overrides,
    read_document,
)
from safe_agent_deploy.core.spec import Record
from safe_agent_sim.common.schema import NonNegative, Positive

Count = Annotated[int, Meta(ge=1, le=4096)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
LayerSizes = Annotated[tuple[Count, ...], Meta(min_length=1, max_length=8)]
BatchSize = Annotated[int, Meta(ge=1, le=65536)]
Activation = Literal["relu", "silu"]
ACTOR_ARCHITECTURE_KEYS = ("hidden", "activation", "tails")
"""The keys that define the actor's architecture, which a warm start inherits."""


class MultiplierSettings(Record, frozen=True):
    """The rule, initial value and PID gains of the Lagrange multipliers."""

    rule: Literal["pid", "ascent", "fixed"]
    initial: NonNegative
    kp: NonNegative
    ki: NonNegative
    kd: NonNegative


class OffPolicyMultiplierSettings(MultiplierSettings, frozen=True):
    """`signal` is the source of the constraint values that the multipliers track."""

    signal: Literal["episodes", "critic"]


class ShapingSettings(Record, frozen=True):
    """Cost shaping: the `weight` of the probability of a cost within `horizon` steps."""

    weight: NonNegative
    horizon: Count


class Settings(Record, frozen=True):
    """The settings of every algorithm. A `field`'s name is its key in files and for `--set`."""

    hidden_sizes: LayerSizes = field(name="hidden")
    activation: Activation
    tail_features: bool = field(name="tails")
    gamma: Annotated[float, Meta(gt=0, lt=1)]
    cost_target_fraction: Fraction = field(name="aim")
    batch_size: BatchSize
    critic_lr: Positive
    num_envs: Count = field(name="robots")
    rollout_steps: Count = field(name="round_steps")
    warmup_iterations: Count = field(name="warmup_rounds")
    evaluation_episodes: Count = field(name="trial_episodes")
    iterations_per_evaluation: Count = field(name="rounds_per_trial")
    validation_episodes: Annotated[int, Meta(ge=2, le=4096)] = field(name="audit_episodes")
    iterations_per_validation: Count = field(name="rounds_per_audit")
    euler_fraction: Annotated[float, Meta(ge=0, le=0.9)] = field(name="euler_share")
    fast_fraction: Annotated[float, Meta(ge=0, le=1)] = field(name="fast_share")
    device: Annotated[str, Meta(pattern=r"^(cpu|cuda(:\d{1,2})?)$")]
    bfloat16: bool
    checkpoint_seconds: Positive


class OffPolicySettings(Settings, frozen=True):
    """The settings of an `OffPolicyLearner`."""

    critic_hidden_sizes: LayerSizes | None = field(name="critic_hidden")
    return_steps: Annotated[int, Meta(ge=1, le=100)]
    action_repeat: Annotated[int, Meta(ge=1, le=100)] = field(name="hold_steps")
    cost_smoothing_scale: Annotated[float, Meta(ge=0, le=10)] = field(name="ramp")
    actor_lr: Positive
    final_lr_fraction: Fraction = field(name="last_lr_share")
    target_rate: Fraction
    average_rate: Fraction
    reward_critics: Annotated[int, Meta(ge=1, le=16)]
    actor_delay: Count
    updates_per_iteration: Count = field(name="round_updates")
    replay_size: Annotated[int, Meta(ge=1000)]
    multiplier: OffPolicyMultiplierSettings


class TD3Settings(OffPolicySettings, frozen=True):
    """The settings of `pdo-td3` and `pdo-ddpg`."""

    target_noise: NonNegative
    saturation_penalty: NonNegative
    exploration_noise: NonNegative


class SACSettings(OffPolicySettings, frozen=True):
    """The settings of `pdo-sac`."""

    target_entropy: float
    """Per actuator."""


class OnPolicySettings(Settings, frozen=True):
    """The settings of an `OnPolicyLearner`."""

    gae_lambda: Annotated[float, Meta(ge=0, le=1)]
    critic_epochs: Count
    start_count: Annotated[int, Meta(ge=1, le=64)] = field(name="starts")
    iterations_per_start: Count = field(name="heat_rounds")
    initial_std: Positive
    final_std: Positive
    shaping: ShapingSettings
    smooth_costs: bool
    shared_cost_critic: bool
    tightening_fraction: Annotated[float, Meta(ge=0, le=0.9)] = field(name="tighten_share")


class PPOSettings(OnPolicySettings, frozen=True):
    """The settings of `pdo-ppo`."""

    actor_lr: Positive
    epochs: Count
    clip: Positive
    max_kl: Positive
    multiplier: MultiplierSettings


class APDOSettings(PPOSettings, frozen=True):
    """The settings of `apdo`."""

    adjust_after: Annotated[int, Meta(ge=4, le=4096)]
    adjust_updates: Count


class TrustRegionSettings(OnPolicySettings, frozen=True):
    """The settings of `cpo`."""

    max_kl: Positive
    damping: Positive
    cg_iterations: Count


class TRPOSettings(TrustRegionSettings, frozen=True):
    """The settings of `pdo-trpo`."""

    multiplier: MultiplierSettings


@cache
def read_defaults(name: str) -> Document:
    """Read configs/algorithms/`name`.yaml over the files that it `extends`. Do not mutate it."""
    document = read_document(Path(str(files("safe_agent_sim")), f"configs/algorithms/{name}.yaml"))
    defaults: Document = {}
    for layer in [*map(read_defaults, document.pop("extends", [])), document]:
        defaults = merge_overrides(defaults, flatten_document(layer))
    return defaults


def create_settings[S: Settings](
    settings_type: type[S], algorithm: str, values: Any, key_prefix: str = ""
) -> S:
    """Apply `values` to the defaults of `algorithm`.

    Args:
        settings_type: The algorithm's schema.
        algorithm: Its name.
        values: A document with nested or dotted keys. A null section keeps its defaults.
        key_prefix: The location of `values`, for error messages.

    Raises:
        UserError: If a key is unknown or a value is invalid.
    """
    defaults = read_defaults(algorithm)
    if isinstance(values, dict | None):
        leaves = flatten_document(values or {})
        sections = {key for key, default in defaults.items() if isinstance(default, dict)}
        leaves = {
            key: leaf for key, leaf in leaves.items() if leaf is not None or key not in sections
        }
        values = merge_overrides(defaults, leaves)
    return convert(values, settings_type, key_prefix)
