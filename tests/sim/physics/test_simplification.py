"""Fast physics: its effect against a plain mj_step loop, its selection and its stored state."""

import copy

import mujoco
import numpy as np
import pytest

from safe_agent_deploy.protocol.messages import encode
from safe_agent_sim.checks.task_check import check_task
from safe_agent_sim.envs.simplification_search import PROBE_ENV_COUNT, PairedRollouts
from safe_agent_sim.model.task import list_builtin_tasks
from safe_agent_sim.physics.self_collisions import can_skip_self_collisions
from safe_agent_sim.physics.simplification import Simplification
from safe_agent_sim.remote.messages import REQUEST_DECODER, SetFastPhysicsRequest, execute_request
from support.cart import write_cart_task
from support.helpers import create_env

ALL_OPTIONS = dict.fromkeys(Simplification.__struct_fields__[1:], True)


def collect_observations(env, step_count=12):
    rng, observations = np.random.default_rng(0), []
    for _ in range(step_count):
        step = env.step(rng.uniform(-0.5, 0.5, (env.num_envs, 2)))
        observations += [step.observation, env.reset(step.done)]
    return np.array(observations)


@pytest.mark.parametrize("substeps", [2, 3, 4])
def test_simplified_step_equals_edited_model(tmp_path, substeps):
    env = create_env(write_cart_task(tmp_path, randomise={}))
    env.reset()
    physics, model = env.world.physics, copy.copy(env.world.task.model)
    physics.set_simplification(Simplification(substeps, **ALL_OPTIONS))
    model.opt.timestep, model.opt.tolerance, model.opt.impratio = 0.02 / substeps, 1e-3, 1
    model.opt.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    model.opt.cone, model.geom_condim = mujoco.mjtCone.mjCONE_PYRAMIDAL, 3
    data, record = mujoco.MjData(model), physics.record_field("qvel")
    for command in np.random.default_rng(0).uniform(-0.5, 0.5, (5, 2)):
        cost, data.ctrl, torques, velocities = env.step(command[None]).costs[0, 0], command, [], []
        for _ in range(substeps):
            mujoco.mj_step(model, data)
            torques.append(np.abs(data.qfrc_actuator).max())
            velocities.append(data.qvel.copy())
        np.testing.assert_allclose(physics.qpos[0], data.qpos, atol=1e-12)
        np.testing.assert_allclose(record[0, physics.distinct_substeps], velocities, atol=1e-10)
        np.testing.assert_allclose(record[0, -1], data.qvel, atol=1e-10)
        assert cost == pytest.approx(max(torques))


def test_switch_is_reversible_and_restored_from_state(tmp_path):
    full, switched, restored = (create_env(write_cart_task(tmp_path), 3) for _ in range(3))
    switched.reset()
    switched.world.physics.set_simplification(Simplification(2, **ALL_OPTIONS))
    collect_observations(switched)
    restored.load_state_dict(copy.deepcopy(switched.state_dict()))
    np.testing.assert_array_equal(collect_observations(restored), collect_observations(switched))

    # A released state has no simplification.
    state = copy.deepcopy(switched.state_dict())
    del state["world"]["physics"]["simplification"]
    for env in (full, restored):
        env.load_state_dict(copy.deepcopy(state))
    expected = collect_observations(full)
    np.testing.assert_array_equal(collect_observations(restored), expected)
    assert not np.array_equal(collect_observations(switched), expected)


def test_selection_is_independent_of_env_and_leaves_it_unchanged(tmp_path):
    path = write_cart_task(tmp_path)
    env, untouched = create_env(path, 2), create_env(path, 2)
    for request in map(SetFastPhysicsRequest, (True, False)):
        execute_request(env, REQUEST_DECODER.decode(encode(request)))
        assert bool(env.world.physics.simplification.substeps) == request.enabled
    assert env.simplification == create_env(path, 5, seed=3).simplification
    np.testing.assert_array_equal(env.reset(), untouched.reset())
    np.testing.assert_array_equal(collect_observations(env), collect_observations(untouched))
    assert "Fast physics in training: a timestep of 10 ms" in check_task(path).describe()


def test_timestep_that_destabilizes_a_servo_is_rejected(tmp_path):
    # ω h = √(kp / inertia) h is 0.7 at 2 ms, and beyond the stability limit of 2 at 6.7 ms.
    assert create_env(write_cart_task(tmp_path, kp=6000, kv=1)).simplification.substeps is None


def test_timestep_that_changes_only_an_impact_force_is_rejected(tmp_path):
    impact = {"limit": 1, "cost": {"term": "contact_force", "parts": ["cart"]}}
    path = write_cart_task(tmp_path, home={"root.z": 0.13}, constraints={"impact": impact})
    comparison = PairedRollouts(create_env(path, PROBE_ENV_COUNT))
    assert comparison.find_mismatches(Simplification()) == []
    assert comparison.find_mismatches(Simplification(substeps=2)) == ["constraints.impact"]


def test_impratio_is_limited_without_changing_the_cone(tmp_path):
    limited, expected = (create_env(write_cart_task(tmp_path, randomise={})) for _ in range(2))
    limited.world.physics.get_model_field("opt.impratio")[...] = 100
    limited.world.physics.set_simplification(Simplification(limit_impratio=True))
    for env in (limited, expected):
        env.reset()
    np.testing.assert_array_equal(collect_observations(limited), collect_observations(expected))


def test_contact_options_are_rejected_if_the_probe_has_no_contact(tmp_path):
    on_floor, falling = (
        create_env(write_cart_task(tmp_path, home={"root.z": height})).simplification
        for height in (0.05, 10)
    )
    assert on_floor.sliding_friction_only and falling.substeps
    assert not (falling.sliding_friction_only or falling.pyramidal_cone)


def test_benchmark_tasks_keep_the_full_model():
    names = [name for name in list_builtin_tasks() if name.startswith(("half", "point-goal"))]
    assert [create_env(name).simplification for name in names] == [Simplification()] * 2


@pytest.mark.parametrize(
    ("max_tilt", "names", "against", "expected"),
    [
        (1.0, ["pan", "tilt"], "floor", True),
        (2.0, ["pan", "tilt"], "floor", False),
        (2.0, ["pan"], "floor", True),
        (1.0, ["pan", "tilt"], "cart", False),
    ],
)
def test_self_collisions_are_kept_if_reachable_or_measured(
    tmp_path, max_tilt, names, against, expected
):
    cost = {"term": "contact", "parts": ["mast"], "against": [against]}
    path = write_cart_task(
        tmp_path,
        max_tilt=max_tilt,
        actions={"servos": {"term": "actuators", "names": names}},
        constraints={"contact": {"limit": 1, "cost": cost}},
    )
    world = create_env(path).world
    assert can_skip_self_collisions(world.physics.model, world.task.robot) == expected


@pytest.mark.parametrize("skip", [False, True])
def test_collision_masks_remove_only_self_contacts(tmp_path, skip):
    constraints = {
        name: {"limit": 1, "cost": {"term": "contact", "parts": ["cart"], "against": [name]}}
        for name in ("floor", "mast")
    }
    home = {"tilt": 1.9, "root.z": 0.049}
    env = create_env(write_cart_task(tmp_path, 1, 1, 2, home=home, constraints=constraints))
    env.world.physics.set_simplification(Simplification(skip_self_collisions=skip))
    env.reset()
    assert env.step(np.zeros((1, 2))).costs.tolist() == [[1, not skip]]
