"""The released formats that a robot opens. `make test-robot` also runs these."""

import json

import msgspec
import numpy as np
import pytest

from safe_agent_deploy import Client
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.node.node import Node
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_deploy.protocol import messages
from support.helpers import run_command
from support.released import RELEASED, assert_contains, read_exchanges


@pytest.mark.parametrize("name", ["arm.onnx", "arm-reach.onnx"])
def test_bundle_keeps_every_manifest_field(name):
    bundle = Bundle(RELEASED / name)
    stored = json.loads(bundle.network.metadata["safe_agent.manifest"])
    assert_contains(msgspec.to_builtins(bundle.manifest), stored)


def test_bundle_is_served():
    vectors = Bundle(RELEASED / "arm-reach.onnx").manifest.test_vectors
    with (
        spawn_node(RELEASED / "arm-reach.onnx", "--allow-over-budget") as node,
        Client(node.endpoint, timeout=30) as client,
    ):
        client.arm()
        command = client.act(vectors.inputs[0])
    output = {"policy": "action", "recovery": "recovery_action"}[command.source]
    np.testing.assert_allclose(command.action, vectors.outputs[output][0], atol=1e-5)


def test_recording_replays_identically():
    result = run_command(
        "safe-node", "replay", RELEASED / "flight.mcap", RELEASED / "arm.onnx", "--json"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    expected = {"steps": 60, "different": 0, "largest_change": 0.0, "cut_short": ""}
    assert_contains(json.loads(result.stdout), expected)


def test_ros_map_opens():
    result = run_command(
        "safe-node", "ros", RELEASED / "arm.onnx", RELEASED / "source/map.yaml", "--check"
    )
    assert result.returncode == 0, result.stderr
    for topic in ("/joint_states", "/goal", "/commands", "/speed_cost"):
        assert topic in result.stdout


def test_node_gives_the_released_replies():
    node = Node(Bundle(RELEASED / "arm.onnx"), 1.0)
    for exchange in read_exchanges("node-messages.json"):
        reply = node.handle_request(messages.decode_request(exchange.request), exchange.time)
        assert type(messages.decode_reply(exchange.reply)) is type(reply)
        actual, expected = map(msgspec.msgpack.decode, (messages.encode(reply), exchange.reply))
        for message in (actual, expected):
            message["action"] = np.frombuffer(message.get("action", b""), "<f4").tolist()
            message["reason"] = message["reason"].partition(":")[0]
        assert_contains(actual, expected)
        # The released client rejects a spec with an unknown field.
        assert actual.get("spec") == expected.get("spec")
