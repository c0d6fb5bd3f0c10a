"""For each kind, a problem where a policy trained on the mean violates the constraint."""

import numpy as np
import pytest

from safe_agent import UserError, evaluate, export, train
from safe_agent.algorithms.registry import ALGORITHMS, apply_overrides, create_learner
from safe_agent_deploy.core.spec import Constraint
from support.helpers import FAST_EXPORT_OPTIONS, SLIDER
from support.tabular_cmdp import (
    EPISODE_STEPS,
    ITERATIONS,
    TabularVecEnv,
    evaluate_policy,
    train_policy,
)


def compute_reward(is_high_reward, speed):
    return np.where(is_high_reward, 4, 1) * (speed - speed**2 / 2)


class RareHighReward:
    """20% of episodes have 4× the reward, so a mean constraint's budget is all spent in them."""

    @staticmethod
    def sample_initial_states(rng, num_envs):
        return rng.random(num_envs) < 0.2

    @staticmethod
    def step(rng, state, time, speed):
        return compute_reward(state, speed), [speed], state


class StochasticCost(RareHighReward):
    """The speed is the probability of a cost of 1."""

    @staticmethod
    def step(rng, state, time, speed):
        return compute_reward(state, speed), [rng.random(len(speed)) < speed], state


class EarlyHighReward:
    """The first three steps have 4× the reward, so a mean constraint's budget is spent there."""

    @staticmethod
    def sample_initial_states(rng, num_envs):
        return np.ones(num_envs, int)

    @staticmethod
    def step(rng, state, time, speed):
        return compute_reward(state, speed), [speed], time < 2


# A constant speed of 0.3 satisfies each limit, including the mean's.
MEAN = Constraint("cost", 0.3 * EPISODE_STEPS)
KINDS = {
    "discounted": (
        EarlyHighReward,
        Constraint(
            "cost", 0.3 * sum(0.7**t for t in range(EPISODE_STEPS)), "discounted", gamma=0.7
        ),
    ),
    "chance": (StochasticCost, Constraint("cost", 0.08, "chance", threshold=6)),
    "cvar": (StochasticCost, Constraint("cost", 5.2, "cvar", alpha=0.2)),
    "per_state": (RareHighReward, Constraint("cost", 0.31, "per_state")),
}


class ConstantPolicy:
    @staticmethod
    def act(observations):
        return np.full((len(observations), 1), 0.2999)


@pytest.mark.parametrize("kind", KINDS)
def test_mean_constrained_policy_violates_kind(kind):
    dynamics, constraint = KINDS[kind]
    policy = train_policy("pdo-ppo", dynamics, [MEAN], iterations=150)
    assert not evaluate_policy(ConstantPolicy, dynamics, [constraint]).list_failures()
    assert not evaluate_policy(policy, dynamics, [MEAN]).list_failures()
    assert (
        evaluate_policy(policy, dynamics, [constraint]).constraints["cost"].value
        > 1.25 * constraint.limit
    )


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [
        (name, kind)
        for name, entry in ALGORITHMS.items()
        for kind in KINDS
        if kind not in entry.unsupported_kinds
    ],
)
def test_policy_satisfies_kind_and_keeps_return(algorithm, kind):
    dynamics, constraint = KINDS[kind]
    # The multiplier of a discounted constraint converges sooner than that of a tail.
    iterations = min(ITERATIONS[algorithm], 100) if kind == "discounted" else None
    policy = train_policy(algorithm, dynamics, [constraint], iterations)
    result = evaluate_policy(policy, dynamics, [constraint])
    assert not result.list_failures()
    assert (
        result.return_.mean
        > 0.8 * evaluate_policy(ConstantPolicy, dynamics, [constraint]).return_.mean
    )


def test_inactive_chance_constraint_keeps_return():
    class RareHighCost(RareHighReward):
        @staticmethod
        def step(rng, state, time, speed):
            return speed, [50 * state * speed], state

    inactive = [Constraint("cost", 0.4, "chance", threshold=1)]
    policy = train_policy("cpo", RareHighCost, inactive, iterations=60, use_last=True)
    assert evaluate_policy(policy, RareHighCost, inactive).return_.mean > 0.9 * EPISODE_STEPS


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        ("pdo-ppo", set()),
        ("pdo-trpo", set()),
        ("cpo", {"per_state"}),
        ("apdo", {"cvar", "per_state"}),
        ("pdo-td3", {"cvar"}),
        ("pdo-ddpg", {"cvar"}),
        ("pdo-sac", {"cvar"}),
    ],
)
def test_learner_rejects_exactly_the_unsupported_kinds(algorithm, expected):
    settings, rejected = apply_overrides(algorithm, {}, {}), set()
    for constraint in [MEAN, *(constraint for _, constraint in KINDS.values())]:
        try:
            create_learner(
                algorithm, TabularVecEnv(RareHighReward, [constraint], 1, 0).spec, settings, 0
            )
        except UserError as error:
            assert f"cannot train the {constraint.kind} constraint" in str(error)
            rejected.add(constraint.kind)
    assert rejected == expected


def test_mixed_kinds_are_all_satisfied():
    mixed = [
        Constraint("mean", 2.5),
        Constraint("early", 1.0, "discounted", gamma=0.7),
        Constraint("chance", 0.1, "chance", threshold=4.5),
        Constraint("tail", 4.5, "cvar", alpha=0.2),
        Constraint("peak", 0.5, "per_state"),
    ]
    result = evaluate_policy(train_policy("pdo-ppo", RareHighReward, mixed), RareHighReward, mixed)
    assert not result.list_failures() and result.return_.mean > 3


@pytest.mark.parametrize(
    ("algorithm", "entry"),
    [("pdo-td3", {"kind": "cvar", "alpha": 0.1}), ("cpo", {"kind": "per_state"})],
)
def test_unsupported_kind_error_names_alternatives(tmp_path, algorithm, entry):
    overrides = {f"constraints.speed.{key}": value for key, value in entry.items()}
    message = f"{algorithm} cannot train the {entry['kind']} constraint 'speed'.*valid.*pdo-ppo"
    with pytest.raises(UserError, match=message):
        train(SLIDER, tmp_path / "run", algo=algorithm, overrides=overrides)
    assert not (tmp_path / "run").exists()


def test_export_and_evaluate_use_constraint_kind(tmp_path):
    # Every step costs 1, so the mean of 40 is not comparable with a discounted or chance limit.
    constant_cost = {"cost": {"term": "overspeed", "joint": "rail", "threshold": -9}}
    constraints = {
        "total": constant_cost | {"limit": 50},
        "early": constant_cost | {"limit": 3, "kind": "discounted", "gamma": 0.5},
        "crossing": constant_cost | {"limit": 0.2, "kind": "chance", "threshold": 40},
    }
    run = train(SLIDER, tmp_path, steps=2000, overrides={"constraints": constraints}, quiet=True)
    with pytest.raises(UserError, match=r"return of [^,]*, crossing costs 1 as a chance[^;]*$"):
        export(run.run, tmp_path / "policy.onnx")
    export(run.run, tmp_path / "policy.onnx", allow_over_budget=True, **FAST_EXPORT_OPTIONS)
    results = evaluate(tmp_path / "policy.onnx").constraints.values()
    assert [(result.value, result.mean) for result in results] == [
        (40, 40),
        (pytest.approx(2), 40),
        (1, 40),
    ]
