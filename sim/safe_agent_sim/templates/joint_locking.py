"""The sections that lock the limbs of a robot whose task moves only its base."""

from collections.abc import Sequence

import numpy as np

from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.shared_sections import build_home
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed


def lock_other_joints(analysis: ModelAnalysis, base_joints: list[int]) -> Document:
    """Return the `physics` keys that lock every hinge and slide that is not in `base_joints`."""
    joints = [joint for joint in analysis.scalar_joints if joint not in base_joints]
    if not joints:
        return {}
    names = analysis.get_joint_names(joints)
    listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    analysis.notes.append(
        f"the task moves only the base, and locks the joints {listed}; "
        "the robot must hold them at the positions in physics.locked_joints"
    )
    return lock_joints(analysis, joints)


def lock_joints(analysis: ModelAnalysis, joints: list[int]) -> Document:
    """Return the `physics` keys that lock the hinges and slides `joints` in the home pose."""
    names = analysis.get_joint_names(joints)
    positions = round_fixed(analysis.home[analysis.model.jnt_qposadr[joints]])
    positions = np.clip(positions, *analysis.get_joint_ranges(joints)).tolist()
    comment = "that the robot holds these positions, in rad and m"
    return {"locked_joints": mark_check(dict(zip(names, positions, strict=True)), comment)}


def build_unlocked_home(
    analysis: ModelAnalysis, physics: Document, joints: Sequence[int] = ()
) -> Commented:
    """Return the `home` section without the joints that the `physics` section locks."""
    home = build_home(analysis, list(joints))
    locked = physics["locked_joints"].value if "locked_joints" in physics else {}
    return home._replace(value={key: home.value[key] for key in home.value if key not in locked})
