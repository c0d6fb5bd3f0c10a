"""The sections that `init --terrain` adds to the task of a legged robot."""

from safe_agent_deploy.core.config_io import Document
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.templates.legs import find_legs
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_sig, unwrap_comment

_BUMPS, _SPACING, _SCAN_SPACING = 0.05, 0.25, 0.15
"""In m, for legs of at least `_FULL_SIZE_LENGTH` m. Shorter legs get a smaller terrain."""
_FULL_SIZE_LENGTH, _MIN_SCALE = 0.38, 0.2


def add_terrain_sections(analysis: ModelAnalysis, sections: Document) -> Document:
    """Return `sections` with a terrain, a height scan for the critics, and twice the time."""
    if not (legs := find_legs(analysis)):
        raise UserError("--terrain requires a robot with a free base and pairs of legs")
    scale = min(max(max(leg.length for leg in legs) / _FULL_SIZE_LENGTH, _MIN_SCALE), 1)
    terrain = {
        "bumps": round_sig(scale * _BUMPS),
        "spacing": round_sig(scale * _SPACING),
        "slope": [0, 10],
    }
    scan = {
        "term": "height_scan",
        "body": analysis.body_names[analysis.root],
        "spacing": round_sig(scale * _SCAN_SPACING),
        "privileged": True,
    }
    scan_entry = Commented(scan, "Remove `privileged` if the robot has an elevation map.")
    training = unwrap_comment(sections.get("training", {}))
    extended = sections | {
        "description": f"{sections['description']} on rough ground",
        "observations": unwrap_comment(sections["observations"]) | {"height_scan": scan_entry},
        "training": training | {"minutes": 2 * training.get("minutes", 10)},
    }
    items = list(extended.items())
    entry = mark_check(terrain, "the roughest ground that the robot will meet, in m and degrees")
    items.insert(list(extended).index("observations"), ("terrain", entry))
    return dict(items)
