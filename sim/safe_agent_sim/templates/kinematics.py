"""Kinematic analysis of an arm: its joints, its tool, batched forward and inverse kinematics."""

import re

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_sim.model.grippers import find_hands, is_jaw_joint
from safe_agent_sim.model.kinematic_tree import include_descendants, list_ancestors
from safe_agent_sim.model.naming import HINGE
from safe_agent_sim.templates.geom_points import compute_world_points
from safe_agent_sim.templates.model_analysis import ModelAnalysis

_TOOL_NAME = re.compile(
    r"tool|tcp|effector|(?<![a-z])eef?(?![a-z])|grip|grasp|pinch|attach|flange|tip"
)
_RANGE_MARGIN = 0.05
"""The fraction of a joint's range that goal poses keep from each of its limits."""
_IK_ITERATIONS, _IK_MAX_STEP = 20, 0.4
_IK_TOLERANCE, _IK_DAMPING = 0.005, 0.03
"""As fractions of the arm's length."""


def find_arm_joints(analysis: ModelAnalysis) -> list[int]:
    """Return the joints of the longest chain from the base, without fingers or a single jaw."""
    model = analysis.model
    chains = [list_ancestors(model, body) for body in model.jnt_bodyid[analysis.joints].tolist()]
    chain = max(chains, key=lambda candidate: model.body_jntnum[candidate].sum())
    hands = np.flatnonzero(find_hands(model, analysis.data, analysis.joints)[chain])
    chain = chain[: hands[0] + 1] if hands.size else chain
    joints = [joint for joint in analysis.joints if model.jnt_bodyid[joint] in chain]
    while len(joints) > 1 and is_jaw_joint(model, joints[-1]):
        joints.pop()
    return joints


