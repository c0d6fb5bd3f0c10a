"""Create or update one of the Makefile's virtual environments.

It runs before the project's interpreter is available, so it supports Python 3.9 and uses only the
standard library.
"""

from __future__ import annotations

import argparse
import ast
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TOOLS_DIRECTORY = ROOT / ".tools"
CONSTRAINTS = ROOT / "constraints.txt"
STAMP_NAME = "installed.json"
PROBE_TIMEOUT_SECONDS = 30
PROBE = """
import importlib.util, json, sys, sysconfig
assert sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
modules = [importlib.util.find_spec(name) is not None for name in ("pip", "ensurepip")]
print(json.dumps([sys.executable, sys._base_executable, "%d.%d" % sys.version_info[:2], *modules]))
"""
UV_VARIABLES = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "default-timeout": "UV_HTTP_TIMEOUT",
    "extra-index-url": "UV_INDEX",
    "find-links": "UV_FIND_LINKS",
    "index-url": "UV_DEFAULT_INDEX",
    "retries": "UV_HTTP_RETRIES",
    "timeout": "UV_HTTP_TIMEOUT",
    "trusted-host": "UV_INSECURE_HOST",
}
"""The uv environment variable for each pip setting that has an equivalent."""
IGNORED_PIP_SETTINGS = {
    "break-system-packages",
    "disable-pip-version-check",
    "progress-bar",
    "quiet",
    "require-virtualenv",
    "root-user-action",
}
"""These do not affect what is installed or where it comes from."""


class SetupError(Exception):
    """Printed as one line, without a traceback."""


class Interpreter(NamedTuple):
    """The properties of a Python interpreter, as `PROBE` prints them."""

    executable: str
    base_executable: str
    """Outside any virtual environment."""
    version: str
    """Major and minor, such as "3.14"."""
    has_pip: bool
    has_ensurepip: bool


def run_command(*command: str | Path, variables: dict[str, str] | None = None) -> bool:
    """Run `command` with additional environment `variables`; return whether it succeeded."""
    try:
        return not subprocess.run(command, env=os.environ | (variables or {})).returncode
    except OSError as error:
        print(error, file=sys.stderr)
        return False


def probe_interpreter(executable: str | Path) -> Interpreter | None:
    """Return None unless `executable` runs and is CPython with the GIL, as the wheels require."""
    try:
        # In the project directory, a pyenv shim would select `.python-version` and fail without it.
        output = subprocess.check_output(
            [os.path.abspath(shutil.which(executable) or executable), "-c", PROBE],  # noqa: PTH100
            cwd="/",
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=PROBE_TIMEOUT_SECONDS,
        )
        return Interpreter(*json.loads(output))
    except (OSError, subprocess.SubprocessError, TypeError, ValueError):
        return None


def find_interpreters(version: str) -> Iterator[Interpreter]:
    """Yield each working interpreter, of any version, in the locations that may hold `version`."""
    names = (f"python{version}", "python3", "python")
    paths = [Path(directory, name) for name in names for directory in os.get_exec_path()]
    pyenv_root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    uv_root = Path(os.environ.get("UV_PYTHON_INSTALL_DIR") or data_home / "uv/python")
    for directory in (pyenv_root / "versions", uv_root, TOOLS_DIRECTORY / "python"):
        paths += sorted(directory.glob(f"*/bin/python{version}"), reverse=True)
    for path in paths:
        if os.access(path, os.X_OK) and (interpreter := probe_interpreter(path)):
            yield interpreter


def find_interpreter(version: str) -> Interpreter | None:
    """Return the first installed interpreter of `version`, such as "3.14", or None."""
    return next((found for found in find_interpreters(version) if found.version == version), None)


@functools.cache
def find_pip(version: str) -> tuple[str, ...] | None:
    """Return the command of a working pip. Debian's interpreters have none by default."""
    environment = TOOLS_DIRECTORY / "pip"
    for interpreter in find_interpreters(version):
        if interpreter.has_pip:
            return interpreter.executable, "-m", "pip"
        if interpreter.has_ensurepip and run_command(
            interpreter.base_executable, "-m", "venv", "--clear", environment
        ):
            return str(environment / "bin/python"), "-m", "pip"
    return None


