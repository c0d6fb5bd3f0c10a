"""Training and export with `symmetry: true`, against the robot's handwritten mirror map."""

import numpy as np
import onnxruntime
import pytest
import torch

from safe_agent import UserError
from safe_agent.algorithms.registry import ALGORITHMS, apply_overrides
from safe_agent.common.config import read_defaults
from safe_agent.monitor import recovery
from safe_agent.training.run_directory import RunDirectory
from safe_agent.training.runner import Runner, start_learner_thread
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.interrupts import call_after_iterations, read_run_contents, send_sigint
from support.mirrored_robot import mirror_joints, mirror_observations, write_task
from support.run_directories import SMALL_SETTINGS, export_small, resume_small, train_small

STATES = np.random.default_rng(0).normal(0, 0.5, (50, 30)).astype(np.float32)
INPUTS = STATES[:, :27].copy()


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("task"))


@pytest.fixture(scope="module")
def run(task, tmp_path_factory):
    return train_small(task, tmp_path_factory.mktemp("run"), steps=256)


def assert_equivariant(act):
    actions = act(INPUTS)
    assert actions.std(axis=0).min() > 1e-3
    np.testing.assert_allclose(act(mirror_observations(INPUTS)), mirror_joints(actions), atol=1e-5)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_trained_actor_is_equivariant_and_critics_are_invariant(task, algorithm):
    env_factory = load_env_factory(task)
    values = SMALL_SETTINGS | {"hidden": [9, 8], "bfloat16": False, "warmup_rounds": 1}
    is_on_policy = ALGORITHMS[algorithm].learner_type.on_policy
    values |= {} if is_on_policy else {"round_updates": 4, "replay_size": 1000}
    values |= {"adjust_updates": 2} if algorithm == "apdo" else {}
    settings = apply_overrides(algorithm, {}, values)
    symmetry = env_factory.find_symmetry()
    runner = Runner(env_factory.create_env, algorithm, settings, 0, symmetry=symmetry)
    initial = runner.learner.copy_policy()
    with start_learner_thread() as executor:
        for _ in range(4):
            runner.run_iteration(executor, 0)
    policy = runner.learner.copy_policy()
    assert (policy.actor.weights[0] - initial.actor.weights[0]).abs().max() > 1e-6
    assert_equivariant(policy.act)

    def compute_values(states, actions):
        inputs = [policy.normalizer(torch.from_numpy(states))]
        inputs += [] if is_on_policy else [torch.from_numpy(actions)]
        return runner.learner._critics(torch.cat(inputs, dim=1))

    actions = STATES[::-1, :5].copy()
    mirrored_values = compute_values(mirror_observations(STATES), mirror_joints(actions))
    np.testing.assert_allclose(compute_values(STATES, actions), mirrored_values, atol=1e-5)
    if is_on_policy:
        log_std = runner.learner._actor.log_std.detach().numpy()
        np.testing.assert_allclose(log_std[:2], log_std[3:], atol=1e-6)


def test_exported_actor_and_recovery_policy_are_equivariant(run, tmp_path, monkeypatch):
    monkeypatch.setattr("safe_agent.algorithms.on_policy.WARM_START_ITERATIONS", 0)
    monkeypatch.setattr("safe_agent.monitor.fitting._ROLLOUT_ENV_RANGE", (4, 4))
    recovery_defaults = read_defaults("recovery/pdo-trpo")
    settings = recovery_defaults["settings"] | SMALL_SETTINGS
    monkeypatch.setattr(
        recovery, "read_defaults", lambda _: recovery_defaults | {"settings": settings}
    )
    export_small(run, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    outputs = session.run(["action", "recovery_action"], {"observation": INPUTS})
    assert np.abs(outputs[0] - outputs[1]).max() > 1e-4
    for name in ("action", "recovery_action"):
        assert_equivariant(
            lambda inputs, name=name: session.run([name], {"observation": inputs})[0]
        )


def test_resume_is_exact(task, run, tmp_path, monkeypatch):
    with call_after_iterations(5, send_sigint, monkeypatch), pytest.raises(KeyboardInterrupt):
        train_small(task, tmp_path, steps=256)
    resume_small(task, tmp_path, steps=256)
    np.testing.assert_equal(read_run_contents(tmp_path), read_run_contents(run))


def test_warm_start_from_a_symmetric_actor(task, run, tmp_path):
    tuned = train_small(task, tmp_path, algo="pdo-trpo", steps=512, init_from=run)
    assert_equivariant(RunDirectory(tuned).load_best().snapshot.policy.act)


def test_warm_start_from_an_asymmetric_actor_is_rejected(task, tmp_path):
    source = train_small(task, tmp_path / "source", {"symmetry": False})
    with pytest.raises(UserError, match=r"cannot start from .*source: .*--set symmetry=false"):
        train_small(task, tmp_path / "tuned", init_from=source)
    train_small(task, tmp_path / "tuned", {"symmetry": False}, init_from=source)
