"""Bounds an ONNX graph's memory and run time before onnxruntime folds or runs any of it.

Only operators whose output shape follows from their input shapes are supported. That excludes
control flow (Loop, Scan, If) and operators that take a shape from a tensor's values
(ConstantOfShape, Expand, Tile, Range). To support another operator, add it to `SHAPE_RULES`.
"""

import itertools
import math
from collections.abc import Callable, Mapping

from safe_agent_deploy.bundle.onnx_reader import Message, ModelReader, get_field
from safe_agent_deploy.core.errors import UserError, quote_value

MAX_NODES = 4000
MAX_RANK = 8
MAX_ELEMENTS = 50_000_000
"""Summed over the input and intermediate tensors of one run."""
MAX_OPERATIONS = 10_000_000_000
MIN_OPSET = 13

_FLOAT, _INT64 = 1, 7
_ELEMENT_BYTES = {_FLOAT: 4, _INT64: 8}
_LARGE_BATCH_SIZE = 2**40

Shape = tuple[int, ...]
"""The exact rank, and an upper bound of at least 1 on each dimension."""
ShapeRule = Callable[[list[Shape], dict[str, int]], tuple[Shape, int]]
"""From input shapes and integer attributes to the output shape and the operations per element."""


def _infer_broadcast(shapes: list[Shape], attributes: dict[str, int]) -> tuple[Shape, int]:
    dimensions = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(map(max, dimensions))[::-1], len(shapes)


def _infer_subset(shapes: list[Shape], attributes: dict[str, int]) -> tuple[Shape, int]:
    return shapes[0], 1


def _infer_reduction(shapes: list[Shape], attributes: dict[str, int]) -> tuple[Shape, int]:
    if attributes.get("keepdims", 1) != 1:
        raise ValueError("keepdims must be 1")
    return shapes[0], 1


def _infer_gemm(shapes: list[Shape], attributes: dict[str, int]) -> tuple[Shape, int]:
    if not {attributes.get("transA", 0), attributes.get("transB", 0)} <= {0, 1}:
        raise ValueError("transA and transB must be 0 or 1")
    row_count, inner_size = shapes[0][:: -1 if attributes.get("transA") else 1]
    _, column_count = shapes[1][:: -1 if attributes.get("transB") else 1]
    return (row_count, column_count), inner_size


def _infer_matmul(shapes: list[Shape], attributes: dict[str, int]) -> tuple[Shape, int]:
    left, right = shapes
    batch_shape, _ = _infer_broadcast([left[:-2], right[:-2]], {})
    return batch_shape + left[-2:-1] + right[1:][-1:], left[-1]


def _infer_concat(shapes: list[Shape], attributes: dict[str, int]) -> tuple[Shape, int]:
    axis, dimensions = attributes["axis"], list(_infer_broadcast(shapes, {})[0])
    dimensions[axis] = sum(shape[axis] for shape in shapes)
    return tuple(dimensions), 1


def _infer_gather(shapes: list[Shape], attributes: dict[str, int]) -> tuple[Shape, int]:
    data, indices = shapes
    axis = range(len(data))[attributes.get("axis", 0)]
    return data[:axis] + indices + data[axis + 1 :], 1


SHAPE_RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Min", "Max", "Clip", "Neg"], _infer_broadcast),
    **dict.fromkeys(["Abs", "Exp", "Log", "Sqrt", "Identity", "Tanh", "Sigmoid"], _infer_broadcast),
    **dict.fromkeys(["Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Softplus"], _infer_broadcast),
    "Slice": _infer_subset,
    "ReduceL2": _infer_reduction,
    "Gemm": _infer_gemm,
    "MatMul": _infer_matmul,
    "Concat": _infer_concat,
    "Gather": _infer_gather,
}


