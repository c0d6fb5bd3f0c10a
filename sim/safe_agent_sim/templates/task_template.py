"""`safe-agent init`: generation of a commented, runnable task file from an MJCF file."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import mujoco

from safe_agent_deploy.core.config_io import Document, read_document
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_sim.checks.joint_response import verify_joint_response
from safe_agent_sim.checks.task_check import TaskCheckReport, check_env_factory
from safe_agent_sim.envs.symmetry import find_asymmetry
from safe_agent_sim.model.task import Task, build_task
from safe_agent_sim.tasks.env_factory import TaskEnvFactory
from safe_agent_sim.templates import arm_task, fixed_base, flying, legged, wheeled, yaml_writer
from safe_agent_sim.templates.legged_verification import verify_legged_task
from safe_agent_sim.templates.model_analysis import ModelAnalysis
from safe_agent_sim.templates.model_import import import_model
from safe_agent_sim.templates.physics_repairs import repair_physics
from safe_agent_sim.templates.rough_ground import add_terrain_sections
from safe_agent_sim.templates.shared_sections import complete_sections
from safe_agent_sim.templates.wheeled_verification import verify_wheeled_task

MAX_JOINTS = 256


class _Template(NamedTuple):
    description: str
    requirement: str
    """What a model needs for this template to apply."""
    build_sections: Callable[[ModelAnalysis], Document | None]
    """Returns None if the template does not apply."""
    verify: Callable[[TaskEnvFactory], list[str]] = lambda env_factory: []
    """Simulates the generated task, and returns its problems."""


_TEMPLATES = {
    "wheeled": _Template(
        "a wheeled robot",
        "an unrotated base that is free with two or more wheels, or on unlimited planar joints",
        wheeled.build_wheeled_task,
        verify_wheeled_task,
    ),
    "flying": _Template(
        "a flying robot",
        "a free base with thrusters that lift it along its z axis without turning it",
        flying.build_flying_task,
        flying.verify_flying_task,
    ),
    "legged": _Template(
        "a legged or floating robot",
        "a mobile base; see physics.floating_base",
        legged.build_legged_task,
        verify_legged_task,
    ),
    "arm": _Template(
        "an arm",
        "a fixed base and a chain of hinges or slides, fully actuated or unactuated",
        arm_task.build_arm_task,
        verify_joint_response,
    ),
    "mechanism": _Template(
        "a mechanism",
        "a joint",
        fixed_base.build_mechanism_task,
        verify_joint_response,
    ),
}
"""By robot kind, in order of precedence."""


class GeneratedTaskFile(NamedTuple):
    """A generated task file, and the kind of robot that was detected."""

    path: Path
    kind: str
    text: str
    report: TaskCheckReport
    """The result of a short check under random actions."""
    notes: list[str]
    """What the task omits from the model, and what `init` could not decide."""
    problems: list[str]
    """The failures of the template's verification by simulation."""

    def describe(self) -> str:
        """Return the summary that `safe-agent init` prints."""
        spec, estimate_count = self.report.spec, self.text.count("# CHECK ")
        lines = [
            f"Wrote {self.path} for {self.kind}: {len(spec.actuators)} commands, "
            f"{len(spec.labels)} observed values, {len(spec.constraints)} constraints.",
            *(f"Note: {note}" for note in self.notes),
            *(f"Warning: {warning}" for warning in [*self.problems, *self.report.warnings]),
            f"Confirm the {estimate_count} estimates marked CHECK against the real robot.",
            f"Next: {shlex.join(['safe-agent', 'check', str(self.path)])}",
        ]
        return "\n".join(lines)


