"""The results table of a sweep, as text and as CSV."""

import csv
import io
import statistics

from safe_agent.common.confidence_bounds import CONFIDENCE
from safe_agent.sweeps.planning import SweepRun, format_value
from safe_agent.sweeps.summary import (
    MeanEstimate,
    ResultRow,
    group_by_task,
    list_cost_names,
    list_metric_names,
)

_FORMULA_PREFIXES = tuple("=+-@＝＋－＠")


def format_table(rows: list[ResultRow]) -> str:
    """Return one aligned table per task, followed by notes and failures."""
    lines = []
    for task, task_rows in group_by_task(rows).items():
        names = list_cost_names(task_rows)
        table = [[task, "seeds", "within limits", "return", *(f"cost {name}" for name in names)]]
        table += [_format_entries(row, names) for row in task_rows]
        for name in list_metric_names(task_rows):
            table[0].append(f"metric {name}")
            for entries, row in zip(table[1:], task_rows, strict=True):
                entries.append(_format_estimate(row.metrics[name]) if name in row.metrics else "")
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["  ".join(map(str.ljust, entries, widths)).rstrip() for entries in table] + [""]
    if any(len(row.scores) > 1 for row in rows):
        lines.append(f"Means over seeds, with {CONFIDENCE:.0%} confidence intervals in brackets.")
    if any(len(row.scores) == 1 for row in rows):
        lines.append("One seed gives no interval, so the variance across seeds is unknown.")
    if any(row.failures for row in rows):
        lines.append("These runs failed and are excluded, which may bias the means:")
    for row in rows:
        lines += [f"  {SweepRun(row.cell, seed)}: {text}" for seed, text in row.failures.items()]
    return "\n".join(lines)


def _format_entries(row: ResultRow, names: list[str]) -> list[str]:
    finished_count, costs = len(row.scores), row.costs
    return [
        f"  {row.cell.label}",
        f"{finished_count} of {finished_count + len(row.failures)}"
        if row.failures
        else str(finished_count),
        str(row.within_limits),
        _format_estimate(row.return_) if row.return_ else "failed",
        *(
            f"{_format_estimate(cost.estimate)}, limit {cost.limit:g}"
            if (cost := costs.get(name))
            else ""
            for name in names
        ),
    ]


def _format_estimate(estimate: MeanEstimate) -> str:
    interval = "" if estimate.low is None else f" [{estimate.low:.4g}, {estimate.high:.4g}]"
    return f"{estimate.mean:.4g}{interval}"


def format_csv(rows: list[ResultRow]) -> bytes:
    """Return the contents of `results.csv`, with one row per configuration."""
    keys = list(dict.fromkeys(key for row in rows for key in row.cell.point))
    columns = ["task", "algo", *(f"grid/{key}" for key in keys)]
    columns += ["seeds", "failed", "within_limits", "mean_steps"]
    columns += ["return", "return_low", "return_high"]
    for name in list_cost_names(rows):
        columns += [f"{part}/{name}" for part in ("cost", "cost_low", "cost_high", "limit")]
    for name in list_metric_names(rows):
        columns += [f"{part}/{name}" for part in ("metric", "metric_low", "metric_high")]
    text = io.StringIO()
    # Quote text, so that a semicolon does not split it in locales where it is the separator.
    writer = csv.DictWriter(text, [*columns, "folder", "failures"], quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for row in rows:
        record = _build_csv_record(row)
        writer.writerow({key: _escape_formula(value) for key, value in record.items()})
    # Excel needs the byte order mark to detect UTF-8.
    return text.getvalue().encode("utf-8-sig")


def _build_csv_record(row: ResultRow) -> dict[str, object]:
    record: dict[str, object] = {
        "task": row.cell.task,
        "algo": row.cell.run_config.algorithm,
        "seeds": len(row.scores),
        "failed": len(row.failures),
        "within_limits": row.within_limits,
        "failures": "; ".join(f"seed {seed}: {reason}" for seed, reason in row.failures.items()),
    }
    for key, value in row.cell.point.items():
        record[f"grid/{key}"] = value if type(value) in (int, float) else format_value(value)
    if return_ := row.return_:
        record |= {"return": return_.mean, "return_low": return_.low, "return_high": return_.high}
        record["mean_steps"] = round(statistics.fmean(score.steps for score in row.scores.values()))
        record["folder"] = f"runs/{row.cell.name}"
    for name, (cost, limit) in row.costs.items():
        parts = {"cost": cost.mean, "cost_low": cost.low, "cost_high": cost.high, "limit": limit}
        record |= {f"{part}/{name}": value for part, value in parts.items()}
    for name, metric in row.metrics.items():
        parts = {"metric": metric.mean, "metric_low": metric.low, "metric_high": metric.high}
        record |= {f"{part}/{name}": value for part, value in parts.items()}
    return record


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value
