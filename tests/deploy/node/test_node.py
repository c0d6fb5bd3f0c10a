"""Real nodes in their own processes, over real sockets."""

import json
import os
import signal
import time
from contextlib import contextmanager

import numpy as np
import pytest
import zmq

from safe_agent_deploy import Client, Controller, NodeError, UserError
from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_deploy.protocol import messages, transport
from safe_agent_deploy.protocol.messages import ActionRequest, ControlRequest
from support.helpers import assert_user_error, run_command, write_bundle

VALID_OBSERVATION = np.array([0.2, 0.5, 0.0, 0.0], np.float32)
HOLD_ACTION = pytest.approx([0.5, 0.2])
LONG_TIMEOUT = 5.0


@pytest.fixture
def node(arm_bundle):
    with spawn_node(arm_bundle) as spawned:
        yield spawned


@pytest.fixture
def client(node):
    with Client(node.endpoint, LONG_TIMEOUT) as armed_client:
        armed_client.arm()
        yield armed_client


@contextmanager
def suspend_process(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def wait_for_response(client):
    for _ in range(500):
        if not (command := client.act(VALID_OBSERVATION)).reason.startswith("no answer"):
            return command
        time.sleep(0.01)
    raise AssertionError("the client never reconnected")


def test_node_matches_controller(arm_bundle, client):
    controller, rng = Controller(arm_bundle), np.random.default_rng(0)
    controller.arm()
    observations = [
        *rng.uniform(-0.7, 0.7, (30, 4)),
        [np.nan] * 4,
        [0],
        VALID_OBSERVATION,
        [0.9, 0, 0, 0],
        VALID_OBSERVATION,
    ]
    for observation in observations:
        remote, local = (
            robot_api.act(observation, elapsed=0.02) for robot_api in (client, controller)
        )
        assert (remote.source, remote.reason) == (local.source, local.reason)
        np.testing.assert_array_equal(remote.action, local.action)
    assert client.status().diagnostics.commands == {"policy": 31, "recovery": 0, "fallback": 4}


def test_operator_arms_stops_and_resets(node):
    def run_operation(operation):
        return run_command("safe-node", operation, "--node", node.endpoint, "--json")

    with Client(node.endpoint, LONG_TIMEOUT) as client:
        for operation, state in [("status", "disarmed"), ("arm", "armed"), ("stop", "stopped")]:
            assert json.loads(run_operation(operation).stdout)["state"] == state
            assert client.act(VALID_OBSERVATION).source == (
                "policy" if state == "armed" else "fallback"
            )
        assert_user_error(run_operation("arm"), "stopped", "reset first")
        assert json.loads(run_operation("reset").stdout)["state"] == "disarmed"
        assert client.act(VALID_OBSERVATION).source == "fallback"


def test_client_stop_survives_operator_reset(node, client):
    client.stop()
    send_control_request(node.endpoint, "reset")
    send_control_request(node.endpoint, "arm")
    assert client.act(VALID_OBSERVATION).source == "fallback"
    client.reset()
    assert client.act(VALID_OBSERVATION).source == "fallback"
    client.arm()
    assert client.act(VALID_OBSERVATION).source == "policy"


def test_one_client_commands_and_any_can_stop(node, client):
    with Client(node.endpoint, LONG_TIMEOUT) as other_client:
        assert other_client.act(VALID_OBSERVATION).reason == "another client is in control"
        with pytest.raises(NodeError, match="another client"):
            other_client.arm()
    assert client.act(VALID_OBSERVATION).source == "policy"
    with Client(node.endpoint, LONG_TIMEOUT) as other_client:
        other_client.stop()
    assert client.act(VALID_OBSERVATION).reason == "stopped: on request"


def test_close_disarms(node, client):
    client.close()
    assert send_control_request(node.endpoint, "status").state == "disarmed"
    assert client.act(VALID_OBSERVATION).source == "fallback"
    with pytest.raises(NodeError, match="closed"):
        client.arm()


def test_client_stop_latch_survives_node_replacement(arm_bundle, node, client, tmp_path):
    send_control_request(node.endpoint, "stop")
    client.act(-VALID_OBSERVATION)
    node.process.kill()
    node.process.wait()
    with spawn_node(arm_bundle, "--state-directory", str(tmp_path), bind=node.endpoint):
        with pytest.raises(NodeError, match="stopped before it restarted"):
            client.arm()
        send_control_request(node.endpoint, "arm")
        assert wait_for_response(client).reason.startswith("stopped")
        send_control_request(node.endpoint, "reset")
        assert client.act(VALID_OBSERVATION).action.tolist() == HOLD_ACTION
        client.arm()
        assert client.act(VALID_OBSERVATION).source == "policy"


def test_late_responses_are_discarded(tmp_path):
    policy = write_bundle(tmp_path / "arm.onnx", safety__max_rate={})
    with spawn_node(tmp_path / "arm.onnx") as node, Client(node.endpoint, 0.3) as client:
        client.arm()
        with suspend_process(node.process):
            for _ in range(3):
                command = client.act(VALID_OBSERVATION)
                assert (
                    command.reason.startswith("no answer")
                    and command.action.tolist() == HOLD_ACTION
                )
        np.testing.assert_allclose(
            client.act(-VALID_OBSERVATION).action,
            policy.act(-VALID_OBSERVATION[None])[0],
            atol=1e-5,
        )


def test_long_suspension_disarms(tmp_path):
    write_bundle(tmp_path / "arm.onnx", safety__max_silence=0.3)
    with spawn_node(tmp_path / "arm.onnx") as node, Client(node.endpoint, 0.2) as client:
        client.arm()
        with suspend_process(node.process):
            for _ in range(4):
                client.act(VALID_OBSERVATION)
        assert wait_for_response(client).reason.startswith("disarmed")


@pytest.mark.parametrize(("seed", "reason"), [(0, "not armed yet"), (1, "another bundle")])
def test_replaced_node_does_not_resume(node, client, tmp_path, seed, reason):
    client.act(VALID_OBSERVATION)
    node.process.kill()
    node.process.wait()
    time.sleep(0.1)
    assert client.act(VALID_OBSERVATION).action.tolist() == HOLD_ACTION
    write_bundle(tmp_path / "next.onnx", seed)
    with spawn_node(tmp_path / "next.onnx", bind=node.endpoint):
        assert reason in wait_for_response(client).reason
        if seed:
            with pytest.raises(NodeError, match=reason):
                client.arm()


def test_stop_supersedes_queued_reset_and_arm(node):
    clock = send_control_request(node.endpoint, "status").clock
    with transport.connect(node.endpoint) as dealer:
        assert dealer.poll(5000, zmq.POLLOUT)
        with suspend_process(node.process):
            for operation in ("reset", "arm", "stop"):
                dealer.send(messages.encode(ControlRequest(operation, clock=clock)))
            time.sleep(0.05)
        assert [dealer.recv() for _ in range(3) if dealer.poll(5000)][2]
    assert send_control_request(node.endpoint, "status").state == "stopped"


def test_stop_precedes_queued_observations(node):
    checksum = send_control_request(node.endpoint, "arm").bundle
    requests = [
        ActionRequest(1, sequence, checksum, VALID_OBSERVATION.tobytes(), bytes(8), 0.02)
        for sequence in range(1, 9)
    ]
    with transport.connect(node.endpoint) as dealer:
        assert dealer.poll(5000, zmq.POLLOUT)
        with suspend_process(node.process):
            for request in [*requests, ControlRequest("stop")]:
                dealer.send(messages.encode(request))
            time.sleep(0.2)
        replies = [messages.decode_reply(dealer.recv()) for _ in range(9) if dealer.poll(5000)]
    assert [reply.state for reply in replies] == ["stopped"] * 9


def test_expired_arm_is_rejected(node):
    clock = send_control_request(node.endpoint, "status").clock
    with transport.connect(node.endpoint) as dealer:
        time.sleep(0.6)
        dealer.send(messages.encode(ControlRequest("arm", clock=clock)))
        assert dealer.poll(5000) and "request age" in messages.decode_reply(dealer.recv()).reason


def test_invalid_frames_are_rejected(node, client):
    with transport.connect(node.endpoint) as dealer:
        for frames in [[b""], [b"\xc1"], [b"\x91" * 10_000], [b"a", b"b", b"c"]]:
            dealer.send_multipart(frames)
            assert dealer.poll(5000) and "unreadable" in messages.decode_reply(dealer.recv()).reason
    assert client.act(VALID_OBSERVATION).source == "policy"


def test_occupied_port_is_rejected(arm_bundle, node):
    assert_user_error(
        run_command("safe-node", "serve", arm_bundle, "--bind", node.endpoint), "in use"
    )


def test_ipc_path_is_private_and_never_replaced(arm_bundle, tmp_path):
    user_file, path = tmp_path / "notes", tmp_path / "socket"
    user_file.write_text("user data")
    with spawn_node(arm_bundle, bind=f"ipc://{path}") as node:
        for occupied_path in (user_file, path):
            assert_user_error(
                run_command("safe-node", "serve", arm_bundle, "--bind", f"ipc://{occupied_path}"),
                "in use",
            )
        assert user_file.read_text() == "user data" and path.stat().st_mode & 0o077 == 0
    with spawn_node(arm_bundle, bind=f"ipc://{path}") as node:
        assert send_control_request(node.endpoint, "status").state == "disarmed"


@pytest.mark.parametrize("endpoint", ["tcp://0.0.0.0:0", "tcp://*:0", "127.0.0.1:5555", "ipc://@x"])
def test_only_loopback_and_ipc_paths_are_served(endpoint):
    with pytest.raises(UserError, match=r"valid: tcp://127\.0\.0\.1:PORT"):
        transport.listen(endpoint)


def test_absent_node_raises(tmp_path):
    with pytest.raises(NodeError, match="no node answered"):
        Client(f"ipc://{tmp_path}/absent", connect_timeout=0.05)


def test_sigterm_exits_cleanly(node):
    node.process.terminate()
    assert node.process.wait(10) == 0
