"""Fault injectors: a node whose clocks jump, and a proxy that delays, drops or repeats frames."""

import heapq
import itertools
import signal
import subprocess
import sys
import threading
import time

import zmq

from safe_agent_deploy.protocol import transport

SKEWED_NODE_SCRIPT = """
import signal, sys, time
from safe_agent_deploy.cli.main import main
from safe_agent_deploy.core import clock
steady, wall, offset = clock.get_time, time.time, float(sys.argv.pop(1))
offsets = {signal.SIGUSR1: offset, signal.SIGUSR2: -offset}
clock.get_time = time.monotonic = lambda: steady() + offsets[signal.SIGUSR1]
time.time = lambda: wall() + offsets[signal.SIGUSR2]
signal.signal(signal.SIGUSR1, lambda number, _: offsets.update({number: offsets[number] + 3600}))
signal.signal(signal.SIGUSR2, lambda number, _: offsets.update({number: -offsets[number]}))
sys.exit(main())
"""
STEADY_JUMP_SIGNAL, WALL_JUMP_SIGNAL = signal.SIGUSR1, signal.SIGUSR2


def start_skewed_node(bundle, endpoint, offset):
    """Start the real `safe-node serve`, with both clocks `offset` seconds from this machine's."""
    command = [sys.executable, "-c", SKEWED_NODE_SCRIPT, str(offset), "serve", bundle, "--quiet"]
    return subprocess.Popen([*command, "--bind", endpoint], stdout=subprocess.PIPE, text=True)


class FaultyProxy(threading.Thread):
    """Forwards messages. `delay_plans[direction]` lists, per message, the delay of each copy."""

    def __init__(self, node_endpoint):
        super().__init__(daemon=True)
        self._node_endpoint, self._router = node_endpoint, transport.listen("tcp://127.0.0.1:0")
        self.endpoint = transport.get_bound_endpoint(self._router)
        self.delay_plans = {"request": [], "reply": []}
        self.pending, self.is_finished = [], False
        self._dealers, self._sequence = {}, itertools.count()
        self.start()

    def run(self):
        while not self.is_finished:
            poll_items = [
                (candidate, zmq.POLLIN) for candidate in (self._router, *self._dealers.values())
            ]
            for socket, _ in zmq.zmq_poll(poll_items, 1 if self.pending else 50):
                if socket is self._router:
                    self._schedule("request", *socket.recv_multipart())
                else:
                    (peer,) = [
                        peer for peer, candidate in self._dealers.items() if candidate is socket
                    ]
                    self._schedule("reply", peer, socket.recv())
            while self.pending and self.pending[0][0] <= time.perf_counter():
                self._deliver(*heapq.heappop(self.pending)[2:])
        for socket in (self._router, *self._dealers.values()):
            socket.close()

    def _schedule(self, direction, peer, frame):
        plan = self.delay_plans[direction]
        for delay in plan.pop(0) if plan else [0]:
            entry = time.perf_counter() + delay, next(self._sequence), direction, peer, frame
            heapq.heappush(self.pending, entry)

    def _deliver(self, direction, peer, frame):
        if direction == "reply":
            return transport.send_reply(self._router, peer, frame)
        dealer = self._dealers.pop(peer, None) or transport.connect(self._node_endpoint)
        self._dealers[peer] = dealer
        if len(self._dealers) > 16:
            self._dealers.pop(next(iter(self._dealers))).close()
        return dealer.poll(1000, zmq.POLLOUT) and transport.try_send(dealer, frame)
