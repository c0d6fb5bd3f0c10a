"""Simulation servers in child processes."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def spawn_sim_server(task, *options, bind="tcp://127.0.0.1:0"):
    """Run `safe-agent sim` and yield its process, with the attribute `endpoint`."""
    command = [Path(sys.executable).with_name("safe-agent"), "sim", task, "--bind", bind, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.endpoint = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()
