"""The bundle: one ONNX file with its manifest and a checksum of all its bytes."""

import hashlib
import os
from pathlib import Path

import numpy as np

from safe_agent_deploy.bundle.graph_limits import GraphLimits
from safe_agent_deploy.bundle.manifest import Manifest, TestVectors, decode_manifest
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.core.spec_validation import validate_spec

# Read when the library loads. Without it, onnxruntime reports usage over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

INPUT_NAME = "observation"
OUTPUT_NAMES = ["action", "predicted_cost", "recovery_action", "novelty"]
MANIFEST_KEY = "safe_agent.manifest"
CHECKSUM_KEY = "safe_agent.sha256"
BLANK_CHECKSUM = "0" * 64
MAX_BYTES = 512_000_000
OUTPUT_TOLERANCE = 1e-3
"""The float32 rounding error allowed between two runtimes, as a fraction of an output's range."""

# In protobuf, a metadata key is followed by the tag of its value and the value's length.
_CHECKSUM_PREFIX = CHECKSUM_KEY.encode() + bytes([0x12, len(BLANK_CHECKSUM)])


class Inference:
    """A graph bound to one flat buffer, `values`: first `inputs`, and then each of `outputs`.

    A step then allocates nothing, and the guards check all of it at once.
    """

    def __init__(self, session: onnxruntime.InferenceSession, spec: Spec, num_envs: int) -> None:
        self._num_envs, self._widths = num_envs, _get_widths(spec)
        self.values = np.zeros(num_envs * sum(self._widths), np.float32)
        self.inputs, *self.outputs = self.split_buffer(self.values)
        self.flat_outputs = self.values[self.inputs.size :]
        self._session, self._binding = session, session.io_binding()
        for name, array in zip(
            [INPUT_NAME, *OUTPUT_NAMES], [self.inputs, *self.outputs], strict=True
        ):
            bind = self._binding.bind_input if name == INPUT_NAME else self._binding.bind_output
            if array.size:
                bind(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)

    def split_buffer(self, buffer: Floats) -> list[Floats]:
        """Split a `buffer` laid out as `values` into views [N, width]: the input, then outputs."""
        parts = np.split(buffer, self._num_envs * np.cumsum(self._widths[:-1]))
        pairs = zip(parts, self._widths, strict=True)
        return [part.reshape(self._num_envs, width) for part, width in pairs]

    def run(self) -> None:
        """Compute `outputs` from `inputs`. On an error they are NaN, which latches a stop."""
        try:
            self._session.run_with_iobinding(self._binding)
        except Exception:
            self.flat_outputs[:] = np.nan


class Network:
    """An onnxruntime session for the ONNX model in `content`, within `GraphLimits`."""

    def __init__(self, content: bytes) -> None:
        with error_context("cannot load the graph"):
            self._limits = GraphLimits(content)
        options = onnxruntime.SessionOptions()
        # Otherwise four bytes of `content` select another format, which was not checked.
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # A thread pool spins between calls, and is no faster for networks this small.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        # No file can be found under this path, so a model that names external data cannot load.
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", os.devnull
        )
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise UserError(f"onnxruntime cannot load it: {error}") from None
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, observations: Floats) -> list[Floats]:
        """Return each of `OUTPUT_NAMES` [N, width] for float32 `observations` [N, input_size]."""
        outputs: list[Floats] = self._session.run(OUTPUT_NAMES, {INPUT_NAME: observations})
        return outputs

    def bind(self, spec: Spec, num_envs: int) -> Inference:
        """Bind the graph to a preallocated buffer for `num_envs` robots."""
        return Inference(self._session, spec, num_envs)

    def verify_test_vectors(self, test_vectors: TestVectors, action_ranges: list[float]) -> None:
        """Raise `UserError` unless the graph reproduces `test_vectors` within the tolerance."""
        try:
            expected_outputs = {
                name: np.array(rows, np.float64) for name, rows in test_vectors.outputs.items()
            }
            outputs = self.run(np.array(test_vectors.inputs, np.float32))
        except Exception as error:
            raise UserError(f"onnxruntime cannot run it on its test vectors: {error}") from None
        for name, expected in expected_outputs.items():
            actual = outputs[OUTPUT_NAMES.index(name)]
            ranges = np.abs(actual).max(axis=0) + 1e-3
            if name.endswith("action"):
                ranges = np.array(action_ranges)
            has_shape = actual.shape == expected.shape == (len(actual), len(ranges))
            if not (has_shape and (np.abs(actual - expected) < OUTPUT_TOLERANCE * ranges).all()):
                raise UserError(f"its {name} differs from the trained network's output")

    def validate_manifest(self, manifest: Manifest) -> None:
        """Raise `UserError` unless `manifest` is valid and describes this graph."""
        spec, test_vectors = manifest.spec, manifest.test_vectors
        validate_spec(spec, manifest.handover)
        mismatch_error = UserError("its graph and test vectors do not match its manifest")
        if any(len(row) != spec.input_size for row in test_vectors.inputs):
            raise mismatch_error
        with error_context("cannot run the graph on its test vectors"):
            self._limits.check_input_shapes(
                {INPUT_NAME: (len(test_vectors.inputs), spec.input_size)}
            )
        self.verify_test_vectors(test_vectors, spec.action_ranges)
        inputs = np.array(test_vectors.inputs, np.float32)
        shapes = [np.shape(array) for array in [inputs, *self.run(inputs)]]
        expected_shapes = [(len(inputs), width) for width in _get_widths(spec)]
        if "action" not in test_vectors.outputs or shapes != expected_shapes:
            raise mismatch_error


