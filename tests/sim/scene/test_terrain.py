import copy
from contextlib import closing

import mujoco
import numpy as np
import pytest

from safe_agent_deploy import UserError
from safe_agent_sim.envs.symmetry import find_task_symmetry
from safe_agent_sim.remote.cluster import Servers, SimulationCluster
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import create_env
from support.servers import spawn_sim_server

LEG = """<body pos="{x} {y} 0"><joint name="{name}" axis="0 1 0" range="-40 40" damping="0.5"/>
  <geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.012" mass="0.3"/>
  <geom name="{name}" pos="0 0 -0.25" mass="0.1" {foot}/></body>"""
MODEL = """<mujoco><option timestep="0.005" integrator="implicitfast"/>
  <default><geom contype="0"/></default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" pos="0 0 -0.1" friction="1.3" contype="1"/>
    <body name="trunk" pos="0 0 0.18"><freejoint name="root"/>
      <geom type="box" size="0.2 0.1 0.04" mass="4"/>{legs}
    </body>
  </worldbody>
  <contact>{pairs}</contact>
</mujoco>"""
TASK = """
model: robot.xml
period: 0.02
episode_steps: 8
terrain: {bumps: 0.05, slope: 10}
actions: {legs: {term: position, joints: ["*"], kp: 40, kd: 1, max_torque: 20}}
reset:
  pose: {term: joint_noise, scale: 0.1}
  base: {term: base_noise}
observations:
  position: {term: joint_position, joints: ["leg*"]}
  scan: {term: height_scan, body: trunk, rows: 2, columns: 3, spacing: 0.3, forward: 0.1}
rewards: {upright: {term: upright, body: trunk}}
safety: {fallback: {kind: hold, channel: position}}
"""
CORNERS = [(0.2, 0.15), (0.2, -0.15), (-0.2, 0.15), (-0.2, -0.15)]


def write_task(directory, hips=CORNERS, foot='size="0.03"', pairs=""):
    legs = "".join(LEG.format(x=x, y=y, name=f"leg{i}", foot=foot) for i, (x, y) in enumerate(hips))
    (directory / "robot.xml").write_text(MODEL.format(legs=legs, pairs=pairs))
    (directory / "task.yaml").write_text(TASK)
    return directory / "task.yaml"


@pytest.fixture
def task_path(tmp_path):
    return write_task(tmp_path)


def copy_data(env, env_index):
    physics = env.world.physics
    return physics.copy_data(env_index, mujoco.MjData(physics.model))


def cast_rays(env, points):
    """Return the z at which `mj_ray` hits the static geoms below `points` [num_envs, n, 2]."""
    model, heights = env.world.physics.model, np.empty(points.shape[:2])
    model.geom_group[:] = model.body_dofnum[model.body_rootid[model.geom_bodyid]] > 0
    groups = np.array([1, 0, 0, 0, 0, 0], np.uint8)
    for env_index, row in enumerate(points):
        data = copy_data(env, env_index)
        for index, (x, y) in enumerate(row):
            distance = mujoco.mj_ray(model, data, [x, y, 500], [0, 0, -1], groups, True, -1, None)
            assert distance > 0
            heights[env_index, index] = 500 - distance
    return heights


def sample_nearby_points(env, count=60):
    offsets = np.random.default_rng(0).uniform(-2, 2, (env.num_envs, count, 2))
    return env.world.physics.qpos[:, None, :2] + offsets


def fit_planes(points, heights):
    """Return each env's slope in degrees, and the range in m of the heights about that plane."""
    slopes, ranges = [], []
    for xy, z in zip(points, heights, strict=True):
        inputs = np.column_stack([xy, np.ones(len(z))])
        coefficients = np.linalg.lstsq(inputs, z)[0]
        slopes.append(np.degrees(np.arctan(np.hypot(*coefficients[:2]))))
        ranges.append(np.ptp(z - inputs @ coefficients))
    return np.array(slopes), np.array(ranges)


@pytest.mark.parametrize(
    ("terrain", "progress", "tolerance"),
    [
        (None, 1, 1e-9),
        ({"slope": [0, 30]}, 1, 1e-9),
        ({"bumps": 0.05}, 1, 1e-7),
        ({"bumps": 0.05, "slope": 10}, 1, 1e-3),
        ({"bumps": 0.05, "slope": 10}, 0.2, 1e-3),
        ({"bumps": 0.06, "spacing": 0.12, "slope": 30}, 1, 1e-3),
    ],
)
def test_ground_height_matches_mj_ray(task_path, terrain, progress, tolerance):
    env = create_env(task_path, 4, terrain=terrain)
    env.set_curriculum_progress(progress)
    env.reset()
    points = sample_nearby_points(env)
    heights = env.world.build_ground_height(points)()
    np.testing.assert_allclose(heights, cast_rays(env, points), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("progress", "slope", "bumps"),
    [(None, 10, 0.05), (0, 0, 0.0125), (0.2, 5, 0.025), (0.4, 10, 0.05)],
)
def test_curriculum_scales_slope_and_bumps(task_path, progress, slope, bumps):
    env = create_env(task_path, 3)
    if progress is not None:
        env.set_curriculum_progress(progress)
    env.reset()
    points = sample_nearby_points(env, 300)
    slopes, ranges = fit_planes(points, cast_rays(env, points))
    assert slopes == pytest.approx(slope, abs=0.3) and ranges == pytest.approx(bumps, rel=0.2)


