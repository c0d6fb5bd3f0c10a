import numpy as np
import pytest

from safe_agent_deploy import UserError
from support.physics_models import build_mjcf, build_mjcf_env

ROTOR = """<body><joint name="rotor" range="-1000 1000" armature="0.02"/>
  <geom size="0.01" contype="0" conaffinity="0"/></body>"""
ADDED = {"joints": ["rotor"], "max_torque": 6}
OWN = {"term": "actuators", "names": ["own"]}
DRIVES = {
    "torque": ("", ADDED | {"term": "torque"}, 6),
    "position": ("", ADDED | {"term": "position", "kp": 20, "kd": 0.5}, 900),
    "own motor": ('<motor name="own" joint="rotor" gear="-3" ctrlrange="-2 2"/>', OWN, -2),
    "own servo": (
        '<position name="own" joint="rotor" kp="20" dampratio="1" inheritrange="1" '
        'forcerange="-6 6"/>',
        OWN,
        900,
    ),
}


def build_rotor_env(directory, actuator, entry, num_envs=1, **overrides):
    fallback = {"kind": "constant", "values": {"own" if actuator else "rotor": 0}}
    return build_mjcf_env(
        directory,
        build_mjcf(ROTOR, f"<actuator>{actuator}</actuator>"),
        num_envs,
        actions={"drive": entry},
        safety={"fallback": fallback},
        **overrides,
    )


@pytest.mark.parametrize(("actuator", "entry", "command"), DRIVES.values(), ids=DRIVES)
def test_available_torque_falls_linearly_with_speed(tmp_path, actuator, entry, command):
    env = build_rotor_env(tmp_path, actuator, entry | {"max_speed": 20}, 6)
    physics = env.world.physics
    torques = physics.derived("qfrc_actuator")
    env.reset()
    env.step(np.full((6, 1), command))
    physics.qvel[:, 0] = [-30, -10, 0, 5, 20, 25]
    physics.update_derived_fields(None)
    np.testing.assert_allclose(torques[:, 0], [6, 6, 6, 4.5, 0, -1.5], atol=1e-9)

    env.reset()
    for _ in range(40):
        env.step(np.full((6, 1), -command))
    assert physics.qvel[:, 0] == pytest.approx(-20, abs=0.01)


@pytest.mark.parametrize(("actuator", "entry", "command"), DRIVES.values(), ids=DRIVES)
def test_motion_below_curve_is_unchanged(tmp_path, actuator, entry, command):
    results = []
    for extra in ({}, {"max_speed": {"*": 50}}):
        env = build_rotor_env(tmp_path, actuator, entry | extra)
        env.reset()
        steps = [env.step(np.full((1, 1), 0.1)).observation for _ in range(10)]
        results.append((env.spec, steps))
    assert results[0][0] == results[1][0]
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-6)


@pytest.mark.parametrize(
    ("actuator", "message"),
    [
        ('<velocity name="own" joint="rotor" ctrlrange="-1 1"/>', "an unfiltered <position>"),
        ('<position name="own" joint="rotor" ctrlrange="-1 1" timeconst="1"/>', "an unfiltered"),
        ('<position name="own" joint="rotor" ctrlrange="-1 1"/>', "to have a forcerange"),
    ],
)
def test_unsupported_actuator_is_rejected(tmp_path, actuator, message):
    with pytest.raises(UserError, match=f"actions.drive: `max_speed` requires 'own'.*{message}"):
        build_rotor_env(tmp_path, actuator, OWN | {"max_speed": 5})
