"""A task as a single Gymnasium env."""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import make_unknown_name_error
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.model.task import load_task
from safe_agent_sim.viewer.offscreen import Frame, OffscreenRenderer

Info = dict[str, Any]


class TaskEnv(gymnasium.Env[Floats, Floats]):
    """Observations are the policy's inputs. Actions are in actuator units, within any `step`.

    `info` holds `cost`, the sum of the step's costs; `costs`, by constraint name; and `privileged`,
    the critic-only values. A divergence truncates the episode with zero reward and sets `diverged`.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012 (Gymnasium's own attribute)
    apply_step = True
    """Whether actions are clipped to `step`. See `GymConfig.apply_step`."""

    def __init__(
        self,
        task: str | os.PathLike[str],
        overrides: Mapping[str, Any] | None = None,
        render_mode: str | None = None,
    ) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise make_unknown_name_error("render_mode", render_mode, self.metadata["render_modes"])
        self.vec_env = TaskVecEnv(load_task(task, overrides), num_envs=1, threads=1)
        spec, guards = self.vec_env.spec, Guards(self.vec_env.spec)
        self.dt, self.max_episode_steps = spec.period, spec.episode_steps
        self.limits = {constraint.name: constraint.limit for constraint in spec.constraints}
        self._input_size = spec.input_size
        self.observation_space = spaces.Box(-np.inf, np.inf, (self._input_size,), np.float32)
        self.action_space = spaces.Box(guards.action_low, guards.action_high)
        self._anchor_indices = [actuator.anchor or 0 for actuator in spec.actuators]
        self._max_offsets = np.array(
            [actuator.reach or np.inf for actuator in spec.actuators], "f4"
        )
        self._anchor_positions = np.zeros_like(self._max_offsets)
        self._is_reset = False
        self.render_mode = render_mode
        self.metadata = self.metadata | {"render_fps": 1 / spec.period}
        self._renderer: OffscreenRenderer | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Floats, Info]:
        super().reset(seed=seed)
        # The terms share the world's generator, so it is reseeded in place.
        episode_rng = np.random.default_rng(self.np_random.integers(2**63))
        self.vec_env.world.rng.bit_generator.state = episode_rng.bit_generator.state
        self._is_reset = True
        return self._split_state(self.vec_env.reset()[0])

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, Info]:
        if not self._is_reset:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        step = self.vec_env.step(self._clip_to_step(np.asarray(action, np.float32))[None])
        observation, info = self._split_state(step.observation[0])
        costs = dict(zip(self.limits, step.costs[0].tolist(), strict=True))
        diverged = bool(step.diverged[0])
        info |= {"cost": float(sum(costs.values())), "costs": costs, "diverged": diverged}
        info["harmless"] = bool(step.harmless[0])
        if self.vec_env.spec.has_success:
            info["is_success"] = bool(step.succeeded[0])
        truncated = bool(step.truncated[0]) or diverged
        return observation, float(step.reward[0]), bool(step.terminated[0]), truncated, info

    def render(self) -> Frame | None:
        if self.render_mode is None:
            return None
        if not self._is_reset:
            raise gymnasium.error.ResetNeeded("call reset() before render()")
        # On first use, so that an env that never renders needs no OpenGL.
        self._renderer = self._renderer or OffscreenRenderer(self.vec_env.world)
        return self._renderer.render_frame()

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
            self._renderer = None

    def _clip_to_step(self, action: Floats) -> Floats:
        """Limit each command to its `step` around the last observed position, as a policy does."""
        if not self.apply_step or action.shape != self._max_offsets.shape:
            return action  # `vec_env.step` reports a wrong shape.
        positions, offsets = self._anchor_positions, self._max_offsets
        return np.asarray(np.clip(action, positions - offsets, positions + offsets))

    def _split_state(self, state: Floats) -> tuple[Floats, Info]:
        """Split off the privileged values, and record the positions that limit the next action."""
        self._anchor_positions = state[self._anchor_indices]
        observation, privileged = np.split(state.copy(), [self._input_size])
        return observation, {"privileged": privileged} if privileged.size else {}
