"""Check that every dependency of the runtime has a wheel for 64-bit ARM Linux."""

import sys
import tempfile
import tomllib
from pathlib import Path

from command_runner import ROOT, run_command

GLIBC_MINOR_VERSIONS = range(17, 32)
"""Minor versions up to Debian 11's and Ubuntu 20.04's."""


def main() -> None:
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINOR_VERSIONS)]
    platform_options = [f"--platform={platform}_aarch64" for platform in platforms]
    for python in ("3.12", "3.13", "3.14"):
        with tempfile.TemporaryDirectory() as directory:
            options = (
                "--only-binary=:all:",
                f"--python-version={python}",
                "-d",
                directory,
                *platform_options,
            )
            download = sys.executable, "-m", "pip", "download", "-c", "constraints.txt"
            run_command(*download, *options, *requirements, cwd=ROOT)
            wheels = sorted(path.name for path in Path(directory).iterdir())
            print(f"Python {python}: {len(wheels)} wheels", *wheels, sep="\n  ")


if __name__ == "__main__":
    main()
