"""Generated tasks for multirotors, checked against rigid-body mechanics."""

import itertools

import numpy as np
import pytest

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.tasks.env_factory import load_env_factory
from safe_agent_sim.templates.flying import verify_flying_task
from safe_agent_sim.templates.task_template import generate_task_file
from support.helpers import create_env

ROTORS = [(0.15, 0.2, 0.03), (-0.15, 0.2, -0.03), (-0.15, -0.2, 0.03), (0.15, -0.2, -0.03)]
"""x and y in m, and the yaw torque per unit of thrust."""
WEIGHT = 9.81


def build_quadrotor(max_thrust=6.0, center_x=0.0, rotors=ROTORS):
    sites = "".join(f'<site name="s{i}" pos="{x} {y} 0"/>' for i, (x, y, _) in enumerate(rotors))
    motors = "".join(
        f'<motor site="s{index}" gear="0 0 1 0 0 {drag}" ctrlrange="0 {max_thrust}"/>'
        for index, (_, _, drag) in enumerate(rotors)
    )
    return f"""<mujoco><worldbody><body name="drone"><freejoint/>{sites}
      <geom type="box" pos="{center_x} 0 0" size="0.15 0.2 0.02" mass="1"/>
      </body></worldbody><actuator>{motors}</actuator></mujoco>"""


@pytest.fixture
def generate_task(tmp_path):
    def generate(text, kind=None):
        (tmp_path / "robot.xml").write_text(text)
        return generate_task_file(tmp_path / "robot.xml", tmp_path / "task.yaml", kind)

    return generate


@pytest.mark.parametrize(("max_thrust", "center_x"), [(6, 0), (4, 0), (6, 0.03)])
def test_every_command_is_within_the_rotors_range(generate_task, max_thrust, center_x):
    result = generate_task(build_quadrotor(max_thrust, center_x))
    assert (result.problems, result.report.warnings) == ([], [])
    entry = load_env_factory(result.path).task.config.actions["flight"]
    mixer = np.array([[1, y, center_x - x, drag] for x, y, drag in ROTORS]).T
    torque_ranges = [(-limit, limit) for limit in entry["max_torque"]]
    corners = np.array([*itertools.product(entry["thrust"], *torque_ranges)])
    thrusts = np.linalg.solve(mixer, corners.T)
    # The limits are rounded to two figures, and at least one rotor is near saturation.
    assert min(thrusts.min(), max_thrust - thrusts.max()) == pytest.approx(0, abs=0.08)
    assert np.mean(entry["thrust"]) == pytest.approx(WEIGHT, rel=0.005)


def test_center_of_the_command_range_hovers_with_an_offset_center_of_mass(generate_task):
    env = create_env(generate_task(build_quadrotor(center_x=0.03)).path, randomise={}, reset={})
    env.reset()
    start = env.world.physics.qpos.copy()
    for _ in range(25):
        env.step(np.array([[(item.low + item.high) / 2 for item in env.spec.actuators]]))
    assert env.world.physics.qpos == pytest.approx(start, abs=0.02)


def test_fallback_stops_the_rotation_and_descends_at_every_mass(generate_task):
    env = create_env(generate_task(build_quadrotor()).path, 32, randomise__pushes=None, reset={})
    env.reset()
    physics = env.world.physics
    physics.qpos[:, 2], physics.qvel[:, 3:] = 100, 0.3
    for _ in range(25):
        env.step(np.tile(env.spec.fallback.rest, (32, 1)))
    assert np.abs(physics.qvel[:, 3:]).max() < 0.01
    assert -0.5 * 9.81 < physics.qvel[:, 2].min() < physics.qvel[:, 2].max() < 0


def test_missing_yaw_authority_is_estimated_and_reported(generate_task):
    result = generate_task(build_quadrotor(rotors=[(x, y, 0) for x, y, _ in ROTORS]))
    assert "at most 0 rad/s² in yaw" in result.describe() and result.problems == []


def test_robot_that_is_too_heavy_is_rejected(generate_task):
    with pytest.raises(UserError, match=r"cannot hover: its weight of 9\.81 N"):
        generate_task(build_quadrotor(max_thrust=2))


def test_robot_without_balanced_lift_is_not_a_multirotor(generate_task):
    model = build_quadrotor(rotors=ROTORS[:1])
    with pytest.raises(UserError, match="without turning it"):
        generate_task(model, "flying")
    assert generate_task(model).kind != "a flying robot"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"actions.flight.thrust": [5, 9]}, "does not hover"),
        ({"actions.flight.thrust": [5, 10]}, "climbs at only"),
        ({"actions.flight.max_torque": [1, 0.001, 1]}, "on a `pitch` command"),
        ({"safety.fallback.values.thrust": 10}, "does not descend"),
        ({"safety.fallback.values.yaw": 0.4}, "still rotates"),
    ],
)
def test_verification_detects_a_wrong_task(generate_task, overrides, expected):
    env_factory = load_env_factory(generate_task(build_quadrotor()).path, overrides)
    assert expected in "\n".join(verify_flying_task(env_factory))
