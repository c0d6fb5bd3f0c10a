"""Console output on standard error, with control characters escaped."""

import sys
import time
from collections.abc import Iterator
from typing import Self

from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.segment import Segment

from safe_agent_deploy.core.streams import escape_control_characters, get_unescaped_stream

LOG_INTERVAL_SECONDS = 10


class _EscapingConsole(Console):
    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterator[Segment]:
        """Only rich's own control segments may contain control characters."""
        for text, style, control in super().render(renderable, options):
            if control:
                yield Segment(text, style, control)
            else:
                # A link's URL is written as part of the style, unescaped.
                plain_style = style.update_link() if style and style.link else style
                yield Segment(escape_control_characters(text), plain_style)

    def on_broken_pipe(self) -> None:
        self.quiet = True


def create_stderr_console(quiet: bool) -> Console:
    """Return a console on standard error that prints text literally, without markup."""
    # While a live display runs, `sys.stderr` is rich's proxy for the real stream.
    stream = get_unescaped_stream(getattr(sys.stderr, "rich_proxied_file", sys.stderr))
    return _EscapingConsole(
        file=stream, stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False
    )


class StageProgress:
    """A stage callback that shows one bar per stage on a terminal, and plain lines otherwise."""

    def __init__(self) -> None:
        self._console = create_stderr_console(quiet=False)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        disable = not self._console.is_interactive
        self._bars = Progress(
            *columns, console=self._console, refresh_per_second=2, disable=disable
        )
        self._task_ids: dict[str, TaskID] = {}
        self._last_log_time = 0.0

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def __call__(self, stage: str, fraction: float) -> None:
        if is_new := stage not in self._task_ids:
            self._task_ids[stage] = self._bars.add_task(stage, total=1)
        self._bars.update(self._task_ids[stage], completed=fraction)
        is_due = time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS and fraction < 1
        if self._bars.disable and (is_new or is_due):
            self._last_log_time = time.monotonic()
            self._console.print(stage if is_new else f"{stage}: {fraction:.0%}")
