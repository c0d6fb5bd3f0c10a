"""Rollout collection, n-step transitions and advantages.

K is the number of constraints. The K + 1 *signals* are each cost, followed by the reward.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from safe_agent.common.outliers import MAX_RARE_DEVIATION, clip_outliers
from safe_agent_deploy.core.arrays import Floats, Indices, Mask
from safe_agent_sim.common.stateful import Stateful
from safe_agent_sim.envs.vec_env import StepResult, VecEnv

BehaviorPolicy = Callable[[Floats], tuple[Floats, Floats]]
"""Maps observations to the actions that the learner stores, and to their actuator commands."""


class Rollout(NamedTuple):
    """Consecutive steps of a `VecEnv`. Every array is [steps, num_envs, ...]."""

    observations: Floats
    actions: Floats
    outcomes: StepResult
    elapsed_steps: Indices
    """The number of steps in the episode before this one."""
    cumulative_signals: Floats
    """[..., K + 1]: the sums of the episode's signals before this step."""
    completed_mask: Mask
    """True at the last step of an episode that was neither staggered nor diverged."""

    @property
    def signals(self) -> Floats:
        """[..., K + 1]: the step's costs, followed by its reward."""
        return np.concatenate([self.outcomes.costs, self.outcomes.reward[..., None]], axis=-1)

    @property
    def episode_totals(self) -> Floats:
        """[completed episodes, K + 1]: the sums of the signals."""
        return self.cumulative_signals[self.completed_mask] + self.signals[self.completed_mask]

    @property
    def valid_mask(self) -> Mask:
        """False at a divergence, and at the preceding steps of the same episode."""
        done, invalid = self.outcomes.done, self.outcomes.diverged.copy()
        if invalid.any():
            for step in reversed(range(len(invalid) - 1)):
                invalid[step] |= invalid[step + 1] & ~done[step]
        return ~invalid


class Transitions(NamedTuple):
    """A batch of n-step transitions. Every array is [batch, ...]."""

    observations: Floats
    actions: Floats
    returns: Floats
    """[batch, K + 1]: the discounted sums of the signals."""
    discounts: Floats
    """[batch, K + 1]: the weight of the values at `next_observations`; 0 after a terminal state."""
    next_observations: Floats


class RolloutCollector(Stateful):
    """Steps `env`, and resets each environment when its episode ends.

    `stagger` truncates the first episodes at different lengths, so that every later rollout covers
    all stages of an episode equally.
    """

    STATE_KEYS: ClassVar = {
        "observation": "_observations",
        "elapsed": "_elapsed_steps",
        "accrued": "_cumulative_signals",
        "cut_at": "_step_limits",
    }

    def __init__(self, env: VecEnv, stagger: bool = False) -> None:
        num_envs = env.num_envs
        self._env = env
        self._observations = env.reset()
        self._elapsed_steps = np.zeros(num_envs, np.intp)
        self._cumulative_signals = np.zeros((num_envs, len(env.spec.constraints) + 1))
        fractions = np.arange(1, num_envs + 1) / num_envs if stagger else np.ones(num_envs)
        self._step_limits = np.ceil(fractions * env.spec.episode_steps)

    def collect(self, behavior_policy: BehaviorPolicy, step_count: int) -> Rollout:
        """Run `behavior_policy` for `step_count` steps in every environment."""
        rows, outcomes = [], []
        for _ in range(step_count):
            actions, commands = behavior_policy(self._observations)
            outcome = self._env.step(commands)
            completed = (outcome.terminated | outcome.truncated) & ~outcome.diverged
            elapsed_steps, totals = self._elapsed_steps, self._cumulative_signals
            rows.append((self._observations, actions, elapsed_steps, totals, completed))
            self._elapsed_steps = elapsed_steps + 1
            self._cumulative_signals = totals + np.column_stack([outcome.costs, outcome.reward])
            outcome = outcome._replace(
                truncated=outcome.truncated | (self._elapsed_steps >= self._step_limits)
            )
            outcomes.append(outcome)
            self._observations, done = outcome.observation, outcome.done
            if done.any():
                self._observations = self._env.reset(done)
                self._elapsed_steps[done] = self._cumulative_signals[done] = 0
                self._step_limits[done] = self._env.spec.episode_steps
        observations, actions, *episode_fields = map(np.stack, zip(*rows, strict=True))
        stacked = StepResult(*map(np.stack, zip(*outcomes, strict=True)))
        return self._clip_signals(Rollout(observations, actions, stacked, *episode_fields))

    def _clip_signals(self, rollout: Rollout) -> Rollout:
        """Clip outliers among the costs and rewards, which would dominate the critics' targets.

        A clipped cost is still far above its episode's budget. Evaluations use the true values.
        """
        signals = rollout.signals
        if np.abs(signals).max() <= MAX_RARE_DEVIATION:
            return rollout
        budgets = [constraint.budget for constraint in self._env.spec.constraints]
        rows = signals.reshape(-1, signals.shape[-1])
        signals = clip_outliers(rows, np.maximum([*budgets, 1.0], 1.0)).reshape(signals.shape)
        outcomes = rollout.outcomes._replace(costs=signals[..., :-1], reward=signals[..., -1])
        return rollout._replace(outcomes=outcomes)


def compute_transitions(
    rollout: Rollout, terminal_mask: Mask, gamma: float, horizon: int, stride: int = 1
) -> Transitions:
    """Return an n-step transition for each valid step of `rollout`.

    Args:
        rollout: The source of the transitions.
        terminal_mask: [steps, num_envs, K + 1]: where a signal's value is not bootstrapped.
        gamma: The discount per step.
        horizon: n. A transition is shorter where the episode or the rollout ends.
        stride: Transitions start only at multiples of this step index.
    """
    signals, done = rollout.signals, rollout.outcomes.done
    first, env_indices = np.nonzero(rollout.valid_mask[::stride])
    first = first * stride
    last, returns = first.copy(), signals[first, env_indices]
    for length in range(1, horizon):
        continues = ~done[last, env_indices] & (last < len(done) - 1)
        last += continues
        returns += gamma**length * continues[:, None] * signals[last, env_indices]
    return Transitions(
        rollout.observations[first, env_indices],
        rollout.actions[first, env_indices],
        returns,
        gamma ** (last - first + 1)[:, None] * ~terminal_mask[last, env_indices],
        rollout.outcomes.observation[last, env_indices],
    )


def compute_advantages(
    rollout: Rollout,
    terminal_mask: Mask,
    values: Floats,
    next_values: Floats,
    gamma: float,
    gae_lambda: float,
) -> Floats:
    """Return generalized advantage estimates (arXiv 1506.02438).

    `terminal_mask`, `values`, `next_values` and the result are [steps, num_envs, K + 1].
    """
    advantages: Floats = rollout.signals + gamma * ~terminal_mask * next_values - values
    decays = gamma * gae_lambda * ~rollout.outcomes.done[..., None]
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += decays[step] * advantages[step + 1]
    return advantages
