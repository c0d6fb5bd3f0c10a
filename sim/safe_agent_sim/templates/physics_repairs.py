"""Changes to a generated task's `physics` that may remove the problems found by simulation."""

from collections.abc import Callable

import mujoco

from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.templates.shared_sections import select_stable_integrator
from safe_agent_sim.templates.yaml_writer import Commented

_TIMESTEP_DIVISOR = 4
_MIN_TIMESTEP = 2e-4


def repair_physics(
    model: mujoco.MjModel,
    physics: Document,
    problems: list[str],
    find_problems: Callable[[Document], list[str]],
) -> tuple[Document, list[str], list[str]]:
    """Try each repair in turn, and keep those that reduce the number of problems.

    Args:
        model: The task's compiled model.
        physics: The task's `physics` section.
        problems: Its problems.
        find_problems: Simulates the task with another `physics` section.

    Returns:
        The repaired section, its remaining problems, and a note on each repair.
    """
    timestep, notes = model.opt.timestep / _TIMESTEP_DIVISOR, []
    repairs = select_stable_integrator(model)
    if "exclude_false_contacts" not in physics:
        repairs["exclude_false_contacts"] = Commented(True, "Overlapping links would jam a joint.")
    if timestep >= _MIN_TIMESTEP:
        repairs["timestep"] = Commented(timestep, "The model's timestep is unstable.")
    for key, entry in repairs.items():
        if not problems:
            break
        remaining = find_problems(physics | {key: entry})
        if len(remaining) < len(problems):
            repaired = next(problem for problem in problems if problem not in remaining)
            notes.append(f"set physics.{key}, because {repaired.partition(';')[0]}")
            physics, problems = physics | {key: entry}, remaining
    return physics, problems, notes
