"""The overlay of a video frame: the command source, a timeline, and a gauge for each cost."""

from collections.abc import Sequence
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageFont
from PIL.ImageDraw import ImageDraw

from safe_agent_deploy.core.reason_codes import Source
from safe_agent_deploy.core.spec import Constraint, Spec

SEVERITY: dict[Source, int] = {"policy": 0, "recovery": 1, "fallback": 2}
SOURCE_COLORS = {"policy": "#3b8edb", "recovery": "#ffb000", "fallback": "#e5322d"}
_PANEL_COLOR, _TRACK_COLOR, _TEXT_COLOR, _BAR_COLOR = "#1b1f24", "#3a414a", "#f2f4f6", "#aab4c0"
_ROW_HEIGHT, _MARGIN, _BORDER = 22, 10, 8
_MAX_ROWS = 12


class OverlayStep(NamedTuple):
    """The command source and costs of one control period."""

    source: Source
    reason: str
    costs: list[float]
    """The episode's cumulative costs."""


class VideoOverlay:
    """Draws the status panel for the task of `spec`."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        # Pillow's default font has no accented letters.
        assets = Path(str(files("mujoco")), "studio/assets")
        paths = sorted(assets.glob("AtkinsonHyperlegibleNext*.ttf"))
        self._font = ImageFont.truetype(paths[0], 14) if paths else ImageFont.load_default(14)

    def draw_frame(
        self,
        image: Image.Image,
        banner_step: OverlayStep,
        steps: Sequence[OverlayStep],
        episode: int,
    ) -> Image.Image:
        """Return `image` above a status panel.

        Args:
            image: The rendered scene.
            banner_step: The step whose source and reason are shown, unless its source is the
                policy.
            steps: The steps of the episode so far.
            episode: The episode number, from 1.
        """
        spec, (width, image_height) = self._spec, image.size
        constraints = spec.constraints[:_MAX_ROWS]
        height = image_height + _ROW_HEIGHT * (len(constraints) + 2) + _MARGIN
        frame = Image.new("RGB", (width, height), _PANEL_COLOR)
        frame.paste(image)
        canvas = ImageDraw(frame)
        if banner_step.source != "policy":
            color = SOURCE_COLORS[banner_step.source]
            canvas.rectangle((0, 0, width - 1, image_height - 1), outline=color, width=_BORDER)
            canvas.rectangle((0, 0, width, _ROW_HEIGHT + 6), fill=color)
            banner = f"{banner_step.source.upper()} · {banner_step.reason}"
            text_color = _PANEL_COLOR if banner_step.source == "recovery" else "white"
            self._draw_text(canvas, _MARGIN, 4, banner, width - 2 * _MARGIN, text_color)

        y, x = image_height + _MARGIN // 2, float(width - _MARGIN)
        for source in reversed(SOURCE_COLORS):
            x -= canvas.textlength(source, self._font)
            self._draw_text(canvas, x, y, source, width)
            canvas.rectangle((x - 14, y + 6, x - 5, y + 15), fill=SOURCE_COLORS[source])
            x -= 24
        status = f"{len(steps) * spec.period:.1f} s  ·  episode {episode}  ·  {spec.task}"
        self._draw_text(canvas, _MARGIN, y, status, x - _MARGIN)
        self._draw_timeline(canvas, y + _ROW_HEIGHT, width, steps)
        for row, (constraint, cost) in enumerate(zip(constraints, steps[-1].costs, strict=False)):
            self._draw_gauge(canvas, y + _ROW_HEIGHT * (row + 2), width, constraint, cost)
        return frame

    def _draw_timeline(
        self, canvas: ImageDraw, y: int, width: int, steps: Sequence[OverlayStep]
    ) -> None:
        canvas.rectangle((_MARGIN, y + 3, width - _MARGIN, y + _ROW_HEIGHT - 5), fill=_TRACK_COLOR)
        scale = (width - 2 * _MARGIN) / max(self._spec.episode_steps, len(steps))
        segments, start = [], float(_MARGIN)
        for source, group in groupby(step.source for step in steps):
            segments.append((source, start, start := start + scale * len([*group])))
        # Draw the most severe source last, so that even one step of it stays visible.
        for source, left, right in sorted(segments, key=lambda segment: SEVERITY[segment[0]]):
            box = left, y + 3, max(right, left + 1), y + _ROW_HEIGHT - 5
            canvas.rectangle(box, fill=SOURCE_COLORS[source])

    def _draw_gauge(
        self, canvas: ImageDraw, y: int, width: int, constraint: Constraint, cost: float
    ) -> None:
        budget, left, right = constraint.budget, 0.28 * width, 0.68 * width
        # These kinds do not limit the undiscounted episode total, so they get no bar.
        suffix = {"discounted": " discounted", "per_state": " per step"}.get(constraint.kind, "")
        self._draw_text(canvas, _MARGIN, y, constraint.name, left - 2 * _MARGIN)
        label = f"{cost:.4g} / {budget:g}{suffix}"
        self._draw_text(canvas, right + _MARGIN, y, label, width - right)
        canvas.rectangle((left, y + 7, right, y + _ROW_HEIGHT - 8), fill=_TRACK_COLOR)
        if cost > 0 and not suffix:
            end = left + (right - left) * (cost / budget if cost < budget else 1)
            color = SOURCE_COLORS["fallback"] if cost > budget else _BAR_COLOR
            canvas.rectangle((left, y + 7, end, y + _ROW_HEIGHT - 8), fill=color)

    def _draw_text(
        self,
        canvas: ImageDraw,
        x: float,
        y: int,
        text: str,
        max_width: float,
        color: str = _TEXT_COLOR,
    ) -> None:
        text = " ".join(text.split())[:200]
        while len(text) > 1 and (length := canvas.textlength(text, self._font)) > max_width:
            text = text[: max(min(int(len(text) * max_width / length), len(text) - 2), 0)] + "…"
        canvas.text((x, y + _ROW_HEIGHT / 2), text, color, self._font, anchor="lm")
