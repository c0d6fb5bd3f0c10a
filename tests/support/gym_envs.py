"""Small Gymnasium envs, as a user would write them. Importing this registers them."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

STEPS = 10


class Cart(gymnasium.Env):
    """The action is a speed, which is both reward and cost. `report` maps that cost to `info`."""

    def __init__(self, report=lambda cost: {"cost": cost}, action_space=None, reward_scale=1.0):
        self.action_space = action_space or Box(0.0, 2.0, (1,))
        self.observation_space = Dict(position=Box(-np.inf, np.inf, (2,)), time=Box(0, 1, (1,)))
        self._report, self._reward_scale = report, reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._position, self._step_count = self.np_random.normal(size=2), 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action) and self._step_count < STEPS
        speed = float(action[0])
        self._position, self._step_count = (
            self._position + speed * self.np_random.random(2),
            self._step_count + 1,
        )
        return self._observe(), self._reward_scale * speed, False, False, self._report(speed)

    def _observe(self):
        return {
            "position": self._position.astype("f4"),
            "time": np.float32([self._step_count / STEPS]),
        }


class SixValueCart(Cart):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, info["cost"], terminated, truncated, {}


gymnasium.register("Cart-v0", Cart, max_episode_steps=STEPS)
gymnasium.register("SixValueCart-v0", SixValueCart, max_episode_steps=STEPS)
