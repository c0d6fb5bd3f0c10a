"""Argument parsing, error reporting and JSON output for `safe-node` and `safe-agent`."""

import argparse
import atexit
import gc
import io
import sys
from typing import Any, NoReturn

import msgspec

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.streams import get_unescaped_stream, wrap_standard_streams


class CommandLineParser(argparse.ArgumentParser):
    """Reports a usage error in one line. It rejects abbreviated flags, since some relax safety."""

    def __init__(self, prog: str, description: str | None = None, **options: Any) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        """Print `message` without the usage text, and exit with status 2."""
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def print_help(self, file: Any = None) -> None:
        """Help contains no user input, so it keeps its colors."""
        super().print_help(file or get_unescaped_stream(sys.stdout))

    def run(self) -> int:
        """Call the `command` that the arguments select, and return the exit status."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            # An ASCII terminal cannot encode µ.
            sys.stdout.reconfigure(errors="backslashreplace")
        wrap_standard_streams()
        # Garbage collection at exit would traverse every imported object: 0.5 s with torch.
        atexit.register(gc.freeze)
        arguments = self.parse_args()
        try:
            arguments.command(arguments)
        except UserError as error:
            message = str(error)
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        except KeyboardInterrupt as interrupt:
            print(self.prog, "interrupted", *interrupt.args, sep=": ", file=sys.stderr)
            return 130
        else:
            return 0
        print(f"{self.prog}: error: {message}", file=sys.stderr)
        return 2


def print_json(record: msgspec.Struct) -> None:
    """Print `record` as indented JSON."""
    print(msgspec.json.format(msgspec.json.encode(record).decode()))
