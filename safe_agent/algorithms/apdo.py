"""Accelerated primal-dual optimization (Liang, Que and Modiano, arXiv 1802.06480).

On-policy primal-dual learning, here PPO, whose multipliers are replaced once by those that
primal-dual DDPG finds on the same samples. DDPG trains in each iteration until then.
"""

from typing import ClassVar

import msgspec
import numpy as np

from safe_agent.algorithms import Metrics
from safe_agent.algorithms.ppo import PPO
from safe_agent.algorithms.td3 import TD3
from safe_agent.common.config import (
    ACTOR_ARCHITECTURE_KEYS,
    APDOSettings,
    TD3Settings,
    create_settings,
)
from safe_agent.models.networks import Policy
from safe_agent.storage.rollout import Rollout
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.envs.symmetry import Symmetry


def create_ddpg_settings(settings: APDOSettings) -> TD3Settings:
    """Return the settings of APDO's auxiliary DDPG learner."""
    document = msgspec.to_builtins(settings)
    values = {
        key: document[key]
        for key in (*ACTOR_ARCHITECTURE_KEYS, "gamma", "aim", "device", "bfloat16")
    }
    values |= {"warmup_rounds": 1, "round_updates": settings.adjust_updates}
    ddpg = create_settings(TD3Settings, "pdo-ddpg", values | {"multiplier.signal": "critic"})
    # Set without validation, since it may be below the minimum of the `replay_size` key.
    replay_size = settings.adjust_after * settings.num_envs * settings.rollout_steps
    return msgspec.structs.replace(ddpg, replay_size=replay_size)


class APDO(PPO):
    """PPO that takes DDPG's multipliers after `adjust_after` iterations."""

    STATE_KEYS: ClassVar = {"off_policy": "_ddpg", "found": "_ddpg_multipliers"}

    def __init__(self, spec: Spec, settings: APDOSettings, seed: int) -> None:
        super().__init__(spec, settings, seed)
        self._adjust_after = settings.adjust_after
        self._ddpg: TD3 | None = TD3(spec, create_ddpg_settings(settings), seed + 1)
        self._ddpg_multipliers: list[Floats] = []

    def enforce_symmetry(self, symmetry: Symmetry) -> None:
        super().enforce_symmetry(symmetry)
        if self._ddpg:
            self._ddpg.enforce_symmetry(symmetry)

    def warm_start(self, policy: Policy, multipliers: Floats) -> None:
        super().warm_start(policy, multipliers)
        if self._ddpg:
            self._ddpg.warm_start(policy, multipliers)

    def add_rollout(self, rollout: Rollout) -> None:
        super().add_rollout(rollout)
        if self._ddpg:
            self._ddpg.add_rollout(rollout._replace(actions=np.tanh(rollout.actions)))

    def learn(self, progress: float) -> Metrics | None:
        history = self._ddpg_multipliers
        if self._ddpg and self._ddpg.learn(progress):
            self._ddpg.update_multipliers_from_critics()
            history.append(self._ddpg.multipliers)
        if self._ddpg and len(history) == self._adjust_after:
            # They oscillate about the saddle point, and the early ones come from untrained critics.
            self.lagrange.warm_start(np.mean(history[self._adjust_after // 2 :], axis=0))
            self._ddpg = None
        metrics = super().learn(progress)
        return metrics and metrics | {"adjusted": float(self._ddpg is None)}
