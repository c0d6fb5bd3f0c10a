"""The position servos of an arm's task, with the speeds and torques that they allow."""

from itertools import groupby
from typing import NamedTuple

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.model.actuators import is_unit_position_servo
from safe_agent_sim.model.control_laws import classify_actuator, is_control_limited
from safe_agent_sim.templates.actuation import SERVO_FREQUENCY
from safe_agent_sim.templates.kinematics import ArmChain
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.yaml_writer import Commented, mark_check, round_fixed, round_sig

_POSE_COUNT = 60
_TORQUE_FRACTION, _SPEED_FRACTION = 0.8, 0.6
"""The fractions of a joint's rated torque and speed that the task allows."""
_MASS_ERROR = 0.2
"""The fraction of the gravity load that compensation misses, under `randomise.mass`."""
_HINGE_SPEED = 1.0
"""The highest rate limit, in rad/s."""
_TOOL_SPEED_FACTOR = 0.9
"""At its rate limit, one joint alone moves the tool at up to this fraction of its speed limit."""
_PEAK_FACTOR = 1.5
"""The peak torque of the worst command sequence over that of one step, with `randomise.gains`."""
_MIN_SPEED_FRACTION, _SATURATED_SPEED_FRACTION = 0.25, 0.7
"""Of the nominal speed: a servo that saturates below the first gets the second."""
_PERIOD, _SHORT_PERIOD = 0.05, 0.02
_MIN_DAMPING_RATIO = 0.15
"""Below it, a servo oscillates when its commands follow a delayed position measurement."""
_RANGE_COMMENT = "The commands that the goals need. Widen them if you move the goals."
_STEP_COMMENT = "A command's maximum offset from the measured position."


