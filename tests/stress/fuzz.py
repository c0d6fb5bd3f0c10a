"""Fuzzed inputs for the wire and manifest decoders, and for what then uses them.

Each target must reject an input with an error message, or produce a valid result from it.
"""

import argparse
import math
import random
import resource
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

from safe_agent_deploy import UserError
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.bundle.manifest import decode_manifest
from safe_agent_deploy.core.spec_validation import validate_spec
from safe_agent_deploy.node.node import Node, NodeOptions
from safe_agent_deploy.protocol import events, messages
from safe_agent_deploy.protocol.messages import (
    ActionRequest,
    ActionResponse,
    ControlRequest,
    ErrorResponse,
    StatusResponse,
)
from safe_agent_deploy.protocol.topics import TopicFormatter
from safe_agent_deploy.safety.supervisor import Supervisor
from support import analytic_bundle

HANG_TIMEOUT_SECONDS = 5
MAX_GROWTH_MB = 5
VALID_OBSERVATION = np.float32([0.4, -0.8, 1, 2])
EDGE_VALUES = [None, True, 0, 1, -1, 3, 2**31, 2**63 - 1, -(2**63), 2**64 - 1, 0.0, -0.5, 1e-320]
EDGE_VALUES += [1e39, 1e308, math.nan, math.inf, -math.inf, "", "stop", "hold", "\0", "é" * 5000]
EDGE_VALUES += [b"", b"\xff" * 8, b"\x7f" * 16, [], [[]], [1e308, math.inf], [0, 9], {}, {"a": {}}]
EDGE_BYTES = [b"\x91" * 3000, b"[" * 3000, b'{"a":' * 3000, b"\x81\xa1a" * 3000, b"\xc1", b"1e999"]
EDGE_BYTES += [bytes([mark]) + b"\xff" * 4 for mark in b"\xc6\xc9\xdb\xdd\xdf"]
EDGE_BYTES += [b"\\ud800", b"9" * 5000, b"\xd6\xff\xff\xff\xff\xff", b"\xed\xa0\x80"]


def mutate_bytes(rng, content):
    if rng.random() < 0.05:
        return rng.randbytes(rng.randrange(64))
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 6])):
        index, sample = rng.randrange(len(content) + 1), rng.random()
        if sample < 0.6:
            content[index : index + 1] = rng.randbytes(1)
        elif sample < 0.75:
            del content[index : index + rng.choice([1, 8, 10_000])]
        else:
            content[index:index] = rng.choice(
                [*EDGE_BYTES, content[rng.randrange(index + 1) : index]]
            )
    return bytes(content)


def mutate_value(rng, value):
    """Return a copy with one value, at any depth, replaced or removed."""
    if not (value and isinstance(value, dict | list | tuple)):
        return rng.choice(EDGE_VALUES)
    copy = dict(value) if isinstance(value, dict) else list(value)
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = rng.choice(EDGE_VALUES) if rng.random() < 0.1 else mutate_value(rng, copy[key])
    if rng.random() < 0.05:
        del copy[key]
    return copy


def encode_mutated(rng, message, codec):
    content = codec.encode(message)
    if rng.random() < 0.6:
        return mutate_bytes(rng, content)
    return codec.encode(mutate_value(rng, codec.decode(content)))


