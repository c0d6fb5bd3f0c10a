"""Each channel's coordinate frame, and its conversion from ROS messages, against MuJoCo."""

from pathlib import Path
from types import SimpleNamespace as Message

import mujoco
import numpy as np
import pytest
from msgspec.structs import replace

from safe_agent_deploy import UserError
from safe_agent_deploy.bundle.loader import find_spec_difference
from safe_agent_deploy.core.frames import complete_channel, parse_frames
from safe_agent_deploy.core.spec import Channel
from safe_agent_deploy.ros.mapping import load_map
from safe_agent_deploy.ros.readers import create_reader
from safe_agent_deploy.ros.schema import ChannelEntry
from safe_agent_sim.checks.task_check import check_env_factory
from safe_agent_sim.model.task import list_builtin_tasks
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import run_command

RELEASED = Path(__file__).parents[2] / "data" / "v1"
MODEL = """<mujoco>
  <worldbody>
    <body name="base" pos="0 0 1">
      <freejoint name="root"/><geom size="0.1"/><site name="imu"/>
      <body name="arm" pos="0.3 0 0"><joint name="hinge"/><geom size="0.05"/></body>
    </body>
  </worldbody>
  <actuator><motor name="motor" joint="hinge" ctrlrange="-1 1"/></actuator>
  <sensor>
    <velocimeter name="velocimeter" site="imu"/>
    <framelinvel name="world_velocity" objtype="site" objname="imu"/>
    <frameangvel name="world_spin" objtype="site" objname="imu"/>
    <framepos name="offset" objtype="xbody" objname="arm" reftype="xbody" refname="base"/>
    <jointpos name="encoder" joint="hinge"/>
  </sensor>
</mujoco>"""
TASK = """version: 1
model: robot.xml
period: 0.02
episode_steps: 10
goals:
  command: {low: [0, 0, 0], high: [1, 1, 1]}
  target: {low: [0, 0, 0], high: [1, 1, 1]}
observations:
  velocity: {term: joint_velocity, joints: [root]}
  joints: {term: joint_velocity}
  base_velocity: {term: base_velocity, body: base}
  base_spin: {term: base_spin, body: base}
  velocimeter: {term: sensor, name: velocimeter}
  world_velocity: {term: sensor, name: world_velocity}
  world_spin: {term: sensor, name: world_spin}
  offset: {term: sensor, name: offset}
  encoder: {term: sensor, name: encoder}
  command: {term: goal, name: command}
  target: {term: goal, name: target}
rewards:
  track: {term: track_velocity, body: base, goal: command}
safety:
  fallback: {kind: zero}
"""
TWIST_PATHS = {
    f"root.{prefix}{axis}": f"twist.twist.{vector}.{axis}"
    for prefix, vector in [("v", "linear"), ("w", "angular")]
    for axis in "xyz"
}
LINEAR = ChannelEntry("/odom", "Odometry", "twist.twist.linear")
ANGULAR = ChannelEntry("/odom", "Odometry", "twist.twist.angular")


@pytest.fixture(scope="module")
def env_factory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    (directory / "robot.xml").write_text(MODEL)
    (directory / "task.yaml").write_text(TASK)
    return load_env_factory(directory / "task.yaml")


@pytest.fixture
def channels(env_factory):
    return {channel.name: channel for channel in env_factory.spec.channels}


def strip_frame(channel):
    """Return `channel` as a bundle that stores neither `frame` nor `max_range` has it."""
    return replace(channel, frame="", max_range=None)


def create_vector(values, axes="xyz"):
    return Message(**dict(zip(axes, values, strict=True)))


def simulate_odometry(seed):
    """Return MuJoCo's data in a random state, and the Odometry message for that state."""
    model, rng = mujoco.MjModel.from_xml_string(MODEL), np.random.default_rng(seed)
    data, twist = mujoco.MjData(model), np.zeros(6)
    data.qpos, data.qvel = rng.normal(size=model.nq), rng.normal(size=model.nv)
    mujoco.mj_normalizeQuat(model, data.qpos)
    mujoco.mj_forward(model, data)
    mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_XBODY, 1, twist, 1)
    return data, Message(
        pose=Message(pose=Message(orientation=create_vector(data.qpos[3:7], "wxyz"))),
        twist=Message(
            twist=Message(angular=create_vector(twist[:3]), linear=create_vector(twist[3:]))
        ),
    )


def test_each_term_declares_its_frame(channels):
    assert {name: channel.frame for name, channel in channels.items()} == {
        "velocity": "world; root.wx, root.wy, root.wz in body base",
        "joints": "joint; root.vx, root.vy, root.vz in world; "
        "root.wx, root.wy, root.wz in body base",
        "base_velocity": "body base",
        "base_spin": "body base",
        "velocimeter": "site imu",
        "world_velocity": "world",
        "world_spin": "world",
        "offset": "body base",
        "encoder": "joint",
        "command": "body base",
        "target": "world",
    }