class ArmServos:
    """The model's position servo for each joint of `chain` that has one, or else an added one.

    Every array has one value per joint. Units are for hinges; slides use m and N.

    Args:
        analysis: The model.
        chain: The arm.
        poses: Poses [N, J] that span the workspace, which determine the loads and inertias.
        tool_speed: The tool's speed limit, in m/s.

    Attributes:
        names: The actuators' names.
        kp: The stiffness, in N·m/rad.
        torque_limits: The model's limits in N·m, or estimates.
    """

    def __init__(
        self, analysis: ModelAnalysis, chain: ArmChain, poses: Floats, tool_speed: float
    ) -> None:
        self._analysis, self._joints, model = analysis, chain.joints, analysis.model
        joints, dofs = chain.joints, model.jnt_dofadr[chain.joints]
        self._ranges = _compute_command_ranges(analysis, chain, poses)
        loads = chain.compute_gravity_loads(poses)
        self._loads = loads.max(axis=0)
        inertias = _compute_peak_inertias(analysis, chain, poses[:_POSE_COUNT])
        self._friction = model.dof_frictionloss[dofs]
        self._passive_damping = model.dof_damping[dofs]
        self._static_torques = (1 + _MASS_ERROR) * np.quantile(loads, 0.8, axis=0) + self._friction
        levers = np.linalg.norm(chain.compute_kinematics(poses)[1], axis=1).max(axis=0)
        self._nominal_speeds = np.min(
            [
                analysis.select_by_joint_type(joints, _HINGE_SPEED, np.inf),
                _SPEED_FRACTION * analysis.get_speed_limits(joints),
                _TOOL_SPEED_FACTOR * tool_speed / np.maximum(levers, 1e-6),
            ],
            axis=0,
        )
        self._is_rated = np.array([analysis.get_torque_limit(joint) for joint in joints], bool)
        estimates = np.maximum(2.5 * self._loads + 3 * self._friction, 20 * inertias)
        limits = analysis.estimate_torque_limits(joints)
        self.torque_limits = np.where(self._is_rated, limits, np.maximum(limits, estimates))

        # An added servo lags its command by 2 / SERVO_FREQUENCY, and is at least critically damped.
        errors = analysis.select_by_joint_type(joints, 0.5, 0.15 * chain.length)
        stiffness = np.maximum(inertias * SERVO_FREQUENCY**2, self.torque_limits / errors)
        margins = np.maximum(
            _TORQUE_FRACTION * self.torque_limits - self._static_torques, 0.1 * self.torque_limits
        )
        self.kp = np.minimum(stiffness, margins / (_PEAK_FACTOR * self._nominal_speeds * _PERIOD))
        self._kd = 2 * self.kp / SERVO_FREQUENCY
        self._actuators = [self._select_servo(index, inertias[index]) for index in range(len(dofs))]
        is_added = np.array([actuator is None for actuator in self._actuators])
        critical_damping = 2 * np.sqrt(self.kp * inertias) - self._passive_damping
        self._kd = np.where(is_added, np.maximum(self._kd, critical_damping), self._kd)
        self.names = [
            analysis.joint_names[joint] if index is None else analysis.actuator_names[index]
            for joint, index in zip(joints, self._actuators, strict=True)
        ]

    def select_period(self) -> float:
        """Return the control period in s: shorter if that lets a stiff servo move much faster."""
        slow, fast = (self._compute_speed_fractions(item)[:3] for item in (_PERIOD, _SHORT_PERIOD))
        return _SHORT_PERIOD if ((slow < 0.4) & (fast >= _MIN_SPEED_FRACTION)).any() else _PERIOD

    def compute_limits(self, period: float) -> "ServoLimits":
        """Return the limits for the control `period` in s."""
        fractions = self._compute_speed_fractions(period)
        is_saturated = fractions < _MIN_SPEED_FRACTION
        speeds = self._nominal_speeds * np.where(is_saturated, _SATURATED_SPEED_FRACTION, fractions)
        lags = (self._kd + self._passive_damping) / self.kp + period
        steps = speeds * lags + (_MASS_ERROR * self._loads + self._friction) / self.kp
        torques = _TORQUE_FRACTION * self.torque_limits
        required_torques = self._static_torques + self._compute_dynamic_torques(period)
        torques = np.where(self._is_rated, torques, np.maximum(torques, required_torques))
        return ServoLimits(speeds, steps, torques, is_saturated)

    def build_actions(self, limits: "ServoLimits") -> Document:
        """Return the `actions` section, in joint order, and add notes on the servos' origin."""
        actions: Document = {}
        is_added = np.array([actuator is None for actuator in self._actuators])
        for has_added_servos, group in groupby(range(len(is_added)), is_added.__getitem__):
            rows = list(group)
            entry: Document = {"term": "actuators", "names": [self.names[row] for row in rows]}
            if has_added_servos:
                entry = self._build_added_servos(rows)
            ranges = {self.names[row]: self._get_command_range(row) for row in rows}
            actions[f"servos_{len(actions) + 1}" if actions else "servos"] = entry | {
                "range": Commented(ranges, _RANGE_COMMENT),
                "step": Commented(round_sig(limits.steps[rows]), _STEP_COMMENT),
            }
        for mask, message in [
            (is_added, "added position servos, which replace any actuators, to"),
            (~self._is_rated, "estimated the torque limit, which the model lacks, of"),
            (self._loads > self.torque_limits, "gravity exceeds the model's torque limit of"),
            (limits.is_saturated, "the torque constraint leaves out servos that must saturate:"),
        ]:
            if names := self._analysis.get_joint_names(np.array(self._joints)[mask].tolist()):
                self._analysis.notes.append(f"{message} {', '.join(names)}")
        return actions

    def _compute_dynamic_torques(self, period: float) -> Floats:
        """Return the torque peak under any commands that change at up to the nominal speed."""
        return np.asarray(
            (_PEAK_FACTOR * self.kp * period + self._passive_damping) * self._nominal_speeds
        )

    def _compute_speed_fractions(self, period: float) -> Floats:
        """Return the fraction of the nominal speed at which the torque stays within the rating."""
        margins = _TORQUE_FRACTION * self.torque_limits - self._static_torques
        fractions = np.minimum(margins / self._compute_dynamic_torques(period), 1)
        return np.asarray(np.where(self._is_rated, fractions, 1))

    def _select_servo(self, row: int, inertia: float) -> int | None:
        """Adopt the gains of the model's servo on joint `row`. Return it if it is usable as is."""
        analysis, model, joint = self._analysis, self._analysis.model, self._joints[row]
        actuator = analysis.joint_actuators.get(joint)
        if actuator is None or not is_unit_position_servo(model, actuator):
            return None
        kp = self.kp[row] = abs(classify_actuator(model, actuator).gain)
        is_affine = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE
        if not is_affine:
            return actuator
        kd = self._kd[row] = -model.actuator_biasprm[actuator, 2]
        if kd + self._passive_damping[row] >= 2 * _MIN_DAMPING_RATIO * np.sqrt(kp * inertia):
            return actuator
        name = analysis.actuator_names[actuator]
        analysis.notes.append(f"the servo {name} is underdamped; kept its kp, and raised its kd")
        return None

    def _get_command_range(self, row: int) -> list[float]:
        """Return the range that the goals need, within the servo's own and rounded inward."""
        model, actuator, bounds = self._analysis.model, self._actuators[row], self._ranges[:, row]
        if actuator is not None and is_control_limited(model, actuator):
            bounds = np.clip(bounds, *model.actuator_ctrlrange[model.actuator_ctrladr[actuator]])
        return list(round_fixed(bounds + np.array([5e-4, -5e-4])))

    def _build_added_servos(self, rows: list[int]) -> Document:
        analysis, joints = self._analysis, [self._joints[row] for row in rows]
        origin = "from the model" if self._is_rated[rows].all() else "estimated"
        return {
            "term": "position",
            "joints": analysis.get_joint_names(joints),
            "kp": mark_check(round_sig(self.kp[rows]), "the gains of the real robot's servos"),
            "kd": round_sig(self._kd[rows]),
            "max_torque": mark_check(round_sig(self.torque_limits[rows], digits=3), origin),
        }


