"""`make install`, on machines that consist of fake interpreters and installers on PATH."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FAKE_PROGRAM = """
import json, os, shutil, sys
from pathlib import Path

path, arguments = Path(sys.argv[0]), sys.argv[1:]
with open(os.environ["CALL_LOG"], "a") as log:
    print(json.dumps([str(path), " ".join(arguments), dict(os.environ)]), file=log)

def copy_program(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)

def get_option(name):
    return Path(arguments[arguments.index(name) + 1])

downloads, is_base = Path(os.environ["DOWNLOADS"]), path == Path(BASE)
if IS_SHIM and Path(".python-version").exists():
    sys.exit("pyenv: version `3.14' is not installed")
elif arguments[0].endswith("create_environment.py"):
    os.execv(sys.executable, [sys.executable, "-S", *arguments])
elif arguments[0] == "-c" and "json" in arguments[1]:
    print(json.dumps([str(path), BASE, VERSION, HAS_PIP and is_base, HAS_PIP]))
elif arguments[0] == "-c":
    print(sys.executable if IS_SHIM else path)
elif arguments[:2] == ["-m", "venv"]:
    shutil.rmtree(arguments[-1], ignore_errors=True)
    copy_program(path, Path(arguments[-1], "bin/python"))
    Path(arguments[-1], "pyvenv.cfg").touch()
elif arguments[-2:] == ["config", "list"]:
    print(os.environ.get("PIP_LISTING", ""))
elif "--target" in arguments:
    copy_program(downloads / "uv", get_option("--target") / "bin/uv")
elif "--install-dir" in arguments:
    copy_program(downloads / "python", get_option("--install-dir") / "cpython/bin/python3.14")
elif "--prefix" in arguments:
    copy_program(downloads / "python", get_option("--prefix") / "bin/python3.14")
elif "install" in arguments:
    sys.exit(path.name in os.environ.get("FAILING_INSTALLERS", "").split())
"""


class FakeMachine:
    """A copy of the project's setup files, and a PATH whose default is Python 3.15."""

    def __init__(self, root):
        self.root, self.project = root, root / "project"
        shutil.copytree(ROOT / "scripts", self.project / "scripts")
        for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version"):
            shutil.copy(ROOT / name, self.project)
        self.add_program("bin/python3", "3.15")
        self.add_program("downloads/uv")
        (root / "bin/cat").symlink_to(shutil.which("cat"))

    def add_program(self, name, version="", has_pip=True, is_shim=False):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        constants = f"BASE, VERSION, HAS_PIP, IS_SHIM = {(str(path), version, has_pip, is_shim)}"
        path.write_text(f"#!{sys.executable} -S\n{constants}{FAKE_PROGRAM}")
        path.chmod(0o755)
        return path

    def run_make(self, *arguments, target="install", **variables):
        log = self.root / "calls.jsonl"
        log.write_text("")
        variables |= {"PATH": f"{self.root}/shims:{self.root}/bin", "HOME": str(self.root)}
        variables |= {"CALL_LOG": str(log), "DOWNLOADS": str(self.root / "downloads")}
        result = subprocess.run(
            [shutil.which("make"), target, *arguments],
            cwd=self.project,
            env=variables,
            capture_output=True,
            text=True,
            timeout=120,
        )
        calls = map(json.loads, log.read_text().splitlines())
        self.installs = [call for call in calls if " -e " in call[1] and "--quiet" in call[1]]
        return result

    def install(self, *arguments, directory=".venv", **options):
        """Run make, which must succeed, and return the interpreter that `directory` is made of."""
        result = self.run_make(*arguments, **options)
        assert result.returncode == 0, result.stderr
        constants = (self.project / directory / "bin/python").read_text().splitlines()[1]
        return Path(constants.split("'")[1])

    def assert_fails(self, message, *arguments, **variables):
        result = self.run_make(*arguments, **variables)
        assert result.returncode != 0
        assert message in result.stderr.splitlines()[-2]


@pytest.fixture
def machine(tmp_path):
    return FakeMachine(tmp_path)


@pytest.mark.parametrize(
    "location",
    [
        "bin/python3.14",
        "bin/python",
        ".pyenv/versions/3.14.2/bin/python3.14",
        ".local/share/uv/python/cpython-3.14.2/bin/python3.14",
    ],
)
def test_finds_the_interpreter_behind_failing_shims(machine, location):
    machine.add_program("shims/python3", "3.15", is_shim=True)
    machine.add_program("shims/python3.14").write_text("#!/bin/sh\nexit 127\n")
    expected = machine.add_program(location, "3.14")
    assert machine.install() == expected


