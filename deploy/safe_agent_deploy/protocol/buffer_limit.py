"""Disconnects a peer for which libzmq buffers too many undelivered bytes.

libzmq limits a frame's size and the number of complete messages, but buffers any number of frames
of an incomplete message, and reports none of them. So a thread compares the bytes that libzmq has
read from each connection, which Linux counts, with the bytes that it has delivered from it.
"""

import fcntl
import mmap
import os
import socket
import struct
import sys
import termios
import threading
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import zmq

MAX_BACKLOG_BYTES = 32_000_000
"""The most that may be buffered for one connection in addition to one frame of the maximum size."""

_POLL_INTERVAL_MS = 20
_FRAME_OVERHEAD_BYTES = 64
"""Above the 42 bytes that ZMTP and CURVE add to a frame."""
_MAX_AMPLIFICATION = 32
"""An empty frame is 2 bytes on the wire and 64 in memory."""
_SO_PEEK_OFF, _INITIAL_PEEK_OFFSET = 42, 2**31 - 1
_TCP_INFO_BYTES_RECEIVED = struct.Struct("128xQ")
_ZERO_LINGER = struct.pack("ii", 1, 0)
_MONITOR_EVENT = struct.Struct("=HI")


class _Connection:
    """A duplicate of an accepted descriptor, which stays valid if libzmq closes its own."""

    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        self.memory_bytes = 0
        self._received_bytes = self._read_bytes = self._credit_offset = 0
        self._peek_offset = 0
        self._is_unix = stream.family == socket.AF_UNIX

    def update(self, delivered_bytes: int, resident_growth: int) -> None:
        """Read the kernel's counters. `delivered_bytes` must have been read before this call."""
        previous_read_bytes = self._read_bytes
        if self._is_unix:
            self._update_unix_counters()
        else:
            self._update_tcp_counters()
        # Surplus credit, from overestimated overhead or a previous connection, is discarded.
        self._credit_offset = max(self._credit_offset, delivered_bytes - self._received_bytes)
        new_bytes = max(self._read_bytes - previous_read_bytes, 0)
        self.memory_bytes = min(
            self.memory_bytes + min(max(resident_growth, 0), _MAX_AMPLIFICATION * new_bytes),
            _MAX_AMPLIFICATION * self.get_buffered_bytes(delivered_bytes),
        )

    def get_buffered_bytes(self, delivered_bytes: int) -> int:
        return max(self._read_bytes - (delivered_bytes - self._credit_offset), 0)

    def _update_unix_counters(self) -> None:
        """Each read decreases the peek offset (see socket(7)), which libzmq does not use."""
        offset = max(self.stream.getsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF), 0)
        self._received_bytes += max(self._peek_offset - offset, 0)
        self._read_bytes, self._peek_offset = self._received_bytes, offset
        if offset < _INITIAL_PEEK_OFFSET // 2:
            self.stream.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, _INITIAL_PEEK_OFFSET)
            self._peek_offset = _INITIAL_PEEK_OFFSET

    def _update_tcp_counters(self) -> None:
        layout = _TCP_INFO_BYTES_RECEIVED
        info = self.stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, layout.size)
        (self._received_bytes,) = layout.unpack(info)
        unread = fcntl.ioctl(self.stream, termios.FIONREAD, bytes(4))
        self._read_bytes = self._received_bytes - int.from_bytes(unread, sys.byteorder)


class BufferLimit:
    """Create it before `server` binds, and `start` it after. It ends when `server` is closed."""

    def __init__(self, server: zmq.Socket[bytes], max_frame_bytes: int) -> None:
        # Below this, the high-water mark blocks a sender of complete messages, and none is lost.
        queue_bytes = (int(server.get(zmq.RCVHWM)) + 16) * (max_frame_bytes + _FRAME_OVERHEAD_BYTES)
        self._max_bytes = max_frame_bytes + min(queue_bytes, MAX_BACKLOG_BYTES)
        self._max_memory_bytes = self._max_bytes + MAX_BACKLOG_BYTES
        self._delivered_bytes: defaultdict[int, int] = defaultdict(int)
        self._connections: dict[int, _Connection | None] = {}
        address = f"inproc://monitor-{uuid.uuid4()}"
        events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED
        server.monitor(address, events)
        self._monitor: zmq.Socket[bytes] = server.context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # A full queue would block libzmq's I/O thread.
        self._monitor.connect(address)

    def record_delivery(self, descriptor: int, byte_count: int) -> None:
        """Credit the connection on `descriptor` with a frame that the application received."""
        self._delivered_bytes[descriptor] += byte_count + _FRAME_OVERHEAD_BYTES

    def start(self, endpoint: str) -> None:
        """Start the thread that checks the connections to `endpoint`."""
        threading.Thread(
            target=self._run, args=[endpoint], name="buffer-limit", daemon=True
        ).start()

    def _run(self, endpoint: str) -> None:
        with self._monitor, Path("/proc/self/statm").open("rb", buffering=0) as statm:
            resident_bytes = 0
            while self._process_events():
                previous_bytes = resident_bytes
                resident_bytes = int(os.pread(statm.fileno(), 128, 0).split()[1]) * mmap.PAGESIZE
                for descriptor in self._connections:
                    # On an error, such as a descriptor that is already closed, retry next time.
                    with suppress(OSError):
                        self._check_connection(
                            descriptor, endpoint, resident_bytes - previous_bytes
                        )
        for descriptor in list(self._connections):
            self._remove_connection(descriptor)

    def _process_events(self) -> bool:
        """Wait for one interval, or while there is no connection. False once the server closes."""
        timeout_ms = _POLL_INTERVAL_MS if self._connections else -1
        while zmq.zmq_poll([(self._monitor, zmq.POLLIN)], timeout_ms):
            event, descriptor = _MONITOR_EVENT.unpack(self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_MONITOR_STOPPED:
                return False
            self._remove_connection(descriptor)
            if event == zmq.EVENT_ACCEPTED:
                self._connections[descriptor] = None
            timeout_ms = 0
        return True

    def _remove_connection(self, descriptor: int) -> None:
        if connection := self._connections.pop(descriptor, None):
            connection.stream.close()

    def _check_connection(self, descriptor: int, endpoint: str, resident_growth: int) -> None:
        if not (connection := self._connections[descriptor]):
            connection = _Connection(_duplicate_stream(descriptor, endpoint))
            self._connections[descriptor] = connection
        connection.update(self._delivered_bytes.get(descriptor, 0), resident_growth)
        buffered_bytes = connection.get_buffered_bytes(self._delivered_bytes.get(descriptor, 0))
        if buffered_bytes > self._max_bytes or connection.memory_bytes > self._max_memory_bytes:
            # libzmq reads end-of-file and frees the incomplete message. A zero linger time makes
            # the close a reset, without which a sender that never reads would block.
            connection.stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ZERO_LINGER)
            connection.stream.shutdown(socket.SHUT_RDWR)


def _duplicate_stream(descriptor: int, endpoint: str) -> socket.socket:
    """Raises `OSError` if `descriptor` was reused for anything but a connection to `endpoint`."""
    duplicate = os.dup(descriptor)
    try:
        stream = socket.socket(fileno=duplicate)
    except OSError:
        os.close(duplicate)
        raise
    name = stream.getsockname()
    suffix = f":{name[1]}" if isinstance(name, tuple) else f"ipc://{name}"
    if not endpoint.endswith(suffix):
        stream.close()
        raise OSError(f"descriptor {descriptor} is not connected to {endpoint}")
    return stream
