"""The simulation speed of a legged task on flat ground, slopes and bumps, on one core."""

import argparse
import time

import numpy as np

from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.model.task import load_task

TERRAINS = {
    "flat": None,
    "slopes": {"slope": [0, 10]},
    "bumps and slopes": {"bumps": 0.05, "slope": [0, 10]},
}
NUM_ENVS, STEP_COUNT = 128, 60


def measure_steps_per_second(env: TaskVecEnv) -> float:
    """Return the steps per CPU second, with resets, under noisy commands about the first pose."""
    env.reset()
    centers, rng = env.previous_action.copy(), np.random.default_rng(0)
    scales = [0.1 * (actuator.high - actuator.low) for actuator in env.spec.actuators]
    start = time.process_time()
    for _ in range(STEP_COUNT):
        env.reset(env.step(rng.normal(centers, scales)).done)
    return NUM_ENVS * STEP_COUNT / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    task_name = parser.parse_args().task
    for name, terrain in TERRAINS.items():
        env = TaskVecEnv(load_task(task_name, {"terrain": terrain}), NUM_ENVS, threads=1)
        full_rate = measure_steps_per_second(env)
        env.set_fast_physics(True)
        fast_rate = measure_steps_per_second(env)
        changes = ", ".join(env.simplification.describe(env.spec.period))
        print(f"{name}: {full_rate:,.0f} steps/s; fast: {fast_rate:,.0f} ({changes})")


if __name__ == "__main__":
    main()