def fuzz_requests(rng, bundle):
    node, now, formatter = Node(bundle, 0, NodeOptions(blend=0.1)), 0.0, TopicFormatter(bundle.spec)
    while True:
        now += 0.01
        if rng.random() < 0.05:
            node.handle_request(ControlRequest("reset", clock=now), now)
            node.handle_request(
                ControlRequest("arm", rng.choice([1, 2]), bundle.checksum, now), now
            )
        fields = (
            VALID_OBSERVATION.tobytes(),
            bytes(8),
            0.02,
            0.01,
            [0.1, 0.2],
            "",
            False,
            False,
            1e-4,
            1,
        )
        message = ActionRequest(node.lease.owner_id, int(now * 100), bundle.checksum, *fields)
        if message.connection >= 2**64 or rng.random() < 0.2:
            # Not swap, which would open an arbitrary path.
            operation = rng.choice(["status", "arm", "disarm", "stop", "reset"])
            message = ControlRequest(operation, 1, bundle.checksum, now, 2)
        request = messages.decode_request(encode_mutated(rng, message, msgspec.msgpack))
        reply = messages.decode_reply(messages.encode(node.handle_request(request, now)))
        assert not (isinstance(reply, ErrorResponse) and "unreadable reply" in reply.reason)
        if isinstance(reply, ActionResponse):
            assert (np.abs(np.frombuffer(reply.action, np.float32)) <= 1).all()
            event = events.RequestEvent(now, request, node.get_decision(), 0.0)
            events.decode_batch(messages.encode([event]))
            msgspec.json.encode(formatter.get_messages(event))
        yield not isinstance(request, ErrorResponse)


def fuzz_replies(rng, bundle):
    response = ActionResponse(1, 2, "armed", 0.0, "policy", bytes(8), "", {"speed": 1.0})
    status = Node(bundle, 0).handle_request(ControlRequest("status"), 0.0)
    while True:
        reply = messages.decode_reply(
            encode_mutated(rng, rng.choice([response, status]), msgspec.msgpack)
        )
        try:
            if isinstance(reply, StatusResponse):
                validate_spec(reply.spec)
            yield not isinstance(reply, ErrorResponse)
        except UserError:
            yield False


def fuzz_manifests(rng, bundle):
    while True:
        try:
            text = encode_mutated(rng, bundle.manifest, msgspec.json).decode(errors="replace")
            manifest = decode_manifest(text)
            spec = manifest.spec
            bundle.network.validate_manifest(manifest)
        except UserError:
            yield False
            continue
        if (spec, manifest.handover) != (bundle.spec, bundle.manifest.handover):
            supervisor = Supervisor(bundle.network, spec, [manifest.handover])
            supervisor.state_machines[0].arm(0)
            for observation in (VALID_OBSERVATION, VALID_OBSERVATION * np.nan):
                (command,) = supervisor.step(observation[None], 0, 0.02, costs=[[1.0, 1.0]])
                pairs = zip(spec.actuators, command.action.tolist(), strict=True)
                assert all(actuator.low <= value <= actuator.high for actuator, value in pairs), (
                    text
                )
        yield True


def run_fuzzers(directory, input_count, seed=0):
    """Return each target's accepted-input count, and its memory growth (MB) after the first 10%."""

    def raise_timeout(*_):
        raise TimeoutError(f"an input took over {HANG_TIMEOUT_SECONDS} s of processor time")

    def get_peak_memory_mb():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    bundle, results = Bundle(analytic_bundle.write_bundle(directory / "policy.onnx")), {}
    previous_handler = signal.signal(signal.SIGVTALRM, raise_timeout)
    try:
        for target in (fuzz_requests, fuzz_replies, fuzz_manifests):
            outcomes, inputs, baseline_mb = Counter(), target(random.Random(seed), bundle), 0.0
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                for index in range(input_count):
                    signal.setitimer(signal.ITIMER_VIRTUAL, HANG_TIMEOUT_SECONDS)
                    outcomes[next(inputs)] += 1
                    baseline_mb = (
                        get_peak_memory_mb() if index == input_count // 10 else baseline_mb
                    )
            results[target.__name__.removeprefix("fuzz_")] = (
                outcomes[True],
                get_peak_memory_mb() - baseline_mb,
            )
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000, help="inputs for each target")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        results = run_fuzzers(Path(directory), arguments.count, arguments.seed)
    for name, (accepted, growth) in results.items():
        print(f"{name}: {arguments.count:,} inputs, {accepted:,} accepted, {growth:+.1f} MB")
    print(f"No crash or hang, in {time.process_time():.0f} s of processor time")
    sys.exit(any(growth > MAX_GROWTH_MB for _, growth in results.values()))
