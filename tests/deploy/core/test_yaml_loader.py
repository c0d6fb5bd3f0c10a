import math
import shutil
from pathlib import Path

import pytest

from safe_agent_deploy import UserError
from safe_agent_deploy.core.config_io import convert, parse_assignments, read_document
from safe_agent_deploy.core.errors import make_unknown_name_error
from safe_agent_sim.model.task import load_task
from support import analytic_bundle
from support.memory_limit import run_limited_node_command

DATA = Path(__file__).parents[2] / "data"
MERGE_EXPANSION = "a0: &a0 {k: 1}\n" + "".join(
    f"a{level + 1}: &a{level + 1} {{<<: [{', '.join([f'*a{level}'] * 10)}]}}\n"
    for level in range(9)
)
STRING_EXPANSION = f"a: &a {'x' * 100_000}\nversion: [{', '.join(['*a'] * 3000)}]\n"


@pytest.fixture
def read_text(tmp_path):
    def read(text):
        (tmp_path / "file.yaml").write_text(text, encoding="utf-8")
        return read_document(tmp_path / "file.yaml")

    return read


@pytest.fixture
def load_modified_task(tmp_path):
    def load(old, new):
        text = (DATA / "arm.yaml").read_text()
        assert old in text
        shutil.copy(DATA / "arm.xml", tmp_path)
        (tmp_path / "arm.yaml").write_text(text.replace(old, new))
        return load_task(tmp_path / "arm.yaml")

    return load


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("1e-3", 0.001), ("1e6", 1e6), ("-.5", -0.5), ("5.", 5.0), ("-.inf", -math.inf)],
        *[("010", 10), ("089", 89), ("0o17", 15), ("-0x1F", -31), ("0b11", 3), ("1_000", 1000)],
        *[(text, text) for text in ["no", "on", "y", "1:30", "1:30.5", "1e", "+", "_1"]],
        *[("TRUE", True), ("false", False), ("~", None), ("null", None), ("'1'", "1")],
        ("[a?b, :c,\td:e]", ["a?b", ":c", "d:e"]),
        ('{"a":1}', {"a": 1}),
        ("[&é.1 1, *é.1, &é.1 2, *é.1]", [1, 1, 2, 2]),
        ("{<<: [{a: 1}, {a: 2, b: 2, c: 2}], c: 3}", {"a": 1, "b": 2, "c": 3}),
        ("!!omap [a: 1, b: 2]", {"a": 1, "b": 2}),
    ],
)
def test_values_follow_yaml_1_2(read_text, text, expected):
    actual = read_text(f"key: {text}")["key"]
    assert (actual, type(actual)) == (expected, type(expected))


def test_tab_indentation_is_named(read_text):
    with pytest.raises(UserError, match="line 2: found a tab; use spaces"):
        read_text("a:\n\tb: 1")


def test_version_directive_selects_yaml_1_1(read_text):
    document = read_text("%YAML 1.1\n---\nkey: [no, y, 010, 1:30, 1e3]")
    assert document == {"key": [False, True, 8, 90, 1000.0]}


@pytest.mark.parametrize(
    "text",
    [
        "{<<: {kind: mean}, limit: 10, limit: 1000}",
        "{<<: {limit: 10, limit: 1000}}",
        "{<<: {}, <<: {b: 1}}",
        "{1: a, '1': b}",
        "{1: a, 1.0: b}",
        "!!omap [a: 1, a: 2]",
    ],
)
def test_duplicate_keys_are_rejected(read_text, text):
    with pytest.raises(UserError, match="line 2: found duplicate key"):
        read_text(f"first: 1\nkey: {text}")


@pytest.mark.parametrize(
    "text",
    [
        *[f"!!{tag} ''" for tag in ["int", "float", "bool", "timestamp", "omap x", "seq", "map"]],
        *["!!int [1]", "!!omap [1]", "2024-13-01", "0x" + "f" * 5000, "&a [*a]", "&a {<<: *a}"],
        *["{[[1]]: 1}", "{!!omap : 1}", "*" + "a" * 5000, "!!python/name:os.getcwd"],
    ],
    ids=lambda text: text[:20],
)
def test_invalid_value_is_rejected_with_its_line_number(read_text, text):
    with pytest.raises(UserError, match=r"file\.yaml: line 1: .{1,300}$"):
        read_text(f"key: {text}")


@pytest.mark.parametrize(
    ("text", "limit"),
    [(MERGE_EXPANSION, "100,000 values"), (STRING_EXPANSION, "1,000,000 characters")],
    ids=["merge", "string"],
)
def test_alias_expansion_is_rejected_under_memory_limit(tmp_path, text, limit):
    (path := tmp_path / "map.yaml").write_text(text)
    result = run_limited_node_command(
        "ros", analytic_bundle.write_bundle(tmp_path / "policy.onnx"), path, "--check"
    )
    assert result.returncode == 2
    assert limit in result.stderr and len(result.stderr) < 500


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("overspeed, joint: elbow, threshold: 1", "joint_speed, threshold: ", "cost.threshold"),
        ("overspeed, joint: elbow, threshold: 1", "joint_speed, threshold", "cost.threshold"),
        ("labels: [shoulder]", "labels: ", "reach.labels"),
        ("version: 1", "version:", "version"),
        ("max_silence: 30", "max_silence:", "safety.max_silence"),
        ("\nreset:", "\nphysics:\n  floor:\nreset:", "physics.floor"),
        ("hidden: [16]", "hidden: {a: }", "settings.hidden: a"),
    ],
)
def test_blank_value_does_not_select_default(load_modified_task, old, new, key):
    with pytest.raises(UserError, match=f"{key}: the value is blank"):
        load_modified_task(old, new)


def test_explicit_null_and_empty_sections_are_accepted(load_modified_task):
    task = load_modified_task("max_silence: 30", "max_silence: null\narena:\nsuccess:\nzones:")
    assert (task.config.safety.max_silence, task.config.arena, task.config.success) == (None,) * 3
    assert task.config.zones == {}


@pytest.mark.parametrize("value", ["", " ", "{threshold: }"])
def test_blank_assignment_is_rejected(value):
    with pytest.raises(UserError, match=r"--set a\.b=.*blank"):
        parse_assignments([f"a.b={value}"])


def test_error_messages_have_bounded_length():
    long_text = "x" * 100_000
    assert len(str(make_unknown_name_error("key", long_text, ["period"]))) < 300
    assert len(str(UserError(long_text))) <= 4000
    for target_type in (float, dict[str, int]):
        with pytest.raises(UserError, match=r"^period: expected .{1,300}$"):
            convert([long_text] * 100, target_type, "period")
