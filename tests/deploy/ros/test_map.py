"""The ROS map and its readers, on stub messages. `make test-ros` uses real ones."""

import math
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace as Message

import numpy as np
import pytest

from safe_agent_deploy import UserError
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.command import Command
from safe_agent_deploy.core.spec import Channel
from safe_agent_deploy.protocol.diagnostics import DiagnosticsCollector
from safe_agent_deploy.ros.health import summarize_health
from safe_agent_deploy.ros.mapping import load_map
from safe_agent_deploy.ros.readers import create_reader
from safe_agent_deploy.ros.schema import ChannelEntry
from safe_agent_deploy.ros.sensors import SensorBuffer
from support import analytic_bundle
from support.helpers import assert_user_error, run_command

EXAMPLE = Path(__file__).parents[3] / "examples" / "ros-arm.yaml"
MAP = """version: 1
channels:
  position: {topic: /joints, type: JointState, field: position}
  velocity: {topic: /speeds, type: Float64MultiArray, order: [right, left]}
command: {topic: /commands, type: Float64MultiArray, joints: [left, right]}
costs: {speed: /cost}
"""


@pytest.fixture
def load_map_text(tmp_path):
    def load_text(text=MAP, encoding="utf-8"):
        (tmp_path / "map.yaml").write_bytes(text.encode(encoding))
        return load_map(tmp_path / "map.yaml", analytic_bundle.SPEC, {})

    return load_text


def create_joint_state(stamp, **positions):
    header = Message(stamp=Message(sec=int(stamp), nanosec=round(stamp % 1 * 1e9)))
    return Message(header=header, name=list(positions), position=list(positions.values()))


def test_example_matches_arm_and_requires_ros(arm_bundle):
    outputs = load_map(EXAMPLE, Bundle(arm_bundle).spec, {}).outputs
    assert list(outputs.items()) == [("shoulder_joint", "shoulder"), ("elbow_joint", "elbow")]
    result = run_command("safe-node", "ros", arm_bundle, EXAMPLE, "--check")
    assert "shoulder_joint ← shoulder, elbow_joint ← elbow" in result.stdout
    # With ROS installed the bridge would start, and DDS belongs in `make test-ros`.
    if not find_spec("rclpy"):
        assert_user_error(
            run_command("safe-node", "ros", arm_bundle, EXAMPLE), "ROS 2 cannot be imported"
        )


@pytest.mark.parametrize(
    "arguments",
    [
        ["--check", "--ros-args"],
        ["--check", "--ros-args", "-r", "__node:=arm", "--params-file", "parameters.yaml"],
        ["--ros-args", "-p", "use_sim_time:=true", "--", "--check", "--ros-args", "-r", "a:=b"],
    ],
)
def test_ros_arguments_are_accepted(arm_bundle, arguments):
    result = run_command("safe-node", "ros", arm_bundle, EXAMPLE, *arguments)
    assert result.returncode == 0 and "A map for" in result.stdout


@pytest.mark.parametrize(
    ("state", "warning", "problems", "reason", "expected"),
    [
        ("armed", "", [], "", ("OK", "armed")),
        ("armed", "wrong call rate", [], "", ("WARN", "armed; wrong call rate")),
        ("armed", "", [], "frozen: position", ("WARN", "armed; frozen: position")),
        ("disarmed", "", [], "disarmed", ("WARN", "disarmed")),
        ("armed", "slow", ["/scan: stale"], "not finite", ("ERROR", "armed; /scan: stale; slow")),
        ("stopped", "", [], "stopped", ("ERROR", "stopped")),
    ],
)
def test_diagnostics_level_and_message(state, warning, problems, reason, expected):
    diagnostics = DiagnosticsCollector().get_diagnostics({})
    diagnostics.warning = warning
    status = Message(state=state, reason="", shadow=False, diagnostics=diagnostics)
    assert (
        summarize_health(status, problems, Command(np.zeros(2), "policy", reason, {})) == expected
    )


def test_bom_and_crlf_are_accepted(load_map_text):
    assert load_map_text("\ufeff" + MAP.replace("\n", "\r\n")).file == load_map_text().file


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  velocity", "  velocty", "did you mean 'velocity'"),
        ("  velocity", "  #", "channels: the channel 'velocity' is missing"),
        ("  velocity", "  position", "line 4: found duplicate key"),
        ("field: position", "feild: position", "did you mean 'field'"),
        (", field: position", "", "'field' is missing; valid: position, velocity, effort"),
        ("field: position", "field: position, range: 3", "range: not applicable"),
        ("field: position", "field: position, names: {lft: a}", "did you mean 'left'"),
        ("field: position", "field: position, names: {left: right}", "read the same value"),
        ("JointState, field: position", "Imu, field: orientation", "unknown value 'left'"),
        ("JointState, field: position", "LaserScan, field: closeness", "'range' is missing"),
        ("[right, left]", "[right]", "velocity: order: the value 'left' is missing"),
        ("[left, right]", "[left]", "joints: the joint 'right' is missing"),
        ("[left, right]", "[left, right, wrist]", "unknown joint 'wrist'"),
        (", joints: [left, right]", "", "'joints' is missing"),
        ("Float64MultiArray, joints: [left, right]", "Twist", "valid: linear.x"),
        ("{speed:", "{sped:", "did you mean 'speed'"),
        ("/commands", "/speeds", "both Float64MultiArray and the command"),
        ("/joints", "/joint states", "not a ROS topic name"),
        ("version: 1", "version: 2", "version"),
    ],
)
def test_invalid_map_error_names_cause(load_map_text, old, new, message):
    with pytest.raises(UserError, match=r"map\.yaml") as error:
        load_map_text(MAP.replace(old, new))
    assert message in str(error.value)