@functools.cache
def find_or_install_uv(version: str) -> str | None:
    """Return the path of uv, which is installed into `TOOLS_DIRECTORY` unless it is on PATH."""
    directory = TOOLS_DIRECTORY / "uv"
    search_path = os.pathsep.join([str(directory / "bin"), *os.get_exec_path()])
    uv = shutil.which("uv", path=search_path)
    # A pyenv shim exists even where the selected Python has no uv.
    if uv and not subprocess.run([uv, "--version"], capture_output=True).returncode:
        return uv
    pip = find_pip(version)
    options = ["--quiet", "--upgrade", "--only-binary=uv", "--retries=1", "--timeout=5"]
    variables = {
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_REQUIRE_VIRTUALENV": "0",
        "PIP_ROOT_USER_ACTION": "ignore",
        "PIP_USER": "0",
    }
    if pip and run_command(
        *pip, "install", *options, "-c", CONSTRAINTS, "--target", directory, "uv",
        variables=variables,
    ):  # fmt: skip
        return str(directory / "bin/uv")
    return None


def download_interpreter(version: str) -> Interpreter | None:
    """Install Python `version` into `TOOLS_DIRECTORY`, from conda-forge or else with uv."""
    directory = TOOLS_DIRECTORY / "python"
    print(f"Python {version} was not found; installing it in {directory}", flush=True)
    if conda := shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda"):
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        prefix = directory / f"conda-{version}"
        shutil.rmtree(prefix, ignore_errors=True)
        run_command(conda, "create", *options, "--prefix", prefix, f"python={version}", "pip")
        if interpreter := find_interpreter(version):
            return interpreter
    if uv := find_or_install_uv(version):
        variables = {"UV_HTTP_RETRIES": "0", "UV_PYTHON_INSTALL_BIN": "0"}
        certificate = read_pip_settings(version).get("cert")
        variables |= {"SSL_CERT_FILE": certificate} if certificate else {}
        run_command(
            uv, "python", "install", "--install-dir", directory, version, variables=variables
        )
    return find_interpreter(version)


def read_supported_versions() -> list[str]:
    """Return the versions that `requires-python` in pyproject.toml admits."""
    text = (ROOT / "pyproject.toml").read_text()
    ((first, end),) = re.findall(r'requires-python = ">=3\.(\d+),<3\.(\d+)"', text)
    return [f"3.{minor}" for minor in range(int(first), int(end))]


def resolve_python_override(executable: str) -> Interpreter:
    """Return the interpreter that `PYTHON=executable` names, if the project supports it."""
    interpreter, supported = probe_interpreter(executable), read_supported_versions()
    if interpreter and interpreter.version in supported:
        return interpreter
    problem = f"is Python {interpreter.version}" if interpreter else "is not a working CPython"
    raise SetupError(
        f"PYTHON={executable} {problem}; give the path of Python {', '.join(supported)}, "
        "or omit PYTHON to have one found or installed"
    )


def read_pip_settings(version: str) -> dict[str, str]:
    """Return the settings of `pip install` from pip's configuration files and variables."""
    pip = find_pip(version)
    if not pip:
        return {}
    listing = subprocess.run([*pip, "config", "list"], capture_output=True, text=True).stdout
    return {
        name: ast.literal_eval(value)
        for section in ("global", "install", ":env:")
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listing, re.MULTILINE)
    }


def translate_pip_settings(settings: dict[str, str]) -> dict[str, str] | None:
    """Return the equivalent variables for uv, or None if a setting has no equivalent."""
    if settings.keys() - UV_VARIABLES.keys() - IGNORED_PIP_SETTINGS:
        return None
    variables = {}
    for name in filter(UV_VARIABLES.__contains__, settings):
        value = settings[name]
        if name in ("extra-index-url", "find-links", "trusted-host"):
            value = ("," if name == "find-links" else " ").join(value.split())
        variables[UV_VARIABLES[name]] = value
    if "UV_INDEX" in variables:
        # pip compares the versions on all indexes, where uv would stop at the first index.
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    return variables


