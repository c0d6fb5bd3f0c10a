"""Each kind of MuJoCo actuator, checked against what a command does in simulation."""

import re

import mujoco
import numpy as np
import pytest
import yaml

from safe_agent_deploy import UserError
from safe_agent_deploy.safety.fallback import compute_fallback_actions
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.checks.task_check import check_task
from safe_agent_sim.templates.task_template import generate_task_file
from support.helpers import create_env

HOLD, ZERO = {"kind": "hold", "channel": "position"}, {"kind": "zero"}
DAMP = {"kind": "damp", "channel": "velocity", "gain": 0.5}
START_POSITION = 0.7
DC_MOTOR = 'dcmotor resistance="2" motorconst="0.5"'
PID_PLUGIN = 'plugin plugin="mujoco.pid" instance="pid"'
PID_INSTANCE = (
    '<instance name="pid"><config key="kp" value="20"/><config key="kd" value="2"/></instance>'
)
POSITION_SERVOS = {
    "position": 'position kp="20" kv="2"',
    "geared": 'position kp="20" kv="1" gear="-2"',
    "filtered": 'position kp="20" kv="2" timeconst="0.02"',
    "general": 'general gainprm="10" biastype="affine" biasprm="0 -20 -2"',
    "affine gain": 'general gaintype="affine" gainprm="20" biastype="affine" biasprm="0 -20 -2"',
    "pid": 'pid kp="20" kv="2" input="pos"',
    "pid with states": 'pid kp="20" ki="5" kv="2" slewmax="50" input="pos"',
    "pid plugin": PID_PLUGIN,
    "dcmotor": f'{DC_MOTOR} input="pos" controller="20 0 2"',
    "spring cylinder": 'cylinder timeconst="0.02" area="10" bias="0 -20 -2"',
    "jointinparent": 'position kp="20" kv="2" jointinparent="hinge"',
    "fixed tendon": 'position kp="20" kv="2" tendon="tendon"',
}
VELOCITY_SERVOS = {
    "velocity": 'velocity kv="2"',
    "intvelocity": 'intvelocity kp="20" kv="2"',
    "pid velocity": 'pid kp="0" kv="2" input="vel" velrange="-4 4"',
    "dcmotor velocity": f'{DC_MOTOR} input="vel" controller="0 0 2"',
}
MOTORS = {
    "motor": 'motor gear="-3"',
    "cylinder": 'cylinder timeconst="0.01" area="2"',
    "tendon motor": 'motor tendon="tendon"',
    "dcmotor voltage": DC_MOTOR,
    "dcmotor feedforward": f'{DC_MOTOR} input="ff"',
    "pid feedforward": 'pid kp="0" input="ff" ffrange="-4 4"',
}
PASSIVE_AT_ZERO = {
    "damper": 'damper kv="2" ctrlrange="0 2"',
    "muscle": 'muscle lengthrange="-2 4" ctrlrange="0 1"',
    "rated muscle": 'muscle lengthrange="-2 4" force="3" ctrlrange="0 1"',
}
UNCLASSIFIED = {
    "pid velocity with spring": 'pid kp="20" kv="2" input="vel" velrange="-4 4"',
    "dcmotor velocity with spring": f'{DC_MOTOR} input="vel" controller="20 0 2"',
    "biased motor": 'general biastype="affine" biasprm="1 0 0"',
    "negative stiffness": 'general biastype="affine" biasprm="0 2 0"',
    "force integrator": 'general dyntype="integrator"',
    "user gain": 'general gaintype="user"',
}


def format_actuator(element):
    has_target = any(f" {key}=" in element for key in ("tendon", "jointinparent", "body"))
    target = "" if has_target else 'joint="hinge"'
    control_range = "" if re.search("(ctrl|vel|ff)range", element) else 'ctrlrange="-4 4"'
    return f'<{element} name="drive" {target} {control_range}/>'


