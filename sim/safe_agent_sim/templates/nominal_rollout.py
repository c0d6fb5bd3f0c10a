"""Open-loop simulation of a mobile base, without randomization or obstacles."""

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.model.task import Task
from safe_agent_sim.physics.cpu_backend import Physics
from safe_agent_sim.scene.arena import REMOVED_POSITION


class NominalRollout:
    """`num_envs` copies of the task's robot, which start in the home pose."""

    def __init__(self, task: Task, body: int, num_envs: int) -> None:
        self.physics = physics = Physics(task, task.model, num_envs, threads=1)
        self.position: Floats = physics.derived("xpos")[:, body]
        """Live view of the position of `body`, [num_envs, 3] in m."""
        self.rotation: Floats = physics.derived("xmat").reshape(num_envs, -1, 3, 3)[:, body]
        """Live view of its rotation matrix, [num_envs, 3, 3]."""
        self.has_diverged = False
        self.max_tilt = 0.0
        """The largest angle so far between the body's z axis and the vertical, in rad."""
        env_indices = np.arange(num_envs)
        physics.reset(env_indices)
        if task.model.nmocap:
            physics.get_state_field("mocap_pos")[..., :2] = REMOVED_POSITION
        physics.finalize_reset(env_indices)

    def apply_commands(self, commands: Floats, seconds: float, ramp: bool = False) -> Floats:
        """Hold `commands` [num_envs, actuators], or with `ramp` approach them linearly.

        Returns:
            The body's mean linear and angular velocity along its own axes, [num_envs, 6].
        """
        physics, start = self.physics, self.physics.commands.copy()
        step_count = max(round(seconds / physics.period), 1)
        displacement = np.zeros((physics.num_envs, 6))
        for step in range(step_count):
            position, rotation = self.position.copy(), self.rotation.copy()
            fraction = (step + 1) / step_count if ramp else 1.0
            self.has_diverged |= bool(physics.step(start + fraction * (commands - start)).any())
            turn = rotation.transpose(0, 2, 1) @ self.rotation
            displacement[:, :3] += np.einsum("ri,rij->rj", self.position - position, rotation)
            # For a small rotation, the skew-symmetric part holds the rotation vector.
            displacement[:, 3:] += (turn - turn.transpose(0, 2, 1))[:, [2, 0, 1], [1, 2, 0]] / 2
            tilt = np.arccos(np.clip(self.rotation[:, 2, 2].min(), -1, 1))
            self.max_tilt = max(self.max_tilt, float(tilt))
        return displacement / (step_count * physics.period)
