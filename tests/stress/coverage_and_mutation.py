"""Branch coverage and mutation testing of `safe_agent_deploy.safety`.

Both run on a copy of the package, with only the safety tests that run in-process without torch.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
PACKAGE = "safe_agent_deploy"
SOURCE = TESTS.parent / "deploy" / PACKAGE
# The tests of observation_history compare it with training, which needs torch.
MODULES = sorted(
    {path.stem for path in SOURCE.glob("safety/*.py")} - {"__init__", "observation_history"}
)
KNOWN_SURVIVORS = TESTS / "stress" / "survivors.txt"
CONFTEST = """
from hypothesis import HealthCheck, Phase, settings
options = dict(phases=[Phase.generate], suppress_health_check=list(HealthCheck))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, **options)
settings.load_profile("seeded")

def pytest_collection_modifyitems(items):
    # These tests start a node in another process, which is not measured.
    items[:] = [item for item in items if "client" not in item.name and "node" not in item.name]
"""


def copy_sources(directory):
    shutil.copytree(SOURCE, directory / PACKAGE)
    excluded = shutil.ignore_patterns("__pycache__", "test_observation_history.py")
    shutil.copytree(TESTS / "deploy" / "safety", directory / "tests", ignore=excluded)
    shutil.copytree(TESTS / "support", directory / "tests" / "support")
    (directory / "tests" / "conftest.py").write_text(CONFTEST)


def run_module(*command, **options):
    environment = os.environ | {"PYTHONPATH": ""}
    return subprocess.run([sys.executable, "-m", *command], env=environment, text=True, **options)


def check_coverage(paths):
    include = f"--include={','.join(paths)}"
    run_module("coverage", "run", "--branch", include, "-m", "pytest", "-q", check=True)
    return run_module("coverage", "report", "--show-missing", "--fail-under=100").returncode


def check_mutants(paths):
    settings = f"[tool.mutmut]\nsource_paths = ['{PACKAGE}']\nonly_mutate = {paths}\n"
    Path("pyproject.toml").write_text(settings)
    process = run_module("mutmut", "run", "--max-children", "1", capture_output=True)
    if process.returncode:
        sys.exit(process.stdout[-3000:] + process.stderr[-3000:])
    output = run_module("mutmut", "results", "--all", "true", capture_output=True).stdout
    results = re.findall(r"(\S+__mutmut_\d+): (.+)", output)
    survivors = [name for name, result in results if result not in ("killed", "timeout")]
    known_survivors, unexplained_count = KNOWN_SURVIVORS.read_text().splitlines(), 0
    for name in survivors:
        lines = run_module("mutmut", "show", name, capture_output=True).stdout.splitlines()
        changed_lines = [line for line in lines if re.match(r"[-+][^-+]", line)]
        added_lines = [line for line in changed_lines if line[0] == "+"] or changed_lines
        description = f"{name.split('.')[2]}: {' '.join(' '.join(added_lines).split())}"
        if description not in known_survivors:
            unexplained_count += 1
            print(description)
    print(f"{len(results)} mutants, {len(survivors)} survivors, {unexplained_count} unexplained")
    return bool(unexplained_count or not results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["coverage", "mutation"])
    parser.add_argument("modules", nargs="*", default=MODULES)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        copy_sources(Path(directory))
        os.chdir(directory)
        check = check_coverage if arguments.check == "coverage" else check_mutants
        sys.exit(check([f"{PACKAGE}/safety/{name}.py" for name in arguments.modules]))
