"""Statistics of each configuration across its seeds."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from scipy.special import stdtrit

from safe_agent.common.confidence_bounds import CONFIDENCE
from safe_agent.sweeps.messages import RunScore
from safe_agent.sweeps.planning import SweepConfiguration
from safe_agent_deploy.core.results import REWARD_PREFIX


class MeanEstimate(NamedTuple):
    """A mean over seeds, with a two-sided Student's t interval. One seed gives no interval."""

    values: list[float]
    mean: float
    low: float | None
    high: float | None

    @classmethod
    def from_values(cls, values: list[float], minimum: float = -math.inf) -> "MeanEstimate":
        """Estimate the mean of `values`, with the interval clamped below at `minimum`."""
        mean, count = statistics.fmean(values), len(values)
        if count == 1:
            return cls(values, mean, None, None)
        standard_error = statistics.stdev(values) / math.sqrt(count)
        half_width = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2)) * standard_error
        return cls(values, mean, max(mean - half_width, minimum), mean + half_width)


class CostEstimate(NamedTuple):
    """One constraint's value across seeds, and its limit."""

    estimate: MeanEstimate
    """Of the statistic that the constraint limits, which depends on its kind."""
    limit: float


@dataclass(frozen=True)
class ResultRow:
    """The results of one configuration, `cell`, across its seeds."""

    cell: SweepConfiguration
    scores: dict[int, RunScore]
    """By seed."""
    failures: dict[int, str]
    """The reason for each failed run, by seed."""

    @property
    def return_(self) -> MeanEstimate | None:
        returns = [score.evaluation.return_.mean for score in self.scores.values()]
        return MeanEstimate.from_values(returns) if returns else None

    @property
    def costs(self) -> dict[str, CostEstimate]:
        results = [score.evaluation.constraints for score in self.scores.values()]
        costs = {}
        for name, first in (results[0] if results else {}).items():
            values = [constraints[name].value for constraints in results]
            costs[name] = CostEstimate(MeanEstimate.from_values(values, minimum=0), first.limit)
        return costs

    @property
    def metrics(self) -> dict[str, MeanEstimate]:
        """The task's metrics, without reward terms, over the seeds that measured each."""
        values: dict[str, list[float]] = {}
        for score in self.scores.values():
            for name, mean in score.evaluation.metrics.items():
                if not name.startswith(REWARD_PREFIX):
                    values.setdefault(name, []).append(mean)
        return {name: MeanEstimate.from_values(means) for name, means in values.items()}

    @property
    def within_limits(self) -> int:
        """The number of seeds whose policy met every limit."""
        return sum(not score.evaluation.list_failures() for score in self.scores.values())


def group_by_task(rows: list[ResultRow]) -> dict[str, list[ResultRow]]:
    """Group `rows` by task name, in order of first occurrence."""
    tasks = dict.fromkeys(row.cell.task for row in rows)
    return {task: [row for row in rows if row.cell.task == task] for task in tasks}


def list_metric_names(rows: list[ResultRow]) -> list[str]:
    """Return the distinct metric names in `rows`, in order of first occurrence."""
    return list(dict.fromkeys(name for row in rows for name in row.metrics))


def list_cost_names(rows: list[ResultRow]) -> list[str]:
    """Return the distinct constraint names in `rows`, in order of first occurrence."""
    return list(dict.fromkeys(name for row in rows for name in row.costs))
