"""Which terminations fail an episode, in a task file and in a Gymnasium env."""

import math
from contextlib import closing

import numpy as np
import pytest

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from safe_agent_sim.gym.env import TaskEnv
from safe_agent_sim.model.task import list_builtin_tasks, load_task
from safe_agent_sim.remote.cluster import Servers, SimulationCluster
from safe_agent_sim.tasks.env_factory import load_env_factory, restore_env_factory
from support.gym_envs import STEPS, Cart
from support.helpers import SLIDER

PAST_END = {"term": "joint_outside", "joint": "rail", "high": 0.5}
HARMLESS = PAST_END | {"harmless": True}
HARD_LIMIT = {"safety.hard_limits.fast": {"channel": "velocity", "high": 0.6}}
ALWAYS = {"term": "overspeed", "joint": "rail", "threshold": -9}
ENV_OVERRIDES = {"constraints.cost.limit": 100, "episode_steps": STEPS}


def run_slider(env):
    """Only the first of four envs moves towards `PAST_END`."""
    return EpisodeStatistics(env).run(lambda _: np.array([[0.4], [-0.4], [-0.4], [-0.4]]))


@pytest.mark.parametrize("constraints", [{}, {"constraints": {}}])
@pytest.mark.parametrize(
    ("overrides", "expected_count"),
    [
        ({"terminations.end": PAST_END}, 1),
        ({"terminations.end": PAST_END | {"harmless": False}}, 1),
        ({"terminations.end": HARMLESS}, 0),
        ({"terminations": {"end": HARMLESS, "crash": PAST_END}}, 1),
        ({"terminations": {"end": HARMLESS, "crash": PAST_END | {"high": 99}}}, 0),
        ({"terminations.end": PAST_END, "success": PAST_END}, 0),
        ({"terminations.end": PAST_END, "success": PAST_END | {"high": 99}}, 1),
    ],
)
def test_termination_fails_unless_successful_or_harmless(overrides, expected_count, constraints):
    result = summarize_episodes(
        [run_slider(load_env_factory(SLIDER, overrides | constraints).create_env(4))]
    )
    assert result.ended_early == 1
    assert result.over_a_limit == result.failed_terminations == expected_count
    assert len(result.list_failures()) == expected_count
    assert ("1 episodes FAILED" in result.describe()) == bool(expected_count)


def test_harmless_termination_is_not_a_success():
    overrides = {"terminations.end": HARMLESS, "success": PAST_END | {"high": 99}}
    assert (
        summarize_episodes(
            [run_slider(load_env_factory(SLIDER, overrides).create_env(4))]
        ).success_rate
        == 0
    )


def test_hard_limit_is_never_harmless_and_is_counted_once():
    too_fast = ALWAYS | {"threshold": 0.6, "harmless": True}
    env = load_env_factory(SLIDER, HARD_LIMIT | {"terminations.fast": too_fast}).create_env(1)
    env.reset()
    while not (step := env.step(np.ones((1, 1)))).done[0]:
        pass
    assert env.terms.termination_terms["fast"][0] and step.failed[0]
    result = summarize_episodes([EpisodeStatistics(env).run(lambda _: np.ones((1, 1)))])
    assert (result.over_a_limit, result.stopped, result.failed_terminations) == (1, 1, 0)


def test_harmless_must_be_a_boolean():
    with pytest.raises(UserError, match=r"terminations\.end\.harmless.*bool"):
        load_env_factory(SLIDER, {"terminations.end": PAST_END | {"harmless": "no"}}).create_env(1)


@pytest.mark.parametrize("name", list_builtin_tasks())
def test_builtin_terminations_are_all_failures(name):
    assert not any(entry.get("harmless") for entry in load_task(name).config.terminations.values())


def test_harmless_flag_passes_through_server_messages():
    env_factory = load_env_factory(SLIDER, {"terminations.end": HARMLESS})
    with closing(SimulationCluster(env_factory, Servers(), shard_count=2)) as cluster:
        episodes = run_slider(cluster.create_env(4, seed=0, threads=1))
    assert episodes.harmless.tolist() == episodes.terminated.tolist() == [True, False, False, False]


