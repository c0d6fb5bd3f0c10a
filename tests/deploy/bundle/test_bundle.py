import hashlib
import json

import numpy as np
import onnx
import pytest
from onnx.external_data_helper import convert_model_to_external_data

from safe_agent_deploy import UserError
from safe_agent_deploy.bundle.loader import MANIFEST_KEY, Bundle, embed_checksum
from safe_agent_deploy.core.spec import (
    Actuator,
    Constraint,
    FallbackSpec,
    HardLimit,
    RecoverySwitchSettings,
)
from support import analytic_bundle


def save_modified(source, path, modify):
    model = onnx.load(source)
    modify(model)
    onnx.save(model, path)
    path.write_bytes(embed_checksum(path.read_bytes()))
    return path


def test_checksum_matches_documented_algorithm(arm_bundle):
    checksum = Bundle(arm_bundle).checksum
    zeroed = arm_bundle.read_bytes().replace(checksum.encode(), b"0" * 64)
    assert hashlib.sha256(zeroed).hexdigest() == checksum


def test_bit_flip_or_truncation_is_rejected(arm_bundle, tmp_path):
    content, path, rng = arm_bundle.read_bytes(), tmp_path / "bad.onnx", np.random.default_rng(0)
    for offset in [*rng.integers(len(content), size=150), *range(len(content) - 90, len(content))]:
        flipped = bytearray(content)
        flipped[offset] ^= 1 << rng.integers(8)
        for corrupt in (flipped, content[:offset]):
            path.write_bytes(corrupt)
            with pytest.raises(UserError, match=r"bad\.onnx: .*checksum"):
                Bundle(path)


def test_missing_file_and_directory_are_rejected(tmp_path):
    with pytest.raises(UserError, match="no such file"):
        Bundle(tmp_path / "absent.onnx")
    with pytest.raises(UserError, match="not a file"):
        Bundle(tmp_path)


def test_newer_format_version_is_rejected(arm_bundle, tmp_path):
    def modify(model):
        (entry,) = [entry for entry in model.metadata_props if entry.key == MANIFEST_KEY]
        entry.value = json.dumps({"version": 99, "other": "keys"})

    with pytest.raises(UserError, match="version 99"):
        Bundle(save_modified(arm_bundle, tmp_path / "later.onnx", modify))


def test_test_vector_mismatch_is_rejected(arm_bundle, tmp_path):
    def modify(model):
        next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"

    with pytest.raises(UserError, match="action differs"):
        Bundle(save_modified(arm_bundle, tmp_path / "other.onnx", modify))


def test_external_weights_are_rejected(arm_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = save_modified(
        arm_bundle,
        tmp_path / "split.onnx",
        lambda model: convert_model_to_external_data(model, location="w.bin", size_threshold=200),
    )
    assert (tmp_path / "w.bin").stat().st_size
    with pytest.raises(UserError, match="cannot load"):
        Bundle(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hard_limits": (HardLimit("reach", -1, 0, 1),)}, "hard limits"),
        ({"actuators": (Actuator("a", 1, -1), Actuator("b", -1, 1))}, "actuator 'a'"),
        ({"fallback": FallbackSpec("hold", (0, 0))}, "fallback"),
        ({"recovery_switch": RecoverySwitchSettings({"sped": 1})}, "thresholds"),
        ({"constraints": tuple(Constraint(name, 1) for name in ["speed", *"abc"])}, "do not match"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, changes, message):
    with pytest.raises(UserError, match=rf"invalid\.onnx: .*{message}"):
        Bundle(analytic_bundle.write_bundle(tmp_path / "invalid.onnx", **changes))


def test_model_without_checksum_is_rejected(arm_bundle, tmp_path):
    model = onnx.load(arm_bundle)
    del model.metadata_props[:]
    onnx.save(model, tmp_path / "foreign.onnx")
    with pytest.raises(UserError, match=r"foreign\.onnx: .*not made by `safe-agent export`"):
        Bundle(tmp_path / "foreign.onnx")
