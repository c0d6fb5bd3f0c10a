"""CPO's convex program, in coordinates where the Fisher matrix is the identity:

    maximize gᵀx   subject to   c + Bx ≤ 0   and   ½ ‖x‖² ≤ δ

g is the reward's ascent gradient, each row of B a constraint's gradient, and c their excesses. At
the optimum x = (g − Bᵀν)/λ. If no x is feasible, the step is the one that minimizes the maximum of
(c + Bx)/scales.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from safe_agent_deploy.core.arrays import Floats

StepCase = Literal["free", "constrained", "recovery"]

_BISECTION_COUNT = 50
_TOLERANCE = 1e-9
_MAX_DISTANCE = 1e6
"""In trust region radii: the farthest point along g that is projected onto the constraints."""


class StepSolution(NamedTuple):
    """The step `x` [n], the case that applied, and the constraints' `multipliers` [K]."""

    x: Floats
    case: StepCase
    multipliers: Floats
    """ν. NaN in the recovery case, where no multiplier satisfies the constraints."""


def solve_step(g: Floats, b: Floats, c: Floats, delta: float, scales: Floats) -> StepSolution:
    """Solve the program for g [n], b [K, n], c [K], the KL bound `delta` and `scales` [K]."""
    # Ignore a constraint that no step can change, as when a batch contains no cost.
    is_controllable = np.linalg.norm(b, axis=1) * math.sqrt(2 * delta) > _TOLERANCE * scales
    multipliers = np.zeros(len(c))
    b, c, scales = b[is_controllable], c[is_controllable], scales[is_controllable]
    unconstrained = compute_steepest_step(g, delta)
    if (c + b @ unconstrained <= 0).all():
        return StepSolution(unconstrained, "free", multipliers)
    if len(c) == 1:
        step = _solve_closed_form(g, b[0], c[0], delta)
    else:
        step = _solve_dual(g, b, c, delta, scales)
    multipliers[is_controllable] = step.multipliers
    return step._replace(multipliers=multipliers)


def compute_steepest_step(g: Floats, delta: float) -> Floats:
    """Return the step without constraints, which is TRPO's."""
    norm = float(np.linalg.norm(g))
    return g * (math.sqrt(2 * delta) / norm if norm else 0.0)


def _solve_closed_form(g: Floats, b: Floats, c: float, delta: float) -> StepSolution:
    """For one constraint that the unconstrained step violates: move to its boundary, then along."""
    r, s = float(g @ b), float(b @ b)
    kl_slack = delta - c * c / s / 2
    if kl_slack <= 0 and c > 0:
        return StepSolution(compute_steepest_step(-b, delta), "recovery", np.array([np.nan]))
    tangent, kl_slack = g - r / s * b, max(kl_slack, _TOLERANCE**2 * delta)
    if np.linalg.norm(tangent) <= _TOLERANCE * np.linalg.norm(g):
        tangent = np.zeros_like(g)
    lam = float(np.linalg.norm(tangent)) / math.sqrt(2 * kl_slack)
    nu = max((lam * c + r) / s, 0)
    x = compute_steepest_step(tangent, kl_slack) - c / s * b
    return StepSolution(x, "constrained", np.array([nu]))


def _solve_dual(g: Floats, b: Floats, c: Floats, delta: float, scales: Floats) -> StepSolution:
    """For a given λ, the dual in ν is the projection of g/λ onto the constraints.

    That projection grows as λ decreases, so bisection finds the λ at the trust region's boundary.
    """
    radius, origin = math.sqrt(2 * delta), np.zeros_like(g)

    def is_feasible(point: Floats, excesses: Floats) -> bool:
        weights = _compute_projection_weights(point, b, excesses)
        return weights is not None and bool(np.linalg.norm(point - weights @ b) <= radius)

    def project_point(point: Floats, excesses: Floats) -> tuple[Floats, Floats]:
        weights = _compute_projection_weights(point, b, excesses)
        assert weights is not None, "project_point requires a feasible projection"
        return point - weights @ b, weights

    if not is_feasible(origin, c):
        max_excess = _bisect(
            lambda level: is_feasible(origin, c - level * scales), max(c / scales) * 1.001, 0
        )
        x, _ = project_point(origin, c - max_excess * scales)
        return StepSolution(x, "recovery", np.full(len(c), np.nan))
    unconstrained = compute_steepest_step(g, delta)
    log_distance = _bisect(
        lambda log: is_feasible(math.expm1(log) * unconstrained, c), 0, math.log(_MAX_DISTANCE)
    )
    distance = math.expm1(log_distance)
    x, weights = project_point(distance * unconstrained, c)
    lam = float(np.linalg.norm(g)) / max(distance * radius, _TOLERANCE * radius)
    return StepSolution(x, "constrained", lam * weights)


def _compute_projection_weights(point: Floats, b: Floats, c: Floats) -> Floats | None:
    """w ≥ 0 such that point − Bᵀw is the nearest x with c + Bx ≤ 0, or None if there is no such x.

    This is least distance programming, which reduces to non-negative least squares.
    """
    norms = np.linalg.norm(b, axis=1)
    distances = (c + b @ point) / norms
    max_distance = distances.max()
    if max_distance <= 0:
        return np.zeros(len(c))
    # Imported here, since the import would add 0.3 s to every other algorithm's startup.
    from scipy.optimize import nnls

    system = np.vstack([-b.T / norms, distances / max_distance])
    solution, residual = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(c))
    if residual < 1e-6:
        return None
    weights: Floats = solution * max_distance / residual**2 / norms
    # Rounding can hide that opposed constraints are infeasible, so verify the solution.
    remaining = distances - b @ (weights @ b) / norms
    return weights if remaining.max() <= _TOLERANCE * max_distance else None


def _bisect(predicate: Callable[[float], bool], inside: float, outside: float) -> float:
    """Return the value nearest to `outside` that satisfies `predicate`, as `inside` does."""
    for _ in range(_BISECTION_COUNT):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if predicate(middle) else (inside, middle)
    return inside
