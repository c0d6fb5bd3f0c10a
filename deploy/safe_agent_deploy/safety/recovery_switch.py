"""Switches one robot between its policy and the recovery policy. It counts steps, not seconds."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from safe_agent_deploy.core.reason_codes import Fault, ReasonCode, Source
from safe_agent_deploy.core.spec import RecoverySwitchSettings, Spec
from safe_agent_deploy.safety.cost_budget import CostBudget


class RecoverySwitch:
    """Selects recovery, with hysteresis, while a predicted cost is above its threshold."""

    STATE_KEYS: ClassVar = {
        "_recovering": "_recovery_steps",
        "_calm": "_low_cost_steps",
        "_cause": "_trigger_name",
    }

    def __init__(self, spec: Spec, settings: RecoverySwitchSettings) -> None:
        self._settings = settings
        self._thresholds = dict(settings.thresholds)
        self._max_novelty = math.inf if settings.max_novelty is None else settings.max_novelty
        self.budgets = {
            constraint.name: CostBudget(constraint.budget, spec.episode_steps)
            for constraint in spec.constraints
        }
        self._recovery_steps = self._low_cost_steps = 0
        self._trigger_name = ""

    @property
    def spent_costs(self) -> dict[str, float]:
        """For each constraint with a reported cost, the sum of its last `episode_steps` costs."""
        return {name: budget.total for name, budget in self.budgets.items() if budget.costs}

    def restart(self) -> None:
        """End any recovery. The budgets are not reset."""
        self._recovery_steps = self._low_cost_steps = 0

    def add_costs(self, costs: Sequence[float]) -> None:
        """Charge the last step's measured `costs`, by constraint, with NaN if unreported."""
        for name, cost in zip(self.budgets, costs, strict=True):
            if cost >= 0:
                self.add_cost(name, cost)

    def add_cost(self, name: str, cost: float) -> None:
        """Charge one constraint, and set threshold = min + (max − min) · remaining fraction²."""
        budget = self.budgets[name]
        budget.add_cost(cost)
        if name in self._thresholds:
            maximum = self._settings.thresholds[name]
            minimum = min(self._settings.min_thresholds.get(name, maximum), maximum)
            remaining = budget.get_remaining_fraction()
            self._thresholds[name] = minimum + (maximum - minimum) * remaining**2

    def check_novelty(self, novelty: float) -> Fault | None:
        """Return a non-latching fault if `novelty` is NaN or exceeds `max_novelty`."""
        if novelty <= self._max_novelty:
            return None
        detail = f"novelty {novelty:.3g} exceeds max_novelty {self._max_novelty:.3g}"
        return Fault(ReasonCode.UNFAMILIAR, detail)

    def select_source(self, predicted_costs: Mapping[str, float]) -> tuple[Source, str]:
        """Return this step's source, and a reason unless `policy`. `fallback` requests a stop."""
        settings, is_low = self._settings, True
        for name, threshold in self._thresholds.items():
            if not (cost := predicted_costs[name]) <= threshold:
                self._trigger_name, self._low_cost_steps = name, 0
                reason = f"{name}: predicted cost {cost:.3g} is above {threshold:.3g}"
                break
            is_low = is_low and cost <= settings.release_fraction * threshold
        else:
            self._low_cost_steps = self._low_cost_steps + 1 if is_low else 0
            if not self._recovery_steps or self._low_cost_steps >= settings.release_steps:
                self._recovery_steps = 0
                return "policy", ""
            reason = f"{self._trigger_name}: waiting for the predicted cost to stay low"
        self._recovery_steps += 1
        timeout = settings.recovery_timeout_steps
        if timeout is not None and self._recovery_steps > timeout:
            detail = f"timed out after {timeout} steps ({reason})"
            return "fallback", f"{ReasonCode.RECOVERY_TIMEOUT}: {detail}"
        return "recovery", reason
