"""Detection of grippers, and their entries in a `hold` fallback."""

import numpy as np
import pytest
import yaml

from safe_agent_deploy import UserError
from safe_agent_deploy.safety.fallback import compute_fallback_actions
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.checks.task_check import check_task
from safe_agent_sim.model.task import list_builtin_tasks, load_task
from safe_agent_sim.templates.task_template import generate_task_file
from support.helpers import create_env

COUPLING = '<equality><joint joint1="a" joint2="b"/></equality>'
TENDON_SERVO = (
    '<general name="end" tendon="split" ctrlrange="0 255" gainprm="0.0156863" '
    'biastype="affine" biasprm="0 -100 -10"/>'
)
FINGER_SERVO = '<position name="end" joint="a" kp="100" ctrlrange="0 0.04"/>'
FINGER_MOTOR = '<motor name="end" joint="a" ctrlrange="-5 5"/>'
CABLE_MOTOR = '<motor name="end" tendon="cable" ctrlrange="-5 5"/>'
ADHESION = '<adhesion name="end" body="link" ctrlrange="0 1"/>'


@pytest.fixture
def write_task(tmp_path):
    """Writes an arm with two fingers, in which no name suggests a gripper."""

    def write(actuator, equality=COUPLING, servo_name="shoulder", **fallback):
        fingers = "".join(
            f'<body pos="0.5 {0.01 * sign} 0"><site name="{name}"/><geom size="0.008"/>'
            f'<joint name="{name}" type="slide" axis="0 {sign} 0" range="0 0.04" armature="0.1"/>'
            "</body>"
            for name, sign in [("a", 1), ("b", -1)]
        )
        (tmp_path / "robot.xml").write_text(
            f"""<mujoco><option gravity="0 0 0" integrator="implicitfast"/>
            <worldbody><body name="link"><joint name="shoulder" axis="0 0 1"/>
              <geom type="capsule" fromto="0 0 0 0.45 0 0" size="0.02"/>{fingers}</body></worldbody>
            <tendon><fixed name="split"><joint joint="a" coef="0.5"/><joint joint="b" coef="0.5"/>
              </fixed><spatial name="cable"><site site="a"/><site site="b"/></spatial></tendon>
            {equality}<actuator>
              <position name="{servo_name}" joint="shoulder" kp="20" kv="2" ctrlrange="-2 2"/>
              {actuator}</actuator></mujoco>"""
        )
        task = {
            "model": "robot.xml",
            "period": 0.02,
            "episode_steps": 100,
            "home": {"shoulder": 0.5, "a": 0.03, "b": 0.03},
            "observations": {"position": {"term": "joint_position", "joints": ["shoulder", "a"]}},
            "rewards": {"alive": {"term": "alive"}},
            "safety": {"fallback": {"kind": "hold", "channel": "position", **fallback}},
        }
        (tmp_path / "task.yaml").write_text(yaml.safe_dump(task))
        return tmp_path / "task.yaml"

    return write


def list_grippers(spec):
    return [actuator.name for actuator in spec.actuators if actuator.is_gripper]


@pytest.mark.parametrize("actuator", [TENDON_SERVO, FINGER_SERVO])
def test_hold_keeps_measured_finger_positions(write_task, actuator):
    env = create_env(write_task(actuator))
    assert list_grippers(env.spec) == ["end"]
    command = compute_fallback_actions(env.spec.fallback, Guards(env.spec), env.reset())
    np.testing.assert_allclose(command[0], env.spec.fallback.rest, rtol=1e-5)
    for _ in range(50):
        env.step(command)
    assert env.world.physics.qpos[0] == pytest.approx([0.5, 0.03, 0.03], abs=1e-4)


@pytest.mark.parametrize("actuator", [TENDON_SERVO, FINGER_MOTOR, CABLE_MOTOR, ADHESION])
def test_gripper_without_a_reading_requires_an_initial_command(write_task, actuator):
    with pytest.raises(UserError, match=r"gripper 'end'.*initial command under `values`"):
        create_env(write_task(actuator, equality=""))
    spec = create_env(write_task(actuator, equality="", values={"end": 0.75})).spec
    assert list_grippers(spec) == ["end"]
    assert (spec.fallback.rest, spec.fallback.gains) == ((0.5, 0.75), (1, 0))


@pytest.mark.parametrize(
    ("name", "is_gripper"), [("Jaw", True), ("left_gripper", True), ("gripper_roll", False)]
)
def test_gripper_is_detected_by_name(write_task, name, is_gripper):
    spec = create_env(write_task("", servo_name=name)).spec
    assert spec.actuators[0].is_gripper == is_gripper


@pytest.mark.parametrize("names", [[], ["shoulder"]])
def test_grippers_key_replaces_the_detection(write_task, names):
    assert list_grippers(create_env(write_task(FINGER_SERVO, grippers=names)).spec) == names


@pytest.mark.parametrize(
    ("fallback", "message"),
    [
        ({"grippers": ["ned"]}, "unknown actuator 'ned'"),
        ({"values": {"shoulder": 0}}, "`values` only for grippers"),
        ({"values": {"end": 1}}, "outside the range of 'end'"),
    ],
)
def test_invalid_gripper_keys_are_rejected(write_task, fallback, message):
    with pytest.raises(UserError, match=message):
        create_env(write_task(FINGER_SERVO, **fallback))


def test_check_marks_grippers(write_task):
    lines = check_task(write_task(FINGER_SERVO), {"episode_steps": 2}).describe().splitlines()
    assert [line.split()[0] for line in lines if line.endswith("gripper")] == ["end"]


def test_unset_grippers_key_is_not_stored(write_task):
    stored = load_task(write_task(FINGER_SERVO)).to_document()["safety"]["fallback"]
    assert list(stored) == ["kind", "values", "channel", "gain"]


@pytest.mark.parametrize("name", list_builtin_tasks())
def test_legs_and_wheels_are_not_grippers(name):
    assert list_grippers(create_env(name).spec) == []


def test_mechanism_template_holds_with_adhesion_gripper(tmp_path):
    (tmp_path / "robot.xml").write_text(
        f"""<mujoco><worldbody><body name="link"><joint name="hinge"/><geom size="0.1"/></body>
        </worldbody><actuator><position joint="hinge" ctrlrange="-1 1"/>{ADHESION}</actuator>
        </mujoco>"""
    )
    spec = generate_task_file(tmp_path / "robot.xml", tmp_path / "task.yaml").report.spec
    assert (spec.fallback.kind, list_grippers(spec)) == ("hold", ["end"])
