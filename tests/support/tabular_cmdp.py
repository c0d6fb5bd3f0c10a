"""Small constrained MDPs, as a `VecEnv`. The action is a speed in [0, 1]."""

from concurrent.futures import Executor, Future
from typing import ClassVar

import numpy as np

from safe_agent.algorithms.registry import ALGORITHMS, apply_overrides
from safe_agent.models.networks import use_single_thread
from safe_agent.training.runner import Runner
from safe_agent_deploy.core.spec import Actuator, Channel, FallbackSpec, Spec, Timing
from safe_agent_sim.common.stateful import Stateful
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from safe_agent_sim.envs.vec_env import StepResult

EPISODE_STEPS = 10


class TabularVecEnv(Stateful):
    """Two states, observed one-hot.

    `dynamics` has `sample_initial_states(rng, num_envs)`, and `step(rng, state, time, speed)`,
    which returns the reward, the costs and the next state.
    """

    STATE_KEYS: ClassVar = {"rng": "_rng", "state": "_state", "time": "_time"}

    def __init__(self, dynamics, constraints, num_envs, seed):
        self.num_envs, self._dynamics, self._rng = num_envs, dynamics, np.random.default_rng(seed)
        self._state, self._time = np.zeros((2, num_envs), int)
        self.spec = Spec(
            task="tabular",
            period=1.0,
            episode_steps=EPISODE_STEPS,
            channels=(Channel("state", ("0", "1"), ""),),
            actuators=(Actuator("speed", 0.0, 1.0),),
            constraints=tuple(constraints),
            hard_limits=(),
            fallback=FallbackSpec("zero", (0.0,)),
            timing=Timing(1, 2, 3),
        )

    def reset(self, reset_mask=None):
        reset_mask = np.ones(self.num_envs, bool) if reset_mask is None else reset_mask
        self._state = np.where(
            reset_mask, self._dynamics.sample_initial_states(self._rng, self.num_envs), self._state
        )
        self._time = np.where(reset_mask, 0, self._time)
        return np.eye(2, dtype=np.float32)[self._state]

    def set_curriculum_progress(self, progress):
        pass

    def set_fast_physics(self, enabled):
        pass

    def set_integrator(self, use_euler):
        pass

    def step(self, actions):
        speed = actions[:, 0].astype(float)
        reward, costs, state = self._dynamics.step(self._rng, self._state, self._time, speed)
        self._state, self._time, all_false = state.astype(int), self._time + 1, speed < -1
        shape = (self.num_envs, len(self.spec.constraints))
        observation = np.eye(2, dtype=np.float32)[self._state]
        costs = np.broadcast_to(np.transpose(costs), shape).astype(float)
        return StepResult(
            observation,
            reward,
            costs,
            all_false,
            self._time >= EPISODE_STEPS,
            all_false,
            all_false,
            costs * np.nan,
        )


SMALL_SETTINGS = {
    "hidden": [16, 16],
    "gamma": 0.8,
    "aim": 0.9,
    "robots": 64,
    "round_steps": 20,
    "trial_episodes": 200,
    "audit_episodes": 1000,
    "rounds_per_trial": 1,
    "rounds_per_audit": 1,
    "critic_lr": 0.003,
    "batch_size": 256,
    "actor_lr": 0.003,
    "return_steps": 1,
    "round_updates": 30,
    "replay_size": 30_000,
    "average_rate": 0.1,
    "target_rate": 0.1,
    "epochs": 3,
    "gae_lambda": 0.7,
    "adjust_after": 30,
    "adjust_updates": 30,
}
ITERATIONS = {"cpo": 100, "apdo": 150, "pdo-ppo": 200, "pdo-trpo": 200}
ITERATIONS |= {"pdo-td3": 60, "pdo-ddpg": 90, "pdo-sac": 100}


class InlineExecutor(Executor):
    """Gives the same results as the learner thread, without contention for the GIL."""

    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future


def create_runner(algorithm, dynamics, constraints, settings, seed=0):
    def create_env(num_envs, env_seed, thread_count):
        return TabularVecEnv(dynamics, constraints, num_envs, env_seed)

    return Runner(create_env, algorithm, settings, seed)


def train_policy(
    algorithm, dynamics, constraints, iterations=None, seed=0, use_last=False, **overrides
):
    """Train, and return the best checkpoint's policy, or the final policy if `use_last`."""
    keys = ALGORITHMS[algorithm].settings_type.__struct_encode_fields__
    settings = apply_overrides(
        algorithm, {key: SMALL_SETTINGS[key] for key in SMALL_SETTINGS if key in keys}, overrides
    )
    runner = create_runner(algorithm, dynamics, constraints, settings, seed)
    iterations = iterations or ITERATIONS[algorithm]
    with use_single_thread():
        for iteration in range(iterations):
            runner.run_iteration(InlineExecutor(), iteration / iterations)
        return (
            runner.learner.copy_policy()
            if use_last
            else runner.select_best_checkpoint().snapshot.policy
        )


def evaluate_policy(policy, dynamics, constraints):
    return summarize_episodes(
        [EpisodeStatistics(TabularVecEnv(dynamics, constraints, 20_000, seed=99)).run(policy.act)]
    )
