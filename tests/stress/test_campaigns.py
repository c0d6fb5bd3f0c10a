"""A seeded subset of `make faults` and `make fuzz`, and the client's deadline on a fake clock."""

import math
from types import SimpleNamespace

import pytest

from safe_agent_deploy import Client
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_deploy.protocol import messages
from safe_agent_deploy.protocol.messages import ActionResponse
from stress import fault_campaign, fuzz
from support import analytic_bundle

TIMEOUT = 0.03
RECEIVE_TIMEOUT = TIMEOUT - 0.002
"""The client reserves 2 ms for the fallback."""
OBSERVATION = [0.5, -0.75, 1, 2]


class FakeClock:
    """Advances by 10 µs for each reading, and by the duration of each `select`."""

    def __init__(self):
        self.time, self.wakeup_interval = 0.0, math.inf

    def monotonic(self):
        self.time += 1e-5
        assert self.time < 10 * TIMEOUT, "the client is still waiting"
        return self.time

    def select(self, readers, writers, errors, timeout):
        self.time += min(timeout, self.wakeup_interval)


@pytest.fixture
def client(tmp_path):
    """A client that has connected to a node, which has since been killed."""
    with spawn_node(analytic_bundle.write_bundle(tmp_path / "policy.onnx")) as node:
        client = Client(node.endpoint, TIMEOUT, connect_timeout=30)
    with client:
        yield client


@pytest.fixture
def clock(client, monkeypatch):
    """Replace the clock of `client`, and make each of its sends succeed."""
    clock = FakeClock()
    monkeypatch.setattr("safe_agent_deploy.client.client.time", clock)
    monkeypatch.setattr("safe_agent_deploy.protocol.transport.time", clock)
    monkeypatch.setattr("safe_agent_deploy.protocol.transport.select", clock)
    monkeypatch.setattr("safe_agent_deploy.protocol.transport.try_send", lambda *_: True)
    return clock


def set_response(client, clock, sequence, delay):
    """Make each `recv` return a valid policy response to `sequence`, after `delay` seconds."""
    response = ActionResponse(
        client._connection_id, sequence, "armed", 0, "policy", bytes(8), "", {}
    )

    def recv(flags):
        clock.time += delay
        return messages.encode(response)

    clock.wakeup_interval = 0
    client._receiver.dealer = SimpleNamespace(recv=recv)


@pytest.mark.parametrize("wakeup_interval", [math.inf, 0.001])
def test_fallback_meets_deadline_without_response(client, clock, wakeup_interval):
    clock.wakeup_interval = wakeup_interval
    assert client.act(OBSERVATION).reason.startswith("no answer")
    assert RECEIVE_TIMEOUT <= clock.time <= TIMEOUT


def test_stale_responses_do_not_extend_deadline(client, clock):
    set_response(client, clock, sequence=0, delay=0.001)
    assert client.act(OBSERVATION).reason.startswith("no answer")
    assert RECEIVE_TIMEOUT <= clock.time <= TIMEOUT


@pytest.mark.parametrize(("delay", "source"), [(0.029, "policy"), (0.031, "fallback")])
def test_response_after_deadline_is_discarded(client, clock, delay, source):
    set_response(client, clock, sequence=1, delay=delay)
    assert client.act(OBSERVATION).source == source


def test_no_fault_violates_invariant(tmp_path):
    counts, violations, _ = fault_campaign.run_campaigns(tmp_path, 3, 1, timeout=TIMEOUT)
    assert not violations and counts["policy"] > 40
    assert counts.keys() >= {
        *fault_campaign.SLOW_FAULTS,
        *fault_campaign.DIRECT_FAULTS,
        *fault_campaign.CLOCK_FAULTS,
        *fault_campaign.NETWORK_FAULTS,
    }


def test_fuzzed_inputs_are_rejected_or_handled(tmp_path):
    for accepted_count, _ in fuzz.run_fuzzers(tmp_path, 5000).values():
        assert 100 < accepted_count < 4000
