import pytest

from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_sim.checks.software_in_the_loop import drive_simulated_robot
from safe_agent_sim.model.task import load_task
from support.helpers import ARM, write_bundle

# Any step on which the elbow moves then costs 1.
ZERO_THRESHOLD = {
    "constraints.elbow.cost.threshold": 1e-9,
    "safety.hard_limits": {},
    "episode_steps": 20,
}


@pytest.mark.parametrize("report_costs", [False, True])
def test_report_costs_sends_all_but_last_step(tmp_path, report_costs):
    write_bundle(tmp_path / "arm.onnx", **ZERO_THRESHOLD)
    with spawn_node(tmp_path / "arm.onnx") as node:
        drive_result = drive_simulated_robot(
            load_task(ARM, ZERO_THRESHOLD), node.endpoint, 1, 0, 10, report_costs=report_costs
        )
        reported_costs = send_control_request(node.endpoint, "status").diagnostics.spent
    total = drive_result.result.constraints["elbow"].mean
    assert total > 2 and (
        reported_costs["elbow"] in (total - 1, total) if report_costs else not reported_costs
    )
