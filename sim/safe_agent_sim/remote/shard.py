"""One server's subset of the envs of a `VecEnv`, with failover to this process.

A shard logs the last state that it loaded and every request since. When its server is lost, it
replays the log locally and continues from there, so the current iteration has the same result.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import zmq
from msgspec import DecodeError
from msgspec.structs import replace

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.protocol import transport
from safe_agent_deploy.protocol.messages import ErrorResponse, encode
from safe_agent_sim.envs.step_metrics import list_metric_names
from safe_agent_sim.envs.vec_env import VecEnv
from safe_agent_sim.remote import messages
from safe_agent_sim.remote.messages import (
    ArraysReply,
    CloseRequest,
    EnvRequest,
    EnvSnapshot,
    OpenRequest,
    Reply,
    Request,
    ResetRequest,
    Result,
    SaveStateRequest,
    SetCurriculumRequest,
    SetFastPhysicsRequest,
    SetIntegratorRequest,
    StepRequest,
    TaskIdentity,
)
from safe_agent_sim.tasks.env_factory import EnvFactory

_POLL_INTERVAL_MS = 100
"""The maximum time that a receive blocks before it checks the connection."""


class ServerLostError(Exception):
    """The server failed. The message is a predicate that follows the server's name."""


@dataclass
class ServerConnection:
    """The endpoint and status of one server, shared by its shards."""

    endpoint: str
    keys: transport.KeyDirectory
    timeout: float
    """The reply timeout, in seconds."""
    expected_identity: TaskIdentity
    failure_reason: str | None = None
    """Why the server is considered lost, or None."""

    @property
    def is_local(self) -> bool:
        return self.endpoint.startswith(("ipc://", "tcp://127.", "tcp://localhost:"))


