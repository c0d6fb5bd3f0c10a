"""A stop survives a restart of both the node and its client."""

import subprocess
import sys

import pytest

from safe_agent_deploy import Client, NodeError
from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_deploy.node.stop_store import StopStore, get_default_state_directory
from support import analytic_bundle


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_stop_survives_restarts_until_reset(tmp_path, scheme):
    bundle = analytic_bundle.write_bundle(tmp_path / "policy.onnx")
    bind = {"tcp": "tcp://127.0.0.1:0", "ipc": f"ipc://{tmp_path}/node"}[scheme]
    with spawn_node(bundle, bind=bind) as node:
        send_control_request(endpoint := node.endpoint, "stop")
    for _ in range(2):
        with (
            spawn_node(bundle, bind=endpoint),
            Client(endpoint, 30) as client,
            pytest.raises(NodeError, match="on request; the node was stopped before it restarted"),
        ):
            client.arm()
    with spawn_node(bundle) as other:
        assert send_control_request(other.endpoint, "status").state == "disarmed"
    with spawn_node(bundle, bind=endpoint):
        send_control_request(endpoint, "reset")
    with spawn_node(bundle, bind=endpoint):
        assert send_control_request(endpoint, "arm").state == "armed"


def test_uncreatable_state_directory_is_rejected(tmp_path):
    bundle = analytic_bundle.write_bundle(tmp_path / "policy.onnx")
    command = [sys.executable, "-m", "safe_agent_deploy", "serve", bundle]
    command += ["--bind", "tcp://127.0.0.1:0", "--state-directory", bundle / "state"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and "cannot store stops" in result.stderr


def test_failed_write_is_reported_and_retried(tmp_path):
    store = StopStore(tmp_path / "state", "tcp://127.0.0.1:5555")
    (tmp_path / "state").rmdir()
    store.save(True, "on request")
    assert "No such file" in store.error
    (tmp_path / "state").mkdir()
    store.save(True, "on request")
    assert not store.error
    assert StopStore(tmp_path / "state", "tcp://127.0.0.1:5555").load() == "on request"


def test_systemd_state_directory_is_used(monkeypatch):
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/safe-node:/var/lib/other")
    assert str(get_default_state_directory()) == "/var/lib/safe-node"