def test_stale_topic_does_not_invalidate_others(load_map_text):
    sensors = SensorBuffer(load_map_text())
    sensors.receive("/speeds", Message(data=[9, 2, 1], layout=Message(data_offset=1)), 0.0)
    sensors.receive("/joints", create_joint_state(100, right=0.2, left=0.1), 0.01)
    sensors.receive("/joints", create_joint_state(100.001, gripper=5), 0.01)
    for cost in (0.5, math.nan, 1):
        sensors.receive("/cost", Message(data=cost), 0.01)
    channels, age, costs, problems = sensors.read(0.02, 100.03)
    assert [list(values) for values in channels.values()] == [[0.1, 0.2], [1, 2]]
    assert (age, costs, problems) == (pytest.approx(0.03), {"speed": 1.5}, [])
    channels, _, costs, (problem,) = sensors.read(0.045, 100.03)
    assert list(channels["position"]) == [0.1, 0.2] and np.isnan(channels["velocity"]).all()
    assert problem.startswith("/speeds: stale") and not costs


@pytest.mark.parametrize(
    ("stamps", "sent_stamps", "is_fresh"),
    [
        ("true", [99, 100], True),
        ("true", [50, 51], False),
        ("true", [150, 151], False),
        ("true", [0, 0], True),
        ("false", [50, 51], True),
        ("false", [50, 50], False),
    ],
)
def test_skewed_or_repeated_stamp_is_stale(load_map_text, stamps, sent_stamps, is_fresh):
    sensors = SensorBuffer(load_map_text(f"{MAP}stamps: {stamps}"))
    for now, stamp in enumerate(sent_stamps):
        sensors.receive("/joints", create_joint_state(stamp, left=0, right=0), now)
    assert np.isfinite(sensors.read(1, 100).channels["position"]).all() == is_fresh


def read_scan(ranges, field, labels="abcd", range_max=8):
    step = 2 * math.pi / len(ranges)
    angles = {"angle_min": step / 2 - math.pi, "angle_increment": step}
    message = Message(ranges=ranges, range_min=0.1, range_max=range_max, **angles)
    entry = ChannelEntry("/scan", "LaserScan", field, range=4 if field == "closeness" else None)
    return create_reader(entry, Channel("scan", tuple(labels), ""))(message)


def test_invalid_rays_follow_rep_117():
    distances = read_scan([math.inf, -math.inf, math.nan, 0, 9, 3], "ranges", "abcdef")
    np.testing.assert_array_equal(distances, [8, 0, math.nan, math.nan, math.nan, 3])


def test_closeness_bins_by_bearing_and_rejects_empty_bin():
    # The first ray is a quarter of the way through the bin behind and to the right.
    ranges = [1, math.nan, *[math.inf] * 6]
    np.testing.assert_allclose(read_scan(ranges, "closeness"), [0, 0.75 * 0.75, 0.75, 0.75 * 0.25])
    with pytest.raises(UserError, match="no valid ray falls in bin 2"):
        read_scan([0, *ranges[1:]], "closeness")


def test_imu_without_estimate_is_rejected():
    read = create_reader(
        ChannelEntry("/imu", "Imu", "orientation", {"0": "w"}), Channel("attitude", ("0",), "")
    )
    assert read(Message(orientation=Message(w=1), orientation_covariance=[0])) == [1]
    with pytest.raises(UserError, match="gives no orientation"):
        read(Message(orientation=Message(w=1), orientation_covariance=[-1]))


@pytest.mark.parametrize("field", ["closeness", "ranges"])
def test_scan_without_range_limits_is_rejected(field):
    with pytest.raises(UserError, match="range_max"):
        read_scan([1, 1, 1, 1], field, range_max=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("old", "new", "line"),
    [("  vel", "\xa0\xa0vel", 4), ("version: ", "version:\xa0", 1), (", left", ",\u202fleft", 4)],
)
def test_no_break_space_is_reported(load_map_text, old, new, line, encoding):
    with pytest.raises(UserError, match=rf"line {line}: .*NO-BREAK SPACE.*ordinary space"):
        load_map_text(MAP.replace(old, new), encoding)


def test_no_break_space_is_allowed_in_comments_and_quotes(load_map_text):
    text = MAP.replace("field: position}", "field: position, names: {left: 'a\xa0b'}}  # c\xa0d")
    assert load_map_text(text).file.channels["position"].names == {"left": "a\xa0b"}
