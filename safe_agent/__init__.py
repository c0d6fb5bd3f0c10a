"""Train a policy under cost limits, export it to one ONNX file, and evaluate that file."""

import importlib
from typing import TYPE_CHECKING, Any

from safe_agent_deploy.core.errors import UserError

if TYPE_CHECKING:
    from safe_agent.evaluation.evaluate import evaluate
    from safe_agent.exporting.export import export
    from safe_agent.sweeps.sweep import sweep
    from safe_agent.training.train import train
    from safe_agent_sim.remote.cluster import Servers

__all__ = ["Servers", "UserError", "evaluate", "export", "sweep", "train"]

_MODULES = {
    "Servers": "safe_agent_sim.remote.cluster",
    "evaluate": "safe_agent.evaluation.evaluate",
    "export": "safe_agent.exporting.export",
    "sweep": "safe_agent.sweeps.sweep",
    "train": "safe_agent.training.train",
}


def __getattr__(name: str) -> Any:
    # Import lazily, so that `--help` and `evaluate` do not load torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
