"""A served node's topics, keys and rate limit, and the commands that show them."""

import json
import math
import subprocess
import sys
from contextlib import contextmanager

import msgspec
import numpy as np
import pytest
import zmq

from safe_agent_deploy import Client, NodeError
from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.core.spec import Channel
from safe_agent_deploy.node import rate_limiter
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_deploy.protocol import keys, messages, transport
from safe_agent_deploy.protocol.diagnostics import DiagnosticsCollector
from safe_agent_deploy.protocol.events import Decision, DiagnosticsEvent, RequestEvent, StateEvent
from safe_agent_deploy.protocol.messages import ActionRequest, ControlRequest
from safe_agent_deploy.protocol.topics import TOPIC_NAMES, TopicFormatter
from support import analytic_bundle
from support.helpers import assert_user_error, run_command

VALID_OBSERVATION = [0.5, -0.75, 1, 2]


@pytest.fixture
def bundle(tmp_path):
    return analytic_bundle.write_bundle(tmp_path / "policy.onnx")


@contextmanager
def run_armed_node(bundle, *options, bind="tcp://127.0.0.1:0", keys=None):
    with (
        spawn_node(bundle, *map(str, options), bind=bind) as node,
        Client(node.endpoint, 10, keys=keys) as client,
    ):
        client.arm()
        yield node, client


def test_every_topic_is_published(bundle):
    with (
        run_armed_node(bundle) as (_, client),
        transport.connect(client.status().topics, socket_type=zmq.SUB) as subscriber,
    ):
        subscriber.subscribe("")
        latest_messages = {}

        def has_received_all_topics():
            client.act(VALID_OBSERVATION, costs={"tilt": 0})
            while subscriber.poll(0):
                name, body = subscriber.recv_multipart()
                latest_messages[name.decode()] = json.loads(body)
            return len(latest_messages) == 5

        analytic_bundle.wait_until(has_received_all_topics)
    assert latest_messages["state"]["state"] == "armed"
    assert latest_messages["observation"]["channels"]["position"] == {"left": 0.5, "right": -0.75}
    assert latest_messages["command"]["action"] == {"right": -0.375, "left": 0.25}
    assert latest_messages["command"]["recovery"] == {"right": 0.1875, "left": -0.125}
    assert latest_messages["costs"]["predicted"] == {"speed": 1, "tilt": 2}
    assert latest_messages["costs"]["reported"] == {"speed": None, "tilt": 0}
    assert latest_messages["costs"]["novelty"] == -0.25
    diagnostics = latest_messages["diagnostics"]
    assert diagnostics["spent"] == {"tilt": 0} and diagnostics["compute"]["median"] > 0


def assert_matches_schema(value, schema):
    """Validate strictly. Foxglove reads one `type` for each property, without unions or null."""
    assert schema.keys() <= {"type", "properties"}
    types = {"object": [dict], "string": [str], "boolean": [bool], "integer": [int]}
    assert type(value) in (types | {"number": [int, float]})[schema["type"]]
    if schema["type"] == "object":
        for key, item in value.items():
            assert_matches_schema(item, schema["properties"][key])


@pytest.mark.parametrize("value", [0.5, math.nan, math.inf, -math.inf, None])
def test_recorded_messages_match_schemas(value):
    """A `value` of None stands for arrays that the request or the decision leaves empty."""
    values = b"" if value is None else np.array([0.25, value] * 4, "<f4").tobytes()
    scalar, costs = (math.nan, ()) if value is None else (value, (0.25, value))
    request = ActionRequest(1, 1, "", values, values, 0.02, scalar, costs)
    events = [
        StateEvent(0.0, "stopped", "on request", False, ""),
        DiagnosticsEvent(0.0, DiagnosticsCollector().get_diagnostics({"speed": scalar})),
        RequestEvent(0.0, request, Decision("policy", "", values, values), 0.001),
    ]
    topics = TopicFormatter(analytic_bundle.SPEC)
    recorded = {
        name: json.loads(msgspec.json.encode(message))
        for event in events
        for name, message in topics.get_recorded_messages(event)
    }
    assert recorded.keys() == set(TOPIC_NAMES)
    for name, schema in topics.get_schemas().items():
        assert_matches_schema(recorded[name], schema)
    expected = {None: {}, 0.5: {"speed": 0.25, "tilt": 0.5}}.get(value, {"speed": 0.25})
    assert recorded["costs"]["reported"] == expected


