"""The ranges that export derives for the frozen-reading guard, tested in simulation."""

import numpy as np
import pytest

from safe_agent.monitor.varying_ranges import add_varying_ranges
from safe_agent_deploy import Controller
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.safety.frozen_readings import FrozenReadingDetector
from safe_agent_sim.tasks.env_factory import load_env_factory

NUM_ENVS = 8


def drive_in_circles(observations):
    return np.tile(np.float32([0.3, 0.8]), (len(observations), 1))


@pytest.fixture(scope="module")
def rover():
    command = {"observations.command": {"term": "goal", "name": "speed"}}
    goal = {"goals.speed": {"low": [0], "high": [1], "every": 2}, "randomise.noise.command": 0.01}
    env_factory = load_env_factory("rover-goal", command | goal | {"episode_steps": 100})
    return env_factory, add_varying_ranges(env_factory.spec, env_factory, drive_in_circles, seed=0)


def count_faults(env_factory, spec, frozen_channel):
    """Count the environments with a fault within 0.5 s of the channel's last change."""
    indices = [i for i, label in enumerate(spec.labels) if label.startswith(f"{frozen_channel}.")]
    env, detector = env_factory.create_env(NUM_ENVS, seed=1), FrozenReadingDetector(spec, NUM_ENVS)
    previous, commands, faults = env.reset(), drive_in_circles(range(NUM_ENVS)), {}
    for index in range(10 + round(0.5 / spec.period)):
        observations = env.step(commands).observation[:, : len(spec.labels)].copy()
        if index >= 10:
            observations[:, indices] = previous[:, indices]
        faults |= detector.update(previous := observations, commands, spec.period)
    return len(faults)


@pytest.mark.parametrize(
    ("channel", "expected"), [("scan", NUM_ENVS), ("goal", NUM_ENVS), ("command", 0), ("none", 0)]
)
def test_only_varying_channels_are_reported_frozen(rover, channel, expected):
    assert count_faults(*rover, channel) == expected


def test_saturated_ray_is_outside_varying_range(rover):
    scan = rover[1].channels[0]
    assert max(high for _, high in filter(None, scan.varying)) == scan.max_range


def test_exported_ranges_accept_steady_motion(slider_bundle):
    assert all(channel.varying for channel in Bundle(slider_bundle).spec.channels)
    controller, speed = Controller(slider_bundle), 0.0
    controller.arm()
    for _ in range(200):
        speed = round(2 * controller.act([speed], elapsed=controller.spec.period).action.item(), 2)
    assert controller.state == "armed" and speed > 0.5
