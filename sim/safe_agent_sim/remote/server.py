"""The simulation server, which serves batches of envs of one task, one request at a time."""

import logging
import os
import threading
import time
from dataclasses import dataclass

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.protocol import transport
from safe_agent_deploy.protocol.messages import ErrorResponse, encode
from safe_agent_sim.envs.vec_env import VecEnv
from safe_agent_sim.remote import messages
from safe_agent_sim.remote.messages import CloseRequest, OpenRequest, Reply, Request, TaskIdentity
from safe_agent_sim.tasks.env_factory import EnvFactory

MAX_BATCHES = 64
MAX_ENVS = 8192
IDLE_TIMEOUT_SECONDS = 300.0

_log = logging.getLogger(__name__)


@dataclass
class _EnvBatch:
    env: VecEnv
    last_request_time: float


class SimulationServer:
    """Holds at most `MAX_ENVS` envs, and frees a batch after `idle_timeout` s without a request."""

    def __init__(self, env_factory: EnvFactory, idle_timeout: float = IDLE_TIMEOUT_SECONDS) -> None:
        self._env_factory = env_factory
        self._identity = TaskIdentity.from_env_factory(env_factory)
        self._idle_timeout = idle_timeout
        self._batches: dict[bytes, _EnvBatch] = {}

    def run(self, router: transport.Socket, shutdown: threading.Event) -> None:
        """Serve requests from `router` until `shutdown` is set."""
        while not shutdown.is_set():
            for peer, frame in transport.receive_batch(router, timeout=0.1):
                if reply := self.handle_request(peer, frame, time.monotonic()):
                    transport.send_reply(router, peer, encode(reply))
            self.free_idle_batches(time.monotonic())

    def handle_request(self, peer: bytes, frame: bytes, now: float) -> Reply | None:
        """Return the reply to `frame` from `peer` at the monotonic time `now`, if it has one."""
        try:
            return self._dispatch_request(peer, messages.REQUEST_DECODER.decode(frame), now)
        except Exception as error:
            # One client's request, or one env's exception, must not end the other clients' runs.
            reason = str(error) if isinstance(error, UserError) else repr(error)
            _log.warning("rejected a request: %.500s", reason)
            self._batches.pop(peer, None)
            return ErrorResponse(reason[:500])

    def free_idle_batches(self, now: float) -> None:
        """Free the batches whose idle timeout has expired at the monotonic time `now`."""
        for peer, batch in list(self._batches.items()):
            if now - batch.last_request_time > self._idle_timeout:
                del self._batches[peer]
                _log.info("freed an idle batch of %d envs", batch.env.num_envs)

    def _dispatch_request(self, peer: bytes, request: Request, now: float) -> Reply | None:
        if isinstance(request, OpenRequest | CloseRequest):
            self._batches.pop(peer, None)
            return (
                self._open_batch(peer, request, now) if isinstance(request, OpenRequest) else None
            )
        if not (batch := self._batches.get(peer)):
            raise UserError("it holds no batch for this connection; it may have restarted")
        batch.last_request_time = now
        return messages.execute_request(batch.env, request)

    def _open_batch(self, peer: bytes, request: OpenRequest, now: float) -> TaskIdentity:
        env_count = sum(batch.env.num_envs for batch in self._batches.values())
        if len(self._batches) >= MAX_BATCHES or env_count + request.num_envs > MAX_ENVS:
            raise UserError(
                f"no capacity for {request.num_envs:,} more envs: it holds {env_count:,} of "
                f"at most {MAX_ENVS:,}, in {len(self._batches)} of at most {MAX_BATCHES} batches"
            )
        threads = min(request.threads, len(os.sched_getaffinity(0)))
        env = messages.open_env(self._env_factory, request, threads)
        self._batches[peer] = _EnvBatch(env, now)
        _log.info("opened a batch of %d envs", request.num_envs)
        return self._identity
