"""Matplotlib axes as inline SVG elements, of which one HTML page can hold many."""

import io
import re
from collections.abc import Callable
from functools import wraps
from typing import Concatenate

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ON_COLOR, OFF_COLOR, STRICT_COLOR = "#1763b8", "#8a8f98", "#7b3fb0"
LIMIT_COLOR, LINE_COLOR = "#b3261e", "#1d232b"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "safe-agent",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": OFF_COLOR,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaee",
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.0,
}


def svg_chart[**P](draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
    """Convert a function that draws on axes into one that returns an `<svg>` element."""

    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        # Start from the default style, so that the user's matplotlibrc has no effect.
        with style.context(["default", _STYLE]):
            figure, buffer = Figure((4.2, 2.7), layout="constrained"), io.StringIO()
            draw(figure.add_subplot(), *args, **kwargs)
            if figure.axes[0].get_legend_handles_labels()[0]:
                figure.legend(loc="outside upper center", ncols=5)
            empty_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(buffer, format="svg", metadata=empty_metadata)
        svg = buffer.getvalue()
        # Group ids repeat across figures, so remove them. Referenced ids are hashes, and stay.
        svg = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])
        return re.sub(r"font-family: [^;\"]*;? ?", "", svg)

    return render