def test_terrain_is_unbounded_and_stationary(task_path):
    env = create_env(task_path, 3, episode_steps=100)
    env.reset()
    physics, start = env.world.physics, sample_nearby_points(env)
    expected_heights = cast_rays(env, start)
    for displacement in ([5, 0], [0, -9], [130, 77], [-135, -68]):
        physics.qpos[:, :2] += displacement
        physics.qpos[:, 2] = env.world.ground.compute_heights(physics.qpos[:, :2]) + 0.6
        points = sample_nearby_points(env)
        heights = env.world.ground.compute_heights(points)
        env.step(np.zeros((3, 4)))
        np.testing.assert_allclose(cast_rays(env, points), heights, atol=1e-3, rtol=0)
    np.testing.assert_allclose(cast_rays(env, start), expected_heights, atol=1e-9)


@pytest.mark.parametrize(
    ("hips", "foot", "is_tilted"),
    [
        (CORNERS, 'size="0.03"', True),
        ([(0, 0.1), (0, -0.1)], 'type="box" size="0.06 0.03 0.01"', False),
    ],
)
def test_robot_spawns_touching_ground(tmp_path, hips, foot, is_tilted):
    env = create_env(write_task(tmp_path, hips, foot), 32)
    env.reset()
    model, tilts, headings = env.world.physics.model, [], []
    for env_index in range(32):
        data = copy_data(env, env_index)
        assert data.contact.dist.min(initial=0) > -0.003
        data.qpos[2] -= 0.003
        mujoco.mj_forward(model, data)
        assert data.ncon
        tilts.append(np.degrees(np.arccos(min(data.body("trunk").xmat[8], 1))))
        headings.append(np.arctan2(*data.body("trunk").xmat[[3, 0]]))
    assert np.mean(tilts) == pytest.approx(10 * is_tilted, abs=1.5) and np.ptp(headings) > 5


def test_terrain_keeps_floor_name_friction_and_pairs(tmp_path):
    touch = {"limit": 1, "cost": {"term": "contact", "parts": ["leg?"], "against": ["floor"]}}
    task_path = write_task(tmp_path, pairs='<pair geom1="floor" geom2="leg0"/>')
    env = create_env(task_path, 2, constraints={"touch": touch})
    model = env.world.physics.model
    floor = model.geom("floor")
    assert mujoco.mjtGeom.mjGEOM_PLANE not in model.geom_type
    assert floor.friction[0] == 1.3 and floor.id in (*model.pair_geom1, *model.pair_geom2)
    env.reset()
    assert env.step(np.zeros((2, 4))).costs.all()


def test_heights_and_tilt_are_relative_to_ground(task_path):
    costs = {
        "height": {"term": "height", "site": "trunk", "low": 0.15},
        "tilt": {"term": "tilt", "body": "trunk", "threshold": 0.1},
    }
    env = create_env(
        task_path,
        4,
        terrain={"slope": 15},
        reset={},
        constraints={name: {"limit": 1, "cost": cost} for name, cost in costs.items()},
        terminations={
            "fall": {"term": "joint_outside", "joint": "root.z", "low": 0.1, "high": 0.3}
        },
    )
    env.reset()
    physics = env.world.physics
    downhill = env.world.ground.normals * [1, 1, 0]
    physics.qpos[:, :3] += 40 * (downhill - [0, 0, np.sin(np.radians(15)) * np.tan(np.radians(15))])
    step = env.step(np.zeros((4, 4)))
    assert physics.qpos[:, 2].max() < -2 and not step.terminated.any()
    height = 0.28 / np.cos(np.radians(15)) - 0.1
    np.testing.assert_allclose(step.excesses, [[0.15 - height, -0.1]] * 4, atol=0.015)
    physics.qpos[0, 2] += 0.2
    assert env.step(np.zeros((4, 4))).terminated.tolist() == [True, False, False, False]


