"""The contacts, heights and velocities of feet, and the gait clock, as terms read them.

The values come from sensors that are recorded during the physics steps. Terms that name the same
foot share its sensors.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import mujoco
import numpy as np
from msgspec import Meta

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_deploy.core.config_io import convert
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.gait_clock import compute_phases, is_command_nonzero
from safe_agent_sim.common.name_patterns import expand_patterns
from safe_agent_sim.common.schema import Positive
from safe_agent_sim.common.term_types import ParameterValues, TermFunction, broadcast_parameter
from safe_agent_sim.model.soles import compute_sole_center, find_collision_geoms
from safe_agent_sim.physics.collisions import ANY_GEOM, GeomSelector
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms.quantities import (
    list_colliding_parts,
    list_part_selectors,
    request_force_sensor,
)

FootNames = Annotated[list[str], Meta(min_length=1, max_length=64)]
_BODY = mujoco.mjtObj.mjOBJ_BODY


class Feet:
    """Builds functions for the state of the feet `names`, each a geom or a body.

    The values are those of the period's last physics step, and zero before an episode's first step.
    """

    def __init__(self, world: World, names: Sequence[str]) -> None:
        selectors = list_part_selectors(world)
        names = expand_patterns("body or geom", names, selectors, list_colliding_parts(world))
        self._world, self.names = world, names
        if len(set(names)) < len(names):
            raise UserError(f"`feet` must be distinct, got {', '.join(names)}")
        self._selectors = [selectors[name] for name in names]
        self._geoms = [self._find_geoms(selector) for selector in self._selectors]

    def build_forces(self) -> TermFunction:
        """Return a function for each foot's net contact force, [num_envs, feet, 3] in N."""
        addresses = [request_force_sensor(self._world, foot, ANY_GEOM) for foot in self._selectors]
        return self._build_reader(addresses)

    def build_contacts(self) -> TermFunction:
        """Return a function for whether each foot bears a force, as booleans [num_envs, feet]."""
        read_forces = self.build_forces()
        return lambda: np.asarray(read_forces().any(axis=2))

    def build_heights(self) -> TermFunction:
        """Return a function for each sole's height above the ground, [num_envs, feet] in m."""
        addresses, radii = self._request_site_sensors(mujoco.mjtSensor.mjSENS_FRAMEPOS, "position")
        read_positions = self._build_reader(addresses)
        read_ground_heights = self._world.build_ground_height(read_positions)
        time = self._world.physics.get_state_field("time")

        def compute_heights() -> Floats:
            heights = read_positions()[:, :, 2] - radii - read_ground_heights()
            return np.asarray(heights * (time.reshape(-1, 1) > 0))

        return compute_heights

    def build_positions(self, body: str) -> tuple[TermFunction, Floats]:
        """Return a function for the positions [num_envs, feet, 3] in m in the frame of `body`.

        The second value is the positions in the home pose, [feet, 3].
        """
        index = self._world.physics.find("body", body)
        addresses, _ = self._request_site_sensors(
            mujoco.mjtSensor.mjSENS_FRAMEPOS,
            f"position in {body}",
            reftype=mujoco.mjtObj.mjOBJ_XBODY,
            refname=body,
        )
        data, points, _ = self._locate_soles()
        home = (points - data.xpos[index]) @ data.xmat[index].reshape(3, 3)
        return self._build_reader(addresses), home

    def build_squared_speeds(self) -> TermFunction:
        """Return a function for the squared horizontal speeds, [num_envs, feet] in (m/s)²."""
        addresses, _ = self._request_site_sensors(mujoco.mjtSensor.mjSENS_FRAMELINVEL, "velocity")
        read_velocities = self._build_reader(addresses, size=2)
        return lambda: np.square(read_velocities()).sum(axis=2)

    def build_air_times(self) -> TermFunction:
        """Return a function for the seconds since each foot's last contact, [num_envs, feet]."""
        read_contacts = self.build_contacts()
        time = self._world.physics.get_state_field("time").reshape(-1, 1)
        contact_times = self._request_user_data(f"contact times of {self.names}")

        def compute_air_times() -> Floats:
            np.copyto(contact_times, time, where=read_contacts().astype(bool))
            return np.asarray(time - contact_times)

        return compute_air_times

    def _find_geoms(self, selector: GeomSelector) -> Indices:
        model = self._world.physics.model
        index = self._world.physics.find("body" if selector[0] == _BODY else "geom", selector[1])
        body = index if selector[0] == _BODY else model.geom_bodyid[index]
        geoms = find_collision_geoms(model, np.arange(model.nbody) == body)
        geoms = geoms if selector[0] == _BODY else geoms[geoms == index]
        if not geoms.size:
            raise UserError(f"`feet`: {selector[1]!r} has no geom that can collide")
        return geoms

    def _build_reader(self, addresses: list[int], size: int = 3) -> TermFunction:
        samples = self._world.physics.record_sensors(addresses)[:, -1]
        columns = np.add.outer(addresses, np.arange(size))
        return lambda: samples[:, columns]

    def _locate_soles(self) -> tuple[mujoco.MjData, Floats, Floats]:
        """Return the home pose, a point [feet, 3] on each foot, and its height above the sole.

        The point is the center of a spherical foot, or else of the sole.
        """
        model = self._world.physics.model
        data = mujoco.MjData(model)
        data.qpos[:] = self._world.task.robot.home
        mujoco.mj_kinematics(model, data)
        sphere = [int(mujoco.mjtGeom.mjGEOM_SPHERE)]
        radii = np.array(
            [
                model.geom_size[geoms[0], 0] * (model.geom_type[geoms].tolist() == sphere)
                for geoms in self._geoms
            ]
        )
        centers = np.array([compute_sole_center(model, data, geoms) for geoms in self._geoms])
        return data, centers + np.outer(radii, [0, 0, 1]), radii

    def _request_site_sensors(
        self, sensor_type: mujoco.mjtSensor, quantity: str, **attributes: object
    ) -> tuple[list[int], Floats]:
        """Return the sensor address of a site on each foot, and its height above the sole in m."""
        world, (data, points, radii) = self._world, self._locate_soles()
        addresses, body_names = [], world.physics.list_names("body")
        for name, geoms, point in zip(self.names, self._geoms, points, strict=True):
            body, sensor = world.physics.model.geom_bodyid[geoms[0]], f"foot {quantity} of {name}"
            offset = (point - data.xpos[body]) @ data.xmat[body].reshape(3, 3)
            add_site = partial(_add_site, body_names[body], sensor, offset)
            site = {"objtype": mujoco.mjtObj.mjOBJ_SITE, "objname": sensor}
            addresses.append(
                world.request_sensor(sensor, add_site, type=sensor_type, **site, **attributes)
            )
        return addresses, radii

    def _request_user_data(self, name: str) -> Floats:
        """Return a view [num_envs, feet] of `userdata`, which resets clear and checkpoints save."""
        physics, count = self._world.physics, len(self.names)

        def allocate(mj_spec: mujoco.MjSpec) -> None:
            mj_spec.add_numeric(name=name, data=[mj_spec.nuserdata], size=1)
            mj_spec.nuserdata += count

        if mujoco.mj_name2id(physics.model, mujoco.mjtObj.mjOBJ_NUMERIC, name) < 0:
            self._world.requested_modifiers[name] = allocate
            return np.zeros((physics.num_envs, count))
        start = int(physics.model.numeric(name).data[0])
        return physics.get_state_field("userdata")[:, start : start + count]


