"""The part of a constraint's budget that measured costs have consumed."""

from collections import deque


class CostBudget:
    """A `budget` for the sum of the last `window_steps` reported costs."""

    def __init__(self, budget: float, window_steps: int) -> None:
        self._budget = budget
        self._nonzero_count = 0
        self.costs = deque[float](maxlen=window_steps)
        self.total = 0.0

    def add_cost(self, cost: float) -> None:
        """Append one step's non-negative `cost` to the window."""
        # Without a cap, a huge cost would absorb the others in floating-point rounding.
        cost = min(cost, 1e6 * max(self._budget, 1))
        oldest = self.costs[0] if len(self.costs) == self.costs.maxlen else 0.0
        self.costs.append(cost)
        self._nonzero_count += bool(cost) - bool(oldest)
        # A rounding residue would exhaust a budget of zero permanently.
        self.total = max(self.total + cost - oldest, 0.0) if self._nonzero_count else 0.0

    def get_remaining_fraction(self) -> float:
        """Return the unspent fraction of the budget, in [0, 1]."""
        return max(1 - self.total / self._budget, 0) if self._budget else float(not self.total)
