"""The runtime's gait clock, through the controller, the node, its recording and a snapshot."""

import math

import msgspec
import numpy as np
import pytest

from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.client.client import Client
from safe_agent_deploy.client.controller import Controller
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import GaitClock, HistorySpec, RecoverySwitchSettings
from safe_agent_deploy.core.spec_validation import validate_spec
from safe_agent_deploy.node.replay import replay_recording
from safe_agent_deploy.node.snapshots import SnapshotManager
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_deploy.protocol.events import NodeSnapshot
from safe_agent_deploy.safety.supervisor import Supervisor
from support import analytic_bundle

MEMORY = HistorySpec(clock=GaitClock(frequency=5, command_indices=(2, 3)))
MOVING, STANDING = [0, 0, 0, 0.5], [0, 0, 0, 0]


def compute_expected_action(step_index):
    """The analytic policy adds 0.1 · (sine + cosine). At 5 Hz, a cycle has 10 steps."""
    angle = 2 * math.pi * step_index / 10
    return pytest.approx([0.1 * (math.sin(angle) + math.cos(angle))] * 2, abs=1e-6)


@pytest.fixture
def bundle_path(tmp_path):
    return analytic_bundle.write_bundle(tmp_path / "policy.onnx", memory=MEMORY)


def check_clock(robot):
    robot.act(MOVING)
    robot.arm()
    for step_index in range(12):
        assert robot.act(MOVING).action == compute_expected_action(step_index)
    assert robot.act(STANDING).action == pytest.approx([0, 0])
    assert robot.act([math.nan, 0, 0, 0.5]).source == "fallback"
    assert robot.act(MOVING).action == compute_expected_action(14)
    robot.stop()
    robot.reset()
    robot.arm()
    assert robot.act(MOVING).action == compute_expected_action(0)


def test_controller_counts_steps_since_arming(bundle_path):
    check_clock(Controller(bundle_path))


def test_node_counts_steps_since_arming_and_replays(bundle_path):
    recording = bundle_path.with_name("flight.mcap")
    with spawn_node(bundle_path, "--record", str(recording)) as node:
        with Client(node.endpoint, 10) as client:
            check_clock(client)
        node.process.terminate()
        node.process.wait(30)
    result = replay_recording(recording, Bundle(bundle_path))
    assert (result.steps, result.different) == (17, 0)


def test_snapshot_keeps_the_phase(bundle_path):
    bundle, observations = Bundle(bundle_path), np.float32([MOVING])
    original, restored = (
        Supervisor(bundle.network, bundle.spec, [RecoverySwitchSettings()]) for _ in range(2)
    )
    original.state_machines[0].arm(0)
    for _ in range(3):
        original.step(observations, 0, 0.02)
    encoded = msgspec.msgpack.encode(SnapshotManager(bundle.spec, original).create_snapshot())
    snapshot = msgspec.msgpack.decode(encoded, type=NodeSnapshot)
    SnapshotManager(bundle.spec, restored).restore_snapshot(snapshot)
    assert restored.step(observations, 0, 0.02)[0].action == compute_expected_action(3)


def test_inspect_lists_the_clock(bundle_path):
    assert (
        "5 Hz, while any of velocity.left, velocity.right"
        in Bundle(bundle_path).manifest.describe()
    )


def test_spec_without_a_clock_has_the_released_keys():
    assert list(msgspec.to_builtins(HistorySpec())) == ["previous_action", "indices", "steps"]


@pytest.mark.parametrize(
    "clock",
    [
        GaitClock(*fields)
        for fields in [(0, (0,)), (25, (0,)), (math.nan, (0,)), (2, ()), (2, (4,))]
    ],
)
def test_invalid_clock_is_rejected(clock):
    with pytest.raises(UserError, match="gait clock"):
        validate_spec(analytic_bundle.make_spec(memory=HistorySpec(clock=clock)))
