"""Cheaper values of a model's options, for training rollouts."""

import math

import msgspec
import mujoco
import numpy as np
from numpy.typing import ArrayLike

from safe_agent_sim.model.builder import RobotModel
from safe_agent_sim.physics.self_collisions import can_skip_self_collisions, compute_collision_masks

MAX_TIMESTEP = 0.01
"""In s. MuJoCo's default contact time constant is 0.02 s, and must span two timesteps."""
SOLVER_TOLERANCE = 1e-3
MAX_IMPRATIO = 10.0
"""A larger `impratio` reduces slip further, but the solver needs more iterations."""
_SLIDING_CONDIM = 3
_Integrator = mujoco.mjtIntegrator


class Simplification(msgspec.Struct, frozen=True, omit_defaults=True):
    """The differences from the full model. Its fields are stored in checkpoints."""

    substeps: int | None = None
    """The reduced number of physics steps per control period."""
    pyramidal_cone: bool = False
    sliding_friction_only: bool = False
    loose_solver: bool = False
    skip_noslip: bool = False
    skip_self_collisions: bool = False
    limit_impratio: bool = False

    def describe(self, period: float) -> list[str]:
        """Return a phrase for each difference, given the control `period` in s."""
        phrases = {
            f"a timestep of {1000 * period / (self.substeps or 1):.3g} ms": self.substeps,
            "pyramidal friction cones": self.pyramidal_cone,
            "no torsional or rolling friction": self.sliding_friction_only,
            f"a solver tolerance of {SOLVER_TOLERANCE:g}": self.loose_solver,
            "no noslip iterations": self.skip_noslip,
            f"an impratio of {MAX_IMPRATIO:g}": self.limit_impratio and not self.pyramidal_cone,
            "no self-collisions": self.skip_self_collisions,
        }
        return [phrase for phrase, is_active in phrases.items() if is_active]

    def compute_model_fields(self, model: mujoco.MjModel, period: float) -> dict[str, ArrayLike]:
        """Return the replacement values for `model`, by the field names of `Batch.expand`."""
        fields: dict[str, ArrayLike] = {}
        if self.substeps:
            fields["opt.timestep"] = period / self.substeps
            if model.opt.integrator == _Integrator.mjINT_EULER:
                fields["opt.integrator"] = int(_Integrator.mjINT_IMPLICITFAST)
        if self.limit_impratio:
            fields["opt.impratio"] = MAX_IMPRATIO
        if self.pyramidal_cone:
            # In a pyramid, `impratio` would stiffen the normal direction too.
            fields |= {"opt.cone": int(mujoco.mjtCone.mjCONE_PYRAMIDAL), "opt.impratio": 1.0}
        if self.sliding_friction_only:
            fields["geom_condim"] = np.minimum(model.geom_condim, _SLIDING_CONDIM)
            if model.npair:
                fields["pair_dim"] = np.minimum(model.pair_dim, _SLIDING_CONDIM)
        if self.loose_solver:
            fields["opt.tolerance"] = SOLVER_TOLERANCE
        if self.skip_noslip:
            fields["opt.noslip_iterations"] = 0
        if self.skip_self_collisions:
            fields |= compute_collision_masks(model)
        return fields


def list_substep_counts(model: mujoco.MjModel, period: float) -> list[int]:
    """Return up to three ascending substep counts, for timesteps longer than the model's."""
    # RK4 has its own switch, and history buffers are sized for the model's timestep.
    if model.opt.integrator == _Integrator.mjINT_RK4 or model.nhistory:
        return []
    minimum = math.ceil(round(period / MAX_TIMESTEP, 6))
    counts = sorted({math.ceil(minimum * factor) for factor in (1, 1.5, 2)})
    return [count for count in counts if count < round(period / model.opt.timestep)]


def list_applicable_options(model: mujoco.MjModel, robot: RobotModel) -> list[str]:
    """Return the boolean fields of `Simplification` that would change `model`, in test order."""
    is_applicable = {
        "skip_self_collisions": can_skip_self_collisions(model, robot),
        "loose_solver": model.opt.tolerance < SOLVER_TOLERANCE,
        "skip_noslip": model.opt.noslip_iterations > 0,
        "limit_impratio": model.opt.impratio > MAX_IMPRATIO,
        "pyramidal_cone": model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC,
        "sliding_friction_only": (np.r_[model.geom_condim, model.pair_dim] > _SLIDING_CONDIM).any(),
    }
    return [name for name, applies in is_applicable.items() if applies]
