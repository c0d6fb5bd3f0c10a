"""A node in a child process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from safe_agent_deploy.core.errors import NodeError


class SpawnedNode(NamedTuple):
    """A running node's endpoint and process."""

    endpoint: str
    process: subprocess.Popen[str]


@contextmanager
def spawn_node(
    bundle: str | os.PathLike[str], *options: str, bind: str = "tcp://127.0.0.1:0"
) -> Iterator[SpawnedNode]:
    """Run `safe-node serve` until the block ends, by default on any free port."""
    command = [sys.executable, "-P", "-m", "safe_agent_deploy", "serve", "--quiet", "--bind", bind]
    command += [*options, "--", os.fspath(bundle)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (first_line := process.stdout.readline()):
                raise NodeError(f"the node for {bundle} did not start")
            yield SpawnedNode(first_line.rstrip().rpartition(" on ")[2], process)
        finally:
            process.kill()
