import numpy as np
import pytest

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.checks.task_check import check_env_factory
from safe_agent_sim.envs.symmetry import find_asymmetry
from safe_agent_sim.model.task import load_task
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.mirrored_robot import mirror_joints, mirror_observations, write_task

VALUES = np.random.default_rng(0).normal(size=(3, 30))
SMALL_ASYMMETRIES = {
    'mass="2"': 'mass="2" pos="0 0.006 0"',
    'mass="0.20"': 'mass="0.205"',
    'pos="0 -0.1 0"': 'pos="0.001 -0.101 0"',
}
ROTATED_BASE = {'pos="0 0 0.3"': 'pos="1 2 0.3" euler="0 0 2"'}


def find_symmetry(directory, overrides=None, replacements=None):
    return load_env_factory(write_task(directory, replacements), overrides).find_symmetry()


@pytest.mark.parametrize("replacements", [{}, SMALL_ASYMMETRIES, ROTATED_BASE])
def test_map_equals_the_handwritten_one(tmp_path, replacements):
    symmetry = find_symmetry(tmp_path, replacements=replacements)
    np.testing.assert_array_equal(symmetry.state.apply(VALUES), mirror_observations(VALUES))
    np.testing.assert_array_equal(
        symmetry.actions.apply(VALUES[:, :5]), mirror_joints(VALUES[:, :5])
    )
    assert symmetry.asymmetric_keys == ()


def test_position_goal_flips_only_y(tmp_path):
    overrides = {
        "rewards.track_velocity": {"term": "reach", "site": "base", "goal": "command", "width": 2},
        "goals.command.low": [-0.5, -0.3, 0.2],
    }
    assert find_symmetry(tmp_path, overrides).state.signs[11:14].tolist() == [1, -1, 1]


def test_differential_drive_and_range_scan():
    env_factory = load_env_factory("rover-goal", {"symmetry": True})
    symmetry, labels = env_factory.find_symmetry(), env_factory.spec.labels
    assert symmetry.actions.apply(np.array([2, 3])).tolist() == [2, -3]
    (scan,) = [channel for channel in env_factory.spec.channels if channel.max_range]
    columns = [labels.index(f"{scan.name}.{label}") for label in scan.labels]
    assert symmetry.state.indices[columns].tolist() == columns[::-1]


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({'pos="0 -0.1 0"': 'pos="0.05 -0.1 0"'}, "joint 'a' has no mirror image.*'d'"),
        ({'axis="0 -1 0"': 'axis="0 -1 0.2"'}, "joint 'b' has no mirror image.*11.3°"),
        ({'range="-1 0.4"': 'range="-0.8 0.4"'}, r"range of the joint 'e'.*\[-1.0, 0.4\]"),
        ({'name="e"': 'name="e" armature="0.05"'}, "acceleration of the joint '[be]'"),
    ],
)
def test_asymmetric_model_is_rejected(tmp_path, replacements, message):
    with pytest.raises(UserError, match=f"symmetry: .*{message}"):
        find_symmetry(tmp_path, replacements=replacements)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"home.e": 0.2}, "home position of the joint 'e'.* is 0.2; expected -0.2"),
        ({"home.c": 0.2}, "home position of the joint 'c', which is its own mirror image"),
        ({"actions.legs.kp": [10, 10, 10, 12, 10]}, "gain of the actuator 'd'"),
        ({"actions.legs.around_home": [0.2, 0.2, 0.2, 0.2, 0.3]}, "range of the actuator 'e'"),
        ({"actions.legs.joints": list("abcd")}, "actuator 'b' has no mirror image"),
        ({"safety.max_rate": {"a": 3}}, "max_rate differs between 'a' and .*'d'"),
        ({"goals.command.low": [-0.5, -0.3, 0]}, "value 2 of goals.command"),
        ({"observations.touch_two.name": "one"}, "observation touch_one.0 has no mirror image"),
        ({"observations.history.channels": ["touch_one"]}, "not its mirror image, touch_two.0"),
        ({"rewards.upright": {"term": "forward_speed", "joint": "c"}}, "rewards.upright differs"),
        ({"rewards.upright": {"term": "posture", "joints": ["a"]}}, "rewards.upright differs"),
    ],
)
def test_asymmetric_task_is_rejected(tmp_path, overrides, message):
    with pytest.raises(UserError, match=f"symmetry: .*{message}"):
        find_symmetry(tmp_path, overrides)


def test_gait_clock_advances_by_half_a_cycle(tmp_path):
    feet = {"feet": ["one", "two"]}
    overrides = {
        "observations.clock": {"term": "gait_clock", "frequency": 2, "goal": "command"},
        "observations.soles": {"term": "foot_height", "privileged": True, **feet},
        "rewards.air_time": {"term": "foot_air_time", "goal": "command", "low": 0.01, **feet},
        "rewards.gait": {"term": "gait", "offsets": [0, 0.5], **feet},
    }
    symmetry = find_symmetry(tmp_path, overrides)
    assert symmetry.state.apply(np.arange(34))[27:].tolist() == [-27, -28, 29, -30, 31, 33, 32]
    assert symmetry.asymmetric_keys == ()
    overrides["rewards.gait"]["offsets"] = [0, 0]
    with pytest.raises(UserError, match=r"rewards\.gait differs"):
        find_symmetry(tmp_path, overrides)


def test_standing_commands_are_sampled(tmp_path):
    overrides = {
        "goals.command.standing": 0.2,
        "rewards.rest": {"term": "standing_posture", "goal": "command", "joints": ["a"]},
    }
    with pytest.raises(UserError, match=r"rewards\.rest differs"):
        find_symmetry(tmp_path, overrides)


def test_planar_robot_is_rejected():
    assert "changes no observation" in find_asymmetry(load_task("walker2d-velocity"))


def test_reward_terms_may_swap(tmp_path):
    overrides = {f"rewards.{name}": {"term": "posture", "joints": [name]} for name in "ad"}
    assert find_symmetry(tmp_path, overrides).asymmetric_keys == ()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("observations.foot", {"term": "site_position", "site": "one", "privileged": True}),
        ("observations.mass", {"term": "dynamics", "of": "mass", "privileged": True}),
        ("constraints.foot", {"limit": 1, "cost": {"term": "contact", "parts": ["one"]}}),
    ],
)
def test_asymmetric_critic_input_or_cost_is_only_reported(tmp_path, key, value):
    assert find_symmetry(tmp_path, {key: value}).asymmetric_keys == (key,)


def test_task_without_the_key_has_no_symmetry(tmp_path):
    assert find_symmetry(tmp_path, {"symmetry": False, "home.c": 0.2}) is None
    assert "symmetry" not in load_env_factory("point-circle").to_document()


def test_find_asymmetry_returns_the_reason(tmp_path):
    path = write_task(tmp_path)
    assert find_asymmetry(load_task(path, {"symmetry": False})) is None
    assert "'c'" in find_asymmetry(load_task(path, {"home.c": 0.2}))


def test_check_reports_the_map(tmp_path):
    report = check_env_factory(load_env_factory(write_task(tmp_path)), 2, 2).describe()
    for text in ("a ↔ d, b ↔ −e, c ↔ −c", "x ↔ −x, z ↔ −z", "0 ↔ touch_two.0", "invariant"):
        assert text in report