def _add_site(body: str, name: str, offset: Floats, mj_spec: mujoco.MjSpec) -> None:
    mj_spec.body(body).add_site(name=name, pos=offset, group=5)


class GaitSchedule:
    """Each foot's phase in the cycle of the task's `gait_clock`.

    Attributes:
        frequency: In Hz.
        command: The live values of the goal that gates the clock, [num_envs, size].
    """

    def __init__(self, world: World, feet: Feet, offsets: ParameterValues, duty: float) -> None:
        self._offsets, self._duty = broadcast_parameter(offsets, feet.names, "offsets"), duty
        entries = world.task.config.observations.values()
        clock = next((entry for entry in entries if entry["term"] == "gait_clock"), None)
        if clock is None:
            raise UserError("this term needs an observation of the term gait_clock")
        self.frequency: float = convert(clock["frequency"], Positive)
        self.command = world.goal(clock["goal"]).values
        self._time = world.physics.get_state_field("time").reshape(-1, 1)

    def compute_foot_phases(self) -> Floats:
        """Return [num_envs, feet] phases in cycles, from touchdown; 0 while the command is zero."""
        phases = (compute_phases(self._time, self.frequency) + self._offsets) % 1.0
        return np.asarray(phases * is_command_nonzero(self.command)[:, None])

    def compute_swing_progress(self) -> Floats:
        """Return [num_envs, feet]: from 0 to 1 during a swing, and 0 during a stance."""
        return np.maximum(self.compute_foot_phases() - self._duty, 0) / (1 - self._duty)
