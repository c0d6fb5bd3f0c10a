"""The C client, built and run against a node, and the systemd unit's command."""

import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.core.spec import FallbackSpec
from safe_agent_deploy.node.spawn import spawn_node
from support import analytic_bundle

EXAMPLES = Path(__file__).parents[2] / "examples"
VALID_OBSERVATION = "0.5 -0.75 1 2"
POLICY_LINE = "policy -0.375 0.25"
FALLBACK_LINE = "fallback 0.25 -1"


@pytest.fixture(scope="module")
def c_client(tmp_path_factory):
    headers = "#include <zmq.h>\n#include <msgpack.h>"
    probe = shutil.which("cc") and subprocess.run(
        ["cc", "-E", "-"], input=headers, text=True, capture_output=True
    )
    if not probe or probe.returncode:
        pytest.skip("requires a C compiler, libzmq3-dev and libmsgpack-dev")
    executable = tmp_path_factory.mktemp("c") / "client"
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-lzmq", "-lmsgpackc", "-lm"]
    subprocess.run(["cc", EXAMPLES / "client.c", "-o", executable, *flags], check=True)
    return executable


def test_c_client_commands_and_falls_back(c_client, tmp_path):
    bundle = analytic_bundle.write_bundle(
        tmp_path / "policy.onnx", fallback=FallbackSpec("constant", (0.25, -3.0))
    )
    with (
        spawn_node(bundle) as node,
        subprocess.Popen([c_client, node.endpoint, "1"], stdin=-1, stdout=-1, text=True) as client,
    ):

        def act(line):
            print(line, file=client.stdin, flush=True)
            return client.stdout.readline().strip()

        assert act(VALID_OBSERVATION) == FALLBACK_LINE
        send_control_request(node.endpoint, "arm")
        lines = [VALID_OBSERVATION, "0.5 -0.75 4 2", "nan 0 0 0", "1 2", VALID_OBSERVATION]
        expected = [
            POLICY_LINE,
            "recovery 0.1875 -0.125",
            FALLBACK_LINE,
            FALLBACK_LINE,
            POLICY_LINE,
        ]
        assert [act(line) for line in lines] == expected
        node.process.send_signal(signal.SIGSTOP)
        analytic_bundle.wait_until(lambda: act("1 1 0 0") == FALLBACK_LINE)
        node.process.send_signal(signal.SIGCONT)
        assert act(VALID_OBSERVATION) == POLICY_LINE
        assert act("3 0 0 0") == act(VALID_OBSERVATION) == FALLBACK_LINE

        node.process.kill()
        node.process.wait()
        # Without the stored stop, so that only the client remembers it.
        with spawn_node(bundle, "--state-directory", str(tmp_path / "new"), bind=node.endpoint):
            send_control_request(node.endpoint, "arm")

            def count_policy_commands():
                assert act(VALID_OBSERVATION) == FALLBACK_LINE
                return send_control_request(node.endpoint, "status").diagnostics.commands["policy"]

            analytic_bundle.wait_until(count_policy_commands)
            send_control_request(node.endpoint, "reset")
            send_control_request(node.endpoint, "arm")
            assert act(VALID_OBSERVATION) == POLICY_LINE


def test_c_client_rejects_unsupported_fallback(c_client, tmp_path):
    with spawn_node(analytic_bundle.write_bundle(tmp_path / "policy.onnx")) as node:
        result = subprocess.run(
            [c_client, node.endpoint], input=VALID_OBSERVATION, capture_output=True, text=True
        )
    assert (result.returncode, result.stdout) == (2, "") and "`damp`" in result.stderr


def test_systemd_unit_command_serves(tmp_path):
    unit = (EXAMPLES / "safe-node.service").read_text().replace("\\\n", "")
    line = unit.partition("ExecStart=")[2].partition("\n")[0]
    line = line.replace("/opt/safe-agent/bin", str(Path(sys.executable).parent))
    for directory in ("/opt/safe-agent", "/run/safe-node", "/var/lib/safe-node"):
        line = line.replace(directory, str(tmp_path))
    analytic_bundle.write_bundle(tmp_path / "policy.onnx")
    with subprocess.Popen(shlex.split(line)) as node:
        try:
            status = send_control_request(f"ipc://{tmp_path}/node", "status", timeout=30)
        finally:
            node.terminate()
    assert (status.state, node.returncode) == ("disarmed", 0)
    assert (tmp_path / "flight.mcap").read_bytes().endswith(b"\x89MCAP0\r\n")
