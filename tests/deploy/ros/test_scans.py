"""LaserScan geometry and timing, on stub messages."""

import math
from types import SimpleNamespace as Message

import mujoco
import numpy as np
import pytest
from msgspec.structs import replace

from safe_agent_deploy import UserError
from safe_agent_deploy.core.spec import Channel, Timing
from safe_agent_deploy.ros.mapping import load_map
from safe_agent_deploy.ros.readers import create_reader
from safe_agent_deploy.ros.schema import ChannelEntry
from safe_agent_deploy.ros.sensors import SensorBuffer
from safe_agent_sim.tasks.env_factory import load_env_factory

RANGES = ChannelEntry("/scan", "LaserScan", "ranges")
CLOSENESS = ChannelEntry("/scan", "LaserScan", "closeness")
LIDAR = Channel("lidar", ("0", "1", "2", "3"), "closeness, 0 to 1", max_range=4)
MAP = """version: 1
channels:
  scan: {topic: /scan, type: LaserScan, field: ranges}
command: {topic: /cmd_vel, type: Twist, names: {forward: linear.x, turn: angular.z}}
"""
SCANNERS = [(-180, 1, 360), (0, 1, 360), (180, -1, 360), (720.5, -0.25, 1440), (-135, 0.25, 1081)]
"""The first angle and the increment in degrees, and the number of rays."""


@pytest.fixture(scope="module")
def rover():
    return load_env_factory("rover-goal")


@pytest.fixture
def read_ranges(rover):
    return create_reader(RANGES, rover.spec.channels[0])


@pytest.fixture
def create_sensors(rover, tmp_path):
    def create(text=MAP, **changes):
        (tmp_path / "map.yaml").write_text(text)
        spec = replace(rover.spec, channels=rover.spec.channels[:1], **changes)
        return SensorBuffer(load_map(tmp_path / "map.yaml", spec, {}))

    return create


def create_scan(ranges, start=-180, increment=1, stamp=0.0, **fields):
    defaults = {"range_min": 0.1, "range_max": 12.0, "scan_time": 0.0, "time_increment": 0.0}
    return Message(
        header=Message(stamp=Message(sec=int(stamp), nanosec=round(stamp % 1 * 1e9))),
        angle_min=float(np.float32(math.radians(start))),
        angle_increment=float(np.float32(math.radians(increment))),
        ranges=np.array(ranges, np.float32),
        **defaults | fields,
    )


