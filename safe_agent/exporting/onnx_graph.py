"""A policy and its monitor's networks as one ONNX graph, from raw observations to commands."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from safe_agent.models.losses import MAX_LOG_RATE
from safe_agent.models.networks import EnsembleMLP, Policy, apply_layers
from safe_agent.models.normalizer import Normalizer
from safe_agent.monitor.fitting import MonitorNetworks
from safe_agent_deploy.bundle.loader import INPUT_NAME, OUTPUT_NAMES
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.safety.guards import Guards

# Older than what onnx writes by default, so that the runtimes already on robots can read it.
_IR_VERSION, _OPSET = 10, 20


class OnnxGraph:
    """Builds the graph of `policy` and its monitor, with the outputs of `OUTPUT_NAMES`."""

    def __init__(self, policy: Policy, monitor: MonitorNetworks, spec: Spec) -> None:
        self._spec = spec
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        action, predicted_cost, recovery_action, novelty = OUTPUT_NAMES

        features = self._add_normalizer(policy.normalizer)
        center: ArrayLike = policy.center
        if policy.anchored_mask is not None:
            anchors = self._add_node("Gather", INPUT_NAME, policy.anchor_indices, axis=1)
            center = self._add_node(
                "Add", self._add_node("Mul", anchors, policy.anchored_mask), center
            )
        guards, unit_actions = Guards(spec), []
        for actor, output in [(policy.actor, action), (monitor.recovery.actor, recovery_action)]:
            unit_actions.append(self._add_node("Tanh", self._add_mlp(features, actor, 0)))
            command = self._add_node(
                "Add", self._add_node("Mul", unit_actions[-1], policy.half_range), center
            )
            command = self._add_node("Max", command, guards.action_low)
            self._add_node("Min", command, guards.action_high, output=output)

        if spec.constraints:
            inputs = self._add_node("Concat", features, unit_actions[0], axis=1)
            critics, scales = monitor.critics.mlp, monitor.critics.cost_scales
            log_costs = [self._add_mlp(inputs, critics, index) for index in range(len(scales))]
            bounded = self._add_node(
                "Min", self._add_node("Concat", *log_costs, axis=1), MAX_LOG_RATE
            )
            self._add_node("Mul", self._add_node("Exp", bounded), scales, output=predicted_cost)
        else:
            self._add_node("Slice", action, [0], [0], [1], output=predicted_cost)

        mean, whitening, _ = monitor.novelty
        standardized = self._add_node("Slice", features, [0], [len(mean)], [1])
        whitened = self._add_node("Gemm", standardized, whitening, -mean @ whitening)
        self._add_node("ReduceL2", whitened, [1], output=novelty)

    def serialize(self, metadata: Mapping[str, str]) -> bytes:
        """Return the ONNX file's bytes, with `metadata` as its model properties."""
        spec = self._spec
        action_size = len(spec.actuators)
        widths = [spec.input_size, action_size, len(spec.constraints), action_size, 1]
        observation, *outputs = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", width])
            for name, width in zip([INPUT_NAME, *OUTPUT_NAMES], widths, strict=True)
        )
        model = helper.make_model(
            helper.make_graph(self._nodes, "policy", [observation], outputs, self._constants),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
            producer_name="safe-agent",
        )
        helper.set_model_props(model, dict(metadata))
        content: bytes = model.SerializeToString()
        return content

    def _add_normalizer(self, normalizer: Normalizer) -> str:
        width = normalizer.input_size
        values = self._add_node("Concat", *[INPUT_NAME] * normalizer.features_per_value, axis=1)
        values = self._add_node("Sub", values, normalizer.offset[:width])
        values = self._add_node("Mul", values, normalizer.scale[:width])
        return self._add_node(
            "Min", self._add_node("Max", values, normalizer.floor[:width]), Normalizer.CLIP
        )

    def _add_mlp(self, inputs: str, mlp: EnsembleMLP, member: int) -> str:
        def add_affine(bias: Tensor, values: str, weight: Tensor) -> str:
            return self._add_node("Gemm", values, weight[member], bias[member, 0])

        def add_activation(values: str) -> str:
            if mlp.activation == "relu":
                return self._add_node("Relu", values)
            return self._add_node("Mul", values, self._add_node("Sigmoid", values))

        return apply_layers(inputs, mlp.get_layers(slice(None)), add_affine, add_activation)

    def _add_node(
        self, op_type: str, *inputs: ArrayLike, output: str = "", **attributes: Any
    ) -> str:
        """Add a node, and return its output's name. Inputs other than names become constants."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = output or f"{op_type.lower()}{len(self._nodes)}"
        self._nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def _add_constant(self, value: ArrayLike) -> str:
        array, name = np.asarray(value), f"constant{len(self._constants)}"
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32)
        self._constants.append(numpy_helper.from_array(array, name))
        return name
