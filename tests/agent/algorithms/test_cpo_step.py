"""CPO's step, conjugate gradients included, against a general convex solver."""

import cvxpy as cp
import numpy as np
import pytest
import torch

from safe_agent.algorithms.cpo import is_step_acceptable
from safe_agent.algorithms.cpo_step import solve_step
from safe_agent.algorithms.trust_region import compute_natural_basis

SIZE, DELTA = 8, 0.02
EDGE_CASES = [
    "none",
    "no cost",
    "parallel",
    "opposed",
    "reward is cost",
    "no reward",
    "on the limit",
]


def create_problem(rng, count, edge_case):
    root = rng.normal(size=(SIZE, SIZE))
    h = root @ root.T / SIZE + 0.1 * np.eye(SIZE)
    g, b = rng.normal(size=SIZE), rng.normal(size=(count, SIZE))
    c = rng.normal(size=count) * rng.choice([0.05, 0.5, 1.5])
    if edge_case == "no cost":
        b[0] = 0
    elif edge_case in ("parallel", "opposed"):
        b[-1] = b[0] * (2 if edge_case == "parallel" else -0.5)
    elif edge_case == "reward is cost":
        g = rng.uniform(0.5, 2, count) @ b
    elif edge_case == "no reward":
        g[:] = 0
    elif edge_case == "on the limit":
        c[0] = 0
    return h, g, b, c, rng.uniform(0.5, 2, count)


def compute_cpo_step(h, g, b, c, scales, iterations=50):
    gradients = torch.tensor(np.vstack([b, g]))
    basis = compute_natural_basis(
        lambda vector: torch.tensor(h) @ vector, gradients, iterations
    ).numpy()
    step = solve_step(basis @ g, b @ basis.T, c, DELTA, scales)
    return step._replace(x=step.x @ basis)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_step_matches_convex_solver(count):
    rng, cases = np.random.default_rng(count), []
    for edge_case in EDGE_CASES * 30:
        h, g, b, c, scales = create_problem(rng, count, edge_case)
        # Units must not matter: the solver gets the problem as sampled, and CPO a rescaled one.
        units, reward_unit = 10.0 ** rng.uniform(-3, 3, count), 10.0 ** rng.uniform(-3, 3)
        step = compute_cpo_step(h, g * reward_unit, b * units[:, None], c * units, scales * units)
        cases.append(step.case)
        assert step.x @ h @ step.x / 2 <= DELTA * (1 + 1e-6)

        is_controllable, x = b.any(axis=1), cp.Variable(SIZE)
        b, c, scales = b[is_controllable], c[is_controllable], scales[is_controllable]
        region = cp.norm(np.linalg.cholesky(h).T @ x) <= np.sqrt(2 * DELTA)
        limits = [c + b @ x <= 0] if len(c) else []
        min_excess = (
            cp.Problem(cp.Minimize(cp.max((c + b @ x) / scales)), [region]).solve() if limits else 0
        )
        if min_excess > 1e-6:
            assert step.case == "recovery"
            assert max((c + b @ step.x) / scales) == pytest.approx(min_excess, abs=1e-5)
            continue
        best = cp.Problem(cp.Maximize(g @ x), [region, *limits]).solve()
        assert (c + b @ step.x <= 1e-6).all()
        assert g @ step.x == pytest.approx(best, abs=1e-4)
        if edge_case == "none":
            np.testing.assert_allclose(step.x, x.value, atol=1e-3)
            multipliers = step.multipliers * units / reward_unit
            np.testing.assert_allclose(multipliers, limits[0].dual_value, rtol=1e-2, atol=1e-3)
    assert all(cases.count(case) >= 10 for case in ("free", "constrained", "recovery"))


def test_step_is_feasible_with_few_cg_iterations():
    rng, feasible_count = np.random.default_rng(0), 0
    for _ in range(100):
        h, g, b, c, scales = create_problem(rng, 3, "none")
        step = compute_cpo_step(h, g, b, c, scales, iterations=2)
        assert step.x @ h @ step.x / 2 <= DELTA * (1 + 1e-6)
        if step.case != "recovery":
            assert (c + b @ step.x <= 1e-6).all()
            feasible_count += 1
    assert feasible_count > 30


@pytest.mark.parametrize(
    ("case", "excesses", "cost_changes", "reward_change", "accepted"),
    [
        ("free", [-0.5], [0.4], 1, True),
        ("free", [-0.5], [0.6], 1, False),
        ("free", [-0.5], [0.0], -1, False),
        ("constrained", [0.2, -0.1], [-0.1, 0.1], -1, True),
        ("constrained", [0.2, -0.1], [0.01, 0.0], 1, False),
        ("recovery", [0.9, 0.1], [-0.2, 0.2], -1, True),
        ("recovery", [0.9, 0.1], [-0.2, 0.9], -1, False),
        ("recovery", [5.0, 0.1], [0.0, 0.2], 1, False),
    ],
)
def test_line_search_acceptance(case, excesses, cost_changes, reward_change, accepted):
    assert (
        is_step_acceptable(case, np.array(excesses), np.array(cost_changes), reward_change)
        is accepted
    )
