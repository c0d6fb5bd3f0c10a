import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from safe_agent.exporting.onnx_graph import OnnxGraph
from safe_agent_deploy.bundle.loader import OUTPUT_NAMES, Network
from support.helpers import create_env, create_random_monitor_networks, create_random_policy

OBSERVATIONS = np.random.default_rng(0).normal(0, 10, (200, 4)).astype(np.float32)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_reference_evaluator_and_runtime_match_torch(activation):
    spec = create_env().spec
    policy = create_random_policy(spec, 0, activation)
    monitor = create_random_monitor_networks(spec, policy)
    content = OnnxGraph(policy, monitor, spec).serialize({})
    onnx.checker.check_model(content, full_check=True)
    expected = monitor.compute_outputs(policy, OBSERVATIONS)
    assert np.abs(expected["action"] - expected["recovery_action"]).mean() > 0.1
    reference = ReferenceEvaluator(content).run(None, {"observation": OBSERVATIONS})
    for outputs in (reference, Network(content).run(OBSERVATIONS)):
        for name, actual in zip(OUTPUT_NAMES, outputs, strict=True):
            np.testing.assert_allclose(actual, expected[name], rtol=1e-3, atol=1e-4)
        assert (outputs[2] >= [-0.3, -1]).all() and (outputs[2] <= [2.1, 1]).all()
