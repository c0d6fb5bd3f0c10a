"""The schema of the sweep file, and its validation."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from safe_agent_deploy.core.config_io import Document, convert, flatten_document, read_document
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_deploy.core.spec import Record
from safe_agent_sim.common.overrides import require_distinct_keys
from safe_agent_sim.common.schema import Positive

MAX_CONFIGURATIONS, MAX_RUNS = 200, 2000


class SweepFile(Record, frozen=True, kw_only=True):
    """A sweep file. `set` overrides keys in every run, and `grid` lists values to combine."""

    version: Literal[1] = 1
    tasks: list[str]
    algos: list[str] | None = None
    seeds: list[Annotated[int, Meta(ge=0, le=2**63 - 1)]]
    minutes: Positive | None = None
    steps: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    cores: Annotated[int, Meta(ge=1, le=1024)] = 2
    set: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, Any] = field(default_factory=dict)

    def iterate_points(self) -> Iterator[Document]:
        """Yield each combination of the values in `grid`."""
        for values in itertools.product(*self.grid.values()):
            yield dict(zip(self.grid, values, strict=True))


def read_sweep(path: Path) -> SweepFile:
    """Read and validate a sweep file. Nested keys of `set` and `grid` become dotted keys."""
    document = read_document(path)
    with error_context(path):
        file = convert(document, SweepFile)
        if (file.minutes is None) == (file.steps is None):
            raise UserError("specify either `minutes` or `steps`")
        for section, layer in [("set", file.set), ("grid", file.grid)]:
            with error_context(section):
                require_distinct_keys(layer)
        overrides = flatten_document(file.set, keep_empty=True)
        file = replace(file, set=overrides, grid=flatten_document(file.grid, keep_empty=True))
        if ignored := sorted({"training.algo", "training.minutes"} & {*file.set, *file.grid}):
            raise UserError(f"{ignored[0]}: a sweep uses its own `algos`, and `minutes` or `steps`")
        if duplicates := sorted(file.set.keys() & file.grid.keys()):
            raise UserError(f"{duplicates[0]} is in both `set` and `grid`")
        algos = [None] if file.algos is None else file.algos
        axes: Document = {"tasks": file.tasks, "algos": algos}
        axes |= {f"grid.{key}": values for key, values in file.grid.items()}
        configuration_count = math.prod(_count_values(key, values) for key, values in axes.items())
        run_count = configuration_count * _count_values("seeds", file.seeds)
        if configuration_count > MAX_CONFIGURATIONS or run_count > MAX_RUNS:
            raise UserError(
                f"the sweep has {configuration_count:,} configurations and {run_count:,} runs; "
                f"the maximum is {MAX_CONFIGURATIONS} configurations and {MAX_RUNS:,} runs"
            )
    return file


def _count_values(key: str, values: object) -> int:
    if not (isinstance(values, list) and values):
        raise UserError(f"{key}: expected a list of one or more values in [ ], got {values!r}")
    for index, value in enumerate(values[:MAX_RUNS]):
        if value in values[:index]:
            raise UserError(f"{key}: {value!r} is listed twice")
    return len(values)
