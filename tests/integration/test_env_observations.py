"""`act` accepts a Gymnasium env's own observation. The oracle is `gymnasium.spaces.flatten`."""

import math

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from msgspec.structs import replace

from safe_agent_deploy import Client, Controller, UserError
from safe_agent_deploy.client.io_mapping import IOMapping
from safe_agent_deploy.node.spawn import spawn_node
from safe_agent_sim.tasks.env_factory import load_env_factory
from support import analytic_bundle
from support.gym_envs import Cart

SPACES = [
    Box(-1, 1, (3,)),
    Box(-1, 1, ()),
    Box(-1, 1, (2, 3), np.float64),
    Box(0, 255, (2, 2, 3), np.uint8),
    Discrete(3),
    Discrete(1),
    Discrete(4, start=-2),
    Discrete(3, start=2**24 + 1),
    MultiDiscrete([3]),
    MultiDiscrete([1, 1]),
    MultiDiscrete([[2, 3], [4, 1]], start=[[0, -1], [5, 2]]),
    MultiBinary(3),
    MultiBinary([2, 2]),
    Dict({2: Discrete(2), 7: Box(-1, 1, (2, 1))}),
    Tuple([Box(-1, 1, (2,)), Box(-1, 1, (2,))]),
    Tuple([Discrete(2), Discrete(3)]),
    Tuple([Box(-1, 1, ()), Discrete(1)]),
    Tuple([Box(-1, 1, (3,))]),
    Tuple([Dict(a=Discrete(2), b=Box(-1, 1, (2, 2))), Tuple([MultiBinary(2), Discrete(3)])]),
    Dict(arm=Dict(joints=Box(-1, 1, (2, 2)), mode=Tuple([Discrete(2), MultiDiscrete([2, 3])]))),
    Dict(numeric_keys=Dict([("0", Box(-1, 1, (2,))), ("1", Discrete(2))])),
]
ROBOT_SPACE = Dict(position=Box(-0.5, 0.5, (2, 1)), side=Discrete(2))


def create_spec(space):
    class SamplingEnv(Cart):
        def __init__(self):
            super().__init__()
            self.observation_space = space

        def _observe(self):
            return space.sample()

    space.seed(0)
    return load_env_factory(SamplingEnv, {"constraints.cost.limit": 5, "episode_steps": 5}).spec


def read_observation(spec, observation):
    values, *_, fault = IOMapping(spec, None, None).convert_inputs(
        observation, 0.0, 0.02, None, 0.0
    )
    assert values.dtype == np.float32
    return values.tolist(), fault and fault.detail


@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_every_form_equals_gymnasium_flatten(space, in_dict):
    if in_dict and isinstance(space, Dict):
        space = Dict([*space.items(), (9, Box(-1, 1, (2,)))])
    elif in_dict:
        space = Dict([("value", space), ("other", Box(-1, 1, (2,)))])
    spec = create_spec(space)
    for _ in range(10):
        sample = space.sample()
        flat = spaces.flatten(space, sample).astype(np.float32)
        ends = np.cumsum([len(channel.labels) for channel in spec.channels])
        by_channel = dict(zip(spec.channels, np.split(flat, ends[:-1]), strict=True))
        for observation in [
            sample,
            flat,
            flat.tolist(),
            {channel.name: values for channel, values in by_channel.items()},
            {
                channel.name: dict(zip(channel.labels, values, strict=True))
                for channel, values in by_channel.items()
            },
        ]:
            assert read_observation(spec, observation) == (flat.tolist(), None)


def test_nested_dict_is_matched_by_key():
    space = Dict(arm=Dict(angle=Box(-9, 9, (1,)), speed=Box(-9, 9, (1,))))
    spec = create_spec(space)
    assert spec.labels == ["arm.0", "arm.1"]
    assert read_observation(spec, {"arm": {"speed": [2], "angle": [1]}}) == ([1, 2], None)
    values, detail = read_observation(spec, {"arm": {"speed": [2]}})
    np.testing.assert_array_equal(values, [math.nan, 2])
    assert "'arm.angle' is missing" in detail


def test_array_is_flattened_in_row_major_order_and_copied():
    sample = np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3))
    values = IOMapping(create_spec(Box(0, 9, (2, 3))), None, None).convert_inputs(
        sample, 0, 0, None, 0
    )[0]
    sample[:] = 0
    assert values.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"side": 2}, "'side' has 2, expected an integer from 0 to 1"),
        ({"side": -1}, "has -1"),
        ({"side": 0.5}, "has 0.5"),
        ({"side": math.nan}, "has nan"),
        ({"side": "1"}, "not an array of real numbers"),
        ({"side": [0, 1, 0]}, "has 3 values"),
        ({"position": np.zeros((1, 2))}, "expected 2 in a flat array or the shape (2, 1)"),
    ],
)
def test_malformed_channel_is_a_fault_and_keeps_the_other(change, message):
    observation = {"position": np.zeros((2, 1)), "side": 1} | change
    values, detail = read_observation(create_spec(ROBOT_SPACE), observation)
    expected = [0, 0, math.nan, math.nan] if "side" in change else [math.nan, math.nan, 0, 1]
    np.testing.assert_array_equal(values, expected)
    assert message in detail


@pytest.mark.parametrize(
    "change", [{"shape": (3, 1)}, {"categories": ((0, 10**12),)}, {"categories": ((0, 3), (0, -1))}]
)
def test_inconsistent_structure_is_rejected(change):
    spec = create_spec(Box(0, 1, (2,)))
    with pytest.raises(UserError, match="structure of the channel 'observation'"):
        IOMapping(replace(spec, channels=(replace(spec.channels[0], **change),)), None, None)


def test_controller_and_client_act_on_the_env_observation(tmp_path):
    path = analytic_bundle.write_bundle(
        tmp_path / "bundle.onnx", channels=create_spec(ROBOT_SPACE).channels
    )
    observation = {"side": np.int64(1), "position": np.float32([[0.4], [-0.2]])}
    with spawn_node(path) as node, Client(node.endpoint, 10) as client:
        for controller in (Controller(path), client):
            controller.arm()
            command = controller.act(observation)
            assert command.source == "policy"
            assert command.action.tolist() == pytest.approx([-0.1, 0.2])
            assert command.predicted_costs == {"speed": 0, "tilt": 1}
