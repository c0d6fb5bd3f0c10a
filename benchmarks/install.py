"""Install the last commit from a wheel and from a git URL, and run it outside the checkout.

Each is also installed without `[train]`, to check that it serves a bundle with no training library.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from command_runner import ROOT, print_header, print_row, run_command

TRAINING_LIBRARIES = {"torch", "mujoco", "gymnasium", "onnx"}


def install_requirement(venv: Path, requirement: str) -> int:
    """Install `requirement` into a new `venv`, and return its size in megabytes."""
    run_command(sys.executable, "-m", "venv", venv)
    run_command(venv / "bin/pip", "install", "-c", ROOT / "constraints.txt", requirement)
    return int(run_command("du", "-sm", venv).output.split()[0])


def check_installation(name: str, url: str, directory: Path) -> None:
    full, runtime = directory / "full", directory / "runtime"
    full_size = install_requirement(full, f"safe-agent[train] @ {url}")
    run_command(full / "bin/safe-agent", "demo", "--out", "run", cwd=directory)
    run_command(
        full / "bin/safe-agent", "evaluate", "run/policy.onnx", "--episodes", 10, cwd=directory
    )

    runtime_size = install_requirement(runtime, f"safe-agent @ {url}")
    packages = json.loads(run_command(runtime / "bin/pip", "list", "--format=json").output)
    assert not TRAINING_LIBRARIES & {package["name"].lower() for package in packages}
    run_command(
        runtime / "bin/python",
        ROOT / "benchmarks/install_check.py",
        "run/policy.onnx",
        cwd=directory,
    )
    train = [str(runtime / "bin/safe-agent"), "train", "point-circle", "--out", "refused"]
    process = subprocess.run(train, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 2 and process.stderr.count("\n") == 1, process.stderr
    print_row(name, f"{full_size} MB, runs the demo", f"{runtime_size} MB, serves")


def main() -> None:
    print_header("Source", "With `[train]`", "Without")
    with tempfile.TemporaryDirectory() as temporary:
        # Older releases of pip refuse `name @ URL` when the URL has no host.
        repository = ROOT.as_uri().replace("file://", "git+file://localhost")
        run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", temporary, repository)
        (wheel,) = Path(temporary).glob("*.whl")
        for name, url in [("git URL", repository), ("wheel", wheel.as_uri())]:
            with tempfile.TemporaryDirectory() as directory:
                check_installation(name, url, Path(directory))


if __name__ == "__main__":
    main()
