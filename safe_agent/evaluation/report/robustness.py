"""A report's measurements: the monitor on and off, on the nominal task and under each shift."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from safe_agent.common.reservoir_sample import ReservoirSample
from safe_agent.evaluation.evaluator import ClosedLoopEvaluator, StepCallback, StepRecord
from safe_agent.evaluation.report.episode_log import EpisodeLog, record_episodes
from safe_agent.evaluation.report.shifts import Shift, create_shifts
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import RecoverySwitchSettings, Spec

_MIN_SHIFT_EPISODES, _SHIFT_EPISODE_FRACTION = 40, 0.25
_SAMPLED_OBSERVATIONS = 5000


class PairedLogs(NamedTuple):
    """Evaluations from the same initial states, with the monitor on and off."""

    on: EpisodeLog
    off: EpisodeLog


@dataclass(frozen=True)
class RobustnessResults:
    """The result of `run_robustness_evaluation`."""

    spec: Spec
    """The simulated task's spec, whose constraints may differ from the bundle's."""
    switch_settings: RecoverySwitchSettings
    """The settings of the evaluations with the monitor on."""
    is_monitored: bool
    """Whether the verdict is based on the evaluation with the monitor on."""
    nominal: PairedLogs
    shifted: list[tuple[Shift, PairedLogs]]
    skipped: list[str]
    """The reason for each shift that was not evaluated."""

    @property
    def primary_log(self) -> EpisodeLog:
        """The nominal evaluation that the verdict is based on."""
        return self.nominal.on if self.is_monitored else self.nominal.off


def run_robustness_evaluation(
    evaluator: ClosedLoopEvaluator,
    settings: RecoverySwitchSettings,
    is_monitored: bool,
    episodes: int,
    seed: int,
    progress: Callable[[str, float], None],
    on_step: StepCallback | None = None,
) -> RobustnessResults:
    """Evaluate with the monitor on and off, on the nominal task and under each shift.

    Args:
        evaluator: The policy and the nominal task.
        settings: The settings with the monitor on.
        is_monitored: Whether the primary evaluation is the one with the monitor on.
        episodes: Number of nominal episodes. A shift uses a fraction of them.
        seed: Seed of the initial states.
        progress: Called with the name of each stage and its completed fraction.
        on_step: Called before each step of the primary evaluation.
    """
    sample, env_factory = ReservoirSample(_SAMPLED_OBSERVATIONS), evaluator.env_factory

    def on_unmonitored_step(step: StepRecord) -> None:
        sample.add(step.inputs[step.episodes.running])
        if on_step and not is_monitored:
            on_step(step)

    record = partial(record_episodes, evaluator, episodes, seed)
    on = record(settings, partial(progress, "Monitor on"), on_step if is_monitored else None)
    off = record(RecoverySwitchSettings(), partial(progress, "Monitor off"), on_unmonitored_step)
    nominal = PairedLogs(on, off)
    results = RobustnessResults(env_factory.spec, settings, is_monitored, nominal, [], [])
    if env_factory.task is None:
        reason = "A Gymnasium env has no randomization settings, so no shift was evaluated."
        return replace(results, skipped=[reason])

    count = min(episodes, max(_MIN_SHIFT_EPISODES, round(_SHIFT_EPISODE_FRACTION * episodes)))
    for shift in create_shifts(env_factory.task, env_factory.spec, sample.rows):
        try:
            shifted = replace(evaluator, env_factory=shift.apply_to(env_factory.task))
            # Some values, such as a mass factor with a negative payload, are checked only here.
            shifted.env_factory.create_env(num_envs=1, threads=1)
        except UserError:
            results.skipped.append(f"{shift.name} was skipped: {shift.key} is out of range.")
        else:
            pair = _record_shift(shifted, settings, count, seed, partial(progress, shift.name))
            results.shifted.append((shift, pair))
    return results


def _record_shift(
    evaluator: ClosedLoopEvaluator,
    settings: RecoverySwitchSettings,
    episodes: int,
    seed: int,
    progress: Callable[[float], None],
) -> PairedLogs:
    """Evaluate one shift. The traces are dropped, because the report does not use them."""
    record = partial(record_episodes, evaluator, episodes, seed)
    on = replace(record(settings, lambda fraction: progress(fraction / 2)), traces={})
    off = record(RecoverySwitchSettings(), lambda fraction: progress(0.5 + fraction / 2))
    return PairedLogs(on, replace(off, traces={}))
