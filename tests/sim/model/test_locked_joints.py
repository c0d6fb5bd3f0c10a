"""Locked joints, against the forward kinematics of the unlocked model."""

import mujoco
import numpy as np
import pytest

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.model.builder import read_model
from safe_agent_sim.model.locked_joints import lock_joints

MODEL = """<mujoco><worldbody><body name="base" pos="0 0 1"><freejoint/><geom size="0.1"/>
  <frame pos="0.1 0 0" euler="0 0 30">
  <body pos="0 0.2 0" euler="10 20 0" gravcomp="1">
    <joint name="a" pos="0 0.1 0" axis="1 1 0" ref="20" range="-90 90"/><geom size="0.05"/>
    <body pos="0.1 0 0.2"><joint name="b" type="slide"/><geom size="0.05"/>
      <body pos="0.3 0 0"><joint name="c" axis="0 1 0"/><joint name="d" axis="1 0 0"/>
        <geom size="0.05" pos="0.1 0.1 0"/></body></body></body></frame></body></worldbody>
  <tendon><fixed name="t"><joint joint="a" coef="1"/><joint joint="b" coef="1"/></fixed></tendon>
  <equality><joint joint1="a" joint2="b"/></equality>
  <actuator><motor name="pull" tendon="t"/><motor joint="a"/><motor joint="d"/></actuator>
  <sensor><jointpos joint="a"/><actuatorfrc actuator="pull"/><jointvel name="v" joint="d"/></sensor>
  <keyframe><key ctrl="1 2 3"/></keyframe></mujoco>"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "robot.xml").write_text(MODEL)
    return read_model(tmp_path / "robot.xml")


def compute_geom_poses(model, positions):
    data = mujoco.MjData(model)
    for name, position in positions.items():
        data.joint(name).qpos = position
    mujoco.mj_kinematics(model, data)
    return np.hstack([data.geom_xpos, data.geom_xmat])


def test_locked_model_has_the_pose_and_mass_of_the_original(source):
    mj_spec, original = source
    positions = {"a": 0.9, "b": -0.2, "c": 0.5}
    lock_joints(mj_spec, original, positions)
    locked = mj_spec.compile()
    expected = compute_geom_poses(original, positions | {"d": 0.7})
    assert compute_geom_poses(locked, {"d": 0.7}) == pytest.approx(expected)
    assert locked.body_mass == pytest.approx(original.body_mass)
    assert (locked.nv, locked.ntendon, locked.neq, locked.body_gravcomp.any()) == (7, 0, 0, False)
    assert (locked.nu, locked.actuator(0).name) == (1, "d")
    assert (locked.nsensor, locked.sensor(0).name) == (1, "v")


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ({"a": 2}, "outside its range"),
        ({"a": 0}, "lock all joints of the tendon 't'"),
        ({"d": 0.1}, "follows an unlocked joint"),
        ({"joint0": 0}, "not a hinge or slide"),
        ({"e": 0}, "joint 'e'"),
    ],
)
def test_invalid_locks_are_rejected(source, positions, message):
    with pytest.raises(UserError, match=message):
        lock_joints(*source, positions)