@pytest.fixture
def write_task(tmp_path):
    """Writes a one-joint model without gravity, and a task for it; returns the task's path."""

    def write(element, joint="", tendon="", **keys):
        instance = PID_INSTANCE if PID_PLUGIN in element else ""
        extension = f'<extension><plugin plugin="mujoco.pid">{instance}</plugin></extension>'
        (tmp_path / "robot.xml").write_text(
            f"""<mujoco>{extension}<compiler angle="radian"/>
            <option gravity="0 0 0" timestep="0.002"/>
            <worldbody><body name="link"><joint name="hinge" axis="0 1 0" armature="0.1" {joint}/>
              <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.02"/></body></worldbody>
            <tendon><fixed name="tendon" {tendon}><joint joint="hinge" coef="1.5"/></fixed></tendon>
            <actuator>{format_actuator(element)}</actuator></mujoco>"""
        )
        task = {
            "model": "robot.xml",
            "period": 0.02,
            "episode_steps": 200,
            "home": {"hinge": START_POSITION},
            "observations": {
                "velocity": {"term": "joint_velocity"},
                "position": {"term": "joint_position"},
            },
            "rewards": {"alive": {"term": "alive"}},
            "safety": {"fallback": {"kind": "constant", "values": {"drive": 0}}},
        }
        (tmp_path / "task.yaml").write_text(yaml.safe_dump(task | keys, sort_keys=False))
        return tmp_path / "task.yaml"

    return write


def parametrize_elements(elements):
    return pytest.mark.parametrize("element", elements.values(), ids=elements)


def run_command(env, command, step_count=75):
    """Apply `command` for `step_count` steps, and return the final velocity and position."""
    for _ in range(step_count):
        observation = env.step(np.reshape(command, (1, 1))).observation
    return observation[0]


@parametrize_elements(POSITION_SERVOS)
def test_hold_keeps_servo_position_and_zero_is_rejected(write_task, element):
    path = write_task(element)
    env = create_env(path, safety={"fallback": HOLD})
    command = compute_fallback_actions(env.spec.fallback, Guards(env.spec), env.reset())
    assert run_command(env, command)[1] == pytest.approx(START_POSITION, abs=0.01)
    actuator = env.spec.actuators[0]
    assert (actuator.kind, actuator.position_index, actuator.is_gripper) == ("position", 1, False)
    assert run_command(env, actuator.position_gain * -0.4)[1] == pytest.approx(-0.4, abs=0.03)
    assert create_env(path).spec.actuators == env.spec.actuators
    with pytest.raises(UserError, match="'zero' would move the position actuator 'drive'"):
        create_env(path, safety={"fallback": ZERO})


@parametrize_elements(VELOCITY_SERVOS)
def test_zero_stops_a_velocity_servo(write_task, element):
    env = create_env(write_task(element), safety={"fallback": ZERO})
    env.reset()
    velocity, position = run_command(env, 0.5)
    assert env.spec.actuators[0].kind == "velocity" and velocity == pytest.approx(0.5, abs=0.01)
    assert run_command(env, env.spec.fallback.rest) == pytest.approx([0, position], abs=0.06)


@parametrize_elements(MOTORS)
def test_damp_applies_its_gain_as_torque_on_a_motor(write_task, element):
    env = create_env(write_task(element), safety={"fallback": DAMP})
    assert env.spec.actuators[0].kind == "effort" and env.spec.fallback.indices == (0,)
    model = env.world.physics.model
    data = mujoco.MjData(model)
    data.ctrl[:] = data.act[:] = env.spec.fallback.gains[0]
    mujoco.mj_forward(model, data)
    assert data.qfrc_actuator[0] == pytest.approx(-DAMP["gain"])


@parametrize_elements(MOTORS | PASSIVE_AT_ZERO)
def test_zero_keeps_passive_joint_at_rest(write_task, element):
    path = write_task(element)
    env = create_env(path, safety={"fallback": ZERO})
    env.reset()
    assert run_command(env, env.spec.fallback.rest) == pytest.approx([0, START_POSITION])
    with pytest.raises(UserError, match="'hold' needs position actuators"):
        create_env(path, safety={"fallback": HOLD})


@parametrize_elements(UNCLASSIFIED)
def test_unclassified_actuator_requires_a_constant_fallback(write_task, element):
    path = write_task(element)
    assert create_env(path).spec.actuators[0].kind == "other"
    for fallback in (ZERO, HOLD, DAMP):
        with pytest.raises(UserError, match=r"'drive'.*'constant'"):
            create_env(path, safety={"fallback": fallback})


