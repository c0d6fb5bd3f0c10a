"""The pytest option `--robot-only`: skip each test that imports an absent training library."""

import traceback
from pathlib import Path

import pytest

TRAINING_LIBRARIES = {
    *("av", "gymnasium", "jinja2", "matplotlib", "mujoco", "PIL"),
    *("ray", "rich", "scipy", "tensorboard", "torch"),
}


def pytest_addoption(parser):
    parser.addoption("--robot-only", action="store_true", help=__doc__)
    parser.addoption("--training-python", type=Path, help="the interpreter that writes arm_bundle")


def get_skip_reason(config, error):
    """Return None unless `error` is a training library's absence, outside safe_agent_deploy."""
    if not (config.getoption("--robot-only") and isinstance(error, ModuleNotFoundError)):
        return None
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    if any(module.startswith("safe_agent_deploy") for module in modules):
        return None
    return f"needs {error.name}" if error.name in TRAINING_LIBRARIES else None


class RobotModule(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if reason := get_skip_reason(self.config, error.__cause__):
                pytest.skip(f"{self.path.name} {reason}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.getoption("--robot-only"):
        return RobotModule.from_parent(parent, path=module_path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if reason := get_skip_reason(item.config, error):
            pytest.skip(f"{item.path.name} {reason}")
        raise


pytest_runtest_setup = pytest_runtest_call
