"""The arm template, checked against MuJoCo's own kinematics and by simulation."""

import mujoco
import numpy as np
import pytest
from scipy.optimize import least_squares

from safe_agent_deploy import UserError
from safe_agent_sim.checks.joint_response import verify_joint_response
from safe_agent_sim.model.task import load_task
from safe_agent_sim.tasks.env_factory import load_env_factory
from safe_agent_sim.templates.kinematics import ArmChain, find_arm_joints
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.task_template import generate_task_file
from support.helpers import create_env

JOINTS = ("yaw", "shoulder", "elbow")
JAW = """<geom type="box" pos="0.02 0 0.32" size="0.004 0.01 0.04"/>
  <body name="moving_jaw" pos="-0.02 0 0.28"><joint name="j4" axis="0 -1 0" range="0 1.5"/>
  <geom type="box" pos="0 0 0.04" size="0.004 0.01 0.04"/></body>"""


def build_arm(prefix="", y=0.0, base_height=0.05, yaw_range='range="-3 3"', hand=""):
    return f"""<body name="{prefix}base" pos="0 {y} 0">
      <geom type="cylinder" fromto="0 0 0 0 0 {base_height}" size="0.07"/>
      <body name="{prefix}column" pos="0 0 0.1"><joint name="{prefix}yaw" {yaw_range}/>
      <geom type="cylinder" fromto="0 0 0 0 0 0.1" size="0.05"/>
      <body pos="0 0 0.14"><joint name="{prefix}shoulder" axis="0 1 0" range="-2 2"/>
      <geom type="capsule" fromto="0 0 0 0 0 0.3" size="0.03"/>
      <body name="{prefix}forearm" pos="0 0 0.3">
      <joint name="{prefix}elbow" axis="0 1 0" range="-2.4 2.4"/>
      <geom type="capsule" fromto="0 0 0 0 0 0.25" size="0.025"/>{hand}
      </body></body></body></body>"""


def build_servos(joints=JOINTS, attributes='kp="1000" kv="100" forcerange="-100 100"'):
    servos = "".join(f'<position name="{joint}" joint="{joint}" {attributes}/>' for joint in joints)
    return f"<actuator>{servos}</actuator>"


def build_mjcf(bodies, sections=""):
    return f'<mujoco><compiler angle="radian"/><worldbody>{bodies}</worldbody>{sections}</mujoco>'


def generate_task(directory, bodies, sections="", kind=None):
    (directory / "robot.xml").write_text(build_mjcf(bodies, sections))
    return generate_task_file(directory / "robot.xml", directory / "task.yaml", kind)


@pytest.fixture(scope="module")
def servo_arm(tmp_path_factory):
    """An arm with its own servos, an unlimited first joint and a single jaw."""
    bodies = build_arm(yaw_range="", hand=JAW)
    sections = build_servos() + build_servos(["j4"], 'kp="5" kv="0.1" inheritrange="1"')
    return generate_task(tmp_path_factory.mktemp("arm"), bodies, sections)


def test_batched_kinematics_match_mujoco():
    hand = """<body pos="0.1 0 0.2" euler="0.3 0.2 0.1"><geom size="0.02"/>
      <joint type="slide" axis="1 2 3" range="0 0.2"/><site name="tcp" pos="0 0.05 0.1"/></body>"""
    model = mujoco.MjModel.from_xml_string(build_mjcf(build_arm(hand=hand)))
    analysis, data = ModelAnalysis(model), mujoco.MjData(model)
    analysis.set_pose(np.array([0.3, -0.2, 0.5, 0.1]))
    chain = ArmChain(analysis, find_arm_joints(analysis))
    poses = np.random.default_rng(0).uniform(chain.low, chain.high, (5, 4))
    tools, jacobians, _ = chain.compute_kinematics(poses)
    for pose, tool, jacobian in zip(poses, tools, jacobians, strict=True):
        data.qpos, expected = pose, np.zeros((3, 4))
        mujoco.mj_forward(model, data)
        mujoco.mj_jacSite(model, data, expected, None, 0)
        np.testing.assert_allclose(tool, data.site_xpos[0], atol=1e-12)
        np.testing.assert_allclose(jacobian, expected, atol=1e-12)


def test_goals_span_the_workspace_and_are_reachable_without_collision(servo_arm):
    env = create_env(servo_arm.path, 300)
    env.reset()
    goals, task = env.world.goal("target").values, env.world.task
    reach = 0.3 + 0.36
    assert (np.ptp(goals, axis=0) > np.array([0.8, 1.6, 0.95]) * reach).all()
    model, data = task.model, mujoco.MjData(task.model)
    bounds = np.array([(item.low, item.high) for item in task.robot.actuators.values()]).T

    def compute_error(pose, goal):
        data.qpos[:3] = pose
        mujoco.mj_kinematics(model, data)
        return data.site("tool").xpos - goal

    radii = np.linalg.norm(goals - [0, 0, 0.24], axis=1)
    extremes = [*goals.argmin(axis=0), *goals.argmax(axis=0), radii.argmin(), radii.argmax()]
    for goal in goals[[*extremes, *range(10)]]:
        initial = [np.arctan2(goal[1], goal[0]), *task.robot.home[1:3]]
        solution = least_squares(compute_error, initial, bounds=bounds, args=[goal])
        assert np.linalg.norm(compute_error(solution.x, goal)) < 0.005
        mujoco.mj_collision(model, data)
        assert not data.ncon


