"""Cost shaping (Achiam et al., arXiv 1705.10528): C⁺ = C + weight · P(cost within horizon | state).

The shaped cost is never below the true cost, so a policy that meets the limit on it has a margin.
"""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from safe_agent.common.config import ShapingSettings
from safe_agent.models.backprop import ComputeConfig, TrainableMLP
from safe_agent.models.losses import CROSS_ENTROPY
from safe_agent.models.networks import EnsembleMLP
from safe_agent.storage.rollout import Rollout
from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.stateful import Stateful

_HIDDEN_SIZE, _UPDATE_COUNT, _BATCH_SIZE, _LEARNING_RATE = 32, 40, 512, 1e-2
_INITIAL_LOGIT = -4.0


class FailurePredictor(Stateful):
    """One small classifier per constraint, trained incrementally on every rollout."""

    STATE_KEYS: ClassVar = {"network": "_network"}

    def __init__(
        self, spec: Spec, input_size: int, settings: ShapingSettings, generator: torch.Generator
    ) -> None:
        self._settings = settings
        self._generator = generator
        mlp = EnsembleMLP(len(spec.constraints), [input_size, _HIDDEN_SIZE, 1], "relu")
        mlp.initialize(generator).get_layers(slice(None))[-1][1].fill_(_INITIAL_LOGIT)
        self._network = TrainableMLP(mlp, ComputeConfig())
        # The other kinds' surrogates are not sums of the step cost, so shaping does not apply.
        kinds = [constraint.kind for constraint in spec.constraints]
        self._is_shaped = np.isin(kinds, ["mean", "discounted"])
        self._gammas = np.array([constraint.gamma or 1.0 for constraint in spec.constraints])

    def fit_shaping_costs(self, rollout: Rollout, features: Tensor) -> Floats:
        """Train on `rollout`, and return the costs [steps, num_envs, K] to add to its surrogates.

        `features` is [steps, num_envs, input_size]: the rollout's normalized observations.
        """
        labels, known_mask = compute_failure_labels(rollout, self._settings.horizon)
        inputs = features[torch.from_numpy(known_mask)]
        targets = torch.from_numpy(labels[known_mask]).float().T[..., None]
        for _ in range(_UPDATE_COUNT if len(inputs) else 0):
            rows = torch.randint(len(inputs), (_BATCH_SIZE,), generator=self._generator)
            self._network.minimize_loss(
                CROSS_ENTROPY, inputs[rows], targets[:, rows], _LEARNING_RATE
            )
        logits = self._network(features.flatten(end_dim=1))
        probabilities: Floats = logits[..., 0].T.sigmoid().reshape(labels.shape).numpy()
        discounts = self._gammas ** rollout.elapsed_steps[..., None]
        return np.asarray(self._settings.weight * self._is_shaped * discounts * probabilities)


def compute_failure_labels(rollout: Rollout, horizon: int) -> tuple[Mask, Mask]:
    """Label each step by whether a cost occurs within `horizon` steps of the same episode.

    Returns:
        The labels [steps, num_envs, K], and where they are known [steps, num_envs].
    """
    done = rollout.outcomes.done
    steps_to_cost = np.where(rollout.outcomes.costs > 0, 0, np.inf)
    known_steps = np.where(done, np.inf, 1)
    for step in reversed(range(len(done) - 1)):
        nearest = np.minimum(steps_to_cost[step], steps_to_cost[step + 1] + 1)
        steps_to_cost[step, ~done[step]] = nearest[~done[step]]
        known_steps[step] += known_steps[step + 1]
    return steps_to_cost < horizon, (known_steps >= horizon) & rollout.valid_mask
