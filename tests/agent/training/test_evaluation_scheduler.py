"""The use of a budget, on a simulated clock that only simulation steps advance."""

import time
from collections import Counter

import pytest

from safe_agent import train
from safe_agent_sim.envs.vec_env import TaskVecEnv
from support.helpers import SLIDER

TRAINING, EVALUATION, VALIDATION = 16, 3, 12
"""The number of envs, which identifies each."""
SETTINGS = {"robots": TRAINING, "trial_episodes": EVALUATION, "audit_episodes": VALIDATION}
SETTINGS |= {"round_steps": 12, "episode_steps": 20, "rounds_per_audit": 20, "rounds_per_trial": 4}
SETTINGS |= {"hidden": [4], "epochs": 1, "critic_epochs": 1}


def train_on_clock(monkeypatch, directory, get_step_seconds, **budget):
    """Return the result, and the seconds by env size. `get_step_seconds` takes a size and time."""
    seconds, step = Counter(), TaskVecEnv.step

    def run_timed_step(env, actions):
        seconds[env.num_envs] += get_step_seconds(env.num_envs, seconds.total())
        return step(env, actions)

    monkeypatch.setattr(TaskVecEnv, "step", run_timed_step)
    monkeypatch.setattr(time, "monotonic", lambda: seconds.total() + 1.0)
    overrides = SETTINGS | {"fast_share": 0}
    result = train(SLIDER, directory, algo="pdo-ppo", overrides=overrides, quiet=True, **budget)
    return result, seconds


@pytest.mark.parametrize(
    "get_load",
    [lambda now: 1, lambda now: 3 if now > 150 else 1, lambda now: 1 if now > 150 else 3],
)
def test_run_ends_at_its_time_budget(monkeypatch, tmp_path, get_load):
    def get_step_seconds(num_envs, now):
        return get_load(now) * (0.25 if num_envs == TRAINING else 0.02 * num_envs)

    result, seconds = train_on_clock(monkeypatch, tmp_path, get_step_seconds, minutes=5)
    assert 0.98 * 300 < result.seconds <= 300
    assert seconds[TRAINING] > 0.7 * 300
    # The reserve sufficed to validate a late policy.
    assert result.best_steps > 0.5 * result.steps


def test_step_budget_ignores_the_clock(monkeypatch, tmp_path):
    results = []
    for factor in (1, 1000):
        with monkeypatch.context() as patch:
            result, seconds = train_on_clock(
                patch, tmp_path / str(factor), lambda size, _, f=factor: f * size, steps=3000
            )
        results.append((result.best, {size: total / factor for size, total in seconds.items()}))
    assert results[0] == results[1]
