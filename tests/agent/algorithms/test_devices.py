"""Training on a CUDA device: a real one if available, and always a fake one."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from safe_agent import UserError, train
from safe_agent.algorithms.registry import ALGORITHMS, apply_overrides
from safe_agent.training.checkpoint_io import open_archive, write_archive
from safe_agent.training.runner import Runner
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.tabular_cmdp import InlineExecutor

SMALL_SETTINGS = {
    "robots": 4,
    "round_steps": 8,
    "batch_size": 32,
    "hidden": [8, 8],
    "warmup_rounds": 1,
}
SMALL_SETTINGS |= {"trial_episodes": 2, "audit_episodes": 2, "bfloat16": False, "round_updates": 4}
SMALL_SETTINGS |= {"adjust_updates": 2, "adjust_after": 4, "replay_size": 1000, "cg_iterations": 2}


def is_on_cuda(value):
    return isinstance(value, torch.Tensor) and getattr(value.untyped_storage(), "on_cuda", False)


class FakeCudaMode(TorchFunctionMode):
    """Tags the storage that would be on the GPU, and rejects the operations that CUDA rejects."""

    matmul_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        on_cuda = any(map(is_on_cuda, tensors))
        if function == torch.Tensor.device.__get__ and on_cuda:
            return torch.device("cuda")
        if name in ("to", "cpu"):
            return self._move_tensor(name, *args)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            assert not on_cuda, "numpy cannot read CUDA memory"
        may_mix = name in ("copy_", "__set__", "_has_compatible_shallow_copy_type")
        may_mix |= name == "__getitem__" and is_on_cuda(args[0])
        if on_cuda and not may_mix:
            assert all(is_on_cuda(leaf) or not leaf.dim() for leaf in tensors), (
                f"{name} mixes devices"
            )
        self.matmul_count += on_cuda and name == "baddbmm"
        result = function(*args, **kwargs)
        for leaf in tree_leaves(result) if on_cuda and name != "copy_" else ():
            if isinstance(leaf, torch.Tensor):
                leaf.untyped_storage().on_cuda = True
        return result

    def _move_tensor(self, name, tensor, *targets):
        on_cuda, dtype = name == "to" and is_on_cuda(tensor), tensor.dtype
        for target in targets:
            if isinstance(target, torch.Tensor):
                on_cuda, dtype = is_on_cuda(target), target.dtype
            elif isinstance(target, torch.device):
                on_cuda = target.type == "cuda"
            elif isinstance(target, torch.dtype):
                dtype = target
        moved = tensor.to(dtype, copy=on_cuda != is_on_cuda(tensor))
        moved.untyped_storage().on_cuda = on_cuda
        return moved


def train_and_resume(algorithm, device, directory):
    """Train, save, load and train again, and return the policy's actions."""
    fields = ALGORITHMS[algorithm].settings_type.__struct_encode_fields__
    settings = {key: value for key, value in SMALL_SETTINGS.items() if key in fields} | {
        "device": device
    }
    settings |= {"shaping": {"weight": 1}} if algorithm == "pdo-trpo" else {}
    overrides = {"episode_steps": 8, "constraints.speed.cost.threshold": 0.1}
    env_factory = load_env_factory("halfcheetah-velocity", overrides)
    runner, resumed = (
        Runner(env_factory.create_env, algorithm, apply_overrides(algorithm, {}, settings), 0)
        for _ in range(2)
    )
    for _ in range(3):
        runner.run_iteration(InlineExecutor(), 0.1)
    write_archive(directory / device, runner.state_dict())
    with open_archive(directory / device) as state:
        resumed.load_state_dict(state)
    assert resumed.run_iteration(InlineExecutor(), 0.2).metrics
    return resumed.learner.copy_policy().act(env_factory.create_env(8).reset())


@pytest.mark.parametrize("is_real", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_cuda_matches_cpu(algorithm, is_real, tmp_path, monkeypatch):
    if is_real and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    expected = train_and_resume(algorithm, "cpu", tmp_path)
    if not is_real:
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        # A function mode applies to one thread.
        monkeypatch.setattr("safe_agent.algorithms.on_policy.create_update_thread", InlineExecutor)
    with nullcontext() if is_real else FakeCudaMode() as fake_cuda:
        actual = train_and_resume(algorithm, "cuda", tmp_path)
    assert is_real or fake_cuda.matmul_count
    np.testing.assert_allclose(actual, expected, atol=0.05 if is_real else 1e-6)


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:99", "cuda:99 is not available"), ("gpu", "device")]
)
def test_invalid_device_is_rejected_before_writing_files(device, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train("point-circle", tmp_path / "run", steps=1, overrides={"device": device})
    assert not (tmp_path / "run").exists()
