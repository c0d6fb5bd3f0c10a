import json
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

from safe_agent import UserError, train
from safe_agent.algorithms.registry import apply_overrides
from safe_agent.common.system_memory import get_memory_limit
from safe_agent.storage.replay_buffer import ReplayBuffer
from safe_agent.storage.rollout import Transitions
from safe_agent.training.checkpoint_io import open_archive, write_archive
from safe_agent.training.memory_estimate import estimate_peak_bytes
from safe_agent.training.run_directory import RunDirectory
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import ARM

WIDE_OBSERVATIONS = {"observations.past": {"term": "history", "steps": 100}, "episode_steps": 5}
"""404 observations."""
LARGE_NETWORK = {"hidden": [4096] * 8}
PEAK_MEMORY_SCRIPT = """import json, re, sys, safe_agent
safe_agent.train(*sys.argv[1:3], quiet=True, **json.loads(sys.argv[3]))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.fixture
def two_gigabyte_limit(monkeypatch):
    monkeypatch.setattr("safe_agent.training.memory_estimate.get_memory_limit", lambda: 2 * 10**9)


@pytest.mark.parametrize(
    ("algo", "overrides", "message"),
    [
        ("pdo-td3", {"replay_size": 10**6}, r"lower replay_size \(1,000,000\)"),
        ("pdo-sac", {"robots": 4096, "round_steps": 4096}, r"robots \(4,096\) or round_steps"),
        ("cpo", {"robots": 512, "round_steps": 512}, r"robots \(512\), round_steps"),
        ("pdo-ppo", LARGE_NETWORK, r"lower hidden \(\[4096, "),
        ("pdo-td3", {"critic_hidden": [4096] * 2, "reward_critics": 16}, r"reward_critics \(16\)"),
        ("pdo-td3", {"batch_size": 65536}, r"batch_size \(65,536\)"),
        ("apdo", {"adjust_after": 4096, "robots": 64}, r"adjust_after \(4,096\)"),
        (
            "cpo",
            {"audit_episodes": 4096, "trial_episodes": 4000, "physics.lagged": True},
            r"lower audit_episodes \(4,096\)",
        ),
    ],
)
def test_memory_error_names_the_settings(tmp_path, two_gigabyte_limit, algo, overrides, message):
    with pytest.raises(UserError, match=rf"the limit is 2\.0 GB.*{message}"):
        train(ARM, tmp_path / "run", algo=algo, steps=1, overrides=WIDE_OBSERVATIONS | overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("algo", "overrides", "setting", "expected"),
    [
        ("pdo-td3", {}, "replay_size", 1_000_000),
        ("pdo-td3", WIDE_OBSERVATIONS, "replay_size", 10**9 // (4 * (2 * 404 + 2 + 2 * 3))),
        ("pdo-td3", WIDE_OBSERVATIONS | {"replay_size": 350_000}, "replay_size", 350_000),
        (
            "pdo-td3",
            WIDE_OBSERVATIONS | {"training.settings.replay_size": 350_000},
            "replay_size",
            350_000,
        ),
        (
            "pdo-td3",
            WIDE_OBSERVATIONS | {"training.settings.pdo-td3": {"replay_size": 350_000}},
            "replay_size",
            350_000,
        ),
        ("apdo", WIDE_OBSERVATIONS | {"robots": 64, "round_steps": 128}, "adjust_after", 28),
    ],
)
def test_only_default_replay_size_is_capped(
    tmp_path, monkeypatch, two_gigabyte_limit, algo, overrides, setting, expected
):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("safe_agent.training.trainer.Trainer.train_policy", interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(ARM, tmp_path, algo=algo, overrides=overrides, quiet=True)
    assert RunDirectory(tmp_path).load_record().settings[setting] == expected


@pytest.mark.parametrize(
    ("algo", "overrides"),
    [("pdo-td3", {"replay_size": 30_000}), ("cpo", {"critic_epochs": 1, "round_steps": 16})],
)
def test_estimate_matches_measured_peak(tmp_path, algo, overrides):
    overrides = WIDE_OBSERVATIONS | {"robots": 1024, "round_steps": 32} | overrides
    options = json.dumps({"algo": algo, "steps": 30_000, "overrides": overrides})
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, ARM, tmp_path, options]
    peak = 1024 * int(subprocess.run(command, capture_output=True, check=True).stdout)
    directory = RunDirectory(tmp_path)
    settings = directory.load_record().parse_settings()
    assert 0.8 < estimate_peak_bytes(directory.load_env_factory(), settings) / peak < 1.6


def test_estimate_includes_cvar_evaluation_envs():
    def estimate_bytes(alpha):
        tail = {"constraints.speed.kind": "cvar", "constraints.speed.alpha": alpha}
        return estimate_peak_bytes(
            load_env_factory("hopper-velocity", tail), apply_overrides("cpo", {}, {})
        )

    assert estimate_bytes(0.01) > estimate_bytes(0.5)


def test_replay_round_trip_releases_loaded_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("safe_agent.storage.replay_buffer._BLOCK_BYTES", 1000)
    saved, loaded = ReplayBuffer(100, 3, 1, 2), ReplayBuffer(100, 3, 1, 2)
    rng = np.random.default_rng(0)
    saved.add(Transitions(*(rng.random((90, width)) for width in (3, 1, 2, 2, 3))))
    write_archive(tmp_path / "replay.npz", saved.state_dict())
    with open_archive(tmp_path / "replay.npz") as state:
        blocks = [*map(weakref.ref, state["blocks"])]
        loaded.load_state_dict(state)
        assert len(blocks) > 1 and all(block() is None for block in blocks)
    expected, actual = (
        buffer.sample(999, torch.Generator().manual_seed(0)) for buffer in (saved, loaded)
    )
    assert all(map(torch.equal, expected, actual))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 5000, "memory.max": 7000}),
        ("0::/", {"memory.max": 5000}),
        ("4:memory:/a\n3:cpu:/b", {"memory/a/memory.limit_in_bytes": 5000, "b/memory.max": 1}),
        ("4:memory:/seen/from/the/host", {"memory/memory.limit_in_bytes": 5000}),
    ],
)
def test_smallest_cgroup_limit_applies(tmp_path, membership, files):
    assert get_memory_limit(tmp_path) > 10**9
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert get_memory_limit(tmp_path) == 5000