class ServoLimits(NamedTuple):
    """The limits of each servo, [J]."""

    speeds: Floats
    """The rate limit of the command in rad/s, which keeps the torque near or below `torques`."""
    steps: Floats
    """The command's offset from the measured position that sustains `speeds`, in rad."""
    torques: Floats
    """The thresholds of the torque constraint, in N·m."""
    is_saturated: Mask
    """Whether the servo exceeds its threshold at any useful speed, by its stiffness or its load."""


def compute_max_loads(analysis: ModelAnalysis, joints: list[int]) -> Floats:
    """Return the gravity loads in N·m that leave `joints` some torque to move; inf if unrated."""
    limits = np.array([analysis.get_torque_limit(joint) or np.inf for joint in joints])
    return np.asarray((_TORQUE_FRACTION - 0.1) * limits / (1 + _MASS_ERROR))


def _compute_command_ranges(analysis: ModelAnalysis, chain: ArmChain, poses: Floats) -> Floats:
    """Return bounds [2, J] that cover `poses` and the home pose's surroundings, with a margin.

    They keep the policy from winding a joint up or flipping the elbow, where it would collide.
    """
    margins = analysis.select_by_joint_type(chain.joints, 0.15, 0.03 * chain.length)
    covered = np.vstack([poses, chain.home - 2 * margins, chain.home + 2 * margins])
    bounds = np.array([covered.min(axis=0) - margins, covered.max(axis=0) + margins])
    slack = 0.015 * (chain.high - chain.low)
    return np.asarray(np.clip(bounds, chain.low - slack, chain.high + slack))


def _compute_peak_inertias(analysis: ModelAnalysis, chain: ArmChain, poses: Floats) -> Floats:
    """Return each joint's maximum inertia over `poses`, with the other joints locked."""
    model, data, inertias = analysis.model, analysis.data, []
    dofs = model.jnt_dofadr[chain.joints]
    diagonal = model.M_rowadr[dofs] + model.M_rownnz[dofs] - 1
    for pose in poses:
        data.qpos[chain.columns] = pose
        mujoco.mj_fwdPosition(model, data)
        inertias.append(data.M[diagonal])
    analysis.set_pose(analysis.home)
    return np.asarray(np.max(inertias, axis=0))
