"""An OpenGL context that needs no display."""

import functools
import importlib
import os
import subprocess
import sys
from typing import Any

import mujoco

from safe_agent_deploy.core.errors import UserError

_HEADLESS_BACKENDS = ["egl", "osmesa"]
_PROBE_CODE = "import mujoco as m; m.Renderer(m.MjModel.from_xml_string('<mujoco/>'), 8, 8).close()"


def open_context(width: int, height: int) -> Any:
    """Return a headless `GLContext`. MuJoCo's default backend, set on import, needs a display."""
    if sys.platform != "linux":
        return mujoco.GLContext(width, height)
    return importlib.import_module(f"mujoco.{_select_backend()}").GLContext(width, height)


@functools.cache
def _select_backend() -> str:
    """Probe each backend in a subprocess, because PyOpenGL keeps the first even if it fails."""
    requested = [
        os.environ.get(key, "").strip().lower() for key in ("MUJOCO_GL", "PYOPENGL_PLATFORM")
    ]
    supported = [name for name in requested if name in _HEADLESS_BACKENDS]
    candidates = supported[:1] or _HEADLESS_BACKENDS
    for name in candidates:
        environment = os.environ | {"MUJOCO_GL": name}
        probe = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE_CODE], env=environment, capture_output=True
        )
        if probe.returncode == 0:
            return name
    raise UserError(
        f"rendering needs OpenGL, and {' or '.join(candidates)} failed to initialize; "
        "on Debian or Ubuntu: apt install libosmesa6, and leave MUJOCO_GL unset"
    )
