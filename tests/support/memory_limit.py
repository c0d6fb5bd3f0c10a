"""Runs a command with limited memory and CPU time, so that a missing guard fails safely."""

import os
import subprocess
import sys

_BOOTSTRAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (500_000_000, 500_000_000))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
from safe_agent_deploy.cli.main import main
sys.exit(main())
"""


def run_limited_node_command(*arguments):
    """Run `safe-node` with at most 500 MB of data and 10 s of CPU time."""
    command = [sys.executable, "-c", _BOOTSTRAP, *map(str, arguments)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
