import copy

import mujoco
import numpy as np
import pytest

from safe_agent_deploy import UserError
from support.helpers import DATA, create_env

CRAWLER = DATA / "crawler.yaml"
FIELDS = {
    "mass": ["body_mass", "body_inertia"],
    "friction": ["geom_friction"],
    "damping": ["dof_damping"],
    "gains": ["actuator_gainprm", "actuator_biasprm"],
}
FULL_RANDOMIZATION = dict.fromkeys(FIELDS, (0.7, 1.3)) | {
    "noise": {"position": 0.01},
    "action_delay": [0, 3],
    "sensor_delay": [0, 2],
    "pushes": {"body": "trunk", "force": 30, "every": 0.1},
    "armature": [0.5, 2],
    "encoder_offset": 0.03,
    "payload": {"body": "trunk", "mass": [0, 1]},
    "centre_of_mass": {"body": "trunk", "offset": 0.02},
}


def sample_actions(steps, num_envs):
    return np.random.default_rng(1).uniform(-1, 1, (steps, num_envs, 2))


@pytest.mark.parametrize("kind", FIELDS)
def test_dynamics_match_scaled_model(kind):
    factors = {"term": "dynamics", "of": kind, "privileged": True}
    env = create_env(CRAWLER, 3, randomise={kind: [0.5, 1.5]}, observations__factors=factors)
    first = env.reset()[:, 2:]
    sampled, physics = env.reset()[:, 2:], env.world.physics
    assert (sampled != first).all() and 0.5 <= sampled.min() < sampled.max() <= 1.5
    starts, commands = np.hstack([physics.qpos, physics.qvel]), sample_actions(20, 3)
    for command in commands:
        env.step(command)

    def simulate_reference(env_index, scale):
        model = mujoco.MjModel.from_xml_path(str(DATA / "crawler.xml"))
        for field in FIELDS[kind]:
            getattr(model, field).T[...] *= scale
        data = mujoco.MjData(model)
        mujoco.mj_setConst(model, data)
        data.qpos, data.qvel = np.split(starts[env_index], [model.nq])
        for data.ctrl in commands[:, env_index]:
            mujoco.mj_step(model, data, 4)
        return data.qpos

    for env_index in range(3):
        np.testing.assert_allclose(
            physics.qpos[env_index], simulate_reference(env_index, sampled[env_index]), atol=1e-4
        )
    assert (
        max(
            np.abs(physics.qpos[env_index] - simulate_reference(env_index, 1)).max()
            for env_index in range(3)
        )
        > 1e-3
    )


def test_reset_does_not_affect_other_envs():
    observations = []
    for reset_mask in ([True, False], [False, False]):
        env = create_env(CRAWLER, 2, randomise=dict.fromkeys(FIELDS, (0.5, 1.5)))
        env.reset()
        for command in sample_actions(10, 2):
            observations.append(env.step(command).observation[1])
            env.reset(np.array(reset_mask))
    np.testing.assert_array_equal(observations[:10], observations[10:])


def test_torque_cost_uses_sampled_gains():
    cost = {"limit": 1, "cost": {"term": "joint_torque", "joints": ["hip"]}}
    env = create_env(CRAWLER, randomise={"gains": 0.5}, reset={}, constraints={"torque": cost})
    env.reset()
    assert env.step(np.array([[0, 0.9]])).costs[0, 0] == pytest.approx(0.5 * 12 * (0.9 - 0.2))


def find_lags(delayed, source):
    """Return each env's lag of `delayed` behind `source`, both [steps, num_envs, size]."""
    return [
        next(
            lag
            for lag in range(5)
            if np.allclose(delayed[4:, env_index], source[4 - lag :, env_index][:8])
        )
        for env_index in range(delayed.shape[1])
    ]


def test_delays_are_integer_steps_per_env():
    exact = {"term": "joint_position", "joints": ["hip", "ram"], "privileged": True}
    delays = {"action_delay": [1, 3], "sensor_delay": [0, 2]}
    env = create_env(CRAWLER, 30, randomise=delays, observations__exact=exact)
    start, commands = env.reset(), sample_actions(12, 30)
    rows = [(env.step(command).observation, env.world.physics.ctrl.copy()) for command in commands]
    observed, applied = map(np.array, zip(*rows, strict=True))
    assert set(find_lags(applied, commands)) == {1, 2, 3}
    sensor_lags = find_lags(observed[..., :2], observed[..., 2:])
    assert set(sensor_lags) == {0, 1, 2}
    np.testing.assert_allclose(applied[0], [[0, 0.2]] * 30, atol=1e-6)
    is_delayed = np.array(sensor_lags) > 0
    np.testing.assert_array_equal(observed[0, is_delayed, :2], start[is_delayed, :2])


