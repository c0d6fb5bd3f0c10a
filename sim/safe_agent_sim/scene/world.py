"""The context that terms are built on: physics, arena, goals, and shared kinematic quantities."""

from collections.abc import Sequence
from typing import Any, ClassVar

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_deploy.core.errors import UserError, make_unknown_name_error
from safe_agent_sim.common.stateful import State, Stateful
from safe_agent_sim.common.term_types import Breach, TermFunction
from safe_agent_sim.model import naming
from safe_agent_sim.model.builder import SpecModifier
from safe_agent_sim.model.kinematic_tree import find_base_joints
from safe_agent_sim.model.task import Task
from safe_agent_sim.physics.cpu_backend import Physics
from safe_agent_sim.scene.arena import Arena
from safe_agent_sim.scene.goals import Goal, GoalManager, Zone
from safe_agent_sim.scene.ground import Ground
from safe_agent_sim.scene.randomization import DynamicsRandomizer
from safe_agent_sim.scene.terrain import Terrain


class World(Stateful):
    """The state of `num_envs` envs, as terms see it.

    A *live* array is a view that always holds the current values: get it once when the term is
    built, and read it on each step.
    """

    STATE_KEYS: ClassVar = {
        "rng": "rng",
        "dynamics": "dynamics",
        "physics": "physics",
        "arena": "arena",
        "goals": "goals",
    }

    def __init__(
        self, task: Task, model: mujoco.MjModel, num_envs: int, seed: int, threads: int
    ) -> None:
        self.task = task
        self.rng = np.random.default_rng(seed)
        self.physics = Physics(task, model, num_envs, threads)
        self.arena = Arena(task.config.arena, self.physics, self.rng)
        self.goals = GoalManager(task.config, num_envs, self.rng)
        self.dynamics = DynamicsRandomizer(task, self.physics, self.rng)
        self.terrain = Terrain(task, self.physics, self.rng) if task.config.terrain else None
        self.ground = self.terrain or Ground(self.physics)
        self.requested_modifiers = self.physics.requested_modifiers
        """Additions that terms need and the model lacks. `TermManager` rebuilds with them."""

    def state_dict(self) -> State:
        state = super().state_dict()
        return state | {"terrain": self.terrain.state_dict()} if self.terrain else state

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        if self.terrain:
            self.terrain.load_state_dict(state["terrain"])

    def goal(self, name: str, size: int | None = None) -> Goal:
        """Return the goal `name`. If `size` is given, the goal must have that many values."""
        goal = naming.get_by_name("goal", self.goals.by_name, name)
        if size and len(goal.labels) != size:
            raise UserError(f"the goal {name!r} needs {size} values, and has {len(goal.labels)}")
        return goal

    def zone(self, name: str) -> Zone:
        """Return the zone `name`."""
        return naming.get_by_name("zone", self.goals.zones, name)

    def find_scalar_joints(self, names: Sequence[str] | None) -> Indices:
        """Return the IDs of the hinge and slide joints `names`.

        The default is the actuated joints, or all scalar joints if no actuator has a joint.
        """
        physics = self.physics
        is_scalar = np.isin(physics.model.jnt_type, [naming.HINGE, naming.SLIDE])
        names = naming.expand_scalar_joints(
            physics.model, names or self._get_actuated_joint_names()
        )
        joints = physics.find_joints(names) if names else np.flatnonzero(is_scalar).tolist()
        if not joints or not is_scalar[joints].all():
            raise UserError("this term needs hinge or slide joints")
        return np.array(joints, np.intp)

    def get_joint_names(self, joints: Indices) -> list[str]:
        """Return the names of the joints with the IDs `joints`."""
        names = self.physics.list_names("joint")
        return [names[joint] for joint in joints]

    def find_base_joints(self) -> list[int]:
        """Return the IDs of the unactuated joints that move the robot's base."""
        actuated = self.physics.find_joints(self._get_actuated_joint_names())
        return find_base_joints(self.physics.model, actuated)

    def joint_position(self, joint: str) -> Floats:
        """Return a live position [num_envs], in rad or m.

        The name of a free joint selects its x; a label such as `root.z` selects another value.
        """
        physics = self.physics
        columns = naming.get_qpos_columns(physics.model, physics.find_joints(None))
        columns |= dict(zip(physics.list_names("joint"), physics.model.jnt_qposadr, strict=True))
        return physics.qpos[:, naming.get_by_name("joint", columns, joint)]

    def rate(self, live: Floats) -> TermFunction:
        """Return a function for the change of the array `live` over the last step, per second."""
        previous = self.physics.track_previous(live)
        return lambda: (live - previous) / self.physics.period

    def point(self, name: str) -> Floats:
        """Return the live position [num_envs, 3], in m, of the site, or else the body, `name`."""
        sites, bodies = self.physics.list_names("site"), self.physics.list_names("body")
        if name in sites:
            return self.physics.derived("site_xpos")[:, sites.index(name)]
        if name in bodies:
            return self.get_body_position(name)
        raise make_unknown_name_error("site or body", name, sites + bodies[1:])

    def get_center_of_mass(self, body: str) -> Floats:
        """Return the live center of mass [num_envs, 3], in m, of the subtree of `body`."""
        return self.physics.derived("subtree_com")[:, self.physics.find("body", body)]

    def get_body_position(self, body: str) -> Floats:
        """Return the live position [num_envs, 3] of the origin of `body`, in m."""
        index = self.physics.find("body", body)
        if free_body := self.physics.find_free_body(index):
            return free_body.position
        return self.physics.derived("xpos")[:, index]

    def get_body_xy(self, body: str) -> Floats:
        """Return the live horizontal position [num_envs, 2] of `body`, in m."""
        return self.get_body_position(body)[:, :2]

    def rotation(self, body: str) -> Floats:
        """Return the live rotation matrix [num_envs, 3, 3]; its columns are the body's axes."""
        index = self.physics.find("body", body)
        if free_body := self.physics.find_free_body(index):
            return free_body.rotation
        return self.physics.derived("xmat").reshape(self.physics.num_envs, -1, 3, 3)[:, index]

    def to_body_frame(self, body: str, vectors: TermFunction) -> TermFunction:
        """Return a function for world-frame `vectors` [num_envs, 3] in the frame of `body`."""
        rotation = self.rotation(body)
        return lambda: np.einsum("ri,rij->rj", vectors(), rotation)

    def build_inside_indicator(self, body: str, objects: str, margin: float = 0.0) -> TermFunction:
        """Return an indicator that the origin of `body` is within `margin` m of an object."""
        position, discs = self.get_body_xy(body), self.arena.get_discs(objects)
        return Breach(lambda: discs.radius + margin - discs.compute_distances(position).min(axis=1))

    def build_ground_height(self, points: Floats | TermFunction) -> TermFunction:
        """Return a function for the z of the ground, [num_envs, ...] in m, under `points`.

        `points` is a live array [num_envs, ..., 2 or 3], or a function that returns such an array.
        """
        return lambda: self.ground.compute_heights(points() if callable(points) else points)

    def build_level_height(self, point: Floats) -> TermFunction:
        """Return a function for the z [num_envs] of the live `point`, less the terrain's rise."""
        if not (terrain := self.terrain):
            return lambda: point[:, 2]
        return lambda: point[:, 2] - terrain.compute_heights(point) + terrain.level

    def build_up_vector(self, body: str) -> TermFunction:
        """Return a function for the normal [num_envs, 3] of the slope, in the frame of `body`."""
        if terrain := self.terrain:
            return self.to_body_frame(body, lambda: terrain.normals)
        vertical = self.rotation(body)[:, 2]
        return lambda: vertical

    def build_angular_velocity(self, body: str) -> TermFunction:
        """Return a function for the world-frame angular velocity [num_envs, 3], in rad/s."""
        index = self.physics.find("body", body)
        if free_body := self.physics.find_free_body(index):
            return lambda: free_body.angular_velocity
        angular_velocity = self.physics.derived("cvel")[:, index, :3]
        return lambda: angular_velocity

    def build_linear_velocity(self, body: str) -> TermFunction:
        """Return a function for the world-frame velocity [num_envs, 3] of the origin, in m/s."""
        physics, index = self.physics, self.physics.find("body", body)
        if free_body := physics.find_free_body(index):
            return free_body.linear_velocity.copy
        origin, twist = physics.derived("xpos")[:, index], physics.derived("cvel")[:, index]
        # cvel is taken at the center of mass of the body's kinematic tree.
        center = physics.derived("subtree_com")[:, physics.model.body_rootid[index]]
        next_axes, previous_axes = [1, 2, 0], [2, 0, 1]

        def read() -> Floats:
            offset = origin - center
            return (
                twist[:, 3:]
                + twist[:, next_axes] * offset[:, previous_axes]
                - twist[:, previous_axes] * offset[:, next_axes]
            )

        return read

    def request_sensor(
        self, name: str, add_site: SpecModifier | None = None, **attributes: Any
    ) -> int:
        """Return the first `sensordata` column of the sensor `name`.

        If the model lacks the sensor, request it and return the placeholder 0.

        Args:
            name: Name of the sensor.
            add_site: Adds the site that the sensor refers to.
            attributes: Keyword arguments of `MjSpec.add_sensor`.
        """

        def add_sensor(mj_spec: mujoco.MjSpec) -> None:
            if add_site:
                add_site(mj_spec)
            mj_spec.add_sensor(name=name, **attributes)

        model = self.physics.model
        if (index := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_SENSOR, name)) >= 0:
            return int(model.sensor_adr[index])
        self.requested_modifiers[name] = add_sensor
        return 0

    def _get_actuated_joint_names(self) -> list[str]:
        actuators = self.task.robot.actuators.values()
        return [*dict.fromkeys(actuator.joint for actuator in actuators if actuator.joint)]
