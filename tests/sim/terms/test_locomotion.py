"""The legged terms, against a plain MuJoCo loop that reads the contact list."""

import copy

import mujoco
import numpy as np
import pytest

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.schema import GoalConfig
from safe_agent_sim.model.soles import compute_support_points
from safe_agent_sim.scene.goals import Goal
from support.helpers import create_env

TASK, FEET = "quadruped-velocity", ["FL_foot", "FR_foot", "RL_foot", "RR_foot"]
AIR_TIME = {"term": "foot_air_time", "feet": FEET, "goal": "command", "high": 0.15}
FOOT_RADIUS, PERIOD, SUBSTEPS = 0.024, 0.02, 4


def create_quadruped(num_envs=1, **overrides):
    """Create the built-in task without randomization, and with an air time reward."""
    return create_env(TASK, num_envs, randomise={}, rewards__air=AIR_TIME, **overrides)


def list_floor_contacts(model, data, needs_force):
    names, force = set(), np.zeros(6)
    for index, contact in enumerate(data.contact):
        mujoco.mj_contactForce(model, data, index, force)
        if force.any() if needs_force else contact.geom1 == model.geom("floor").id:
            names |= {int(contact.geom1), int(contact.geom2)}
    return names - {model.geom("floor").id}


def measure_foot_forces(model, data):
    """Return the magnitude of each foot's contact force. Each has at most one contact."""
    feet, forces, force = [model.geom(name).id for name in FEET], np.zeros(4), np.zeros(6)
    for index, contact in enumerate(data.contact):
        mujoco.mj_contactForce(model, data, index, force)
        forces += np.isin(feet, contact.geom) * np.linalg.norm(force[:3])
    return forces


def locate_feet(model, data):
    """Return the feet's positions in the trunk's frame."""
    trunk, feet = data.body("trunk"), [model.geom(name).id for name in FEET]
    return (data.geom_xpos[feet] - trunk.xpos) @ trunk.xmat.reshape(3, 3)


def simulate_period(model, data, action):
    """Return the foot states of the last physics step, the mean power and the touching bodies."""
    data.ctrl[:], power, bodies = action, 0, set()
    for _ in range(SUBSTEPS):
        mujoco.mj_step(model, data)
        power += np.abs(data.qfrc_actuator * data.qvel).sum() / SUBSTEPS
        geoms = list_floor_contacts(model, data, needs_force=False)
        bodies |= {model.body(model.geom_bodyid[geom]).name for geom in geoms}
    feet, velocities = [model.geom(name).id for name in FEET], np.zeros((4, 6))
    for foot, velocity in zip(feet, velocities, strict=True):
        mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_GEOM, foot, velocity, 0)
    contacts = np.isin(feet, list(list_floor_contacts(model, data, needs_force=True)))
    return contacts, data.geom_xpos[feet, 2] - FOOT_RADIUS, velocities[:, 3:5], power, bodies


@pytest.mark.parametrize("command", [(0.5, -0.2, 0.3), (0, 0, 0)])
def test_terms_match_a_plain_simulation(command):
    env = create_quadruped()
    env.reset()
    env.world.goal("command").values[...] = command
    model, home = env.world.task.model, env.world.task.robot.home
    data, rng, is_moving = mujoco.MjData(model), np.random.default_rng(0), any(command)
    data.qpos[:] = home
    mujoco.mj_kinematics(model, data)
    home_feet = locate_feet(model, data)
    data.qpos[:] = env.world.physics.qpos[0]
    air_steps, nonzero_names, ground_contacts = np.zeros(4), set(), set()
    for step in range(1, 71):
        # The robot flails, and then rolls over.
        action = home[7:] + rng.uniform(-0.5, 0.5, 12)
        if step == 30:
            data.qvel[3] = env.world.physics.qvel[0, 3] = 25
        previous_qvel = data.qvel.copy()
        result = env.step(action[None])
        contacts, heights, speeds, power, bodies = simulate_period(model, data, action)
        rotation = np.zeros(9)
        mujoco.mju_quat2Mat(rotation, data.qpos[3:7])
        velocity, spin = data.qvel[:3] @ rotation.reshape(3, 3), data.qvel[3:6]
        # A cycle has 25 steps. In fiftieths, the swing lasts from 25 to 50.
        phases = (2 * step + np.array([0, 25, 25, 0])) % 50
        is_swing = (phases > 25) & is_moving
        targets = is_swing * 0.069 * np.sin(np.pi * (phases - 25) / 25)
        # A planted foot moves at −(v + ω × r) for 0.25 s, and passes its home in mid-stance.
        foot_velocities = np.append(command[:2], 0) + np.cross([0, 0, command[2]], home_feet)
        leads = np.where(is_swing, -np.cos(np.pi * (phases - 25) / 25) / 2, 0.5 - phases / 25)
        path = home_feet + 0.25 * leads[:, None] * foot_velocities + np.outer(targets, [0, 0, 1])
        squares = np.sum((locate_feet(model, data) - path) ** 2, axis=1) / 0.069**2
        forces = measure_foot_forces(model, data)
        air_steps = np.where(contacts, 0, air_steps + 1)
        expected = {
            "track": np.exp(-np.sum((velocity[:2] - command[:2]) ** 2) / 0.7**2),
            "turn": np.exp(-((spin[2] - command[2]) ** 2) / 0.5**2),
            "gait": np.mean(contacts != is_swing),
            "air": np.mean((air_steps >= 3) & (air_steps <= 7)) * is_moving,
            "clearance": np.mean((np.clip(targets - heights, 0, targets) / 0.069) ** 2),
            "unload": forces[is_swing].sum() / (forces.sum() or 1),
            "path": np.mean(4 * squares / (4 + squares)),
            "slip": np.sum(speeds[contacts] ** 2),
            "height": (data.qpos[2] - 0.319) ** 2,
            "bounce": velocity[2] ** 2,
            "wobble": np.sum(spin[:2] ** 2),
            "level": 1 - rotation[8] ** 2,
            "rest": np.sum((data.qpos - home)[7:] ** 2) * (not is_moving),
            "acceleration": np.sum(((data.qvel - previous_qvel)[6:] / PERIOD) ** 2),
            "power": power,
        }
        terms = env.terms
        actual = {name: terms.reward_terms[name][0] / terms.rewards[name][0] for name in expected}
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-6)
        nonzero_names |= {name for name, value in expected.items() if value}
        angle = 2 * np.pi * step / 25
        clock = np.array([np.sin(angle), np.cos(angle)]) * is_moving
        observation, input_size = result.observation[0], env.spec.input_size
        assert observation[input_size - 2 : input_size] == pytest.approx(clock, abs=1e-6)
        privileged = np.hstack([data.qpos[2], contacts, heights])
        assert observation[-9:] == pytest.approx(privileged, abs=1e-5)
        is_touching = any(not name.endswith("_shank") for name in bodies)
        assert result.costs[0, -1] == is_touching
        assert terms.termination_terms["fallen"][0] == (data.qpos[2] < 0.16)
        ground_contacts.add(is_touching)
    zero_names = {"rest"} if is_moving else {"air", "clearance", "unload"}
    assert expected.keys() - nonzero_names == zero_names
    assert ground_contacts == {False, True}


