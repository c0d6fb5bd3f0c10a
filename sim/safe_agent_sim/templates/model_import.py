"""Reading of the model for `init`, with the `physics` keys that a URDF file needs."""

from pathlib import Path
from typing import NamedTuple

import mujoco

from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.common.schema import PhysicsConfig
from safe_agent_sim.model import urdf
from safe_agent_sim.model.builder import read_model
from safe_agent_sim.model.naming import FREE, list_names

_MOBILE_KINDS = ("legged", "wheeled", "flying")


class ImportedModel(NamedTuple):
    """A model that was compiled with the keys `physics`, and notes on its import."""

    model: mujoco.MjModel
    physics: Document
    notes: list[str]

    def add_physics_keys(self, sections: Document) -> Document:
        """Return the task's `sections` with the keys that reproduce `model`."""
        if not self.physics:
            return sections
        return sections | {"physics": self.physics | sections.get("physics", {})}


def import_model(path: Path, kind: str | None = None) -> ImportedModel:
    """Read the model at `path`. A URDF file gets a free base if `kind` or its guess is mobile."""
    _, model = read_model(path)
    if not urdf.is_urdf_model(model):
        return ImportedModel(model, {}, [])
    physics: Document = {"exclude_false_contacts": True}
    notes = []
    if FREE not in model.jnt_type:
        is_floating = urdf.has_floating_base(model) if kind is None else kind in _MOBILE_KINDS
        if is_floating:
            physics = {"floating_base": True} | physics
        if kind is None and not urdf.is_anchored(model):
            notes.append(
                "the URDF file does not say whether its base can move; it is taken to be "
                f"{'free' if is_floating else 'fixed'}, and --kind overrides that"
            )
    _, model = read_model(path, PhysicsConfig(**physics))
    if model.nexclude:
        names = list_names(model, "body")
        signatures = model.exclude_signature.tolist()
        pairs = ", ".join(f"{names[code >> 16]}/{names[code & 0xFFFF]}" for code in signatures)
        notes.append(f"contacts within these adjacent or overlapping pairs are ignored: {pairs}")
    return ImportedModel(model, physics, notes + urdf.list_import_notes(model))
