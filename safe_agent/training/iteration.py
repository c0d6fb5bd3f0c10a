"""One training iteration, shared by policy training and recovery training.

The learner updates on a worker thread while the calling thread simulates with copies of the policy
taken before the update. The threads join within the iteration, so timing never affects the result.
"""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import ClassVar

from safe_agent.algorithms import Learner, Metrics
from safe_agent.storage.rollout import BehaviorPolicy, Rollout, RolloutCollector
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.stateful import Stateful
from safe_agent_sim.envs.vec_env import VecEnv

ALL_DIVERGED_MESSAGE = "every simulation diverged; check the model's timestep and gains"
_MAX_INVALID_ROLLOUTS = 10


def run_learner_iteration(
    learner: Learner,
    executor: Executor,
    progress: float,
    collect_rollout: Callable[[BehaviorPolicy], Rollout],
    before_update: Callable[[], object],
    during_update: Callable[[], object] = lambda: None,
) -> tuple[Rollout, Metrics | None]:
    """Collect one rollout and update `learner` once.

    An on-policy learner updates from this iteration's rollout. An off-policy learner updates from
    its replay buffer while the rollout is collected.

    Args:
        learner: The update rule.
        executor: Runs the update.
        progress: Position in the learning-rate schedule, in [0, 1].
        collect_rollout: Simulates the given behavior policy.
        before_update: The last call that may access `learner` before the update starts.
        during_update: Runs concurrently with the update, so it must not access `learner`.

    Returns:
        The rollout, and the update's metrics, or None during warm-up.
    """
    behavior_policy = learner.create_behavior_policy()
    if learner.on_policy:
        learner.add_rollout(rollout := collect_rollout(behavior_policy))
    before_update()
    pending_update = executor.submit(learner.learn, progress)
    if not learner.on_policy:
        rollout = collect_rollout(behavior_policy)
    during_update()
    metrics = pending_update.result()
    if not learner.on_policy:
        learner.add_rollout(rollout)
    return rollout, metrics


class TrainingCollector(Stateful):
    """Collects training rollouts of `rollout_steps` steps, and counts steps and divergences."""

    STATE_KEYS: ClassVar = {
        "explorers": "env",
        "collector": "_collector",
        "steps": "steps",
        "diverged": "diverged_count",
        "barren_rounds": "_invalid_rollouts",
    }

    def __init__(self, env: VecEnv, rollout_steps: int, stagger: bool) -> None:
        self.env = env
        self._rollout_steps = rollout_steps
        self.steps = self.diverged_count = self._invalid_rollouts = 0
        self.restart_episodes(stagger)

    def restart_episodes(self, stagger: bool) -> None:
        """Reset every environment. See `RolloutCollector` for `stagger`."""
        self._collector = RolloutCollector(self.env, stagger=stagger)

    def collect_rollout(self, behavior_policy: BehaviorPolicy) -> Rollout:
        """Raises UserError after several consecutive rollouts without a valid step."""
        rollout = self._collector.collect(behavior_policy, self._rollout_steps)
        self._invalid_rollouts = 0 if rollout.valid_mask.any() else self._invalid_rollouts + 1
        if self._invalid_rollouts >= _MAX_INVALID_ROLLOUTS:
            raise UserError(ALL_DIVERGED_MESSAGE)
        self.steps += rollout.outcomes.reward.size
        self.diverged_count += int(rollout.outcomes.diverged.sum())
        return rollout
