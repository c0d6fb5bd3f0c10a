"""Training throughput as a fraction of hardware baselines that are measured in the same run.

On-policy: training steps, against `Batch.step` alone on every core from the states that the trained
policy visits, both with the model's own integrator. Off-policy: the floating-point operations of
the updates, against large float32 matrix products on one core.
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from mujoco.batch import Batch

from command_runner import print_header, print_row, read_metrics
from safe_agent import train
from safe_agent.common.config import TD3Settings
from safe_agent.training.run_directory import RunDirectory
from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.model.task import load_task

ON_POLICY = [
    ("ant-velocity", "pdo-ppo", 250_000),
    ("walker2d-velocity", "pdo-ppo", 400_000),
    ("hopper-velocity", "cpo", 900_000),
    ("halfcheetah-velocity", "cpo", 600_000),
]


def measure_training_rate(
    task: str, algorithm: str, steps: int, directory: Path, settings: dict[str, object]
) -> float:
    """Return the steps per second after the first quarter of a run, evaluations included."""
    train(task, directory, algo=algorithm, steps=steps, overrides=settings, quiet=True)
    metrics = read_metrics(directory)
    (first_step, *_, last_step), (first_time, *_, last_time) = (
        metrics[name][len(metrics[name]) // 4 :] for name in ("steps", "seconds")
    )
    return (last_step - first_step) / (last_time - first_time)


def measure_physics_rate(
    name: str, directory: Path, num_envs: int = 128, steps: int = 300
) -> float:
    task, policy = load_task(name), RunDirectory(directory).load_best().snapshot.policy
    env, batch, seconds = TaskVecEnv(task, num_envs), Batch(task.model, num_envs, 0), 0.0
    observation, physics = env.reset(), env.world.physics
    for _ in range(steps):
        actions = policy.act(observation)
        batch.qpos[...], batch.qvel[...], batch.ctrl[...] = physics.qpos, physics.qvel, actions
        start_time = time.perf_counter()
        batch.step(nstep=task.substeps)
        seconds += time.perf_counter() - start_time
        observation = env.reset(env.step(actions).done)
    return num_envs * steps / seconds


def measure_matmul_flops(size: int = 1024) -> float:
    matrix, times = torch.randn(size, size), []
    for _ in range(20):
        start_time = time.perf_counter()
        torch.mm(matrix, matrix)
        times.append(time.perf_counter() - start_time)
    return 2 * size**3 / float(np.median(times))


def count_flops_per_step(directory: Path) -> float:
    """Floating-point operations in TD3's matrix products, for each simulated step."""
    record = RunDirectory(directory).load_record()
    settings, spec = record.parse_settings(), record.spec
    assert isinstance(settings, TD3Settings)
    feature_count = spec.input_size * (3 if settings.tail_features else 1)
    action_size = len(spec.actuators)
    actor = [a * b for a, b in pairwise([feature_count, *settings.hidden_sizes, action_size])]
    critic = [a * b for a, b in pairwise([feature_count + action_size, *settings.hidden_sizes, 1])]
    cost_count = len(spec.constraints)
    # The target actor; then each critic's target, forward pass and two backward products.
    per_critic_update = sum(actor) + (cost_count + settings.reward_critics) * (
        3 * sum(critic) + sum(critic[1:])
    )
    through_critics = sum(critic) + sum(critic[1:]) + action_size * settings.hidden_sizes[0]
    per_actor_update = 2 * sum(actor) + sum(actor[1:]) + (cost_count + 1) * through_critics
    update = 2 * settings.batch_size * (per_critic_update + per_actor_update / settings.actor_delay)
    return update * settings.updates_per_iteration / (settings.num_envs * settings.rollout_steps)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # An idle torch thread busy-waits, and would take a core from the baseline.
    torch.set_num_threads(1)
    print_header("Task", "Algorithm", "Changed", "Rate", "Baseline", "Ratio")
    with tempfile.TemporaryDirectory() as temporary:
        for index, (task, algorithm, steps) in enumerate(ON_POLICY):
            directory = Path(temporary, str(index))
            rate = measure_training_rate(task, algorithm, steps, directory, {"euler_share": 0})
            baseline = measure_physics_rate(task, directory)
            rates = f"{rate:,.0f} steps/s", f"{baseline:,.0f}", f"{rate / baseline:.0%}"
            print_row(task, algorithm, "", *rates)
        for bfloat16 in (True, False):
            task, directory = "halfcheetah-velocity", Path(temporary, str(bfloat16))
            rate = measure_training_rate(
                task, "pdo-td3", 120_000, directory, {"bfloat16": bfloat16}
            )
            rate, baseline = rate * count_flops_per_step(directory), measure_matmul_flops()
            rates = f"{rate / 1e9:.0f} GFLOP/s", f"{baseline / 1e9:.0f}", f"{rate / baseline:.0%}"
            print_row(task, "pdo-td3", "" if bfloat16 else "`bfloat16=false`", *rates)


if __name__ == "__main__":
    main()
