import csv
import math

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from safe_agent import UserError, train
from safe_agent.training.run_directory import RunDirectory
from safe_agent_deploy.core.spec import Constraint
from support.helpers import SLIDER
from support.tabular_cmdp import evaluate_policy, train_policy


class BernoulliCost:
    """The speed is both the reward and the probability of a unit cost."""

    @staticmethod
    def sample_initial_states(rng, num_envs):
        return np.zeros(num_envs, int)

    @staticmethod
    def step(rng, state, time, speed):
        return speed, [rng.random(len(speed)) < speed], state


def read_metrics(run):
    with (run / "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("algo", "signal", "rule"),
    [
        ("pdo-td3", "episodes", "pid"),
        ("pdo-ddpg", "episodes", "ascent"),
        ("pdo-ddpg", "critic", "pid"),
    ],
)
def test_learns_high_return_within_limit(tmp_path, algo, signal, rule):
    overrides = {"multiplier.signal": signal, "multiplier.rule": rule}
    best = train(SLIDER, tmp_path, algo=algo, steps=30_000, overrides=overrides, quiet=True).best
    assert not best.list_failures() and 30 < best.return_.mean <= 44


def test_zero_multiplier_violates_limit(tmp_path):
    train(SLIDER, tmp_path, steps=10_000, overrides={"multiplier.rule": "fixed"}, quiet=True)
    last = read_metrics(tmp_path)[-1]
    assert float(last["return"]) > 70 and float(last["cost/speed"]) == 40


def test_seeded_run_is_deterministic(tmp_path):
    def train_weights(name, seed):
        run = train(SLIDER, tmp_path / name, seed=seed, steps=2500).run
        with np.load(run / "best.npz") as archive:
            return [archive[key].tolist() for key in archive]

    assert train_weights("first", 3) == train_weights("again", 3) != train_weights("other", 4)


def test_numpy_arguments_are_accepted(tmp_path):
    overrides = {"constraints.speed.limit": np.float64(9), "hidden": np.array([8])}
    result = train(SLIDER, tmp_path, seed=np.int64(1), steps=1e3, overrides=overrides, quiet=True)
    assert RunDirectory(tmp_path).load_best().result == result.best
    assert result.best.constraints["speed"].limit == 9


def test_cpo_logs_case_kl_and_bounds(tmp_path):
    train(SLIDER, tmp_path, algo="cpo", steps=20_000, quiet=True)
    rows = read_metrics(tmp_path)
    assert "constrained" in {row["case"] for row in rows} <= {"free", "constrained", "recovery"}
    for row in rows:
        assert float(row["kl"]) <= 0.02
        assert (row["multiplier/speed"] == "") == (row["case"] == "recovery")
        reward_bound, cost_bound = float(row["bound/reward_loss"]), float(row["bound/excess/speed"])
        if float(row["step_fraction"]) == 0:
            assert reward_bound == cost_bound == 0
            continue
        # Each bound is √(2 KL) γ ε / (1 − γ)², where ε is the largest |(π′/π − 1) · advantage|.
        # Here γ is 0.8, and one step's reward and cost are at most 2 and 1.
        factor = math.sqrt(2 * float(row["kl"])) * 0.8 / 0.2**2
        assert 0.01 < reward_bound / factor < 20 and 0.01 < cost_bound / factor < 10
        assert cost_bound != reward_bound


def test_apdo_equals_ppo_until_multiplier_adjustment(tmp_path):
    def train_multipliers(algo):
        train(SLIDER, tmp_path / algo, algo=algo, steps=4000, quiet=True)
        return [row["multiplier/speed"] for row in read_metrics(tmp_path / algo)]

    ppo, apdo = train_multipliers("pdo-ppo"), train_multipliers("apdo")
    assert ppo[:4] == apdo[:4] and ppo[4] != apdo[4]


def test_cost_shaping_increases_margin():
    constraints = [Constraint("cost", 3)]

    def train_mean_cost(weight):
        shaping = {"weight": weight, "horizon": 1}
        policy = train_policy("cpo", BernoulliCost, constraints, 60, use_last=True, shaping=shaping)
        return evaluate_policy(policy, BernoulliCost, constraints).constraints["cost"].mean

    # The predicted probability of a cost equals the mean cost, so a weight of 1 counts it twice.
    assert train_mean_cost(1) / train_mean_cost(0) == pytest.approx(0.5, abs=0.15)


def test_csv_and_tensorboard_metrics_match(slider_run):
    rows = read_metrics(slider_run)
    events = EventAccumulator(str(slider_run / "tensorboard")).Reload()
    assert len(rows) > 50
    for tag in ("return", "cost/speed", "multiplier/speed"):
        scalars = events.Scalars(tag)
        assert [scalar.step for scalar in scalars] == [int(row["steps"]) for row in rows]
        expected = [float(row[tag]) for row in rows]
        assert [scalar.value for scalar in scalars] == pytest.approx(expected, rel=1e-4)


def test_diverging_simulation_is_reported(tmp_path):
    with pytest.raises(UserError, match="every simulation diverged"):
        train(
            SLIDER,
            tmp_path,
            steps=10_000,
            overrides={
                "reset.motion.scale": 1e12,
                "reset.pose": {"term": "position_noise", "scale": 1e12},
            },
            quiet=True,
        )


def test_diverging_learner_is_reported(tmp_path):
    with pytest.raises(UserError, match="diverged to NaN"):
        train(SLIDER, tmp_path, steps=10_000, overrides={"critic_lr": 1e30}, quiet=True)


def test_terminal_shows_live_table(tmp_path, monkeypatch, capsys):
    for name, value in [("TTY_COMPATIBLE", "1"), ("TTY_INTERACTIVE", "1"), ("TERM", "xterm")]:
        monkeypatch.setenv(name, value)
    train(SLIDER, tmp_path, steps=2000)
    output = capsys.readouterr().err
    assert all(
        substring in output
        for substring in ["\x1b[", "multiplier", "cost speed", "steps/s", "left"]
    )
