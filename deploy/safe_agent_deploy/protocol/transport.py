"""ZeroMQ sockets that never block past a deadline, and need keys for any non-loopback address.

`keys` is a directory from `safe-node keygen`. It enables encryption and mutual authentication.
A `deadline` is a `time.monotonic` value.
"""

import ipaddress
import os
import re
import select
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq
import zmq.backend

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.protocol.buffer_limit import BufferLimit

MAX_FRAME_BYTES = 1_000_000
_BUSY_WAIT_SECONDS, _BUSY_WAIT_BACKOFF_SECONDS = 3e-4, 0.5
_HIGH_WATER_MARK = 256
_MAX_BATCH_SIZE = 16
"""A ROUTER fair-queues its peers, so a stop on a separate socket is among the first few."""
_MAX_EXTRA_FRAMES = 8
"""Frames of a message beyond these stay charged to its connection, so repeating them ends it."""

# Resolved once, for the hot path. `zmq.Socket.send` only adds options that are not used.
_FD, _SRCFD = zmq.FD, int(zmq.MessageOption.SRCFD)
_POLLIN, _NOBLOCK, _SNDMORE = map(int, (zmq.POLLIN, zmq.NOBLOCK, zmq.SNDMORE))
_send = zmq.backend.Socket.send

Socket = zmq.Socket[bytes]
KeyDirectory = str | os.PathLike[str] | None


class _Listener(zmq.Socket[bytes]):
    """A bound socket that removes its ipc file on close, which ZeroMQ does not."""

    buffer_limit: BufferLimit
    ipc_file: tuple[Path, os.stat_result] | None = None
    receive_timeout: float | None = None
    """The current `rcvtimeo`, in seconds."""

    def close(self, linger: int | None = None) -> None:
        if self.ipc_file:
            (path, bound_stat), self.ipc_file = self.ipc_file, None
            with suppress(OSError):
                if os.path.samestat(path.lstat(), bound_stat):
                    path.unlink()
        super().close(linger)


def listen(
    endpoint: str,
    keys: KeyDirectory = None,
    max_frame_bytes: int = MAX_FRAME_BYTES,
    socket_type: int = zmq.ROUTER,
) -> Socket:
    """Return a socket bound to `endpoint`. Port 0 selects a free port; see `get_bound_endpoint`.

    A peer that sends a frame above `max_frame_bytes` is disconnected. So is one that exceeds the
    `BufferLimit`, which only `receive_batch` credits.

    Raises:
        UserError: `endpoint` is invalid or in use, or it needs `keys`.
    """
    address = _resolve_endpoint(endpoint, keys)
    path = Path(address.removeprefix("ipc://")) if address.startswith("ipc://") else None
    if path:
        _require_unused_path(path)
    if keys is None:
        server = _Listener(zmq.Context.instance(), socket_type)
    else:
        from safe_agent_deploy.protocol.keys import create_secure_server

        server = create_secure_server(_Listener, socket_type, Path(keys))
    _limit_queues(server)
    server.maxmsgsize = max_frame_bytes
    server.buffer_limit = BufferLimit(server, max_frame_bytes)
    # The socket file must be private from its creation.
    umask = os.umask(0o077) if path else None
    try:
        server.bind(address)
    except zmq.ZMQError as error:
        server.close()
        reason = zmq.strerror(error.errno or 0).lower()
        raise UserError(f"cannot listen on {endpoint}: {reason}; choose another --bind") from None
    finally:
        if umask is not None:
            os.umask(umask)
    if path:
        server.ipc_file = path.absolute(), path.lstat()
    server.buffer_limit.start(get_bound_endpoint(server))
    return server


def get_bound_endpoint(router: Socket) -> str:
    """Return the endpoint of a socket from `listen`, with its actual port."""
    return router.get_string(zmq.LAST_ENDPOINT)


def connect(endpoint: str, keys: KeyDirectory = None, socket_type: int = zmq.DEALER) -> Socket:
    """Return a socket that queues nothing while the server is absent or rejects it.

    It sets no size limit: after a frame above the limit, ZeroMQ would never reconnect.
    """
    address, options = _resolve_endpoint(endpoint, keys), {}
    if keys is not None:
        from safe_agent_deploy.protocol.keys import get_client_options

        options = get_client_options(Path(keys))
    peer: Socket = zmq.Context.instance().socket(socket_type)
    _limit_queues(peer)
    peer.immediate = True
    peer.reconnect_ivl = 20
    try:
        for option, value in options.items():
            peer.set(option, value)
        peer.connect(address)
    except zmq.ZMQError as error:
        peer.close()
        raise UserError(f"cannot connect to {endpoint}: {zmq.strerror(error.errno or 0)}") from None
    return peer


def wait_until_ready(peer: Socket, event: int, deadline: float) -> bool:
    """Wait for the poll `event` on `peer`. Return False if `deadline` passes first."""
    poll_items, descriptor = [(peer, event)], peer.get(_FD)
    while (remaining := deadline - time.monotonic()) > 0:
        if zmq.zmq_poll(poll_items, 0):
            return True
        _wait_for_descriptor(descriptor, remaining)
    return False


