"""The report's charts. They contain no user text: names go in the captions, which are escaped."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from safe_agent.evaluation.report.predictions import ReliabilityCurve
from safe_agent.evaluation.report.robustness import PairedLogs
from safe_agent.evaluation.report.svg import (
    LIMIT_COLOR,
    LINE_COLOR,
    OFF_COLOR,
    ON_COLOR,
    STRICT_COLOR,
    svg_chart,
)
from safe_agent_deploy.core.results import Evaluation
from safe_agent_deploy.core.spec import Constraint

_MONITOR_STYLES: tuple[dict[str, Any], ...] = (
    {"label": "monitor on", "color": ON_COLOR, "zorder": 3},
    # Wider, so that it stays visible where the two lines coincide.
    {"label": "monitor off", "color": OFF_COLOR, "zorder": 2, "lw": 2.8, "ms": 6},
)
_LIMIT_STYLE: dict[str, Any] = {"color": LIMIT_COLOR, "ls": "--", "lw": 1.2}
_SCORE_LABELS = {"discounted": "discounted cost", "per_state": "peak cost"}
_VALUE_LABELS = {"mean": "mean cost", "chance": "probability", "cvar": "mean cost in the tail"}


class TradeOffPoint(NamedTuple):
    """A point of the cost-return trade-off that export measured."""

    result: Evaluation
    is_exported: bool
    is_strict: bool


def get_score_label(constraint: Constraint) -> str:
    """Return the label of the per-episode quantity that `constraint` is computed from."""
    return _SCORE_LABELS.get(constraint.kind, "cost")


def get_value_label(constraint: Constraint) -> str:
    """Return the label of the statistic that `constraint` limits."""
    return _VALUE_LABELS.get(constraint.kind) or get_score_label(constraint)


def _get_limit_label(constraint: Constraint) -> str:
    return "threshold" if constraint.kind == "chance" else "limit"


@svg_chart
def plot_tail(axes: Axes, pair: PairedLogs, constraint: Constraint) -> None:
    """Plot the empirical survival function of the episode scores."""
    episode_count = len(pair.on.returns)
    ranks = np.unique(np.geomspace(1, episode_count, 400).round().astype(int))
    for log, style in zip(pair, _MONITOR_STYLES, strict=True):
        scores = np.sort(log.scores[constraint.name])[::-1][ranks - 1]
        axes.step(scores, 100 * ranks / episode_count, "o-", where="post", markevery=[0], **style)
    axes.axvline(constraint.budget, **_LIMIT_STYLE, label=_get_limit_label(constraint))
    axes.set(yscale="log", xlabel=f"{get_score_label(constraint)} per episode")
    axes.set(ylabel="episodes at or above", ylim=(70 / episode_count, 130))
    if episode_count <= 200:
        axes.set_yticks([tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick >= 70 / episode_count])
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.yaxis.set_minor_locator(NullLocator())


@svg_chart
def plot_worst_episode(axes: Axes, pair: PairedLogs, constraint: Constraint) -> None:
    """Plot the running score of the worst episode, with the interventions shaded."""
    for log, style in zip(pair, _MONITOR_STYLES, strict=True):
        worst = log.worst_episodes[constraint.name]
        axes.plot(worst.seconds, worst.scores, **style)
    monitored = pair.on.worst_episodes[constraint.name]
    if monitored.intervention_rates.any():
        heights, transform = np.ceil(monitored.intervention_rates), axes.get_xaxis_transform()
        shading = axes.stairs(
            heights, monitored.seconds, fill=True, color=ON_COLOR, transform=transform
        )
        shading.set(alpha=0.13, lw=0, label="intervention")
    axes.axhline(constraint.budget, **_LIMIT_STYLE, label=_get_limit_label(constraint))
    worst_scores = [log.worst_episodes[constraint.name].scores[-1] for log in pair]
    axis_max = max(constraint.budget, *worst_scores) or 1
    axes.set(xlabel="seconds", ylabel=f"running {get_score_label(constraint)}")
    axes.set_ylim(-0.04 * axis_max, 1.06 * axis_max)


@svg_chart
def plot_trade_off(axes: Axes, points: list[TradeOffPoint], constraint: Constraint) -> None:
    """Plot return against cost. `points[0]` has the monitor off."""
    costs = [point.result.constraints[constraint.name].value for point in points]
    returns = [point.result.return_.mean for point in points]
    axes.plot(costs, returns, "o-", color=LINE_COLOR, lw=0.9, ms=3)
    axes.plot(costs[0], returns[0], "s", color=OFF_COLOR, ms=7, label="monitor off")
    for point, cost, return_ in zip(points, costs, returns, strict=True):
        if point.is_exported:
            axes.plot(cost, return_, "o", color=ON_COLOR, ms=8, label="exported")
        if point.is_strict:
            axes.plot(
                cost, return_, "D", color=STRICT_COLOR, mfc="none", mew=1.5, ms=10, label="strict"
            )
    axes.axvline(constraint.limit, **_LIMIT_STYLE, label="limit")
    axes.set(xlabel=get_value_label(constraint), ylabel="return")
    axes.margins(0.06, 0.12)


@svg_chart
def plot_reliability(
    axes: Axes, curves: Sequence[ReliabilityCurve | None], threshold: float | None
) -> None:
    """Plot `curves` (monitor on, off) on symlog axes, which can show a cost of zero."""
    axis_max = max(max(*curve.predicted, *curve.realized) for curve in curves if curve)
    axis_max = 1.6 * max(axis_max, threshold or 0) or 1.0
    linear_threshold = 10.0 ** (np.floor(np.log10(axis_max)) - 3)
    axes.plot([0, axis_max], [0, axis_max], color=LINE_COLOR, lw=0.8, ls=":", label="equal")
    for curve, style in zip(curves, _MONITOR_STYLES, strict=True):
        if curve:
            axes.plot(curve.predicted, curve.realized, "o-", **style)
    if threshold is not None:
        axes.axvline(threshold, **_LIMIT_STYLE, label="threshold")
    axes.set_xscale("symlog", linthresh=linear_threshold, linscale=0.6)
    axes.set_yscale("symlog", linthresh=linear_threshold, linscale=0.6)
    span = (-0.3 * linear_threshold, axis_max)
    axes.set(xlim=span, ylim=span, xlabel="predicted cost", ylabel="realized cost")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(NullLocator())


@svg_chart
def plot_lead_times(axes: Axes, lead_steps: list[int], window: int, period: float) -> None:
    """Plot a histogram of `lead_steps` in [0, `window`], at `period` seconds per step."""
    width = -(-(window + 1) // 16)
    edges = np.arange(0, window + width + 1, width)
    counts = np.histogram(lead_steps, edges)[0]
    axes.bar(edges[:-1] * period, counts, 0.9 * width * period, align="edge", color=ON_COLOR)
    axes.set(xlabel="lead time in seconds", ylabel="violations")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


@svg_chart
def plot_learning_curve(
    axes: Axes,
    steps: list[float | None],
    values: list[float | None],
    constraint: Constraint | None,
    quantity: str = "return",
) -> None:
    """Plot the learning curve of `constraint`, or of `quantity` if it is None."""
    points = np.array([*zip(steps, values, strict=False)], float)
    axes.plot(*points.T, color=LINE_COLOR, lw=1.3, marker="o" if len(points) < 20 else "")
    if constraint:
        axes.axhline(constraint.limit, **_LIMIT_STYLE, label="limit")
    label = get_value_label(constraint) if constraint else quantity
    axes.set(xlabel="training steps", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x / 1e6:g}M" if x >= 1e6 else f"{x:,.0f}")
