import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from safe_agent_deploy import UserError
from safe_agent_deploy.bundle.graph_limits import SHAPE_RULES, GraphLimits
from safe_agent_deploy.bundle.loader import INPUT_NAME, MANIFEST_KEY, Bundle, embed_checksum
from support import analytic_bundle
from support.memory_limit import run_limited_node_command


def make_constant(name, value, dtype=np.float32):
    return numpy_helper.from_array(np.array(value, dtype), name)


def make_subgraph(nodes, inputs, outputs):
    def make_value_infos(types):
        return [helper.make_tensor_value_info(name, type_, []) for name, type_ in types.items()]

    return helper.make_graph(nodes, "body", make_value_infos(inputs), make_value_infos(outputs))


LOOP_BODY = make_subgraph(
    [make_node("Identity", ["condition"], ["next"]), make_node("Neg", ["x"], ["y"])],
    {"index": TensorProto.INT64, "condition": TensorProto.BOOL, "x": TensorProto.FLOAT},
    {"next": TensorProto.BOOL, "y": TensorProto.FLOAT},
)
BRANCH = make_subgraph([make_node("Neg", ["low"], ["y"])], {}, {"y": TensorProto.FLOAT})
CONSTANTS = [
    make_constant("count", 2**60, np.int64),
    make_constant("shape", [30_000, 30_000], np.int64),
    make_constant("row", np.zeros((1, 30_000))),
    make_constant("column", np.zeros((30_000, 1))),
    make_constant("indices", np.zeros(30_000), np.int64),
]
DOUBLING_NODES = [make_node("Concat", [f"x{n}"] * 2, [f"x{n + 1}"], axis=1) for n in range(40)]


@pytest.fixture
def model(tmp_path):
    return onnx.load(analytic_bundle.write_bundle(tmp_path / "policy.onnx"))


def save_bundle(model, path):
    path.write_bytes(embed_checksum(model.SerializeToString()))
    return path


def add_nodes(model, nodes):
    """Make `novelty` depend on the last of `nodes`, so that onnxruntime cannot prune them."""
    model.graph.initializer.extend(CONSTANTS)
    model.graph.node[-1].output[0] = "original"
    reduction = make_node("ReduceL2", nodes[-1].output, ["norm"])
    model.graph.node.extend(
        [*nodes, reduction, make_node("Add", ["original", "norm"], ["novelty"])]
    )
    return model


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([make_node("Loop", ["count", "", "low"], ["z"], body=LOOP_BODY)], "operator 'Loop'"),
        ([make_node("ConstantOfShape", ["shape"], ["z"])], "operator 'ConstantOfShape'"),
        ([make_node("Add", ["row", "column"], ["z"])], "exceed 50,000,000 elements"),
    ],
)
def test_expensive_bundle_is_rejected_under_memory_limit(model, tmp_path, nodes, message):
    path = save_bundle(add_nodes(model, nodes), tmp_path / "expensive.onnx")
    result = run_limited_node_command("inspect", path)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([make_node("If", ["low"], ["z"], then_branch=BRANCH, else_branch=BRANCH)], "'If'"),
        ([make_node("Scan", ["row"], ["z"], body=BRANCH, num_scan_inputs=1)], "'Scan'"),
        ([make_node("Expand", ["low", "shape"], ["z"])], "'Expand'"),
        ([make_node("Tile", ["row", "shape"], ["z"])], "'Tile'"),
        ([make_node("Neg", ["row"], ["z"], domain="custom")], "'custom.Neg'"),
        ([make_node("Neg", ["row"], ["z"], body=BRANCH)], "subgraphs"),
        ([make_node("MatMul", ["column", "row"], ["z"])], "elements"),
        ([make_node("Gemm", ["row", "row"], ["z"], transA=1)], "elements"),
        ([make_node("Gather", ["row", "indices"], ["z"])], "elements"),
        ([make_node("Neg", [INPUT_NAME], ["x0"]), *DOUBLING_NODES], "elements"),
        (
            [make_node("Gemm", [INPUT_NAME, INPUT_NAME], ["z"], transB=1)],
            "faster than the batch size",
        ),
        ([make_node("Neg", ["low"], [f"z{n}"]) for n in range(4000)], "maximum is 4,000"),
        ([make_node("Neg", ["low"], ["row"])], "already defined"),
        ([make_node("Neg", ["undefined"], ["z"])], "Neg node is invalid"),
    ],
)
def test_expensive_or_invalid_nodes_are_rejected(model, nodes, message):
    with pytest.raises(UserError, match=message):
        GraphLimits(add_nodes(model, nodes).SerializeToString())


