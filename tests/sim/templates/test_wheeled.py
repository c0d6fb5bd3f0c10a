"""Generated tasks for wheeled robots, checked against the kinematics of rolling."""

import numpy as np
import pytest

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.tasks.env_factory import load_env_factory
from safe_agent_sim.templates.task_template import generate_task_file
from safe_agent_sim.templates.wheeled_verification import verify_wheeled_task
from support.helpers import create_env

CHASSIS = '<geom type="box" pos="-0.05 0 0.02" size="0.15 0.12 0.03" mass="20"/>'
CASTER = '<geom name="caster" pos="-0.18 0 -0.03" size="0.02" condim="1" priority="1"/>'
ARM = """<body pos="-0.05 0 0.06"><joint name="shoulder" axis="0 1 0" range="-2 2"/>
  <geom type="capsule" fromto="0 0 0 0.5 0 0" size="0.01"/></body>"""
ARM_SERVO = '<actuator><position joint="shoulder" kp="1" inheritrange="1"/></actuator>'


def build_wheel(name, x, y, joint="", axis="0 1 0", steering=""):
    return f"""<body pos="{x} {y} 0">{steering}<joint name="{name}" axis="{axis}" {joint}/>
      <geom type="cylinder" zaxis="{axis}" size="0.05 0.01"/></body>"""


def build_rover(joint="", parts=CASTER, sections=""):
    wheels = build_wheel("left", 0, 0.16, joint) + build_wheel("right", 0, -0.16, joint, "0 -1 0")
    return build_base(wheels + parts, sections)


def build_base(parts, sections="", joints="<freejoint/>"):
    body = f'<body name="base" pos="0 0 0.3">{joints}{CHASSIS}{parts}</body>'
    return f'<mujoco><compiler angle="radian"/><worldbody>{body}</worldbody>{sections}</mujoco>'


@pytest.fixture
def generate_task(tmp_path):
    def generate(text):
        (tmp_path / "robot.xml").write_text(text)
        return generate_task_file(tmp_path / "robot.xml", tmp_path / "task.yaml")

    return generate


def measure_twist(path, command, **overrides):
    """Return the steady forward and leftward speed in m/s, and the turn rate in rad/s."""
    channels = {
        "linear": {"term": "base_velocity", "body": "base"},
        "angular": {"term": "base_spin", "body": "base"},
    }
    arena = {"half_width": 1000, "objects": {"goal": {}, "obstacles": {"at": [50, 50]}}}
    env = create_env(path, observations=channels, randomise={}, arena=arena, **overrides)
    env.reset()
    rows = [env.step(np.array([command])).observation[0] for _ in range(20)]
    return np.mean(rows[-5:], axis=0)[[0, 1, 5]]


@pytest.mark.parametrize("joint", ["", 'damping="0.3"', 'damping="30" frictionloss="1"'])
def test_differential_drive_reaches_its_command_despite_joint_losses(generate_task, joint):
    result = generate_task(build_rover(joint))
    assert (result.problems, result.report.warnings) == ([], [])
    assert measure_twist(result.path, [0.3, 0]) == pytest.approx([0.3, 0, 0], abs=0.012)
    assert measure_twist(result.path, [0, 1]) == pytest.approx([0, 0, 1], abs=0.1)


def test_skid_steering_turns_near_its_command(generate_task):
    wheels = [build_wheel(f"w{x}{y}", 0.12 * x - 0.05, 0.16 * y) for x in (1, -1) for y in (1, -1)]
    result = generate_task(build_base("".join(wheels)))
    assert result.problems == []
    assert measure_twist(result.path, [0, 1])[2] == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("independent", [True, False])
def test_only_an_independent_servo_keeps_a_lifted_wheel_at_its_speed(generate_task, independent):
    wheels = [build_wheel(f"w{x}{y}", 0.12 * x - 0.05, 0.16 * y) for x in (1, -1) for y in (1, -1)]
    path = generate_task(build_base("".join(wheels))).path
    env = create_env(path, randomise={}, actions__wheels__independent=independent)
    env.reset()
    physics = env.world.physics
    physics.qpos[:, 2], physics.qvel[:, 6] = 10, 5
    env.step(np.zeros((1, 2)))
    assert (np.abs(physics.qvel[0, 6:]).max() < 0.5) == independent


def test_rigid_caster_does_not_drag(generate_task):
    result = generate_task(build_rover(parts=CASTER.replace('condim="1"', "")))
    assert result.problems == [] and any("casters" in note for note in result.notes)
    assert measure_twist(result.path, [0, 1])[2] == pytest.approx(1, abs=0.1)
    assert measure_twist(result.path, [0, 1], physics__frictionless=[])[2] < 0.8


