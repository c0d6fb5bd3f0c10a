"""The properties of a model that the task templates use."""

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from safe_agent_deploy.core.arrays import Floats
from safe_agent_sim.model.actuators import list_actuator_names, validate_actuator_parameters
from safe_agent_sim.model.control_laws import classify_actuator, get_force_limit, is_control_limited
from safe_agent_sim.model.kinematic_tree import (
    compute_tree_bounds,
    find_base_joints,
    find_root_body,
    get_joint_ranges,
)
from safe_agent_sim.model.naming import FREE, HINGE, SLIDE, list_names
from safe_agent_sim.model.transmissions import get_actuated_joint, get_gear
from safe_agent_sim.model.urdf import find_mimic_joints, get_velocity_limits
from safe_agent_sim.physics.collisions import TERRAIN_TYPES

_LOCKED_DAMPING = 1e6
_MAX_LISTED_JOINTS = 10
_MIN_TORQUE = 0.2
"""The least estimate for a fixed robot, in N·m or N: about that of a hobby servo."""


class ModelAnalysis:
    """The robot in a model: the tree under `find_root_body`. `data` holds the last pose set.

    Attributes:
        has_free_base: Whether the base has a free joint.
        is_mobile: Whether the base has a free joint or an unlimited slide.
        joints: The robot's unlocked joints, excluding the `base_joints` of a mobile robot.
        scalar_joints: The hinges and slides among `joints`.
        independent_joints: The `scalar_joints` that do not mimic another joint.
        size: The longest side of the robot's bounding box, in m.
        weight: In N.
        floor_height: The height of the lowest plane or height field in m, or None.
        requested_kind: The kind of robot that the user specified, or None to detect it.
        notes: What the task omits from the model, and what could not be decided. `init` prints it.
    """

    def __init__(self, model: mujoco.MjModel, requested_kind: str | None = None) -> None:
        self.requested_kind = requested_kind
        self.notes: list[str] = []
        self.decline_reasons: dict[str, str] = {}
        """By kind, why its template does not apply to a robot that resembles that kind."""
        self.model, self.data = model, mujoco.MjData(model)
        self.root = find_root_body(model)
        self.body_names, self.site_names = list_names(model, "body"), list_names(model, "site")
        self.joint_names = list_names(model, "joint")
        self.actuator_names = list_actuator_names(model)
        self.actuators: list[int] = np.flatnonzero(model.actuator_ctrlnum == 1).tolist()
        for index in self.actuators:
            validate_actuator_parameters(model, index, self.actuator_names[index])
        self.joint_actuators = {
            joint: index
            for index in reversed(self.actuators)
            if (joint := get_actuated_joint(model, index)) is not None
        }
        """The first actuator of each joint that has one."""
        is_unlocked = model.dof_damping[model.jnt_dofadr] < _LOCKED_DAMPING
        is_in_tree = model.body_rootid[model.jnt_bodyid] == self.root
        robot_joints = np.flatnonzero(is_in_tree & is_unlocked).tolist()
        base = sorted({*find_base_joints(model, list(self.joint_actuators))} & {*robot_joints})
        self.has_free_base = FREE in model.jnt_type[base]
        self.is_mobile = self.has_free_base or bool(
            ((model.jnt_type[base] == SLIDE) & ~model.jnt_limited[base].astype(bool)).any()
        )
        self.joints = [joint for joint in robot_joints if not (self.is_mobile and joint in base)]
        self.base_joints = [joint for joint in robot_joints if joint not in self.joints]
        self.scalar_joints = [
            joint for joint in self.joints if model.jnt_type[joint] in (HINGE, SLIDE)
        ]
        # An equality between two joints is symmetric, so the actuated one leads.
        followers = {
            leader if follower in self.joint_actuators else follower
            for follower, leader in find_mimic_joints(model).items()
        } - self.joint_actuators.keys()
        self.independent_joints = [joint for joint in self.scalar_joints if joint not in followers]
        self.keyframe: int | None = None
        if model.nkey:
            self.keyframe = max(mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, "home"), 0)
        self.home: Floats = self._get_initial_home()
        self.set_pose(self.home)
        self.size = float(np.ptp(self.compute_bounds(), axis=0).max())
        self.weight = 9.81 * float(model.body_subtreemass[self.root])
        ground = self.data.geom_xpos[np.isin(model.geom_type, TERRAIN_TYPES), 2]
        self.floor_height = float(ground.min()) if ground.size else None

    @property
    def base_qpos(self) -> slice:
        """The position and quaternion of a free base in `qpos`."""
        start = self.model.jnt_qposadr[self.base_joints[0]]
        return slice(start, start + 7)

    def decline(self, kind: str, reason: str) -> None:
        """Record why the template of `kind` does not apply, for a note or an error message."""
        self.decline_reasons[kind] = reason

    def set_pose(self, qpos: Floats) -> None:
        """Set `data` to `qpos` [nq], and compute its position-dependent fields."""
        self.data.qpos[:] = qpos
        mujoco.mj_fwdPosition(self.model, self.data)

    def compute_bounds(self) -> Floats:
        """Return the corners [2, 3] in m of the robot's bounding box, at the last pose set."""
        return compute_tree_bounds(self.model, self.data, self.root)

    def get_joint_names(self, joints: list[int]) -> list[str]:
        """Return the names of the joint indices `joints`."""
        return [self.joint_names[joint] for joint in joints]

    def format_joint_names(self, joints: list[int]) -> str:
        """Return the names of `joints` for a note, abbreviating a long list."""
        names, excess = self.get_joint_names(joints), len(joints) - _MAX_LISTED_JOINTS
        return ", ".join(names[:_MAX_LISTED_JOINTS]) + f" and {excess} more" * (excess > 0)

    def get_speed_limits(self, joints: list[int]) -> Floats:
        """Return the model's speed limits of `joints` in rad/s or m/s, infinite where absent."""
        return get_velocity_limits(self.model)[joints]

    def get_joint_ranges(self, joints: list[int]) -> Floats:
        """Return the lower and upper limits, [2, len(joints)], infinite for an unlimited joint."""
        return get_joint_ranges(self.model, joints).T

    def select_by_joint_type(
        self, joints: list[int], hinge_value: ArrayLike, slide_value: ArrayLike
    ) -> Floats:
        """Return [len(joints)] values: `slide_value` for a slide, otherwise `hinge_value`."""
        return np.where(self.model.jnt_type[joints] == SLIDE, slide_value, hinge_value)

    def get_inertias(self, joints: list[int], others_free: bool = False) -> Floats:
        """Return each joint's effective inertia, with the other joints locked or free."""
        dofs, model = self.model.jnt_dofadr[joints], self.model
        if others_free:
            return np.asarray(1 / np.maximum(model.dof_invweight0[dofs], 1e-9))
        return np.asarray(model.dof_M0[dofs])

    def estimate_torque_limits(self, joints: list[int]) -> Floats:
        """Return each joint's torque limit: the model's, or else an estimate from its load."""
        model, limits = self.model, []
        for joint in joints:
            body = model.jnt_bodyid[joint]
            lever = np.linalg.norm(self.data.subtree_com[body] - self.data.xanchor[joint])
            subtree_load = 2 * 9.81 * model.body_subtreemass[body]
            load = self.weight * self.size * (0.15 if self.is_mobile else 0.1)
            torque = max(load, subtree_load * max(lever, 0.1 * self.size))
            force = max(subtree_load, self.weight * self.is_mobile)
            estimate = force if model.jnt_type[joint] == SLIDE else torque
            minimum = 0 if self.is_mobile else _MIN_TORQUE
            estimate = max(estimate, 20 * self.get_inertias([joint])[0], minimum)
            limits.append(self.get_torque_limit(joint) or estimate)
        return np.array(limits)

    def get_torque_limit(self, joint: int) -> float | None:
        """Return the model's torque limit at `joint`, or None if it has none."""
        model, bounds = self.model, []
        if model.jnt_actfrclimited[joint]:
            bounds.append(np.abs(model.jnt_actfrcrange[joint]).max())
        if (index := self.joint_actuators.get(joint)) is not None:
            gear, law = abs(get_gear(model, index)), classify_actuator(model, index)
            control = model.actuator_ctrladr[index]
            bounds.append(gear * get_force_limit(model, index))
            if is_control_limited(model, index) and law.kind == "effort":
                bounds.append(gear * np.abs(law.gain * model.actuator_ctrlrange[control]).max())
        return float(min(filter(np.isfinite, bounds), default=0)) or None

    def _get_initial_home(self) -> Floats:
        model = self.model
        if self.keyframe is not None:
            home: Floats = model.key_qpos[self.keyframe].copy()
        else:
            home = model.qpos0.copy()
        joints = np.flatnonzero(np.isin(model.jnt_type, [HINGE, SLIDE])).tolist()
        columns, (low, high) = model.jnt_qposadr[joints], self.get_joint_ranges(joints)
        is_outside = (home[columns] < low) | (home[columns] > high)
        if self.keyframe is None:
            home[columns[is_outside]] = (low[is_outside] + high[is_outside]) / 2
        home[columns] = np.clip(home[columns], low, high)
        return home
