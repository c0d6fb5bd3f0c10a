"""During a suspend on Linux, CLOCK_BOOTTIME advances and CLOCK_MONOTONIC does not."""

import threading
import time

import pytest

from safe_agent_deploy import Client, Controller
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.node.node import NodeOptions
from safe_agent_deploy.node.server import NodeServer, NodeServerConfig
from support import analytic_bundle

pytestmark = pytest.mark.skipif(not hasattr(time, "CLOCK_BOOTTIME"), reason="requires Linux")


@pytest.fixture(params=["controller", "client"])
def robot(request, tmp_path):
    path, shutdown = analytic_bundle.write_bundle(tmp_path / "policy.onnx"), threading.Event()
    if request.param == "controller":
        yield Controller(path)
        return
    with NodeServer(Bundle(path), NodeOptions(), NodeServerConfig("tcp://127.0.0.1:0")) as server:
        thread = threading.Thread(target=server.run, args=[shutdown])
        thread.start()
        try:
            with Client(server.endpoint, 10) as client:
                yield client
        finally:
            shutdown.set()
            thread.join()


def test_suspend_expires_watchdog(robot, monkeypatch):
    robot.arm()
    assert robot.act([0, 0, 0, 0]).source == "policy"
    get_time = time.clock_gettime

    def get_time_after_suspend(clock_id):
        return get_time(clock_id) + 60 * (clock_id == time.CLOCK_BOOTTIME)

    monkeypatch.setattr(time, "clock_gettime", get_time_after_suspend)
    assert robot.act([0, 0, 0, 0]).reason == "disarmed: no observation before the watchdog timeout"
