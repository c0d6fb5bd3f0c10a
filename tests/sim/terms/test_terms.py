"""Each term on a batch, against plain MuJoCo stepping one env at a time.

Each oracle takes the `record` of one step of one env, from `collect_step_records`.
"""

import copy
from functools import cache
from types import SimpleNamespace

import mujoco
import numpy as np
import pytest
from numpy.linalg import norm

from support.helpers import DATA, create_env

NUM_ENVS, STEPS, PERIOD, SUBSTEPS = 4, 30, 0.02, 4
BODY = mujoco.mjtObj.mjOBJ_XBODY


def get_twist(data, body, local):
    """Angular velocity, then linear."""
    result = np.zeros(6)
    mujoco.mj_objectVelocity(data.model, data, BODY, data.body(body).id, result, local)
    return result


def to_trunk_frame(data, vector):
    inverse, result = np.zeros(4), np.zeros(3)
    mujoco.mju_negQuat(inverse, data.body("trunk").xquat)
    mujoco.mju_rotVecQuat(result, np.array(vector, float), inverse)
    return result


def get_toe(data):
    return data.site("toe").xpos


def get_qpos(data, name):
    return data.joint(name).qpos[0]


def compute_rate(record, read):
    return (read(record.data) - read(record.previous_data)) / PERIOD


def cast_rays(record):
    site, distances = record.data.site("imu"), []
    for angle in np.radians([-80, -40, 0, 40, 80]):
        direction = site.xmat.reshape(3, 3) @ [np.cos(angle), np.sin(angle), 0]
        own_body = record.data.body("trunk").id
        hit = mujoco.mj_ray(
            record.data.model, record.data, site.xpos, direction, None, 1, own_body, None
        )
        distances.append(min(hit, 0.9) if hit >= 0 else 0.9)
    return distances


def compute_net_force(data, part, other=None):
    model, total, local = data.model, np.zeros(3), np.zeros(6)
    for index, contact in enumerate(data.contact):
        names = [
            {model.geom(geom).name, model.body(model.geom_bodyid[geom]).name}
            for geom in contact.geom
        ]
        for sign, (own_names, other_names) in [(1, names), (-1, names[::-1])]:
            if part in own_names and (other is None or other in other_names):
                mujoco.mj_contactForce(model, data, index, local)
                total += sign * local[:3] @ contact.frame.reshape(3, 3)
    return norm(total)


def compute_peak_force(record, part, other=None):
    return max(compute_net_force(data, part, other) for data in record.substeps)


def compute_box_distance(point):
    return norm(point - np.clip(point, [0.1, -0.1, 0], [0.3, 0.05, 0.1]))


def compute_tracking_reward(record):
    spin, velocity = np.split(get_twist(record.data, "trunk", 1), 2)
    return np.exp(-((norm([velocity[0], velocity[1], spin[2]] - record.command) / 2) ** 2))


def get_peak_torques(record):
    return np.abs(record.torques).max(axis=0)


def build_entry(name, /, **keys):
    return {"term": name, **keys}


