"""The client against a scripted node that sends faulty replies."""

import signal
import threading
import time
from contextlib import contextmanager

import msgspec
import numpy as np
import pytest

from safe_agent_deploy import Client, NodeError
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.core.spec import RecoverySwitchSettings
from safe_agent_deploy.node.node import Node
from safe_agent_deploy.protocol import messages, transport
from safe_agent_deploy.protocol.messages import ActionResponse, StatusResponse
from support import analytic_bundle
from support.helpers import write_bundle

VALID_OBSERVATION = np.array([0.2, 0.5, 0.0, 0.0], np.float32)


def raise_node_error(*arguments):
    raise NodeError("lost")


@contextmanager
def run_scripted_node(path, transform, reply_type=ActionResponse):
    """Serve a real `Node`, and pass each reply of `reply_type` through `transform`."""
    node, finished = Node(Bundle(path), time.monotonic()), threading.Event()

    def serve_requests():
        while not finished.is_set():
            for peer, frame in transport.receive_batch(router, 0.01):
                reply = node.handle_request(messages.decode_request(frame), time.monotonic())
                if transformed := (transform(reply) if isinstance(reply, reply_type) else reply):
                    transport.send_reply(router, peer, messages.encode(transformed))

    with transport.listen("tcp://127.0.0.1:0") as router:
        endpoint, thread = (
            transport.get_bound_endpoint(router),
            threading.Thread(target=serve_requests),
        )
        thread.start()
        try:
            yield endpoint
        finally:
            finished.set()
            thread.join()


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("action", np.float32([np.nan, 0]).tobytes(), "bad answer"),
        ("action", np.float32([2.2, 0]).tobytes(), "bad answer"),
        ("action", b"\0" * 7, "bad answer"),
        ("sequence", 0, "no answer"),
        ("connection", 7, "no answer"),
        ("source", "oracle", "no answer"),
    ],
)
def test_invalid_response_gives_fallback(arm_bundle, field, value, reason):
    def transform(response):
        return msgspec.structs.replace(response, **{field: value})

    with run_scripted_node(arm_bundle, transform) as endpoint, Client(endpoint, 0.5) as client:
        client.arm()
        command = client.act(VALID_OBSERVATION)
    assert command.reason.startswith(reason)
    assert (command.source, command.action.tolist()) == ("fallback", pytest.approx([0.5, 0.2]))


def test_policy_does_not_resume_after_lost_contact(tmp_path):
    write_bundle(tmp_path / "arm.onnx", safety__max_silence=0.5)
    is_dropping = True
    with (
        run_scripted_node(
            tmp_path / "arm.onnx", lambda response: None if is_dropping else response
        ) as endpoint,
        Client(endpoint, 0.2) as client,
    ):
        client.arm()
        for _ in range(5):
            client.act(VALID_OBSERVATION)
        is_dropping = False
        assert client.act(VALID_OBSERVATION).reason.startswith("disarmed")


def test_unconfirmed_arm_does_not_enable_policy(arm_bundle):
    def drop_confirmation(status):
        return None if status.state == "armed" else status

    with (
        run_scripted_node(arm_bundle, drop_confirmation, StatusResponse) as endpoint,
        Client(endpoint, 5) as client,
    ):
        with pytest.raises(NodeError, match="no node answered 'arm'"):
            client.arm()
        assert [client.act(VALID_OBSERVATION).source for _ in range(2)] == ["fallback"] * 2


def test_unacknowledged_stop_raises_and_latches(arm_bundle):
    with run_scripted_node(arm_bundle, lambda response: response) as endpoint:
        client = Client(endpoint)
    with client:
        with pytest.raises(NodeError, match="no node answered 'stop'"):
            client.stop()
        assert client.act(VALID_OBSERVATION).reason == "stopped: on request"
        with pytest.raises(NodeError, match="reset first"):
            client.arm()


def test_lost_stop_is_resent_with_next_observation(arm_bundle, monkeypatch):
    with (
        run_scripted_node(arm_bundle, lambda response: response) as endpoint,
        Client(endpoint, 5) as client,
    ):
        client.arm()
        with monkeypatch.context() as patch, pytest.raises(NodeError):
            patch.setattr(client, "_send_control_request", raise_node_error)
            client.stop()
        assert client.status().state == "armed"
        assert (
            client.act(VALID_OBSERVATION).source == "fallback"
            and client.status().state == "stopped"
        )


def test_stop_is_resent_until_acknowledged(arm_bundle):
    dropped_replies = []

    def drop_first(status):
        return (
            dropped_replies.append(status)
            if status.state == "stopped" and not dropped_replies
            else status
        )

    with run_scripted_node(arm_bundle, drop_first, StatusResponse) as endpoint:
        assert (
            send_control_request(endpoint, "stop", timeout=30).state == "stopped"
            and dropped_replies
        )


def test_response_from_before_reset_does_not_relatch_stop(arm_bundle):
    with (
        run_scripted_node(arm_bundle, lambda response: response) as endpoint,
        Client(endpoint, 5) as client,
    ):
        client.stop()
        request_action = client._request_action
        client._request_action = lambda *arguments: (request_action(*arguments), client.reset())[0]
        assert client.act(VALID_OBSERVATION).source == "fallback"
        client._request_action = request_action
        client.arm()
        assert client.act(VALID_OBSERVATION).source == "policy"


def test_only_acting_thread_accesses_fallback(arm_bundle, monkeypatch):
    threads = []
    with (
        run_scripted_node(arm_bundle, lambda response: response) as endpoint,
        Client(endpoint, 5) as client,
    ):
        for method in ("reset", "hold_anew"):
            monkeypatch.setattr(
                client._fallback, method, lambda: threads.append(threading.current_thread())
            )
        operator = threading.Thread(
            target=lambda: (client.reset(), client.hold_anew(), client.arm())
        )
        operator.start()
        operator.join()
        assert client.act(VALID_OBSERVATION).source == "policy"
    assert threads == [threading.current_thread()] * 2


def test_signals_do_not_extend_deadline(arm_bundle):
    """pyzmq restarts a wait after each signal, so `act` would return only after the last one."""
    signals = []

    def count_signal(*_):
        signals.append(None)
        if len(signals) == 400:
            signal.setitimer(signal.ITIMER_REAL, 0)

    previous_handler = signal.signal(signal.SIGALRM, count_signal)
    with (
        run_scripted_node(arm_bundle, lambda _: None) as endpoint,
        Client(endpoint, 0.05) as client,
    ):
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        try:
            assert (
                client.act(VALID_OBSERVATION).reason.startswith("no answer") and len(signals) < 100
            )
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous_handler)


def test_lost_stop_is_resent_on_close(arm_bundle, monkeypatch):
    with run_scripted_node(arm_bundle, lambda response: response) as endpoint:
        with Client(endpoint, 5) as client:
            client.arm()
            with monkeypatch.context() as patch, pytest.raises(NodeError):
                patch.setattr(client, "_send_control_request", raise_node_error)
                client.stop()
        assert send_control_request(endpoint, "status").state == "stopped"


def test_hold_ignores_unfamiliar_reading(tmp_path):
    settings = RecoverySwitchSettings(max_novelty=1)
    bundle = analytic_bundle.write_bundle(
        tmp_path / "policy.onnx", recovery_switch=settings, fallback=analytic_bundle.HOLD_FALLBACK
    )
    with (
        run_scripted_node(bundle, lambda response: response) as endpoint,
        Client(endpoint, 5) as client,
    ):
        client.arm()
        client.act([0.25, 0.5, 0, 0])
        assert client.act([0.9, 0.9, 0, 0]).action.tolist() == [0.5, 0.25]
