"""The legged template: stances, servos and gaits, and its verification by simulation."""

import mujoco
import numpy as np
import pytest

from safe_agent_sim.model.task import load_task, resolve_model_path
from safe_agent_sim.tasks.env_factory import load_env_factory
from safe_agent_sim.templates.legged_verification import verify_legged_task
from safe_agent_sim.templates.task_template import generate_task_file

SIDES = {"left": 1, "right": -1}


def build_upright_leg(name, x, side, knee_range="", foot='<geom size="0.02" pos="0 0 -0.2"/>'):
    return f"""
    <body name="{name}" pos="{x} {0.12 * side} 0">
      <joint name="{name}_roll" axis="1 0 0"/><joint name="{name}_hip" axis="0 1 0"/>
      <geom type="capsule" size="0.02" fromto="0 0 0 0 0 -0.2"/>
      <body name="{name}_shank" pos="0 0 -0.2"><joint name="{name}_knee" axis="0 1 0" {knee_range}/>
        <geom type="capsule" size="0.01" fromto="0 0 0 0 0 -0.18"/>{foot}
      </body>
    </body>"""


def build_sprawling_leg(name, x, side):
    return f"""
    <body name="{name}" pos="{x} {0.1 * side} 0">
      <joint name="{name}_yaw" axis="0 0 1"/><joint name="{name}_hip" axis="1 0 0"/>
      <geom type="capsule" size="0.015" fromto="0 0 0 0 {0.12 * side} 0"/>
      <body name="{name}_shank" pos="0 {0.12 * side} 0"><joint name="{name}_knee" axis="1 0 0"/>
        <geom type="capsule" size="0.01" fromto="0 0 0 0 {0.2 * side} 0"/>
      </body>
    </body>"""


def build_quadruped_legs(knee_range=""):
    return [
        build_upright_leg(f"{end}_{name}", x, side, knee_range)
        for end, x in [("front", 0.2), ("rear", -0.2)]
        for name, side in SIDES.items()
    ]


def generate_task(directory, legs, extra="", trunk_size="0.22 0.08 0.04"):
    """Return the generated file, its task, and `MjData` in the home pose."""
    (directory / "robot.xml").write_text(f"""
    <mujoco><option timestep="0.005"/><worldbody><body name="trunk" pos="0 0 1"><freejoint/>
      <geom type="box" size="{trunk_size}"/>{"".join(legs)}
    </body></worldbody>{extra}</mujoco>""")
    generated = generate_task_file(directory / "robot.xml", directory / "task.yaml")
    task = load_task(generated.path)
    data = mujoco.MjData(task.model)
    data.qpos[:] = task.robot.home
    mujoco.mj_forward(task.model, data)
    return generated, task, data


def get_knee_offset(data, leg):
    return data.joint(f"{leg}_knee").xanchor - data.joint(f"{leg}_hip").xanchor


def build_servos(kp):
    joints = [
        f"{end}_{side}_{joint}"
        for end in ("front", "rear")
        for side in SIDES
        for joint in ("roll", "hip", "knee")
    ]
    servos = (
        f'<position joint="{name}" kp="{kp}" kv="1" forcerange="-21.5 21.5"/>' for name in joints
    )
    return f"<actuator>{''.join(servos)}</actuator>"


def test_builtin_quadruped_matches_its_generated_task(tmp_path):
    model_path = resolve_model_path("builtin:quadruped.xml", tmp_path)
    generated = generate_task_file(model_path, tmp_path / "task.yaml")
    assert generated.problems == generated.notes == generated.report.warnings == []
    draft, builtin = load_task(generated.path), load_task("quadruped-velocity")
    np.testing.assert_allclose(builtin.robot.home, draft.robot.home)
    assert builtin.robot.actuators == draft.robot.actuators
    assert builtin.config.safety == draft.config.safety
    assert builtin.config.symmetry and draft.config.symmetry
    assert builtin.model.body_mass.sum() == pytest.approx(12)


def test_unlimited_knees_point_inward_and_the_fallback_holds_the_home_pose(tmp_path):
    generated, task, data = generate_task(tmp_path, build_quadruped_legs())
    assert generated.problems == []
    assert (
        get_knee_offset(data, "front_left")[0] < -0.1 < 0.1 < get_knee_offset(data, "rear_left")[0]
    )
    assert task.config.rewards["gait"]["offsets"] == [0, 0.5, 0.5, 0]
    assert task.model.dof_armature[6:].all() and not task.model.dof_armature[:6].any()
    for name in task.config.rewards["gait"]["feet"]:
        x, _, z = data.geom(name).xpos
        assert (abs(x), z) == pytest.approx((0.2, 0.02), abs=0.002)
    data.ctrl[:] = list(task.config.safety.fallback.values.values())
    mujoco.mj_step(task.model, data, 400)
    np.testing.assert_allclose(data.qpos, task.robot.home, atol=0.02)


