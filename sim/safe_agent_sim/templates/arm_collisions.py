"""Collision tests for an arm's poses, and the floor and contact exclusions that its task needs."""

from collections import Counter

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.model.false_contacts import find_false_contacts
from safe_agent_sim.templates.geom_points import (
    POINT_COUNT,
    compute_support_points,
    compute_world_points,
)
from safe_agent_sim.templates.kinematics import ArmChain, get_subtree_mask
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed

_SAMPLE_COUNT = 40
_JAM_FRACTION = 0.25
"""A false contact that occurs in this fraction of random poses obstructs the arm."""
_FLOOR_CLEARANCE, _MAX_FLOOR_CLEARANCE = 0.07, 0.05
"""As a fraction of the arm's length, and in m."""


class ArmCollisions:
    """Tests poses against the arm itself, the scene and the floor.

    Attributes:
        floor_height: The height in m of the model's floor or of the added one, or None.
    """

    def __init__(self, analysis: ModelAnalysis, chain: ArmChain) -> None:
        self._analysis, self._chain, model = analysis, chain, analysis.model
        self._first_link = chain.first_link
        self._is_moving = get_subtree_mask(model, self._first_link)
        self.floor_height = analysis.floor_height
        if self.floor_height is None:
            self.floor_height = self._estimate_mount_height()
        self._jamming_pairs, self._excluded_pairs = self._find_jamming_contacts()
        is_distal = self._is_moving & (model.body_weldid != self._first_link)
        is_solid = (model.geom_contype | model.geom_conaffinity) != 0
        self._distal_geoms = np.flatnonzero(is_distal[model.geom_bodyid] & is_solid)
        points = [compute_support_points(model, geom) for geom in self._distal_geoms.tolist()]
        self._points = np.reshape(points, (-1, POINT_COUNT, 3))
        floor = -np.inf if self.floor_height is None else self.floor_height
        clearance = min(_FLOOR_CLEARANCE * chain.length, _MAX_FLOOR_CLEARANCE)
        # A geom that is near the floor in every pose, such as a shoulder's, needs no clearance.
        heights = np.array([self._compute_heights(pose) for pose in self._sample_poses()])
        peaks = heights.max(axis=0)
        self._min_heights = np.where(
            peaks > floor + 2 * clearance, floor + clearance, np.minimum(floor, peaks) - 1e-6
        )
        analysis.set_pose(analysis.home)

    def is_collision_free(self, pose: Floats) -> bool:
        """Return whether `pose` clears the floor, with no contact except within the hand."""
        if (self._compute_heights(pose) < self._min_heights).any():
            return False
        return self._list_contacts() <= self._excluded_pairs

    def build_physics(self) -> Document:
        """Return the `physics` keys for the floor and the exclusions, and add a note on each."""
        analysis = self._analysis
        physics: Document = {}
        if analysis.floor_height is None and self.floor_height is not None:
            comment = "the height of the mounting surface in m; the model has no floor"
            physics["floor"] = mark_check(self.floor_height, comment)
        elif self.floor_height is None:
            analysis.notes.append("the arm does not stand on its base, so the task has no floor")
        if self._jamming_pairs:
            names, pairs = analysis.body_names, sorted(self._jamming_pairs)
            listed = ", ".join(f"{names[first]} and {names[second]}" for first, second in pairs)
            physics["exclude_false_contacts"] = Commented(True, f"These overlap: {listed}.")
            analysis.notes.append(f"excluded the contacts that would jam a joint: {listed}")
        return physics

    def _estimate_mount_height(self) -> float | None:
        """Return the height of the surface that the arm stands on, or None if it hangs."""
        analysis, model, data = self._analysis, self._analysis.model, self._analysis.data
        height = data.xpos[analysis.root, 2]
        if data.subtree_com[self._first_link, 2] < height + 0.02 * self._chain.length:
            return None
        for geom in np.flatnonzero(model.body_weldid[model.geom_bodyid] == self._first_link):
            height = min(height, compute_world_points(model, data, int(geom))[:, 2].min() - 0.002)
        return float(round_fixed(height))

    def _find_jamming_contacts(self) -> tuple[set[tuple[int, int]], set[tuple[int, int]]]:
        """Return the false contacts that are frequent, and all that excluding them disables."""
        counts = Counter[tuple[int, int]]()
        for pose in self._sample_poses():
            self._set_pose(pose)
            counts.update(self._list_contacts())
        frequent = {pair for pair in counts if counts[pair] >= _JAM_FRACTION * _SAMPLE_COUNT}
        false_contacts = set(find_false_contacts(self._analysis.model)) if frequent else set()
        jamming = frequent & false_contacts
        return jamming, false_contacts if jamming else set()

    def _sample_poses(self) -> Floats:
        low, high = self._chain.low, self._chain.high
        return np.random.default_rng(0).uniform(low, high, (_SAMPLE_COUNT, len(low)))

    def _set_pose(self, pose: Floats) -> None:
        self._analysis.data.qpos[self._chain.columns] = pose
        mujoco.mj_kinematics(self._analysis.model, self._analysis.data)

    def _compute_heights(self, pose: Floats) -> Floats:
        """Set `pose`, and return the height in m of each distal geom's lowest point."""
        self._set_pose(pose)
        data, geoms = self._analysis.data, self._distal_geoms
        offsets = self._points @ data.geom_xmat[geoms, 6:, None]
        return np.asarray(data.geom_xpos[geoms, 2] + offsets.min(axis=(1, 2)))

    def _list_contacts(self) -> set[tuple[int, int]]:
        """Return the sorted pairs of touching bodies that involve the arm, at the last pose set."""
        model, data = self._analysis.model, self._analysis.data
        mujoco.mj_collision(model, data)
        if not data.ncon:
            return set()
        bodies = np.sort(model.geom_bodyid[data.contact.geom[data.contact.exclude == 0]], axis=1)
        is_within_hand = self._chain.is_hand_body[bodies].all(axis=1)
        bodies = bodies[self._is_moving[bodies].any(axis=1) & ~is_within_hand]
        return {(first, second) for first, second in bodies.tolist()}
