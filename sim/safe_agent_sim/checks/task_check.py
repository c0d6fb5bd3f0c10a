"""`safe-agent check`: what a task observes and commands, and how it behaves before any training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from textwrap import fill, wrap
from typing import Any

from safe_agent_deploy.core.spec import Channel, Spec
from safe_agent_sim.checks import task_warnings
from safe_agent_sim.checks.random_rollout import RandomRollout
from safe_agent_sim.envs.symmetry import Symmetry
from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.tasks.env_factory import EnvFactory, TaskName, load_env_factory

_TIMEOUT_SECONDS = 15.0
_MAX_LABELS = 32
_LINE_WIDTH = 100


def check_task(task: TaskName, overrides: Mapping[str, Any] | None = None) -> "TaskCheckReport":
    """Load a task and run random actions in it. Raises `UserError` if it does not load."""
    env_factory = load_env_factory(task, overrides)
    report = check_env_factory(env_factory, num_envs=32, max_steps=1000)
    if env_factory.task is None:
        return report
    simplification = TaskVecEnv(env_factory.task, 1, threads=1).simplification
    return replace(report, fast_physics=simplification.describe(report.spec.period))


def check_env_factory(env_factory: EnvFactory, num_envs: int, max_steps: int) -> "TaskCheckReport":
    """Run random actions in `num_envs` environments for up to `max_steps`, and collect warnings."""
    env = env_factory.enable_metrics().create_env(num_envs)
    rollout = RandomRollout(env, max_steps, _TIMEOUT_SECONDS)
    if env.terms is None:
        warnings = [*task_warnings.check_rollout(rollout, can_terminate=False)]
        return TaskCheckReport(env.spec, rollout, {}, {}, warnings)
    task = env.terms.world.task
    can_terminate = bool(task.config.terminations or task.config.safety.hard_limits)
    return TaskCheckReport(
        env.spec,
        rollout,
        {name: actuator.unit for name, actuator in task.robot.actuators.items()},
        {name: term.needs for name, term in env.terms.observations.items() if term.needs},
        [
            *task_warnings.check_task_config(task),
            *task_warnings.check_hard_limits(env.spec),
            *task_warnings.check_rollout(rollout, can_terminate),
        ],
        env_factory.find_symmetry(),
    )


@dataclass(frozen=True)
class TaskCheckReport:
    """A task's spec, its statistics under random actions, and the warnings about it."""

    spec: Spec
    rollout: RandomRollout
    units: dict[str, str]
    """The unit of each actuator's command."""
    requirements: dict[str, str]
    """The requirement of each channel that onboard sensors cannot measure."""
    warnings: list[str]
    symmetry: Symmetry | None = None
    fast_physics: Sequence[str] = ()
    """Each difference of the training rollouts' physics from the full model."""

    def describe(self) -> str:
        """Return the report that `safe-agent check` prints."""
        spec, rollout = self.spec, self.rollout
        ends = ", ".join(f"{count} {cause}" for cause, count in rollout.end_causes.most_common())
        step_count = rollout.step_count
        totals = rollout.reward_totals | {"total": rollout.total_reward}
        per_step = {name: total / max(step_count, 1) for name, total in totals.items()}
        sections: dict[str, Sequence[Sequence[str]]] = {
            f"Observations ({len(spec.labels)} values)": [*map(_format_channel, spec.channels)],
            "Coordinate frames": [
                (channel.name, channel.frame) for channel in spec.channels if channel.frame
            ],
            "Added by the runtime": [*self._list_history_rows()],
            "Privileged observations (critics only)": [*map(_format_channel, spec.privileged)],
            "Not measurable with onboard sensors": [*self.requirements.items()],
            f"Commands (fallback: {spec.fallback.kind})": [*self._list_command_rows()],
            "Left-right symmetry": self.symmetry.list_rows(spec) if self.symmetry else [],
            "Hard limits": [*self._list_hard_limit_rows()],
            f"Costs under random actions, in {step_count:,} steps": [*self._list_cost_rows()],
            "Mean reward per step": [(name, f"{mean:+.3g}") for name, mean in per_step.items()],
        }
        paragraphs = [
            f"{spec.task}: control period {spec.period:g} s, "
            f"{spec.episode_steps:,} steps per episode",
            *(f"{title}\n{_format_table(rows)}" for title, rows in sections.items() if rows),
            f"Of {rollout.num_envs} episodes, {ends}.\n"
            f"Simulation: {rollout.steps_per_second:,.0f} steps/s in "
            f"{rollout.num_envs} environments, "
            f"{rollout.steps_per_second * spec.period:,.0f} times real time.",
            fill(
                f"Fast physics in training: {', '.join(self.fast_physics) or 'none'}.", _LINE_WIDTH
            ),
            "\n".join(fill(f"Warning: {warning}.", _LINE_WIDTH) for warning in self.warnings)
            or "No warnings.",
        ]
        return "\n\n".join(paragraphs)

    def _list_history_rows(self) -> Iterator[tuple[str, ...]]:
        spec, memory = self.spec, self.spec.memory
        if memory.previous_action:
            yield "previous_action", str(len(spec.actuators)), "the last command"
        if memory.steps:
            labels = _format_labels([spec.labels[index] for index in memory.indices])
            size = memory.steps * len(memory.indices)
            yield "history", str(size), f"{memory.steps} previous steps of {labels}"
        if clock := memory.clock:
            yield "gait_clock", "2", f"sine and cosine at {clock.frequency:g} Hz; 0 at zero command"

    def _list_command_rows(self) -> Iterator[tuple[str, ...]]:
        for actuator in self.spec.actuators:
            reach, bounds = actuator.reach, f"{actuator.low:.4g} to {actuator.high:.4g}"
            notes = [f"within {reach:g} of the measured position"] if reach else []
            notes += [f"rate limit {actuator.max_rate:g}/s"] if actuator.max_rate else []
            notes += ["gripper"] if actuator.is_gripper else []
            unit = self.units.get(actuator.name, "")
            yield actuator.name, bounds, unit, "; ".join(notes)

    def _list_hard_limit_rows(self) -> Iterator[tuple[str, ...]]:
        labels = self.spec.labels
        groups = groupby(self.spec.hard_limits, lambda limit: (limit.name, limit.describe()))
        for key, limits in groups:
            yield *key, _format_labels([labels[limit.index] for limit in limits])

    def _list_cost_rows(self) -> Iterator[tuple[str, ...]]:
        rollout = self.rollout
        for index, constraint in enumerate(self.spec.constraints):
            fraction, hint = rollout.nonzero_cost_counts[index] / max(rollout.step_count, 1), ""
            amount = f"{rollout.cost_totals[index] / rollout.num_envs:.3g} per episode"
            if is_per_state := constraint.kind == "per_state":
                amount = f"{rollout.peak_costs[index]:.3g} peak per step"
            if not fraction:
                hint = "never: check the threshold, unless only a trained policy reaches it"
            elif (
                fraction > 0.99 and rollout.cost_totals[index] != rollout.nonzero_cost_counts[index]
            ):
                hint = "" if is_per_state else "no threshold: the limit applies to the episode sum"
            elif fraction > 0.99:
                hint = "always: check that the threshold is feasible"
            yield (
                constraint.name,
                f"on {fraction:.1%} of steps",
                amount,
                f"limit {constraint.limit:g}"
                + f" ({constraint.kind})" * (constraint.kind != "mean"),
                hint,
            )


def _format_channel(channel: Channel) -> tuple[str, ...]:
    return channel.name, str(len(channel.labels)), channel.unit, _format_labels(channel.labels)


def _format_labels(labels: Sequence[str]) -> str:
    if len(labels) > 3 and list(labels) == [*map(str, range(len(labels)))]:
        return f"0 to {labels[-1]}"
    return ", ".join([*labels[:3], "…", labels[-1]] if len(labels) > _MAX_LABELS else labels)


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    """Align `rows` in columns, and wrap the last column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        prefix = "  " + "".join(
            f"{cell:<{width}}  " for cell, width in zip(cells, widths, strict=False)
        )
        wrapped = wrap(last, max(_LINE_WIDTH - len(prefix), 40), break_long_words=False)
        lines.append((prefix + f"\n{' ' * len(prefix)}".join(wrapped)).rstrip())
    return "\n".join(lines)