def test_servo_with_an_offset_cannot_hold(write_task):
    path = write_task('general gainprm="20" biastype="affine" biasprm="4 -20 -2"')
    env = create_env(path)
    env.reset()
    assert run_command(env, START_POSITION)[1] == pytest.approx(START_POSITION + 0.2, abs=0.01)
    assert env.spec.actuators[0].position_index is None
    with pytest.raises(UserError, match=r"not proportional.*'constant'"):
        create_env(path, safety={"fallback": HOLD})


@pytest.mark.parametrize(
    ("element", "joint"),
    [
        ('position kp="20" forcerange="-3 3"', ""),
        ('position kp="20" gear="2"', 'actuatorfrcrange="-3 3"'),
        ('general gainprm="10" biastype="affine" biasprm="0 -20 0" forcerange="-3 3"', ""),
        (f'{PID_PLUGIN} forcerange="-3 3"', ""),
        (f'{DC_MOTOR} input="pos" controller="20 0 2 0 0 12"', ""),
    ],
)
def test_max_error_matches_force_saturation(write_task, element, joint):
    env = create_env(write_task(element, joint))
    model, torques = env.world.physics.model, []
    data = mujoco.MjData(model)
    for fraction in (0.5, 1, 2):
        data.ctrl[:] = fraction * env.spec.actuators[0].max_error
        mujoco.mj_forward(model, data)
        torques.append(data.qfrc_actuator[0])
    assert torques == pytest.approx([1.5, 3, 3])


def test_randomized_pid_plugin_matches_scaled_gains(write_task):
    def compute_trajectory(scale, factor):
        config = {"kp": 4 * scale, "ki": 20 * scale, "kd": scale, "imax": scale, "slewmax": 3}
        path = write_task(f'{PID_PLUGIN} actdim="2"')
        entries = "".join(f'<config key="{key}" value="{value}"/>' for key, value in config.items())
        model_path = path.with_name("robot.xml")
        instance = f'<instance name="pid">{entries}</instance>'
        model_path.write_text(model_path.read_text().replace(PID_INSTANCE, instance))
        env = create_env(path, randomise={"gains": factor})
        env.reset()
        run_command(env, START_POSITION, 1)
        return [run_command(env, -0.5, 10)[1] for _ in range(8)]

    expected = compute_trajectory(2, 1)
    assert compute_trajectory(1, 2) == pytest.approx(expected, abs=0.005)
    assert compute_trajectory(1, 1) != pytest.approx(expected, abs=0.05)


def test_filtered_pid_plugin_rejects_gain_randomization(write_task):
    path = write_task(f'{PID_PLUGIN} dyntype="filter" dynprm="0.02" actdim="1"')
    with pytest.raises(UserError, match="gains cannot scale actuator 'drive'"):
        create_env(path, randomise={"gains": 0.5})


def test_unlimited_servo_has_no_max_error(write_task):
    assert create_env(write_task('position kp="20"')).spec.actuators[0].max_error is None


@parametrize_elements(
    {key: value for key, value in POSITION_SERVOS.items() if key != "fixed tendon"}
    | {
        "two-input pid": 'pid kp="20" ki="5" kv="2"',
        "inline plugin": 'plugin plugin="mujoco.pid"',
    }
)
def test_action_term_disables_model_servo(write_task, element):
    actions = {"motors": {"term": "torque", "joints": ["hinge"], "max_torque": 1}}
    env = create_env(write_task(element, actions=actions), safety={"fallback": ZERO})
    env.reset()
    torque_to_acceleration = env.world.physics.model.dof_invweight0[0]
    assert run_command(env, 0.1, 50)[0] == pytest.approx(0.1 * torque_to_acceleration, rel=1e-4)


@parametrize_elements({"pid": POSITION_SERVOS["pid"], "damper": PASSIVE_AT_ZERO["damper"]})
def test_commanding_a_disabled_actuator_is_rejected(write_task, element):
    motors = {"term": "torque", "joints": ["hinge"], "max_torque": 1}
    path = write_task(element, actions={"own": {"term": "actuators"}, "motors": motors})
    with pytest.raises(UserError, match="'drive' is disabled"):
        create_env(
            path, safety={"fallback": {"kind": "constant", "values": {"drive": 0, "hinge": 0}}}
        )


