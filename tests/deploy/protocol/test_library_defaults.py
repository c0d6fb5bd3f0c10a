"""Unsafe defaults of ZeroMQ, msgspec and onnxruntime that the runtime overrides."""

import subprocess
import sys
import time

import pytest
import zmq

from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.protocol import messages, transport

ANY_PORT = "tcp://127.0.0.1:0"


def test_nothing_is_queued_for_absent_node(tmp_path):
    with transport.connect(f"ipc://{tmp_path}/absent") as dealer:
        assert not transport.try_send(dealer, b"stale by the time that a node starts")


def test_oversized_reply_does_not_disconnect_client():
    with (
        transport.listen(ANY_PORT) as router,
        transport.connect(transport.get_bound_endpoint(router)) as dealer,
    ):
        for size in (2 * transport.MAX_FRAME_BYTES, 1):
            dealer.send(b"")
            transport.send_reply(router, transport.receive_batch(router, 30)[0][0], bytes(size))
            assert len(transport.DeadlineReceiver(dealer).receive(time.monotonic() + 30)) == size


def test_close_discards_unsent_messages():
    code = """import sys, zmq
from safe_agent_deploy.protocol import transport
with transport.connect(sys.argv[1]) as dealer:
    dealer.send(b"")
    while dealer.poll(200, zmq.POLLOUT):
        transport.try_send(dealer, bytes(50_000))
zmq.Context.instance().term()"""
    with transport.listen(ANY_PORT) as unread_router:
        command = [sys.executable, "-c", code, transport.get_bound_endpoint(unread_router)]
        assert subprocess.run(command, timeout=60).returncode == 0


def test_wait_supports_high_file_descriptors(monkeypatch):
    def raise_out_of_range(*arguments):
        raise ValueError("filedescriptor out of range in select()")

    monkeypatch.setattr("select.select", raise_out_of_range)
    with (
        transport.listen(ANY_PORT) as router,
        transport.connect(transport.get_bound_endpoint(router)) as dealer,
    ):
        assert transport.wait_until_ready(dealer, zmq.POLLOUT, time.monotonic() + 30)
        assert transport.DeadlineReceiver(dealer).receive(time.monotonic() + 0.01) is None


@pytest.mark.parametrize("decode", [messages.decode_request, messages.decode_reply])
def test_deep_nesting_is_rejected(decode):
    assert "unreadable" in decode(b"\x81\xa1a" + b"\x91" * 100_000 + b"\0").reason


def test_inference_is_single_threaded(arm_bundle):
    options = Bundle(arm_bundle).network._session.get_session_options()
    assert options.intra_op_num_threads == options.inter_op_num_threads == 1