class Bundle:
    """A bundle whose checksum, format version and test vectors have been checked.

    Pass `content` to validate a file that is not written yet. Raises `UserError` if it is invalid.
    """

    def __init__(self, path: str | os.PathLike[str], content: bytes | None = None) -> None:
        self.path = Path(path)
        with error_context(self.path):
            content = content or _read_file(self.path)
            if embed_checksum(content) != content:
                raise UserError("the file is corrupt or was modified: its checksum does not match")
            self.checksum = content[_find_checksum_span(content)].decode()
            self.network = Network(content)
            self.manifest = decode_manifest(self.network.metadata.get(MANIFEST_KEY, ""))
            self.spec = self.manifest.spec
            self.network.validate_manifest(self.manifest)

    def require_within_budget(self) -> None:
        """Raise `UserError` if the export marked the bundle as over budget."""
        if self.manifest.over_budget:
            raise UserError(
                f"{self.path} is marked over budget: "
                f"{'; '.join(self.manifest.list_failures())}. "
                "To run it anyway, pass --allow-over-budget (allow_over_budget=True in Python)"
            )


def find_spec_difference(new: Spec, old: Spec) -> str | None:
    """Return why a client that holds the `old` spec is incompatible with `new`, or None."""
    new_values, old_values = (
        {
            "observed values": spec.labels,
            "units": [channel.unit for channel in spec.channels],
            "actuators": [(item.name, item.low, item.high) for item in spec.actuators],
            "control period": spec.period,
            "constraints' names": [constraint.name for constraint in spec.constraints],
            "fallback": spec.fallback,
            "time limits": spec.timing,
        }
        for spec in (new, old)
    )
    differences = [name for name, value in new_values.items() if value != old_values[name]]
    if any(
        actual.frame
        and expected.frame
        and (actual.frame, actual.max_range) != (expected.frame, expected.max_range)
        for actual, expected in zip(new.channels, old.channels, strict=False)
    ):
        differences.append("channels' frames or ranges")
    return f"the two bundles differ in their {', '.join(differences)}" if differences else None


def embed_checksum(content: bytes) -> bytes:
    """Return `content` with its checksum set: the SHA-256 of the file with that field zeroed."""
    span = _find_checksum_span(content)
    before, after = content[: span.start], content[span.stop :]
    digest = hashlib.sha256(before + BLANK_CHECKSUM.encode() + after).hexdigest()
    return before + digest.encode() + after


def _get_widths(spec: Spec) -> list[int]:
    """Return the width of the input, and of each output."""
    return [spec.input_size, len(spec.actuators), len(spec.constraints), len(spec.actuators), 1]


def _find_checksum_span(content: bytes) -> slice:
    offset = content.rfind(_CHECKSUM_PREFIX)
    if offset < 0:
        raise UserError("it has no checksum: it is truncated, or not made by `safe-agent export`")
    start = offset + len(_CHECKSUM_PREFIX)
    return slice(start, start + len(BLANK_CHECKSUM))


def _read_file(path: Path) -> bytes:
    if not path.is_file():
        raise UserError("it is not a file" if path.exists() else "there is no such file")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"the file is larger than {MAX_BYTES:,} bytes")
    return path.read_bytes()
