"""The environment wrapper for the monitor's learners: smoothed costs and action repeat."""

import numpy as np
from msgspec.structs import replace

from safe_agent.constraints.cost_smoothing import smooth_costs
from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.spec import Constraint
from safe_agent_sim.common.stateful import State
from safe_agent_sim.envs.vec_env import StepResult, VecEnv


class SmoothedCostEnv:
    """Smooths the costs of `env`, and presents every constraint as a mean.

    A per-state constraint's cost becomes the indicator of a step over its limit.

    Args:
        env: The wrapped environment.
        widths: [K], each cost's smoothing width, in the unit of its excess. 0 disables smoothing.
        action_repeat: Steps of `env` per step. Rewards and costs are summed over them.
        failure_penalty: Subtracted from the reward of a step that ends its episode in failure.
    """

    terms = None

    def __init__(
        self, env: VecEnv, widths: Floats, action_repeat: int = 1, failure_penalty: float = 0.0
    ) -> None:
        self._env, self._widths = env, widths
        self._action_repeat, self._failure_penalty = action_repeat, failure_penalty
        constraints, self.num_envs = env.spec.constraints, env.num_envs
        self._is_per_state = np.array([item.kind == "per_state" for item in constraints], bool)
        self._limits = np.array([item.limit for item in constraints])
        self.spec = replace(
            env.spec,
            period=action_repeat * env.spec.period,
            episode_steps=-(-env.spec.episode_steps // action_repeat),
            constraints=tuple(Constraint(item.name, item.budget) for item in constraints),
        )

    def reset(self, reset_mask: Mask | None = None) -> Floats:
        return self._env.reset(reset_mask)

    def step(self, actions: Floats) -> StepResult:
        """Apply `actions` [num_envs, actuators] `action_repeat` times, or to the episode's end."""
        total = self._step_once(actions)
        for _ in range(self._action_repeat - 1):
            step, done_mask = self._step_once(actions), total.done
            step = step._replace(reward=total.reward + step.reward, costs=total.costs + step.costs)
            for current, previous in zip(step, total, strict=True) if done_mask.any() else ():
                current[done_mask] = previous[done_mask]
            total = step
        return total

    def set_integrator(self, use_euler: bool) -> None:
        self._env.set_integrator(use_euler)

    def set_curriculum_progress(self, progress: float) -> None:
        self._env.set_curriculum_progress(progress)

    def set_fast_physics(self, enabled: bool) -> None:
        self._env.set_fast_physics(enabled)

    def state_dict(self) -> State:
        return self._env.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._env.load_state_dict(state)

    def _step_once(self, actions: Floats) -> StepResult:
        step = self._env.step(actions)
        if self._is_per_state.any():
            excesses = step.costs - self._limits
            step = step._replace(
                costs=np.where(self._is_per_state, excesses > 0, step.costs),
                excesses=np.where(self._is_per_state, excesses, step.excesses),
            )
        reward = step.reward - self._failure_penalty * step.failed
        return step._replace(
            reward=reward, costs=smooth_costs(step.costs, step.excesses, self._widths)
        )
