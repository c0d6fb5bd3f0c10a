"""Recordings by real nodes, read back with the MCAP library and replayed."""

import json
import math
import os
import resource
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from mcap.exceptions import EndOfFile
from mcap.reader import NonSeekingReader, make_reader

from safe_agent_deploy import Client, UserError
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.core.spec import HistorySpec, RecoverySwitchSettings
from safe_agent_deploy.node.replay import replay_recording
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_deploy.protocol import events
from safe_agent_deploy.recording import recorder
from safe_agent_deploy.recording.file_rotation import RotatingFiles
from support import analytic_bundle
from support.helpers import assert_user_error, run_command

VALID_OBSERVATION = [0.5, -0.75, 1, 2]
STATEFUL_SETTINGS = {
    "memory": HistorySpec(previous_action=True, indices=(0, 1), steps=3),
    "recovery_switch": RecoverySwitchSettings(
        {"speed": 3}, {"speed": 1}, release_fraction=0.8, release_steps=4
    ),
    "episode_steps": 300,
}


@pytest.fixture
def bundle(tmp_path):
    return analytic_bundle.write_bundle(tmp_path / "policy.onnx")


@contextmanager
def run_recording_node(bundle, *options):
    """Yield a recording node, its armed client and the file's path. End the node by SIGTERM."""
    path = bundle.with_name("flight.mcap")
    with spawn_node(bundle, "--record", str(path), *options) as node:
        with Client(node.endpoint, 10) as client:
            client.arm()
            yield node, client, path
        node.process.terminate()
        node.process.wait(30)


def get_writer_pid(node):
    pid = node.process.pid
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def read_messages(path, topic):
    decoded = []
    with suppress(EndOfFile, FileNotFoundError), path.open("rb") as file:
        for _, _, message in NonSeekingReader(file).iter_messages(topic, log_time_order=False):
            decoded.append(json.loads(message.data))
    return decoded


def send_random_observations(client, step_count, rng):
    for observation in rng.uniform([-1, -1, -1, -1], [1, 1, 3.2, 1], (step_count, 4)):
        client.act(observation, costs={"speed": rng.uniform(0, 0.05)})


def matches_schema(value, schema):
    """Validate `value` against the subset of JSON Schema that Foxglove reads."""
    if schema["type"] == "object":
        return all(matches_schema(item, schema["properties"][key]) for key, item in value.items())
    types = {"string": str, "boolean": bool, "integer": int, "number": float}
    return isinstance(value, types[schema["type"]])


def test_recording_contains_each_step_and_replays(bundle, tmp_path):
    with run_recording_node(bundle) as (_, client, path):
        for observation in [
            VALID_OBSERVATION,
            [0.5, -0.75, 4, 2],
            [math.inf, 0, 1, 2],
            [1],
            VALID_OBSERVATION,
            [3, 0, 0, 0],
        ]:
            client.act(observation)
    with path.open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        assert len(reader.get_summary().channels) == 6
        for schema, channel, message in reader.iter_messages():
            assert (schema.encoding, channel.message_encoding) == ("jsonschema", "json")
            assert matches_schema(json.loads(message.data), json.loads(schema.data))
            assert abs(message.log_time / 1e9 - time.time()) < 300
    commands = read_messages(path, "/command")
    assert [command["reason"].partition(":")[0] for command in commands] == [
        *("", "speed", "not finite", "malformed", "", "stopped")
    ]
    assert commands[1]["proposed"] == {"right": -0.375, "left": 0.25}
    assert commands[1]["action"] == commands[2]["last_applied"] == {"right": 0.1875, "left": -0.125}
    assert read_messages(path, "/costs")[1]["predicted"]["speed"] == 4
    assert read_messages(path, "/state")[-1]["reason"].startswith("hard limit")

    same = run_command("safe-node", "replay", path, bundle)
    assert same.returncode == 0 and "6 steps replayed: every decision is the same" in same.stdout
    higher_threshold = analytic_bundle.write_bundle(
        tmp_path / "higher_threshold.onnx", recovery_switch=RecoverySwitchSettings({"speed": 5})
    )
    other = run_command("safe-node", "replay", path, higher_threshold, "--json")
    (difference,) = json.loads(other.stdout)["differences"]
    assert (other.returncode, difference["step"]) == (1, 2)
    assert difference["replayed"] == "policy [-0.375, 0.25]"
    assert (
        replay_recording(
            path, Bundle(analytic_bundle.write_bundle(tmp_path / "higher_gain.onnx", gain=0.6))
        ).different
        == 3
    )
    with pytest.raises(UserError, match="differ in their fallback"):
        replay_recording(
            path,
            Bundle(
                analytic_bundle.write_bundle(
                    tmp_path / "holding.onnx", fallback=analytic_bundle.HOLD_FALLBACK
                )
            ),
        )


def test_disk_use_is_bounded_and_each_file_replays(tmp_path):
    bundle = analytic_bundle.write_bundle(tmp_path / "policy.onnx", **STATEFUL_SETTINGS)
    rng = np.random.default_rng(0)
    (tmp_path / "flight.000001.mcap").write_text("user data")
    with run_recording_node(bundle, "--record-limit", "1", "--blend", "60") as (_, client, path):
        analytic_bundle.wait_until(
            lambda: (
                send_random_observations(client, 60, rng) or any(tmp_path.glob("*.00001?.mcap"))
            ),
            120,
        )
    assert (tmp_path / "flight.000001.mcap").read_text() == "user data"
    files = sorted(tmp_path.glob("*.mcap"))[1:]
    assert files[0].name != "flight.000002.mcap"
    assert sum(file.stat().st_size for file in files) <= 1_000_000
    for path in files[-3:-1]:
        result, commands = replay_recording(path, Bundle(bundle)), read_messages(path, "/command")
        assert (result.steps, result.different, result.largest_change) == (len(commands), 0, 0)
        assert {command["source"] for command in commands} == {"policy", "recovery"}


