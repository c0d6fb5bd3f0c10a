"""Detection of the legs and feet of a robot with a free base."""

from typing import NamedTuple

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_sim.model.kinematic_tree import list_ancestors
from safe_agent_sim.model.soles import compute_support_points, find_collision_geoms
from safe_agent_sim.templates.model_analysis import ModelAnalysis

_HEIGHT_TOLERANCE = 0.25
"""A foot is within this fraction of the longest limb's length above the lowest limb's end."""
_PARALLEL_COSINE = 0.9
_MIN_SEGMENT = 0.15
"""The shortest thigh or shank, as a fraction of the limb's length."""


class Leg(NamedTuple):
    """A chain of joints from the trunk to a foot."""

    joints: list[int]
    """The hinges and slides that move this foot alone, from the trunk outward."""
    hip: int
    knee: int
    """The parallel hinges that fold the leg. They are the same joint if there is no such pair."""
    foot: str
    """The name of the foot's geom, or of its body if the foot is flat."""
    foot_body: int
    foot_geoms: Indices
    tip: Floats
    """The end of the shank, [3] in m in the frame of `foot_body`: a foot's center, or the ankle."""
    length: float
    """From the hip through the knee to the tip, in m."""

    def get_tip_position(self, analysis: ModelAnalysis) -> Floats:
        """Return the world position [3] of `tip` in m, at the last pose set."""
        rotation = analysis.data.xmat[self.foot_body].reshape(3, 3)
        return np.asarray(analysis.data.xpos[self.foot_body] + rotation @ self.tip)


def find_legs(analysis: ModelAnalysis) -> list[Leg]:
    """Return the legs, or an empty list unless they come in left and right pairs."""
    if not (analysis.has_free_base and analysis.scalar_joints):
        return []
    # The home pose may lift a foot, so the model's reference pose is searched too.
    reference, columns = (
        analysis.model.qpos0.copy(),
        analysis.model.jnt_qposadr[analysis.scalar_joints],
    )
    reference[columns] = np.clip(
        reference[columns], *analysis.get_joint_ranges(analysis.scalar_joints)
    )
    reference_legs = _find_legs_at(analysis, reference)
    return max(_find_legs_at(analysis, analysis.home), reference_legs, key=len)


def _find_legs_at(analysis: ModelAnalysis, qpos: Floats) -> list[Leg]:
    analysis.set_pose(qpos)
    if analysis.data.xmat[analysis.root, 8] < _PARALLEL_COSINE:
        return []
    chains = _find_lowest_chains(analysis)
    joint_lists = [
        [joint for joint in chain if sum(joint in other for other in chains) == 1]
        for chain in chains
    ]
    if len(chains) < 2 or min(map(len, joint_lists)) < 2:
        return []
    legs = [_build_leg(analysis, joints, is_flat=len(chains) == 2) for joints in joint_lists]
    lateral_positions = get_foot_offsets(analysis, legs)[:, 1]
    min_offset = 0.02 * max(leg.length for leg in legs)
    side_counts = [2 * (side * lateral_positions > min_offset).sum() for side in (1, -1)]
    return legs if side_counts == [len(legs)] * 2 else []


def get_foot_offsets(analysis: ModelAnalysis, legs: list[Leg]) -> Floats:
    """Return each tip's offset from the mean of all, [len(legs), 3] in m along the base's axes."""
    tips = np.array([leg.get_tip_position(analysis) for leg in legs])
    return np.asarray((tips - tips.mean(axis=0)) @ analysis.data.xmat[analysis.root].reshape(3, 3))


def assign_phase_offsets(analysis: ModelAnalysis, legs: list[Leg]) -> list[float]:
    """Return each leg's phase in cycles. Neighbors alternate: a walk, a trot or a tripod gait."""
    x, y, _ = get_foot_offsets(analysis, legs).T
    is_left = y > 0
    ranks = ((x[None, :] > x[:, None]) & (is_left[None, :] == is_left[:, None])).sum(axis=1)
    return [0.5 * float(parity) for parity in (ranks + ~is_left) % 2]


