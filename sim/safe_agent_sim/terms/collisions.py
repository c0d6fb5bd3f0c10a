"""A cost term for any collision of a kinematic subtree, such as an arm."""

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.term_types import TermFunction
from safe_agent_sim.model.kinematic_tree import list_ancestors
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms.quantities import CONTACT_COUNT_PARAMETERS


def collision(world: World, *, body: str, ignore_within: str | None = None) -> TermFunction:
    """1 if `body` or a descendant touched anything in the period, including another of them.

    Args:
        body: The root of the subtree.
        ignore_within: A body of that subtree, such as a hand. Contacts between two bodies of its
            own subtree do not count.
    """
    physics, subtree = world.physics, mujoco.mjtObj.mjOBJ_XBODY
    root = physics.find("body", body)
    sensor = {
        "type": mujoco.mjtSensor.mjSENS_CONTACT,
        "objtype": subtree,
        "intprm": CONTACT_COUNT_PARAMETERS,
    }
    addresses = [world.request_sensor(f"contacts of {body}", objname=body, **sensor)]
    if ignore_within is not None:
        if root not in list_ancestors(physics.model, physics.find("body", ignore_within)):
            raise UserError(f"`ignore_within`: {ignore_within!r} is not in the subtree of {body!r}")
        names = {"objname": ignore_within, "refname": ignore_within, "reftype": subtree}
        addresses += [world.request_sensor(f"contacts within {ignore_within}", **names, **sensor)]
    samples = physics.record_sensors(addresses)
    signs = np.array([1.0, -1.0])[: len(addresses)]

    def detect_collisions() -> Floats:
        contact_counts = samples.take(addresses, axis=2) @ signs
        return np.asarray(contact_counts.any(axis=1), float)

    return detect_collisions
