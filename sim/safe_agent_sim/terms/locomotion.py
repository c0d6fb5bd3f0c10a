"""Reward terms for legged robots. Each computes an array [num_envs].

`feet` names geoms or bodies. Heights are measured from the ground below the point. A foot's phase
is that of the task's `gait_clock` plus its entry of `offsets`, in cycles: its stance lasts from 0
to `duty`, and its swing from `duty` to 1.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.gait_clock import is_command_nonzero
from safe_agent_sim.common.schema import NonNegative, Positive
from safe_agent_sim.common.term_types import TermFunction
from safe_agent_sim.scene.world import World
from safe_agent_sim.terms import rewards
from safe_agent_sim.terms.feet import Feet, FootNames, GaitSchedule
from safe_agent_sim.terms.quantities import build_height_above_ground, compute_norms

_MAX_PATH_ERROR = 4.0
Phase = Annotated[float, Meta(ge=0, le=1)]
Offsets = list[Phase] | dict[str, Phase]
Duty = Annotated[float, Meta(gt=0, lt=1)]


def gait(world: World, *, feet: FootNames, offsets: Offsets, duty: Duty = 0.5) -> TermFunction:
    """The fraction of `feet` whose contact matches the clock. A zero command expects all down."""
    state = Feet(world, feet)
    read_contacts = state.build_contacts()
    read_progress = GaitSchedule(world, state, offsets, duty).compute_swing_progress
    return lambda: (read_contacts() != (read_progress() > 0)).mean(axis=1)


def swing_load(
    world: World, *, feet: FootNames, offsets: Offsets, duty: Duty = 0.5
) -> TermFunction:
    """The fraction of the contact force on `feet` that swinging feet bear. Weight it negatively.

    A foot must be unloaded before it moves, and until then no other term has a gradient.
    """
    state = Feet(world, feet)
    read_forces, schedule = state.build_forces(), GaitSchedule(world, state, offsets, duty)

    def compute_fractions() -> Floats:
        forces = compute_norms(read_forces())
        swing_forces = (forces * (schedule.compute_swing_progress() > 0)).sum(axis=1)
        return np.asarray(swing_forces / np.maximum(forces.sum(axis=1), 1e-9))

    return compute_fractions


def foot_clearance(
    world: World, *, feet: FootNames, offsets: Offsets, height: Positive, duty: Duty = 0.5
) -> TermFunction:
    """The mean squared shortfall of the soles' heights, as a fraction of `height`, from 0 to 1.

    During a swing, the target is a half sine wave that peaks at `height` m. Weight it negatively.
    """
    state = Feet(world, feet)
    read_heights = state.build_heights()
    read_progress = GaitSchedule(world, state, offsets, duty).compute_swing_progress

    def compute_shortfalls() -> Floats:
        targets = np.sin(np.pi * read_progress())
        heights = np.maximum(read_heights() / height, 0)
        shortfalls = np.maximum(targets - heights, 0)
        return np.asarray(np.square(shortfalls).mean(axis=1))

    return compute_shortfalls


def foot_path(
    world: World,
    *,
    body: str,
    feet: FootNames,
    offsets: Offsets,
    height: Positive,
    duty: Duty = 0.5,
) -> TermFunction:
    """The mean of d² / (1 + d² / 4), for each foot's distance d from a stride, in `height`s.

    In the frame of `body`, a foot moves about its home position: against the clock's velocity
    command during the stance, and back in an arc of `height` m during the swing. Weight it
    negatively.
    """
    state = Feet(world, feet)
    schedule = GaitSchedule(world, state, offsets, duty)
    if schedule.command.shape[1] != 3:
        raise UserError("the goal of gait_clock must be a forward, left and turn command")
    read_positions, home = state.build_positions(body)
    # Maps a command to each foot's displacement during one stance, [3, feet, xy].
    unit_strides = np.stack([0 * home[:, :2] + [1, 0], 0 * home[:, :2] + [0, 1], home[:, 1::-1]])
    unit_strides[2, :, 0] *= -1
    unit_strides *= duty / schedule.frequency

    def compute_errors() -> Floats:
        phases, errors = schedule.compute_foot_phases(), read_positions() - home
        swing_angles = np.pi * np.maximum(phases - duty, 0) / (1 - duty)
        fractions = np.where(phases < duty, 0.5 - phases / duty, -0.5 * np.cos(swing_angles))
        errors[..., :2] -= fractions[..., None] * np.tensordot(schedule.command, unit_strides, 1)
        errors[..., 2] -= height * np.sin(swing_angles)
        squares = np.square(errors).sum(axis=2) / height**2
        return np.asarray((squares / (1 + squares / _MAX_PATH_ERROR)).mean(axis=1))

    return compute_errors


def foot_air_time(
    world: World, *, feet: FootNames, goal: str, low: NonNegative = 0.05, high: Positive = 0.5
) -> TermFunction:
    """The fraction of `feet` that left the ground between `low` and `high` seconds ago.

    It is 0 while the command `goal` is zero.
    """
    if low >= high:
        raise UserError(f"`low` must be below `high`, got {low:g} and {high:g}")
    read_air_times, command = Feet(world, feet).build_air_times(), world.goal(goal).values
    return lambda: (
        (((air_times := read_air_times()) > low) & (air_times < high)).mean(axis=1)
        * is_command_nonzero(command)
    )


def foot_slip(world: World, *, feet: FootNames) -> TermFunction:
    """The summed squared horizontal speed of `feet` in contact, in (m/s)². Weight it negatively."""
    state = Feet(world, feet)
    read_contacts, read_squared_speeds = state.build_contacts(), state.build_squared_speeds()
    return lambda: (read_squared_speeds() * read_contacts()).sum(axis=1)


def base_height(world: World, *, body: str, target: Positive) -> TermFunction:
    """The squared error of the height of `body` from `target` m, in m². Weight it negatively."""
    read_height = build_height_above_ground(world, body)
    return lambda: np.square(read_height() - target)


def vertical_speed(world: World, *, body: str) -> TermFunction:
    """The squared velocity of `body` along its own z axis, in (m/s)². Weight it negatively."""
    read_velocity = world.to_body_frame(body, world.build_linear_velocity(body))
    return lambda: np.square(read_velocity()[:, 2])


def roll_pitch_rate(world: World, *, body: str) -> TermFunction:
    """The sum of the squared roll and pitch rates of `body`, in (rad/s)². Weight it negatively."""
    read_rates = world.to_body_frame(body, world.build_angular_velocity(body))
    return lambda: np.square(read_rates()[:, :2]).sum(axis=1)


def roll_pitch(world: World, *, body: str) -> TermFunction:
    """The squared sine of the tilt of `body` from the ground's normal. Weight it negatively."""
    read_up = world.build_up_vector(body)
    return lambda: np.square(read_up()[:, :2]).sum(axis=1)


def standing_posture(
    world: World, *, goal: str, joints: Sequence[str] | None = None
) -> TermFunction:
    """As `posture` while the command `goal` is zero, and otherwise 0. Weight it negatively."""
    read_distance, command = rewards.posture(world, joints=joints), world.goal(goal).values
    return lambda: read_distance() * ~is_command_nonzero(command)