def test_clock_and_air_time_resume_exactly_and_restart_per_env():
    original, restored = (create_quadruped(2, goals__command__standing=0) for _ in range(2))
    initial = original.reset()
    actions = original.spec.fallback.rest + np.random.default_rng(0).uniform(-1, 1, (16, 2, 12))
    for action in actions[:8]:
        original.step(action)
    restored.load_state_dict(copy.deepcopy(original.state_dict()))
    for action in actions[8:]:
        expected, actual = original.step(action), restored.step(action)
        np.testing.assert_array_equal(actual.observation, expected.observation)
        np.testing.assert_array_equal(actual.reward, expected.reward)
    clock = slice(original.spec.input_size - 2, original.spec.input_size)
    observations = original.reset(np.array([True, False]))
    assert observations[0, clock].tolist() == initial[0, clock].tolist() == [0, 1]
    assert observations[1, clock].tolist() == expected.observation[1, clock].tolist() != [0, 1]


def test_nested_allowed_parts_do_not_hide_a_contact():
    env = create_quadruped(constraints__body_contact__cost__allowed=["F?_shank", "F?_foot"])
    env.reset()
    costs = [env.step(np.array([env.spec.fallback.rest])).costs[0, -1] for _ in range(10)]
    assert costs[-1] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"observations__clock__frequency": 25}, "below 25 Hz"),
        ({"observations__clock__privileged": True}, "cannot be privileged"),
        ({"observations__command__privileged": True}, "must observe the command"),
        ({"observations__clock": {"term": "gravity", "body": "trunk"}}, "term gait_clock"),
        (
            {"observations__other": {"term": "gait_clock", "frequency": 1, "goal": "command"}},
            "once",
        ),
        ({"randomise__noise__command": 0.1}, "cannot have `randomise.noise`"),
        ({"rewards__gait__offsets": [0, 0.5]}, "`offsets` needs"),
        ({"rewards__slip__feet": ["FL_hip"]}, "no geom that can collide"),
        ({"rewards__slip__feet": ["FL_foot", "FL_foot"]}, "distinct"),
        ({"constraints__body_contact__cost__allowed": ["floor"]}, "not a part below"),
        ({"goals__command__low": [0.1, 0, 0]}, "`low` <= 0"),
    ],
)
def test_invalid_entry_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        create_env(TASK, **overrides)


def test_standing_alone_sets_the_share_of_zero_commands():
    config = GoalConfig([-1, 0, -1], [1, 0, 1], standing=0.1, axis_zero=0.5)
    goal = Goal(config, {}, 20_000, PERIOD)
    goal.resample(np.arange(20_000), np.random.default_rng(0))
    is_standing = ~goal.values.any(axis=1)
    assert is_standing.mean() == pytest.approx(0.1, abs=0.01)
    # With two variable axes, one is zero unless both draws are above 0.5.
    assert (goal.values[~is_standing, 0] == 0).mean() == pytest.approx(0.75 / 2, abs=0.015)


@pytest.mark.parametrize("shape", ["sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh"])
def test_lowest_support_point_matches_the_distance_to_a_plane(shape):
    geometry = 'mesh="wedge"' if shape == "mesh" else 'size="0.1 0.2 0.15"'
    model = mujoco.MjModel.from_xml_string(f"""
        <mujoco><asset><mesh name="wedge" vertex="0 0 0 0.2 0 0 0 0.3 0 0 0 0.1"/></asset>
        <worldbody><geom type="plane" size="1 1 1"/><body pos="0 0 1" euler="20 50 10">
        <freejoint/><geom type="{shape}" {geometry}/></body></worldbody></mujoco>""")
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    lowest = compute_support_points(model, data, np.array([1]))[:, 2].min()
    assert lowest == pytest.approx(mujoco.mj_geomDistance(model, data, 0, 1, 5, None), abs=1e-6)