class ArmChain:
    """A serial chain of hinges and slides. A pose is its joint positions, [..., len(joints)].

    Attributes:
        first_link: The body of the first joint.
        hand: The body of the last joint.
        is_hand_body: Whether each body is in the subtree of `hand`, [nbody].
        site: The model's site that marks the tool, or None.
        tool_offset: The tool's position in the frame of `hand`, in m: `site`, or else the tip.
        tip_offset: The far end of the hand's geometry, likewise.
        length: The length in m of the path through the joints to the tool, plus slide strokes.
        low: The lower bounds of goal poses, inside the joints' limits. `high` holds the upper.
        has_vertical_axis: Whether the first joint is a vertical hinge.
    """

    def __init__(self, analysis: ModelAnalysis, joints: list[int]) -> None:
        self._analysis, model, data = analysis, analysis.model, analysis.data
        self.joints, self.columns = joints, model.jnt_qposadr[joints]
        self.first_link, self.hand = model.jnt_bodyid[[joints[0], joints[-1]]].tolist()
        self.is_hand_body = get_subtree_mask(model, self.hand)
        self.is_hinge: Mask = model.jnt_type[joints] == HINGE
        # The kinematics are a product of exponentials about this reference pose.
        self._reference, self._axes = data.qpos[self.columns], data.xaxis[joints]
        self._anchors = data.xanchor[joints]
        self.has_vertical_axis = bool(self.is_hinge[0] and abs(self._axes[0, 2]) > 0.999)

        origin, rotation = data.xpos[self.hand], data.xmat[self.hand].reshape(3, 3)
        self.site = self._find_tool_site()
        self.tip_offset = self._estimate_tip()
        self.tool_offset: Floats = self.tip_offset
        if self.site is not None:
            self.tool_offset = (data.site_xpos[self.site] - origin) @ rotation
        self._tool = origin + rotation @ self.tool_offset

        low, high = analysis.get_joint_ranges(joints)
        span = analysis.select_by_joint_type(joints, np.pi, analysis.size)
        is_wide = np.isinf(low) | (self.is_hinge & (high - low > 2 * np.pi))
        low = np.where(is_wide, np.maximum(low, self._reference - span), low)
        high = np.where(is_wide, np.minimum(high, self._reference + span), high)
        strokes = (high - low)[~self.is_hinge]
        links = np.diff(np.vstack([self._anchors, self._tool]), axis=0)
        self.length = float(np.linalg.norm(links, axis=1).sum() + strokes.sum())
        self.low: Floats = low + _RANGE_MARGIN * (high - low)
        self.high: Floats = high - _RANGE_MARGIN * (high - low)

    @property
    def home(self) -> Floats:
        """The home pose."""
        return np.asarray(self._analysis.home[self.columns])

    def compute_kinematics(self, poses: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the tool's position, its Jacobian and the joints' anchors for `poses` [N, J].

        Their shapes are [N, 3], [N, 3, J] and [N, J, 3], in m in the world frame.
        """
        count, offsets = len(poses), poses - self._reference
        rotations, translations = np.tile(np.eye(3), (count, 1, 1)), np.zeros((count, 3))
        axes, anchors = np.empty((2, count, len(self.joints), 3))
        for index, (axis, anchor) in enumerate(zip(self._axes, self._anchors, strict=True)):
            axes[:, index], anchors[:, index] = rotations @ axis, rotations @ anchor + translations
            if self.is_hinge[index]:
                skew, angles = np.cross(np.eye(3), axis), offsets[:, index, None, None]
                turn = np.eye(3) + np.sin(angles) * skew + (1 - np.cos(angles)) * (skew @ skew)
                rotations = rotations @ turn
                translations = anchors[:, index] - rotations @ anchor
            else:
                translations = translations + axes[:, index] * offsets[:, index, None]
        tools = rotations @ self._tool + translations
        columns = np.where(self.is_hinge[:, None], np.cross(axes, tools[:, None] - anchors), axes)
        return tools, columns.transpose(0, 2, 1), anchors

    def compute_singular_values(self, jacobians: Floats) -> Floats:
        """Return the singular values [N, rank] of `jacobians`, relative to the arm's length.

        The rank is the highest in the batch: 2 for a planar arm.
        """
        scaled = jacobians / np.where(self.is_hinge, self.length, 1)
        values = np.linalg.svd(scaled, compute_uv=False)
        return np.asarray(values[:, values.max(axis=0) > 1e-4])

    def solve_ik(self, home: Floats, targets: Floats) -> tuple[Floats, Mask]:
        """Return poses near `home` for `targets` [N, 3], and whether each reaches its target.

        Damped least squares from the home pose, turned about a vertical first axis to face the
        target, so that every solution keeps the home pose's elbow configuration.
        """
        poses = np.tile(home, (len(targets), 1))
        if self.has_vertical_axis:
            home_tool = self.compute_kinematics(poses[:1])[0]
            x, y, _ = (np.vstack([home_tool, targets]) - self._anchors[0]).T
            bearings = x + 1j * y
            poses[:, 0] += np.sign(self._axes[0, 2]) * np.angle(bearings[1:] * bearings[0].conj())
        damping = (_IK_DAMPING * self.length) ** 2 * np.eye(3)
        poses, is_reached = np.clip(poses, self.low, self.high), np.zeros(len(targets), bool)
        for _ in range(_IK_ITERATIONS):
            rows = np.flatnonzero(~is_reached)
            tools, jacobians, _ = self.compute_kinematics(poses[rows])
            errors, transposed = targets[rows] - tools, jacobians.transpose(0, 2, 1)
            is_reached[rows] = np.linalg.norm(errors, axis=1) < _IK_TOLERANCE * self.length
            weights = np.linalg.solve(jacobians @ transposed + damping, errors[..., None])
            steps = (transposed @ weights)[..., 0] * ~is_reached[rows, None]
            steps /= np.maximum(np.abs(steps).max(axis=1, keepdims=True) / _IK_MAX_STEP, 1)
            poses[rows] = np.clip(poses[rows] + steps, self.low, self.high)
        return poses, is_reached

    def compute_gravity_loads(self, poses: Floats) -> Floats:
        """Return the magnitude of each joint's gravity load at `poses`, [N, J] in N·m or N."""
        model, data = self._analysis.model, self._analysis.data
        forces = np.empty((len(poses), model.nv))
        for pose, force in zip(poses, forces, strict=True):
            data.qpos[self.columns] = pose
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            mujoco.mj_rne(model, data, 0, force)
        return np.abs(forces[:, model.jnt_dofadr[self.joints]])

    def _find_tool_site(self) -> int | None:
        """Return the site farthest from the wrist that is fixed to the hand and named as a tool."""
        analysis, model = self._analysis, self._analysis.model
        is_on_hand = model.body_weldid[model.site_bodyid] == self.hand
        sites: list[int] = np.flatnonzero(is_on_hand).tolist()
        distances = np.linalg.norm(analysis.data.site_xpos - self._anchors[-1], axis=1)
        named = [site for site in sites if _TOOL_NAME.search(analysis.site_names[site].lower())]
        return max(named, key=distances.__getitem__, default=None)

    def _estimate_tip(self) -> Floats:
        """Return the center of the hand's far end, along the hand's axis that points at it."""
        model, data = self._analysis.model, self._analysis.data
        origin, rotation = data.xpos[self.hand], data.xmat[self.hand].reshape(3, 3)
        geoms = np.flatnonzero(self.is_hand_body[model.geom_bodyid]).tolist()
        points = [compute_world_points(model, data, geom) for geom in geoms]
        local = (np.vstack([*points, data.xipos[self.hand]]) - origin) @ rotation
        center, joint = (local.min(axis=0) + local.max(axis=0)) / 2, self.joints[-1]
        direction = center - model.jnt_pos[joint]
        axis = int(np.abs(direction).argmax())
        if abs(model.jnt_axis[joint, axis]) > 0.9:
            # A flange may lie behind its own joint, but never behind the previous link.
            direction = center - (data.xipos[model.body_parentid[self.hand]] - origin) @ rotation
        depths = local[:, axis] * np.copysign(1, direction[axis])
        end = local[depths >= depths.max() - 0.05 * np.ptp(depths)]
        tip: Floats = (end.min(axis=0) + end.max(axis=0)) / 2
        tip[axis] = local[depths.argmax(), axis]
        return tip


def get_subtree_mask(model: mujoco.MjModel, root: int) -> Mask:
    """Return whether each body is `root` or one of its descendants, [nbody]."""
    return include_descendants(model, np.arange(model.nbody) == root)
