"""A bundle with closed-form outputs, built without torch.

The robot observes position.left, position.right, velocity.left and velocity.right, and commands
right and then left. With p and v in that second order:

    action     gain · p + 0.1 · (sum of any history values), within ±1
    recovery   −action / 2
    predicted  speed: v.left;  tilt: v.right
    novelty    the sum of the positions
    fallback   −v / 10, or (0.25, −0.25) without a reading

Its values may all stay constant, so a test can repeat an observation.
"""

import time

import msgspec
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from safe_agent_deploy.bundle import loader
from safe_agent_deploy.bundle.manifest import Manifest, Provenance, TestVectors
from safe_agent_deploy.core.results import Evaluation, MonitorResult, ReturnResult
from safe_agent_deploy.core.spec import (
    Actuator,
    Channel,
    Constraint,
    FallbackSpec,
    HardLimit,
    RecoverySwitchSettings,
    Spec,
    Timing,
)

SIDES = ("left", "right")
DEFAULT_ACTION = [0.25, -0.25]
HOLD_FALLBACK = FallbackSpec("hold", tuple(DEFAULT_ACTION), (1, 0), (1.0, 1.0))
SPEC = Spec(
    task="analytic",
    period=0.02,
    episode_steps=10,
    channels=(
        Channel("position", SIDES, "m", ((-4, 4), (-4, 4)), varying=(None, None)),
        Channel("velocity", SIDES, "m/s", ((-50, 50), (-50, 50)), varying=(None, None)),
    ),
    actuators=(Actuator("right", -1, 1), Actuator("left", -1, 1)),
    constraints=(Constraint("speed", 10), Constraint("tilt", 5)),
    hard_limits=(HardLimit("reach", 0, -2, 2),),
    fallback=FallbackSpec("damp", tuple(DEFAULT_ACTION), (3, 2), (-0.1, -0.1)),
    timing=Timing(max_age=0.04, max_silence=30, max_faults=3),
)
SWITCH_SETTINGS = RecoverySwitchSettings({"speed": 3.0})


def make_spec(**changes):
    """Return `SPEC` with the fields in `changes` replaced."""
    return msgspec.structs.replace(SPEC, **changes)


def write_bundle(path, gain=0.5, recovery_switch=SWITCH_SETTINGS, over_budget=False, **changes):
    """Write a bundle whose spec has `changes` applied, and return `path`."""
    bundle_spec = make_spec(**changes)
    weights = np.zeros((bundle_spec.input_size, 5), np.float32)
    weights[1, 0] = weights[0, 1] = gain
    weights[4:, :2] = 0.1
    weights[2, 2] = weights[3, 3] = weights[0, 4] = weights[1, 4] = 1
    constants = {
        "to_action": weights[:, :2],
        "to_cost": weights[:, 2 : 2 + len(bundle_spec.constraints)],
        "to_novelty": weights[:, 4:],
        "low": -1,
        "high": 1,
        "recovery_gain": -0.5,
    }
    action, predicted, recovery, novelty = loader.OUTPUT_NAMES
    nodes = [
        helper.make_node("MatMul", [loader.INPUT_NAME, "to_action"], ["raw"]),
        helper.make_node("Clip", ["raw", "low", "high"], [action]),
        helper.make_node("MatMul", [loader.INPUT_NAME, "to_cost"], [predicted]),
        helper.make_node("Mul", [action, "recovery_gain"], [recovery]),
        helper.make_node("MatMul", [loader.INPUT_NAME, "to_novelty"], [novelty]),
    ]
    graph_input, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", None])
        for name in [loader.INPUT_NAME, *loader.OUTPUT_NAMES]
    )
    tensors = [
        numpy_helper.from_array(np.array(value, np.float32), name)
        for name, value in constants.items()
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "analytic", [graph_input], outputs, tensors),
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 20)],
    )
    result = Evaluation("analytic", 1, 10, 0, 0, 0, ReturnResult(0, 0), {}, MonitorResult(), 0)
    inputs = [0.2, 0.4] + [0.0] * (bundle_spec.input_size - 2)
    manifest = Manifest(
        spec=bundle_spec,
        handover=recovery_switch,
        monitor_off=result,
        monitor_on=result,
        over_budget=over_budget,
        provenance=Provenance("none", 0, 0, {}),
        task={},
        test_vectors=TestVectors([inputs], {action: [[0.4 * gain, 0.2 * gain]]}),
    )
    metadata = {loader.MANIFEST_KEY: msgspec.json.encode(manifest).decode()}
    helper.set_model_props(model, metadata | {loader.CHECKSUM_KEY: loader.BLANK_CHECKSUM})
    path.write_bytes(loader.embed_checksum(model.SerializeToString()))
    return path


def wait_until(condition, seconds=30):
    """Poll `condition()`, and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {seconds} s"
        time.sleep(0.01)
    return value
