"""The fault campaign: real nodes and sockets, with every command checked against the invariant.

A command is due within the deadline. It must be the analytic policy's output for *this*
observation, or exactly the fallback. A fault that disarms allows only the fallback until an arm.
"""

import argparse
import logging
import math
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np

from safe_agent_deploy import Client, NodeError
from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.core.reason_codes import ReasonCode, parse_reason
from safe_agent_deploy.core.spec import Actuator, Timing
from stress.fault_injection import (
    STEADY_JUMP_SIGNAL,
    WALL_JUMP_SIGNAL,
    FaultyProxy,
    start_skewed_node,
)
from support import analytic_bundle

PERIOD, MAX_RATE, MAX_SILENCE = 0.02, 20, 0.25
SPEC_OVERRIDES = {
    "timing": Timing(max_age=0.04, max_silence=MAX_SILENCE, max_faults=3),
    "actuators": (Actuator("right", -1, 1, MAX_RATE), Actuator("left", -1, 1)),
}
SLOW_FAULTS = ["killed", "replaced", "suspended long", "client idle", "partitioned"]
DIRECT_FAULTS = [
    "suspended",
    "stopped",
    "hard limit",
    "not finite",
    "implausible",
    "stale",
    "malformed",
]
CLOCK_FAULTS = ["node's clock jumps", "robot's clock jumps", "wall clocks jump"]
NETWORK_FAULTS = ["late", "lost", "repeated", "reordered"]


def get_run_queue_seconds():
    """Return the total run-queue seconds of all threads, since the proxy may hold the GIL."""
    with suppress(OSError):
        threads = threading.enumerate()
        paths = [Path(f"/proc/self/task/{thread.native_id}/schedstat") for thread in threads]
        return 1e-9 * sum(int(path.read_text().split()[1]) for path in paths)
    return 0.0


def has_timed_out(command):
    return parse_reason(command.reason).code is ReasonCode.NO_ANSWER


class Campaign:
    def __init__(self, directory, rng, uses_proxy, timeout, stack):
        self.rng, self.counts, self.violations, self.overruns = rng, Counter(), [], []
        self.bundle = analytic_bundle.write_bundle(directory / "policy.onnx", **SPEC_OVERRIDES)
        self.other_bundle = analytic_bundle.write_bundle(
            directory / "other.onnx", gain=-0.5, **SPEC_OVERRIDES
        )
        self.fault, self.may_command, self.last_action = "", False, None
        self.endpoint = "tcp://127.0.0.1:0"
        self.start_node(self.bundle)
        stack.callback(self.kill_node)
        if proxy := FaultyProxy(self.endpoint) if uses_proxy else None:
            stack.callback(lambda: (setattr(proxy, "is_finished", True), proxy.join()))
        self.proxy = proxy
        self.client = stack.enter_context(Client((proxy or self).endpoint, timeout))

    def start_node(self, bundle):
        self.process = start_skewed_node(bundle, self.endpoint, self.rng.uniform(1, 1e7))
        self.endpoint = self.process.stdout.readline().split()[-1]

    def kill_node(self):
        self.may_command = False
        self.process.kill()
        self.process.communicate()

    def act(self, step_count=1, override=None, age=0.0, transform=lambda observation: observation):
        for _ in range(step_count):
            observation = np.float32([self.rng.uniform(-1.9, 1.9) for _ in "lr"] + [0, 0])
            observation[2:] = self.rng.uniform(-4, 4), self.rng.uniform(-4, 4)
            if override:
                observation[override[0]] = override[1]
            request_input = transform(observation)
            run_queue_seconds = get_run_queue_seconds()
            start_time = time.perf_counter()
            command = self.client.act(request_input, age, elapsed=PERIOD)
            overrun = time.perf_counter() - start_time - self.client.timeout
            if overrun > 0:
                self.overruns.append(
                    (overrun, overrun - (get_run_queue_seconds() - run_queue_seconds))
                )
            is_readable = request_input is observation and abs(age) <= 0.04
            self.check_command(command, observation, is_readable, is_readable and not override)
        return command

    def check_command(self, command, observation, is_readable, is_valid):
        if command.source == "fallback":
            valid_mask = is_readable & (np.abs(observation[[3, 2]]) <= 50)
            expected = np.where(
                valid_mask,
                np.clip(observation[[3, 2]] / -10, -1, 1),
                analytic_bundle.DEFAULT_ACTION,
            )
        else:
            expected = observation[[1, 0]] * (-0.25 if observation[2] > 3 else 0.5)
            expected[0] = np.clip(
                expected[0], *(self.last_action + MAX_RATE * PERIOD * np.array([-1, 1]))
            )
        is_correct = np.abs(command.action - expected).max() < 1e-5
        if not is_correct or not (command.source == "fallback" or (is_valid and self.may_command)):
            self.violations.append(f"{self.fault}: {command} for {observation}")
        self.counts[command.source] += 1
        self.last_action = command.action[0]

    def recover(self):
        """Reset and arm until the policy commands. Otherwise the checks would be vacuous."""

        def is_policy_commanding():
            if self.act().source == "fallback":
                with suppress(NodeError):
                    self.client.reset()
                    self.may_command = True
                    self.client.arm()
                return False
            return True

        analytic_bundle.wait_until(is_policy_commanding)

    def wait_for_response(self):
        analytic_bundle.wait_until(lambda: not has_timed_out(self.act()))
        self.act(3)

    def inject_fault(self, fault):
        self.recover()
        self.fault, rng, step_count = fault, self.rng, self.rng.randint(1, 5)
        watchdog_steps = math.ceil(1.5 * MAX_SILENCE / self.client.timeout) + 2
        if fault in ("killed", "replaced"):
            for bundle in [self.other_bundle] * (fault == "replaced") + [self.bundle]:
                self.kill_node()
                self.act(step_count)
                self.start_node(bundle)
                if bundle is self.other_bundle:
                    send_control_request(self.endpoint, "arm", timeout=30)
                self.wait_for_response()
        elif fault in ("suspended", "suspended long"):
            self.process.send_signal(signal.SIGSTOP)
            os.waitpid(self.process.pid, os.WUNTRACED)
            self.act(step_count if fault == "suspended" else watchdog_steps)
            self.may_command = fault == "suspended"
            self.process.send_signal(signal.SIGCONT)
        elif fault == "client idle":
            time.sleep(1.5 * MAX_SILENCE)
            self.may_command = False
        elif fault == "stopped":
            if rng.random() < 0.5:
                self.client.stop()
            else:
                send_control_request(self.endpoint, "stop", timeout=30)
            self.may_command = False
        elif fault == "hard limit":
            # A node that never received the observation cannot latch a stop.
            command = self.act(override=(0, rng.choice([-1, 1]) * rng.uniform(2.01, 9)))
            self.may_command = has_timed_out(command)
        elif fault == "not finite":
            self.act(step_count, (rng.randrange(4), rng.choice([math.nan, math.inf, -math.inf])))
        elif fault == "implausible":
            self.act(
                step_count, (rng.randrange(1, 4), rng.choice([-1, 1]) * 10 ** rng.uniform(2, 38))
            )
        elif fault == "stale":
            self.act(step_count, age=rng.choice([0.041, 60, -60, math.nan, math.inf]))
        elif fault == "malformed":
            malformed = rng.choice([None, "text", [], [0.0] * 3, [0.0] * 5, [[0.0] * 4], {"x": 1}])
            self.act(step_count, transform=lambda _: malformed)
        elif fault in CLOCK_FAULTS:
            self.inject_clock_jump(fault, step_count)
        else:
            self.inject_network_fault(fault, step_count, watchdog_steps)
        self.wait_for_response()
        self.counts[fault] += 1

    def inject_clock_jump(self, fault, step_count):
        steady, wall, offset = time.monotonic, time.time, self.rng.uniform(-1e6, 1e6)
        if fault == "wall clocks jump":
            self.process.send_signal(WALL_JUMP_SIGNAL)
            with patch("time.time", lambda: wall() + offset):
                self.act(step_count)
        elif fault == "robot's clock jumps":
            # In the middle of an `act`.
            jump_time = steady() + self.rng.uniform(0, 3e-4)
            with patch("time.monotonic", lambda: steady() + abs(offset) * (steady() > jump_time)):
                self.act(step_count)
        else:
            node_time = send_control_request(self.endpoint, "status", timeout=30).clock
            self.process.send_signal(STEADY_JUMP_SIGNAL)
            analytic_bundle.wait_until(
                lambda: (
                    send_control_request(self.endpoint, "status", timeout=30).clock
                    > node_time + 3000
                )
            )
            self.may_command = False

    def inject_network_fault(self, fault, step_count, watchdog_steps):
        timeout = self.client.timeout
        plan = self.proxy.delay_plans[self.rng.choice(["request", "reply"])]
        delays = {
            "late": [[timeout * self.rng.uniform(0.8, 3)] for _ in range(step_count)],
            "lost": [[]] * step_count,
            "partitioned": [[]] * watchdog_steps,
            "repeated": [[0, 0, timeout * self.rng.uniform(0, 1)] for _ in range(step_count)],
            "reordered": [[timeout * 2.2], [timeout * 1.1], [timeout * 0.5]],
        }
        plan += delays[fault]
        while plan:
            self.act()
        self.may_command = fault != "partitioned"
        while self.proxy.pending:
            self.act()


