import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from safe_agent_deploy import UserError
from safe_agent_sim.gym.env import TaskEnv
from safe_agent_sim.model.task import list_builtin_tasks
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import ARM, SLIDER


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "arguments"), [*((name, {}) for name in list_builtin_tasks()), ("task", {"task": ARM})]
)
def test_gymnasium_env_checker_passes(name, arguments):
    env = gymnasium.make(f"SafeAgent/{name}-v0", **arguments).unwrapped
    check_env(env, skip_render_check=name != "task")


def test_episode_matches_task():
    overrides = {"reset.motion.scale": 0, "constraints.speed.limit": 7}
    env = gymnasium.make("SafeAgent/task-v0", task=SLIDER, overrides=overrides)
    env.reset(seed=0)
    speeds, rewards, terminated, truncated, infos = zip(
        *(env.step([1]) for _ in range(40)), strict=True
    )
    assert speeds[-1][0] == pytest.approx(2, rel=0.01) and 70 < sum(rewards) <= 80
    assert truncated == (False,) * 39 + (True,) and not any(terminated)
    assert [info["cost"] for info in infos] == [float(reward > 1) for reward in rewards]
    assert infos[-1]["costs"] == {"speed": 1} and env.unwrapped.limits == {"speed": 7}


def test_observation_includes_history_and_excludes_privileged():
    overrides = {
        "observations.velocity.privileged": True,
        "observations.last": {"term": "previous_action"},
        "observations.position": {"term": "joint_position"},
    }
    env = gymnasium.make("SafeAgent/task-v0", task=SLIDER, overrides=overrides)
    env.reset(seed=0)
    for _ in range(20):
        observation, reward, *_, info = env.step([0.5])
    assert observation.shape == env.observation_space.shape == (2,) and observation[1] == 0.5
    assert info["privileged"] == pytest.approx([reward], rel=0.01)


def test_vector_env_has_distinct_resets_and_float_costs():
    envs = gymnasium.make_vec("SafeAgent/task-v0", 2, task=ARM)
    first, second = envs.reset(seed=0)[0]
    assert (first != second).any()
    assert envs.step(envs.action_space.sample())[4]["cost"].dtype == np.float64


def test_round_trip_keeps_cost_names():
    spec = load_env_factory("gym:SafeAgent/point-goal-v0", {"constraints.hazards.limit": 9}).spec
    assert (spec.period, spec.episode_steps, spec.constraints[0].name) == (0.02, 1000, "hazards")


def test_render_shows_current_state():
    with gymnasium.make("SafeAgent/task-v0", task=ARM, render_mode="rgb_array") as env:
        env.reset(seed=0)
        before = env.render()
        np.testing.assert_array_equal(env.render(), before)
        for _ in range(10):
            env.step(env.action_space.high)
        assert before.shape == (400, 640, 3) and before.dtype == np.uint8
        assert (env.render() != before).any() and env.metadata["render_fps"] == 50
    with pytest.raises(UserError, match="rgb_array"):
        TaskEnv(ARM, render_mode="human")


def test_actions_are_clipped_to_step():
    env = TaskEnv("arm-reach", {"randomise.noise.position": 0.01, "randomise.action_delay": 0})
    physics, (observation, _) = env.vec_env.world.physics, env.reset(seed=0)
    for offsets in ([5, -5, 0.03, -0.03], [-5, 5, -0.2, 0.2]) * 3:
        positions = observation[:4]
        expected = positions + np.clip(offsets, -0.1, 0.1)
        observation, *_ = env.step(positions + offsets)
        assert physics.commands[0] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(UserError, match="expected actions of shape"):
        env.step([0.0])
