import mujoco
import numpy as np
import pytest

from safe_agent_deploy import UserError
from support.physics_models import build_mjcf, build_mjcf_env

BODIES = """
<geom type="plane" size="0 0 1"/>
<body name="post" pos="3 0 0"><geom size="0.1"/></body>
<body name="box" pos="0 0 0.12" euler="0.3 0 0"><freejoint/>
  <inertial pos="{center}" mass="{mass}" diaginertia="0.02 0.02 0.02"/>
  <geom size="0.05" pos="0.1 0 0"/><geom size="0.05" pos="-0.1 0 0"/>
</body>
<body pos="1 0 1"><joint name="swing" axis="0 1 0" armature="{armature}"/>
  <geom size="0.05" pos="0.2 0 0"/>
</body>"""
NOMINAL = {"center": "0 0 0", "mass": 2, "armature": 0.03}


def observe_parameter(name):
    return {"term": "dynamics", "of": name, "privileged": True}


def simulate_xml(**attributes):
    model = mujoco.MjModel.from_xml_string(build_mjcf(BODIES.format(**NOMINAL | attributes)))
    data = mujoco.MjData(model)
    data.xfrc_applied[model.body("box").id, 1] = 3
    mujoco.mj_step(model, data, 200)
    return data.qpos


@pytest.mark.parametrize(
    ("name", "entry", "get_attributes"),
    [
        ("armature", [0.3, 3], lambda values: {"armature": 0.03 * values[6]}),
        ("payload", {"body": "box", "mass": [-1, 4]}, lambda values: {"mass": 2 + values[0]}),
        (
            "centre_of_mass",
            {"body": "box", "offset": [0.08, 0.02, 0.02]},
            lambda values: {"center": " ".join(map(str, values))},
        ),
    ],
)
def test_dynamics_match_recompiled_model(tmp_path, name, entry, get_attributes):
    env = build_mjcf_env(
        tmp_path,
        build_mjcf(BODIES.format(**NOMINAL)),
        randomise={name: entry},
        observations__sample=observe_parameter(name),
    )
    env.reset()
    physics = env.world.physics
    samples = env.reset()[:, physics.model.nq :]
    physics.get_state_field("xfrc_applied")[:, physics.find("body", "box"), 1] = 3
    for _ in range(20):
        env.step(np.zeros((2, 1)))
    for positions, values in zip(physics.qpos, samples, strict=True):
        np.testing.assert_allclose(positions, simulate_xml(**get_attributes(values)), atol=1e-4)
    assert np.abs(physics.qpos - simulate_xml()).max() > 0.01


def test_gravity_compensation_excludes_payload(tmp_path):
    lift = '<body name="lift"><joint type="slide" axis="0 0 1"/><geom size="0.1" mass="3"/></body>'
    env = build_mjcf_env(
        tmp_path,
        build_mjcf(lift),
        physics={"gravity_compensation": True},
        randomise={"payload": {"body": "lift", "mass": 1}},
    )
    env.reset()
    env.step(np.zeros((2, 1)))
    np.testing.assert_allclose(env.world.physics.qvel[:, 0], -9.81 / (3 + 1) * 0.02)


@pytest.mark.parametrize(
    "servo",
    [
        '<position name="servo" joint="swing" kp="50" kv="2" ctrlrange="-0.5 0.5"/>',
        '<position name="servo" joint="swing" kp="12" kv="0.5" gear="2" ctrlrange="-1 1"/>',
        '<pid name="servo" joint="swing" input="pos" kp="50" kv="2" ctrlrange="-0.5 0.5"/>',
    ],
)
def test_encoder_offset_shifts_measurement_and_servo_zero(tmp_path, servo):
    sections = f'<actuator>{servo}</actuator><sensor><jointpos name="q" joint="swing"/></sensor>'
    position = {"term": "joint_position", "joints": ["swing", "slider"]}
    env = build_mjcf_env(
        tmp_path,
        build_mjcf(BODIES.format(**NOMINAL), sections, 'gravity="0 0 0"'),
        16,
        actions={"servo": {"term": "actuators", "names": ["servo"]}},
        observations={
            "position": position,
            "sensor": {"term": "sensor", "name": "q"},
            "exact": position | {"privileged": True},
            "offset": observe_parameter("encoder_offset"),
        },
        randomise={"encoder_offset": 0.05},
        safety={"fallback": {"kind": "hold", "channel": "position"}},
    )
    env.reset()
    for _ in range(40):
        observation = env.step(np.full((16, 1), env.spec.actuators[0].high)).observation
    measured, slider, sensor, exact, exact_slider, _, offset, _ = observation.T
    np.testing.assert_allclose([measured, sensor, exact + offset], 0.5, atol=1e-4)
    assert -0.05 <= offset.min() < -0.02 and 0.02 < offset.max() <= 0.05
    np.testing.assert_array_equal(slider, exact_slider)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"payload": {"body": "box", "mass": [-2, 1]}}, "payload.mass: .* above -2 kg"),
        ({"payload": {"body": "post", "mass": 1}}, "payload.body: 'post' is fixed"),
        ({"centre_of_mass": {"body": "bax", "offset": 1}}, "mass.body: .*mean 'box'"),
        ({"centre_of_mass": {"body": "box", "offset": [1, 1]}}, "`offset` needs one number, or 3"),
        ({"encoder_offset": {"knee*": 1}}, "encoder_offset: the pattern 'knee.' matches no"),
        ({"armature": [2, 1]}, "randomise.armature: expected a number or"),
    ],
)
def test_invalid_entry_is_rejected(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        build_mjcf_env(tmp_path, build_mjcf(BODIES.format(**NOMINAL)), randomise=entry)
