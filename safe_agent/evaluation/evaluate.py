"""`evaluate`: run an exported policy on new episodes, behind its own guards and monitor."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from safe_agent.common.atomic_io import require_new_file
from safe_agent.common.seeding import SeedPurpose, derive_seed
from safe_agent.evaluation.bundle_task import load_bundle_env_factory
from safe_agent.evaluation.evaluator import ClosedLoopEvaluator, StepCallback, StepRecord
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.errors import UserError, make_unknown_name_error
from safe_agent_deploy.core.results import Evaluation
from safe_agent_deploy.core.spec import RecoverySwitchSettings
from safe_agent_sim.envs.episode_statistics import require_episode_count
from safe_agent_sim.tasks.env_factory import TaskName


def evaluate(
    bundle: str | os.PathLike[str],
    *,
    task: TaskName | None = None,
    episodes: int = 100,
    seed: int = 0,
    monitor: bool | Literal["strict"] = True,
    report_costs: bool = False,
    overrides: Mapping[str, Any] | None = None,
    video: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    progress: Callable[[str, float], None] = lambda stage, fraction: None,
) -> Evaluation:
    """Run a bundle in closed-loop simulation, and return its episode statistics.

    Args:
        bundle: Path of the exported ONNX file.
        task: The task to simulate. By default, the one that the policy was trained on.
        episodes: Number of episodes.
        seed: Seed of the initial states and the domain randomization.
        monitor: False disables the switch to the recovery policy, but not the guards. "strict"
            selects the bundle's minimum thresholds.
        report_costs: Whether the monitor receives the measured cost of each step.
        overrides: Values by dotted key of the task file.
        video: A new .mp4 or .gif file for a video of the first episode.
        report: A new file for an HTML report, which simulates additional episodes.
        progress: Called with the name of each report stage and its completed fraction.

    Raises:
        UserError: An argument is invalid, or the policy does not match the task.
    """
    require_episode_count(episodes)
    if monitor not in (True, False, "strict"):
        raise make_unknown_name_error("monitor", monitor, ["True", "False", "strict"])
    for key in overrides or {}:
        if key.partition(".")[0] in ("safety", "fallback"):
            raise UserError(
                f"cannot set {key}: a bundle runs with the guards that it was exported with"
            )
    report_path = None if report is None else require_new_file(report)
    if report_path and video is not None and report_path.resolve() == Path(video).resolve():
        raise UserError(f"{report_path} cannot be both the report and the video")
    loaded_bundle = Bundle(bundle)
    env_factory = load_bundle_env_factory(loaded_bundle, task, overrides or {})
    switch_settings = loaded_bundle.manifest.handover
    if monitor == "strict":
        switch_settings = replace(
            switch_settings, thresholds=switch_settings.thresholds | switch_settings.min_thresholds
        )
    evaluator = ClosedLoopEvaluator(
        loaded_bundle.network, loaded_bundle.spec, env_factory.enable_metrics(), report_costs
    )
    env_seed = derive_seed(seed, SeedPurpose.EVALUATE)
    with ExitStack() as stack:
        on_step = None if video is None else _create_video_callback(video, stack)
        if report_path is None:
            active_settings = switch_settings if monitor else RecoverySwitchSettings()
            return evaluator.evaluate(active_settings, episodes, env_seed, on_step)
        # Imported here because matplotlib is slow to load.
        from safe_agent.evaluation.report.page import ReportOptions, write_report
        from safe_agent.evaluation.report.robustness import run_robustness_evaluation

        results = run_robustness_evaluation(
            evaluator, switch_settings, bool(monitor), episodes, env_seed, progress, on_step
        )
    progress("Rendering the report", 0.0)
    options = ReportOptions(
        seed, monitor == "strict", report_costs, task is not None, overrides or {}
    )
    write_report(report_path, results, loaded_bundle, options)
    progress("Rendering the report", 1.0)
    return results.primary_log.result


def _create_video_callback(path: str | os.PathLike[str], stack: ExitStack) -> StepCallback:
    """Return a callback that records the first episode. `stack` closes the file."""
    from safe_agent.evaluation.video import VideoWriter, check_video_path

    check_video_path(path)
    recording: tuple[StepRecord, VideoWriter] | None = None

    def record_step(step: StepRecord) -> None:
        nonlocal recording
        recording = recording or (step, stack.enter_context(VideoWriter(path, step.env)))
        first_step, writer = recording
        if step.episodes is first_step.episodes and step.episodes.running[0]:
            writer.add_step(step.commands[0], step.episodes.costs[0])

    return record_step
