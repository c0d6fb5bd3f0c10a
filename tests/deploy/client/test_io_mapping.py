"""Mapping of values and actuators by name, through both `Controller` and `Client`."""

import math

import numpy as np
import pytest

from safe_agent_deploy import Client, Controller, UserError
from safe_agent_deploy.client.io_mapping import get_actuator_order
from safe_agent_deploy.core.spec import Actuator
from safe_agent_deploy.node.spawn import spawn_node
from support import analytic_bundle

VALID_OBSERVATION, POLICY_ACTION = [0.4, -0.8, 1, 2], pytest.approx([-0.4, 0.2])
LABELS = ["velocity.right", "battery", "position.left", "velocity.left", "position.right"]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return analytic_bundle.write_bundle(tmp_path_factory.mktemp("bundle") / "policy.onnx")


@pytest.fixture(scope="module", params=["controller", "client"])
def create_robot(request, bundle):
    if request.param == "controller":
        yield lambda **names: Controller(bundle, **names)
    else:
        with spawn_node(bundle) as node:
            yield lambda **names: Client(node.endpoint, 10, **names)


@pytest.fixture
def create_armed_robot(create_robot):
    robots = []

    def create(**names):
        robots.append(robot := create_robot(**names))
        robot.reset()
        robot.arm()
        return robot

    yield create
    for robot in robots:
        getattr(robot, "close", list)()


def test_custom_order_and_extra_values(create_armed_robot):
    robot = create_armed_robot(labels=LABELS, actuators=["left", "right"])
    command = robot.act([2, math.nan, 0.4, 1, -0.8])
    assert (command.source, command.action.tolist()[::-1]) == ("policy", POLICY_ACTION)
    assert command.predicted_costs == {"speed": 1, "tilt": 2}
    assert "expected 5" in robot.act(VALID_OBSERVATION).reason
    robot.stop()
    fallback = dict(zip(robot.actuators, robot.act([2, 0, 0, 1, 0]).action, strict=True))
    assert fallback == pytest.approx({"left": -0.1, "right": -0.2})


def test_actuator_order_is_not_inverted():
    spec = analytic_bundle.make_spec(actuators=tuple(Actuator(name, -1, 1) for name in "abc"))
    assert "".join(np.array(list("abc"))[get_actuator_order(spec, list("bca"))]) == "bca"


def test_values_by_label(create_armed_robot):
    robot, velocity = create_armed_robot(), {"right": 2, "gripper": 7, "left": 1}
    command = robot.act({"velocity": velocity, "position": {"right": -0.8, "left": 0.4}})
    assert command.action.tolist() == POLICY_ACTION
    command = robot.act({"velocity": velocity, "position": {"right": -0.8, "lft": 0.4}})
    assert "'position.left' is missing" in command.reason
    assert command.action.tolist() == pytest.approx([-0.2, -0.1])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"labels": LABELS[1:]}, "the value 'velocity.right' is missing"),
        ({"labels": [*LABELS, "battery"]}, "'battery' is named twice"),
        ({"actuators": ["left"]}, "the actuator 'right' is missing"),
        ({"actuators": []}, "the actuator 'right' is missing"),
        ({"actuators": ["left", "right", "gripper"]}, "unknown actuator 'gripper'"),
        ({"actuators": "left"}, "expected a list"),
    ],
)
def test_invalid_names_are_rejected_at_construction(create_robot, names, message):
    with pytest.raises(UserError, match=message):
        create_robot(**names)


def test_reported_costs_accumulate_by_name(create_armed_robot):
    robot = create_armed_robot()
    for costs in [{"tilt": 2, "speed": np.float32(0.5)}, {"tilt": 1}, {"tilt": math.nan}, {}]:
        assert robot.act(VALID_OBSERVATION, costs=costs).source == "policy"
    spent = robot.spent if isinstance(robot, Controller) else robot.status().diagnostics.spent
    assert spent == {"speed": 0.5, "tilt": 3}


@pytest.mark.parametrize(
    ("costs", "reason"),
    [({"sped": 1}, "did you mean 'speed'"), ({"tilt": -1}, "negative"), ([1, 2], "must map")],
)
def test_malformed_costs_are_fault(create_armed_robot, costs, reason):
    command = create_armed_robot().act(VALID_OBSERVATION, costs=costs)
    assert command.source == "fallback" and reason in command.reason


def test_raising_observation_is_fault(create_armed_robot):
    class RaisingArray:
        def __array__(self, *arguments, **options):
            raise KeyError

    assert create_armed_robot().act(RaisingArray()).reason.startswith("malformed")


@pytest.mark.parametrize("argument", ["labels", "actuators"])
def test_unordered_names_are_rejected(create_robot, argument):
    names = {"labels": LABELS, "actuators": ["left", "right"]}
    with pytest.raises(UserError, match="expected a list"):
        create_robot(**{argument: set(names[argument])})


@pytest.mark.parametrize("container", [np.array, iter])
def test_names_from_array_or_iterator(create_armed_robot, container):
    robot = create_armed_robot(labels=container(LABELS), actuators=container(["left", "right"]))
    assert robot.act([2, 0, 0.4, 1, -0.8]).action.tolist()[::-1] == POLICY_ACTION
    assert robot.actuators == ("left", "right")


def test_name_in_other_case_is_suggested(create_armed_robot):
    reason = create_armed_robot().act({"POSITION": [0, 0], "velocity": [0, 0]}).reason
    assert "unknown channel 'POSITION' (did you mean 'position'?)" in reason


@pytest.mark.parametrize(
    ("observation", "costs"), [({"position": [3, 0]}, None), ([3, 0, 0, 0], {"tilt": -1})]
)
def test_hard_limit_latches_despite_malformed_input(create_armed_robot, observation, costs):
    robot = create_armed_robot()
    robot.act(observation, costs=costs)
    assert robot.act(VALID_OBSERVATION).reason.startswith("stopped: hard limit")
