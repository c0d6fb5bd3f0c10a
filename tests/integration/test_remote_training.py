import signal
import threading
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest

from safe_agent import Servers, UserError, train
from safe_agent_sim.envs.vec_env import TaskVecEnv
from support.helpers import SLIDER, run_command
from support.interrupts import call_after_iterations, read_run_contents
from support.servers import spawn_sim_server

OVERRIDES = {"round_updates": 5, "rounds_per_trial": 2, "rounds_per_audit": 3}


def train_slider(directory, *servers, **options):
    remote = Servers([server.endpoint for server in servers], **options)
    train(SLIDER, directory, steps=3000, overrides=OVERRIDES, servers=remote, quiet=True)
    return read_run_contents(directory)


@pytest.fixture(scope="module")
def local_contents(tmp_path_factory):
    return train_slider(tmp_path_factory.mktemp("local"))


@pytest.fixture(scope="module")
def server():
    with spawn_sim_server(SLIDER) as process:
        yield process


def test_single_server_run_equals_local_run(tmp_path, monkeypatch, server, local_contents):
    monkeypatch.delattr(TaskVecEnv, "step")
    assert train_slider(tmp_path, server) == local_contents


def test_server_restart_does_not_change_run(tmp_path, monkeypatch, caplog, local_contents):
    bind = f"ipc://{tmp_path}/sim"
    with ExitStack() as stack:
        first = stack.enter_context(spawn_sim_server(SLIDER, bind=bind))
        restart = threading.Thread(
            target=lambda: stack.enter_context(spawn_sim_server(SLIDER, bind=bind))
        )

        def kill_server():
            first.kill()
            first.wait()

        def restart_on_wait_message(record):
            if "Waiting" in record.msg:
                restart.start()
            return True

        monkeypatch.setattr(caplog.handler, "filters", [restart_on_wait_message])
        with call_after_iterations(5, kill_server, monkeypatch):
            assert train_slider(tmp_path / "run", first) == local_contents
        restart.join()
    assert len(caplog.messages) == 2 and "closed the connection" in caplog.messages[0]


def test_run_resumes_after_server_timeout(tmp_path, monkeypatch, server, local_contents):
    with spawn_sim_server(SLIDER) as second:
        uninterrupted = train_slider(tmp_path / "uninterrupted", server, second)
        assert uninterrupted != local_contents
        with (
            call_after_iterations(5, lambda: second.send_signal(signal.SIGSTOP), monkeypatch),
            pytest.raises(UserError) as error,
        ):
            train_slider(tmp_path / "resumed", server, second, timeout=2, wait=0)
    for substring in [
        f"{second.endpoint} did not reply within 2 s",
        "step 1,920 is kept",
        "--resume",
    ]:
        assert substring in str(error.value)
    train(SLIDER, tmp_path / "resumed", resume=True, quiet=True)
    assert read_run_contents(tmp_path / "resumed") == uninterrupted


def test_mismatched_or_absent_server_is_rejected(tmp_path, server):
    directory, limit = tmp_path / "run", {"constraints.speed.limit": 9}
    with pytest.raises(UserError, match=r"constraints.speed.limit is 9.0 here and 4.0 there"):
        train(SLIDER, directory, overrides=limit, servers=Servers([server.endpoint]))
    with pytest.raises(UserError, match="`safe-agent sim` is not running there"):
        train(SLIDER, directory, servers=Servers([f"ipc://{tmp_path}/none"], timeout=0.1))
    assert not directory.exists()


def test_cli_trains_on_remote_gymnasium_env(tmp_path):
    task, limit = "gym:support.gym_envs:Cart-v0", "--set=constraints.cost.limit=50"
    with chdir(Path(__file__).parents[1]), spawn_sim_server(task, limit) as server:
        options = ["--out", tmp_path, "--steps", 1, "--sim", server.endpoint, "--set=robots=4"]
        process = run_command("safe-agent", "train", task, limit, *options)
    assert process.stdout.endswith(f"--out policy.onnx --task {task}\n"), process.stderr
    assert "Waiting" not in process.stderr