def test_height_scan_matches_rays_in_heading_frame(task_path):
    env = create_env(task_path, 4)
    scan = env.reset()[:, 4:]
    assert env.spec.channels[1].labels[:2] == ("x-0.05y-0.3", "x-0.05y+0")
    grid = np.array([x + 1j * y for x in (-0.05, 0.25) for y in (-0.3, 0, 0.3)])
    trunks = [copy_data(env, env_index).body("trunk") for env_index in range(4)]
    points = np.array(
        [
            complex(*trunk.xpos[:2]) + grid * np.exp(1j * np.arctan2(*trunk.xmat[[3, 0]]))
            for trunk in trunks
        ]
    )
    heights = cast_rays(env, np.stack([points.real, points.imag], axis=-1))
    np.testing.assert_allclose(scan, heights - env.world.physics.qpos[:, 2:3], atol=1e-3)


def test_symmetry_swaps_scan_columns(task_path):
    symmetry = find_task_symmetry(create_env(task_path).world.task)
    assert symmetry.state.indices.tolist() == [1, 0, 3, 2, 6, 5, 4, 9, 8, 7]


def test_base_noise_samples_heading_and_velocity(task_path):
    entry = {"term": "base_noise", "heading": 1, "speed": 0.4, "spin": 0.2}
    env = create_env(task_path, 200, terrain=None, reset={"base": entry})
    env.reset()
    physics = env.world.physics
    headings = 2 * np.arctan2(physics.qpos[:, 6], physics.qpos[:, 3])
    samples, bounds = np.column_stack([headings, physics.qvel[:, :6]]), [1, 0.4, 0.4, 0, *[0.2] * 3]
    np.testing.assert_allclose([-samples.min(axis=0), samples.max(axis=0)], [bounds] * 2, rtol=0.1)
    assert not physics.qpos[:, 4:6].any()


def test_remote_curriculum_state_resumes_locally(task_path):
    env_factory = load_env_factory(task_path)

    def collect_rows(env, step_count):
        rows = []
        for action in np.random.default_rng(0).uniform(-0.3, 0.3, (step_count, 3, 4)):
            step = env.step(action)
            rows.append(np.column_stack([step.observation, step.reward, env.reset(step.done)]))
        return rows

    with (
        spawn_sim_server(task_path) as server,
        closing(SimulationCluster(env_factory, Servers([server.endpoint]), 1)) as cluster,
    ):
        remote = cluster.create_env(3, 0, 1)
        remote.set_curriculum_progress(0.2)
        assert not np.allclose(remote.reset(), env_factory.create_env(3, 0, 1).reset())
        collect_rows(remote, 5)
        resumed = env_factory.create_env(3, 1, 1)
        resumed.load_state_dict(copy.deepcopy(remote.state_dict()))
        np.testing.assert_array_equal(collect_rows(resumed, 12), collect_rows(remote, 12))
        assert not cluster.failure_summary


def test_only_training_rollouts_follow_curriculum(task_path):
    from safe_agent.algorithms.registry import apply_overrides
    from safe_agent.training.runner import Runner, start_learner_thread

    envs = []

    def record_env(*arguments):
        envs.append(env_factory.create_env(*arguments))
        return envs[-1]

    env_factory = load_env_factory(task_path)
    overrides = {"robots": 4, "round_steps": 8, "trial_episodes": 2, "audit_episodes": 2}
    runner = Runner(record_env, "pdo-ppo", apply_overrides("pdo-ppo", {}, overrides), 0)
    np.testing.assert_allclose(envs[0].world.ground.normals[:, 2], 1)
    with start_learner_thread() as executor:
        runner.run_iteration(executor, 0.1)
    assert [env.world.terrain.difficulty for env in envs] == [0.25, 1, 1]


def test_diverged_env_does_not_affect_others(task_path):
    env = create_env(task_path, 2)
    env.reset()
    env.world.physics.qpos[0, :3] = np.nan
    assert env.step(np.zeros((2, 4))).diverged.tolist() == [True, False]
    with np.errstate(all="ignore"):
        heights = env.world.ground.compute_heights(np.array([[np.nan, np.inf], [0, 0]]))
    assert np.isfinite(heights).tolist() == [False, True]


@pytest.mark.parametrize(
    ("old", "new", "terrain", "message"),
    [
        ("", "", {"bumps": 0.2}, "terrain: `bumps` must be at most half of `spacing`"),
        ("", "", {"slope": [10, 5]}, "terrain.slope: expected a number or"),
        ("", "", {"slope": 45}, "terrain.slope: expected float <= 30"),
        ('<freejoint name="root"/>', "", {}, "terrain: the robot needs a free joint"),
        ('"plane" size="0 0 1"', '"box" size="1 1 0.01"', {}, "no floor plane.*physics.floor"),
        (
            "</worldbody>",
            '<body><freejoint/><geom size="1"/></body></worldbody>',
            {},
            "only moving",
        ),
        ("0.2 0.1 0.04", "6 0.1 0.04", {"bumps": 0.05}, "needs a `spacing` above 0.37"),
    ],
)
def test_invalid_terrain_is_rejected(task_path, old, new, terrain, message):
    model_path = task_path.with_name("robot.xml")
    model_path.write_text(model_path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        create_env(task_path, terrain=terrain)
