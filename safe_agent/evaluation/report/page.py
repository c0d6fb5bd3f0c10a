"""Rendering of the report as one HTML page that needs no other file, network or script."""

import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from safe_agent.common.atomic_io import atomic_writer
from safe_agent.common.confidence_bounds import (
    CONFIDENCE,
    BinomialProportion,
    compute_paired_difference,
)
from safe_agent.evaluation.report import charts, findings, predictions, shifts
from safe_agent.evaluation.report.robustness import RobustnessResults
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.bundle.manifest import Manifest
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.results import format_metric_label


class ReportOptions(NamedTuple):
    """The arguments of `evaluate` that the report shows and `RobustnessResults` omits."""

    seed: int
    is_strict: bool
    report_costs: bool
    has_other_task: bool
    overrides: Mapping[str, Any]


class _CriticSummary(NamedTuple):
    name: str
    threshold: float | None
    episodes: int
    curves: list[predictions.ReliabilityCurve | None]
    alarms: predictions.AlarmStatistics | None


def write_report(
    path: Path, results: RobustnessResults, bundle: Bundle, options: ReportOptions
) -> None:
    """Render the report into a new file at `path`."""
    page = render_report(results, bundle, options)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_writer(path, replace=False) as file:
        file.write(page.encode(errors="replace"))


def render_report(results: RobustnessResults, bundle: Bundle, options: ReportOptions) -> str:
    """Return the report's HTML. An undefined name in a template raises an error."""
    manifest, risk = bundle.manifest, findings.get_risk(bundle.manifest)
    window = predictions.compute_window_steps(manifest.cost_discount, results.spec.episode_steps)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        metric_label=format_metric_label,
        number=_format_number,
        percent=_format_percent,
        quantile=_compute_quantile,
        setting=_format_override,
    )
    environment.globals |= {
        "charts": charts,
        "findings": findings,
        "compute_change": compute_paired_difference,
    }
    result, names = results.primary_log.result, list(results.nominal.off.traces)
    context = {
        "results": results,
        "result": result,
        "failure_rate": BinomialProportion(result.over_a_limit, result.episodes),
        "options": options,
        "manifest": manifest,
        "file_name": bundle.path.name,
        "checksum": bundle.checksum,
        "risk": risk,
        "confidence": CONFIDENCE,
        "noise_fraction": shifts.NOISE_FRACTION,
        "window": window,
        "verdicts": findings.grade_constraints(results, risk),
        "critics": [_summarize_critic(results, manifest, name, window) for name in names],
        "trade_off_points": list_trade_off_points(manifest),
        "timestamp": datetime.now(UTC),
        "versions": {name: version(name) for name in ("safe-agent", "mujoco", "onnxruntime")},
    }
    return environment.get_template("page.html").render(context)


def list_trade_off_points(manifest: Manifest) -> list[charts.TradeOffPoint]:
    """Return the result with the monitor off, then each threshold candidate from export."""
    if not (manifest.evidence and manifest.evidence.candidates):
        return []
    exported = manifest.handover.thresholds
    strict = exported | manifest.handover.min_thresholds
    pairs = [(candidate.thresholds, candidate.result) for candidate in manifest.evidence.candidates]
    return [
        charts.TradeOffPoint(result, thresholds == exported, thresholds == strict != {})
        for thresholds, result in [({}, manifest.monitor_off), *pairs]
    ]


def _summarize_critic(
    results: RobustnessResults, manifest: Manifest, name: str, window: int
) -> _CriticSummary:
    threshold = results.switch_settings.thresholds.get(name)
    off_traces = results.nominal.off.traces[name]
    curves = [
        predictions.compute_reliability(log.traces[name], manifest.cost_discount, window)
        for log in results.nominal
    ]
    alarms = None if threshold is None else predictions.count_alarms(off_traces, threshold, window)
    return _CriticSummary(name, threshold, len(off_traces), curves, alarms)


def _format_number(value: float, digits: int = 3, signed: bool = False) -> str:
    sign = "+" if signed and value else ""
    is_integer_format = 10 ** (digits - 1) <= abs(value) < 1e9
    text = f"{value:{sign},.0f}" if is_integer_format else f"{value:{sign}.{digits}g}"
    return text.replace("-", "−")


def _format_percent(fraction: float) -> str:
    return f"{_format_number(100 * fraction)}%"


def _compute_quantile(values: Floats, fraction: float) -> float:
    """Return a quantile that is an element of `values`, without interpolation."""
    return float(np.quantile(values, fraction, method="inverted_cdf"))


def _format_override(value: Any) -> str:
    """Format `value` as for `--set`, but reduce each path to its file name."""

    def strip_directories(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {str(key): strip_directories(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [strip_directories(item) for item in part]
        return Path(part).name if isinstance(part, str | os.PathLike) else part

    return json.dumps(
        strip_directories(value), ensure_ascii=False, default=lambda item: type(item).__name__
    )
