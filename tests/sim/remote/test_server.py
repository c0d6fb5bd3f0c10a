import shutil
import threading
from contextlib import closing, contextmanager

import msgspec
import numpy as np
import pytest

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.protocol import keys, transport
from safe_agent_deploy.protocol.messages import ErrorResponse, encode
from safe_agent_sim.model.task import list_builtin_tasks
from safe_agent_sim.remote.cluster import Servers, SimulationCluster
from safe_agent_sim.remote.messages import (
    ArraysReply,
    CloseRequest,
    EncodedArray,
    EnvSnapshot,
    OpenRequest,
    ResetRequest,
    StepRequest,
    TaskIdentity,
)
from safe_agent_sim.remote.server import MAX_BATCHES, MAX_ENVS, SimulationServer
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import DATA, SLIDER, assert_user_error, run_command
from support.servers import spawn_sim_server


@contextmanager
def serve_in_thread(server):
    """Run `server` on a thread until the block ends, and yield its endpoint."""
    shutdown, router = threading.Event(), transport.listen("tcp://127.0.0.1:0")
    endpoint = transport.get_bound_endpoint(router)

    def serve():
        with router:
            server.run(router, shutdown)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield endpoint
    finally:
        shutdown.set()
        thread.join()


def collect_trajectory(env, steps, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for _ in range(steps):
        step = env.step(rng.uniform(-1, 1, (env.num_envs, len(env.spec.actuators))))
        rows += [
            (array.dtype, array.shape, array.tobytes()) for array in (*step, env.reset(step.done))
        ]
    return rows


@pytest.mark.parametrize("task", list_builtin_tasks())
def test_remote_env_matches_local_across_server_loss(task):
    def collect_with_restore(env):
        env.reset()
        first = collect_trajectory(env, 10)
        env.load_state_dict(env.state_dict())
        env.set_fast_physics(True)
        return first + collect_trajectory(env, 30)

    env_factory = load_env_factory(task)
    local = env_factory.create_env(3, seed=7)
    with serve_in_thread(SimulationServer(env_factory)) as endpoint:
        cluster = SimulationCluster(env_factory, Servers([endpoint]), shard_count=1)
        remote = cluster.create_env(3, 7, 0)
        assert (
            collect_with_restore(remote) == collect_with_restore(local)
            and not cluster.failure_summary
        )
    assert collect_trajectory(remote, 10) == collect_trajectory(local, 10)
    assert endpoint in cluster.failure_summary


def test_shards_step_concurrently_with_distinct_seeds():
    class BarrierServer(SimulationServer):
        """Replies to a step only while the other server is handling one."""

        def handle_request(self, peer, frame, now):
            if b"advance" in frame:
                barrier.wait(timeout=30)
            return super().handle_request(peer, frame, now)

    env_factory, barrier = load_env_factory(SLIDER), threading.Barrier(2)
    with (
        serve_in_thread(BarrierServer(env_factory)) as first_endpoint,
        serve_in_thread(BarrierServer(env_factory)) as second_endpoint,
        closing(
            SimulationCluster(
                env_factory, Servers([first_endpoint, second_endpoint]), shard_count=2
            )
        ) as cluster,
    ):
        env = cluster.create_env(5, 0, 1)
        assert len(np.unique(env.reset())) == 5
        speeds = env.step(np.array([[1], [-1], [-1], [1], [-1]])).observation
        assert np.sign(speeds[:, 0]).tolist() == [1, -1, -1, 1, -1] and not cluster.failure_summary


@pytest.mark.parametrize(
    "reply",
    [
        ArraysReply([]),
        ArraysReply([EncodedArray("<f4", (2, 1), bytearray(3))]),
        ArraysReply([EncodedArray("|O", (2, 1), bytearray(16))]),
        EnvSnapshot("{}", []),
        CloseRequest(),
    ],
)
def test_invalid_reply_marks_server_lost(reply):
    class FaultyServer(SimulationServer):
        def handle_request(self, peer, frame, now):
            return reply if b"reset" in frame else super().handle_request(peer, frame, now)

    env_factory = load_env_factory(SLIDER)
    with serve_in_thread(FaultyServer(env_factory)) as endpoint:
        cluster = SimulationCluster(env_factory, Servers([endpoint]), shard_count=1)
        first = cluster.create_env(2, 0, 1).reset()
    assert (first == env_factory.create_env(2).reset()).all() and "reply" in cluster.failure_summary


def test_identity_reports_model_and_release_differences(tmp_path):
    model = shutil.copytree(DATA, tmp_path / "data") / "slider.xml"
    identity, moved = (
        TaskIdentity.from_env_factory(load_env_factory(path))
        for path in (SLIDER, model.with_suffix(".yaml"))
    )
    assert identity.find_difference(moved) is None
    model.write_text(model.read_text().replace('gear="200"', 'gear="400"'))
    assert "compiled model" in identity.find_difference(
        TaskIdentity.from_env_factory(load_env_factory(model.with_suffix(".yaml")))
    )
    older = msgspec.structs.replace(identity, releases=identity.releases | {"mujoco": "3.0"})
    assert "release of mujoco" in identity.find_difference(older)


def get_error_reason(server, request, peer=b"a", now=0.0):
    reply = server.handle_request(
        peer, request if isinstance(request, bytes) else encode(request), now
    )
    return reply.reason if isinstance(reply, ErrorResponse) else ""


def test_capacity_is_bounded_and_freed():
    server, open_request = (
        SimulationServer(load_env_factory(SLIDER), idle_timeout=10),
        OpenRequest(1, 1, 0, 1),
    )
    assert "no capacity" in get_error_reason(server, OpenRequest(1, MAX_ENVS + 1, 0, 1))
    assert not any(
        get_error_reason(server, open_request, bytes([peer])) for peer in range(MAX_BATCHES)
    )
    assert "no capacity" in get_error_reason(server, open_request)
    get_error_reason(server, CloseRequest(), b"\0")
    assert not get_error_reason(server, open_request) and not get_error_reason(
        server, ResetRequest(None), now=8
    )
    server.free_idle_batches(now=11)
    assert not get_error_reason(server, ResetRequest(None)) and "no batch" in get_error_reason(
        server, ResetRequest(None), b"\1"
    )


@pytest.mark.parametrize(
    "request_",
    [
        b"",
        b"\x91" * 100_000,
        {"type": "open", "version": 2, "robots": 1, "seed": 0, "threads": 0},
        {"type": "advance", "actions": ["|O8", [1, 1], bytes(8)]},
        {"type": "advance", "actions": ["<f4", [1, 1], bytes(3)]},
        StepRequest(EncodedArray.from_numpy(np.zeros((2, 1)))),
        ResetRequest(EncodedArray.from_numpy(np.ones(9, bool))),
        EnvSnapshot("{}", []),
    ],
    ids=range(8),
)
def test_invalid_request_does_not_affect_other_clients(request_):
    server = SimulationServer(load_env_factory(SLIDER))
    for peer in (b"a", b"b"):
        get_error_reason(server, OpenRequest(1, 1, 0, 1), peer)
    assert get_error_reason(server, request_) and not get_error_reason(
        server, ResetRequest(None), b"b"
    )


def test_non_loopback_requires_matching_keys(tmp_path):
    assert_user_error(
        run_command("safe-agent", "sim", SLIDER, "--bind", "tcp://0.0.0.0:0"), "--keys"
    )
    for name in ("right", "wrong"):
        keys.generate_keys(tmp_path / name)
    env_factory = load_env_factory(SLIDER)
    with spawn_sim_server(SLIDER, "--keys", tmp_path / "right") as server:
        with closing(
            SimulationCluster(env_factory, Servers([server.endpoint], tmp_path / "right"), 1)
        ) as cluster:
            assert (
                cluster.create_env(2, 0, 1).reset().shape == (2, 1) and not cluster.failure_summary
            )
        for directory in (None, tmp_path / "wrong"):
            unauthorized = SimulationCluster(
                env_factory, Servers([server.endpoint], directory, timeout=0.3), 1
            )
            with pytest.raises(UserError, match="the server at"):
                unauthorized.create_env(2, 0, 1)
