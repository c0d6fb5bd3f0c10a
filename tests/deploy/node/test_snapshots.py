"""A snapshot's stored keys are a file format, and restoring one reproduces later commands."""

import math

import msgspec
import numpy as np
import pytest

from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.spec import Channel, HistorySpec, RecoverySwitchSettings
from safe_agent_deploy.node.snapshots import SnapshotManager
from safe_agent_deploy.protocol.events import NodeSnapshot
from safe_agent_deploy.safety.supervisor import Supervisor
from support import analytic_bundle

SETTINGS = RecoverySwitchSettings({"speed": 3}, {"speed": 1}, 0.8, 4)
CHANNELS = tuple(Channel(name, analytic_bundle.SIDES, "m") for name in ("position", "velocity"))
STORED_COMPONENTS = {
    "monitor": {
        "state": "armed",
        "reason": "",
        "armings": 1,
        "_lapses_at": 35,
        "_faults_in_a_row": 1,
        "_fault_count": 1,
        "is_starting": False,
        "was_driving": False,
    },
    "handover": {"_recovering": 2, "_calm": 1, "_cause": "speed"},
    "blend": {"_arming": 1, "_passed": 0.04, "_origin": [0, -0.5]},
}


@pytest.fixture
def make_supervisor(tmp_path):
    changes = {"channels": CHANNELS, "memory": HistorySpec(indices=(3,), steps=2)}
    bundle = Bundle(analytic_bundle.write_bundle(tmp_path / "policy.onnx", **changes))

    def make():
        supervisor = Supervisor(bundle.network, bundle.spec, [SETTINGS], 1.0)
        return supervisor, SnapshotManager(bundle.spec, supervisor)

    return make


def step(supervisor, observation, costs=None):
    (command,) = supervisor.step(np.float32([observation]), 5, 0.02, costs=costs)
    return command.action.tolist(), command.source, command.reason


def test_stored_keys_are_stable(make_supervisor):
    supervisor, snapshots = make_supervisor()
    supervisor.state_machines[0].arm(0)
    for speed in (5, 0, math.nan):
        step(supervisor, [0, 0, speed, 0], [[0.5, math.nan]])
    components, reported_costs, *_ = msgspec.structs.astuple(snapshots.create_snapshot())
    assert (components, reported_costs) == (STORED_COMPONENTS, [[0.5] * 3, []])


def test_absent_keys_keep_defaults_and_unknown_keys_are_ignored(make_supervisor):
    supervisor, snapshots = make_supervisor()
    components = {"monitor": {"state": "stopped", "unknown": 1}}
    snapshots.restore_snapshot(NodeSnapshot(components, [[], []], HistorySpec(), b""))
    assert step(supervisor, [0, 0, 0, 0])[2] == "stopped: not armed yet"


@pytest.mark.parametrize("snapshot_index", range(1, 60, 7))
def test_restored_supervisor_gives_identical_commands(make_supervisor, snapshot_index):
    (original, source), (restored, destination) = make_supervisor(), make_supervisor()
    rng = np.random.default_rng(0)
    observations, costs = rng.uniform(0.5, [1, 1, 2, 2], (80, 4)), rng.uniform(0, 1, (80, 1, 2))
    observations[10, 0], observations[45:] = math.nan, observations[45]
    original.state_machines[0].arm(0)
    for index, (observation, cost) in enumerate(zip(observations, costs.tolist(), strict=True)):
        if index == snapshot_index:
            encoded = msgspec.msgpack.encode(source.create_snapshot())
            destination.restore_snapshot(msgspec.msgpack.decode(encoded, type=NodeSnapshot))
            restored.applied_actions = original.applied_actions
        expected = step(original, observation, cost)
        if index >= snapshot_index:
            assert step(restored, observation, cost) == expected
    assert expected[2].startswith("stopped: frozen")
