"""One episode of random actions in each environment, and its statistics."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.envs.vec_env import StepResult, VecEnv

DIVERGED, TRUNCATED, UNFINISHED = "diverged", "reached the time limit", "were still running"
_MAX_HOLD_STEPS = 20


class RandomActions:
    """A policy that holds uniform random actions for a mean of 1 to 20 steps, by environment.

    Resampling at every step in all environments would explore only the states near the start.
    """

    def __init__(self, spec: Spec, num_envs: int, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._resample_probabilities = 1 / np.geomspace(1, _MAX_HOLD_STEPS, num_envs)
        self._position_indices = [actuator.anchor or 0 for actuator in spec.actuators]
        self._is_relative = np.array([actuator.reach is not None for actuator in spec.actuators])
        ranges = [
            (-actuator.reach, actuator.reach) if actuator.reach else (actuator.low, actuator.high)
            for actuator in spec.actuators
        ]
        low, high = np.array(ranges).T
        shape = num_envs, len(ranges)
        self._sample_actions: Callable[[], Floats] = lambda: self._rng.uniform(low, high, shape)
        self._actions = self._sample_actions()

    def __call__(self, observations: Floats) -> Floats:
        is_resampled = self._rng.random(len(self._actions)) < self._resample_probabilities
        self._actions = np.where(is_resampled[:, None], self._sample_actions(), self._actions)
        offsets = self._is_relative * observations[:, self._position_indices]
        return np.asarray(self._actions + offsets)


class RandomRollout:
    """Runs until every episode ends, or for `max_steps`, or for `timeout` seconds of stepping."""

    def __init__(self, env: VecEnv, max_steps: int, timeout: float, seed: int = 0) -> None:
        self.spec = spec = env.spec
        self.num_envs = num_envs = env.num_envs
        self._terms = env.terms
        self._guards = Guards(spec)
        observations = env.reset()
        self.observation_min = observations.min(axis=0)
        self.observation_max = observations.max(axis=0)
        self.initial_violations: Mask = self._guards.find_hard_limit_violations(observations)
        self.step_count, self.total_reward = 0, 0.0
        self.reward_totals: defaultdict[str, float] = defaultdict(float)
        self.nonzero_cost_counts, self.cost_totals, self.peak_costs = np.zeros(
            (3, len(spec.constraints))
        )
        self.end_causes: Counter[str] = Counter()
        self.first_step_termination_count = 0

        policy, is_running = RandomActions(spec, num_envs, seed), np.ones(num_envs, bool)
        step_count, elapsed = 0, 0.0
        while is_running.any() and step_count < max_steps and elapsed < timeout:
            actions, start_time = policy(observations), time.perf_counter()
            result = env.step(actions)
            elapsed += time.perf_counter() - start_time
            self._accumulate_step(result, is_running)
            step_count += 1
            if step_count == 1:
                self.first_step_termination_count = int(result.terminated.sum())
            is_running &= ~result.done
            observations = env.reset(result.done) if result.done.any() else result.observation
        self.end_causes += Counter({UNFINISHED: int(is_running.sum())})
        self.steps_per_second = num_envs * step_count / elapsed
        """Control steps per second, summed over environments."""

    def _accumulate_step(self, result: StepResult, is_running: Mask) -> None:
        is_valid, terms = is_running & ~result.diverged, self._terms
        self.step_count += int(is_valid.sum())
        self.total_reward += float(result.reward[is_valid].sum())
        costs, observations = result.costs[is_valid], result.observation[is_valid]
        self.nonzero_cost_counts += (costs > 0).sum(axis=0)
        self.cost_totals += costs.sum(axis=0)
        self.peak_costs = np.vstack([self.peak_costs, costs]).max(axis=0)
        self.observation_min = np.vstack([self.observation_min, observations]).min(axis=0)
        self.observation_max = np.vstack([self.observation_max, observations]).max(axis=0)
        for name, rewards in terms.reward_terms.items() if terms else ():
            self.reward_totals[name] += float(rewards[is_valid].sum())
        for env_index in np.flatnonzero(is_running & result.done).tolist():
            self.end_causes[self._get_end_cause(result, env_index)] += 1

    def _get_end_cause(self, result: StepResult, env_index: int) -> str:
        if result.diverged[env_index]:
            return DIVERGED
        if not result.terminated[env_index]:
            return TRUNCATED
        is_violated = self._guards.find_hard_limit_violations(result.observation[env_index])
        if is_violated.any():
            return f"violated the hard limit {self.spec.hard_limits[is_violated.argmax()].name}"
        for name, is_terminated in self._terms.termination_terms.items() if self._terms else ():
            if is_terminated[env_index]:
                return f"terminated by {name}"
        return "terminated early"
