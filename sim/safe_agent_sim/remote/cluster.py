"""Vectorized envs that are sharded over servers, which step concurrently."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any

import numpy as np

from safe_agent_deploy.core.arrays import Floats, Mask
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.protocol.transport import KeyDirectory
from safe_agent_sim.common.stateful import State
from safe_agent_sim.envs.step_metrics import list_metric_names
from safe_agent_sim.envs.vec_env import StepResult, VecEnv
from safe_agent_sim.remote import messages
from safe_agent_sim.remote.messages import (
    EncodedArray,
    EnvRequest,
    EnvSnapshot,
    OpenRequest,
    ResetRequest,
    SaveStateRequest,
    SetCurriculumRequest,
    SetFastPhysicsRequest,
    SetIntegratorRequest,
    StepRequest,
    TaskIdentity,
)
from safe_agent_sim.remote.shard import ServerConnection, ServerLostError, Shard
from safe_agent_sim.tasks.env_factory import EnvFactory

MAX_SERVERS = 16
_CONNECT_TIMEOUT_SECONDS, _RETRY_INTERVAL_SECONDS = 10.0, 0.5
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Servers:
    """The simulation servers to train on, and their timeouts."""

    endpoints: Sequence[str] = ()
    keys: KeyDirectory = None
    """A directory from `safe-node keygen`. Required for any address but loopback."""
    timeout: float = 60.0
    """The reply timeout in seconds, after which a server is considered lost."""
    wait: float = 120.0
    """The time in seconds to wait for a lost server to reconnect."""

    def __post_init__(self) -> None:
        if isinstance(self.endpoints, str) or len(self.endpoints) > MAX_SERVERS:
            raise UserError(f"give a list of at most {MAX_SERVERS} simulation servers")
        if not (0 < self.timeout <= 3600 and 0 <= self.wait <= 86_400):
            raise UserError(
                "a server's timeout must be above 0 and at most 3600 seconds, and the wait for it "
                f"from 0 to 86400; got {self.timeout:g} and {self.wait:g}"
            )


class SimulationCluster:
    """Splits each env into `shard_count` shards, and assigns them round-robin to any servers.

    Results depend only on `shard_count`, so a run can move between servers.
    """

    def __init__(self, env_factory: EnvFactory, servers: Servers, shard_count: int) -> None:
        self._env_factory, self._servers, self._shard_count = env_factory, servers, shard_count
        self._connections = [
            ServerConnection(
                endpoint, servers.keys, servers.timeout, TaskIdentity.from_env_factory(env_factory)
            )
            for endpoint in servers.endpoints
        ]
        self._shards: list[Shard] = []

    def create_env(
        self, num_envs: int, seed: int, threads: int, with_metrics: bool = False
    ) -> VecEnv:
        """Create a vectorized env. Raises UserError if a server does not accept its shard."""
        if self._shard_count == 1 and not self._connections:
            factory = self._env_factory.enable_metrics() if with_metrics else self._env_factory
            return factory.create_env(num_envs, seed, threads)
        count = min(self._shard_count, num_envs)
        bounds = [num_envs * index // count for index in range(count + 1)]
        seeds = [seed, *np.random.SeedSequence(seed).generate_state(count - 1).tolist()]
        shards = {}
        connections: Iterator[ServerConnection | None] = cycle(self._connections or [None])
        for index, (start, stop) in enumerate(pairwise(bounds)):
            connection = next(connections)
            open_request = OpenRequest(
                messages.VERSION, stop - start, seeds[index], threads, with_metrics
            )
            self._shards.append(shard := Shard(self._env_factory, open_request, connection))
            shards[shard] = slice(start, stop)
            try:
                shard.attach(min(self._servers.timeout, _CONNECT_TIMEOUT_SECONDS))
            except ServerLostError as error:
                raise UserError(
                    f"the server at {connection and connection.endpoint} {error}"
                ) from None
        metric_names = list_metric_names(self._env_factory.task) if with_metrics else []
        task = self._env_factory.task
        has_curriculum = bool(task and task.config.terrain)
        return ShardedVecEnv(self._env_factory.spec, num_envs, shards, metric_names, has_curriculum)

    @property
    def failure_summary(self) -> str:
        """Each lost server and the reason. Its envs are simulated in this process meanwhile."""
        lost = (connection for connection in self._connections if connection.failure_reason)
        return "; ".join(
            f"the server at {connection.endpoint} {connection.failure_reason}"
            for connection in lost
        )

    def reconnect_servers(
        self, interrupted: threading.Event, is_out_of_time: Callable[[], bool]
    ) -> None:
        """Wait for the lost servers and reattach their shards, or raise `ServerLostError`.

        Call it only directly after every env has loaded its state.
        """
        failures, wait = self.failure_summary, self._servers.wait
        _log.warning("Saved, because %s. Waiting up to %g s.", failures, wait)
        deadline = time.monotonic() + wait
        while not (interrupted.is_set() or is_out_of_time()):
            for connection in self._connections:
                if connection.failure_reason:
                    self._reattach(connection)
            if not self.failure_summary:
                _log.warning("All servers reconnected. Resuming.")
                return
            if time.monotonic() >= deadline:
                raise ServerLostError(f"{failures}, and did not reconnect within {wait:g} s")
            interrupted.wait(_RETRY_INTERVAL_SECONDS)

    def close(self) -> None:
        """Free every shard's envs on its server, and disconnect."""
        for shard in self._shards:
            shard.close()

    def _reattach(self, connection: ServerConnection) -> None:
        try:
            for shard in self._shards:
                if shard.connection is connection:
                    shard.close()
                    shard.attach(_RETRY_INTERVAL_SECONDS)
        except ServerLostError:
            return
        except UserError as error:
            raise ServerLostError(error) from None
        connection.failure_reason = None


