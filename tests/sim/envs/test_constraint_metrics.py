import numpy as np
import pytest

from safe_agent_deploy import UserError
from safe_agent_deploy.core.spec import Constraint
from safe_agent_sim.envs.constraint_metrics import compute_episode_count, evaluate_constraint
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from support.helpers import SLIDER, create_env

TOTALS = np.array([0.0, 9, 1, 7, 3, 5, 2, 8, 4, 6])


@pytest.mark.parametrize(
    ("constraint", "value", "fraction"),
    [
        (Constraint("c", 6), 4.5, 0.3),
        (Constraint("c", 4, "discounted", gamma=0.9), 2.25, 0.1),
        (Constraint("c", 0.5, "chance", threshold=6), 0.4, 0.4),
        (Constraint("c", 6, "cvar", alpha=0.2), 8.5, 0.3),
        (Constraint("c", 6, "cvar", alpha=0.25), (9 + 8 + 7 / 2) / 2.5, 0.3),
        (Constraint("c", 6, "cvar", alpha=0.01), 9, 0.3),
        (Constraint("c", 6, "cvar", alpha=1), 4.5, 0.3),
        (Constraint("c", 0.75, "per_state"), 0.9, 0.2),
    ],
)
def test_value_by_constraint_kind(constraint, value, fraction):
    result = evaluate_constraint(constraint, TOTALS, TOTALS / 2, TOTALS / 10, TOTALS < 0)
    assert (result.value, result.share_over_limit) == pytest.approx((value, fraction))
    assert (result.mean, result.worst) == (4.5, 9)


def test_invalid_episode_counts_in_tail():
    tails = [Constraint("c", 0.5, "chance", threshold=99), Constraint("c", 6, "cvar", alpha=0.2)]
    assert [
        evaluate_constraint(constraint, TOTALS, TOTALS, TOTALS, TOTALS == 0).value
        for constraint in tails
    ] == [0.1, 9]


def test_per_state_constraint_uses_peak_cost():
    entry = {"kind": "per_state", "limit": 1.5, "cost": {"term": "joint_speed", "joints": ["rail"]}}
    env, commands = create_env(SLIDER, constraints__speed=entry), iter([-0.9] * 3 + [0.1] * 37)
    result = summarize_episodes(
        [EpisodeStatistics(env).run(lambda _: np.array([[next(commands)]]))]
    )
    assert result.constraints["speed"].value == pytest.approx(1.8, rel=1e-3)
    assert "on the worst step" in result.list_failures()[0]


def test_small_tail_increases_episode_count():
    overrides = {"constraints__speed__kind": "cvar", "constraints__speed__alpha": 0.02}
    spec = create_env(SLIDER, **overrides).spec
    assert [compute_episode_count(spec, 100, 20, maximum) for maximum in (500, 5000)] == [500, 1000]
    assert compute_episode_count(create_env(SLIDER).spec, 100, 20, 5000) == 100


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"kind": "CVaR"}, "unknown value 'CVaR'.*valid: mean, discounted"),
        ({"kind": "cvar"}, "needs `alpha`"),
        ({"gamma": 0.9}, "`gamma` belongs to the kind 'discounted'"),
        ({"kind": "chance", "threshold": 5}, "a probability below 1, got 4"),
    ],
)
def test_invalid_kind_keys_are_rejected(entry, message):
    with pytest.raises(UserError, match=f"constraints.speed.*{message}"):
        create_env(SLIDER, **{f"constraints__speed__{key}": value for key, value in entry.items()})
