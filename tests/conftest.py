import fcntl
import gc
import os
import shutil
import signal
import subprocess
import uuid

import pytest
from hypothesis import settings

from support.helpers import DATA, FAST_EXPORT_OPTIONS, SLIDER, write_bundle

pytest_plugins = ["support.robot_only"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # Otherwise each full garbage collection traverses all of torch.
    gc.freeze()


def create_state_home_fixture(scope):
    """Return an autouse fixture that sets XDG_STATE_HOME, where nodes persist a latched stop."""

    @pytest.fixture(scope=scope, autouse=True)
    def set_state_home(tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            directory = tmp_path_factory.getbasetemp() / "state" / uuid.uuid4().hex
            patch.setenv("XDG_STATE_HOME", str(directory))
            yield

    return set_state_home


session_state_home = create_state_home_fixture("session")
module_state_home = create_state_home_fixture("module")
function_state_home = create_state_home_fixture("function")


def build_once(tmp_path_factory, name, build):
    """Call `build(directory)` in one pytest-xdist worker, and return this worker's own copy."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    original = root / f"shared-{name}"
    with (root / f"shared-{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not original.exists():
            directory = tmp_path_factory.mktemp(name)
            build(directory)
            directory.rename(original)
    return shutil.copytree(original, tmp_path_factory.mktemp(name), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def arm_bundle(tmp_path_factory, pytestconfig):
    path = tmp_path_factory.mktemp("arm") / "policy.onnx"
    if python := pytestconfig.getoption("--training-python"):
        code = (
            "import pathlib, sys, support.helpers as h; h.write_bundle(pathlib.Path(sys.argv[1]))"
        )
        subprocess.run([python.absolute(), "-c", code, path], cwd=DATA.parent, check=True)
    else:
        write_bundle(path)
    return path


@pytest.fixture(scope="session")
def slider_run(tmp_path_factory):
    from safe_agent import train

    return build_once(
        tmp_path_factory,
        "slider",
        lambda directory: train(SLIDER, directory, steps=30_000, quiet=True),
    )


@pytest.fixture(scope="session")
def slider_bundle(slider_run, tmp_path_factory):
    from safe_agent import export

    directory = build_once(
        tmp_path_factory,
        "bundle",
        lambda directory: export(slider_run, directory / "policy.onnx", **FAST_EXPORT_OPTIONS),
    )
    return directory / "policy.onnx"


@pytest.fixture
def skip_monitor_fitting(monkeypatch):
    """Export with untrained monitor networks, for a test of the actor or the spec alone."""
    from safe_agent.monitor.fitting import MonitorNetworks

    def create_untrained(policy, settings, algorithm, env_factory, *_):
        return MonitorNetworks.create_untrained(policy, env_factory.spec)

    monkeypatch.setattr("safe_agent.exporting.export.fit_monitor_networks", create_untrained)
