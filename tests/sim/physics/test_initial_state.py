"""After a reset, actuators hold the start pose and delayed sensors read it."""

import mujoco
import numpy as np
import pytest

from support.physics_models import build_mjcf, build_mjcf_env

BODIES = """
<site name="origin"/>
<body><joint name="hinge" range="-3 3" damping="0.1" armature="0.02"/>
  <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.02"/><site name="tip" pos="0.3 0 0"/>
</body>
<body pos="0 0 2"><joint name="ball" type="ball"/><geom size="0.1"/></body>"""
TENDON = '<tendon><fixed name="tendon"><joint joint="hinge" coef="0.5"/></fixed></tendon>'
PLUGIN_CONFIG = "".join(
    f'<config key="{key}" value="{value}"/>'
    for key, value in [("kp", 20), ("ki", 2), ("slewmax", 1)]
)
DELAY = 'delay="0.01" nsample="5"'
DC_MOTOR = (
    'joint="hinge" resistance="1" motorconst="0.5" inductance="0.01" '
    'thermal="1 10 0 0.004 25 30" lugre="100 1 0.1 0.2 0.1"'
)
INITIAL_POSE = {
    "home": {"hinge": 1.5},
    "reset": {"pose": {"term": "position_noise", "scale": 0.3}},
}
ACTUATORS = {
    "filterexact": '<position joint="hinge" kp="100" kv="3" timeconst="0.03"/>',
    "geared filter": '<general joint="hinge" gear="2" dyntype="filter" dynprm="0.03"'
    ' actearly="true" gainprm="5" biastype="affine" biasprm="3 -20 -1"/>',
    "delay": f'<position joint="hinge" kp="100" kv="3" {DELAY} interp="cubic"/>',
    "tendon": f'<position tendon="tendon" kp="100" timeconst="0.03" {DELAY}/>',
    "site": '<position site="tip" refsite="origin" gear="0 1 0 0 0 0" kp="99" timeconst="0.03"/>',
    "cylinder": '<cylinder joint="hinge" area="2" bias="0 -10 0"/>',
    "integrator": '<intvelocity joint="hinge" kp="100" gear="1.5" actrange="-3 3"/>',
    "offset integrator": '<general joint="hinge" dyntype="integrator" gainprm="5"'
    ' biastype="affine" biasprm="3 -20 -1"/>',
    "force integrator": '<general joint="hinge" dyntype="integrator"/>',
    "pid": f'<pid joint="hinge" kp="20" ki="2" slewmax="1" {DELAY}/>',
    "pid without slew": '<pid joint="hinge" kp="20" ki="2" input="pos"/>',
    "plugin": f'<plugin joint="hinge" plugin="mujoco.pid" actdim="2">{PLUGIN_CONFIG}</plugin>',
    **{
        f"plugin {dynamics}": f'<plugin joint="hinge" plugin="mujoco.pid" actdim="3" '
        f'dyntype="{dynamics}" dynprm="0.03">{PLUGIN_CONFIG}</plugin>'
        for dynamics in ("filter", "integrator")
    },
    "dcmotor servo": f'<dcmotor {DC_MOTOR} input="pos" controller="10 2 1 1 1 24"/>',
    "dcmotor without slew": f'<dcmotor {DC_MOTOR} input="pos vel" controller="10 2 1"/>',
    "dcmotor voltage": f"<dcmotor {DC_MOTOR}/>",
    "muscle": '<muscle joint="hinge" lengthrange="-3 30"/>',
    "orientation": f'<orientation joint="ball" kp="5" {DELAY}/>',
    "quaternion": f'<orientation joint="ball" kp="5" input="quat" {DELAY}/>',
    "orientation integrator": '<general joint="ball" dyntype="integrator" gaintype="so3"'
    ' biastype="so3" gainprm="5" biasprm="0 -5 0"/>',
}


def build_zero_gravity_env(directory, sections, integrator="Euler", **overrides):
    mjcf = build_mjcf(BODIES, TENDON + sections, f'gravity="0 0 0" integrator="{integrator}"')
    return build_mjcf_env(directory, mjcf, 3, **INITIAL_POSE, **overrides)


@pytest.mark.parametrize("integrator", ["Euler", "RK4"])
@pytest.mark.parametrize("actuator", ACTUATORS)
def test_actuator_holds_start_pose_without_torque(tmp_path, actuator, integrator):
    sections = f"<actuator>{ACTUATORS[actuator]}</actuator>"
    env = build_zero_gravity_env(tmp_path, sections, integrator)
    physics = env.world.physics
    torques = physics.derived("qfrc_actuator")
    for reset_mask in (None, np.array([False, True, False])):
        env.reset(reset_mask)
        for _ in range(3):
            assert abs(torques).max() < 1e-9 and abs(physics.qvel).max() < 1e-9
            assert not env.step(np.zeros((3, 1))).diverged.any()


@pytest.mark.parametrize("attributes", ['timeconst="0.03"', DELAY])
def test_commanding_start_position_costs_no_torque(tmp_path, attributes):
    env = build_zero_gravity_env(
        tmp_path,
        f'<actuator><position name="servo" joint="hinge" kp="100" {attributes}/></actuator>',
        cost={"term": "joint_torque"},
        actions={"servo": {"term": "actuators", "names": ["servo"], "range": [-3, 3]}},
        safety={"fallback": {"kind": "hold", "channel": "position"}},
    )
    env.reset()
    start = env.world.physics.qpos[:, :1].copy()
    assert max(env.step(start).costs.max() for _ in range(5)) < 1e-9


def test_muscle_starts_at_its_minimum_excitation(tmp_path):
    muscle = '<muscle joint="hinge" lengthrange="-3 3" ctrlrange="0.2 1"/>'
    env = build_zero_gravity_env(tmp_path, f"<actuator>{muscle}</actuator>")
    rates = env.world.physics.derived("act_dot")
    env.reset()
    assert (env.world.physics.get_state_field("act") == 0.2).all() and not rates.any()


@pytest.mark.parametrize("lagged", [False, True])
@pytest.mark.parametrize(
    "attributes",
    [
        'delay="0.05" nsample="25"',
        'interval="0.1 -0.01" nsample="2"',
        'delay="0.05" interval="0.01" nsample="8" interp="linear"',
    ],
)
def test_buffered_sensor_reads_initial_state(tmp_path, attributes, lagged):
    env = build_zero_gravity_env(
        tmp_path,
        f'<sensor><jointvel joint="hinge" {DELAY}/>'
        f'<framepos name="tip" objtype="site" objname="tip" {attributes}/></sensor>',
        observations={"tip": {"term": "sensor", "name": "tip"}},
        physics={"lagged": lagged},
    )
    env.reset()
    physics, data = env.world.physics, mujoco.MjData(env.world.task.model)
    history = physics.get_state_field("history")[:2].copy()
    observation = env.reset(np.array([False, False, True]))
    np.testing.assert_array_equal(physics.get_state_field("history")[:2], history)
    expected = []
    for data.qpos in physics.qpos:
        mujoco.mj_kinematics(data.model, data)
        expected.append(data.site("tip").xpos.copy())
    np.testing.assert_allclose(observation, expected, atol=1e-6)
    # The delay and the interval still apply: 20 ms of motion are not yet visible.
    physics.qvel[:, 0] = 5
    np.testing.assert_allclose(env.step(np.zeros((3, 1))).observation, expected, atol=1e-6)
