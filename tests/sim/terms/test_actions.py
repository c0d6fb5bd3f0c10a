import numpy as np
import pytest

from safe_agent_deploy import UserError
from support.helpers import ARM, DATA, create_env

ZERO_FALLBACK = {"fallback": {"kind": "zero"}}
HOLD_FALLBACK = {"fallback": {"kind": "hold", "channel": "position"}}
JOINTS = ["shoulder", "elbow"]
PD_SERVO = {"term": "position", "joints": JOINTS, "kp": [30, 20], "kd": 2, "max_torque": 6}
PD_SERVO |= {"around_home": 0.7}
NONTRIVIAL_DEFAULTS = """<default>
  <general dyntype="filter" dynprm="0.5" gaintype="affine" gainprm="3 1 1" biastype="affine"
           biasprm="2 -4 -1" gear="7" ctrlrange="-0.01 0.01" forcerange="-0.1 0.1" actearly="true"
           actrange="-0.1 0.1" damping="3" armature="2" delay="0.01" nsample="3" group="2"/>
  <tendon stiffness="50" damping="9" frictionloss="2" armature="1" range="-0.01 0.01"/>
</default><option actuatorgroupdisable="2"/>"""


def build_arm_env(entry, safety, **overrides):
    return create_env(ARM, 8, actions={"all": entry}, safety=safety, **overrides)


@pytest.mark.parametrize(
    ("entry", "safety", "high", "law"),
    [
        (
            PD_SERVO,
            HOLD_FALLBACK,
            0.7,
            lambda command, position, velocity: [30, 20] * (command - position) - 2 * velocity,
        ),
        (
            {"term": "velocity", "joints": JOINTS, "max_speed": 3, "kd": 4, "max_torque": 6},
            ZERO_FALLBACK,
            3,
            lambda command, position, velocity: 4 * (command - velocity),
        ),
        (
            {"term": "torque", "joints": JOINTS, "max_torque": 6},
            ZERO_FALLBACK,
            6,
            lambda command, *_: command,
        ),
    ],
)
def test_added_actuators_follow_control_law_and_disable_originals(entry, safety, high, law):
    env, rng = build_arm_env(entry, safety), np.random.default_rng(0)
    physics = env.world.physics
    torques = physics.derived("qfrc_actuator")
    env.reset()
    assert [(actuator.name, actuator.low, actuator.high) for actuator in env.spec.actuators] == [
        (joint, -high, high) for joint in JOINTS
    ]
    for _ in range(10):
        commands = rng.uniform(-high, high, (8, 2))
        env.step(commands)
        expected = np.clip(law(commands, physics.qpos, physics.qvel), -6, 6)
        np.testing.assert_allclose(torques, expected, atol=1e-9)


def measure_rover_velocity(command, **overrides):
    """Return the forward speed and the yaw rate after 2 s of `command`."""
    channels = {
        "velocity": {"term": "base_velocity", "body": "rover"},
        "spin": {"term": "base_spin", "body": "rover"},
    }
    empty_scene = {
        "arena": None,
        "randomise": {},
        "constraints": {},
        "rewards": {"a": {"term": "alive"}},
    }
    env = create_env("rover-goal", observations=channels, **empty_scene, **overrides)
    env.reset()
    return [env.step(np.array([command])) for _ in range(20)][-1].observation[0, [0, 5]]


def write_modified_rover(tmp_path, old, new):
    text = (DATA.parents[1] / "configs/models/rover.xml").read_text()
    assert old in text
    (tmp_path / "rover.xml").write_text(text.replace(old, new))
    return str(tmp_path / "rover.xml")


@pytest.mark.parametrize("command", [(0.6, 0), (0, -1.5), (0.4, 1), (-0.2, 0)])
def test_differential_drive_tracks_command(command):
    # In a turn, the center of mass behind the axle adds a yaw torque against the servos.
    tolerance = 0.15 if all(command) else 0.03
    assert measure_rover_velocity(command) == pytest.approx(command, rel=tolerance, abs=0.01)


def test_reversed_compensates_mirrored_wheel(tmp_path):
    model = write_modified_rover(
        tmp_path, '"right_wheel" axis="0 1 0"', '"right_wheel" axis="0 -1 0"'
    )
    speeds = measure_rover_velocity(
        (0.4, 1), model=model, actions__wheels__reversed=["right_wheel"]
    )
    assert speeds == pytest.approx(measure_rover_velocity((0.4, 1)), abs=1e-4)


def test_added_actuators_ignore_model_defaults(tmp_path):
    model = write_modified_rover(tmp_path, "<worldbody>", NONTRIVIAL_DEFAULTS + "<worldbody>")
    assert measure_rover_velocity((0.4, 1), model=model) == pytest.approx(
        measure_rover_velocity((0.4, 1)), abs=1e-6
    )


def test_uncommanded_servo_holds_initial_position():
    env = build_arm_env({"term": "actuators", "names": ["shoulder"]}, HOLD_FALLBACK)
    start = env.reset()[:, 1]
    for _ in range(30):
        step = env.step(np.zeros((8, 1)))
    np.testing.assert_allclose(step.observation[:, 1], start, atol=0.04)
    assert np.ptp(start) > 0.1


def test_gravity_compensation_excludes_free_bodies(tmp_path):
    ball = '<body pos="2 0 0"><freejoint name="ball"/><geom size="0.1"/></body></worldbody>'
    (tmp_path / "arm.xml").write_text((DATA / "arm.xml").read_text().replace("</worldbody>", ball))
    motors = {"term": "torque", "joints": JOINTS, "max_torque": 1}
    physics = {"gravity_compensation": True}
    env = build_arm_env(
        motors, ZERO_FALLBACK, physics=physics, model=str(tmp_path / "arm.xml"), reset={}
    )
    env.reset()
    for _ in range(10):
        position = env.step(np.zeros((8, 2))).observation[0]
    assert position[:2] == pytest.approx(0, abs=1e-9)
    assert position[4] == pytest.approx(-9.81 * 0.2**2 / 2, rel=0.05)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (PD_SERVO | {"kp": [1, 2, 3]}, "`kp` needs one number, or 2"),
        (PD_SERVO | {"around_home": None}, "'shoulder' has no valid command range"),
        (PD_SERVO | {"joints": ["elbow", "elbow"]}, "'elbow' is named twice"),
        (PD_SERVO | {"joints": ["elbow", "sholder"]}, "did you mean 'shoulder'"),
        ({"term": "actuators", "range": [-5, 5]}, "must lie within its ctrlrange"),
    ],
)
def test_invalid_action_entry_is_rejected(entry, message):
    with pytest.raises(UserError, match=f"actions.*{message}"):
        build_arm_env(entry, HOLD_FALLBACK)


def test_disabled_actuator_is_rejected():
    actions = {"own": {"term": "actuators"}, "new": {"term": "torque", "joints": ["rail"]}}
    actions["new"]["max_torque"] = 1
    with pytest.raises(UserError, match=r"'push' is disabled.*'rail'"):
        create_env(DATA / "slider.yaml", actions=actions)
