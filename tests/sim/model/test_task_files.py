import shutil
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safe_agent_deploy import UserError
from safe_agent_deploy.core.config_io import flatten_document, parse_assignments
from safe_agent_sim.model.task import load_task
from support.helpers import ARM, DATA, SLIDER, create_env

ARM_YAML = ARM.read_text()


@pytest.fixture
def task_path(tmp_path):
    directory = tmp_path / "bras articulé"
    directory.mkdir()
    shutil.copy(DATA / "arm.xml", directory)
    return directory / "arm.yaml"


@pytest.mark.parametrize(
    "content",
    [
        ARM_YAML.encode("utf-8-sig"),
        ARM_YAML.encode("utf-16"),
        ARM_YAML.replace("\n", "\r\n").encode(),
        ARM_YAML.replace("0.02", "2e-2")
        .replace("-0.8", "-.8")
        .replace("steps: 50", "steps: 5e1")
        .encode(),
    ],
)
def test_encodings_line_endings_and_number_formats_are_equivalent(task_path, content):
    task_path.write_bytes(content)
    assert create_env(task_path).spec == create_env(ARM).spec


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("period:", "peroid:", "unknown key 'peroid' .did you mean 'period'.*valid: version"),
        ("period: 0.02", "period: fast", "period: expected float, got 'fast'"),
        ("period: 0.02", "period: 0.012", "not a multiple of the timestep.*nearest is 0.01"),
        ("period: 0.02", "period: 0.02\nperiod: 0.04", "line 4: .*duplicate key"),
        ("period: 0.02\n", "", "'period' is missing"),
        ("version: 1", "version: 2", "version: unknown value 2"),
        ("limit: 5", "limit: -5", "constraints.shoulder.limit: expected float >= 0"),
        ("limit: 5", "limit: .nan", "constraints.shoulder.limit: expected a finite number"),
        ("joint: elbow", "joint: elbwo", "constraints.elbow.cost: unknown joint.*mean 'elbow'"),
        ("term: effort", "term: efort", "rewards.effort: unknown term.*mean 'effort'"),
        ("scale: 0.1", "size: 0.1", "reset.pose: unknown key 'size'.*valid: term, scale"),
        ("arm.xml", "leg.xml", "model: there is no file .*leg.xml"),
        ("kind: hold, channel: position", "kind: zero", "would move the position actuator"),
        ("hold, channel: position", "hold, channel: velocity", "needs a channel of the term"),
        ("labels: [shoulder]", "labels: [wrist]", "hard_limits.reach: unknown label 'wrist'"),
        ("high: 0.8", "high: ", "hard_limits.reach.high: expected float, got nothing"),
        ("version: 1", "version: '1'", "version: expected int"),
        ("low: -0.8", "low: 0.9", "`low` must be below `high`"),
        ("{elbow: 5}", "{knee: 5}", "safety.max_rate: unknown actuator 'knee'"),
        ("period: 0.02", "period: 1e6", "period: .* is over 10,000 timesteps"),
        ("scale: 0.1", "scale: 1e308", "reset.pose.scale: magnitude must be in"),
        ("joint: elbow", 'joint: "\\ud800"', "elbow.cost.joint.* is not valid text"),
        ("overspeed, joint: elbow", "site_speed, sites: [lowr]", "unknown site.*mean 'lower'"),
        ("\nreset:", "\nsites: {tip: {body: lowr}}\nreset:", "sites.tip: unknown body.*'lower'"),
        ("\nreset:", "\nhome: {elbwo: 1}\nreset:", "home: unknown joint.*mean 'elbow'"),
        ("\nreset:", "\n\treset:", "line 5"),
    ],
)
def test_invalid_value_error_names_file_and_key(task_path, old, new, message):
    assert old in ARM_YAML
    task_path.write_text(ARM_YAML.replace(old, new))
    with pytest.raises(UserError, match=f"arm.yaml: .*{message}"):
        create_env(task_path)