@pytest.mark.parametrize(("start", "increment", "ray_count"), SCANNERS)
def test_single_ray_obstacle_reads_in_its_sector(read_ranges, start, increment, ray_count):
    sector_width = 240 / 18
    bearings = -120 + sector_width * (np.arange(18) + 0.5)
    for index in range(0, ray_count, ray_count // 360):
        ranges = np.full(ray_count, np.inf)
        ranges[index] = 0.5
        angle = (start + increment * index + 180) % 360 - 180
        expected = np.where(np.abs(bearings - angle) <= sector_width / 2 + 1e-9, 0.5, 1.5)
        np.testing.assert_array_equal(read_ranges(create_scan(ranges, start, increment)), expected)


def test_resampled_scan_agrees_with_the_simulator(rover, read_ranges):
    env = rover.create_env(4)
    env.reset()
    physics, geom_id = env.world.physics, np.zeros(1, np.int32)
    model, site = physics.model, physics.find("site", "scanner")
    expected = env.terms.observations["scan"].read()
    assert (expected < 1.5).any()
    for env_index in range(4):
        data = physics.copy_data(env_index, mujoco.MjData(model))
        mujoco.mj_kinematics(model, data)
        ranges = []
        # Clockwise from the rear, with a ray on each of the task's bearings.
        for angle in np.radians(180 - np.arange(1080) / 3):
            direction = data.site_xmat[site].reshape(3, 3) @ [np.cos(angle), np.sin(angle), 0]
            origin, body = data.site_xpos[site], model.site_bodyid[site]
            distance = mujoco.mj_ray(model, data, origin, direction, None, 1, body, geom_id)
            ranges.append(distance if 0 <= distance <= 12 else np.inf)
        assert (read_ranges(create_scan(ranges, 180, -1 / 3)) <= expected[env_index] + 1e-4).all()
        at_bearings = create_scan(ranges[::40], 180, -40 / 3)
        np.testing.assert_allclose(read_ranges(at_bearings), expected[env_index], atol=1e-4)


def test_sector_crosses_the_wrap_around():
    read = create_reader(RANGES, Channel("scan", ("-120", "+0", "+120"), "m", max_range=5))
    assert read(create_scan([1, *[9] * 358, 2], 0)).tolist() == [5, 1, 5]
    assert read(create_scan([1, *[9] * 359], -180)).tolist() == [1, 5, 1]


def test_coarse_scan_gives_each_bearing_its_nearest_ray():
    read = create_reader(RANGES, Channel("scan", ("-50", "-30", "-10", "+10", "+30", "+50"), "m"))
    assert read(create_scan([1, 2, 3], -90, 90)).tolist() == [1, 2, 2, 2, 2, 3]


@pytest.mark.parametrize(
    ("value", "range_max", "distance"),
    [(-math.inf, 12, 0), (math.inf, 12, 12), (math.inf, 1, 1), (12, 12, 12), (0.5, 12, 0.5)],
)
def test_valid_rays_follow_rep_117(read_ranges, value, range_max, distance):
    scan = create_scan([value] * 360, range_max=range_max)
    np.testing.assert_allclose(read_ranges(scan), min(distance, 1.5))
    np.testing.assert_allclose(create_reader(CLOSENESS, LIDAR)(scan), max(1 - distance / 4, 0))


@pytest.mark.parametrize("value", [math.nan, 0, 0.05, -1, 12.5, 65.535])
def test_invalid_rays_are_discarded_and_never_read_as_free(read_ranges, value):
    np.testing.assert_array_equal(read_ranges(create_scan([value, 1] * 180)), 1)
    invalid_sector_scan = create_scan([math.inf] * 180 + [value] * 91 + [math.inf] * 89)
    with pytest.raises(UserError, match=r"no valid ray is near the bearing \+6.667°"):
        read_ranges(invalid_sector_scan)
    with pytest.raises(UserError, match="no valid ray falls in bin 0"):
        create_reader(CLOSENESS, LIDAR)(invalid_sector_scan)


@pytest.mark.parametrize(
    ("scan", "expected"),
    [
        (create_scan([1] * 181, -90), "does not cover the bearing -113.3°"),
        (create_scan([]), "does not cover"),
        (create_scan([1] * 360, increment=0), "does not cover"),
        (create_scan([1] * 360, increment=math.degrees(1)), "expected radians"),
        (create_scan([1] * 360, increment=math.nan), "angle_increment nan"),
        (create_scan([1] * 360, start=math.inf), "angle_min inf"),
    ],
)
def test_scan_with_unusable_angles_is_rejected(read_ranges, scan, expected):
    with pytest.raises(UserError, match=expected):
        read_ranges(scan)


def test_map_entry_must_match_the_channel(rover):
    with pytest.raises(UserError, match="holds ranges, not closeness"):
        create_reader(CLOSENESS, rover.spec.channels[0])
    with pytest.raises(UserError, match="holds closeness, not ranges"):
        create_reader(RANGES, LIDAR)
    with pytest.raises(UserError, match="range: 3 is not the task's, 4"):
        create_reader(replace(CLOSENESS, range=3), LIDAR)


@pytest.mark.parametrize("stamps", ["true", "false"])
@pytest.mark.parametrize("max_age", [0.2, 0.04])
@pytest.mark.parametrize(
    "fields", [("scan_time", "time_increment"), ("time_increment",), ("scan_time",), ()]
)
def test_scan_is_fresh_until_the_next_is_overdue(create_sensors, stamps, max_age, fields):
    sensors = create_sensors(f"{MAP}stamps: {stamps}", timing=Timing(max_age, 0.5, 3))
    period, latency, clock_offset = 1 / 5.5, 0.02, 1000
    timing = {"scan_time": period, "time_increment": period / 360}
    for index in range(1, 12):
        stamp, arrival = clock_offset + (index - 1) * period, index * period + latency
        scan = create_scan([1] * 360, stamp=stamp, **{name: timing[name] for name in fields})
        sensors.receive("/scan", scan, arrival)
        # Without timing fields, the period is known from the second scan on.
        for now in np.linspace(arrival, arrival + period, 10) if fields or index > 1 else []:
            readings = sensors.read(now, clock_offset + now)
            assert not readings.problems and 0 <= readings.age <= max_age
    now = arrival + period + max_age + 0.001
    readings = sensors.read(now, clock_offset + now)
    assert np.isnan(readings.channels["scan"]).all() and "/scan: stale" in readings.problems[0]


@pytest.mark.parametrize("value", [180, math.inf, math.nan, -1])
def test_wrong_timing_fields_cannot_mask_failed_scanner(create_sensors, value):
    sensors = create_sensors()
    sensors.receive("/scan", create_scan([1] * 360, scan_time=value, time_increment=value), 0)
    assert not sensors.read(0.2, 1000).problems
    assert sensors.read(0.451, 1000).problems


@pytest.mark.parametrize("stamp_offset", [-0.6, 0.21])
def test_delayed_or_future_scan_is_stale(create_sensors, stamp_offset):
    sensors = create_sensors()
    sensors.receive("/scan", create_scan([1] * 360, stamp=1000 + stamp_offset, scan_time=0.18), 0)
    assert "check clock sync" in sensors.read(0, 1000).problems[0]
