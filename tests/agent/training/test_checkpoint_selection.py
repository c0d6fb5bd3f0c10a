from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from safe_agent.evaluation.fallback_baseline import FallbackBaseline
from safe_agent.training.checkpoint_io import open_archive, write_archive
from safe_agent.training.checkpoint_selection import (
    CheckpointCandidate,
    CheckpointSelector,
    PolicySnapshot,
)
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from safe_agent_sim.envs.vec_env import StepResult
from support.helpers import SLIDER, create_env
from support.validation import run_validation_slice


def create_constant_policy(command):
    return SimpleNamespace(act=lambda observations: np.full((len(observations), 1), command))


def select_command(*command_pairs):
    """Return the selected command. Each pair is (actual command, command that was evaluated)."""
    selector = CheckpointSelector(create_env(SLIDER, num_envs=8), slice_count=6, create_policy=None)
    for command, evaluated_command in command_pairs:
        evaluation = summarize_episodes(
            [
                EpisodeStatistics(create_env(SLIDER, num_envs=2)).run(
                    create_constant_policy(evaluated_command).act
                )
            ]
        )
        selector.add_candidate(
            CheckpointCandidate(
                PolicySnapshot(create_constant_policy(command), 0, None), evaluation
            )
        )
        for _ in range(10):
            run_validation_slice(selector)
    return selector.best.snapshot.policy.act([0]).item()


def test_selects_highest_feasible_return():
    assert select_command((1.0, 1.0), (0.2, 0.2), (0.45, 0.45), (0.9, 0.9), (0.3, 0.3)) == 0.45


def test_validation_rejects_optimistic_evaluation():
    assert select_command((0.2, 0.2), (0.9, 0.45)) == 0.2


class ScriptedEnv:
    """One-step episodes. An action is the reward and the mean cost; a cost is that ± `spread`."""

    num_envs = 16
    spec = replace(create_env(SLIDER).spec, episode_steps=1)

    def __init__(self, spread):
        self.signs = spread * (-1.0) ** np.arange(self.num_envs)
        self.batch_count = 0

    def reset(self):
        return np.zeros((self.num_envs, 1))

    def step(self, actions):
        self.batch_count += 1
        ended, costs = np.ones(self.num_envs, bool), (actions[:, 1] + self.signs)[:, None]
        return StepResult(self.reset(), actions[:, 0], costs, ~ended, ended, ~ended, ~ended, costs)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class ScriptedPolicy:
    """Its `values` are a return, then the mean cost of each successive call; the last repeats."""

    normalizer = SimpleNamespace(count=1)

    def __init__(self, *values):
        self.values = list(values)

    def act(self, observations):
        cost = self.values.pop(1) if len(self.values) > 2 else self.values[1]
        return np.tile([self.values[0], cost], (len(observations), 1))

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = list(state["values"])


def evaluate_scripted(policy, spread):
    return summarize_episodes([EpisodeStatistics(ScriptedEnv(spread)).run(policy.act)])


def create_selector(policies, spread=1.0, slices=10, fallback=None):
    """Offer each policy in turn, with `slices` validations after it. The cost limit is 4."""
    selector = CheckpointSelector(ScriptedEnv(spread), 1, ScriptedPolicy)
    selector.fallback = fallback and FallbackBaseline(evaluate_scripted(fallback, spread))
    for policy in policies:
        snapshot = PolicySnapshot(policy, 0, np.zeros(1))
        selector.add_candidate(CheckpointCandidate(snapshot, evaluate_scripted(policy, spread)))
        for _ in range(slices):
            run_validation_slice(selector)
    return selector


# With a spread of 1, the margin of n validations is 2.5 / √(16 n): 0.63, 0.44, 0.36, 0.31, ...
@pytest.mark.parametrize("order", [1, -1])
def test_pooling_accepts_a_far_better_policy_near_its_limit(order):
    selector = create_selector([ScriptedPolicy(10, 1), ScriptedPolicy(30, 3.6)][::order])
    assert (selector.best.result.return_.mean, selector.best.result.episodes) == (30, 48)
    assert selector.contender is None


@pytest.mark.parametrize(("first_cost", "expected_return"), [(4.1, 30), (5.0, 10)])
def test_pooling_reconsiders_only_a_violation_within_sampling_error(first_cost, expected_return):
    selector = create_selector([ScriptedPolicy(10, 1), ScriptedPolicy(30, 1, first_cost, 1)])
    assert selector.best.result.return_.mean == expected_return


def test_pooling_settles_a_policy_that_was_displaced():
    selector = create_selector([ScriptedPolicy(30, 3.6), ScriptedPolicy(10, 1)], slices=1)
    assert selector.best.result.return_.mean == 10
    assert selector.contender.result.return_.mean == 30
    run_validation_slice(selector)
    run_validation_slice(selector)
    assert selector.best.result.return_.mean == 30


@pytest.mark.parametrize(
    ("values", "validation_count"),
    [((30, 3.6, 3.6, 4.6), 3), ((30, 3.9), 6), ((10.2, 3.6), 0)],
    ids=["over the limit", "no margin in reach", "similar return"],
)
def test_pooling_stops_and_keeps_the_margin(values, validation_count):
    selector = create_selector([ScriptedPolicy(10, 1), ScriptedPolicy(*values)])
    assert selector.best.result.return_.mean == 10 and selector.contender is None
    assert selector.validator.env.batch_count == 1 + validation_count


def test_pooled_episodes_survive_a_checkpoint(tmp_path):
    selector = create_selector([ScriptedPolicy(10, 1), ScriptedPolicy(30, 3.6)], slices=2)
    assert selector.start_validation()
    write_archive(tmp_path / "state.npz", selector.state_dict())
    restored = create_selector([])
    with open_archive(tmp_path / "state.npz") as state:
        restored.load_state_dict(state)
    run_validation_slice(restored)
    assert (restored.best.result.return_.mean, restored.best.result.episodes) == (30, 48)


@pytest.mark.parametrize(("higher_return", "expected"), [(10.5, 10), (12, 12)])
def test_few_failed_episodes_win_at_a_similar_return(higher_return, expected):
    # Both have the margin, but half of the second policy's episodes cost 4.1.
    policies = [ScriptedPolicy(10, 1), ScriptedPolicy(higher_return, 3.1)]
    assert create_selector(policies).best.result.return_.mean == expected


@pytest.mark.parametrize(("cost", "expected"), [(3.9, 30), (4.1, 10)])
def test_margin_does_not_keep_a_policy_that_equals_the_fallback(cost, expected):
    policies = [ScriptedPolicy(10, 1), ScriptedPolicy(30, cost)]
    selector = create_selector(policies, fallback=ScriptedPolicy(10, 0))
    assert selector.best.result.return_.mean == expected
