"""The navigation rewards, against values computed from the state."""

import numpy as np
import pytest

from support.helpers import create_env


def test_terms_equal_their_definitions():
    rewards = {
        "distance": {"term": "object_distance", "body": "rover", "objects": "obstacles"},
        "yaw": {"term": "yaw_rate", "body": "rover"},
        "change": {"term": "relative_action_change"},
    }
    env = create_env("rover-goal", rewards=rewards)
    env.reset()
    env.step(np.array([[0.1, 2.0]]))
    env.step(np.array([[0.35, 1.0]]))
    physics, centers = env.world.physics, env.world.arena.get_discs("obstacles").centers[0]
    expected = {
        "distance": np.linalg.norm(centers - physics.qpos[0, :2], axis=1).min(),
        "yaw": physics.qvel[0, 5] ** 2,
        # The command ranges are [-0.2, 0.8] and [-2, 2].
        "change": (0.25 / 0.5) ** 2 + (1 / 2) ** 2,
    }
    actual = {name: values[0] for name, values in env.terms.reward_terms.items()}
    assert actual == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(
    ("offset", "velocity", "expected"),
    [
        ([3, 4, 0], [0.3, 0.4, 0], 1),
        ([0, 0.1, 0], [0, 0.25, 0], 1),
        ([3, 4, 0], [0.6, 0.8, 0], 0.2),
        ([0, 0, 0], [0.25, 0, 0], 0.5),
    ],
)
def test_approach_peaks_at_the_desired_velocity(offset, velocity, expected):
    term = {"term": "approach", "body": "rover", "goal": "g", "speed": 0.5, "braking_distance": 0.2}
    goals = {"g": {"low": [0, 0, 0], "high": [0, 0, 0]}}
    env = create_env("rover-goal", rewards={"approach": term}, goals=goals)
    env.reset()
    physics = env.world.physics
    physics.qvel[0, :3] = velocity
    physics.update_derived_fields(None)
    env.world.goal("g").values[0] = physics.qpos[0, :3] + offset
    assert env.terms.compute_terms()[0] == pytest.approx([expected])