def generate_task_file(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str] = "task.yaml",
    kind: str | None = None,
    terrain: bool = False,
) -> GeneratedTaskFile:
    """Generate a task for the robot in `model`, check that it runs, and write it to `out`.

    Args:
        model: The robot's model file.
        out: The task file to create.
        kind: `arm`, `legged`, `wheeled`, `flying` or `mechanism`. By default it is detected.
        terrain: Whether a legged robot trains on bumps and slopes.
    """
    if kind is not None and kind not in _TEMPLATES:
        raise UserError(f"kind must be one of {', '.join(_TEMPLATES)}, got {kind!r}")
    model, out = Path(model), Path(out)
    if os.path.lexists(out):
        raise UserError(f"{out} exists; choose another name with --out")
    if not out.parent.is_dir():
        raise UserError(f"there is no directory {out.parent}")
    imported = import_model(model, kind)
    with error_context(model):
        template, sections, notes = _build_sections(imported.model, kind, terrain)
    sections, notes = imported.add_physics_keys(sections), imported.notes + notes
    reference = os.path.relpath(model.parent.resolve() / model.name, out.parent.resolve())
    # Without the dot, `builtin:arm.xml` would name a built-in model.
    reference = f"./{reference}" if ":" in reference else reference
    heading = (
        f"A task for {template.description}, generated by `safe-agent init`. Values marked CHECK "
        "are estimates: confirm them before the real robot moves. The keys are in docs/tasks.md "
        "and docs/terms.md."
    )
    header = {"version": 1, "description": sections["description"], "model": reference}
    source = f"the generated task for {model}"
    text, task = _build_text_and_task(heading, header | sections, source, out)
    if task.config.symmetry and (asymmetry := find_asymmetry(task)):
        notes.append(f"the policy is not made left-right symmetric: {asymmetry}")
        del sections["symmetry"]
        text, task = _build_text_and_task(heading, header | sections, source, out)

    def apply_physics(physics: Document) -> tuple[str, Task]:
        return _build_text_and_task(heading, header | sections | {"physics": physics}, source, out)

    def verify_task(task: Task) -> list[str]:
        if terrain:
            # The verification expects a level floor.
            task = build_task(task.to_document() | {"terrain": None}, source, out.parent)
        return template.verify(TaskEnvFactory(task))

    physics, problems, repair_notes = repair_physics(
        task.model,
        sections["physics"],
        verify_task(task),
        lambda candidate: verify_task(apply_physics(candidate)[1]),
    )
    if repair_notes:
        (text, task), notes = apply_physics(physics), notes + repair_notes
    report = check_env_factory(TaskEnvFactory(task), num_envs=4, max_steps=50)
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"{out}: {error.strerror}") from None
    return GeneratedTaskFile(out, template.description, text, report, notes, problems)


def _build_text_and_task(
    heading: str, sections: Document, source: str, out: Path
) -> tuple[str, Task]:
    text = yaml_writer.format_document(heading, sections)
    with TemporaryDirectory() as directory:
        # Parse it with the task file reader, so that the same size limits apply.
        Path(directory, "generated").write_text(text, encoding="utf-8")
        document = {"name": out.stem} | read_document(Path(directory, "generated"))
    return text, build_task(document, source, out.parent)


def _build_sections(
    model: mujoco.MjModel, kind: str | None, terrain: bool
) -> tuple[_Template, Document, list[str]]:
    """Return the first template that applies, its sections, and the notes of its analysis."""
    if not 1 <= model.njnt <= MAX_JOINTS:
        raise UserError(f"a robot needs from 1 to {MAX_JOINTS} joints, and this has {model.njnt}")
    reasons: dict[str, str] = {}
    try:
        for template in [_TEMPLATES[kind]] if kind else _TEMPLATES.values():
            # A template may change the home pose or add notes before it declines.
            analysis = ModelAnalysis(model, kind)
            if sections := template.build_sections(analysis):
                sections = complete_sections(analysis, sections)
                sections = add_terrain_sections(analysis, sections) if terrain else sections
                notes = [
                    f"not drafted as {_TEMPLATES[declined].description}: {reason}"
                    for declined, reason in reasons.items()
                ]
                return template, sections, notes + analysis.notes
            reasons |= analysis.decline_reasons
    except mujoco.FatalError as error:
        raise UserError(f"MuJoCo cannot simulate it: {error}") from None
    raise UserError(
        "; ".join([f"--kind {kind} requires {template.requirement}", *reasons.values()])
    )
