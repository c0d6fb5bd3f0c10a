"""The plot of a sweep: for each task, the return and each cost of every configuration."""

import io
import textwrap

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from safe_agent.common.confidence_bounds import CONFIDENCE
from safe_agent.evaluation.report.svg import LIMIT_COLOR, OFF_COLOR, ON_COLOR
from safe_agent.sweeps.summary import MeanEstimate, ResultRow, group_by_task, list_cost_names

_STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": OFF_COLOR,
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "grid.color": "#e8eaee",
}
_LABEL_WIDTH = 44
_MAX_PIXELS = 16_000


def render_plot(rows: list[ResultRow]) -> bytes:
    """Return the plot of `rows` as PNG bytes."""
    tasks, image = group_by_task(rows), io.BytesIO()
    heights = [
        0.9 + len(task_rows) * _compute_row_inches(task_rows) for task_rows in tasks.values()
    ]
    column_count = max(1 + len(list_cost_names(task_rows)) for task_rows in tasks.values())
    size = 3 + 3 * max(column_count, 2), 0.4 + sum(heights)
    # Start from the default style, so that the user's matplotlibrc has no effect.
    with style.context(["default", _STYLE]):
        figure = Figure(size, layout="constrained")
        grid = figure.subplots(len(tasks), column_count, squeeze=False, height_ratios=heights)
        for panel_row, (task, task_rows) in zip(grid, tasks.items(), strict=True):
            _draw_task(list(panel_row), task, task_rows)
        handles = {
            "one seed": Line2D([], [], color=OFF_COLOR, marker=".", linestyle=""),
            f"mean, with a {CONFIDENCE:.0%} interval for two or more seeds": Line2D(
                [], [], color=ON_COLOR, marker="o"
            ),
            "limit": Line2D([], [], color=LIMIT_COLOR, marker="|", markersize=12, linestyle=""),
        }
        figure.legend(handles.values(), handles, loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(image, format="png", dpi=min(130, _MAX_PIXELS / max(size)))
    return image.getvalue()


def _draw_task(panels: list[Axes], task: str, rows: list[ResultRow]) -> None:
    names = list_cost_names(rows)
    for unused in panels[1 + len(names) :]:
        unused.remove()
    for axes, title in zip(panels, ["return", *(f"cost {name}" for name in names)], strict=False):
        axes.set(xlabel=title, yticks=[], ylim=(len(rows) - 0.5, -0.5))
        axes.grid(axis="x")
    panels[0].set_title(task, loc="left", fontweight="bold")
    panels[0].set_yticks(range(len(rows)), [_format_label(row) for row in rows])
    for y, row in enumerate(rows):
        if row.return_:
            _draw_estimate(panels[0], y, row.return_)
        for name, cost in row.costs.items():
            axes = panels[1 + names.index(name)]
            _draw_estimate(axes, y, cost.estimate)
            # One line per row, because the grid may vary the limit.
            axes.vlines(cost.limit, y - 0.5, y + 0.5, color=LIMIT_COLOR)


def _draw_estimate(axes: Axes, y: int, estimate: MeanEstimate) -> None:
    axes.plot(estimate.values, [y + 0.22] * len(estimate.values), ".", color=OFF_COLOR)
    if estimate.low is not None and estimate.high is not None:
        axes.hlines(y, estimate.low, estimate.high, color=ON_COLOR)
    axes.plot(estimate.mean, y, "o", color=ON_COLOR, markersize=5)


def _format_label(row: ResultRow) -> str:
    suffix = " (one seed)" if len(row.scores) == 1 else ""
    suffix += f" ({len(row.failures)} failed)" if row.failures else ""
    return textwrap.fill(row.cell.label + suffix, _LABEL_WIDTH, break_on_hyphens=False)


def _compute_row_inches(rows: list[ResultRow]) -> float:
    return 0.15 * (2 + max(_format_label(row).count("\n") for row in rows))
