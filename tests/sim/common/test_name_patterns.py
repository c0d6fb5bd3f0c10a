import numpy as np
import pytest

from safe_agent_deploy import UserError
from safe_agent_sim.common.name_patterns import expand_mapping, expand_patterns
from support.physics_models import build_mjcf, build_mjcf_env

NAMES = ["L_hip", "L_knee", "R_hip", "R_knee", "arm[0]", "arm0"]
LEGS = "".join(
    f"""<body name="{side}_thigh" pos="0 {y} 0"><joint name="{side}_hip" range="-1 1"/>
      <geom size="0.02"/><body name="{side}_shin" pos="0 0 -0.2">
        <joint name="{side}_knee" range="-2 2"/><geom name="{side}_foot" size="0.05"/>
        <geom name="{side}_skin" size="0.05" contype="0" conaffinity="0"/>
    </body></body>"""
    for side, y in [("L", 0.2), ("R", -0.2)]
)
BIPED = build_mjcf(f'<body pos="0 0 0.27"><freejoint/><geom size="0.05"/>{LEGS}</body>')
SERVOS = {"term": "position", "joints": ["[LR]_*"], "kp": 5, "kd": 0.1, "max_torque": 3}
HOLD = {"kind": "hold", "channel": "position"}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["*_knee", "?_hip"], ["L_knee", "R_knee", "L_hip", "R_hip"]),
        (["L_*", "*_hip"], ["L_hip", "L_knee", "R_hip"]),
        (["*_hip", "L_hip"], ["R_hip", "L_hip"]),
        (["arm[0]"], ["arm[0]"]),
        (["arm[01]"], ["arm0"]),
    ],
)
def test_patterns_expand_in_model_order_without_duplicates(patterns, expected):
    assert expand_patterns("joint", patterns, NAMES) == expected


@pytest.mark.parametrize("direction", [1, -1])
def test_most_specific_key_takes_precedence_in_any_order(direction):
    values = dict([("*", 1), ("*_knee", 2), ("R_knee", 3), ("R_*", 4)][::direction])
    expanded = expand_mapping("joint", values, NAMES[:4])
    assert expanded == {"L_hip": 1, "L_knee": 2, "R_hip": 4, "R_knee": 3}


def test_task_with_patterns_equals_task_with_lists(tmp_path):
    def simulate(joints, kp, home, speeds, scale, feet):
        env = build_mjcf_env(
            tmp_path,
            BIPED,
            physics={"floor": 0},
            home=home,
            actions={"legs": SERVOS | {"joints": joints, "kp": kp}},
            observations={"position": {"term": "joint_position", "joints": joints}},
            reset={"pose": {"term": "joint_noise", "joints": joints, "scale": scale}},
            constraints={
                "speed": {"limit": 1, "cost": {"term": "joint_speed", "threshold": speeds}},
                "impact": {"limit": 1, "cost": {"term": "contact_force", "parts": feet}},
            },
            safety={"fallback": HOLD},
        )
        env.reset()
        steps = [env.step(np.full((2, 4), 0.3)) for _ in range(6)]
        assert steps[-1].costs[:, 1].all()
        return env.spec, [np.hstack([step.observation, step.excesses]) for step in steps]

    expected_spec, expected_rows = simulate(
        NAMES[:4], [5, 8] * 2, {"L_knee": 1, "R_knee": 1}, [2, 2, 2, 9], [0, 0.1] * 2, ["L_foot"]
    )
    spec, rows = simulate(
        ["[LR]_*"],
        {"*": 5, "*_knee": 8},
        {"*_knee": 1},
        {"R_knee": 9, "*": 2},
        {"*_hip": 0, "*_knee": 0.1},
        ["L_[fs][ok][oi][tn]"],
    )
    assert spec == expected_spec
    np.testing.assert_array_equal(rows, expected_rows)


def test_safety_section_accepts_patterns(tmp_path):
    safety = {
        "fallback": {"kind": "constant", "values": {"*": 0, "*_knee": 0.5}},
        "max_rate": {"L_*": 2},
        "hard_limits": {"bend": {"channel": "position", "labels": ["*_knee"], "high": 1}},
    }
    spec = build_mjcf_env(tmp_path, BIPED, actions={"legs": SERVOS}, safety=safety).spec
    assert spec.fallback.rest == (0, 0.5, 0, 0.5)
    assert [actuator.max_rate for actuator in spec.actuators] == [2, 2, None, None]
    labels = [spec.labels[limit.index] for limit in spec.hard_limits]
    assert labels == ["position.L_knee", "position.R_knee"]


def test_wildcard_in_actions_skips_free_joint(tmp_path):
    motors = {"term": "torque", "joints": ["*"], "max_torque": 1}
    env = build_mjcf_env(tmp_path, BIPED, actions={"motors": motors})
    assert [actuator.name for actuator in env.spec.actuators] == [*NAMES[:4], "slider"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"joints": ["*_ankle"]}, r"legs: the pattern '\*_ankle' matches no joint; valid: L_hip"),
        ({"kp": {"*_hip": 5}}, "`kp` has no value for L_knee, R_knee"),
        ({"kp": {"*": 5, "L_hop": 1}}, "kp: unknown name 'L_hop'.*mean 'L_hip'"),
        ({"kp": {"L_*": 5, "*ip": 6, "*": 1}}, "give 'L_hip' different values"),
        ({"kp": {"*": -1}}, "kp: expected"),
    ],
)
def test_invalid_pattern_is_rejected(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        build_mjcf_env(tmp_path, BIPED, actions={"legs": SERVOS | entry})
