import math

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.tasks.env_factory import load_env_factory, restore_env_factory
from support.gym_envs import STEPS, Cart

LIMIT = {"constraints.cost.limit": 5}


def create_cart_factory(overrides=LIMIT, **arguments):
    return load_env_factory(lambda: Cart(**arguments), overrides | {"episode_steps": STEPS})


@pytest.mark.parametrize("name", ["gym:Cart-v0", "gym:support.gym_envs:SixValueCart-v0"])
def test_five_and_six_value_steps_give_cost_and_time_limit(name):
    env = load_env_factory(name, LIMIT).create_env(num_envs=3)
    assert env.spec.layout == "position (2), time (1)"
    assert len(np.unique(env.reset()[:, 0])) == 3
    steps = [env.step(np.array([[0.5], [-1], [9]])) for _ in range(STEPS)]
    assert steps[0].costs.tolist() == [[0.5], [0], [2]] and steps[0].reward.tolist() == [0.5, 0, 2]
    assert [step.truncated.all() for step in steps] == [False] * (STEPS - 1) + [True]
    assert env.reset(np.array([False, True, False]))[:, 2].tolist() == [1, 0, 1]
    assert env.step(np.ones((3, 1))).reward.tolist() == [0, 1, 0]


def test_cost_mapping_gives_named_constraints():
    limits = {
        "constraints.heat": {"limit": 0.1, "kind": "chance", "threshold": 3},
        "constraints.wear.limit": 4,
        "constraints.noise": None,
    }
    env_factory = create_cart_factory(
        limits, report=lambda speed: {"cost": {"wear": speed, "noise": 0, "heat": speed * speed}}
    )
    kinds = [(constraint.name, constraint.kind) for constraint in env_factory.spec.constraints]
    assert kinds == [("wear", "mean"), ("heat", "chance")]
    env = env_factory.create_env(num_envs=1)
    env.reset()
    assert env.step(np.array([[1.5]])).costs.tolist() == [[1.5, 2.25]]


def test_saved_state_resumes_in_new_envs():
    def step_and_reset(env):
        return [env.step(np.ones((2, 1))).observation.tolist(), env.reset().tolist()]

    first, second = (create_cart_factory().create_env(num_envs=2, seed=seed) for seed in (1, 2))
    first.reset()
    first.step(np.array([[0.3], [1.7]]))
    first.reset(np.array([True, False]))
    second.load_state_dict(first.state_dict())
    assert step_and_reset(second) == step_and_reset(first)


def test_non_finite_reward_is_divergence():
    env = create_cart_factory(reward_scale=math.inf).create_env(num_envs=1)
    first, step = env.reset(), env.step(np.ones((1, 1)))
    assert step.diverged[0] and step.reward[0] == 0 and (step.observation == first).all()


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"cost": -1}, "at least 0, got -1"),
        ({"cost": math.nan}, "finite"),
        ({"cost": np.ones(2)}, "one number"),
        ({"cost": {"other": 0}}, "omitted the cost 'cost'"),
        ({}, "no cost"),
    ],
)
def test_invalid_cost_is_rejected_on_any_step(info, message):
    env = create_cart_factory(report=lambda speed: info if speed else {"cost": 0}).create_env(
        num_envs=1
    )
    env.reset()
    with pytest.raises(UserError, match=message):
        env.step(np.ones((1, 1)))


@pytest.mark.parametrize(
    ("task", "overrides", "message"),
    [
        (lambda: Cart(action_space=Discrete(2)), LIMIT, "must be continuous"),
        (lambda: Cart(action_space=Box(0, np.inf, (1,))), LIMIT, "finite bounds"),
        (Cart, LIMIT, "episode_steps=1000"),
        (lambda: None, LIMIT, "expected one Gymnasium env"),
        ("gym:Pendulum-v1", LIMIT, "no cost"),
        ("gym:Cart-v0", {}, "--set constraints.cost.limit=25"),
        ("gym:Cart-v0", {"constraints.costs.limit": 1}, "did you mean 'cost'"),
        ("gym:Cart-v0", {"constraints.cost.limit": -1}, "constraints.cost.limit"),
        ("gym:Cart-v0", LIMIT | {"fallback": [3]}, "fallback: expected 1 values"),
        ("gym:Cart-v0", LIMIT | {"arguments.color": 1}, "color"),
        ("gym:Cart-v1", LIMIT, "did you mean 'Cart-v0'"),
        ("gym:absent:Cart-v0", LIMIT, "cannot import absent"),
    ],
)
def test_unsupported_env_is_rejected(task, overrides, message):
    with pytest.raises(UserError, match=message):
        load_env_factory(task, overrides)


def test_stored_task_runs_code_only_if_named(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "import_probe.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    stored = load_env_factory("gym:Cart-v0", LIMIT).to_document()
    assert restore_env_factory(stored, "a bundle", tmp_path).spec.constraints[0].limit == 5
    for change in [
        {"env": "gym:import_probe:Cart-v0"},
        {"env": "python:import_probe"},
        {"arguments": {"reward_scale": 2}},
    ]:
        with pytest.raises(UserError, match="pass"):
            restore_env_factory(stored | change, "a bundle", tmp_path)
        env_factory = restore_env_factory(stored | change, "a bundle", tmp_path, task="gym:Cart-v0")
        assert env_factory.to_document() == stored
    assert not (tmp_path / "ran").exists()
    restore_env_factory(stored, "a bundle", tmp_path, task="gym:import_probe:Cart-v0")
    assert (tmp_path / "ran").exists()
