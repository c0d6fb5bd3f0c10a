"""An env that draws from `np.random` and `random` on import, construction, reset and step."""

import random

import gymnasium
import numpy as np

from support.gym_envs import STEPS, Cart

OFFSET = np.random.uniform() + random.random()


def draw_noise():
    return np.array([np.random.normal(), random.gauss()])


class GlobalRngCart(Cart):
    def __init__(self):
        super().__init__()
        self._bias = draw_noise()

    def _observe(self):
        position = self._position + self._bias + draw_noise()
        return super()._observe() | {"position": position.astype("f4")}


class ImportTimeRngCart(GlobalRngCart):
    def __init__(self):
        super().__init__()
        self._bias += OFFSET


gymnasium.register("GlobalRngCart-v0", GlobalRngCart, max_episode_steps=STEPS)
gymnasium.register("ImportTimeRngCart-v0", ImportTimeRngCart, max_episode_steps=STEPS)