def test_shadow_decisions_and_swap_are_recorded(bundle, tmp_path):
    other = analytic_bundle.write_bundle(tmp_path / "other.onnx", gain=1)
    with run_recording_node(bundle, "--shadow") as (node, client, path):
        assert client.act(VALID_OBSERVATION).source == "fallback"
        client.reset()
        send_control_request(node.endpoint, "swap", bundle=str(other))
        client.arm()
        client.act(VALID_OBSERVATION), client.act(VALID_OBSERVATION)
    assert [command["action"]["left"] for command in read_messages(path, "/command")] == [
        0.25,
        0.5,
        0.5,
    ]
    assert [replay_recording(path, Bundle(file)).different for file in (bundle, other)] == [2, 1]


def test_flushed_data_survives_kill_and_restart(bundle):
    with run_recording_node(bundle) as (node, client, path):
        for _ in range(5):
            client.act(VALID_OBSERVATION)
        analytic_bundle.wait_until(lambda: len(read_messages(path, "/command")) == 5)
        os.kill(get_writer_pid(node), signal.SIGKILL)
        assert analytic_bundle.wait_until(
            lambda: "writer process exited" in client.status().diagnostics.recorder
        )
        assert client.act(VALID_OBSERVATION).source == "policy"
        node.process.kill()
    result = replay_recording(path, Bundle(bundle))
    assert (result.steps, result.different) == (5, 0) and "unfinished" in result.read_error
    with run_recording_node(bundle):
        pass
    assert len(read_messages(path.with_suffix(".000001.mcap"), "/command")) == 5


def test_writer_finishes_file_of_killed_node(bundle):
    with run_recording_node(bundle) as (node, client, path):
        client.act(VALID_OBSERVATION)
        analytic_bundle.wait_until(lambda: read_messages(path, "/command"))
        node.process.kill()
        analytic_bundle.wait_until(lambda: path.read_bytes().endswith(b"\x89MCAP0\r\n"))
    result = replay_recording(path, Bundle(bundle))
    assert (result.steps, result.read_error) == (1, "")


def test_full_disk_pauses_recording_but_not_control(bundle):
    rng, unlimited = np.random.default_rng(0), resource.RLIM_INFINITY
    with run_recording_node(bundle) as (node, client, path):

        def has_recorder_status(prefix):
            send_random_observations(client, 5, rng)
            assert client.act(VALID_OBSERVATION).source == "policy"
            return client.status().diagnostics.recorder.startswith(prefix)

        resource.prlimit(get_writer_pid(node), resource.RLIMIT_FSIZE, (4096, unlimited))
        analytic_bundle.wait_until(lambda: has_recorder_status("not recording: File too large"))
        resource.prlimit(get_writer_pid(node), resource.RLIMIT_FSIZE, (unlimited, unlimited))
        analytic_bundle.wait_until(lambda: has_recorder_status("recording"))
        client.act(VALID_OBSERVATION)
    result = replay_recording(path, Bundle(bundle))
    assert result.steps and not (result.different or result.read_error)


def test_stalled_writer_bounds_memory_without_blocking(tmp_path):
    stalled_recorder = recorder.Recorder(tmp_path / "flight.mcap", 10**7)
    stalled_recorder._process.send_signal(signal.SIGSTOP)
    for _ in range(30_000):
        stalled_recorder.add_event(events.StateEvent(0, "armed", "x" * 1000, False, ""))
    assert "too slow" in stalled_recorder.poll_status() and not stalled_recorder.needs_snapshot
    assert len(stalled_recorder._backlog) < 1.1 * recorder.MAX_BACKLOG_BYTES
    stalled_recorder._process.send_signal(signal.SIGCONT)
    analytic_bundle.wait_until(lambda: stalled_recorder.flush() or stalled_recorder.needs_snapshot)
    stalled_recorder.close()


def test_recording_never_replaces_other_file(bundle, tmp_path):
    (tmp_path / "other.mcap").write_text("user data")
    assert_user_error(
        run_command(
            "safe-node", "serve", bundle, "--bind", f"ipc://{tmp_path}/node", "--record", bundle
        ),
        "end in .mcap",
    )
    for name, message in [
        ("other.mcap", "not a recording"),
        ("absent/a.mcap", "not a writable directory"),
    ]:
        with pytest.raises(UserError, match=message):
            RotatingFiles(tmp_path / name, 10**7).validate()
    with pytest.raises(UserError, match=r"other\.mcap: it contains no recording"):
        replay_recording(tmp_path / "other.mcap", Bundle(bundle))


def test_second_node_cannot_share_recording(tmp_path, monkeypatch):
    monkeypatch.setattr("safe_agent_deploy.recording.file_rotation._LOCK_TIMEOUT_SECONDS", 0)
    files = RotatingFiles(tmp_path / "flight.mcap", 10**7)
    with files.rotate(), pytest.raises(UserError, match="another node"):
        files.validate()