def install_packages(python: Path, version: str, requirements: Sequence[str]) -> None:
    """Install with uv, which is several times faster, or with pip where uv cannot."""
    arguments = ["--quiet", "-c", str(CONSTRAINTS), *requirements]
    variables = translate_pip_settings(read_pip_settings(version))
    if variables is not None and (uv := find_or_install_uv(version)):
        command = [uv, "pip", "install", "--python", str(python), *arguments, "pip"]
        if run_command(*command, variables=variables):
            return
        print("uv failed; retrying with pip", flush=True)
    target = probe_interpreter(python)
    if target and (
        target.has_pip or (target.has_ensurepip and run_command(python, "-m", "ensurepip"))
    ):
        command = [str(python), "-m", "pip", "install", *arguments]
    elif pip := find_pip(version):
        command = [*pip, "--python", str(python), "install", *arguments, "pip"]
    else:
        raise SetupError(
            f"no Python has pip or ensurepip; install one (`apt install python{version}-venv` on "
            "Debian and Ubuntu) or uv, and run make again"
        )
    if not run_command(*command, variables={"PIP_DISABLE_PIP_VERSION_CHECK": "1"}):
        raise SetupError("pip failed; correct the error above and run make again")


def compute_digest(requirements: Sequence[str]) -> str:
    """Hash `requirements` and the files that determine what they install."""
    paths = [ROOT / "pyproject.toml", CONSTRAINTS, *map(Path, requirements)]
    contents = [path.read_bytes() for path in paths if path.is_file()]
    return hashlib.sha256(repr([str(ROOT), requirements, contents]).encode()).hexdigest()


def create_environment(
    directory: Path, version: str, override: str, requirements: Sequence[str]
) -> None:
    """Make `directory` an environment of Python `version`, or of the interpreter `override`."""
    python, stamp_path = directory / "bin/python", directory / STAMP_NAME
    try:
        stamp = json.loads(stamp_path.read_text())
    except (OSError, ValueError):
        stamp = {}
    current = probe_interpreter(python)
    requested = resolve_python_override(override) if override else None
    if current and requested:
        is_reusable = os.path.samefile(current.base_executable, requested.base_executable)  # noqa: PTH121
    else:
        # An environment that was built with PYTHON= stays until the default version changes.
        is_reusable = bool(current and version in (current.version, stamp.get("default_version")))
    expected_stamp = {"default_version": version, "digest": compute_digest(requirements)}
    if is_reusable and stamp == expected_stamp:
        return

    if not is_reusable:
        if (
            directory.exists()
            and any(directory.iterdir())
            and not (directory / "pyvenv.cfg").exists()
        ):
            raise SetupError(f"{directory} is not a virtual environment; move or delete it")
        interpreter = requested or find_interpreter(version) or download_interpreter(version)
        if not interpreter:
            raise SetupError(
                f"Python {version} was not found and could not be downloaded; install it (with "
                f"`pyenv install {version}`, conda or your package manager) and run make again"
            )
        print(f"Creating {directory} with {interpreter.base_executable}", flush=True)
        options = ["--clear", "--without-pip"]
        if not run_command(
            interpreter.base_executable, "-m", "venv", *options, directory.resolve()
        ):
            raise SetupError(f"could not create {directory}; correct the error above")
    else:
        # Invalidate the digest, in case the installation stops halfway.
        stamp_path.write_text(json.dumps({"default_version": version}))
    print(f"Installing packages in {directory}", flush=True)
    install_packages(python.absolute(), version, requirements)
    stamp_path.write_text(json.dumps(expected_stamp))


def main() -> None:
    """Create the environment that the command line specifies."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", required=True, help="of Python, such as 3.14")
    parser.add_argument("--python", default="", help="an interpreter that overrides --version")
    parser.add_argument("directory", type=Path)
    parser.add_argument("requirements", nargs=argparse.REMAINDER, help="arguments of pip install")
    options = parser.parse_args()
    try:
        create_environment(options.directory, options.version, options.python, options.requirements)
    except SetupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
