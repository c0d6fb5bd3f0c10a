"""measure_command.py UNTIL COMMAND...: print a command's time, memory and output as JSON.

If UNTIL is not empty, the command is killed at the first output line that contains it. This is a
separate small process because Linux initializes a child's peak memory to that of its parent.
"""

import json
import os
import subprocess
import sys
import time


def main() -> None:
    until, *command = sys.argv[1:]
    start_time, lines, was_ready = time.monotonic(), [], False
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout
    for line in process.stdout:
        lines.append(line)
        if was_ready := bool(until and until in line):
            process.kill()
            break
    _, status, usage = os.wait4(process.pid, 0)
    measurement = {
        "seconds": time.monotonic() - start_time,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "megabytes": usage.ru_maxrss * 1024 / 1e6,
        "status": 0 if was_ready else os.waitstatus_to_exitcode(status),
        "output": "".join(lines),
    }
    print(json.dumps(measurement))


if __name__ == "__main__":
    main()
