"""Distribution shifts of the dynamics and sensors, applied on top of the task's randomization."""

import math
from typing import Any, NamedTuple

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.model.task import Task, build_task
from safe_agent_sim.scene.randomization import parse_range
from safe_agent_sim.tasks.env_factory import EnvFactory, TaskEnvFactory

NOISE_FRACTION = 0.05
_SCALE_FACTORS = [("mass", 0.8), ("mass", 1.2), ("friction", 0.7), ("friction", 1.3)]


class Shift(NamedTuple):
    """A named override of one dotted `key` of the task file."""

    name: str
    key: str
    value: Any

    def apply_to(self, task: Task) -> EnvFactory:
        """Return a factory for `task` with this override applied."""
        # The task's Python terms were already trusted when it was loaded.
        document, overrides = task.to_document(), {self.key: self.value}
        return TaskEnvFactory(
            build_task(document, task.source, task.directory, overrides, trusted=True)
        )


def create_shifts(task: Task, spec: Spec, inputs: Floats) -> list[Shift]:
    """Return the mass, friction, noise and delay shifts for a task.

    Args:
        task: The nominal task.
        spec: Its spec.
        inputs: [N, input_size] nominal observations, whose standard deviations scale the noise.
    """
    randomization, shifts = task.config.randomise, []
    for key, factor in _SCALE_FACTORS:
        nominal = parse_range(getattr(randomization, key), key)
        bounds = [_round_value(factor * bound) for bound in nominal]
        name = f"{key.capitalize()} {factor - 1:+.0%}".replace("-", "−")
        shifts.append(Shift(name, f"randomise.{key}", _collapse_range(bounds)))
    if clock := spec.memory.clock:
        # The gait clock stops only at an exactly zero command, so that channel gets no noise.
        inputs = inputs.copy()
        inputs[:, clock.command_indices] = 0
    noise = {
        name: _round_value(math.hypot(randomization.noise.get(name, 0.0), NOISE_FRACTION * std))
        for name, std in _compute_channel_stds(spec, inputs).items()
    }
    delays = [int(bound) + 1 for bound in parse_range(randomization.action_delay, "action_delay")]
    return [
        *shifts,
        Shift(f"Sensor noise {NOISE_FRACTION:.0%}", "randomise.noise", noise),
        Shift("Delay +1 step", "randomise.action_delay", _collapse_range(delays)),
    ]


def _compute_channel_stds(spec: Spec, inputs: Floats) -> dict[str, float]:
    """Return each channel's median nonzero standard deviation; a channel has one noise level."""
    offsets = np.cumsum([len(channel.labels) for channel in spec.channels])
    stds_by_channel = np.split(inputs.std(axis=0, dtype=float), offsets)
    return {
        channel.name: float(np.median(stds[stds > 0])) if (stds > 0).any() else 0.0
        for channel, stds in zip(spec.channels, stds_by_channel, strict=False)
    }


def _round_value(value: float) -> float:
    return float(f"{value:.3g}")


def _collapse_range(bounds: list[Any]) -> Any:
    return bounds[0] if bounds[0] == bounds[1] else bounds