OBSERVATIONS = [
    (
        build_entry("joint_position", exclude=["root.x", "tail"]),
        lambda record: record.data.qpos[1:9],
    ),
    (build_entry("joint_velocity", joints=["ram", "hip"]), lambda record: record.data.qvel[[7, 6]]),
    (build_entry("joint_velocity", clip=0.5), lambda record: np.clip(record.data.qvel, -0.5, 0.5)),
    (build_entry("sensor", name="gyro"), lambda record: record.data.sensor("gyro").data),
    (
        build_entry("sensor", name="accelerometer"),
        lambda record: record.data.sensor("accelerometer").data,
    ),
    (build_entry("gravity", body="trunk"), lambda record: to_trunk_frame(record.data, [0, 0, -1])),
    (
        build_entry("base_velocity", body="thigh"),
        lambda record: get_twist(record.data, "thigh", 1)[3:],
    ),
    (build_entry("base_spin", body="thigh"), lambda record: get_twist(record.data, "thigh", 1)[:3]),
    (build_entry("site_position", site="toe"), lambda record: get_toe(record.data)),
    (build_entry("site_position", site="added"), lambda record: get_toe(record.data)),
    (
        build_entry("site_position", site="toe", frame="trunk"),
        lambda record: to_trunk_frame(record.data, get_toe(record.data) - record.data.qpos[:3]),
    ),
    (build_entry("goal", name="command"), lambda record: record.command),
    (
        build_entry("goal", name="target", from_site="toe"),
        lambda record: record.target - get_toe(record.data),
    ),
    (
        build_entry("goal", name="target", from_site="toe", frame="trunk"),
        lambda record: to_trunk_frame(record.data, record.target - get_toe(record.data)),
    ),
    (build_entry("range_scan", site="imu", range=0.9, rays=5, field_of_view=200), cast_rays),
    (build_entry("mujoco_field", name="cvel"), lambda record: record.data.cvel.ravel()),
]
REWARDS = [
    (
        build_entry("reach", site="toe", goal="target", width=0.3),
        lambda record: 1 - np.tanh(norm(record.target - get_toe(record.data)) / 0.3),
    ),
    (build_entry("track_velocity", body="trunk", goal="command", width=2), compute_tracking_reward),
    (
        build_entry("upright", body="trunk"),
        lambda record: to_trunk_frame(record.data, [0, 0, 1])[2],
    ),
    (
        build_entry("posture"),
        lambda record: (
            (get_qpos(record.data, "hip") - 0.2) ** 2 + get_qpos(record.data, "ram") ** 2
        ),
    ),
    (build_entry("effort", weight=-2), lambda record: -2 * norm(record.data.ctrl) ** 2),
    (build_entry("torque"), lambda record: norm(get_peak_torques(record)) ** 2),
    (
        build_entry("action_change"),
        lambda record: norm(record.data.ctrl - record.previous_data.ctrl) ** 2,
    ),
    (
        build_entry("forward_speed", joint="root.y"),
        lambda record: compute_rate(record, lambda data: data.qpos[1]),
    ),
    (
        build_entry("body_speed", body="shin"),
        lambda record: compute_rate(record, lambda data: data.body("shin").xpos[0]),
    ),
    (
        build_entry("body_speed", body="trunk", of_mass=True),
        lambda record: compute_rate(
            record, lambda data: np.average(data.xipos[:, 0], weights=data.model.body_mass)
        ),
    ),
]
COSTS = [
    (
        build_entry("joint_position", joints=["hip"], margin=0.6),
        lambda record: (
            not np.radians(-50) + 0.6 <= get_qpos(record.data, "hip") <= np.radians(60) - 0.6
        ),
    ),
    (
        build_entry("joint_position", joints=["hip", "ram"], low=[-0.2, -0.04], high=1),
        lambda record: get_qpos(record.data, "hip") < -0.2 or get_qpos(record.data, "ram") < -0.04,
    ),
    (
        build_entry("joint_speed"),
        lambda record: np.abs(compute_rate(record, lambda data: data.qpos[7:9])).max(),
    ),
    (
        build_entry("joint_speed", joints=["hip", "ram"], threshold=[3, 1]),
        lambda record: (np.abs(compute_rate(record, lambda data: data.qpos[7:9])) > [3, 1]).any(),
    ),
    (build_entry("joint_torque", joints=["hip"]), lambda record: get_peak_torques(record)[0]),
    (
        build_entry("joint_torque", joints=["hip", "ram"], threshold=[7, 30]),
        lambda record: (get_peak_torques(record) > [7, 30]).any(),
    ),
    (
        build_entry("site_speed", sites=["toe", "tail"]),
        lambda record: max(
            norm(compute_rate(record, get_toe)),
            norm(compute_rate(record, lambda data: data.body("tail").xpos)),
        ),
    ),
    (
        build_entry("ground_speed", body="trunk"),
        lambda record: norm(compute_rate(record, lambda data: data.qpos[:2])),
    ),
    (
        build_entry("keep_out", sites=["toe"], zone="box", margin=0.03),
        lambda record: compute_box_distance(get_toe(record.data)) < 0.03,
    ),
    (
        build_entry("keep_in", sites=["toe", "imu"], zone="ball", margin=0.01),
        lambda record: any(
            norm(record.data.site(name).xpos - [0, 0, 0.1]) > 0.27 for name in ("toe", "imu")
        ),
    ),
    (
        build_entry("tilt", body="trunk"),
        lambda record: np.arccos(to_trunk_frame(record.data, [0, 0, 1])[2]),
    ),
    (
        build_entry("height", site="toe", low=0.02, high=0.1),
        lambda record: not 0.02 <= get_toe(record.data)[2] <= 0.1,
    ),
    (build_entry("contact", parts=["foot"]), lambda record: compute_peak_force(record, "foot") > 0),
    (
        build_entry("contact_force", parts=["trunk"]),
        lambda record: compute_peak_force(record, "trunk"),
    ),
    (
        build_entry("contact_force", parts=["shin", "tail"], against=["floor", "wall"]),
        lambda record: max(
            compute_peak_force(record, part, other)
            for part in ("shin", "tail")
            for other in ("floor", "wall")
        ),
    ),
]
CONDITIONS = [
    (
        build_entry("near", site="toe", goal="target", within=0.15),
        lambda record: norm(record.target - get_toe(record.data)) <= 0.15,
    ),
    (
        build_entry("joint_outside", joint="root.z", low=0.12),
        lambda record: record.data.qpos[2] <= 0.12,
    ),
    (
        build_entry("state_exceeds", magnitude=5),
        lambda record: np.abs([*record.data.qpos, *record.data.qvel]).max() >= 5,
    ),
    (
        build_entry("tilt", body="trunk", threshold=0.3),
        lambda record: record.data.body("trunk").xmat[8] < np.cos(0.3),
    ),
]
SECTIONS = {
    "observations": OBSERVATIONS,
    "rewards": REWARDS,
    "constraints": COSTS,
    "terminations": CONDITIONS,
}


