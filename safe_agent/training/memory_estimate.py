"""The peak memory of training, estimated from its settings before any allocation.

Each component is a size in float32 values, times the number of copies alive at the peak.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from safe_agent.algorithms.off_policy import TARGET_CHUNK_ROWS
from safe_agent.algorithms.registry import apply_overrides
from safe_agent.common.config import APDOSettings, OffPolicySettings, Settings, TrustRegionSettings
from safe_agent.common.system_memory import get_memory_limit
from safe_agent.constraints.surrogates import Surrogates
from safe_agent.training.checkpoint_selection import (
    count_evaluation_episodes,
    count_validation_episodes,
)
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.tasks.config_diff import to_json_document
from safe_agent_sim.tasks.env_factory import EnvFactory

_LIBRARY_BYTES = 600_000_000
_REPLAY_BYTES = 1_000_000_000
"""The maximum size of a default replay buffer, which keeps a default run within 2 GB."""
_APDO_REPLAY_FRACTION = 0.75
"""Of `_REPLAY_BYTES`, because APDO also holds an on-policy learner."""
_MIN_REPLAY_SIZE, _MIN_ADJUST_AFTER = 1000, 4
_POLICY_COPIES = 11
"""Frozen copies of the actor: behavior, evaluation, candidates, validation and best."""


class _Allocation(NamedTuple):
    description: str
    setting_keys: tuple[str, ...]
    """The settings that increase it."""
    float_count: int


class _Dimensions(NamedTuple):
    state: int
    """An environment's observation, plus the critics' context."""
    features: int
    """The normalized state, plus the tail features."""
    actions: int
    signals: int
    """The costs and the reward."""

    @classmethod
    def from_spec(cls, spec: Spec, settings: Settings) -> "_Dimensions":
        state = spec.state_size + Surrogates(spec, settings.cost_target_fraction).context_size
        features = state + 2 * spec.input_size * settings.tail_features
        return cls(state, features, len(spec.actuators), len(spec.constraints) + 1)

    @property
    def transition(self) -> int:
        return 2 * self.state + self.actions + 2 * self.signals


def compute_replay_limits(spec: Spec, settings: Settings) -> dict[str, int]:
    """Return the settings that size the replay buffer, by key, capped to fit `_REPLAY_BYTES`."""
    transition_bytes = 4 * _Dimensions.from_spec(spec, settings).transition
    max_rows = max(_REPLAY_BYTES // transition_bytes, _MIN_REPLAY_SIZE)
    if isinstance(settings, OffPolicySettings):
        return {"replay_size": min(settings.replay_size, max_rows)}
    if isinstance(settings, APDOSettings):
        rollout_steps = settings.num_envs * settings.rollout_steps
        iterations = int(_APDO_REPLAY_FRACTION * max_rows) // rollout_steps
        return {"adjust_after": min(settings.adjust_after, max(iterations, _MIN_ADJUST_AFTER))}
    return {}


def estimate_peak_bytes(env_factory: EnvFactory, settings: Settings) -> int:
    """Estimate the peak memory of training with `settings`, including the libraries."""
    allocations = _list_allocations(env_factory, settings)
    return _LIBRARY_BYTES + 4 * sum(allocation.float_count for allocation in allocations)


def check_memory_limit(env_factory: EnvFactory, settings: Settings) -> None:
    """Raise UserError if the estimate exceeds the memory limit, naming the settings to lower."""
    estimate, limit = estimate_peak_bytes(env_factory, settings), get_memory_limit()
    if estimate > limit:
        allocations, values = _list_allocations(env_factory, settings), to_json_document(settings)
        description, keys, float_count = max(allocations, key=lambda item: item.float_count)
        *others, last = (f"{key} ({_format_setting(values[key])})" for key in keys)
        choices = f"{', '.join(others)} or {last}" if others else last
        raise UserError(
            f"training needs about {estimate / 1e9:,.1f} GB of memory, and the limit is "
            f"{limit / 1e9:,.1f} GB; {4 * float_count / 1e9:,.1f} GB is for {description}, "
            f"so lower {choices}"
        )


def _list_allocations(env_factory: EnvFactory, settings: Settings) -> Iterator[_Allocation]:
    spec = env_factory.spec
    sizes = _Dimensions.from_spec(spec, settings)
    # The memory inside a Gymnasium env is unknown, so only its observations count.
    env_floats = 6 * spec.state_size + env_factory.estimate_physics_bytes() // 4
    env_floats += 3 * (sizes.features + max(settings.hidden_sizes))
    for key, env_count in [
        ("robots", settings.num_envs),
        ("trial_episodes", count_evaluation_episodes(spec, settings)),
        ("audit_episodes", count_validation_episodes(spec, settings)),
    ]:
        yield _Allocation("the environments", (key,), env_count * env_floats)

    steps, rollout_keys = settings.num_envs * settings.rollout_steps, ("robots", "round_steps")
    # A step is copied when collected, stacked, converted to surrogate costs and split into
    # transitions. The accumulated signals are float64.
    step_floats = 7 * sizes.state + 4 * sizes.actions + 24 * sizes.signals + 20
    if isinstance(settings, OffPolicySettings):
        yield _Allocation("a rollout", rollout_keys, steps * step_floats)
        replay_floats = settings.replay_size * sizes.transition
        yield _Allocation("the replay buffer", ("replay_size",), replay_floats)
        yield from _list_off_policy_allocations(sizes, settings)
        return
    # The actor processes a whole rollout in one batch.
    step_floats += 2 * sizes.features + 4 * sum(settings.hidden_sizes)
    yield _Allocation("a rollout", (*rollout_keys, "hidden"), steps * step_floats)
    yield from _list_on_policy_allocations(sizes, settings, min(settings.batch_size, steps))
    if isinstance(settings, APDOSettings):
        # With several starts, the best and the active learner each hold a replay buffer.
        replay_floats = (
            settings.adjust_after * steps * min(settings.start_count, 2) * sizes.transition
        )
        yield _Allocation("the replay buffer", ("adjust_after", *rollout_keys), replay_floats)
        ddpg_settings = apply_overrides("pdo-ddpg", {}, {"hidden": list(settings.hidden_sizes)})
        assert isinstance(ddpg_settings, OffPolicySettings)
        for allocation in _list_off_policy_allocations(sizes, ddpg_settings):
            yield allocation._replace(setting_keys=("hidden",))


def _list_off_policy_allocations(
    sizes: _Dimensions, settings: OffPolicySettings
) -> Iterator[_Allocation]:
    critic_keys = ("critic_hidden" if settings.critic_hidden_sizes else "hidden", "reward_critics")
    hidden = settings.critic_hidden_sizes or settings.hidden_sizes
    input_size = sizes.features + sizes.actions
    critic_count = sizes.signals - 1 + settings.reward_critics
    actor_weights = _count_weights(sizes.features, settings.hidden_sizes, sizes.actions)
    critic_weights = critic_count * _count_weights(input_size, hidden, 1)
    # Each weight has a gradient, two Adam moments, a target, and reduced-precision copies.
    yield _Allocation("the actor", ("hidden",), (8 + _POLICY_COPIES) * actor_weights)
    yield _Allocation("the critics", critic_keys, 7 * critic_weights)
    row_floats = sizes.transition + 4 * input_size + 2 * sum(settings.hidden_sizes)
    row_floats += critic_count * (input_size + 2 * sum(hidden))
    row_count = max(settings.batch_size, TARGET_CHUNK_ROWS)
    yield _Allocation("an update", ("batch_size", *critic_keys), row_count * row_floats)


def _list_on_policy_allocations(
    sizes: _Dimensions, settings: Settings, batch_size: int
) -> Iterator[_Allocation]:
    # A trust region's basis has one direction per signal, and is computed in float64.
    copies = 7 * sizes.signals + 6 if isinstance(settings, TrustRegionSettings) else 4
    actor_weights = _count_weights(sizes.features, settings.hidden_sizes, sizes.actions)
    critic_weights = sizes.signals * _count_weights(sizes.features, settings.hidden_sizes, 1)
    network_floats = (copies + _POLICY_COPIES) * actor_weights + 4 * critic_weights
    yield _Allocation("the networks", ("hidden",), network_floats)
    row_floats = sizes.features + 3 * sizes.signals * sum(settings.hidden_sizes)
    yield _Allocation("an update", ("batch_size", "hidden"), batch_size * row_floats)


def _count_weights(input_size: int, hidden_sizes: Sequence[int], output_size: int) -> int:
    """Count the weights and biases of an MLP."""
    layers = pairwise([input_size, *hidden_sizes, output_size])
    return sum((fan_in + 1) * fan_out for fan_in, fan_out in layers)


def _format_setting(value: int | list[int]) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)