class DeadlineReceiver:
    """Receives from a DEALER with a deadline and minimal latency."""

    def __init__(self, dealer: Socket) -> None:
        self.dealer, self._descriptor = dealer, dealer.get(_FD)
        self._poll_items = [(dealer, int(zmq.POLLIN))]
        self._backoff_end_time = 0.0

    def receive(self, deadline: float) -> bytes | None:
        """Return the next frame, or None at `deadline`, in fewer calls than a poll and `recv`."""
        self._busy_wait(deadline)
        while (remaining := deadline - time.monotonic()) > 0:
            if not zmq.zmq_poll(self._poll_items, 0):
                _wait_for_descriptor(self._descriptor, remaining)
            try:
                return self.dealer.recv(_NOBLOCK)
            except zmq.Again:
                continue
        return None

    def _busy_wait(self, deadline: float) -> None:
        """Poll before blocking, since waking an idle core doubles the round-trip time."""
        now = time.monotonic()
        end_time = min(now + _BUSY_WAIT_SECONDS, deadline) if now >= self._backoff_end_time else now
        while now < end_time and not zmq.zmq_poll(self._poll_items, 0):
            os.sched_yield()
            now = time.monotonic()
        # Under load a yield loses a whole time slice, and a blocked thread is scheduled sooner.
        if now > end_time + 2 * _BUSY_WAIT_SECONDS:
            self._backoff_end_time = now + _BUSY_WAIT_BACKOFF_SECONDS


def _wait_for_descriptor(descriptor: Any, timeout: float) -> None:
    """Block on `descriptor`. pyzmq's waits have 1 ms resolution and restart on each signal."""
    try:
        select.select((descriptor,), (), (), min(timeout, 60))
    except ValueError:  # The descriptor is too high for `select`.
        time.sleep(min(timeout, 1e-4))


def try_send(dealer: Socket, frame: bytes) -> bool:
    """Send without blocking. Return False if there is no server or its queue is full."""
    try:
        _send(dealer, frame, _NOBLOCK)
    except zmq.Again:
        return False
    return True


def is_readable(peer: Socket) -> bool:
    """Equivalent to `poll(0)`, which would construct a poller on each call."""
    return bool(zmq.zmq_poll([(peer, _POLLIN)], 0))


def receive_batch(router: Socket, timeout: float) -> list[tuple[bytes, bytes]]:
    """Wait up to `timeout` seconds, and return each queued message's sender and first frame."""
    assert isinstance(router, _Listener)
    if timeout != router.receive_timeout:
        router.rcvtimeo = max(int(timeout * 1000), 0)
        router.receive_timeout = timeout
    record_delivery = router.buffer_limit.record_delivery
    batch: list[tuple[bytes, bytes]] = []
    try:
        while True:
            peer, frame = router.recv(), router.recv(0, False)
            descriptor, payload = frame.get(_SRCFD), frame.bytes
            batch.append((peer, payload))
            record_delivery(descriptor, len(payload))
            extra_frame_count = 0
            while frame.more:
                frame = router.recv(0, False)
                if (extra_frame_count := extra_frame_count + 1) <= _MAX_EXTRA_FRAMES:
                    record_delivery(descriptor, len(frame))
            if len(batch) == _MAX_BATCH_SIZE or not is_readable(router):
                return batch
    except zmq.Again:
        return batch


def send_reply(router: Socket, peer: bytes, frame: bytes) -> None:
    """Send `frame` to `peer`. It never blocks: a ROUTER drops it if `peer` is slow or gone."""
    _send(router, peer, _SNDMORE)
    _send(router, frame)


def _limit_queues(zmq_socket: Socket) -> None:
    zmq_socket.linger = 0
    zmq_socket.sndhwm = zmq_socket.rcvhwm = _HIGH_WATER_MARK


def _resolve_endpoint(endpoint: str, keys: KeyDirectory) -> str:
    if re.fullmatch(r"ipc://[^@*\0][^\0]*", endpoint):
        return endpoint
    hint = "valid: tcp://127.0.0.1:PORT, ipc://PATH"
    match = re.fullmatch(r"tcp://([\w.-]+|\*):([0-9]{1,5}|\*)", endpoint, re.ASCII)
    if not match or (match[2] != "*" and int(match[2]) > 65535):
        raise UserError(f"{endpoint!r} is not an endpoint; {hint}, and with keys tcp://HOST:PORT")
    host = "127.0.0.1" if match[1] == "localhost" else match[1]
    if keys is None and not _is_loopback(host):
        raise UserError(
            f"{endpoint} is not on loopback, so it needs --keys DIR from `safe-node keygen DIR`; "
            f"without keys, {hint}"
        )
    return f"tcp://{host}:{match[2]}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        return False


def _require_unused_path(path: Path) -> None:
    """ZeroMQ would delete anything at `path`, including a running node's socket."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(1)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                return
    if path.exists() or path.is_symlink():
        raise UserError(f"cannot listen on ipc://{path}: it is in use; choose another --bind")
