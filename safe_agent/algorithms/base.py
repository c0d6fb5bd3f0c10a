"""The state that on-policy and off-policy learners have in common."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from safe_agent.common.config import Settings
from safe_agent.constraints.surrogates import Surrogates
from safe_agent.models.backprop import ComputeConfig
from safe_agent.models.normalizer import Normalizer
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.signed_permutation import SignedPermutation
from safe_agent_sim.common.stateful import Stateful
from safe_agent_sim.envs.symmetry import Symmetry


class BaseLearner[S: Settings](Stateful, ABC):
    """A *state* is a normalized observation and its context. The actor reads only a prefix."""

    STATE_KEYS: ClassVar = {
        "generator": "_generator",
        "exploration": "_exploration_rng",
        "surrogates": "_surrogates",
        "normaliser": "_normalizer",
        "units": "_value_scales",
        "rounds": "_iteration",
    }

    def __init__(self, spec: Spec, settings: S, seed: int) -> None:
        self._spec, self._settings = spec, settings
        self._compute = ComputeConfig.select_fastest(settings.device, settings.bfloat16)
        self._generator = torch.Generator().manual_seed(seed)
        self._exploration_rng = np.random.default_rng(seed)
        self._normalizer = Normalizer(spec, settings.tail_features)
        self._surrogates = Surrogates(spec, settings.cost_target_fraction)
        self._actor_input_size, self._action_size = self._normalizer.input_size, len(spec.actuators)
        self._state_size = self._normalizer.feature_size + self._surrogates.context_size
        self._value_scales = torch.ones(len(spec.constraints) + 1)
        """[K + 1]: the size of one unit of each critic's output."""
        self._iteration = 0

    def enforce_symmetry(self, symmetry: Symmetry) -> None:
        features = self._normalizer.tie_statistics(symmetry.state)
        self._tie_actor(features.select_range(0, self._actor_input_size), symmetry.actions)
        if not symmetry.asymmetric_keys:
            context = SignedPermutation.create_diagonal(self._surrogates.context_size)
            self._tie_critics(SignedPermutation.concatenate([features, context]), symmetry.actions)

    @abstractmethod
    def _tie_actor(self, inputs: SignedPermutation, actions: SignedPermutation) -> None:
        """Make the actor and its copies equivariant."""

    @abstractmethod
    def _tie_critics(self, states: SignedPermutation, actions: SignedPermutation) -> None:
        """Make the critics and their copies invariant."""


def normalize_rms(values: Tensor) -> Tensor:
    """Scale `values` to a root mean square of 1."""
    return values / (values.square().mean().sqrt() + 1e-20)
