"""Multi-frame messages, sent to servers that these tests start."""

import re
import socket
import struct
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import zmq

from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_deploy.protocol import keys, transport
from support import analytic_bundle
from support.servers import spawn_sim_server

ANY_PORT = "tcp://127.0.0.1:0"
MESSAGE_BYTES = 600_000_000
MORE, LONG, COMMAND = 1, 2, 4


def encode_frame(flags, body):
    """A frame of ZMTP 3.0 (https://rfc.zeromq.org/spec/23/)."""
    if len(body) < 256:
        return bytes([flags, len(body)]) + body
    return struct.pack("!BQ", flags | LONG, len(body)) + body


@contextmanager
def connect_raw(endpoint, socket_type=b"DEALER"):
    """A peer without libzmq, which would hold the whole message in the sender too."""
    scheme, address = endpoint.split("://")
    with socket.socket(socket.AF_UNIX if scheme == "ipc" else socket.AF_INET) as stream:
        stream.settimeout(20)
        stream.connect(address if scheme == "ipc" else ("127.0.0.1", int(address.split(":")[1])))
        stream.sendall((b"\xff" + bytes(8) + b"\x7f\3\0NULL").ljust(64, b"\0"))
        received = b""
        while b"READY" not in received:
            chunk = stream.recv(1000)
            assert chunk
            received += chunk
        metadata = b"\x0bSocket-Type" + struct.pack("!I", len(socket_type)) + socket_type
        stream.sendall(encode_frame(COMMAND, b"\5READY" + metadata))
        yield stream


def send_until_disconnected(stream, frame_bytes):
    frame = encode_frame(MORE, bytes(frame_bytes))
    chunk = frame * max(100_000 // len(frame), 1)
    # An empty frame takes 64 bytes in the server, so fewer are sent.
    total_bytes = MESSAGE_BYTES if frame_bytes else MESSAGE_BYTES // 32
    with pytest.raises(ConnectionError):
        for _ in range(total_bytes // len(chunk)):
            stream.sendall(chunk)


def get_peak_memory(process):
    return 1024 * int(
        re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    )


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_node_and_publisher_disconnect_sender_and_stop_succeeds(tmp_path, scheme):
    bind = ANY_PORT if scheme == "tcp" else f"ipc://{tmp_path}/node"
    with spawn_node(analytic_bundle.write_bundle(tmp_path / "policy.onnx"), bind=bind) as node:
        initial_memory = get_peak_memory(node.process)
        with connect_raw(
            send_control_request(node.endpoint, "status", timeout=30).topics, b"SUB"
        ) as stream:
            send_until_disconnected(stream, 1000)
        for frame_bytes in (0, 15_000):
            with connect_raw(node.endpoint) as stream:
                stream.sendall(encode_frame(MORE, bytes(1000)) * 500)
                assert send_control_request(node.endpoint, "stop", timeout=30).state == "stopped"
                send_until_disconnected(stream, frame_bytes)
        assert get_peak_memory(node.process) - initial_memory < 200_000_000


def test_simulation_server_disconnects_sender():
    pytest.importorskip("mujoco")
    with spawn_sim_server(Path(__file__).parents[2] / "data" / "arm.yaml") as server:
        initial_memory = get_peak_memory(server)
        for frame_bytes in (0, 1_000_000):
            with connect_raw(server.endpoint) as stream:
                send_until_disconnected(stream, frame_bytes)
        assert get_peak_memory(server) - initial_memory < 400_000_000


@pytest.mark.parametrize("mode", ["tcp", "ipc", "curve"])
def test_delivered_messages_do_not_count_towards_limit(tmp_path, mode):
    endpoint = f"ipc://{tmp_path}/server" if mode == "ipc" else ANY_PORT
    key_directory = tmp_path / "keys" if mode == "curve" else None
    if key_directory:
        keys.generate_keys(key_directory)
    with (
        transport.listen(endpoint, key_directory, 20_000) as router,
        transport.connect(transport.get_bound_endpoint(router), key_directory) as dealer,
    ):
        peers = set()
        for frame_bytes in [19_000, 10] * 1000:
            dealer.send(bytes(frame_bytes))
            ((peer, frame),) = transport.receive_batch(router, 30)
            assert len(frame) == frame_bytes
            peers.add(peer)
        assert len(peers) == 1  # A reconnection would have a new routing id.


def test_authenticated_peer_is_limited_too(tmp_path):
    keys.generate_keys(tmp_path)
    with (
        transport.listen(ANY_PORT, tmp_path, 20_000) as router,
        transport.connect(transport.get_bound_endpoint(router), tmp_path) as dealer,
        dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor,
    ):
        dealer.send_multipart([bytes(19_000)] * 3000)
        assert monitor.poll(20_000)
        dealer.disable_monitor()


def test_closing_server_ends_its_thread():
    previous_threads = set(threading.enumerate())
    with transport.listen(ANY_PORT) as router, connect_raw(transport.get_bound_endpoint(router)):
        (thread,) = set(threading.enumerate()) - previous_threads
    thread.join(30)
    assert not thread.is_alive()