def test_slow_subscriber_drops_messages_without_blocking(tmp_path):
    wide_channel = Channel("wide", tuple(f"{index:0100}" for index in range(100)), "")
    bundle = analytic_bundle.write_bundle(
        tmp_path / "policy.onnx", channels=(*analytic_bundle.SPEC.channels, wide_channel)
    )
    with (
        run_armed_node(bundle, bind=f"ipc://{tmp_path}/node") as (_, client),
        transport.connect(f"ipc://{tmp_path}/node.topics", socket_type=zmq.SUB) as subscriber,
    ):
        subscriber.subscribe("observation")
        analytic_bundle.wait_until(lambda: client.act(np.zeros(104)) and subscriber.poll(0))
        assert {client.act(np.zeros(104)).source for _ in range(1500)} == {"policy"}
        message_count = 0
        while subscriber.poll(200):
            message_count += bool(subscriber.recv_multipart())
        assert 0 < message_count < 1000


def test_watch_shows_steps_and_stop(bundle):
    with run_armed_node(bundle) as (node, client):
        command = [sys.executable, "-m", "safe_agent_deploy", "status", "--watch"]
        with subprocess.Popen([*command, "--node", node.endpoint], stdout=-1, text=True) as watch:
            try:
                for line in watch.stdout:
                    client.act(VALID_OBSERVATION)
                    if "action" in line:
                        break
                assert "right -0.375, left 0.25" in line
                client.stop()
                assert "stopped: on request\n" in watch.stdout
            finally:
                watch.kill()


def test_rate_limit_drops_requests_but_not_stop(bundle):
    with run_armed_node(bundle) as (node, client), transport.connect(node.endpoint) as dealer:

        def is_dropping():
            for _ in range(rate_limiter.BURST_SIZE):
                dealer.send(b"invalid")
            assert client.act(VALID_OBSERVATION).source == "policy"
            return client.status().diagnostics.dropped

        analytic_bundle.wait_until(is_dropping)
        for frame in [
            *[b"invalid"] * rate_limiter.BURST_SIZE,
            messages.encode(ControlRequest("stop")),
        ]:
            dealer.send(frame)
        analytic_bundle.wait_until(
            lambda: client.act(VALID_OBSERVATION).reason == "stopped: on request"
        )


def test_oversized_or_multipart_request_is_ignored(bundle):
    stop = messages.encode(ControlRequest("stop", bundle="x" * 20_000))
    with run_armed_node(bundle) as (node, client):
        with transport.connect(node.endpoint) as dealer:
            dealer.send_multipart([b"invalid", *[messages.encode(ControlRequest("stop"))] * 10_000])
            assert (
                dealer.poll(10_000) and "unreadable" in messages.decode_reply(dealer.recv()).reason
            )
            dealer.send(stop)
            assert not dealer.poll(200)
        assert client.act(VALID_OBSERVATION).source == "policy"


def test_keys_protect_commands_and_topics(bundle, tmp_path):
    keys.generate_keys(key_directory := tmp_path / "keys")
    with run_armed_node(bundle, "--keys", key_directory, keys=key_directory) as (node, client):
        with pytest.raises(NodeError, match="no node answered"):
            send_control_request(node.endpoint, "stop", timeout=0.2)
        topics = client.status().topics
        with (
            transport.connect(topics, socket_type=zmq.SUB) as unauthorized,
            transport.connect(topics, key_directory, zmq.SUB) as authorized,
        ):
            unauthorized.subscribe("")
            authorized.subscribe("")
            analytic_bundle.wait_until(
                lambda: client.act(VALID_OBSERVATION).source == "policy" and authorized.poll(0)
            )
            assert not unauthorized.poll(100)
        stopped = run_command("safe-node", "stop", "--node", node.endpoint, "--keys", key_directory)
        assert stopped.stdout == "stopped: on request\n"


def test_swap_with_connected_client(bundle, tmp_path):
    analytic_bundle.write_bundle(tmp_path / "other.onnx", gain=1)
    with run_armed_node(bundle) as (node, client):
        swap = "safe-node", "swap", "other.onnx", "--node", node.endpoint
        assert_user_error(run_command(*swap, cwd=tmp_path), "disarm first")
        send_control_request(node.endpoint, "disarm")
        assert run_command(*swap, cwd=tmp_path).returncode == 0
        assert client.act(VALID_OBSERVATION).source == "fallback"
        client.arm()
        assert client.act(VALID_OBSERVATION).action.tolist() == [-0.75, 0.5]


def test_shutdown_removes_socket_files(bundle, tmp_path):
    with spawn_node(bundle, bind=f"ipc://{tmp_path}/node") as node:
        assert len(list(tmp_path.glob("node*"))) == 2
        node.process.terminate()
        assert node.process.wait(30) == 0
    assert not list(tmp_path.glob("node*"))


def test_node_imports_no_yaml_and_disables_telemetry():
    code = """import os, sys, safe_agent_deploy.node.server
print(os.environ["ORT_DISABLE_TELEMETRY"], {"yaml", "mcap"} & set(sys.modules))"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "1 set()\n"