@pytest.mark.parametrize(
    ("actuators", "max_wheel_speed", "max_torque"),
    [
        ('<velocity joint="#" gear="2" kv="1" ctrlrange="-12 12" forcerange="-4 4"/>', 6, 8),
        # The damping of 0.3 N·m·s/rad takes the whole torque at 5 rad/s.
        ('<motor joint="#" gear="1.5" ctrlrange="-1 1"/>', 5, 1.5),
    ],
)
def test_commands_stay_within_the_models_limits(
    generate_task, actuators, max_wheel_speed, max_torque
):
    actuators = actuators.replace("#", "left") + actuators.replace("#", "right")
    result = generate_task(
        build_rover('damping="0.3"', CASTER, f"<actuator>{actuators}</actuator>")
    )
    entry = load_env_factory(result.path).task.config.actions["wheels"]
    outer_wheel_speed = (entry["forward"][1] + entry["max_turn"] * 0.16) / 0.05
    assert 0.8 * max_wheel_speed < outer_wheel_speed <= max_wheel_speed
    assert entry["max_torque"] == max_torque and result.problems == []


def test_wheels_that_cannot_overcome_their_friction_are_rejected(generate_task):
    with pytest.raises(UserError, match="cannot overcome their frictionloss"):
        generate_task(build_rover('frictionloss="2" actuatorfrcrange="-1 1"'))


def test_arm_is_locked_in_its_stowed_pose_and_reported(generate_task):
    keyframe = '<keyframe><key name="stow" ctrl="-1.5"/></keyframe>'
    result = generate_task(build_rover(parts=CASTER + ARM, sections=ARM_SERVO + keyframe))
    config = load_env_factory(result.path).task.config
    assert config.physics.locked_joints == {"shoulder": -1.5}
    assert "shoulder" in result.describe() and result.problems == []
    # The chassis corner sets the footprint; the extended arm would reach 0.46 m.
    assert config.terminations["collided"]["margin"] == pytest.approx(np.hypot(0.2, 0.12), abs=0.01)


def test_wheel_angles_are_not_observed(generate_task):
    angles = np.radians([0, 120, 240])
    wheels = [
        build_wheel(f"w{index}", 0.25 * x, 0.25 * y, axis=f"{x} {y} 0")
        for index, (x, y) in enumerate(zip(np.cos(angles), np.sin(angles), strict=True))
    ]
    result = generate_task(build_base("".join(wheels) + ARM, ARM_SERVO))
    config = load_env_factory(result.path).task.config
    assert [actuator.name for actuator in result.report.spec.actuators] == ["w0", "w1", "w2"]
    assert "joint_position" not in [entry["term"] for entry in config.observations.values()]


def test_unactuated_car_gets_steering_servos_that_hold(generate_task):
    steering = '<joint name="steer#" range="-0.6 0.6" armature="0.01"/>'
    wheels = [
        build_wheel(f"w{x}{y}", 0.2 * x, 0.16 * y, steering=steering.replace("#", str(y)) * (x > 0))
        for x in (1, -1)
        for y in (1, -1)
    ]
    result = generate_task(build_base("".join(wheels)))
    spec = result.report.spec
    assert [item.name for item in spec.actuators] == ["w-11", "w-1-1", "steer1", "steer-1"]
    assert (spec.fallback.kind, result.problems) == ("hold", [])


def test_planar_base_moves_along_its_own_axes(generate_task):
    joints = (
        '<joint name="x" type="slide" axis="1 0 0"/><joint name="y" type="slide" axis="0 1 0"/>'
    )
    servos = "".join(f'<position joint="{name}" kp="1e5"/>' for name in ("x", "y", "yaw"))
    model = build_base("", f"<actuator>{servos}</actuator>", joints + '<joint name="yaw"/>')
    result = generate_task(model)
    assert (result.kind, result.problems) == ("a wheeled robot", [])
    command = [0.3, -0.2, 1]
    assert measure_twist(result.path, command) == pytest.approx(command, abs=0.03)


def test_top_speed_cannot_tip_a_tall_robot(generate_task):
    mast = '<geom pos="-0.05 0 0.95" size="0.05" mass="20"/>'
    result = generate_task(build_rover(parts=CASTER + mast))
    # The center of mass is 0.05 m behind the axle, at a height of 0.53 m.
    tipping_speed = np.sqrt(2 * 9.81 * (np.hypot(0.05, 0.53) - 0.53))
    assert result.report.spec.actuators[0].high == pytest.approx(tipping_speed, rel=0.1)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"feedforward": 0, "kd": 0.3}, "on a `forward` command"),
        ({"left": ["right"], "right": ["left"]}, "the base reaches -"),
        ({"reversed": []}, "on a `turn` command"),
        ({"armature": 50, "kd": 30, "max_torque": 1000}, "the fallback does not stop"),
    ],
)
def test_verification_detects_a_wrong_drive(generate_task, overrides, expected):
    path = generate_task(build_rover('damping="0.3"')).path
    overrides = {f"actions.wheels.{key}": value for key, value in overrides.items()}
    assert expected in "\n".join(verify_wheeled_task(load_env_factory(path, overrides)))


def test_verification_detects_a_base_without_a_caster(generate_task):
    mast = '<geom pos="0.1 0 0.5" size="0.05" mass="20"/>'
    model = build_rover(parts=mast).replace("0.15 0.12 0.03", "0.02 0.12 0.02")
    assert any("tilts" in problem for problem in generate_task(model).problems)
