"""The `export` entry point: from a run's best checkpoint to a calibrated, verified bundle."""

import logging
import math
import os
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from safe_agent.common.atomic_io import atomic_writer, require_new_file
from safe_agent.common.reservoir_sample import ReservoirSample
from safe_agent.common.seeding import SeedPurpose, derive_seed
from safe_agent.evaluation.bundle_task import MODEL_DIGESTS_KEY, describe_bundle_task
from safe_agent.evaluation.evaluator import ClosedLoopEvaluator, StepRecord
from safe_agent.evaluation.fallback_baseline import FallbackBaseline
from safe_agent.evaluation.run_record import read_stored_task
from safe_agent.exporting.onnx_graph import OnnxGraph
from safe_agent.models.networks import Policy
from safe_agent.monitor import calibration
from safe_agent.monitor.cost_critics import compute_cost_discount
from safe_agent.monitor.fitting import MonitorNetworks, StageCallback, fit_monitor_networks
from safe_agent.monitor.valid_ranges import add_plausible_ranges
from safe_agent.monitor.varying_ranges import add_varying_ranges
from safe_agent.training.metrics_logger import read_learning_curves
from safe_agent.training.run_directory import RunDirectory
from safe_agent_deploy.bundle import loader
from safe_agent_deploy.bundle.manifest import Manifest, Provenance, TestVectors
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.config_io import copy_as_builtins
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_deploy.core.results import Evaluation
from safe_agent_deploy.core.spec import RecoverySwitchSettings
from safe_agent_sim.common.overrides import require_distinct_keys
from safe_agent_sim.common.schema import RECOVERY_ALGORITHMS
from safe_agent_sim.envs.constraint_metrics import compute_episode_count
from safe_agent_sim.tasks.env_factory import TaskName

_FITTING_SECONDS_RANGE = (8.0, 105.0)
"""The default fitting time is the training time, clipped to this range."""
_VERIFIED_OBSERVATIONS, _STORED_OBSERVATIONS = 5000, 16
_LIBRARIES = ("safe-agent", "torch", "mujoco", "onnx", "onnxruntime")
_OVERRIDE_HINT = "pass --allow-over-budget (allow_over_budget=True in Python)"
_log = logging.getLogger(__name__)


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    risk: float = 0.05,
    strict: bool = False,
    minutes: float | None = None,
    recovery: str | None = None,
    task: TaskName | None = None,
    overrides: Mapping[str, Any] | None = None,
    allow_over_budget: bool = False,
    report: StageCallback = lambda stage, fraction: None,
) -> Manifest:
    """Write a run's best checkpoint, with a monitor, to a bundle, and return its manifest.

    Args:
        run: The run directory.
        out: The bundle's path, which must not exist.
        risk: The maximum fraction of episodes that may fail.
        strict: Also target a tenth of the policy's cost.
        minutes: The time for fitting the monitor.
        recovery: The algorithm that trains the recovery policy. Defaults to the task's.
        task: The run's task, required if it executes Python code: a task file, a Gymnasium env,
            or `run` itself to trust the Python terms that it stores.
        overrides: The task overrides that go with `task`.
        allow_over_budget: Export even if the policy exceeds a limit or `risk`.
        report: Called with each stage's name and completed fraction.

    Raises:
        UserError: An argument is invalid, or the policy is over budget.
    """
    path = require_new_file(out)
    _check_options(risk, minutes, recovery, overrides)
    exporter = _Exporter(RunDirectory(Path(run)), path, task, overrides, risk, report)
    if exporter.best.result.list_failures() and not allow_over_budget:
        # The checkpoint failed validation, so try to reject it before spending time on a monitor.
        untrained = MonitorNetworks.create_untrained(exporter.policy, exporter.spec)
        _check_feasible(exporter.evaluate_baseline(untrained).result)

    if shortfall := exporter.measure_fallback().find_shortfall(exporter.best.result):
        _log.warning("Warning: %s.", shortfall)

    networks = exporter.fit_monitor(minutes, recovery, strict)
    report("Evaluating the policy", 0.0)
    baseline = exporter.evaluate_baseline(networks)
    predicted_costs = exporter.verify_graph(networks, baseline)
    report("Evaluating the policy", 1.0)
    if not allow_over_budget:
        _check_feasible(baseline.result)

    calibrated = exporter.calibrate_monitor(networks, baseline, predicted_costs, strict)
    manifest = exporter.build_manifest(networks, baseline, calibrated)
    if manifest.over_budget and not allow_over_budget:
        raise UserError(
            f"not exported: {'; '.join(manifest.list_failures())}. Give the monitor more "
            f"--minutes, train to a tighter limit, accept a larger --risk, or {_OVERRIDE_HINT}"
        )
    exporter.write_bundle(networks, manifest)
    return manifest


