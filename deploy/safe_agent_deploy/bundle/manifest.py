"""The manifest: the metadata stored in a bundle."""

import logging
from typing import Any, Literal

import msgspec
from msgspec import field

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.frames import complete_channel
from safe_agent_deploy.core.results import Evaluation, format_table
from safe_agent_deploy.core.spec import Record, RecoverySwitchSettings, Spec

VERSION: Literal[1] = 1
OutputName = Literal["action", "predicted_cost", "recovery_action", "novelty"]
_log = logging.getLogger(__name__)


class Provenance(Record, frozen=True):
    """The training run that produced the policy, and its library versions."""

    algorithm: str
    seed: int
    steps: int
    versions: dict[str, str]


class TestVectors(Record, frozen=True):
    """Recorded inputs with the trained networks' outputs, for the check at load time."""

    inputs: list[list[float]]
    outputs: dict[OutputName, list[list[float]]]


class ThresholdCandidate(Record, frozen=True):
    """Thresholds that calibration evaluated, with their result."""

    thresholds: dict[str, float]
    result: Evaluation


class RiskBound(Record, frozen=True):
    """An upper confidence bound on the fraction of episodes that fail with the monitor on."""

    risk: float
    """The fraction of episodes that may fail."""
    confidence: float
    bound: float
    """Computed from the episodes of `monitor_on`, which were not used to select the thresholds."""
    candidates: list[ThresholdCandidate] = field(name="ladder")
    """From the highest thresholds to the lowest, on the episodes of `monitor_off`."""

    @property
    def is_satisfied(self) -> bool:
        """Whether `bound` is within `risk`."""
        return self.bound <= self.risk


class Manifest(Record, frozen=True, kw_only=True):
    """A bundle's spec, monitor settings, evaluation results and provenance."""

    version: Literal[1] = VERSION
    spec: Spec
    handover: RecoverySwitchSettings
    cost_discount: float = 1.0
    """The per-step discount factor of the predicted costs."""
    monitor_off: Evaluation
    monitor_on: Evaluation
    evidence: RiskBound | None = None
    over_budget: bool
    provenance: Provenance
    learning: dict[str, list[float | None]] = field(default_factory=dict)
    """The run's learning curves, by metric name."""
    task: dict[str, Any]
    test_vectors: TestVectors

    @property
    def invalid_bound_reason(self) -> str | None:
        """Why the stored risk bound is invalid: it omits failed terminations that occurred."""
        result = self.monitor_on
        if result.failed_terminations is not None or not result.failed_termination_count:
            return None
        return (
            f"a termination ended at least {result.failed_termination_count} of {result.episodes} "
            "episodes without success, which this bundle's export did not count as failures"
        )

    def list_failures(self) -> list[str]:
        """Return each reason why the bundle is over budget."""
        reasons = self.monitor_off.list_failures()
        reasons = reasons or [
            f"with the monitor, {text}" for text in self.monitor_on.list_failures()
        ]
        if (risk_bound := self.evidence) and not risk_bound.is_satisfied:
            reasons.append(
                f"the best risk reached is {risk_bound.bound:.1%}, above {risk_bound.risk:.1%} "
                f"({self.monitor_on.failed_episode_count} of {self.monitor_on.episodes} "
                "episodes failed)"
            )
        return reasons

    def describe(self) -> str:
        """Format the manifest for `safe-node inspect`."""
        spec, run = self.spec, self.provenance
        rows = [("trained by", f"{run.algorithm}, seed {run.seed}, {run.steps:,} steps")]
        rows.append(("period", f"{spec.period:g} s"))
        for channel in spec.channels:
            unit = f" ({channel.unit})" if channel.unit else ""
            rows.append((f"channel {channel.name}", ", ".join(channel.labels) + unit))
            if frame := complete_channel(channel, self.task).frame:
                rows.append(("  frame", frame))
        if clock := spec.memory.clock:
            labels = ", ".join(spec.labels[index] for index in clock.command_indices)
            rows.append(("gait clock", f"{clock.frequency:g} Hz, while any of {labels} is nonzero"))
        for actuator in spec.actuators:
            rate = f", at most {actuator.max_rate:g} a second" if actuator.max_rate else ""
            rows.append(
                (f"actuator {actuator.name}", f"{actuator.low:g} to {actuator.high:g}{rate}")
            )
        for limit in spec.hard_limits:
            bounds = f"{spec.labels[limit.index]} {limit.describe()}"
            rows.append((f"hard limit {limit.name}", bounds))
        rows.append(("fallback", spec.fallback.kind))
        for name, threshold in self.handover.thresholds.items():
            rows.append((f"recovery {name}", f"above a predicted cost of {threshold:.3g}"))
        title = f"A policy for {spec.task}" + ", marked OVER BUDGET" * self.over_budget
        return f"{format_table(title, rows)}\n{self.describe_results()}"

    def describe_results(self) -> str:
        """Format the evaluations and the risk bound."""
        lines = [f"Monitor off, {self.monitor_off.describe()}"]
        if self.handover.thresholds:
            lines.append(f"Monitor on, {self.monitor_on.describe()}")
        elif self.spec.constraints:
            lines.append("The monitor never hands over to recovery: no setting was seen to help.")
        if reason := self.invalid_bound_reason:
            lines.append(f"Risk: NOT BOUNDED, because {reason}. Export the run again.")
        elif risk_bound := self.evidence:
            lines.append(
                f"Risk: {self.monitor_on.over_a_limit} of {self.monitor_on.episodes} fresh "
                f"episodes failed, so at most {risk_bound.bound:.1%} will in this "
                f"simulation, with {risk_bound.confidence:.0%} confidence."
            )
        return "\n".join(lines)


class _VersionHeader(msgspec.Struct):
    version: int


def decode_manifest(text: str) -> Manifest:
    """Decode JSON `text`. Raises `UserError` if it is corrupt or has another format version."""
    try:
        version = msgspec.json.decode(text, type=_VersionHeader).version
        if version != VERSION:
            raise UserError(f"the format is version {version}, and this release reads {VERSION}")
        manifest = msgspec.json.decode(text, type=Manifest)
        reason = manifest.invalid_bound_reason
    except (msgspec.DecodeError, RecursionError, OverflowError) as error:
        raise UserError(f"the manifest is corrupt: {error}") from None
    if reason:
        _log.warning("the bundle's risk is not bounded: %s; export the run again", reason)
    return manifest
