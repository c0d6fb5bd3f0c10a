"""The exported policy receives the gait clock that it was trained with."""

import numpy as np

from safe_agent.evaluation.evaluator import ClosedLoopEvaluator
from safe_agent.exporting.onnx_graph import OnnxGraph
from safe_agent_deploy.bundle.loader import Network
from safe_agent_deploy.core.spec import RecoverySwitchSettings
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import create_random_monitor_networks, create_random_policy


def test_supervisor_inputs_equal_the_training_observations():
    overrides = {"episode_steps": 10, "goals.command.standing": 0.5, "goals.command.every": 0.06}
    env_factory = load_env_factory("quadruped-velocity", overrides)
    spec, clocks = env_factory.spec, []
    policy = create_random_policy(spec)
    graph = OnnxGraph(policy, create_random_monitor_networks(spec, policy), spec)

    def compare_inputs(step):
        # A reset of no env returns the current observations.
        expected = step.env.reset(np.zeros(step.env.num_envs, bool))[:, : spec.input_size]
        # On arming, the supervisor takes the measured pose as the previous action.
        columns = slice(None) if clocks else slice(-2, None)
        np.testing.assert_array_equal(step.inputs[:, columns], expected[:, columns])
        clocks.extend(np.hypot(*expected[:, -2:].T).round(4))

    evaluator = ClosedLoopEvaluator(Network(graph.serialize({})), spec, env_factory)
    evaluator.evaluate(RecoverySwitchSettings(), episodes=3, seed=0, on_step=compare_inputs)
    assert set(clocks) == {0, 1}