class Shard:
    """Each `send` must be followed by one `receive`. Without `connection`, it simulates locally."""

    def __init__(
        self,
        env_factory: EnvFactory,
        open_request: OpenRequest,
        connection: ServerConnection | None,
    ) -> None:
        self.connection = connection
        self._env_factory, self._open_request = env_factory, open_request
        self._request_log: list[EnvRequest] = []
        self._pending_request: EnvRequest = SaveStateRequest()
        self._dealer: transport.Socket | None = None
        self._local_env: VecEnv | None = None
        spec, column = env_factory.spec, (open_request.num_envs,)
        observation, costs = (*column, spec.state_size), (*column, len(spec.constraints))
        step = [observation, column, costs, column, column, column, column, costs]
        metrics = (*column, len(list_metric_names(env_factory.task)))
        self._reply_shapes: dict[type, list[Sequence[tuple[int, ...]]]] = {
            StepRequest: [step, [*step, column], [*step, column, metrics]],
            ResetRequest: [[observation]],
            SetIntegratorRequest: [[]],
            SetFastPhysicsRequest: [[]],
            SetCurriculumRequest: [[]],
            EnvSnapshot: [[]],
        }
        """By request type, each valid list of the reply's array shapes."""

    def attach(self, timeout: float) -> None:
        """Move the envs to the server, which must accept within `timeout` s, or raise."""
        if self._dealer or not (connection := self.connection):
            return
        self._dealer = transport.connect(connection.endpoint, connection.keys)
        self._dealer.rcvtimeo = _POLL_INTERVAL_MS
        try:
            if not transport.wait_until_ready(
                self._dealer, zmq.POLLOUT, time.monotonic() + timeout
            ):
                keys = ", or the keys do not match" if connection.keys else ""
                raise ServerLostError(
                    f"does not answer: `safe-agent sim` is not running there{keys}"
                )
            # A remote host runs no learner, so it can use every core.
            threads = self._open_request.threads if connection.is_local else 0
            self._send_request(replace(self._open_request, threads=threads))
            if not isinstance(identity := self._receive_reply(connection), TaskIdentity):
                raise ServerLostError("is not a simulation server")
            if difference := connection.expected_identity.find_difference(identity):
                raise UserError(
                    f"the server at {connection.endpoint} has another task: {difference}"
                )
            if self._local_env:
                self._request_log = [EnvSnapshot.from_state(self._local_env.state_dict())]
            for request in self._request_log:
                self._send_request(request)
                self._receive_result(connection, request)
        except BaseException:
            self.close()
            raise
        self._local_env = None

    def send(self, request: EnvRequest) -> None:
        """Start `request` without waiting for its result."""
        self._pending_request = request
        if self.connection and self._dealer:
            try:
                if self.connection.failure_reason:
                    raise ServerLostError(self.connection.failure_reason)
                self._send_request(request)
            except ServerLostError as error:
                self._mark_lost(self.connection, error)

    def receive(self) -> Result:
        """Return the result of the last request, computed locally if the server is lost."""
        request = self._pending_request
        if self.connection and self._dealer:
            try:
                result = self._receive_result(self.connection, request)
            except ServerLostError as error:
                self._mark_lost(self.connection, error)
            else:
                if isinstance(request, EnvSnapshot):
                    self._request_log.clear()
                if not isinstance(request, SaveStateRequest):
                    self._request_log.append(request)
                return result
        env = self._local_env or self._create_local_env()
        return messages.unpack_reply(messages.execute_request(env, request))

    def close(self) -> None:
        """Free the envs on the server, and disconnect."""
        if self._dealer:
            with suppress(ServerLostError):
                self._send_request(CloseRequest())
            self._dealer.close(linger=_POLL_INTERVAL_MS)
            self._dealer = None

    def _mark_lost(self, connection: ServerConnection, error: ServerLostError) -> None:
        connection.failure_reason = str(error)
        self.close()

    def _create_local_env(self) -> VecEnv:
        env = messages.open_env(self._env_factory, self._open_request, self._open_request.threads)
        for request in self._request_log:
            messages.execute_request(env, request)
        self._local_env, self._request_log = env, []
        return env

    def _send_request(self, request: Request) -> None:
        assert self._dealer
        frame = encode(request)
        if len(frame) > messages.MAX_FRAME_BYTES:
            raise ServerLostError(
                f"cannot accept a state of {len(frame):,} bytes; use fewer robots"
            )
        if not transport.try_send(self._dealer, frame):
            raise ServerLostError("closed the connection")

    def _receive_reply(self, connection: ServerConnection) -> Reply:
        assert self._dealer
        # Count polls, not wall time, so that suspending this process causes no timeout.
        for _ in range(max(round(connection.timeout * 1000 / _POLL_INTERVAL_MS), 1)):
            try:
                reply: Reply = messages.REPLY_DECODER.decode(self._dealer.recv())
            except zmq.Again:
                if not self._dealer.poll(0, zmq.POLLIN | zmq.POLLOUT):
                    raise ServerLostError("closed the connection") from None
                continue
            except (DecodeError, *messages.DECODING_ERRORS) as error:
                raise ServerLostError(f"sent an unreadable reply: {error!s:.200}") from None
            if isinstance(reply, ErrorResponse):
                raise ServerLostError(f"refused a request: {reply.reason:.500}")
            return reply
        raise ServerLostError(f"did not reply within {connection.timeout:g} s")

    def _receive_result(self, connection: ServerConnection, request: EnvRequest) -> Result:
        reply = self._receive_reply(connection)
        try:
            if isinstance(reply, ArraysReply):
                shapes = [array.shape for array in reply.arrays]
                if shapes in self._reply_shapes.get(type(request), []):
                    return messages.unpack_reply(reply)
            elif isinstance(reply, EnvSnapshot) and isinstance(request, SaveStateRequest):
                return messages.unpack_reply(reply)
        except messages.DECODING_ERRORS as error:
            raise ServerLostError(f"sent an unreadable reply: {error!r:.200}") from None
        raise ServerLostError("sent a reply that does not match the request")