class _Baseline(NamedTuple):
    """An evaluation with the monitor off, and a uniform sample of the graph's inputs during it."""

    evaluator: ClosedLoopEvaluator
    result: Evaluation
    observations: Floats


class _Exporter:
    """The stages of one export, and the inputs that they share."""

    def __init__(
        self,
        directory: RunDirectory,
        path: Path,
        task: TaskName | None,
        overrides: Mapping[str, Any] | None,
        risk: float,
        report_stage: StageCallback,
    ) -> None:
        self._path, self._risk, self._report_stage = path, risk, report_stage
        self._run_record, self.best = directory.load_record(), directory.load_best()
        self._curves = read_learning_curves(directory.path)
        self._env_factory = env_factory = directory.load_env_factory(task, overrides)
        self._task_document, self._digests = describe_bundle_task(
            read_stored_task(directory.path), env_factory, path.parent
        )
        self._get_seed = partial(derive_seed, self._run_record.seed)
        self.policy = policy = self.best.snapshot.policy
        spec = add_plausible_ranges(env_factory.spec, policy.normalizer)
        self.spec = add_varying_ranges(
            spec, env_factory, policy.act, self._get_seed(SeedPurpose.FIT)
        )

    def measure_fallback(self) -> FallbackBaseline:
        episodes = self._run_record.parse_settings().validation_episodes
        return FallbackBaseline.measure(self._env_factory, self._run_record.seed, episodes)

    def fit_monitor(
        self, minutes: float | None, algorithm: str | None, strict: bool
    ) -> MonitorNetworks:
        training_seconds = max(filter(None, self._curves.get("seconds", [])), default=math.inf)
        default_seconds = float(np.clip(training_seconds, *_FITTING_SECONDS_RANGE))
        try:
            return fit_monitor_networks(
                self.policy,
                self._run_record.parse_settings(),
                algorithm or self._env_factory.training_defaults.recovery,
                self._env_factory,
                60 * minutes if minutes else default_seconds,
                self._get_seed(SeedPurpose.FIT),
                self._report_stage,
                strict,
            )
        except FloatingPointError as error:
            message = f"fitting the monitor diverged ({error}); try another --recovery"
            raise UserError(message) from None

    def evaluate_baseline(self, networks: MonitorNetworks) -> _Baseline:
        sample, seed = ReservoirSample(_VERIFIED_OBSERVATIONS), self._get_seed(SeedPurpose.EXPORT)

        def sample_inputs(step: StepRecord) -> None:
            sample.add(step.inputs[step.episodes.running])

        network = loader.Network(OnnxGraph(self.policy, networks, self.spec).serialize({}))
        evaluator = ClosedLoopEvaluator(network, self.spec, self._env_factory)
        min_episodes = calibration.count_sweep_episodes(self._risk)
        episode_count = compute_episode_count(self.spec, min_episodes, tail_count=20, maximum=2000)
        result = evaluator.evaluate(RecoverySwitchSettings(), episode_count, seed, sample_inputs)
        return _Baseline(evaluator, result, sample.rows)

    def verify_graph(self, networks: MonitorNetworks, baseline: _Baseline) -> Floats:
        """Check the ONNX graph against torch, and return the predicted costs [N, K]."""
        vectors = compute_test_vectors(self.policy, networks, baseline.observations)
        with error_context("the ONNX graph"):
            baseline.evaluator.network.verify_test_vectors(vectors, self.spec.action_ranges)
        return np.array(vectors.outputs["predicted_cost"])

    def calibrate_monitor(
        self, networks: MonitorNetworks, baseline: _Baseline, predicted_costs: Floats, strict: bool
    ) -> calibration.CalibrationResult:
        evaluator, result, _ = baseline
        cost_scales, seed = networks.critics.cost_scales.numpy(), self._get_seed(SeedPurpose.EXPORT)
        report_sweep = partial(self._report_stage, "Sweeping thresholds")
        candidates = calibration.sweep_thresholds(
            evaluator, result, predicted_costs, cost_scales, seed, report_sweep
        )
        self._report_stage("Validating on new episodes", 0.0)
        max_novelty, seed = networks.novelty.threshold, self._get_seed(SeedPurpose.CALIBRATE)
        calibrated = calibration.validate_threshold(
            evaluator, result, candidates, self._risk, strict, max_novelty, seed
        )
        self._report_stage("Validating on new episodes", 1.0)
        return calibrated

    def build_manifest(
        self,
        networks: MonitorNetworks,
        baseline: _Baseline,
        calibrated: calibration.CalibrationResult,
    ) -> Manifest:
        record, steps = self._run_record, self.best.snapshot.steps
        observations = baseline.observations[:_STORED_OBSERVATIONS]
        versions = {library: version(library) for library in _LIBRARIES}
        manifest = Manifest(
            spec=self.spec,
            handover=calibrated.switch_settings,
            cost_discount=compute_cost_discount(self.spec),
            monitor_off=baseline.result,
            monitor_on=calibrated.result,
            evidence=calibrated.risk_bound,
            over_budget=False,
            provenance=Provenance(record.algorithm, record.seed, steps, versions),
            learning=self._curves,
            task=self._task_document,
            test_vectors=compute_test_vectors(self.policy, networks, observations),
        )
        return replace(manifest, over_budget=bool(manifest.list_failures()))

    def write_bundle(self, networks: MonitorNetworks, manifest: Manifest) -> None:
        content = serialize_bundle(
            OnnxGraph(self.policy, networks, self.spec), manifest, self._digests
        )
        # Loading runs the runtime's checks, so an invalid bundle is never written.
        loader.Bundle(self._path, content)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_writer(self._path, replace=False) as file:
            file.write(content)


