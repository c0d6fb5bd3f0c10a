import os
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import ImageColor

from safe_agent.evaluation.video import VideoWriter
from safe_agent.evaluation.video_overlay import SOURCE_COLORS
from safe_agent_deploy import UserError
from safe_agent_deploy.core.command import Command
from safe_agent_sim.viewer.offscreen import OffscreenRenderer
from safe_agent_sim.viewer.opengl import open_context
from support.helpers import create_env

ZERO_ACTIONS = np.zeros((1, 2))


@pytest.fixture(scope="module")
def opengl():
    try:
        open_context(8, 8).free()
    except UserError as error:
        pytest.skip(str(error))


def create_command(source):
    return Command(ZERO_ACTIONS[0], source, "épaule\n" * 100, {})


@pytest.mark.parametrize(("name", "marked_frame"), [("é.mp4", 4), ("é.gif", 2)])
def test_video_is_real_time_and_shows_single_step_intervention(
    opengl, tmp_path, name, marked_frame
):
    env = create_env()
    env.reset()
    with VideoWriter(tmp_path / name, env) as video:
        for step in range(16):
            env.step(ZERO_ACTIONS)
            video.add_step(create_command("fallback" if step == 9 else "policy"), [step, 0])
    with av.open(tmp_path / name) as container:
        assert container.duration / av.time_base == pytest.approx(16 * 0.02)
        border_pixels = np.array(
            [frame.to_ndarray(format="rgb24")[100, 3] for frame in container.decode()]
        )
    is_marked = (
        np.abs(border_pixels - ImageColor.getrgb(SOURCE_COLORS["fallback"])).max(axis=1) < 30
    )
    assert np.flatnonzero(is_marked).tolist() == [marked_frame]


def test_video_never_replaces_or_leaves_partial_file(opengl, tmp_path):
    env, existing = create_env(), tmp_path / "existing.mp4"
    existing.write_text("original")
    for path, message in [
        (existing, "exists"),
        ("a.avi", "must end in"),
        (existing / "a.gif", "not a directory"),
    ]:
        with pytest.raises(UserError, match=message):
            VideoWriter(path, env)
    with pytest.raises(KeyboardInterrupt), VideoWriter(tmp_path / "new.mp4", env) as video:
        video.add_step(create_command("policy"), [0, 0])
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [existing] and existing.read_text() == "original"


def find_green_pixels(frame):
    red, green, blue = frame.astype(int).transpose(2, 0, 1)
    return np.argwhere((green > red + 50) & (green > blue + 40))


def test_renderer_draws_goal_of_selected_env(opengl):
    env = create_env("point-goal", num_envs=2)
    env.reset()
    env.world.arena.get_discs("goal").centers[:, 0] = [[1.2, 1.2], [-1.2, -1.2]]
    with OffscreenRenderer(env.world, env_index=1, width=160, height=100) as renderer:
        row, column = find_green_pixels(renderer.render_frame()).mean(axis=0)
    assert row > 65 and column < 60


def test_camera_tracks_robot_without_side_effects(opengl):
    env, reference_env = (create_env("hopper-velocity") for _ in range(2))
    for instance in (env, reference_env):
        instance.reset()
        instance.world.physics.qpos[0, 0] = 300
        instance.step(np.ones((1, 3)))
    with OffscreenRenderer(env.world, width=160, height=100) as renderer:
        frame = renderer.render_frame().astype(int)
    rows, columns = np.nonzero(frame[..., 0] > frame[..., 2] + 40)
    assert np.ptp(rows) > 40 and columns.mean() == pytest.approx(80, abs=10)
    np.testing.assert_array_equal(
        *(instance.step(np.ones((1, 3))).observation for instance in (env, reference_env))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the backend is chosen only on Linux")
def test_missing_opengl_error_names_package():
    code = "from safe_agent_sim.viewer.opengl import open_context; open_context(8, 8)"
    # No such device exists, so EGL cannot start.
    code = f"import os; os.environ.update(MUJOCO_EGL_DEVICE_ID='999'); {code}"
    environment = os.environ | {"PYOPENGL_PLATFORM": "egl", "MUJOCO_GL": ""}
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (
        b"UserError: rendering needs OpenGL" in process.stderr and b"libosmesa6" in process.stderr
    )