class ShardedVecEnv:
    """A `VecEnv` that sends each request to all shards before it waits for their replies."""

    terms = None

    def __init__(
        self,
        spec: Spec,
        num_envs: int,
        shards: dict[Shard, slice],
        metric_names: Sequence[str] = (),
        has_curriculum: bool = False,
    ) -> None:
        self.spec, self.num_envs = spec, num_envs
        self._shards, self._has_curriculum = shards, has_curriculum
        self.metric_names = metric_names
        self.metric_values: Floats = np.full((num_envs, len(metric_names)), np.nan)

    def reset(self, reset_mask: Mask | None = None) -> Floats:
        masks = (
            None if reset_mask is None else EncodedArray.from_numpy(reset_mask[rows])
            for rows in self._shards.values()
        )
        return self._concatenate_shards(self._exchange([ResetRequest(mask) for mask in masks]))[0]

    def step(self, actions: Floats) -> StepResult:
        requests = [
            StepRequest(EncodedArray.from_numpy(actions[rows])) for rows in self._shards.values()
        ]
        replies = self._exchange(requests)
        for rows, arrays in zip(self._shards.values(), replies, strict=True):
            # A server of an earlier release ignores `OpenRequest.with_metrics`.
            has_metrics = self.metric_names and len(arrays) > len(StepResult._fields)
            self.metric_values[rows] = arrays[-1] if has_metrics else np.nan
        return StepResult(*self._concatenate_shards([*map(messages.decode_step, replies)]))

    def set_integrator(self, use_euler: bool) -> None:
        self._exchange([SetIntegratorRequest(use_euler)] * len(self._shards))

    def set_curriculum_progress(self, progress: float) -> None:
        if self._has_curriculum:
            self._exchange([SetCurriculumRequest(progress)] * len(self._shards))

    def set_fast_physics(self, enabled: bool) -> None:
        self._exchange([SetFastPhysicsRequest(enabled)] * len(self._shards))

    def state_dict(self) -> State:
        states: list[State] = self._exchange([SaveStateRequest()] * len(self._shards))
        # A single shard's state equals a local env's, so a run can switch between the two.
        return states[0] if len(states) == 1 else {"shares": states}

    def load_state_dict(self, state: State) -> None:
        states = [state] if len(self._shards) == 1 else state["shares"]
        self._exchange([EnvSnapshot.from_state(shard_state) for shard_state in states])

    def _concatenate_shards(self, parts: Sequence[Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
        if len(parts) == 1:
            return parts[0]
        return [np.concatenate(field) for field in zip(*parts, strict=True)]

    def _exchange(self, requests: Sequence[EnvRequest]) -> list[Any]:
        for shard, request in zip(self._shards, requests, strict=True):
            shard.send(request)
        return [shard.receive() for shard in self._shards]
