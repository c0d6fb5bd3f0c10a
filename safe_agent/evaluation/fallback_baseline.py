"""The result of running only a task's fallback, which a useful policy must exceed."""

from contextlib import closing
from dataclasses import dataclass
from typing import Self

import numpy as np

from safe_agent.common.seeding import SeedPurpose, derive_seed
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.results import Evaluation
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.safety.fallback import Fallback, compute_fallback_actions
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.common.term_loader import get_term_factories
from safe_agent_sim.envs.episode_statistics import (
    ActionFunction,
    EpisodeStatistics,
    summarize_episodes,
)
from safe_agent_sim.remote.cluster import Servers, SimulationCluster
from safe_agent_sim.tasks.env_factory import EnvFactory
from safe_agent_sim.terms import metrics

_MAX_EPISODES = 24
_MAX_ERROR_RATIO = 0.8
"""A policy improves on an error metric if it lowers it to this fraction of the fallback's."""


@dataclass(frozen=True)
class FallbackBaseline:
    """The fallback's `result`, and the names of the task's metrics that measure an error."""

    result: Evaluation
    error_names: tuple[str, ...] = ()

    @classmethod
    def measure(
        cls,
        env_factory: EnvFactory,
        run_seed: int,
        validation_episodes: int,
        servers: Servers | None = None,
    ) -> Self:
        """Simulate at most `validation_episodes` episodes, here or on the first of `servers`."""
        count = min(validation_episodes, _MAX_EPISODES)
        seed = derive_seed(run_seed, SeedPurpose.FALLBACK)
        with closing(SimulationCluster(env_factory, servers or Servers(), 1)) as cluster:
            env = cluster.create_env(count, seed, 0, with_metrics=True)
            episodes = EpisodeStatistics(env).run(_create_fallback_policy(env.spec, count))
        entries = (env_factory.task.config.metrics or {}) if env_factory.task else {}
        error_terms = get_term_factories([metrics])
        names = tuple(name for name, entry in entries.items() if entry["term"] in error_terms)
        return cls(summarize_episodes([episodes]), names)

    def find_shortfall(self, result: Evaluation) -> str | None:
        """Return why `result` is no better than the fallback's, or None if it is better.

        A better policy has a significantly higher return, or meets limits that the fallback does
        not. If the task has error metrics, it must also lower one of them.
        """
        fallback = self.result
        is_safer = fallback.list_failures() and not result.list_failures()
        has_higher_return = is_safer or result.has_higher_return(fallback)
        errors = {
            name: (result.metrics[name], fallback.metrics[name])
            for name in self.error_names
            if name in result.metrics and name in fallback.metrics
        }
        has_lower_error = any(own <= _MAX_ERROR_RATIO * other for own, other in errors.values())
        if has_higher_return and (has_lower_error or not errors):
            return None
        pairs = [("return", (result.return_.mean, fallback.return_.mean)), *errors.items()]
        values = ", ".join(f"{name} {own:.4g} against {other:.4g}" for name, (own, other) in pairs)
        return f"the policy does no better than the task's fallback: {values}"


def _create_fallback_policy(spec: Spec, num_envs: int) -> ActionFunction:
    guards, size = Guards(spec), len(spec.labels)
    if spec.fallback.kind != "hold":
        return lambda rows: np.nan_to_num(
            compute_fallback_actions(spec.fallback, guards, rows[:, :size])
        )
    fallbacks = [Fallback(spec, guards) for _ in range(num_envs)]
    for fallback in fallbacks:
        fallback.hold_anew()

    def compute_actions(observations: Floats) -> Floats:
        pairs = zip(fallbacks, observations[:, :size], strict=True)
        return np.stack(
            [hold.fill_missing(hold.compute_action(row, 0.0, spec.period)) for hold, row in pairs]
        )

    return compute_actions
