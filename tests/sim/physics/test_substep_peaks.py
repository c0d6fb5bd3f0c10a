"""Contact and torque costs, and recorded fields, against a plain mj_step loop."""

import mujoco
import numpy as np
import pytest
from mujoco.batch import Batch

from safe_agent_deploy.core.errors import UserError
from support.helpers import DATA, create_env
from support.physics_models import build_mjcf, build_mjcf_env, copy_to_mj_data

BALL = """
<geom name="floor" type="plane" size="0 0 1"/>
<body name="ball" pos="0 0 0.55">
  <joint name="z" type="slide" axis="0 0 1"/><geom size="0.05" mass="2"/><site name="imu"/>
</body>"""
LINK = """
<body><joint name="hinge" axis="0 1 0" range="-3 3" damping="0.1" armature="0.02"/>
  <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.02" mass="1"/><site name="tip" pos="0.3 0 0"/>
</body>"""
TENDON = '<tendon><fixed name="tendon"><joint joint="hinge" coef="2"/></fixed></tendon>'
FORCE = {"term": "contact_force", "parts": ["ball"]}
HEIGHT_NOISE = {"height": {"term": "position_noise", "scale": 0.15}}


def compute_normal_force(data):
    force = np.zeros(6)
    if data.ncon:
        mujoco.mj_contactForce(data.model, data, 0, force)
    return force[0]


def step_reference(data, read, step_count=10):
    values = []
    for _ in range(step_count):
        mujoco.mj_step(data.model, data)
        values.append(read(data))
    return np.array(values)


@pytest.mark.parametrize(
    ("sections", "flags", "overrides"),
    [
        ("", "", {}),
        ("", "", {"physics": {"lagged": True}}),
        ("", 'sensor="disable"', {}),
        ('<sensor><accelerometer site="imu"/></sensor>', "", {}),
        ('<sensor><jointpos joint="z" delay="0.004" nsample="2"/></sensor>', "", {}),
    ],
)
def test_contact_force_equals_peak_over_physics_steps(tmp_path, sections, flags, overrides):
    mjcf = build_mjcf(BALL, sections, flags=flags)
    env = build_mjcf_env(tmp_path, mjcf, 4, FORCE, period=0.05, reset=HEIGHT_NOISE, **overrides)
    env.reset()
    references = [copy_to_mj_data(env, index) for index in range(4)]
    costs = [env.step(np.zeros((4, 1))).costs[:, 0] for _ in range(12)]
    expected = [
        [step_reference(data, compute_normal_force, 25).max() for data in references] for _ in costs
    ]
    np.testing.assert_allclose(costs, expected, rtol=1e-12)
    assert np.max(costs, axis=0).min() > 500
    np.testing.assert_array_equal(env.world.physics.qpos, [data.qpos for data in references])


def test_contact_within_one_period_terminates_episode(tmp_path):
    bouncing = BALL.replace('mass="2"', 'mass="2" priority="1" solref="-100000 0"')
    terminations = {"touch": {"term": "contact", "parts": ["ball"]}}
    env = build_mjcf_env(tmp_path, build_mjcf(bouncing), 1, period=0.2, terminations=terminations)
    env.reset()
    assert [env.step(np.zeros((1, 1))).terminated[0] for _ in range(2)] == [False, True]
    assert env.world.physics.qpos[0, 0] > -0.4, "the ball must be airborne at the period's end"