def test_non_ascii_names_and_paths_are_preserved(task_path):
    model = (DATA / "arm.xml").read_text().replace("shoulder", "épaule")
    task_path.with_name("modèle.xml").write_text(model, encoding="utf-8")
    text = ARM_YAML.replace("shoulder", "épaule").replace("arm.xml", "modèle.xml")
    task_path.write_text(text, encoding="utf-8")
    assert create_env(task_path).spec.labels[0] == "position.épaule"


EDGE_CASE_VALUES = [None, 0, -1, 1e11, 1e308, 1e-320, 10**400, "", "\0", [], [1, 2], [[]], {}, True]


@settings(max_examples=150)
@given(st.data())
def test_edge_case_value_runs_or_raises_user_error(data):
    task = data.draw(st.sampled_from(["arm-reach", "rover-goal"]))
    key = data.draw(st.sampled_from(list_task_keys(task)))
    try:
        env = create_env(task, **{key: data.draw(st.sampled_from(EDGE_CASE_VALUES))})
        observation = env.reset()
    except UserError as error:
        assert str(error).startswith(f"{task}: ")
    else:
        assert (
            env.step(np.zeros((1, len(env.spec.actuators)))).observation.shape == observation.shape
        )


@cache
def list_task_keys(task):
    return list(flatten_document(load_task(task).to_document()))


ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "expected lines of"),
        (b"\x80\x81", "not readable as YAML"),
        (b"#" * 300_000, "larger than"),
        (b"a: " + b"[" * 30 + b"]" * 30, "nested more than"),
        (ALIAS_BOMB.encode(), "more than 100,000 values"),
        (b"a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_malformed_task_file_is_rejected(task_path, content, message):
    task_path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_task(task_path)


def test_unknown_task_error_lists_builtin_tasks():
    with pytest.raises(UserError, match=r"mean 'point-goal'.*hopper-velocity.*a YAML file"):
        load_task("point-gaol")


def test_assignments_override_nested_keys():
    task = load_task(ARM, parse_assignments(["constraints.elbow.limit=1e-3"]))
    assert {name: constraint.limit for name, constraint in task.config.constraints.items()} == {
        "shoulder": 5,
        "elbow": 0.001,
    }


def test_intvelocity_actuator_is_not_position_servo(task_path):
    model = (DATA / "arm.xml").read_text().replace("<position", '<intvelocity actrange="-3 3"')
    task_path.with_name("arm.xml").write_text(model)
    task_path.write_text(ARM_YAML)
    with pytest.raises(UserError, match="'hold' needs position actuators"):
        create_env(task_path)
    assert create_env(task_path, safety__fallback={"kind": "zero"}).spec.fallback.rest == (0, 0)


def test_sampled_objects_avoid_later_fixed_object():
    env = create_env("point-circle", num_envs=200, arena__objects__centre__keepout=0.5)
    env.reset()
    assert (env.world.physics.qpos[:, :2] ** 2).sum(axis=1).min() >= 0.25


def test_fallback_uses_actuator_order_and_gear():
    assert create_env(ARM).spec.fallback.indices == (1, 0)
    damp = {"kind": "damp", "channel": "velocity", "gain": 50}
    assert create_env(SLIDER, safety__fallback=damp).spec.fallback.gains == (-0.25,)


@pytest.mark.parametrize("bound", [{"high": 2}, {"low": -3, "high": 1}])
def test_hard_limit_beyond_clip_is_rejected(bound):
    def build_env(clip):
        limits = {"fast": {"channel": "velocity", **bound}}
        return create_env(SLIDER, observations__velocity__clip=clip, safety__hard_limits=limits)

    assert build_env(clip=4).spec.hard_limits
    with pytest.raises(UserError, match=r"hard_limits\.fast: the limit is unreachable"):
        build_env(clip=2)


def test_load_task_rejects_gymnasium_id():
    with pytest.raises(UserError, match="not a Gymnasium env"):
        load_task("gym:support.gym_envs:Cart-v0")
