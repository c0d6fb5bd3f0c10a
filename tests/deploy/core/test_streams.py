"""Control characters and closed pipes, through the real commands."""

import json
import os
import pty
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.core.errors import NodeError
from safe_agent_deploy.node.spawn import spawn_node
from support import analytic_bundle

SAFE_NODE, SAFE_AGENT = (
    Path(sys.executable).with_name(name) for name in ["safe-node", "safe-agent"]
)
ARM = Path(__file__).parents[2] / "data" / "arm.yaml"
NAME = "[/bold]a\x1b]0;title\x07\x1b[8m\x9b2J\r\u202ez"
ESCAPED_NAME = r"[/bold]a\u001b]0;title\u0007\u009b2J\u000d\u202ez"
PROGRESS_SCRIPT = """
import sys
from safe_agent.common.console import StageProgress
from safe_agent_deploy.core.streams import wrap_standard_streams
wrap_standard_streams()
with StageProgress() as stages:
    stages(sys.argv[1], 0.5)
    print("\\x1b]8;;target\\x1b\\\\link", file=sys.stderr)
"""


@contextmanager
def start_process(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_terminal_output(*command, stop_marker=None):
    """Run `command` on a pseudoterminal, until it exits or writes `stop_marker`."""
    controller, terminal = pty.openpty()
    output, environment = b"", {"TERM": "xterm", "COLUMNS": "200", "PYTHONUTF8": "1"}
    with start_process(*command, stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        with suppress(OSError), os.fdopen(controller, "rb", buffering=0) as stream:
            while not (stop_marker and stop_marker in output) and (chunk := stream.read(4096)):
                output += chunk
    return output.decode(errors="replace")


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def bundle_path(tmp_path):
    return analytic_bundle.write_bundle(tmp_path / "policy.onnx", task=NAME)


def test_results_and_errors_are_escaped(bundle_path):
    for path in (bundle_path, NAME):
        output = read_terminal_output(SAFE_NODE, "inspect", path)
        assert ESCAPED_NAME in output and "\x1b" not in output


def test_json_is_escaped_without_changing_values(bundle_path):
    output = subprocess.check_output([SAFE_NODE, "inspect", bundle_path, "--json"], timeout=60)
    assert not {"\x9b", "\u202e"} & set(output.decode())
    assert json.loads(output)["spec"]["task"] == NAME


def test_watch_clears_screen_and_escapes_node_reply(bundle_path):
    with spawn_node(bundle_path) as node:
        command = SAFE_NODE, "status", "--watch", "--node", node.endpoint
        output = read_terminal_output(*command, stop_marker=b"topics")
    assert output.startswith("\x1b[H\x1b[J") and ESCAPED_NAME in output
    assert "\x1b" not in output.replace("\x1b[H\x1b[J", "")


def test_live_display_controls_cursor_and_escapes_text():
    pytest.importorskip("rich")
    output = read_terminal_output(sys.executable, "-c", PROGRESS_SCRIPT, NAME)
    assert "\x1b[?25l" in output and r"[/bold]a\u001b]0;title" in output and "link" in output
    assert not any(sequence in output for sequence in ["\x1b]", "\x1b[8m", "\x9b"])


def test_commands_exit_quietly_on_closed_pipe(bundle_path, closed_pipe):
    with spawn_node(bundle_path) as node:
        watch = ["status", "--watch", "--node", node.endpoint]
        for arguments, expected_status in [
            (["--help"], 0),
            (["inspect", bundle_path], 0),
            (watch, 141),
            ([*watch, "--json"], 141),
        ]:
            command = [SAFE_NODE, *arguments]
            result = subprocess.run(command, stdout=closed_pipe, stderr=subprocess.PIPE, timeout=60)
            assert (result.returncode, result.stderr) == (expected_status, b"")


def test_node_serves_with_closed_pipes(bundle_path, closed_pipe, tmp_path):
    endpoint = f"ipc://{tmp_path}/node"

    def request_stop():
        with suppress(NodeError):
            return send_control_request(endpoint, "stop")

    command = SAFE_NODE, "serve", bundle_path, "--bind", endpoint
    with start_process(*command, stdout=closed_pipe, stderr=closed_pipe) as process:
        assert analytic_bundle.wait_until(request_stop).state == "stopped"
        process.terminate()
        assert process.wait(60) == 0


def test_training_finishes_with_closed_pipes(closed_pipe, tmp_path):
    pytest.importorskip("torch")
    command = [SAFE_AGENT, "train", ARM, "--steps", "200", "--out", tmp_path / "run"]
    result = subprocess.run(command, stdout=closed_pipe, stderr=closed_pipe, timeout=200)
    assert result.returncode == 0 and (tmp_path / "run" / "best.npz").is_file()
