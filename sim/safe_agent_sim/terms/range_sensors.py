"""Observation terms for the robot's surroundings."""

from typing import Annotated

import mujoco
import numpy as np
from msgspec import Meta

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.frames import BODY
from safe_agent_deploy.core.lidar import bin_closeness
from safe_agent_sim.common.schema import Positive
from safe_agent_sim.common.term_types import Observation
from safe_agent_sim.scene.world import World

_OBJECT_DETECTION = "object detection"
_ELEVATION_MAP = "an elevation map"


def range_scan(
    world: World,
    *,
    site: str,
    range: Positive,
    rays: Annotated[int, Meta(ge=1, le=1024)] = 16,
    field_of_view: Annotated[float, Meta(gt=0, le=360)] = 360.0,
) -> Observation:
    """Ray distances [num_envs, rays], in m, in a site's x-y plane, from right to left.

    Args:
        site: Origin of the rays. They ignore the site's own body.
        range: Maximum distance in m, which a ray without a hit returns.
        rays: Number of equal sectors, each with a ray at its center.
        field_of_view: Total angle in degrees, centered on the site's x axis.
    """
    model, index = world.physics.model, world.physics.find("site", site)
    body = world.physics.list_names("body")[model.site_bodyid[index]]
    rotation = np.zeros(9)
    mujoco.mju_quat2Mat(rotation, model.site_quat[index])
    bearings = field_of_view * ((np.arange(rays) + 0.5) / rays - 0.5)

    def add_ray(bearing: float) -> int:
        name, angle = f"ray {bearing!r} from {site}", np.radians(bearing)
        direction, quat = rotation.reshape(3, 3) @ [np.cos(angle), np.sin(angle), 0], np.zeros(4)
        mujoco.mju_quatZ2Vec(quat, direction)
        site_attributes = {"name": name, "pos": model.site_pos[index], "quat": quat, "group": 5}
        return world.request_sensor(
            name,
            lambda mj_spec: mj_spec.body(body).add_site(**site_attributes),
            type=mujoco.mjtSensor.mjSENS_RANGEFINDER,
            objtype=mujoco.mjtObj.mjOBJ_SITE,
            objname=name,
            intprm=[1, 0, 0],
        )

    columns = np.array([add_ray(bearing) for bearing in bearings.tolist()])
    data = world.physics.read_sensors(columns)

    def read() -> Floats:
        distances = data.take(columns, axis=1)
        return np.where(distances < 0, range, np.minimum(distances, range))

    labels = [f"{bearing:+.6g}" for bearing in bearings]
    return Observation(read, labels, "m, by degrees", frame=f"site {site}", max_range=range)


def height_scan(
    world: World,
    *,
    body: str,
    rows: Annotated[int, Meta(ge=1, le=32)] = 5,
    columns: Annotated[int, Meta(ge=1, le=32)] = 3,
    spacing: Annotated[float, Meta(ge=0.001, le=100)] = 0.2,
    forward: Annotated[float, Meta(ge=-100, le=100)] = 0.0,
) -> Observation:
    """The ground's z minus that of `body` on a horizontal grid, [num_envs, rows · columns] in m.

    The grid turns with the body's heading. Rows run from back to front, and each from right to
    left. A label is a point's forward and leftward distance from the body, in m.

    Args:
        body: The body whose x axis gives the heading.
        rows: Number of points along the heading.
        columns: Number of points across it.
        spacing: Distance between adjacent points, in m.
        forward: Distance from the body to the grid's center, in m.
    """
    origin, x_axis = world.get_body_position(body), world.rotation(body)[:, :2, 0]
    cells = np.indices((rows, columns)).reshape(2, -1).T - [(rows - 1) / 2, (columns - 1) / 2]
    grid = (spacing * cells + [forward, 0]).round(6) + 0.0
    turned_grid = grid[:, ::-1] * [-1, 1]

    def read() -> Floats:
        headings = np.arctan2(x_axis[:, 1], x_axis[:, 0])[:, None, None]
        points = origin[:, None, :2] + np.cos(headings) * grid + np.sin(headings) * turned_grid
        return world.ground.compute_heights(points) - origin[:, 2:]

    labels = [f"x{x:+g}y{y:+g}" for x, y in grid.tolist()]
    return Observation(read, labels, "m", _ELEVATION_MAP)


def object_position(world: World, *, body: str, objects: str) -> Observation:
    """The center of the nearest of `objects` in the frame of `body`, [num_envs, 2], in m."""
    origin, discs = world.get_body_xy(body), world.arena.get_discs(objects)
    rotation, env_indices = world.rotation(body)[:, :2, :2], np.arange(world.physics.num_envs)

    def read() -> Floats:
        offset = discs.centers[env_indices, discs.compute_distances(origin).argmin(axis=1)] - origin
        return np.asarray(np.einsum("ri,rij->rj", offset, rotation))

    return Observation(read, ["x", "y"], "m", "localisation", frame=f"{BODY} {body}")


def lidar(
    world: World,
    *,
    body: str,
    objects: str,
    range: Positive,
    bins: Annotated[int, Meta(ge=3, le=1024)] = 16,
) -> Observation:
    """Closeness, 1 − distance/range, of object centers by bearing: [num_envs, bins] in [0, 1].

    An object has its full value in its own bin and is interpolated between the two adjacent bins,
    so the output is continuous in the bearing. Each bin takes the maximum over objects.

    Args:
        body: Origin of the scan. Bearings are counterclockwise from its x axis.
        objects: Name of an arena object.
        range: Distance in m at which closeness is 0.
        bins: Number of equal sectors.
    """
    origin, centers = world.get_body_xy(body), world.arena.get_discs(objects).centers
    rotation = world.physics.derived("xmat")[:, world.physics.find("body", body)]

    def read() -> Floats:
        dx, dy = centers[..., 0] - origin[:, :1], centers[..., 1] - origin[:, 1:]
        forward = dx * rotation[:, 0:1] + dy * rotation[:, 3:4]
        left = dx * rotation[:, 1:2] + dy * rotation[:, 4:5]
        closeness = np.maximum(1 - np.sqrt(dx * dx + dy * dy) / range, 0)
        return bin_closeness(closeness, np.arctan2(left, forward), bins)

    labels = [str(index) for index in np.arange(bins)]
    frame = f"{BODY} {body}"
    return Observation(
        read, labels, "closeness, 0 to 1", _OBJECT_DETECTION, frame=frame, max_range=range
    )