@pytest.mark.parametrize(("kp", "flaw"), [(2, "too soft"), (40, None), (400, "too stiff")])
def test_own_servos_are_kept_if_sound_and_a_crouching_keyframe_is_replaced(tmp_path, kp, flaw):
    quaternion = "1 0 0 0" if flaw else "0 1 0 0"
    keyframe = f'<keyframe><key qpos="0 0 0.1 {quaternion} {"0 -1.3 2.6 " * 4}"/></keyframe>'
    legs = build_quadruped_legs('range="20 160"')
    generated, task, data = generate_task(tmp_path, legs, build_servos(kp) + keyframe)
    servos, notes = task.config.actions["servos"], " ".join(generated.notes)
    assert generated.problems == [] and "keyframe crouches" in notes
    assert flaw in notes if flaw else "servos" not in notes
    assert (servos["kp"] == kp, servos["max_torque"]) == (flaw is None, 21.5)
    assert 0.29 < data.qpos[2] < 0.33
    assert all(get_knee_offset(data, leg)[0] > 0.1 for leg in ("front_left", "rear_right"))
    assert np.max(task.config.constraints["torque"].cost["threshold"]) < 21.5


def test_hexapod_stands_with_its_knees_up_and_gets_a_tripod_gait(tmp_path):
    legs = [
        build_sprawling_leg(f"{name}{index}", x, side)
        for name, side in SIDES.items()
        for index, x in enumerate([0.2, 0, -0.2])
    ]
    generated, task, data = generate_task(tmp_path, legs)
    assert generated.problems == []
    assert task.config.rewards["gait"]["offsets"] == [0, 0.5, 0, 0.5, 0, 0.5]
    assert data.qpos[2] > 0.12 and get_knee_offset(data, "left0")[2] > 0


def test_biped_stands_on_level_feet_under_its_center_of_mass(tmp_path):
    foot = """<body name="{0}_foot" pos="0 0 -0.2"><joint axis="0 1 0"/>
        <geom type="box" size="0.09 0.03 0.01" pos="0.03 0 -0.02"/></body>"""
    legs = [
        build_upright_leg(name, 0, side, foot=foot.format(name)) for name, side in SIDES.items()
    ]
    generated, task, data = generate_task(tmp_path, legs, trunk_size="0.06 0.08 0.1")
    assert not [problem for problem in generated.problems if "harness" not in problem]
    assert not [problem for problem in generated.problems if "home pose" in problem]
    assert task.config.rewards["gait"]["feet"] == ["left_foot", "right_foot"]
    assert task.config.rewards["gait"]["offsets"] == [0, 0.5]
    foot = data.body("left_foot")
    assert foot.xmat[8] > 0.9999 and get_knee_offset(data, "left")[0] > 0.02
    assert foot.xpos[0] + 0.03 == pytest.approx(data.subtree_com[1, 0], abs=0.005)


def test_asymmetric_robot_gets_a_task_without_symmetry(tmp_path):
    legs = build_quadruped_legs()
    legs[0] = build_upright_leg("front_left", 0.2, 1, 'range="-160 -20"')
    generated, task, _ = generate_task(tmp_path, legs)
    assert not task.config.symmetry and "not made left-right symmetric" in generated.notes[0]


def test_unpaired_legs_get_a_task_without_a_gait(tmp_path):
    generated, task, _ = generate_task(tmp_path, build_quadruped_legs()[:3])
    assert "gait" not in task.config.rewards and "prescribes no gait" in generated.notes[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"actions.servos.kp": 2}, "the robot falls"),
        ({"actions.servos.kp": 18}, "the base settles"),
        ({"actions.servos.kd": {"*": 1.1, "RL_hip": 100}}, "'RL_hip' follows only"),
        ({"constraints.foot_impact.cost.threshold": 20}, "violates the constraint 'foot_impact'"),
        ({"randomise.payload.mass": 60}, "6 of 6 robots fell"),
    ],
)
def test_verification_reports_a_flawed_task(overrides, message):
    problems = verify_legged_task(load_env_factory("quadruped-velocity", overrides))
    assert any(message in problem for problem in problems), problems
