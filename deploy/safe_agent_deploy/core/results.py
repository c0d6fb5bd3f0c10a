"""Measured results, as `evaluate` prints them and as the bundle stores them."""

import math
from collections import Counter
from collections.abc import Mapping

from msgspec import field

from safe_agent_deploy.core.reason_codes import Source
from safe_agent_deploy.core.spec import ConstraintKind, Record

MAX_ABORTED_FRACTION = 0.05
"""A result fails if divergence, stops or failed terminations end a larger fraction of episodes."""
REWARD_PREFIX = "reward/"
"""Starts the name of a reward term in `Evaluation.metrics`."""
_STATISTIC_DESCRIPTIONS = {
    "mean": "an episode",
    "discounted": "an episode, discounted",
    "chance": "as a chance of reaching its threshold",
    "cvar": "an episode in the tail",
    "per_state": "on the worst step",
}


class ReturnResult(Record, frozen=True):
    """The mean and standard deviation of the episode return."""

    mean: float
    std: float


class ConstraintResult(Record, frozen=True):
    """One constraint's statistics over the evaluated episodes."""

    kind: ConstraintKind
    limit: float
    value: float
    """The statistic that a constraint of this `kind` limits."""
    error: float
    """The standard error of `value`."""
    mean: float
    worst: float
    """`mean` and `worst` refer to an episode's total cost, for every kind."""
    share_over_limit: float

    @property
    def is_satisfied(self) -> bool:
        """Whether `value` is within `limit`."""
        return self.value <= self.limit

    def describe_value(self) -> str:
        """Format `value` with the statistic that it measures."""
        return f"{self.value:.4g} {_STATISTIC_DESCRIPTIONS[self.kind]}"


class MonitorResult(Record, frozen=True):
    """How often the monitor intervened. The rates are fractions of all steps."""

    enabled: bool = False
    intervention_rate: float = 0.0
    recovery_rate: float = 0.0
    fallback_rate: float = 0.0
    handovers: int = 0
    longest_recovery: int = 0
    """In steps."""

    @classmethod
    def from_counts(cls, sources: Counter[Source], enabled: bool, **counts: int) -> "MonitorResult":
        """Compute the rates from the step count of each source. `counts` sets other fields."""
        recovery, fallback = sources["recovery"], sources["fallback"]
        steps = sources.total()
        return cls(
            enabled, (recovery + fallback) / steps, recovery / steps, fallback / steps, **counts
        )