def test_integral_only_servo_is_a_position_actuator(write_task):
    spec = create_env(write_task('pid kp="0" ki="5" kv="2" input="pos"')).spec
    assert (spec.actuators[0].kind, spec.actuators[0].position_gain) == ("position", 1)


SCALABLE = POSITION_SERVOS | VELOCITY_SERVOS | MOTORS | PASSIVE_AT_ZERO


@parametrize_elements({key: value for key, value in SCALABLE.items() if "feedforward" not in key})
def test_gain_factor_scales_the_actuator_force(write_task, element):
    forces = []
    for factor in (1, 0.5):
        env = create_env(write_task(element), randomise={"gains": factor})
        env.reset()
        physics = env.world.physics
        force = physics.derived("qfrc_actuator")
        physics.ctrl[:], physics.qvel[:], physics.get_state_field("act")[:] = 0.9, 0.3, 0.2
        physics.update_derived_fields(None)
        forces.append(force[0, 0])
    assert abs(forces[0]) > 0.01 and forces[1] == pytest.approx(0.5 * forces[0])


@pytest.mark.parametrize("coefficients", ["0.2", "0 0.2", "0 0 0.2"])
@pytest.mark.parametrize("owner", ["joint", "tendon", "actuator", "tendon actuator"])
def test_damping_factor_scales_every_source_of_damping(write_task, owner, coefficients):
    def compute_final_state(coefficients, factor):
        damping = f'damping="{coefficients}"'
        element = {
            "actuator": f"motor {damping}",
            "tendon actuator": f'motor tendon="tendon" {damping}',
        }
        attributes = {} if owner in element else {owner: damping}
        path = write_task(element.get(owner, "motor"), **attributes)
        env = create_env(path, randomise={"damping": factor})
        env.reset()
        return run_command(env, 1, 20)

    expected = compute_final_state(coefficients.replace("0.2", "0.6"), 1)
    assert compute_final_state(coefficients, 3) == pytest.approx(expected)
    assert compute_final_state(coefficients, 1) != pytest.approx(expected, abs=0.05)


@parametrize_elements({key: POSITION_SERVOS[key] for key in ("pid", "pid plugin", "dcmotor")})
def test_template_uses_model_pid_servo_with_hold_fallback(write_task, tmp_path, element):
    write_task(element)
    result = generate_task_file(tmp_path / "robot.xml", tmp_path / "generated.yaml")
    assert result.report.spec.fallback.kind == "hold"
    assert [actuator.name for actuator in result.report.spec.actuators] == ["drive"]


def test_template_rejects_unclassified_actuator(write_task, tmp_path):
    write_task('general tendon="tendon" dyntype="integrator"')
    with pytest.raises(UserError, match=r"cannot generate a fallback.*'drive'"):
        generate_task_file(tmp_path / "robot.xml", tmp_path / "generated.yaml")


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize(
    "attribute",
    [
        *(f'ctrlrange="{bounds}"' for bounds in ("-inf inf", "0 inf", "-1e300 1e300", "0 1e-60")),
        'ctrllimited="true" ctrlrange="nan 1"',
        'ctrllimited="true" ctrlrange="-1 nan"',
        'forcelimited="true" forcerange="nan nan"',
        'gear="nan"',
        'kp="inf"',
    ],
)
def test_invalid_actuator_number_is_a_user_error(write_task, tmp_path, attribute):
    for target in ("", 'tendon="tendon"'):
        path = write_task(f"position {target} {attribute}")
        with pytest.raises(UserError, match="'drive'"):
            check_task(path)
        with pytest.raises(UserError, match="'drive'"):
            generate_task_file(tmp_path / "robot.xml", tmp_path / "generated.yaml")


def test_task_range_replaces_an_infinite_control_range(write_task):
    actions = {"drives": {"term": "actuators", "range": [-1, 2]}}
    path = write_task('position ctrlrange="-inf inf" forcerange="-inf inf"', actions=actions)
    actuator = create_env(path).spec.actuators[0]
    assert (actuator.low, actuator.high, actuator.max_error) == (-1, 2, None)
