"""The policy gets the same input, and gives the same command, in training and on the robot."""

import numpy as np
import pytest

from safe_agent.exporting.onnx_graph import OnnxGraph
from safe_agent_deploy.bundle.loader import Network
from safe_agent_deploy.core.spec import RecoverySwitchSettings
from safe_agent_deploy.safety.supervisor import Supervisor
from support.helpers import create_env, create_random_monitor_networks, create_random_policy

NUM_ENVS, MEASUREMENT_SIZE = 3, 4
HISTORY_OVERRIDES = {
    "observations__past": {"term": "history", "steps": 2, "channels": ["velocity"]},
    "observations__last": {"term": "previous_action"},
    "observations__privileged_mass": {"term": "dynamics", "of": "mass", "privileged": True},
    "randomise": {"mass": [0.5, 2], "noise": {"position": 0.01}, "sensor_delay": [0, 2]},
    "safety__hard_limits": {},
}
ANCHOR_OVERRIDES = {"actions__servos": {"term": "actuators", "step": [0.3, 0.05]}}


def make_supervisor(spec):
    policy = create_random_policy(spec)
    network = Network(
        OnnxGraph(policy, create_random_monitor_networks(spec, policy), spec).serialize({})
    )
    supervisor = Supervisor(network, spec, [RecoverySwitchSettings()] * NUM_ENVS)
    for state_machine in supervisor.state_machines:
        state_machine.arm(now=0.0)
    return policy, network, supervisor


def test_input_layout():
    env = create_env(num_envs=NUM_ENVS, safety__max_rate={}, **HISTORY_OVERRIDES)
    observations = [env.reset()]
    commands = np.random.default_rng(0).uniform(-0.3, 1, (5, NUM_ENVS, 2))
    observations += [env.step(command).observation for command in commands]
    hold_action = np.clip(observations[0][:, [1, 0]], -0.3, 1)
    for step_index, previous_action in enumerate([hold_action, *commands]):
        earlier = [observations[max(step_index - lag, 0)][:, 2:MEASUREMENT_SIZE] for lag in (1, 2)]
        np.testing.assert_allclose(
            observations[step_index][:, MEASUREMENT_SIZE:10],
            np.hstack([previous_action, *earlier]),
            atol=1e-6,
        )
    restarted = env.reset(np.array([True, False, False]))
    np.testing.assert_array_equal(restarted[0, 6:10], np.tile(restarted[0, 2:MEASUREMENT_SIZE], 2))
    np.testing.assert_array_equal(restarted[1:], observations[-1][1:])


@pytest.mark.parametrize("overrides", [{}, ANCHOR_OVERRIDES])
def test_supervisor_input_matches_simulation(overrides):
    env = create_env(num_envs=NUM_ENVS, **HISTORY_OVERRIDES, **overrides)
    spec, (policy, _, supervisor) = env.spec, make_supervisor(env.spec)
    observations = env.reset()
    for _ in range(20):
        commands = supervisor.step(observations[:, :MEASUREMENT_SIZE], now=0.0, elapsed=spec.period)
        np.testing.assert_allclose(supervisor.inference.inputs, observations[:, :10], atol=1e-4)
        observations = env.step(policy.act(observations)).observation
        assert {command.source for command in commands} == {"policy"}
        applied = [command.action for command in commands]
        np.testing.assert_allclose(applied, env.world.physics.commands, atol=1e-4)


def test_faulty_reading_is_not_kept_in_history():
    *_, supervisor = make_supervisor(create_env(**HISTORY_OVERRIDES).spec)
    for value in (0.1, np.nan, 0.3):
        commands = supervisor.step(
            np.full((NUM_ENVS, MEASUREMENT_SIZE), value, "f4"), now=0.0, elapsed=0.02
        )
    assert commands[0].source == "policy"
    np.testing.assert_allclose(supervisor.inference.inputs[:, 6:], 0.3)


def test_actor_and_graph_ignore_privileged_values():
    env = create_env(num_envs=NUM_ENVS, **HISTORY_OVERRIDES)
    (policy, network, _), observations = make_supervisor(env.spec), env.reset()
    assert (env.spec.input_size, observations.shape[1]) == (10, 13)
    assert "privileged_mass" not in env.spec.layout
    masked = np.hstack([observations[:, :10], np.full((NUM_ENVS, 3), np.nan, "f4")])
    np.testing.assert_array_equal(policy.act(masked), policy.act(observations))
    np.testing.assert_allclose(
        network.run(observations[:, :10].copy())[0], policy.act(observations), atol=1e-5
    )


def test_anchored_actions_stay_within_step():
    policy, network, _ = make_supervisor(create_env(**ANCHOR_OVERRIDES).spec)
    observations = (
        np.random.default_rng(0).uniform([-1, -0.3, -9, -9], [1, 2.1, 9, 9], (300, 4)).astype("f4")
    )
    actions, _, recoveries, _ = network.run(observations)
    np.testing.assert_allclose(actions, policy.act(observations), atol=1e-5)
    for commands in (actions, recoveries):
        max_offsets = np.abs(commands - observations[:, [1, 0]]).max(axis=0)
        assert (max_offsets <= [0.30001, 0.05001]).all() and (max_offsets > [0.1, 0.02]).all()
        assert (commands >= [-0.3, -1]).all() and (commands <= [2.1, 1]).all()