def serialize_bundle(
    graph: OnnxGraph, manifest: Manifest, digests: Mapping[str, str] | None = None
) -> bytes:
    """Return the ONNX file's bytes, with the manifest, model `digests` and checksum as metadata."""
    metadata = {loader.MANIFEST_KEY: msgspec.json.encode(manifest).decode()}
    metadata[loader.CHECKSUM_KEY] = loader.BLANK_CHECKSUM
    if digests:
        metadata[MODEL_DIGESTS_KEY] = msgspec.json.encode(digests).decode()
    return loader.embed_checksum(graph.serialize(metadata))


def compute_test_vectors(policy: Policy, networks: MonitorNetworks, inputs: Floats) -> TestVectors:
    """Return torch's outputs for `inputs` [N, input size], which the graph must reproduce."""
    outputs = {
        name: array.tolist() for name, array in networks.compute_outputs(policy, inputs).items()
    }
    return TestVectors(inputs.tolist(), outputs)


def _check_options(
    risk: float, minutes: float | None, recovery: str | None, overrides: Mapping[str, Any] | None
) -> None:
    calibration.check_risk(risk)
    require_distinct_keys(copy_as_builtins(overrides or {}), replaces_sections=True)
    if minutes is not None and not 0 < minutes < math.inf:
        raise UserError(f"minutes must be a positive number, got {minutes}")
    if recovery not in (None, *RECOVERY_ALGORITHMS):
        raise make_unknown_name_error("recovery algorithm", recovery, RECOVERY_ALGORITHMS)


def _check_feasible(result: Evaluation) -> None:
    if failures := result.list_failures():
        raise UserError(
            f"not exported: over {result.episodes} episodes, with a return of "
            f"{result.return_.mean:.4g}, {'; '.join(failures)}. Train for longer, or "
            f"{_OVERRIDE_HINT}"
        )