def test_operation_count_is_limited(model):
    square = make_constant("square", np.zeros((1500, 1500)))
    model.graph.initializer.append(square)
    nodes = [make_node("MatMul", ["square", "square"], [name]) for name in "xyz"]
    with pytest.raises(UserError, match="10,000,000,000 operations"):
        GraphLimits(add_nodes(model, nodes).SerializeToString())


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda model: model.functions.add(name="Clip"), "functions"),
        (lambda model: model.graph.sparse_initializer.add(dims=[2**40]), "sparse initializers"),
        (lambda model: model.graph.initializer[0].dims.append(2**30), "does not hold the data"),
        (lambda model: model.graph.initializer.add(name="x", data_type=8), "float32 or int64"),
        (lambda model: model.graph.initializer.append(make_constant("low", 0)), "same name"),
        (lambda model: model.opset_import.add(version=6), "opset must be 13"),
    ],
)
def test_unsupported_model_fields_are_rejected(model, modify, message):
    modify(model)
    with pytest.raises(UserError, match=message):
        GraphLimits(model.SerializeToString())


@pytest.mark.parametrize(
    ("suffix", "message"),
    [(b"\x3a\x00", "graph occurs twice"), (b"\x72\x00" * 300_000, "200,000 protobuf fields")],
    ids=["second graph", "empty metadata entries"],
)
def test_appended_protobuf_fields_are_rejected(model, suffix, message):
    with pytest.raises(UserError, match=message):
        GraphLimits(model.SerializeToString() + suffix)


def test_test_vector_count_is_included_in_the_limit(model, tmp_path):
    add_nodes(model, [make_node("Add", ["original", "row"], ["z"])])
    (entry,) = [entry for entry in model.metadata_props if entry.key == MANIFEST_KEY]
    manifest = json.loads(entry.value)
    manifest["test_vectors"]["inputs"] *= 1000
    entry.value = json.dumps(manifest)
    with pytest.raises(UserError, match=r"test vectors: .*exceed 50,000,000 elements"):
        Bundle(save_bundle(model, tmp_path / "vectors.onnx"))


def test_corrupt_graph_raises_only_user_error(model):
    del model.metadata_props[:]
    content, rng, rejection_count = model.SerializeToString(), np.random.default_rng(0), 0
    for _ in range(1000):
        corrupt = bytearray(content)
        corrupt[rng.integers(len(content))] = rng.integers(256)
        try:
            GraphLimits(bytes(corrupt))
        except UserError:
            rejection_count += 1
    assert 100 < rejection_count < 1000


@pytest.mark.parametrize(
    ("operator", "shapes", "attributes"),
    [
        ("Max", [(3, 1, 2), (4, 1), ()], {}),
        ("Gemm", [(2, 3), (3, 4)], {}),
        ("Gemm", [(3, 2), (4, 3)], {"transA": 1, "transB": 1}),
        ("MatMul", [(5, 1, 2, 3), (6, 3, 4)], {}),
        ("MatMul", [(3,), (6, 3, 4)], {}),
        ("MatMul", [(2, 3), (3,)], {}),
        ("Concat", [(2, 3), (2, 4)], {"axis": -1}),
        ("Gather", [(2, 3, 4), (5, 6)], {"axis": -2}),
    ],
)
def test_shape_rules_match_reference_evaluator(operator, shapes, attributes):
    inputs = {f"x{index}": np.zeros(shape, np.int64) for index, shape in enumerate(shapes)}
    node = make_node(operator, list(inputs), ["y"], **attributes)
    (expected,) = ReferenceEvaluator(node).run(None, inputs)
    assert SHAPE_RULES[operator](shapes, attributes)[0] == expected.shape