def _find_lowest_chains(analysis: ModelAnalysis) -> list[list[int]]:
    """Return the joints from the base to each limb's last colliding link, for the lowest limbs."""
    model, data = analysis.model, analysis.data
    chains, heights = [], []
    for body in np.unique(model.jnt_bodyid[analysis.scalar_joints]).tolist():
        if (geoms := find_collision_geoms(model, model.body_weldid == body)).size:
            ancestors = list_ancestors(model, body)
            joints = analysis.scalar_joints
            chains.append([joint for joint in joints if model.jnt_bodyid[joint] in ancestors])
            points = compute_support_points(model, data, geoms)
            heights.append(points[:, 2].min())
    leaves = [
        (chain, height)
        for chain, height in zip(chains, heights, strict=True)
        if not any(chain[-1] in other[:-1] for other in chains)
    ]
    if not leaves:
        return []
    max_length = max(_measure_chain(analysis, chain).sum() for chain, _ in leaves)
    max_height = min(height for _, height in leaves) + _HEIGHT_TOLERANCE * max_length
    return [chain for chain, height in leaves if height <= max_height]


def _measure_chain(analysis: ModelAnalysis, joints: list[int]) -> Floats:
    """Return the distance in m from each joint to the next, and from the last to the far geom."""
    path = np.vstack([analysis.data.xanchor[joints], _find_distal_geom(analysis, joints[-1])[1]])
    return np.asarray(np.linalg.norm(np.diff(path, axis=0), axis=1))


def _find_distal_geom(analysis: ModelAnalysis, joint: int) -> tuple[int, Floats]:
    """Return the geom of the link of `joint` that extends farthest from it, and its end point."""
    model, data = analysis.model, analysis.data
    geoms = find_collision_geoms(model, model.body_weldid == model.jnt_bodyid[joint])
    offsets = data.geom_xpos[geoms] - data.xanchor[joint]
    distances = np.linalg.norm(offsets, axis=1)
    directions = offsets / np.maximum(distances, 1e-9)[:, None]
    rotations, half_sizes = data.geom_xmat[geoms].reshape(-1, 3, 3), model.geom_aabb[geoms, 3:]
    extents = (np.abs(np.einsum("gi,gij->gj", directions, rotations)) * half_sizes).sum(axis=1)
    extents = np.minimum(extents, half_sizes.max(axis=1))
    index = int(np.argmax(distances + extents))
    # The end of an elongated geom is one radius short of its surface, like a sphere's center.
    overhang = max(extents[index] - half_sizes[index].min(), 0)
    return int(geoms[index]), data.geom_xpos[geoms[index]] + overhang * directions[index]


def _build_leg(analysis: ModelAnalysis, joints: list[int], is_flat: bool) -> Leg:
    model, data = analysis.model, analysis.data
    geom, tip = _find_distal_geom(analysis, joints[-1])
    body, geoms = int(model.geom_bodyid[geom]), np.array([geom])
    name = model.geom(geom).name or f"geom{geom}"
    if is_flat:
        link_geoms = find_collision_geoms(model, model.body_weldid == model.body_weldid[body])
        heights = [
            compute_support_points(model, data, geom)[:, 2].min() for geom in link_geoms[:, None]
        ]
        body = int(model.geom_bodyid[link_geoms[np.argmin(heights)]])
        geoms, name = link_geoms[model.geom_bodyid[link_geoms] == body], analysis.body_names[body]
        tip = data.xanchor[joints[-1]] if len(joints) > 3 else tip
    elif name in analysis.body_names or (model.geom_bodyid == body).sum() == 1:
        geoms, name = (
            find_collision_geoms(model, np.arange(model.nbody) == body),
            analysis.body_names[body],
        )
    hip, knee, length = _find_hip_and_knee(analysis, joints, tip)
    local_tip = (tip - data.xpos[body]) @ data.xmat[body].reshape(3, 3)
    return Leg(joints, hip, knee, name, body, geoms, local_tip, length)


def _find_hip_and_knee(
    analysis: ModelAnalysis, joints: list[int], tip: Floats
) -> tuple[int, int, float]:
    """Return the parallel hinges with the longest thigh and shank, and the sum of those in m."""
    anchors, axes = analysis.data.xanchor, analysis.data.xaxis
    limb_length = float(np.linalg.norm(np.diff([*anchors[joints], tip], axis=0), axis=1).sum())
    best, best_product = (joints[-1], joints[-1], limb_length), 0.0
    for index, hip in enumerate(joints):
        for knee in joints[index + 1 :]:
            segments = np.cross([anchors[knee] - anchors[hip], tip - anchors[knee]], axes[knee])
            lengths = np.linalg.norm(segments, axis=1)
            is_parallel = abs(axes[hip] @ axes[knee]) > _PARALLEL_COSINE
            # Of two equal candidates, such as pitch and roll pairs, the first is kept.
            is_longer = lengths.prod() > 1.01 * best_product
            if is_parallel and is_longer and lengths.min() > _MIN_SEGMENT * limb_length:
                best, best_product = (hip, knee, float(lengths.sum())), lengths.prod()
    return best
