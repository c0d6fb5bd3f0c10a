"""The dynamics parameters that `randomise` can vary, with their validated ranges."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import mujoco
import numpy as np
from msgspec import UNSET

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_sim.common.name_patterns import expand_mapping
from safe_agent_sim.common.term_types import broadcast_parameter
from safe_agent_sim.model.kinematic_tree import find_base_joints
from safe_agent_sim.model.naming import HINGE, find_index, list_names, list_scalar_joint_names
from safe_agent_sim.model.task import Task

ParameterName = Literal[
    "mass",
    "friction",
    "damping",
    "gains",
    "armature",
    "centre_of_mass",
    "payload",
    "encoder_offset",
]


class Parameter(NamedTuple):
    """`size` values in `unit`, each sampled uniformly from [`low`, `high`]."""

    size: int
    unit: str
    nominal: float
    low: float | Floats
    high: float | Floats
    body: int = 0
    """The ID of the body, for a parameter of one body."""

    @property
    def is_randomized(self) -> bool:
        return bool(np.any(self.low != self.nominal) or np.any(self.high != self.nominal))


def parse_range(value: float | Sequence[float], key: str) -> tuple[float, float]:
    """Return (low, high) for the key `randomise.KEY`, which holds a number or a pair."""
    bounds = value if isinstance(value, Sequence) else (value, value)
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise UserError(f"randomise.{key}: expected a number or [low, high], got {value}")
    return bounds[0], bounds[1]


def build_parameters(task: Task) -> dict[str, Parameter]:
    """Return every parameter by name, in the order of sampling."""
    model, config = task.model, task.config.randomise
    # A contact takes the larger friction of its two surfaces, so all share one factor.
    factor_counts = {
        "mass": model.nbody,
        "damping": model.nv,
        "gains": model.nactuator,
        "friction": 1,
        "armature": model.nv,
    }
    factors = {
        key: Parameter(count, "factor", 1.0, *parse_range(getattr(config, key), key))
        if getattr(config, key) is not UNSET
        else Parameter(count, "factor", 1.0, 1.0, 1.0)
        for key, count in factor_counts.items()
    }
    return factors | {
        "centre_of_mass": _build_center_of_mass(task),
        "payload": _build_payload(task, float(factors["mass"].low)),
        "encoder_offset": _build_encoder_offset(task),
    }


def _build_center_of_mass(task: Task) -> Parameter:
    if not (config := task.config.randomise.centre_of_mass):
        return Parameter(3, "m", 0.0, 0.0, 0.0)
    body = _find_moving_body(task.model, config.body, "centre_of_mass")
    with error_context("randomise.centre_of_mass"):
        offsets = broadcast_parameter(config.offset, 3, "offset")
    return Parameter(3, "m", 0.0, -offsets, offsets, body)


def _build_payload(task: Task, min_mass_factor: float) -> Parameter:
    if not (config := task.config.randomise.payload):
        return Parameter(1, "kg", 0.0, 0.0, 0.0)
    body = _find_moving_body(task.model, config.body, "payload")
    low, high = parse_range(config.mass, "payload.mass")
    min_mass = min_mass_factor * task.model.body_mass[body]
    if not -min_mass < low <= high < np.inf:
        raise UserError(
            f"randomise.payload.mass: expected finite values above {-min_mass:g} kg, so that the "
            f"mass of {config.body!r} stays positive; got {config.mass}"
        )
    return Parameter(1, "kg", 0.0, low, high, body)


def _build_encoder_offset(task: Task) -> Parameter:
    """A number applies to each hinge joint, except those that move the base."""
    model, config = task.model, task.config.randomise.encoder_offset
    if isinstance(config, dict):
        with error_context("randomise.encoder_offset"):
            by_name = expand_mapping("hinge or slide joint", config, list_scalar_joint_names(model))
        offsets = np.array([by_name.get(name, 0.0) for name in list_names(model, "joint")])
    else:
        offsets = (model.jnt_type == HINGE) * (config or 0.0)
        if config:
            names = [actuator.joint for actuator in task.robot.actuators.values() if actuator.joint]
            actuated = [find_index(model, "joint", name) for name in names]
            offsets[find_base_joints(model, actuated)] = 0
    return Parameter(model.njnt, "rad or m", 0.0, -offsets, offsets)


def _find_moving_body(model: mujoco.MjModel, name: str, key: str) -> int:
    with error_context(f"randomise.{key}.body"):
        body = find_index(model, "body", name)
        if not model.body_weldid[body]:
            raise UserError(f"{name!r} is fixed to the world, so its mass has no effect")
        if not model.body_mass[body]:
            raise UserError(f"{name!r} has no mass; name the link that it is attached to")
    return body
