"""The spec of `gym:SafeAgent/...`, which must be as safe as the task's own."""

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import RescaleAction

from safe_agent_deploy import UserError
from safe_agent_deploy.safety.fallback import compute_fallback_actions
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.tasks.env_factory import load_env_factory, restore_env_factory
from support.helpers import ARM

ARM_REACH = "gym:SafeAgent/arm-reach-v0"


def build_overrides(task):
    return {f"constraints.{item.name}.limit": 1 for item in load_env_factory(task).spec.constraints}


def test_fallback_holds_position_servos():
    env_factory = load_env_factory(ARM_REACH, build_overrides("arm-reach"))
    env = env_factory.create_env(1)
    start = env.reset()
    command = compute_fallback_actions(env.spec.fallback, Guards(env.spec), start)
    for _ in range(20):
        observation = env.step(command).observation
    np.testing.assert_allclose(observation[0, :4], start[0, :4], atol=0.03)
    actual = [(item.name, item.kind, item.anchor, item.reach) for item in env.spec.actuators]
    assert actual == [(f"action{index}", "position", index, 0.1) for index in range(4)]


@pytest.mark.parametrize("apply_step", [True, False])
def test_apply_step_is_restored_from_document(apply_step, tmp_path):
    overrides = build_overrides("arm-reach") | ({} if apply_step else {"apply_step": False})
    document = load_env_factory(ARM_REACH, overrides).to_document()
    assert ("apply_step" in document) == apply_step
    env = restore_env_factory(document, "a run", tmp_path).create_env(1)
    assert {actuator.reach for actuator in env.spec.actuators} == {0.1 if apply_step else None}
    assert env.spec.fallback.kind == "hold"


def test_explicit_fallback_overrides_task_fallback():
    overrides = build_overrides("arm-reach") | {"fallback": [0, 0.3, 1.3, 0.6]}
    fallback = load_env_factory(ARM_REACH, overrides).spec.fallback
    assert (fallback.kind, fallback.rest) == ("constant", (0, 0.3, 1.3, 0.6))


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("task", "message"), [(ARM, "give 2 safe values"), ("arm-reach", "`step`")]
)
def test_rescaling_wrapper_is_rejected(task, message):
    def make_env():
        return RescaleAction(gymnasium.make("SafeAgent/task-v0", task=task), -1.0, 1.0)

    with pytest.raises(UserError, match=message):
        load_env_factory(make_env, build_overrides(task))