@pytest.mark.parametrize("integrator", ["Euler", "implicitfast", "RK4"])
@pytest.mark.parametrize(
    "actuator",
    [
        '<motor joint="hinge" gear="3" {}/>',
        '<position joint="hinge" kp="900" kv="1" timeconst="0.004" {}/>',
        '<position joint="hinge" kp="50" kv="2" delay="0.006" nsample="3" {}/>',
        '<position tendon="tendon" kp="50" kv="1" {}/>',
        '<pid joint="hinge" kp="50" kv="2" ki="10" input="pos" {}/>',
        '<plugin joint="hinge" plugin="mujoco.pid" {}><config key="kp" value="50"/></plugin>',
        '<dcmotor joint="hinge" resistance="0.1" motorconst="0.5" inductance="0.001" {}/>',
        '<muscle tendon="tendon" lengthrange="-6 6" force="5" {}/>',
        '<motor site="tip" gear="0 0 5 0 0 0" {}/>',
    ],
)
def test_joint_torque_equals_peak_for_each_actuator_type(tmp_path, actuator, integrator):
    actuator = actuator.format('name="drive" ctrlrange="-1 1"')
    env = build_mjcf_env(
        tmp_path,
        build_mjcf(LINK, f"{TENDON}<actuator>{actuator}</actuator>", f'integrator="{integrator}"'),
        1,
        {"term": "joint_torque", "joints": ["hinge"]},
        actions={"drive": {"term": "actuators", "names": ["drive"]}},
        safety={"fallback": {"kind": "constant", "values": {"drive": 0}}},
    )
    env.reset()
    data, costs, expected = copy_to_mj_data(env, 0), [], []
    for command in np.random.default_rng(0).uniform(-1, 1, 10):
        costs.append(env.step(np.array([[command]])).costs[0, 0])
        data.ctrl[1], torques = env.world.physics.commands[0, 0], []
        for _ in range(10):
            mujoco.mj_forward(data.model, data)
            torques.append(abs(data.qfrc_actuator[0]))
            mujoco.mj_step(data.model, data)
        expected.append(max(torques))
    assert max(expected) > 0.1
    np.testing.assert_allclose(costs, expected, rtol=1e-9)


def test_joint_torque_of_unactuated_joint_is_rejected(tmp_path):
    with pytest.raises(UserError, match="no actuator acts on these `joints`"):
        build_mjcf_env(tmp_path, build_mjcf(LINK), 1, {"term": "joint_torque", "joints": ["hinge"]})


def test_peak_costs_leave_observations_unchanged():
    overrides = {"observations.imu": {"term": "sensor", "name": "accelerometer"}}
    costs = {
        "force": {"limit": 1, "cost": {"term": "contact_force", "parts": ["foot"]}},
        "torque": {"limit": 1, "cost": {"term": "joint_torque"}},
    }
    envs = [
        create_env(DATA / "crawler.yaml", 3, constraints=constraints, **overrides)
        for constraints in ({}, costs)
    ]
    np.testing.assert_array_equal(*(env.reset() for env in envs))
    for actions in np.random.default_rng(0).uniform(-1, 1, (30, 3, 2)):
        np.testing.assert_array_equal(*(env.step(actions).observation for env in envs))


def test_task_without_peak_terms_records_nothing(monkeypatch):
    monkeypatch.delattr(Batch, "rollout")
    env = create_env("rover-goal", 2)
    env.reset()
    assert not env.step(np.zeros((2, 2))).diverged.any()


def test_divergence_is_reported_while_recording(tmp_path):
    env = build_mjcf_env(tmp_path, build_mjcf(BALL), 2, FORCE)
    env.reset()
    env.world.physics.qvel[0, 0] = np.nan
    assert env.step(np.zeros((2, 1))).diverged.tolist() == [True, False]


@pytest.mark.parametrize("field", ["qvel", "qfrc_constraint", "cfrc_ext", "sensordata", "ncon"])
def test_custom_term_reads_every_physics_step(tmp_path, field):
    (tmp_path / "peak.py").write_text(
        "def compute_peak(world, *, field: str):\n"
        "    samples = world.physics.record_field(field)\n"
        "    return lambda: abs(samples).reshape(len(samples), -1).max(axis=1)\n"
    )
    sensors = '<sensor><accelerometer site="imu"/></sensor>' if field == "sensordata" else ""
    cost = {"term": "peak.py:compute_peak", "field": field}
    env = build_mjcf_env(tmp_path, build_mjcf(BALL, sensors), 2, cost)
    env.reset()
    data = copy_to_mj_data(env, 0)

    def read_field(data):
        mujoco.mj_rnePostConstraint(data.model, data)
        return np.abs(getattr(data, field)).max()

    costs = [env.step(np.zeros((2, 1))).costs[0, 0] for _ in range(20)]
    np.testing.assert_allclose(costs, [step_reference(data, read_field).max() for _ in costs])
    env.reset(np.array([True, False]))
    assert [rows.any() for rows in env.world.physics.record_field(field)] == [False, True]


def test_oversized_record_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("safe_agent_sim.physics.cpu_backend.MAX_RECORD_BYTES", 400)
    with pytest.raises(UserError, match=r"recording sensordata .* shape \(2, 10, 3\)"):
        build_mjcf_env(tmp_path, build_mjcf(BALL), 2, FORCE)
