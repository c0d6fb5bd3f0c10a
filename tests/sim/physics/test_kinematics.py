"""The reduced forward passes after a step, against a complete mj_forward."""

import mujoco
import numpy as np
import pytest

from support.physics_models import build_mjcf, build_mjcf_env, copy_to_mj_data

BODIES = """
<geom type="plane" size="0 0 1"/>
<body name="trunk" pos="0 0 0.1">
  <freejoint/><geom type="box" size="0.2 0.1 0.1" pos="0.05 0.02 0"/>
  <site name="imu" pos="0 0 0.3" zaxis="1 0 -1"/>
  <body name="arm" pos="0.3 0 0">
    <joint name="hinge" range="-0.01 0.01"/><geom size="0.05" pos="0.1 0 0"/>
  </body>
</body>"""
SENSORS = """<sensor>
  <gyro name="gyro" site="imu"/><rangefinder name="range" site="imu"/>
  <accelerometer name="acceleration" site="imu"/><jointlimitpos name="limit" joint="hinge"/>
</sensor>"""
NOISE = {
    "pose": {"term": "position_noise", "scale": 0.3},
    "motion": {"term": "velocity_noise", "scale": 2},
}


def iterate_references(env):
    """Yield each env's index and forwarded `MjData`, after a reset and after each of two steps."""
    env.reset()
    for _ in range(3):
        for env_index in range(env.num_envs):
            data = copy_to_mj_data(env, env_index)
            mujoco.mj_forward(data.model, data)
            yield env_index, data
        env.step(np.zeros((env.num_envs, 1)))


@pytest.mark.parametrize("body", ["trunk", "arm"])
def test_body_pose_and_velocity_equal_mj_forward(tmp_path, body):
    env = build_mjcf_env(tmp_path, build_mjcf(BODIES), 4, reset=NOISE)
    world, twist = env.world, np.zeros(6)
    position, rotation = world.point(body), world.rotation(body)
    angular, linear = world.build_angular_velocity(body), world.build_linear_velocity(body)
    for env_index, data in iterate_references(env):
        reference = data.body(body)
        mujoco.mj_objectVelocity(
            data.model, data, mujoco.mjtObj.mjOBJ_XBODY, reference.id, twist, 0
        )
        actual = [values[env_index].ravel() for values in (position, rotation, angular(), linear())]
        expected = [reference.xpos, reference.xmat, twist]
        np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=1e-12)


@pytest.mark.parametrize("name", ["gyro", "range", "acceleration", "limit"])
def test_sensor_equals_mj_forward(tmp_path, name):
    observations = {"reading": {"term": "sensor", "name": name}}
    mjcf = build_mjcf(BODIES, SENSORS)
    env = build_mjcf_env(tmp_path, mjcf, 4, reset=NOISE, observations=observations)
    read = env.terms.observations["reading"].read
    pairs = [
        (read()[env_index].copy(), data.sensor(name).data.copy())
        for env_index, data in iterate_references(env)
    ]
    actual, expected = np.swapaxes(pairs, 0, 1)
    np.testing.assert_array_equal(actual, expected)
    assert np.ptp(expected) > 0
