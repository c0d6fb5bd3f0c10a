"""A custom task with an include, a mesh and a Python term, and sweep files that use it."""

import json

from support.helpers import DATA

TERM = '''
import os
import signal
import time
from pathlib import Path

import numpy as np


def bonus(world, *, reward: float = 0, barrier: str = "", fails: bool = False, marker: str = ""):
    """On a worker, it can fail, wait at `barrier`, or create `marker` and get one SIGTERM."""
    if "safe-agent-run-" in __file__:
        if fails:
            raise ValueError("injected\\x1b failure")
        if barrier and not Path(barrier, "open").exists():
            Path(barrier, f"{os.getpid()}-{os.getppid()}").touch()
            while not Path(barrier, "open").exists():
                time.sleep(0.1)

    def compute_reward():
        is_training = "trainer" in getattr(signal.getsignal(signal.SIGTERM), "__module__", "")
        if marker and is_training and not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return np.full(len(world.physics.qpos), reward)

    return compute_reward
'''
MESH = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
ASSETS = '<mujoco><asset><mesh name="shell" file="meshes/shell.obj"/></asset></mujoco>'


def write_task(directory):
    """Write the task and its files to `directory`/robot."""
    robot_directory = directory / "robot"
    (robot_directory / "meshes").mkdir(parents=True)
    (robot_directory / "meshes/shell.obj").write_text(MESH)
    (robot_directory / "assets.xml").write_text(ASSETS)
    (robot_directory / "custom_terms.py").write_text(TERM)
    model = (DATA / "slider.xml").read_text()
    (robot_directory / "slider.xml").write_text(
        model.replace("<option", '<include file="assets.xml"/><option')
    )
    task = (DATA / "slider.yaml").read_text()
    term = 'rewards:\n  bonus: {term: "custom_terms.py:bonus"}'
    (robot_directory / "cart.yaml").write_text(task.replace("rewards:", term))


def write_sweep(directory, **keys):
    """Write `directory`/sweep.yaml, omitting each key whose value is None."""
    keys = {"tasks": ["robot/cart.yaml"], "seeds": [0], "steps": 600, "cores": 1} | keys
    path = directory / "sweep.yaml"
    path.write_text(json.dumps({key: value for key, value in keys.items() if value is not None}))
    return path
