"""A task's metrics: the names, and the means over steps, of its metric terms and reward terms."""

from collections.abc import Iterable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.results import REWARD_PREFIX
from safe_agent_sim.common.stateful import State
from safe_agent_sim.model.task import Task


@runtime_checkable
class MetricSource(Protocol):
    """A `VecEnv` that can measure metrics; see `EnvFactory.enable_metrics`."""

    @property
    def metric_names(self) -> Sequence[str]:
        """Empty unless metrics are enabled."""

    @property
    def metric_values(self) -> Floats:
        """The values of the last step, [num_envs, len(metric_names)]."""


def list_metric_names(task: Task | None) -> list[str]:
    """Return the names of the task's `metrics`, then `reward/NAME` for each reward term."""
    if task is None:
        return []
    return [*(task.config.metrics or ()), *(REWARD_PREFIX + name for name in task.config.rewards)]


class MetricTotals:
    """The sum and the count of each metric's finite values, over all envs and steps."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.sums, self.counts = np.zeros((2, len(names)))

    def add_step(self, values: Floats, valid_mask: Mask) -> None:
        """Add the rows of `values` [num_envs, len(names)] that `valid_mask` selects."""
        is_counted = np.isfinite(values) & valid_mask[:, None]
        self.sums += values.sum(axis=0, where=is_counted)
        self.counts += is_counted.sum(axis=0)

    def state_dict(self) -> State:
        return {"names": self.names, "sums": self.sums, "counts": self.counts}

    def load_state_dict(self, state: State) -> None:
        """Restore by name, because a resumed run's task may have other metrics."""
        for column, name in enumerate(self.names):
            if name in state["names"]:
                index = state["names"].index(name)
                self.sums[column], self.counts[column] = (
                    state["sums"][index],
                    state["counts"][index],
                )


def compute_metric_means(totals: Iterable[MetricTotals]) -> dict[str, float]:
    """Pool `totals`, which share their names. A metric without a finite mean is omitted."""
    parts = list(totals)
    with np.errstate(all="ignore"):
        means = np.sum([part.sums for part in parts], 0) / np.sum([p.counts for p in parts], 0)
    pairs = zip(parts[0].names, means.tolist(), strict=True)
    return {name: mean for name, mean in pairs if np.isfinite(mean)}
