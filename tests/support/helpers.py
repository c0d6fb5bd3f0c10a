"""Task files and small bundles for the tests.

`make test-robot` imports this module without the training libraries, so each function imports
those that it needs.
"""

import atexit
import copy
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data"
ARM, SLIDER = DATA / "arm.yaml", DATA / "slider.yaml"
FAST_EXPORT_OPTIONS = {"minutes": 0.001, "risk": 0.5}
"""Export options for a test that does not depend on the monitor's quality."""


def create_env(task=ARM, num_envs=1, seed=0, **overrides):
    """Create a vectorized environment. In a key of `overrides`, `__` denotes a dot."""
    from safe_agent_sim.envs.vec_env import TaskVecEnv
    from safe_agent_sim.model.task import load_task

    dotted_overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return TaskVecEnv(load_task(task, dotted_overrides), num_envs, seed)


def create_random_policy(spec, seed=0, activation="relu"):
    import torch

    from safe_agent.algorithms.registry import apply_overrides
    from safe_agent.models.networks import Policy

    settings = apply_overrides("pdo-td3", {}, {"hidden": [16, 8], "activation": activation})
    policy, generator = Policy(spec, settings), torch.Generator().manual_seed(seed)
    for tensor in policy.parameters():
        tensor.normal_(std=0.3, generator=generator)
    policy.normalizer.update(torch.randn(50, spec.state_size, generator=generator) * 2 + 1)
    return policy


def create_random_monitor_networks(spec, policy):
    import torch

    from safe_agent.monitor.fitting import MonitorNetworks
    from safe_agent.monitor.novelty import NoveltyDetector

    generator, recovery = torch.Generator().manual_seed(99), copy.deepcopy(policy)
    for tensor in recovery.parameters():
        tensor.normal_(std=0.3, generator=generator)
    critics = MonitorNetworks.create_untrained(policy, spec).critics
    critics.mlp.initialize(generator).get_layers(slice(None))[-1][0].mul_(10)
    critics.cost_scales = 2.0 + torch.arange(len(spec.constraints))
    novelty = NoveltyDetector.fit(
        torch.randn(500, spec.input_size, generator=generator), torch.tensor(4.0)
    )
    return MonitorNetworks(recovery, critics, novelty)


@functools.cache
def store_arm_task():
    """Return the arm's task, with its model in a minimal run directory, as `evaluate` requires."""
    from safe_agent_sim.model.task import load_task
    from safe_agent_sim.tasks.stored_task import store_task_files

    directory = Path(tempfile.mkdtemp(prefix="arm-run-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    document, digests = store_task_files(load_task(ARM), directory)
    record = {"task": document, "task_overrides": {}, "model_digests": digests}
    (directory / "run.json").write_text(json.dumps(record))
    return document | {"model": str(directory / document["model"])}


def write_bundle(path, seed=0, thresholds=None, **overrides):
    """Write a bundle with an untrained arm policy, and return the policy as a test oracle."""
    from safe_agent.exporting.export import compute_test_vectors, serialize_bundle
    from safe_agent.exporting.onnx_graph import OnnxGraph
    from safe_agent_deploy.bundle.manifest import Manifest, Provenance
    from safe_agent_deploy.core.spec import RecoverySwitchSettings
    from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes

    env = create_env(**overrides)
    policy = create_random_policy(env.spec, seed)
    networks = create_random_monitor_networks(env.spec, policy)
    result = summarize_episodes([EpisodeStatistics(env).run(policy.act)])
    observations = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)
    manifest = Manifest(
        spec=env.spec,
        handover=RecoverySwitchSettings(thresholds or {}),
        monitor_off=result,
        monitor_on=result,
        over_budget=False,
        provenance=Provenance("none", seed, 0, {}),
        task=store_arm_task(),
        test_vectors=compute_test_vectors(policy, networks, observations),
    )
    path.write_bytes(serialize_bundle(OnnxGraph(policy, networks, env.spec), manifest))
    return policy


def run_command(program, *arguments, cwd=None):
    command = [Path(sys.executable).with_name(program), *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def assert_user_error(process, *substrings):
    """Assert exit status 2, and one error line on standard error that contains `substrings`."""
    assert process.returncode == 2, process.stderr
    (message,) = [line for line in process.stderr.splitlines() if "error" in line.lower()]
    assert "Traceback" not in process.stderr
    for substring in substrings:
        assert substring in message