def test_model_servos_are_kept_without_a_control_range(servo_arm):
    task = load_task(servo_arm.path)
    assert task.model.nu == 4 and not servo_arm.problems
    assert {(item.gain, item.max_force) for item in task.robot.actuators.values()} == {(1000, 100)}
    assert task.config.constraints["torque"].cost["threshold"] == 80


def test_single_jaw_is_left_out_and_the_tool_is_at_the_tip(servo_arm):
    task = load_task(servo_arm.path)
    assert tuple(task.robot.actuators) == JOINTS
    assert "Note: left out the gripper's joints: j4" in servo_arm.describe()
    site = task.config.sites["tool"]
    assert (site.body, site.at) == ("forearm", pytest.approx((0, 0, 0.36), abs=1e-3))


def test_draft_has_the_hardware_defaults(servo_arm):
    randomization, spec = load_task(servo_arm.path).config.randomise, servo_arm.report.spec
    assert (randomization.mass, randomization.action_delay) == ([0.8, 1.2], [0, 1])
    assert randomization.noise.keys() == {channel.name for channel in spec.channels}
    assert spec.memory.previous_action and randomization.pushes.force > 1
    assert not servo_arm.report.requirements


def test_rate_limits_keep_erratic_commands_within_the_torque_threshold(servo_arm):
    column = [item.name for item in servo_arm.report.spec.constraints].index("torque")
    rates = {}
    for name, overrides in {"limited": {}, "unlimited": {"safety__max_rate": {}}}.items():
        env, rng = create_env(servo_arm.path, 8, **overrides), np.random.default_rng(0)
        home = env.reset()[:, :3]
        costs = [env.step(home + rng.uniform(-0.2, 0.2, home.shape)).costs for _ in range(20)]
        rates[name] = np.mean(costs, axis=(0, 1))[column]
    assert rates["limited"] == 0 and rates["unlimited"] > 0.5


def test_base_contact_is_excluded_and_the_verification_detects_it(tmp_path):
    result = generate_task(tmp_path, build_arm(base_height=0.112))
    assert not result.problems and not result.report.warnings
    assert any("base and column" in note for note in result.notes)
    assert min(item.max_force for item in load_task(result.path).robot.actuators.values()) > 1
    jammed = load_env_factory(result.path, {"physics.exclude_false_contacts": False})
    assert verify_joint_response(jammed)[0].startswith("yaw moved")


def test_undamped_servos_are_replaced_and_the_verification_detects_them(tmp_path):
    result = generate_task(tmp_path, build_arm(), build_servos(attributes='kp="90"'))
    assert not result.problems and any("yaw is underdamped" in note for note in result.notes)
    undamped = load_env_factory(result.path, {"actions.servos.kd": 0})
    assert any("fallback does not stop" in problem for problem in verify_joint_response(undamped))


def test_servos_that_must_saturate_leave_the_torque_constraint(tmp_path):
    sections = build_servos(JOINTS[:2])
    sections += build_servos(["elbow"], 'kp="5000" kv="30" forcerange="-8 8"')
    result = generate_task(tmp_path, build_arm(), sections)
    assert load_task(result.path).config.constraints["torque"].cost["joints"] == list(JOINTS[:2])
    assert any(note.endswith("saturate: elbow") for note in result.notes)


def test_second_arm_is_reported(tmp_path):
    result = generate_task(tmp_path, build_arm("left_", 1) + build_arm("right_", -1))
    assert any("right_yaw, right_shoulder, right_elbow" in note for note in result.notes)


def test_gantry_gets_a_box_of_goals(tmp_path):
    slides = "".join(
        f'<body><joint type="slide" axis="{axis}" range="-0.2 0.2"/><geom size="0.02" contype="0"/>'
        for axis in ("1 0 0", "0 1 0", "0 0 1")
    )
    result = generate_task(tmp_path, f'{slides}<site name="tool"/>{"</body>" * 3}')
    goal = load_task(result.path).config.goals["target"]
    assert not goal.shell and np.subtract(goal.high, goal.low) == pytest.approx(
        [0.35] * 3, abs=0.02
    )


def test_mechanism_with_a_jammed_joint_is_repaired(tmp_path):
    result = generate_task(tmp_path, build_arm(base_height=0.112), kind="mechanism")
    assert result.kind == "a mechanism"
    assert any(note.startswith("set physics.exclude_false_contacts") for note in result.notes)
    assert not any(problem.startswith("yaw moved") for problem in result.problems)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("arm", "no actuator acts directly on shoulder, elbow"), ("boat", "kind must be one of")],
)
def test_inapplicable_kind_is_rejected(tmp_path, kind, message):
    with pytest.raises(UserError, match=message):
        generate_task(tmp_path, build_arm(), build_servos(["yaw"]), kind)
    assert not (tmp_path / "task.yaml").exists()


def test_unactuated_jaw_is_locked(tmp_path):
    task = load_task(generate_task(tmp_path, build_arm(hand=JAW)).path)
    assert task.model.njnt == 3 and tuple(task.robot.actuators) == JOINTS
