"""Forward kinematics on request, which adds no cost to the simulation's own steps."""

from contextlib import suppress

import mujoco
from mujoco.batch import Batch, SimulationError

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_sim.physics.cpu_backend import Physics, needs_persistence

_SKIPPED_STAGES = int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT | mujoco.mjtDisableBit.mjDSBL_SENSOR)


class BodyKinematics:
    """Computes the body frames of some of the envs of `physics`, in a batch of its own."""

    def __init__(self, physics: Physics) -> None:
        self._qpos, model = physics.qpos, physics.model
        self._batch = Batch(model, physics.num_envs, 1, needs_persistence(model))
        self._batch.expand("opt.disableflags")[...] |= _SKIPPED_STAGES
        self._positions, self._rotations = self._batch.bind("xpos"), self._batch.bind("xmat")

    def compute_frames(self, env_indices: Indices, bodies: Indices) -> tuple[Floats, Floats]:
        """Return the positions [envs, bodies, 3] and the rotation matrices [envs, bodies, 9]."""
        self._batch.qpos[env_indices] = self._qpos[env_indices]
        # An env that fails here fails its next step too, and is reported there.
        with suppress(SimulationError):
            self._batch.forward(env_indices, int(mujoco.mjtStage.mjSTAGE_POS))
        rows = env_indices[:, None], bodies
        return self._positions[rows], self._rotations[rows]
