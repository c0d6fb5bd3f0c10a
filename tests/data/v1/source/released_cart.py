"""A Gymnasium env with a cost, for a run directory that names a module."""

import gymnasium
import numpy as np


class Cart(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    dt = 0.05

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed = self.np_random.uniform(-0.1, 0.1)
        return np.array([self.speed], np.float32), {}

    def step(self, action):
        self.speed += 0.5 * (float(action[0]) - self.speed)
        info = {"cost": float(self.speed > 0.5)}
        return np.array([self.speed], np.float32), self.speed, False, False, info


gymnasium.register("ReleasedCart-v0", Cart, max_episode_steps=20)
