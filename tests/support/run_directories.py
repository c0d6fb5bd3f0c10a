"""Small runs, and edits to what they store."""

import json
import shutil

from safe_agent import export, train
from support.helpers import FAST_EXPORT_OPTIONS, SLIDER

SMALL_SETTINGS = {
    "robots": 4,
    "round_steps": 8,
    "hidden": [8],
    "trial_episodes": 2,
    "audit_episodes": 2,
}
TETRAHEDRON = "v 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"


def copy_slider(directory):
    directory.mkdir(exist_ok=True)
    shutil.copy(SLIDER.with_suffix(".xml"), directory)
    return shutil.copy(SLIDER, directory / SLIDER.name)


def train_small(task, directory, overrides=None, **options):
    overrides = SMALL_SETTINGS | {"episode_steps": 5} | (overrides or {})
    options = {"algo": "pdo-ppo", "steps": 32, "quiet": True} | options
    return train(task, directory, overrides=overrides, **options).run


def resume_small(task, directory, overrides=None, steps=96):
    return train(task, directory, resume=True, steps=steps, overrides=overrides, quiet=True)


def export_small(directory, path, **options):
    return export(directory, path, allow_over_budget=True, **FAST_EXPORT_OPTIONS | options)


def read_record(directory):
    return json.loads((directory / "run.json").read_text())


def edit_record(directory, edit):
    record = read_record(directory)
    edit(record)
    (directory / "run.json").write_text(json.dumps(record))


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def write_marker_term(path):
    """Write a Python term. Return its entry, and the file that importing it creates."""
    marker = path.with_suffix(".ran")
    path.write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "def reward(world):\n    return lambda: world.physics.qvel[:, 0]\n"
    )
    return {"term": f"{path}:reward"}, marker