def test_episode_state_keeps_harmless_and_loads_without_it():
    env_factory = load_env_factory(SLIDER, {"terminations.end": HARMLESS})
    state, restored = (
        run_slider(env_factory.create_env(4)).state_dict(),
        EpisodeStatistics(env_factory.create_env(4)),
    )
    restored.load_state_dict(state)
    assert summarize_episodes([restored]).failed_terminations == 0
    del state["harmless"]
    restored.load_state_dict(state)
    assert summarize_episodes([restored]).failed_terminations == 1


class TerminatingCart(Cart):
    """Terminates on its third step, with `final_info`."""

    def __init__(self, final_info, value_count=5):
        super().__init__()
        self._final_info, self._value_count = final_info, value_count

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        terminated = self._step_count == 3
        info |= self._final_info if terminated else {}
        cost = [info["cost"]] if self._value_count == 6 else []
        return observation, reward, *cost, terminated, False, info


def evaluate_env(make_env, overrides):
    env = load_env_factory(make_env, ENV_OVERRIDES | overrides).create_env(2)
    return summarize_episodes([EpisodeStatistics(env).run(lambda _: np.ones((2, 1)))])


@pytest.mark.parametrize("value_count", [5, 6])
@pytest.mark.parametrize(
    ("final_info", "overrides", "expected_count"),
    [
        ({}, {}, 2),
        ({"is_success": False}, {}, 2),
        ({"is_success": math.nan}, {}, 2),
        ({"is_success": np.float32(1)}, {}, 0),
        ({"success": np.True_}, {}, 0),
        ({"is_success": False, "success": True}, {}, 2),
        ({"harmless": True}, {}, 0),
        ({}, {"harmless_terminations": True}, 0),
        ({"harmless": False}, {"harmless_terminations": True}, 2),
        ({"goal_met": True}, {"success_key": "goal_met"}, 0),
        ({"success": True}, {"success_key": "goal_met"}, 2),
    ],
)
def test_env_declares_success_or_harmless(final_info, overrides, expected_count, value_count):
    result = evaluate_env(lambda: TerminatingCart(final_info, value_count), overrides)
    assert result.ended_early == 2
    assert result.over_a_limit == result.failed_terminations == expected_count


@pytest.mark.parametrize(
    ("overrides", "expected_count"),
    [
        ({"terminations.end": ALWAYS}, 2),
        ({"terminations.end": ALWAYS | {"harmless": True}}, 0),
        ({"terminations.end": ALWAYS, "success": ALWAYS}, 0),
    ],
)
def test_task_env_reports_the_kind_of_termination(overrides, expected_count):
    limits = {"constraints": {"speed": {"limit": 4}}}
    env = load_env_factory(lambda: TaskEnv(SLIDER, overrides), limits).create_env(2)
    result = summarize_episodes([EpisodeStatistics(env).run(lambda _: np.zeros((2, 1)))])
    assert (result.ended_early, result.failed_terminations) == (2, expected_count)


def test_env_success_rate_counts_truncated_episodes():
    result = evaluate_env(lambda: Cart(lambda speed: {"cost": 0, "is_success": speed > 0}), {})
    assert (result.success_rate, result.ended_early) == (1, 0)


def test_non_numeric_flag_is_rejected():
    with pytest.raises(UserError, match=r"info\['harmless'\] must be one number, got 'no'"):
        evaluate_env(lambda: TerminatingCart({"harmless": "no"}), {})


def test_termination_keys_are_stored_only_when_set(tmp_path):
    keys = {"harmless_terminations": True, "success_key": "goal_met"}
    assert not keys.keys() & load_env_factory("gym:Cart-v0", ENV_OVERRIDES).to_document().keys()
    stored = load_env_factory("gym:Cart-v0", ENV_OVERRIDES | keys).to_document()
    assert keys.items() <= restore_env_factory(stored, "the bundle", tmp_path).to_document().items()
