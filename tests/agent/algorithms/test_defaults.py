"""The defaults in configs/algorithms and configs/presets, and their precedence."""

import msgspec
import pytest

from safe_agent.algorithms.registry import ALGORITHMS, apply_overrides, load_settings
from safe_agent.common.config import read_defaults
from safe_agent_deploy.core.config_io import flatten_document
from safe_agent_sim.model.task import load_task


def get_values(settings):
    return flatten_document(msgspec.json.decode(msgspec.json.encode(settings)))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_defaults_file_has_every_key(algorithm):
    assert flatten_document(read_defaults(algorithm)) == get_values(
        apply_overrides(algorithm, {}, {})
    )


def test_precedence_is_algorithm_then_preset_then_task_then_overrides():
    task = load_task("hopper-velocity", {"training.settings.final_std": 0.5})
    values = get_values(load_settings("cpo", task, {"aim": 0.25}))
    expected = {"damping": 0.1, "critic_epochs": 4, "gamma": 0.997, "final_std": 0.5, "aim": 0.25}
    assert {key: values[key] for key in expected} == expected


@pytest.mark.parametrize(("section", "expected_kp"), [({"kp": 2}, 2), ({}, 0.2), (None, 0.2)])
def test_partial_section_keeps_remaining_defaults(section, expected_kp):
    multiplier = apply_overrides("pdo-td3", {}, {"multiplier": section}).multiplier
    assert (multiplier.kp, multiplier.ki) == (expected_kp, 0.05)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_euler_and_restarts_are_enabled_only_in_presets(algorithm):
    defaults = read_defaults(algorithm)
    assert defaults["euler_share"] == 0 and defaults.get("starts", 1) == 1
    for name in ("ant-circle", "hopper-velocity", "swimmer-velocity"):
        assert get_values(load_settings(algorithm, load_task(name), {}))["euler_share"] >= 0.5
