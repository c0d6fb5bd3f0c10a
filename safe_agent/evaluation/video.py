"""A real-time video of one environment, which marks each step that the policy did not command."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Self

import av
from PIL import Image

from safe_agent.common.atomic_io import atomic_writer, require_new_file
from safe_agent.evaluation.video_overlay import SEVERITY, OverlayStep, VideoOverlay
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.command import Command
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.envs.vec_env import VecEnv
from safe_agent_sim.viewer.offscreen import OffscreenRenderer

MAX_GIF_SECONDS = 30
"""A GIF is buffered in memory, so it is truncated to this duration."""

_FORMATS = {".mp4": (640, 400, 25), ".gif": (480, 300, 12.5)}
"""By suffix: the image width and height in pixels, and the approximate frame rate in Hz."""
_FrameWriter = Callable[[Image.Image], None]


def check_video_path(path: str | os.PathLike[str]) -> Path:
    """Validate `path` as a new video file, so that an error is raised before any simulation."""
    path = require_new_file(path)
    if path.suffix.lower() not in _FORMATS:
        raise UserError(f"{path}: a video's name must end in {' or '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise UserError(f"there is no directory {path.parent}")
    return path


class VideoWriter:
    """Records environment `env_index` of `env`, as a context manager.

    The file at `path` is created only if the `with` block exits without an exception.
    """

    def __init__(self, path: str | os.PathLike[str], env: VecEnv, env_index: int = 0) -> None:
        self._path = check_video_path(path)
        if env.terms is None:
            raise UserError("a video needs a task file; a Gymnasium env has its own rendering")
        self._world, self._env_index, self._spec = env.terms.world, env_index, env.spec
        self._width, self._height, frame_rate = _FORMATS[self._path.suffix.lower()]
        self._stride = max(round(1 / (frame_rate * self._spec.period)), 1)
        self._overlay = VideoOverlay(self._spec)
        self._episode = 1
        self._steps: list[OverlayStep] = []
        self._pending_step_count = self._frame_count = 0

    def __enter__(self) -> Self:
        is_gif = self._path.suffix.lower() == ".gif"
        frame_seconds = self._stride * self._spec.period
        self._max_frames = MAX_GIF_SECONDS / frame_seconds if is_gif else float("inf")
        with ExitStack() as stack:
            renderer = OffscreenRenderer(self._world, self._env_index, self._width, self._height)
            self._renderer = stack.enter_context(renderer)
            file = stack.enter_context(atomic_writer(self._path, replace=False))
            open_encoder = _open_gif if is_gif else _open_mp4
            self._write_frame = stack.enter_context(open_encoder(file, frame_seconds))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        if exception_info[0] is None:
            with self._resources:
                self.start_episode()
                if not self._frame_count:
                    raise UserError(f"{self._path}: no step was recorded")
        else:
            self._resources.__exit__(*exception_info)

    def add_step(self, command: Command, costs: Sequence[float] | Floats) -> None:
        """Record one control period, with the episode's cumulative cost per constraint."""
        self._steps.append(OverlayStep(command.source, command.reason, [*map(float, costs)]))
        self._pending_step_count += 1
        if self._pending_step_count == 1 and self._frame_count < self._max_frames:
            self._image = Image.fromarray(self._renderer.render_frame())
        if self._pending_step_count == self._stride:
            self._finish_frame()

    def start_episode(self) -> None:
        """Restart the elapsed time and the timeline."""
        self._finish_frame()
        self._episode += bool(self._steps)
        self._steps = []

    def _finish_frame(self) -> None:
        """Write the first pending step's image, with the most severe pending step's banner."""
        if self._pending_step_count and self._frame_count < self._max_frames:
            pending = self._steps[-self._pending_step_count :]
            most_severe = max(pending, key=lambda step: SEVERITY[step.source])
            frame = self._overlay.draw_frame(self._image, most_severe, self._steps, self._episode)
            self._write_frame(frame)
            self._frame_count += 1
        self._pending_step_count = 0


@contextmanager
def _open_mp4(file: BinaryIO, frame_seconds: float) -> Iterator[_FrameWriter]:
    with av.open(file, "w", format="mp4") as container:
        frame_rate = 1 / Fraction(frame_seconds).limit_denominator(100_000)
        stream = container.add_stream("libx264", frame_rate, {"preset": "veryfast", "crf": "22"})

        def write_frame(image: Image.Image) -> None:
            if not (codec := stream.codec_context).is_open:
                codec.width, codec.height, codec.pix_fmt = *image.size, "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_image(image)))

        yield write_frame
        container.mux(stream.encode())


@contextmanager
def _open_gif(file: BinaryIO, frame_seconds: float) -> Iterator[_FrameWriter]:
    frames: list[Image.Image] = []
    yield lambda image: frames.append(image.quantize(128, Image.Quantize.FASTOCTREE))
    # GIF durations are multiples of 10 ms. Round the end times, so that errors do not accumulate.
    end_times = [10 * round(100 * frame_seconds * index) for index in range(len(frames) + 1)]
    durations = [end - start for start, end in pairwise(end_times)]
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)
