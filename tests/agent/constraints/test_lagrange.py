import numpy as np
import pytest

from safe_agent.common.config import MultiplierSettings
from safe_agent.constraints.lagrange import LagrangeMultipliers


def run_to_convergence(rule, reward_unit=1.0, cost_unit=1.0):
    """Control a policy whose two costs, 100 / (1 + λ) and 1, lag behind the multipliers."""
    settings = MultiplierSettings(rule, 0.5 if rule == "fixed" else 0.0, kp=0.2, ki=0.03, kd=0.0)
    multipliers, costs = (
        LagrangeMultipliers(np.array([25.0, 25.0]) * cost_unit, 0.8, settings),
        np.zeros(2),
    )
    for _ in range(3000):
        multiplier = multipliers.values[0] * cost_unit / reward_unit
        costs += 0.3 * ([100 / (1 + multiplier), 1] - costs)
        multipliers.update(costs * cost_unit, np.array([cost_unit, cost_unit, reward_unit]))
    return multipliers.values


@pytest.mark.parametrize("rule", ["pid", "ascent"])
def test_multipliers_converge_to_optimum(rule):
    assert run_to_convergence(rule) == pytest.approx([4, 0], abs=1e-3)


def test_gains_are_unit_invariant():
    assert run_to_convergence("pid", reward_unit=1000, cost_unit=0.01)[0] == pytest.approx(
        4e5, rel=1e-3
    )


def test_fixed_rule_keeps_initial_value():
    assert run_to_convergence("fixed").tolist() == [0.5, 0.5]
