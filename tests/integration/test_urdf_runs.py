"""A run of a URDF task is self-contained, and confined to its directory."""

import shutil

import pytest

from safe_agent import evaluate
from safe_agent.evaluation.run_record import read_stored_task
from safe_agent_deploy import UserError
from safe_agent_sim.mjcf.urdf_document import read_urdf_document
from safe_agent_sim.mjcf.urdf_meshes import MeshResolver
from safe_agent_sim.templates.task_template import generate_task_file
from support.run_directories import TETRAHEDRON, export_small, resume_small, train_small
from support.urdf_models import (
    build_arm,
    build_collada,
    build_mesh,
    build_visual,
    write_file,
    write_urdf,
)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("urdf")
    source = directory / "robot"
    write_file(source / "meshes/a.dae", build_collada())
    visual = build_visual(build_mesh(write_file(source / "meshes/b.obj", TETRAHEDRON)))
    elements = build_arm(build_mesh("package://robot/meshes/a.dae"), extra=visual)
    generate_task_file(write_urdf(source / "urdf/robot.urdf", elements), source / "task.yaml")
    train_small(source / "task.yaml", directory / "run")
    source.rename(directory / "moved")
    return directory / "run"


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def find_visual_files(run):
    path = run / "task/robot.urdf"
    return list(MeshResolver(path, read_urdf_document(path)).find_visual_files().values())


def test_run_works_after_source_moves(run, tmp_path):
    resume_small(None, run)
    export_small(run, tmp_path / "policy.onnx")
    evaluate(tmp_path / "policy.onnx", episodes=2)
    assert [file.read_text() for file in find_visual_files(run)] == [TETRAHEDRON]


def test_changed_collision_mesh_is_detected(run):
    next(run.rglob("a.dae")).write_text(build_collada().replace("50 0 0", "60 0 0"))
    with pytest.raises(UserError, match=r"robot\.urdf has changed"):
        resume_small(None, run)


def test_meshes_outside_run_are_not_read(run, tmp_path):
    for name in ("b.obj", "a.dae"):
        stored = next(run.rglob(name))
        stored.symlink_to(shutil.move(stored, tmp_path))
    assert find_visual_files(run) == []
    with pytest.raises(UserError, match="outside"):
        read_stored_task(run).load_env_factory(None, {})


def test_package_search_cannot_leave_run(run):
    shutil.rmtree(run / "task/robot.urdf.meshes")
    write_file(run.parent / "robot/meshes/a.dae", build_collada())
    with pytest.raises(UserError, match="outside"):
        read_stored_task(run).load_env_factory(None, {})
