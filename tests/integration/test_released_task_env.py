"""The first release trained `gym:SafeAgent/...` policies without the task's `step`."""

import json
import shutil

import msgspec
import numpy as np
import pytest

from safe_agent import evaluate, export, train
from safe_agent_deploy.bundle.loader import Bundle
from support.helpers import FAST_EXPORT_OPTIONS
from support.released import RELEASED, assert_contains

ARM_REACH = "gym:SafeAgent/arm-reach-v0"


@pytest.mark.usefixtures("skip_monitor_fitting")
def test_released_run_resumes_and_exports_without_step(tmp_path):
    directory = shutil.copytree(RELEASED / "runs/gym-arm-reach", tmp_path / "run")
    export(directory, tmp_path / "new.onnx", allow_over_budget=True, **FAST_EXPORT_OPTIONS)
    bundle = Bundle(tmp_path / "new.onnx")
    assert bundle.spec.fallback.kind == "hold"
    assert not any(actuator.reach for actuator in bundle.spec.actuators)
    vectors = Bundle(RELEASED / "gym-arm-reach.onnx").manifest.test_vectors
    actions = bundle.network.run(np.array(vectors.inputs, np.float32))[0]
    np.testing.assert_allclose(actions, vectors.outputs["action"], atol=1e-5)
    assert evaluate(tmp_path / "new.onnx", episodes=2).episodes == 2
    assert train(ARM_REACH, directory, resume=True, steps=2000, quiet=True).steps >= 2000


@pytest.mark.parametrize("task", [None, ARM_REACH])
def test_released_bundle_evaluates_without_step(task):
    expected = json.loads((RELEASED / "gym-arm-reach-evaluation.json").read_text())
    assert expected.pop("success_rate") is None, "the release did not read `is_success`"
    actual = evaluate(RELEASED / "gym-arm-reach.onnx", task=task, episodes=4)
    assert_contains(msgspec.to_builtins(actual), expected)
