"""Decodes an ONNX model's structure without the `onnx` package and without copying its weights.

A protobuf library allocates every message before any can be inspected, at tens of bytes for each
byte of input. This decoder stops after `MAX_FIELDS`.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from safe_agent_deploy.core.errors import UserError

MAX_FIELDS = 200_000
MAX_TEXT_BYTES = 32_000_000

# From onnx.proto: for each message, field number -> "name type", with "*" if it is repeated.
# Types in lower case are scalars. Every field that is absent here is unsupported.
_SCHEMA = {
    "Model": {
        1: "ir_version int",
        2: "producer_name text",
        3: "producer_version text",
        4: "domain text",
        5: "model_version int",
        6: "doc_string text",
        7: "graph Graph",
        8: "opset_import OperatorSet*",
        14: "metadata_props Entry*",
    },
    "OperatorSet": {1: "domain text", 2: "version int"},
    "Entry": {1: "key text", 2: "value text"},
    "Graph": {
        1: "node Node*",
        2: "name text",
        5: "initializer Tensor*",
        10: "doc_string text",
        11: "input ValueInfo*",
        12: "output ValueInfo*",
        13: "value_info ValueInfo*",
        16: "metadata_props Entry*",
    },
    "Node": {
        1: "input text*",
        2: "output text*",
        3: "name text",
        4: "op_type text",
        5: "attribute Attribute*",
        6: "doc_string text",
        7: "domain text",
        9: "metadata_props Entry*",
    },
    "Attribute": {
        1: "name text",
        2: "f float",
        3: "i int",
        4: "s text",
        7: "floats float*",
        8: "ints int*",
        9: "strings text*",
        13: "doc_string text",
        20: "type int",
    },
    "Tensor": {
        1: "dims int*",
        2: "data_type int",
        4: "float_data float*",
        7: "int64_data int*",
        8: "name text",
        9: "raw_data bytes",
        12: "doc_string text",
        14: "data_location int",
        16: "metadata_props Entry*",
    },
    "ValueInfo": {1: "name text", 2: "type Type", 3: "doc_string text", 4: "metadata_props Entry*"},
    "Type": {1: "tensor_type TensorType", 6: "denotation text"},
    "TensorType": {1: "elem_type int", 2: "shape Shape"},
    "Shape": {1: "dim Dimension*"},
    "Dimension": {1: "dim_value int", 2: "dim_param text", 3: "denotation text"},
}
_UNSUPPORTED_NAMES = {
    ("Model", 25): "functions",
    ("Graph", 15): "sparse initializers",
    ("Attribute", 6): "subgraphs",
    ("Tensor", 13): "external data",
}
_VARINT, _LENGTH_DELIMITED, _FIXED_32 = 0, 2, 5
_WIRE_TYPES = {
    "int": [_VARINT],
    "int*": [_VARINT, _LENGTH_DELIMITED],
    "float": [_FIXED_32],
    "float*": [_FIXED_32, _LENGTH_DELIMITED],
}

Message = defaultdict[str, list[Any]]
"""Each field's values by its name in onnx.proto. An absent field has none."""


def get_field(message: Message, name: str, default: Any = None) -> Any:
    """Return the value of the singular field `name`."""
    return message[name][0] if message[name] else default


class ModelReader:
    """`model` is the decoded ModelProto. `unsupported_fields` names what was skipped in it."""

    def __init__(self, content: bytes) -> None:
        self._field_count = self._text_bytes = 0
        self.unsupported_fields: list[str] = []
        self.model = self._read_message(memoryview(content), "Model")

    def _read_message(self, data: memoryview, message_type: str) -> Message:
        message: Message = defaultdict(list)
        for number, wire_type, value in self._read_fields(data):
            if number not in _SCHEMA[message_type]:
                description = f"field {number} of {message_type}"
                name = _UNSUPPORTED_NAMES.get((message_type, number), description)
                self.unsupported_fields.append(name)
                continue
            name, field_type = _SCHEMA[message_type][number].split()
            # Protobuf skips a field of the wrong wire type, so onnxruntime would not see it.
            if wire_type not in _WIRE_TYPES.get(field_type, [_LENGTH_DELIMITED]):
                raise UserError(f"the field {message_type}.{name} has wire type {wire_type}")
            message[name] += self._decode_values(value, field_type.removesuffix("*"))
            # Protobuf merges the occurrences, so onnxruntime would see a different message.
            if len(message[name]) > 1 and not field_type.endswith("*"):
                raise UserError(f"the field {message_type}.{name} occurs twice")
        return message

    def _decode_values(self, value: int | memoryview, field_type: str) -> Iterator[Any]:
        if isinstance(value, int):
            yield value
        elif field_type == "int":
            offset = 0
            while offset < len(value):
                self._count_field()
                element, offset = _read_varint(value, offset)
                yield element
        elif field_type == "text":
            self._text_bytes += len(value)
            if self._text_bytes > MAX_TEXT_BYTES:
                raise UserError(f"its names and metadata exceed {MAX_TEXT_BYTES:,} bytes")
            yield str(value, "utf-8", "surrogateescape")
        else:
            yield self._read_message(value, field_type) if field_type in _SCHEMA else value

    def _read_fields(self, data: memoryview) -> Iterator[tuple[int, int, Any]]:
        offset = 0
        while offset < len(data):
            self._count_field()
            tag, offset = _read_varint(data, offset)
            number, wire_type = divmod(tag, 8)
            if wire_type == _VARINT:
                value, offset = _read_varint(data, offset)
                yield number, wire_type, value
                continue
            if wire_type == _LENGTH_DELIMITED:
                length, offset = _read_varint(data, offset)
            elif wire_type == _FIXED_32:
                length = 4
            else:
                raise UserError(f"invalid protobuf: unexpected wire type {wire_type}")
            if not 0 <= length <= len(data) - offset:
                raise UserError("invalid protobuf: a field is truncated")
            yield number, wire_type, data[offset : offset + length]
            offset += length

    def _count_field(self) -> None:
        self._field_count += 1
        if self._field_count > MAX_FIELDS:
            raise UserError(f"it has more than {MAX_FIELDS:,} protobuf fields")


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Return the int64 at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return (value + 2**63) % 2**64 - 2**63, offset + index + 1
    raise UserError("invalid protobuf: an integer is truncated")