@pytest.mark.parametrize("has_conda", [False, True])
def test_downloads_an_absent_interpreter(machine, has_conda):
    expected = machine.add_program("downloads/python", "3.14")
    if has_conda:
        machine.add_program("bin/micromamba")
        (machine.root / "downloads/uv").unlink()
    assert machine.install() == expected
    assert len(machine.installs) == 1


def test_reports_a_failed_download_and_installs_nothing(machine):
    machine.assert_fails("Python 3.14 was not found and could not be downloaded; install it")
    assert not machine.installs and not (machine.project / ".venv").exists()


def test_robot_environment_uses_python_3_12_without_extras(machine):
    machine.add_program("bin/python3.14", "3.14")
    expected = machine.add_program("bin/python3.12", "3.12")
    assert machine.install(target="install-robot", directory=".venv-robot") == expected
    assert " -e . " in machine.installs[0][1]


@pytest.mark.parametrize("version", ["3.12", "3.13"])
def test_override_replaces_the_environment_and_persists(machine, version):
    default = machine.add_program("bin/python3.14", "3.14")
    expected = machine.add_program(f"bin/python{version}", version)
    assert machine.install() == default
    assert machine.install(f"PYTHON=python{version}") == expected
    assert machine.install() == expected
    assert not machine.installs


def test_rejects_an_unsupported_override(machine):
    machine.assert_fails("is Python 3.15; give the path of Python 3.12, 3.13", "PYTHON=python3")
    machine.assert_fails("PYTHON=absent is not a working CPython", "PYTHON=absent")


@pytest.mark.parametrize("is_broken", [False, True])
def test_replaces_a_stale_environment(machine, is_broken):
    expected = machine.add_program("bin/python3.14", "3.14")
    stale = machine.add_program("project/.venv/bin/python", "3.15")
    (machine.project / ".venv/pyvenv.cfg").touch()
    if is_broken:
        stale.unlink()
    assert machine.install() == expected


def test_keeps_a_directory_that_is_not_an_environment(machine):
    machine.add_program("bin/python3.14", "3.14")
    unrelated = machine.add_program("project/.venv/notes")
    machine.assert_fails(".venv is not a virtual environment")
    assert unrelated.exists()


def test_installs_again_only_after_a_failure_or_a_change(machine):
    machine.add_program("bin/python3.14", "3.14")
    machine.assert_fails("pip failed", FAILING_INSTALLERS="uv python")
    assert [Path(call[0]).name for call in machine.installs] == ["uv", "python"]
    for expected_count in (1, 0):
        machine.install()
        assert len(machine.installs) == expected_count
    (machine.project / "constraints.txt").write_text("numpy==2.5.0\n")
    machine.install()
    assert len(machine.installs) == 1


def test_interpreter_without_ensurepip_uses_another_pip(machine):
    expected = machine.add_program("bin/python3.14", "3.14", has_pip=False)
    machine.add_program("bin/python3", "3.15", has_pip=False)
    machine.assert_fails("apt install python3.14-venv")
    other = machine.add_program("bin/python3", "3.15")
    (machine.root / "downloads/uv").unlink()
    assert machine.install() == expected
    ((program, arguments, _),) = machine.installs
    assert program == str(other) and f"--python {machine.project}/.venv/bin/python" in arguments


def test_uv_receives_the_pip_settings(machine):
    machine.add_program("bin/python3.14", "3.14")
    listing = [
        ":env:.index-url='file:///preferred'",
        "global.index-url='file:///overridden'",
        "global.cert='/company.pem'",
        r"install.find-links='\n/first\n/second'",
    ]
    machine.install(PIP_LISTING="\n".join(listing))
    ((program, _, variables),) = machine.installs
    assert program == str(machine.project / ".tools/uv/bin/uv")
    assert variables["UV_DEFAULT_INDEX"] == "file:///preferred"
    assert variables["SSL_CERT_FILE"] == "/company.pem"
    assert variables["UV_FIND_LINKS"] == "/first,/second"


def test_pip_installs_when_a_setting_has_no_uv_equivalent(machine):
    machine.add_program("bin/python3.14", "3.14")
    machine.install(PIP_LISTING="global.no-index='true'")
    ((_, arguments, _),) = machine.installs
    assert arguments.startswith("-m pip install")
