"""The thrust and the torques that a multirotor's actuators can produce together."""

from typing import NamedTuple

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.model.control_laws import classify_actuator, get_force_limit, is_control_limited
from safe_agent_sim.templates.model_analysis import ModelAnalysis

_AXIS_SHARES = np.array([0.4, 0.24, 0.24, 0.12])
"""The division of a rotor's margin among thrust, roll, pitch and yaw."""


class RotorAuthority(NamedTuple):
    """A box around hover. Every thrust and torque in it is within the range of each actuator."""

    weight: float
    """In N."""
    thrust_margin: float
    """The largest deviation from `weight`, in N."""
    max_torques: Floats
    """About the body's x, y and z axes in N·m, [3]; 0 for an axis without authority."""
    inertias: Floats
    """About the same axes through the center of mass, in kg·m², [3]."""
    has_estimated_range: bool
    """Whether an actuator has no limit, so that twice the hover thrust was assumed."""


def find_thrusters(analysis: ModelAnalysis) -> list[int]:
    """Return the actuators that apply a force or a torque to a site of the base."""
    model = analysis.model
    return [
        index
        for index in analysis.actuators
        if model.actuator_trntype[index] == mujoco.mjtTrn.mjTRN_SITE
        and model.actuator_trnid[index, 1] < 0
        and model.body_weldid[model.site_bodyid[model.actuator_trnid[index, 0]]] == analysis.root
        and classify_actuator(model, index).kind == "effort"
    ]


def compute_rotor_authority(analysis: ModelAnalysis, thrusters: list[int]) -> RotorAuthority | None:
    """Allocate hover and each axis to `thrusters` by the pseudoinverse of their wrench matrix.

    Returns:
        None if there is no gravity, or no thrust along the base's z axis without a torque.

    Raises:
        UserError: If hovering exceeds an actuator's range.
    """
    model = analysis.model
    weight = float(model.body_subtreemass[analysis.root] * -model.opt.gravity[2])
    wrenches = np.array([_compute_wrench(analysis, index) for index in thrusters]).T
    # Unit rows keep the rank test independent of the axes' units.
    scales = np.maximum(np.linalg.norm(wrenches, axis=1), 1e-9)
    allocation = np.linalg.pinv(wrenches / scales[:, None], rcond=1e-4) / scales
    is_controllable = np.diag(wrenches @ allocation) > 0.99
    if weight <= 0 or not is_controllable[0]:
        return None
    hover = weight * allocation[:, 0]
    low, high = np.array([_get_force_range(analysis, index) for index in thrusters]).T
    is_unlimited = np.isinf(high)
    margins = np.minimum(hover - low, high - hover)
    margins[is_unlimited] = np.abs(hover[is_unlimited])
    if (margins < 0).any() or not margins[np.abs(hover) > 1e-6 * np.abs(hover).max()].all():
        worst = int(margins.argmin())
        raise UserError(
            f"the robot cannot hover: its weight of {weight:.3g} N needs a force of "
            f"{hover[worst]:.3g} from {analysis.actuator_names[thrusters[worst]]!r}, "
            f"whose range is [{low[worst]:g}, {high[worst]:g}]"
        )

    # loads[i, k] is the fraction of actuator i's margin that a unit of axis k takes.
    loads = np.abs(allocation) * is_controllable / np.maximum(margins, 1e-12)[:, None]
    loads[np.abs(allocation) < 1e-6 * np.abs(allocation).max(axis=0)] = 0
    limits = _AXIS_SHARES / np.maximum(loads.max(axis=0), 1e-12) * is_controllable
    # An axis that shares its actuators with fewer others gets their unused margin.
    limits /= np.maximum(((loads > 0) * (loads @ limits)[:, None]).max(axis=0), 1e-12)
    inertias = _compute_inertias(analysis)
    return RotorAuthority(weight, float(limits[0]), limits[1:], inertias, bool(is_unlimited.any()))


def _compute_wrench(analysis: ModelAnalysis, index: int) -> Floats:
    """Return the thrust and the torques about the center of mass per unit of force, [4]."""
    model, data, root = analysis.model, analysis.data, analysis.root
    site = model.actuator_trnid[index, 0]
    gear = model.actuator_gear[model.actuator_outadr[index]].reshape(2, 3)
    force, torque = gear @ data.site_xmat[site].reshape(3, 3).T
    torque = torque + np.cross(data.site_xpos[site] - data.subtree_com[root], force)
    rotation = data.xmat[root].reshape(3, 3)
    return np.array([(force @ rotation)[2], *(torque @ rotation)])


def _get_force_range(analysis: ModelAnalysis, index: int) -> tuple[float, float]:
    model = analysis.model
    low, high = -np.inf, np.inf
    if is_control_limited(model, index):
        controls = model.actuator_ctrlrange[model.actuator_ctrladr[index]]
        low, high = sorted(classify_actuator(model, index).gain * controls)
    if np.isfinite(get_force_limit(model, index)):
        low, high = np.clip([low, high], *model.actuator_forcerange[index])
    return float(low), float(high)


def _compute_inertias(analysis: ModelAnalysis) -> Floats:
    """Return the diagonal of the robot's inertia tensor along the base's axes, in kg·m²."""
    data, root = analysis.data, analysis.root
    # `crb` is the subtree's inertia about its center of mass, along the world's axes.
    tensor = data.crb[root][[0, 3, 4, 3, 1, 5, 4, 5, 2]].reshape(3, 3)
    rotation = data.xmat[root].reshape(3, 3)
    return np.diag(rotation.T @ tensor @ rotation).copy()
