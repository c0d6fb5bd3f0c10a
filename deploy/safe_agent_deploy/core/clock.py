"""The watchdog's clock."""

import time

_BOOTTIME = getattr(time, "CLOCK_BOOTTIME", None)


def get_time() -> float:
    """Return monotonic seconds that include system suspend.

    On Linux `time.monotonic` excludes a suspend, so a robot would still be armed on resume.
    """
    return time.monotonic() if _BOOTTIME is None else time.clock_gettime(_BOOTTIME)
