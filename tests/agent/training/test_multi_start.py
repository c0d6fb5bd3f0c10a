"""Multi-start scheduling, and the Euler integrator in the first part of a run."""

import csv

import numpy as np
import pytest
from msgspec.structs import replace

from safe_agent import UserError, train
from safe_agent.algorithms.registry import apply_overrides
from safe_agent.training.checkpoint_io import open_archive, write_archive
from safe_agent.training.multi_start import MultiStartScheduler
from safe_agent.training.runner import Runner, start_learner_thread
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from safe_agent_sim.tasks.env_factory import load_env_factory

SMALL_SETTINGS = {"robots": 4, "round_steps": 16, "trial_episodes": 2, "audit_episodes": 2}
SMALL_SETTINGS |= {"rounds_per_trial": 1, "rounds_per_audit": 1, "starts": 3, "heat_rounds": 3}
SMALL_SETTINGS |= {"euler_share": 0.75}


def load_hopper(**overrides):
    return load_env_factory("hopper-velocity", {"episode_steps": 10} | overrides)


def create_evaluation(reward, cost=0.0):
    result = summarize_episodes(
        [EpisodeStatistics(load_hopper().create_env(2)).run(lambda _: np.zeros((2, 3)))]
    )
    speed = replace(result.constraints["speed"], value=cost)
    return replace(
        result, return_=replace(result.return_, mean=reward), constraints={"speed": speed}
    )


def create_scheduler(overrides=SMALL_SETTINGS):
    return MultiStartScheduler(
        lambda start_index: [start_index], apply_overrides("cpo", {}, overrides)
    )


def create_runner():
    return Runner(load_hopper().create_env, "cpo", apply_overrides("cpo", {}, SMALL_SETTINGS), 0)


def run_iterations(runner, iterations):
    with start_learner_thread() as executor:
        for index in iterations:
            runner.run_iteration(executor, index / 14)
    return runner


def run_scheduler(evaluations, iteration_count):
    """Return the active start's index and its schedule progress, for each iteration."""
    scheduler = create_scheduler()
    history = []
    for index in range(iteration_count):
        (start,) = scheduler.learner
        history.append((start, scheduler.get_schedule_progress(index / iteration_count)))
        scheduler.record_iteration(evaluations[start], index / iteration_count)
    return zip(*history, strict=True)


def test_best_feasible_start_continues():
    evaluations = [create_evaluation(1), create_evaluation(5), create_evaluation(9, cost=100)]
    starts, progress = run_scheduler(evaluations, 40)
    assert starts == (0, 0, 0, 1, 1, 1, 2, 2, 2, *[1] * 31)
    assert max(progress[:10]) < 0.12
    assert progress[-1] > 0.95


@pytest.mark.parametrize(("iterations", "expected"), [(3, {0}), (5, {0}), (9, {0, 1})])
def test_short_run_skips_late_starts(iterations, expected):
    starts, _ = run_scheduler([create_evaluation(reward) for reward in (1, 2, 3)], iterations)
    assert set(starts) == expected


def test_schedule_advances_after_run_is_extended():
    scheduler, result = create_scheduler(), create_evaluation(1)
    for index in range(15):
        scheduler.record_iteration(result, index / 15)
    scheduler.record_iteration(result, 0.1)
    assert scheduler.get_schedule_progress(0.3) > scheduler.get_schedule_progress(0.1) + 0.1


def test_short_start_length_is_rejected():
    with pytest.raises(UserError, match="heat_rounds must be at least 24"):
        create_scheduler({"starts": 2, "heat_rounds": 23})


@pytest.mark.parametrize("interrupt_at", [2, 4, 10])
def test_resume_is_exact_with_several_starts(interrupt_at, tmp_path):
    interrupted = run_iterations(create_runner(), range(interrupt_at))
    write_archive(tmp_path / "state", interrupted.state_dict())
    with open_archive(tmp_path / "state") as state:
        (resumed := create_runner()).load_state_dict(state)
    observations = load_hopper().create_env(4).reset()
    expected = run_iterations(create_runner(), range(14)).learner.copy_policy()
    actual = run_iterations(resumed, range(interrupt_at, 14)).learner.copy_policy()
    np.testing.assert_array_equal(actual.act(observations), expected.act(observations))


def test_euler_switch_is_reversible():
    def step_once(env):
        env.reset()
        return env.step(np.full((2, 3), 0.5)).observation

    switched, restored = load_hopper().create_env(2), load_hopper().create_env(2)
    for env in (switched, restored):
        env.set_integrator(True)
    restored.set_integrator(False)
    exact, euler = load_hopper(), load_hopper(**{"physics.integrator": "euler"})
    euler_observation, restored_observation = step_once(switched), step_once(restored)
    np.testing.assert_array_equal(euler_observation, step_once(euler.create_env(2)))
    np.testing.assert_array_equal(restored_observation, step_once(exact.create_env(2)))
    assert np.abs(euler_observation - restored_observation).max() > 1e-4


def test_euler_applies_to_evaluation_but_not_validation(tmp_path):
    def train_hopper(name, euler_fraction):
        overrides = SMALL_SETTINGS | {
            "episode_steps": 10,
            "euler_share": euler_fraction,
            "warmup_rounds": 1,
        }
        train("hopper-velocity", tmp_path / name, steps=256, overrides=overrides, quiet=True)
        with (tmp_path / name / "metrics.csv").open() as file:
            first = next(csv.DictReader(file))["return"]
        with open_archive(tmp_path / name / "checkpoint.npz") as state:
            return first, state["loop"]["trials"]["simulator"]["world"]["physics"]["rough"]

    euler_return, ends_with_euler = train_hopper("euler", 0.9)
    exact_return, _ = train_hopper("exact", 0)
    assert euler_return != exact_return
    assert not ends_with_euler

    runner = run_iterations(create_runner(), [0])
    assert runner.state_dict()["explorers"]["world"]["physics"]["rough"]
    assert not runner.selector.validator.env.state_dict()["world"]["physics"]["rough"]
