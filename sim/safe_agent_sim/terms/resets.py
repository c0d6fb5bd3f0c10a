"""Reset terms. Each returns a function that changes the initial state of the given env indices."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_sim.common.schema import NonNegative
from safe_agent_sim.common.term_types import broadcast_parameter
from safe_agent_sim.model.kinematic_tree import find_free_base_joint, get_joint_ranges
from safe_agent_sim.physics.rotations import compute_axis_angle_quaternions, multiply_quaternions
from safe_agent_sim.scene.world import World

ResetFunction = Callable[[Indices], None]
NoiseDistribution = Literal["uniform", "normal"]


def joint_noise(
    world: World,
    *,
    scale: NonNegative | list[NonNegative] | dict[str, NonNegative],
    joints: Sequence[str] | None = None,
) -> ResetFunction:
    """Sample joint positions uniformly around the home pose, within the joint ranges.

    Args:
        scale: Maximum offset from the home pose, in rad or m, for all joints or per joint.
        joints: Hinge or slide joints. By default, the actuated ones.
    """
    model, joint_ids = world.physics.model, world.find_scalar_joints(joints)
    columns = model.jnt_qposadr[joint_ids]
    ranges = get_joint_ranges(model, joint_ids)
    scales = broadcast_parameter(scale, world.get_joint_names(joint_ids), "scale")
    low, high = np.clip(world.task.robot.home[columns] + [-scales, scales], *ranges.T)

    def sample_positions(env_indices: Indices) -> None:
        positions = world.rng.uniform(low, high, (len(env_indices), len(columns)))
        world.physics.qpos[env_indices[:, None], columns] = positions

    return sample_positions


def base_noise(
    world: World,
    *,
    heading: Annotated[float, Meta(ge=0, le=2 * math.pi)] = math.pi,
    speed: NonNegative = 0.0,
    spin: NonNegative = 0.0,
) -> ResetFunction:
    """Turn the robot's free joint about the vertical, and add a velocity. All are uniform.

    Args:
        heading: Maximum turn, in rad.
        speed: Maximum velocity along each horizontal axis, in m/s.
        spin: Maximum angular velocity about each of the base's axes, in rad/s.
    """
    physics, model = world.physics, world.physics.model
    joint = find_free_base_joint(model)
    quaternions = physics.qpos[:, model.jnt_qposadr[joint] + 3 :][:, :4]
    velocities = physics.qvel[:, model.jnt_dofadr[joint] :][:, :6]
    bounds, vertical = (
        np.array([heading, speed, speed, 0, spin, spin, spin]),
        np.array([0.0, 0.0, 1.0]),
    )

    def sample_base_states(env_indices: Indices) -> None:
        samples = world.rng.uniform(-bounds, bounds, (len(env_indices), len(bounds)))
        turns = compute_axis_angle_quaternions(vertical, samples[:, 0])
        quaternions[env_indices] = multiply_quaternions(turns, quaternions[env_indices])
        velocities[env_indices] += samples[:, 1:]

    return sample_base_states


def position_noise(
    world: World, *, scale: NonNegative, distribution: NoiseDistribution = "uniform"
) -> ResetFunction:
    """Add noise to every value of `qpos`.

    Args:
        scale: The bound of uniform noise or the standard deviation of normal noise, in rad or m.
        distribution: "uniform" or "normal".
    """
    return _build_noise_reset(world, world.physics.qpos, scale, distribution)


def velocity_noise(
    world: World, *, scale: NonNegative, distribution: NoiseDistribution = "uniform"
) -> ResetFunction:
    """Add noise to every value of `qvel`.

    Args:
        scale: The bound of uniform noise or the standard deviation of normal noise, in rad/s or
            m/s.
        distribution: "uniform" or "normal".
    """
    return _build_noise_reset(world, world.physics.qvel, scale, distribution)


def _build_noise_reset(
    world: World, state: Floats, scale: float, distribution: NoiseDistribution
) -> ResetFunction:
    def add_noise(env_indices: Indices) -> None:
        shape = (len(env_indices), state.shape[1])
        if distribution == "uniform":
            state[env_indices] += world.rng.uniform(-scale, scale, shape)
        else:
            state[env_indices] += scale * world.rng.standard_normal(shape)

    return add_noise