def test_noise_affects_only_its_channel():
    entry = {"term": "joint_position", "joints": ["hip", "ram"]}
    channels = {"position": entry, "clean": entry, "exact": entry | {"privileged": True}}
    env = create_env(CRAWLER, 500, randomise={"noise": {"position": 0.03}}, observations=channels)
    for observed in (env.reset(), env.step(np.zeros((500, 2))).observation):
        noisy, clean, exact = np.split(observed, 3, axis=1)
        np.testing.assert_array_equal(clean, exact)
        assert (noisy - exact).std() == pytest.approx(0.03, rel=0.1)
        assert abs((noisy - exact).mean()) < 0.004


def test_push_rate_magnitude_and_duration():
    pushes = {"body": "trunk", "force": 40, "every": 1, "duration": 0.06}
    env = create_env(CRAWLER, 100, randomise={"pushes": pushes}, reset={})
    env.reset()
    applied, forces = env.world.physics.get_state_field("xfrc_applied"), []
    for _ in range(50):
        env.step(np.zeros((100, 2)))
        forces.append(applied[:, 1].copy())
    magnitudes = np.linalg.norm(forces, axis=2)
    is_onset = (np.diff(magnitudes, axis=0, prepend=0) != 0) & (magnitudes > 0)
    assert is_onset.sum() == pytest.approx(100, abs=30) and 35 < magnitudes.max() <= 40
    assert (magnitudes > 0).sum() / is_onset.sum() == pytest.approx(3, abs=0.2)
    assert not np.array(forces)[..., 2:].any()
    sideways, pushed = np.abs(env.world.physics.qpos[:, 1]), magnitudes.any(axis=0)
    assert np.ptp(sideways[~pushed]) == 0 < np.ptp(sideways[pushed])


def test_goals_avoid_zones_and_are_resampled():
    target = {"low": [0, -0.2, 0], "high": [0.4, 0.2, 0.2], "every": 0.06}
    target |= {"outside": ["box"], "clearance": 0.05}
    env = create_env(CRAWLER, 200, goals__target=target)
    env.reset()
    goals = [env.world.goal("target").values.copy()]
    for command in sample_actions(6, 200):
        env.step(command)
        goals.append(env.world.goal("target").values.copy())
    assert np.diff(goals, axis=0).any(axis=(1, 2)).tolist() == [False, False, True] * 2
    distances = np.linalg.norm(goals - np.clip(goals, [0.1, -0.1, 0], [0.3, 0.05, 0.1]), axis=2)
    assert 0.05 < distances.min() < 0.055
    assert (np.array(goals) >= target["low"]).all() and (np.array(goals) <= target["high"]).all()


def test_joint_noise_stays_in_range():
    env = create_env(CRAWLER, 300, reset={"pose": {"term": "joint_noise", "scale": 0.3}})
    start = env.reset()
    assert start.min(axis=0) == pytest.approx([-0.1, -0.05], abs=0.01)
    assert start.max(axis=0) == pytest.approx([0.5, 0.05], abs=0.01)


@pytest.mark.parametrize("task", [CRAWLER, "rover-goal"])
def test_saved_state_resumes_with_full_randomization(task):
    overrides = {
        "randomise": FULL_RANDOMIZATION,
        "episode_steps": 12,
        "observations__past": {"term": "history", "steps": 2},
        "observations__last": {"term": "previous_action"},
        "rewards__smooth": {"term": "action_change"},
        "goals__target": {"low": [0], "high": [1], "every": 0.1},
        "observations__target": {"term": "goal", "name": "target"},
    }
    if task == "rover-goal":
        pushes = FULL_RANDOMIZATION["pushes"] | {"body": "rover", "every": 0.4, "duration": 0.3}
        overrides["randomise"] = FULL_RANDOMIZATION | {"noise": {"scan": 0.1}, "pushes": pushes}
        for key in ("payload", "centre_of_mass"):
            overrides["randomise"][key] = FULL_RANDOMIZATION[key] | {"body": "rover"}

    def collect_rows(env, steps):
        rows = []
        for command in sample_actions(steps, 4):
            step = env.step(command)
            rows.append(np.column_stack([*step, env.reset(step.done)]))
        return rows

    first, second = (create_env(task, 4, seed, **overrides) for seed in (0, 1))
    first.reset()
    collect_rows(first, 7)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    np.testing.assert_array_equal(collect_rows(second, 15), collect_rows(first, 15))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"mass": [1.2, 0.8]}, r"randomise.mass: expected a number or \[low, high\]"),
        ({"mass": 0}, "randomise.mass: expected float > 0"),
        ({"action_delay": 0.5}, "randomise.action_delay: expected int"),
        ({"noise": {"positon": 1}}, "randomise.noise: unknown channel.*mean 'position'"),
        ({"pushes": {"body": "trunc", "force": 1, "every": 1}}, "pushes.body: .*mean 'trunk'"),
    ],
)
def test_invalid_entry_is_rejected(entry, message):
    with pytest.raises(UserError, match=message):
        create_env(CRAWLER, randomise=entry)
