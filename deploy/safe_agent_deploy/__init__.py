"""Safe Agent's runtime: runs an exported policy behind its guards and monitor."""

import importlib
from typing import TYPE_CHECKING, Any

from safe_agent_deploy.core.errors import NodeError, NoValidPositionError, UserError

if TYPE_CHECKING:
    from safe_agent_deploy.client.client import Client
    from safe_agent_deploy.client.controller import Controller
    from safe_agent_deploy.core.command import Command

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5555"

__all__ = ["Client", "Command", "Controller", "NoValidPositionError", "NodeError", "UserError"]
_LAZY_MODULES = {
    "Client": "client.client",
    "Command": "core.command",
    "Controller": "client.controller",
}


def __getattr__(name: str) -> Any:
    # Import lazily, so that `safe-node stop` loads neither numpy nor onnxruntime.
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
