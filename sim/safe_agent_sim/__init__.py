"""Task files, and the batched MuJoCo simulator that runs them.

Importing this registers each built-in task with Gymnasium as `SafeAgent/NAME-v0`, and
`SafeAgent/task-v0`, which takes the path of a task file as `task`.
"""

from importlib.resources import files
from pathlib import Path

import gymnasium


def _register_envs() -> None:
    # An entry point string defers the import of MuJoCo until an environment is created.
    entry_point = f"{__name__}.gym.env:TaskEnv"
    gymnasium.register("SafeAgent/task-v0", entry_point)
    for path in sorted(Path(str(files(__name__)), "configs/tasks").glob("*.yaml")):
        gymnasium.register(f"SafeAgent/{path.stem}-v0", entry_point, kwargs={"task": path.stem})


_register_envs()
