"""The control lease and request ordering of a `Node`, with time as an argument."""

import itertools
import math

import msgspec
import numpy as np
import pytest

from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.spec import Actuator, Channel, HistorySpec
from safe_agent_deploy.node import rate_limiter
from safe_agent_deploy.node.node import Node, NodeOptions
from safe_agent_deploy.protocol import messages
from safe_agent_deploy.protocol.diagnostics import Percentiles
from safe_agent_deploy.protocol.messages import ActionRequest, ControlRequest
from support import analytic_bundle

CLIENT_ID, OTHER_CLIENT_ID = 1, 2
LEFT_ACTUATOR = Actuator("left", -1, 1)
POLICY_ACTION = pytest.approx([-0.4, 0.2])


class NodeHarness:
    def __init__(self, path, **options):
        self.node = Node(Bundle(path), 0, NodeOptions(**options))
        self.checksum, self.now, self._sequence = self.node.bundle.checksum, 1, itertools.count(1)

    def send(self, request):
        self.now += 0.001
        return self.node.handle_request(messages.decode_request(messages.encode(request)), self.now)

    def send_control(self, operation, connection=0, bundle=None):
        return self.send(
            ControlRequest(operation, connection, str(bundle or self.checksum), self.now)
        )

    def act(self, connection=CLIENT_ID, tilt=0, **fields):
        observation = np.float32([0.4, -0.8, 0, tilt]).tobytes()
        request = ActionRequest(
            connection, next(self._sequence), self.checksum, observation, bytes(8), 0.02
        )
        return self.send(msgspec.structs.replace(request, **fields))

    @property
    def spent_costs(self):
        return self.send_control("status").diagnostics.spent


def decode_action(response):
    return np.frombuffer(response.action, np.float32).tolist()


@pytest.fixture
def harness(tmp_path):
    return NodeHarness(analytic_bundle.write_bundle(tmp_path / "policy.onnx"))


@pytest.mark.parametrize("is_armed", [True, False])
def test_only_lease_owner_updates_history_and_budget(tmp_path, is_armed):
    harness = NodeHarness(
        analytic_bundle.write_bundle(
            tmp_path / "policy.onnx", memory=HistorySpec(indices=(3,), steps=1)
        )
    )
    if is_armed:
        harness.send_control("arm", CLIENT_ID)
    harness.act(tilt=1)
    assert "another client" in harness.act(OTHER_CLIENT_ID, tilt=5, costs=[9, 9]).reason
    harness.send_control("arm")
    # An arming restarts the history, which otherwise holds the robot's tilt of 1.
    expected = [-0.3, 0.3] if is_armed else [-0.4, 0.2]
    assert decode_action(harness.act(costs=[1, math.nan])) == pytest.approx(expected)
    assert harness.spent_costs == {"speed": 1}


def test_new_client_inherits_budget_but_not_history(tmp_path):
    harness = NodeHarness(
        analytic_bundle.write_bundle(
            tmp_path / "policy.onnx", memory=HistorySpec(indices=(3,), steps=1)
        )
    )
    harness.send_control("arm", CLIENT_ID)
    harness.act(tilt=5, costs=[4, 0])
    harness.send_control("disarm", CLIENT_ID)
    for _ in range(20):
        harness.act(3, tilt=5, costs=[0, 0])
    harness.send_control("arm", OTHER_CLIENT_ID)
    assert (decode_action(harness.act(OTHER_CLIENT_ID)), harness.spent_costs["speed"]) == (
        POLICY_ACTION,
        4,
    )


def test_operator_arm_skips_expired_lease(harness):
    harness.act(OTHER_CLIENT_ID)
    harness.now += 31
    harness.send_control("arm")
    assert [harness.act(client_id).source for client_id in (CLIENT_ID, OTHER_CLIENT_ID)] == [
        "policy",
        "fallback",
    ]


def test_repeated_or_reordered_observation_is_ignored(harness):
    harness.send_control("arm", CLIENT_ID)
    sources = [harness.act(sequence=number, costs=[1, 1]).source for number in (5, 5, 4, 6)]
    assert (sources, harness.spent_costs["speed"]) == (
        ["policy", "fallback", "fallback", "policy"],
        2,
    )


def test_repeated_arm_is_rejected(harness):
    request = ControlRequest("arm", CLIENT_ID, harness.checksum, harness.now)
    assert harness.send(request).state == "armed"
    assert harness.act(lost_contact=True).state == "disarmed"
    assert "superseded" in harness.send(request).reason