@pytest.mark.parametrize("name", list_builtin_tasks())
def test_builtin_frames_match_task_document(name):
    env_factory = load_env_factory(name)
    for channel in env_factory.spec.channels:
        inferred = complete_channel(strip_frame(channel), env_factory.to_document())
        assert channel.frame and inferred.max_range == channel.max_range
        for label, frame in parse_frames(inferred).items():
            # The document does not name a free joint's body or a sensor's site.
            assert frame and parse_frames(channel)[label].startswith(frame)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stores_frames", [True, False])
def test_odometry_gives_free_joint_velocities(env_factory, channels, seed, stores_frames):
    channel = channels["velocity"] if stores_frames else strip_frame(channels["velocity"])
    entry = ChannelEntry("/odom", "Odometry", names=TWIST_PATHS)
    data, message = simulate_odometry(seed)
    read = create_reader(entry, complete_channel(channel, env_factory.to_document()))
    np.testing.assert_allclose(read(message), data.qvel[:6])


@pytest.mark.parametrize(
    ("name", "entry", "sensor"),
    [
        ("base_velocity", LINEAR, "velocimeter"),
        ("velocimeter", LINEAR, "velocimeter"),
        ("world_velocity", LINEAR, "world_velocity"),
        ("world_spin", ANGULAR, "world_spin"),
    ],
)
def test_odometry_gives_sensor_values(channels, name, entry, sensor):
    data, message = simulate_odometry(0)
    np.testing.assert_allclose(
        create_reader(entry, channels[name])(message), data.sensor(sensor).data
    )


@pytest.mark.parametrize(("name", "frame"), [("world_velocity", "world"), ("velocimeter", "body")])
def test_sensor_without_stored_frame_needs_frame_key(env_factory, channels, name, frame):
    channel = complete_channel(strip_frame(channels[name]), env_factory.to_document())
    with pytest.raises(UserError, match="add `frame: world` or `frame: body`"):
        create_reader(LINEAR, channel)
    data, message = simulate_odometry(0)
    read = create_reader(replace(LINEAR, frame=frame), channel)
    np.testing.assert_allclose(read(message), data.sensor(name).data)


def test_slide_joint_velocity_needs_frame_key():
    with pytest.raises(UserError, match="add `frame: world` or `frame: body`"):
        create_reader(LINEAR, Channel("velocity", ("x", "y"), "m/s", frame="joint"))


@pytest.mark.parametrize(
    ("name", "entry", "expected"),
    [
        ("world_spin", ChannelEntry("/imu", "Imu", "angular_velocity"), "'x' is in the world"),
        ("offset", ChannelEntry("/odom", "Odometry", "pose.pose.position"), "'x' is in the body"),
        ("world_velocity", replace(LINEAR, frame="body"), "contradicts"),
        ("target", ChannelEntry("/goal", "Float64MultiArray", frame="body"), "not applicable"),
    ],
)
def test_inconvertible_frame_is_rejected(channels, name, entry, expected):
    with pytest.raises(UserError, match=expected):
        create_reader(entry, channels[name])


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_rotation_needs_unit_quaternion(channels, value):
    _, message = simulate_odometry(0)
    message.pose.pose.orientation = create_vector([value] * 4, "wxyz")
    with pytest.raises(UserError, match="expected a unit quaternion"):
        create_reader(LINEAR, channels["world_velocity"])(message)


@pytest.mark.parametrize(
    "task",
    [{}, {"observations": []}, {"observations": {"scan": {"term": "lidar", "range": "far"}}}],
)
def test_malformed_task_document_leaves_channel_unchanged(task):
    channel = Channel("scan", ("0",), "")
    assert complete_channel(channel, task) == channel


def test_check_shows_frame_and_rotation(env_factory, channels, tmp_path):
    (tmp_path / "map.yaml").write_text("""version: 1
channels:
  world_velocity: {topic: /odom, type: Odometry, field: twist.twist.linear}
command: {topic: /commands, type: Float64MultiArray, joints: [motor]}
""")
    spec = replace(env_factory.spec, channels=(channels["world_velocity"],))
    text = load_map(tmp_path / "map.yaml", spec, {}).describe()
    assert "world (x, y, z rotated by pose.pose.orientation)" in text


def test_inspect_shows_frames_of_released_bundle():
    lines = run_command("safe-node", "inspect", RELEASED / "arm.onnx").stdout.splitlines()
    assert [line.split()[1] for line in lines if " frame " in line] == ["joint", "joint", "world"]


def test_task_check_shows_frames(env_factory):
    assert "velocimeter site imu" in " ".join(
        check_env_factory(env_factory, 2, 10).describe().split()
    )


@pytest.mark.parametrize("change", [{"frame": "body rover"}, {"max_range": 3.0}])
def test_swap_needs_same_frames_and_ranges(change):
    spec = load_env_factory("rover-goal").spec
    scan, *others = spec.channels
    assert "frames" in find_spec_difference(
        replace(spec, channels=(replace(scan, **change), *others)), spec
    )
    assert find_spec_difference(replace(spec, channels=(strip_frame(scan), *others)), spec) is None


def test_check_shows_frames_of_released_bundle():
    result = run_command(
        "safe-node", "ros", RELEASED / "arm.onnx", RELEASED / "source/map.yaml", "--check"
    )
    rows = [line.split() for line in result.stdout.splitlines()]
    assert [row[1] for row in rows if row[0] == "frame"] == ["joint", "joint", "world"]
