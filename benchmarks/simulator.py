"""Steps per second under random actions, resets included, against two baselines.

One is `Batch.step` alone, given the environment's state and controls before each step. The other is
Safety-Gymnasium. `--fast` instead compares fast physics with the full model, per CPU second.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from mujoco.batch import Batch

from command_runner import print_header, print_row, run_command
from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.model.task import load_task

SECONDS = 5.0
FAST_PHYSICS_ENVS, FAST_PHYSICS_STEPS = 256, 50
PEER_SCRIPT = """
import time, safety_gymnasium
env = safety_gymnasium.make("SafetyPointGoal1-v0")
env.reset(seed=0)
actions = [env.action_space.sample() for _ in range(1000)]
start_time = time.perf_counter()
for _ in range(5):
    for action in actions:
        env.step(action)
    env.reset()
print(5000 / (time.perf_counter() - start_time))
"""


def measure_rates(name: str, num_envs: int, with_baseline: bool) -> tuple[float, float]:
    """Return the steps per second of the environment and of `Batch.step`, over whole episodes."""
    task = load_task(name)
    env = TaskVecEnv(task, num_envs)
    batch = Batch(task.model, num_envs, 0) if with_baseline else None
    physics, rng = env.world.physics, np.random.default_rng(0)
    env.reset()
    steps, env_seconds, baseline_seconds = 0, 0.0, 1e-9
    while env_seconds < SECONDS or steps % task.config.episode_steps:
        actions = rng.uniform(-1, 1, physics.ctrl.shape)
        if batch:
            batch.qpos[...], batch.qvel[...], batch.ctrl[...] = physics.qpos, physics.qvel, actions
            start_time = time.perf_counter()
            batch.step(nstep=task.substeps)
            baseline_seconds += time.perf_counter() - start_time
        start_time = time.perf_counter()
        env.reset(env.step(actions).done)
        env_seconds += time.perf_counter() - start_time
        steps += 1
    return steps * num_envs / env_seconds, steps * num_envs / baseline_seconds


def measure_cpu_rate(env: TaskVecEnv) -> float:
    """Return the steps per CPU second, under Gaussian actions around the fallback's command."""
    env.reset()
    centers, rng = env.previous_action.copy(), np.random.default_rng(0)
    amplitudes = [item.reach or (item.high - item.low) / 2 for item in env.spec.actuators]
    noise = rng.normal(0, 0.3, (FAST_PHYSICS_STEPS, *centers.shape))
    start_time = time.process_time()
    for actions in centers + noise * amplitudes:
        env.reset(env.step(actions).done)
    return FAST_PHYSICS_STEPS * env.num_envs / (time.process_time() - start_time)


def print_fast_physics_table(names: list[str]) -> None:
    print_header("Task", "Full steps/s", "Fast steps/s", "Simplifications")
    for name in names:
        env = TaskVecEnv(load_task(name), FAST_PHYSICS_ENVS, threads=1)
        full_rate = measure_cpu_rate(env)
        env.set_fast_physics(True)
        changes = ", ".join(env.simplification.describe(env.spec.period)) or "none"
        print_row(Path(name).stem, f"{full_rate:,.0f}", f"{measure_cpu_rate(env):,.0f}", changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a Python that has Safety-Gymnasium installed")
    parser.add_argument("--robots", dest="env_counts", type=int, nargs="+", default=[32, 256])
    parser.add_argument(
        "--fast", nargs="+", metavar="TASK", help="print only the fast physics table, for these"
    )
    arguments = parser.parse_args()
    if arguments.fast:
        print_fast_physics_table(arguments.fast)
        return

    print_header("Task", "Envs", "Steps/s", "Baseline", "Baseline steps/s", "Ratio")
    for name in ["hopper-velocity", "halfcheetah-velocity"]:
        for num_envs in arguments.env_counts:
            rate, baseline = measure_rates(name, num_envs, with_baseline=True)
            cells = f"{rate:,.0f}", "`Batch.step`", f"{baseline:,.0f}", f"{rate / baseline:.0%}"
            print_row(name, num_envs, *cells)
    if arguments.peer:
        peer = float(run_command(arguments.peer, "-c", PEER_SCRIPT).output.split()[-1])
        for num_envs in arguments.env_counts:
            rate, _ = measure_rates("point-goal", num_envs, with_baseline=False)
            cells = f"{rate:,.0f}", "Safety-Gymnasium", f"{peer:,.0f}", f"{rate / peer:.0f}×"
            print_row("point-goal", num_envs, *cells)


if __name__ == "__main__":
    main()