def test_stop_flag_on_any_observation_latches(harness):
    harness.send_control("arm", CLIENT_ID)
    assert harness.act(OTHER_CLIENT_ID, stop=True, bundle="other").state == "stopped"


@pytest.mark.parametrize(
    "fields",
    [
        {"observation": bytes(12)},
        {"applied": bytes(7)},
        {"applied": np.float32([np.inf, 0]).tobytes()},
        {"costs": [1.0]},
        {"malformed": "reported by the client"},
    ],
)
def test_malformed_request_is_fault(harness, fields):
    harness.send_control("arm", CLIENT_ID)
    response = harness.act(**fields)
    assert response.reason.startswith("malformed") and not response.action


def test_unknown_field_is_rejected():
    fields = msgspec.msgpack.decode(messages.encode(ActionRequest(1, 1, "", b"", b"", 0.0)))
    assert (
        "unknown field `aeg`"
        in messages.decode_request(messages.encode(fields | {"aeg": 9})).reason
    )


def test_shadow_mode_decides_but_sends_fallback(tmp_path):
    harness = NodeHarness(analytic_bundle.write_bundle(tmp_path / "policy.onnx"), shadow=True)
    assert harness.send_control("arm", CLIENT_ID).shadow
    response = harness.act()
    assert (response.source, response.action) == ("fallback", b"")
    assert response.reason == "shadow: the policy would command"
    assert decode_action(harness.node.get_decision()) == POLICY_ACTION


def test_swap_preserves_lease_stop_and_budget(harness, tmp_path):
    other = analytic_bundle.write_bundle(tmp_path / "other.onnx", gain=1)
    harness.send_control("arm", CLIENT_ID)
    harness.act(costs=[3, 1])
    assert "while armed" in harness.send_control("swap", bundle=other).reason
    assert decode_action(harness.act()) == POLICY_ACTION
    harness.send_control("stop")
    status = harness.send_control("swap", bundle=other)
    assert (status.state, status.bundle) == ("stopped", Bundle(other).checksum)
    assert harness.send_control("reset").state == harness.act().state == "disarmed"
    harness.send_control("arm", CLIENT_ID)
    assert decode_action(harness.act()) == pytest.approx([-0.8, 0.4])
    assert harness.spent_costs == {"speed": 3, "tilt": 1}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"actuators": (Actuator("left", -1, 1), Actuator("right", -1, 1))}, "their actuators"),
        (
            {
                "channels": (
                    Channel("position", analytic_bundle.SIDES, "mm"),
                    analytic_bundle.SPEC.channels[1],
                )
            },
            "units",
        ),
        (
            {"actuators": (Actuator("right", -1, 1, None, 4, 0.1), LEFT_ACTUATOR)},
            "actuator 'right'",
        ),
        (
            {"actuators": (Actuator("right", -1, 1, None, 0, -0.1), LEFT_ACTUATOR)},
            "actuator 'right'",
        ),
        (
            {"actuators": (Actuator("right", -1, 1, None, None, 0.1), LEFT_ACTUATOR)},
            "actuator 'right'",
        ),
        ({"fallback": analytic_bundle.HOLD_FALLBACK}, "their fallback"),
        ({"over_budget": True}, "over budget"),
        (None, "no such file"),
    ],
)
def test_rejected_swap_keeps_old_bundle(harness, tmp_path, changes, reason):
    if changes:
        analytic_bundle.write_bundle(tmp_path / "other.onnx", gain=1, **changes)
    assert reason in harness.send_control("swap", bundle=tmp_path / "other.onnx").reason
    assert (
        harness.send_control("arm", CLIENT_ID).bundle == harness.checksum
        and decode_action(harness.act()) == POLICY_ACTION
    )


def test_diagnostics_include_client_reports(harness):
    for milliseconds in [*range(1, 201), math.nan]:
        harness.act(round_trip=milliseconds / 1000, missed=int(milliseconds == 7) * 2)
    diagnostics = harness.send_control("status").diagnostics
    assert (diagnostics.round_trip, diagnostics.missed) == (Percentiles(0.1, 0.198, 0.2), 2)


def test_rate_limit_is_per_peer_and_peer_count_is_bounded():
    limiter = rate_limiter.RateLimiter()
    assert sum(limiter.try_acquire(b"a", step / 1000) for step in range(2000)) == pytest.approx(
        600, abs=1
    )
    assert all(limiter.try_acquire(str(peer).encode(), 2) for peer in range(5000))
    assert len(limiter._buckets) <= 1024
