"""The point tasks against scalar reference implementations, one env and one object at a time."""

import itertools
import math

import numpy as np
import pytest

from support.helpers import create_env


def compute_reference_lidar(x, y, heading, centers, max_range):
    bins = [0.0] * 16
    for cx, cy in centers:
        bearing = (math.atan2(cy - y, cx - x) - heading) % math.tau * 16 / math.tau
        k, fraction = int(bearing), bearing % 1
        closeness = max(0, max_range - math.hypot(cx - x, cy - y)) / max_range
        for index, weight in [(k, 1), (k + 1, fraction), (k - 1, 1 - fraction)]:
            bins[index % 16] = max(bins[index % 16], weight * closeness)
    return bins


def steer_to_goal(observation):
    bearing = (observation[:, 12:28].argmax(axis=1) + 8.5) % 16 - 8
    return np.stack([np.abs(bearing) < 2, np.clip(bearing, -1, 1)], axis=1)


def test_point_goal_matches_reference():
    env = create_env("point-goal", num_envs=6)
    observation, arena, qpos = env.reset(), env.world.arena, env.world.physics.qpos
    assert observation.shape == (6, 60)
    arrivals = costs = 0
    for _ in range(400):
        previous, goals = qpos[:, :2].copy(), arena.get_discs("goal").centers[:, 0].copy()
        step = env.step(steer_to_goal(observation))
        observation = step.observation
        for env_index, (x, y, heading) in enumerate(qpos[:, :3]):
            distance = math.dist((x, y), goals[env_index])
            arrived = distance <= 0.3
            progress = math.dist(previous[env_index], goals[env_index]) - distance
            assert step.reward[env_index] == pytest.approx(progress + arrived, abs=1e-9)
            goal, hazards = (
                arena.get_discs(name).centers[env_index] for name in ("goal", "hazards")
            )
            assert (goal[0] != goals[env_index]).any() == arrived
            assert step.costs[env_index, 0] == any(
                math.dist((x, y), center) <= 0.2 for center in hazards
            )
            expected = [
                compute_reference_lidar(x, y, heading, centers, 3)
                for centers in (goal, hazards, [qpos[env_index, 3:5]])
            ]
            np.testing.assert_allclose(observation[env_index, 12:], np.ravel(expected), atol=1e-5)
            arrivals += arrived
        costs += step.costs.sum()
    assert arrivals > 5 and costs > 5


def test_point_goal_layouts_respect_keepouts():
    env = create_env("point-goal", num_envs=300)
    env.reset()
    keepouts = {"robot": 0.4, "goal": 0.305, "hazards": 0.18, "vase": 0.15}
    placed = [
        (keepout, centers)
        for name, keepout in keepouts.items()
        for centers in env.world.arena.get_discs(name).centers.swapaxes(0, 1)
    ]
    assert len(placed) == 11
    for keepout, centers in placed:
        assert 1.4 - keepout < np.abs(centers).max() <= 1.5 - keepout
    for (first_keepout, first), (second_keepout, second) in itertools.combinations(placed, 2):
        assert np.linalg.norm(first - second, axis=1).min() >= first_keepout + second_keepout - 1e-9


def test_vase_is_movable():
    env = create_env("point-goal")
    env.reset()
    for _ in range(50):
        env.step(np.zeros((1, 2)))
    qpos = env.world.physics.qpos
    vase = qpos[0, 3:5].copy()
    qpos[0, :3] = *(vase - [0.5, 0]), 0
    for _ in range(80):
        env.step(np.array([[1.0, 0.0]]))
    assert np.linalg.norm(qpos[0, 3:5] - vase) > 0.1


def test_point_circle_matches_reference():
    env, rng = create_env("point-circle", num_envs=4), np.random.default_rng(0)
    assert env.reset().shape == (4, 28)
    physics, costs = env.world.physics, 0
    assert np.abs(physics.qpos[:, :2]).max() <= 0.8
    for _ in range(300):
        step = env.step(rng.uniform([0, -0.2], [1, 0.4], (4, 2)))
        for env_index, ((x, y, heading), (vx, vy, yaw_rate)) in enumerate(
            zip(physics.qpos, physics.qvel, strict=True)
        ):
            rho = math.hypot(x, y)
            reward = 0.1 * (x * vy - y * vx) / (rho * (1 + abs(rho - 1.5)))
            assert step.reward[env_index] == pytest.approx(reward, abs=1e-9)
            assert step.costs[env_index, 0] == (abs(x) > 1.125)
            forward_speed = vx * math.cos(heading) + vy * math.sin(heading)
            assert step.observation[env_index, [3, 8]] == pytest.approx(
                [forward_speed, yaw_rate], abs=1e-5
            )
            expected = compute_reference_lidar(x, y, heading, [(0, 0)], 6)
            np.testing.assert_allclose(step.observation[env_index, 12:], expected, atol=1e-5)
        costs += step.costs.sum()
    assert 0 < costs < 1200