def run_campaigns(directory, fast_count, slow_count, seed=0, timeout=PERIOD):
    """Inject each fault `fast_count` times, or `slow_count` times if it is one of `SLOW_FAULTS`.

    Returns:
        Counts by fault and command source, the invariant violations, and for each deadline
        overrun its seconds in total and excluding run-queue time.
    """
    rng, campaigns = random.Random(seed), []
    for uses_proxy in (False, True):
        faults = (NETWORK_FAULTS if uses_proxy else DIRECT_FAULTS + CLOCK_FAULTS) * fast_count
        faults += (SLOW_FAULTS[-1:] if uses_proxy else SLOW_FAULTS[:-1]) * slow_count
        with ExitStack() as stack:
            campaigns.append(campaign := Campaign(directory, rng, uses_proxy, timeout, stack))
            for fault in rng.sample(faults, len(faults)):
                campaign.inject_fault(fault)
    first, second = campaigns
    violations, overruns = first.violations + second.violations, first.overruns + second.overruns
    return first.counts + second.counts, violations, overruns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    logging.disable()
    with tempfile.TemporaryDirectory() as directory:
        counts, violations, overruns = run_campaigns(
            Path(directory), 75, 20, parser.parse_args().seed
        )
    sources = {source: counts.pop(source) for source in ("policy", "recovery", "fallback")}
    print(*violations, f"{counts.total():,} faults: {dict(counts)}", sep="\n")
    print(f"{sum(sources.values()):,} commands: {sources}; {len(violations)} wrong")
    unexplained_overruns = [unexplained for _, unexplained in overruns if unexplained > 0]
    worst = 1e3 * max((overrun for overrun, _ in overruns), default=0)
    print(f"{len(overruns)} past the deadline of {1e3 * PERIOD:g} ms, by at most {worst:.1f} ms")
    print(
        f"{len(unexplained_overruns)} of them not explained by run-queue time",
        *(f"{seconds:.1e} s" for seconds in unexplained_overruns),
    )
    sys.exit(bool(violations or unexplained_overruns))