class GraphLimits:
    """Raises `UserError` unless the model in `content` is within the limits for one input row."""

    def __init__(self, content: bytes) -> None:
        reader = ModelReader(content)
        if (graph := get_field(reader.model, "graph")) is None:
            raise UserError("the model has no graph")
        self._nodes: list[Message] = graph["node"]
        if len(self._nodes) > MAX_NODES:
            raise UserError(f"it has {len(self._nodes):,} nodes; the maximum is {MAX_NODES:,}")
        for node in self._nodes:
            name = ".".join(filter(None, [*node["domain"], *node["op_type"]]))
            if name not in SHAPE_RULES or not any(node["op_type"]):
                raise UserError(f"the operator {quote_value(name)} is not supported")
        if reader.unsupported_fields:
            raise UserError(f"it uses {reader.unsupported_fields[0]}, which is not supported")
        for opset in reader.model["opset_import"]:
            is_standard = get_field(opset, "domain", "") in ("", "ai.onnx")
            if is_standard and not MIN_OPSET <= get_field(opset, "version", 0) < 2**31:
                raise UserError(f"its opset must be {MIN_OPSET} or later")
        self._initializers = _index_shapes(graph["initializer"], _get_initializer_shape)
        self._inputs = _index_shapes(graph["input"], _get_declared_shape)
        self.check_input_shapes({})

    def check_input_shapes(self, input_shapes: Mapping[str, Shape]) -> None:
        """Check one run. An input that is not in `input_shapes` has its declared shape."""
        shapes = self._inputs | dict(input_shapes)
        element_count, operation_count = self._estimate_cost(shapes)
        if element_count > MAX_ELEMENTS:
            raise UserError(f"its intermediate tensors exceed {MAX_ELEMENTS:,} elements")
        if operation_count > MAX_OPERATIONS:
            raise UserError(f"one run exceeds {MAX_OPERATIONS:,} operations")
        # Callers choose the batch size, so the bound must scale to any.
        batched = {name: (_LARGE_BATCH_SIZE, *shape[1:]) for name, shape in shapes.items()}
        if self._estimate_cost(batched)[1] > _LARGE_BATCH_SIZE * operation_count:
            raise UserError("its cost grows faster than the batch size")

    def _estimate_cost(self, input_shapes: dict[str, Shape]) -> tuple[int, int]:
        """Return upper bounds on the elements that one run allocates, and on its operations."""
        shapes = {name: _validate_shape(shape) for name, shape in input_shapes.items()}
        element_count, operation_count = sum(map(math.prod, shapes.values())), 0
        shapes |= self._initializers
        used_names: set[str] = set()
        for node in self._nodes:
            operator, input_names = node["op_type"][0], list(filter(None, node["input"]))
            try:
                (output_name,) = node["output"]
                if output_name in shapes:
                    raise ValueError("its output is already defined")
                operands = [shapes[name] for name in input_names]
                shape, operations = SHAPE_RULES[operator](operands, _get_attributes(node))
            except (ValueError, LookupError) as error:
                raise UserError(f"a {operator} node is invalid: {quote_value(error)}") from None
            shapes[output_name] = _validate_shape(shape)
            element_count += math.prod(shape)
            operation_count += math.prod(shape) * operations
            # onnxruntime may make a packed copy of a shared constant for each node that uses it.
            element_count += sum(math.prod(shapes[name]) for name in used_names & {*input_names})
            used_names.update(input_names)
            if operation_count > _LARGE_BATCH_SIZE * MAX_OPERATIONS:
                break  # Beyond every limit. Continuing would only grow the integers.
        return element_count, operation_count


def _get_attributes(node: Message) -> dict[str, int]:
    attributes = {get_field(item, "name"): get_field(item, "i", 0) for item in node["attribute"]}
    if len(attributes) != len(node["attribute"]):
        raise ValueError("an attribute occurs twice")
    return attributes


def _index_shapes(values: list[Message], get_shape: Callable[[Message], Shape]) -> dict[str, Shape]:
    shapes = {get_field(value, "name", ""): get_shape(value) for value in values}
    if len(shapes) != len(values):
        raise UserError("two inputs or initializers have the same name")
    return shapes


def _validate_shape(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise UserError(f"a tensor has rank {len(shape)}; the maximum is {MAX_RANK}")
    return tuple(max(size, 1) for size in shape)


def _get_declared_shape(value_info: Message) -> Shape:
    """A symbolic dimension counts as 1."""
    messages = [value_info]
    for field_name in ("type", "tensor_type", "shape", "dim"):
        messages = [child for message in messages for child in message[field_name]]
    return _validate_shape(tuple(get_field(dimension, "dim_value", 1) for dimension in messages))


def _get_initializer_shape(tensor: Message) -> Shape:
    """Also checks that the file holds all of the tensor's elements."""
    name, shape = quote_value(get_field(tensor, "name")), _validate_shape(tuple(tensor["dims"]))
    element_bytes = _ELEMENT_BYTES.get(get_field(tensor, "data_type"))
    if element_bytes is None:
        raise UserError(f"the initializer {name} must be float32 or int64")
    stored_bytes = sum(map(len, tensor["raw_data"] + tensor["float_data"]))
    stored_bytes += _ELEMENT_BYTES[_INT64] * len(tensor["int64_data"])
    if stored_bytes != element_bytes * math.prod(tensor["dims"]) or any(tensor["data_location"]):
        raise UserError(f"the initializer {name} does not hold the data for its shape")
    return shape
