"""Sweeps on real Ray. `make test-sweep` runs these where there is no network but loopback."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from ray.cluster_utils import Cluster

from safe_agent import UserError, export, sweep
from safe_agent.sweeps.ray_runtime import isolate_ray
from support.helpers import FAST_EXPORT_OPTIONS
from support.sweep_files import write_sweep, write_task

assert os.environ.get("SAFE_AGENT_ISOLATED"), "run these with `make test-sweep`"


@pytest.fixture(autouse=True)
def task_files(tmp_path, monkeypatch):
    write_task(tmp_path)
    (tmp_path / "barrier").mkdir()
    # A short path, because Ray creates its Unix sockets there.
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        monkeypatch.setenv("RAY_TMPDIR", temporary)
        monkeypatch.setenv("TMPDIR", temporary)
        yield


@contextmanager
def start_driver(directory, *options, wrapper=()):
    program = Path(sys.executable).with_name("safe-agent")
    command = [*wrapper, program, "sweep", "sweep.yaml", "--out", "out", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=directory, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def get_waiting_workers(directory):
    """Map the pid of each worker at the barrier to the pid of its raylet."""
    return dict(map(int, path.name.split("-")) for path in directory.glob("barrier/*-*"))


def get_score_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("out/runs/*/*/score.json")}


def has_exited(pid):
    try:
        return "(zombie)" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def test_run_retried_after_node_is_killed(tmp_path):
    write_sweep(tmp_path, seeds=[0, 1], set={"rewards.bonus.barrier": str(tmp_path / "barrier")})
    with isolate_ray():
        cluster = Cluster(True, head_node_args={"num_cpus": 1}, shutdown_at_exit=False)
        try:
            lost_node = cluster.add_node(num_cpus=1)
            raylet = lost_node.all_processes["raylet"][0].process.pid
            with start_driver(tmp_path, "--address", cluster.address) as process:
                wait_until(lambda: len(get_waiting_workers(tmp_path)) == 2)
                (lost_worker,) = [
                    pid for pid, node in get_waiting_workers(tmp_path).items() if node == raylet
                ]
                shutil.rmtree(tmp_path / "robot")
                cluster.remove_node(lost_node, allow_graceful=False)
                wait_until(lambda: has_exited(lost_worker))
                (tmp_path / "barrier/open").touch()
                output, _ = process.communicate(timeout=300)
        finally:
            cluster.shutdown()
    assert process.returncode == 0, output
    assert sorted(path.parent.name for path in get_score_mtimes(tmp_path)) == ["seed-0", "seed-1"]
    for index, score in enumerate(get_score_mtimes(tmp_path)):
        options = FAST_EXPORT_OPTIONS | {"task": score.parent, "allow_over_budget": True}
        export(score.parent, tmp_path / f"{index}.onnx", **options)


def test_run_retried_after_worker_sigterm(tmp_path):
    write_sweep(tmp_path, set={"rewards.bonus.marker": str(tmp_path / "terminated")})
    with start_driver(tmp_path) as process:
        output, _ = process.communicate(timeout=300)
    assert (tmp_path / "terminated").exists()
    assert process.returncode == 0 and len(get_score_mtimes(tmp_path)) == 1, output


def test_killed_or_interrupted_driver_leaks_no_worker_and_keeps_runs(tmp_path):
    write_sweep(tmp_path, grid={"rewards.bonus.barrier": ["", str(tmp_path / "barrier")]})
    with start_driver(tmp_path) as process:
        before = wait_until(lambda: get_waiting_workers(tmp_path) and get_score_mtimes(tmp_path))
        process.kill()
    wait_until(
        lambda: all(
            has_exited(pid) for pair in get_waiting_workers(tmp_path).items() for pid in pair
        )
    )

    with start_driver(tmp_path) as process:
        wait_until(lambda: len(get_waiting_workers(tmp_path)) == 2)
        os.killpg(process.pid, signal.SIGINT)
        output, _ = process.communicate(timeout=300)
    assert process.returncode == 130 and "Traceback" not in output, output
    assert "1 of 2 runs pending" in output and "the same command resumes" in output
    wait_until(lambda: all(map(has_exited, get_waiting_workers(tmp_path))))

    (tmp_path / "barrier/open").touch()
    result = sweep(tmp_path / "sweep.yaml", tmp_path / "out")
    assert [len(row.scores) for row in result.rows] == [1, 1]
    assert before.items() < get_score_mtimes(tmp_path).items()
    assert "RAY_AUTH_TOKEN" not in os.environ


def test_private_ray_stays_on_loopback_and_failure_exits_2(tmp_path):
    write_sweep(tmp_path, grid={"rewards.bonus.fails": [True]})
    calls = "trace=bind,listen,connect,sendto,sendmsg"
    trace = ["strace", "-f", "--seccomp-bpf", "-yy", "-s0", "-e", calls, "-o", tmp_path / "trace"]
    with start_driver(tmp_path, wrapper=trace) as process:
        output, _ = process.communicate(timeout=300)
    assert process.returncode == 2 and "injected" in output, output
    lines = (tmp_path / "trace").read_text().splitlines()
    listening = [line for line in lines if re.search(r"listen\(\d+<TCP", line)]
    sending = [line for line in lines if re.search(r"(connect|send\w+)\(.*AF_INET", line)]
    assert listening and sending
    assert not [line for line in listening + sending if not re.search(r"127\.0\.0\.1|::1\b", line)]


def test_run_exceeding_local_cores_rejected(tmp_path):
    with pytest.raises(UserError, match="lacks 1024 cores"):
        sweep(write_sweep(tmp_path, cores=1024), tmp_path / "out")


def test_invalid_address_rejected(tmp_path):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unlistening.getsockname()[1]}"
        for address, message in [
            (closed, "cannot connect to Ray"),
            (f"ray://{closed}", "HOST:PORT"),
        ]:
            with pytest.raises(UserError, match=message):
                sweep(write_sweep(tmp_path), tmp_path / "out", address=address)


def test_wrong_token_rejected(tmp_path):
    write_sweep(tmp_path)
    with isolate_ray():
        cluster = Cluster(True, shutdown_at_exit=False)
        try:
            wrong_token = ["env", "RAY_AUTH_TOKEN=mistyped"]
            with start_driver(
                tmp_path, "--address", cluster.address, wrapper=wrong_token
            ) as process:
                output, _ = process.communicate(timeout=300)
        finally:
            cluster.shutdown()
    assert process.returncode == 2 and "Traceback" not in output, output
    assert "cannot join" in output and "token" in output
