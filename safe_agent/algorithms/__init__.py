"""Update rules, one per file. A primal-dual algorithm combines one with a multiplier rule."""

from typing import Protocol

from safe_agent.models.networks import Policy
from safe_agent.storage.rollout import BehaviorPolicy, Rollout
from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.common.stateful import State
from safe_agent_sim.envs.symmetry import Symmetry

Metrics = dict[str, float | str]

WARM_START_ITERATIONS = 8
"""A warm-started actor is frozen for this long, or untrained critics would degrade it."""


class Learner(Protocol):
    """An algorithm. `learn` runs on its own thread, concurrently with the copies of its policy."""

    @property
    def on_policy(self) -> bool:
        """Whether `learn` needs a rollout of the current actor."""

    @property
    def multipliers(self) -> Floats:
        """[K]: the Lagrange multipliers, in reward per unit of constraint value."""

    def enforce_symmetry(self, symmetry: Symmetry) -> None:
        """Tie the networks' weights, before any training or warm start."""

    def warm_start(self, policy: Policy, multipliers: Floats) -> None:
        """Warm start from another run's `policy`, and from its `multipliers` that are not NaN."""

    def create_behavior_policy(self) -> BehaviorPolicy:
        """Return a frozen copy of the exploration policy."""

    def copy_policy(self) -> Policy:
        """Return a frozen copy of the deterministic policy."""

    def add_rollout(self, rollout: Rollout) -> None:
        """Store `rollout` for later updates."""

    def update_multipliers(self, constraint_values: Floats) -> None:
        """Feed the deterministic policy's evaluated `constraint_values` [K] to the multipliers."""

    def learn(self, progress: float) -> Metrics | None:
        """Run one iteration of updates at schedule `progress` in [0, 1]; None during warmup."""

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...