class Evaluation(Record, frozen=True, omit_defaults=True):
    """The result of running a policy for `episodes` episodes."""

    task: str
    episodes: int
    mean_steps: float
    ended_early: int
    """Episodes ended by a termination term or a hard limit."""
    stopped: int
    """Episodes in which a guard latched a stop, as a hard limit does."""
    diverged: int
    return_: ReturnResult = field(name="return")
    constraints: dict[str, ConstraintResult]
    monitor: MonitorResult
    over_a_limit: int
    """Episodes that violated any limit, or ended in a failed termination, a stop or divergence."""
    # `omit_defaults` still encodes a None that comes from a factory.
    success_rate: float | None = field(default_factory=lambda: None)
    failed_terminations: int | None = field(default_factory=lambda: None)
    """Episodes that a termination ended, neither in success nor harmlessly, apart from `stopped`.

    None in a stored result that did not count them, neither here nor in `over_a_limit`.
    """
    metrics: dict[str, float] = field(default_factory=dict)
    """Means over steps: the task's metrics by name, and each weighted reward term as `reward/NAME`.

    Empty for a Gymnasium env, and in a bundle's manifest.
    """

    @property
    def failed_termination_count(self) -> int:
        """`failed_terminations`, or if it is None, the lower bound that the other counts imply."""
        if self.failed_terminations is not None:
            return self.failed_terminations
        success_count = round((self.success_rate or 0) * self.episodes)
        return max(0, self.ended_early - self.stopped - success_count)

    @property
    def failed_episode_count(self) -> int:
        """`over_a_limit`, corrected for a stored result that omits failed terminations."""
        return max(self.over_a_limit, self.failed_termination_count)

    @property
    def failure_rate(self) -> float:
        """The fraction of episodes that failed."""
        return self.failed_episode_count / self.episodes

    @property
    def is_inconclusive(self) -> bool:
        """Whether too many episodes diverged for the costs to be reliable."""
        return self.diverged > MAX_ABORTED_FRACTION * self.episodes

    def has_higher_return(self, other: "Evaluation") -> bool:
        """Return whether the mean return exceeds that of `other` by over two standard errors."""
        variance = sum(item.return_.std**2 / max(item.episodes - 1, 1) for item in (self, other))
        return self.return_.mean - other.return_.mean > 2 * math.sqrt(variance)

    def list_failures(self) -> list[str]:
        """Return each reason why this result does not show the policy to be feasible."""
        reasons = self.list_limit_failures()
        if (count := self.failed_termination_count) > MAX_ABORTED_FRACTION * self.episodes:
            reasons.append(
                f"a termination that is not declared harmless ended {count} of {self.episodes} "
                "episodes without success"
            )
        return reasons

    def list_limit_failures(self) -> list[str]:
        """Return the `list_failures` that are due to costs, stops and divergence."""
        reasons = [
            f"{name} costs {result.describe_value()}, "
            f"{result.value - result.limit:.3g} over its limit of {result.limit:g}"
            for name, result in self.constraints.items()
            if not result.is_satisfied
        ]
        if self.stopped > MAX_ABORTED_FRACTION * self.episodes:
            reasons.append(
                f"a hard limit or another guard stopped {self.stopped} of {self.episodes} episodes"
            )
        if self.is_inconclusive:
            reasons.append(
                f"the simulation diverged in {self.diverged} of {self.episodes} episodes"
            )
        return reasons

    def describe(self, extra_rows: Mapping[str, str] = {}) -> str:
        """Format the result as a table, followed by `extra_rows`."""
        rows = [("return", f"{self.return_.mean:.5g} ± {self.return_.std:.3g}")]
        if self.success_rate is not None:
            rows.append(("success", f"{self.success_rate:.1%} of episodes"))
        for name, result in self.constraints.items():
            verdict = "within" if result.is_satisfied else "OVER"
            rows.append(
                (
                    f"cost {name}",
                    f"{result.describe_value()}, {verdict} the limit of {result.limit:g} "
                    f"(worst episode {result.worst:.4g}, {result.share_over_limit:.1%} over)",
                )
            )
        termination_count = self.failed_termination_count
        if len(self.constraints) > 1 or self.stopped or self.diverged or termination_count:
            causes = "a limit, a termination, a stop or divergence"
            rows.append(("failed", f"{self.failed_episode_count} episodes, by {causes}"))
        recovery = f"recovery on {self.monitor.recovery_rate:.1%} of steps"
        fallback = f"fallback on {self.monitor.fallback_rate:.1%}"
        rows.append(("monitor", f"{recovery if self.monitor.enabled else 'off'}, {fallback}"))
        if self.ended_early:
            rows.append(
                ("ended early", f"{self.ended_early} episodes, by a termination or hard limit")
            )
        if termination_count:
            rows.append(
                ("terminations", f"{termination_count} episodes FAILED: ended without success")
            )
        if self.stopped:
            rows.append(("stops", f"{self.stopped} episodes, by a hard limit or another guard"))
        if self.diverged:
            rows.append(("diverged", f"{self.diverged} episodes ended by an unstable simulation"))
        rows += [(format_metric_label(name), f"{mean:.4g}") for name, mean in self.metrics.items()]
        rows += extra_rows.items()
        title = f"{self.task}: {self.episodes} episodes of {self.mean_steps:.0f} steps on average"
        return format_table(title, rows)


def format_metric_label(name: str) -> str:
    """Return `metric NAME` or `reward NAME` for a key of `Evaluation.metrics`."""
    term = name.removeprefix(REWARD_PREFIX)
    return f"metric {name}" if term == name else f"reward {term}"


def format_table(title: str, rows: list[tuple[str, str]]) -> str:
    """Format `title` and indented `(label, text)` rows with aligned columns."""
    width = max(len(label) for label, _ in rows)
    return "\n".join([title, *(f"  {label:<{width}}  {text}" for label, text in rows)])
