"""The setting `fast_share`."""

import pytest

from safe_agent.algorithms.registry import apply_overrides
from safe_agent.training.runner import Runner, start_learner_thread
from safe_agent_sim.physics.simplification import Simplification
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.cart import write_cart_task

SMALL_SETTINGS = {"robots": 4, "round_steps": 4, "trial_episodes": 2, "audit_episodes": 2}


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, [True, True, False]), ({"fast_share": 0}, [False] * 3)]
)
def test_only_early_training_rollouts_use_fast_physics(tmp_path, overrides, expected):
    env_factory, envs = load_env_factory(write_cart_task(tmp_path)), []

    def create_env(*arguments):
        envs.append(env_factory.create_env(*arguments))
        return envs[-1]

    runner = Runner(create_env, "cpo", apply_overrides("cpo", {}, SMALL_SETTINGS | overrides), 0)
    with start_learner_thread() as executor:
        for progress, is_fast in zip([0, 0.89, 0.9], expected, strict=True):
            runner.run_iteration(executor, progress)
            fast_envs = [
                env for env in envs if env.world.physics.simplification != Simplification()
            ]
            assert fast_envs == [runner.collector.env] * is_fast
