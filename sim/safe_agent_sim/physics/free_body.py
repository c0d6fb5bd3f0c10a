"""The pose and velocity of a body with a free joint, from the state alone."""

import numpy as np

from safe_agent_deploy.core.arrays import Floats


def _build_rotation_coefficients() -> Floats:
    """Return C [16, 9] such that (q ⊗ q) C is the rotation matrix of the unit quaternion (w, v).

    R = (w² − v·v) I + 2 v vᵀ + 2 w [v]×
    """
    identity, coefficients = np.eye(3), np.zeros((4, 4, 3, 3))
    coefficients += np.multiply.outer(np.diag([1.0, -1, -1, -1]), identity)
    coefficients[1:, 1:] += 2 * np.einsum("ai,bj->abij", identity, identity)
    coefficients[0, 1:] = 2 * np.cross(identity, identity[:, None])
    return coefficients.reshape(16, 9)


_ROTATION_COEFFICIENTS = _build_rotation_coefficients()


class FreeBody:
    """Live world-frame arrays of the body's origin, equal to MuJoCo's up to rounding.

    Args:
        qpos: A view of the joint's positions, [num_envs, 7].
        qvel: A view of its velocities, [num_envs, 6].
    """

    def __init__(self, qpos: Floats, qvel: Floats) -> None:
        self._qpos, self._qvel, num_envs = qpos, qvel, len(qpos)
        self.position: Floats = np.zeros((num_envs, 3))
        self.rotation: Floats = np.zeros((num_envs, 3, 3))
        self.linear_velocity: Floats = np.zeros((num_envs, 3))
        self.angular_velocity: Floats = np.zeros((num_envs, 3))

    def update_arrays(self) -> None:
        """Recompute the arrays of every env from `qpos` and `qvel`."""
        self.position[...], self.linear_velocity[...] = self._qpos[:, :3], self._qvel[:, :3]
        quaternions = self._qpos[:, 3:]
        # A diverged env holds arbitrary values.
        with np.errstate(all="ignore"):
            squared_norms = np.einsum("ra,ra->r", quaternions, quaternions)
            products = np.einsum("ra,rb->rab", quaternions, quaternions / squared_norms[:, None])
            # Unlike BLAS, `einsum` gives each row a result that is independent of `num_envs`.
            np.einsum(
                "rp,pm->rm",
                products.reshape(-1, 16),
                _ROTATION_COEFFICIENTS,
                out=self.rotation.reshape(-1, 9),
            )
            np.einsum("rij,rj->ri", self.rotation, self._qvel[:, 3:], out=self.angular_velocity)
