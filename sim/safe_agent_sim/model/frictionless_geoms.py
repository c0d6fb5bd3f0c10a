"""`physics.frictionless`: geoms that slide freely, such as casters that a model leaves rigid."""

from collections.abc import Sequence

import mujoco

from safe_agent_sim.common.name_patterns import expand_patterns
from safe_agent_sim.model.naming import list_names


def remove_friction(mj_spec: mujoco.MjSpec, model: mujoco.MjModel, geoms: Sequence[str]) -> None:
    """Give `geoms` contacts with a normal force only, whatever the other geom's settings."""
    for name in expand_patterns("geom", geoms, list_names(model, "geom")):
        geom = mj_spec.geom(name)
        geom.condim, geom.priority = 1, int(model.geom_priority.max()) + 1