@cache
def collect_step_records():
    """Return, for each step of each env, the reference MjData and the terms' values."""
    sections = {
        section: {str(index): entry for index, (entry, _) in enumerate(cases)}
        for section, cases in SECTIONS.items()
    }
    sections["constraints"] = {
        name: {"limit": 1, "cost": cost} for name, cost in sections["constraints"].items()
    }
    sites = {"added": {"body": "shin", "at": [0.02, 0, -0.07]}}
    env = create_env(DATA / "crawler.yaml", NUM_ENVS, sites=sites, **sections)
    env.reset()
    model, world = mujoco.MjModel.from_xml_path(str(DATA / "crawler.xml")), env.world
    references, rng, rows = (
        [mujoco.MjData(model) for _ in range(NUM_ENVS)],
        np.random.default_rng(0),
        [],
    )
    for env_index, data in enumerate(references):
        data.qpos, data.qvel = world.physics.qpos[env_index], world.physics.qvel[env_index]
        data.ctrl[1] = get_qpos(data, "hip")
        mujoco.mj_forward(model, data)
    edges = np.cumsum([len(channel.labels) for channel in env.spec.channels])[:-1]
    for _ in range(STEPS):
        actions = rng.uniform(-1, 1, (NUM_ENVS, 2))
        step = env.step(actions)
        for env_index, data in enumerate(references):
            record = SimpleNamespace(previous_data=copy.copy(data), torques=[], substeps=[])
            data.ctrl = actions[env_index]
            for _ in range(SUBSTEPS):
                mujoco.mj_step(model, data)
                record.torques.append(data.qfrc_actuator[6:8].copy())
                record.substeps.append(copy.copy(data))
            mujoco.mj_forward(model, data)
            record.data = copy.copy(data)
            record.target, record.command = (
                world.goal(name).values[env_index] for name in ("target", "command")
            )
            record.reward, record.terminated = step.reward[env_index], step.terminated[env_index]
            record.actual = {
                "observations": np.split(step.observation[env_index], edges),
                "rewards": [values[env_index] for values in env.terms.reward_terms.values()],
                "constraints": step.costs[env_index],
                "terminations": [
                    values[env_index] for values in env.terms.termination_terms.values()
                ],
            }
            rows.append(record)
    return rows


@pytest.mark.parametrize(
    ("section", "index"),
    [
        pytest.param(section, index, id=f"{section}-{entry['term']}")
        for section, cases in SECTIONS.items()
        for index, (entry, _) in enumerate(cases)
    ],
)
def test_term_matches_mujoco_oracle(section, index):
    expected = np.array(
        [SECTIONS[section][index][1](record) for record in collect_step_records()], float
    )
    assert np.ptp(expected, axis=0).max() > 0, "the run must exercise the term"
    actual = np.array([record.actual[section][index] for record in collect_step_records()], float)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_torque_cost_equals_peak_over_physics_steps():
    index = [entry for entry, _ in COSTS].index(build_entry("joint_torque", joints=["hip"]))
    for record in collect_step_records():
        assert record.actual["constraints"][index] == np.abs(record.torques)[:, 0].max()


def test_rewards_sum_and_terminations_combine():
    for record in collect_step_records():
        assert record.reward == pytest.approx(sum(oracle(record) for _, oracle in REWARDS))
        assert record.terminated == any(oracle(record) for _, oracle in CONDITIONS)
