"""A run resumes with its stored task, which cannot execute code or read outside the run."""

import shutil
import zipfile

import pytest

from safe_agent import UserError
from safe_agent.evaluation.bundle_task import describe_bundle_task
from safe_agent.evaluation.run_record import read_stored_task
from safe_agent.training.run_directory import RunDirectory
from safe_agent_sim.model import task as task_module
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import SLIDER
from support.interrupts import read_run_contents
from support.released import RELEASED
from support.run_directories import (
    TETRAHEDRON,
    copy_slider,
    edit_record,
    export_small,
    read_record,
    replace_text,
    resume_small,
    train_small,
    write_marker_term,
)


@pytest.fixture
def installed_configs(tmp_path, monkeypatch):
    """Copies of the built-in tasks and models, for a test to change as a later release would."""
    configs = shutil.copytree(task_module._BUILTIN_TASKS.parent, tmp_path / "installed/configs")
    monkeypatch.setattr(task_module, "_BUILTIN_TASKS", configs / "tasks")
    monkeypatch.setattr(task_module, "files", lambda _: configs.parent)
    return configs


def get_bundle_task(run, task=None):
    """Return the task that `export` would write to a bundle in the parent directory of `run`."""
    return describe_bundle_task(
        read_stored_task(run), RunDirectory(run).load_env_factory(task), run.parent
    )[0]


def test_builtin_task_resumes_and_exports_as_stored(installed_configs, tmp_path):
    run = train_small("arm-reach", tmp_path / "run")
    reference = shutil.copytree(run, tmp_path / "reference")
    resume_small("arm-reach", reference)
    replace_text(installed_configs / "tasks/arm-reach.yaml", "width: 0.4", "width: 0.01")
    replace_text(
        installed_configs / "models/arm.xml", "<worldbody>", '<worldbody><site name="added"/>'
    )
    resume_small("arm-reach", run)
    assert read_run_contents(run) == read_run_contents(reference)
    for task in (None, "arm-reach"):
        document = get_bundle_task(run, task)
        assert document["rewards"]["approach"]["width"] == 0.4
        assert document["model"] == "run/task/builtin/arm.xml"


def test_released_run_resumes_after_its_builtin_task_changed(installed_configs, tmp_path):
    run = shutil.copytree(RELEASED / "runs/pdo-td3", tmp_path / "run")
    replace_text(installed_configs / "tasks/arm-reach.yaml", "width: 0.4", "width: 0.01")
    assert resume_small("arm-reach", run, steps=1200).steps >= 1200
    assert read_record(run)["task"]["rewards"]["approach"]["width"] == 0.4
    with pytest.raises(UserError, match="name was arm-reach and is now point-goal"):
        resume_small("point-goal", run)
    with pytest.raises(UserError, match="episode_steps was 30 and is now 31"):
        resume_small("arm-reach", run, {"episode_steps": 31})


def test_bundle_references_unchanged_builtin_model(tmp_path):
    run = train_small("point-circle", tmp_path / "run")
    assert get_bundle_task(run)["model"] == "builtin:point.xml"


def test_missing_key_defaults_and_changed_file_is_rejected(run, tmp_path):
    edit_record(run, lambda record: record["task"]["safety"].pop("max_faults"))
    task = copy_slider(tmp_path / "project")
    replace_text(task, "threshold: 1.0", "threshold: 2.0")
    with pytest.raises(UserError, match=r"speed\.cost\.threshold was 1 and is now 2"):
        resume_small(task, run)
    with pytest.raises(UserError, match=r"safety\.max_faults was 3 and is now 4"):
        resume_small(SLIDER, run, {"safety.max_faults": 4})
    assert resume_small(SLIDER, run).steps == 96


def test_resume_and_export_rebuild_the_spec(run, tmp_path):
    edit_record(run, lambda record: record["spec"]["channels"][0].update(unit="outdated"))
    expected = load_env_factory(SLIDER).spec.channels[0]
    assert export_small(run, tmp_path / "policy.onnx").spec.channels[0].unit == expected.unit
    resume_small(SLIDER, run)
    assert RunDirectory(run).load_record().spec.channels[0] == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda spec: spec["memory"].update(indices=[0]), "memory channels differ"),
        (lambda spec: spec["privileged"].extend(spec["channels"]), "privileged channels differ"),
        (lambda spec: spec["actuators"][0].update(anchor=0, reach=0.1), "another `step`"),
        (lambda spec: spec["constraints"][0].update(name="other"), "constraints was"),
    ],
)
def test_incompatible_spec_is_rejected(run, edit, message):
    edit_record(run, lambda record: edit(record["spec"]))
    with pytest.raises(UserError, match=message):
        resume_small(SLIDER, run)
    with pytest.raises(UserError, match=message):
        RunDirectory(run).load_env_factory()


def use_other_mujoco_release(record):
    digests = record["model_digests"]
    record["model_digests"] = {key: digests[key] for key in digests if not key[0].isdigit()}


@pytest.mark.parametrize("edit", [lambda record: None, use_other_mujoco_release])
def test_export_rejects_changed_model(run, tmp_path, edit):
    edit_record(run, edit)
    task = copy_slider(tmp_path / "project")
    for model, named_task in [(task.with_suffix(".xml"), task), (run / "task/slider.xml", None)]:
        RunDirectory(run).load_env_factory(named_task)
        replace_text(model, 'gear="200"', 'gear="400"')
        with pytest.raises(UserError, match=r"the model slider\.xml has changed"):
            export_small(run, tmp_path / "policy.onnx", task=named_task)


def test_released_run_rejects_changed_model_and_ignores_comments(tmp_path):
    run = shutil.copytree(RELEASED / "runs/cpo", tmp_path / "run")
    replace_text(run / "task/arm.xml", "<worldbody>", "<!-- a -- b --><worldbody>")
    RunDirectory(run).load_env_factory()
    replace_text(run / "task/arm.xml", 'size="0.03"', 'size="0.05"')
    with pytest.raises(UserError, match=r"the model arm\.xml has changed"):
        export_small(run, tmp_path / "policy.onnx")


@pytest.mark.parametrize("location", ["run/task", "."])
def test_stored_python_term_does_not_run(run, tmp_path, location):
    term, marker = write_marker_term(tmp_path / location / "foreign.py")
    edit_record(run, lambda record: record["task"]["rewards"].update(foreign=term))
    edit_record(run, lambda record: record["task_overrides"].update({"rewards.foreign": term}))
    for task in (None, SLIDER):
        with pytest.raises(UserError, match=r"never run unasked.*--task"):
            export_small(run, tmp_path / "policy.onnx", task=task)
    with pytest.raises(UserError, match="never run unasked"):
        resume_small(SLIDER, run)
    edit_record(run, lambda record: record["task"].update(name="point-goal"))
    with pytest.raises(UserError, match="never run unasked"):
        resume_small("point-goal", run)
    train_small(SLIDER, tmp_path / "second", init_from=run)
    assert not marker.exists()


def test_python_term_runs_when_task_is_given(tmp_path):
    term, marker = write_marker_term(tmp_path / "own.py")
    run = train_small(SLIDER, tmp_path / "run", {"rewards.own": term})
    assert resume_small(SLIDER, run, {"rewards.own": term}).steps == 96
    (tmp_path / "own.py").rename(tmp_path / "moved.py")
    marker.unlink()
    assert RunDirectory(run).load_env_factory(run).spec and marker.exists()
    (copy,) = run.rglob("own.py")
    copy.write_text(copy.read_text() + "changed = True\n")
    with pytest.raises(UserError, match="Python code of its terms has changed"):
        RunDirectory(run).load_env_factory(run)
    copy.unlink()
    copy.symlink_to(tmp_path / "moved.py")
    with pytest.raises(UserError, match="resolves to a path outside"):
        RunDirectory(run).load_env_factory(run)


def test_stored_env_arguments_must_be_repeated(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED / "source")
    run = shutil.copytree(RELEASED / "runs/pdo-ddpg", tmp_path / "run")
    edit_record(run, lambda record: record["task"]["arguments"].update(xml_file="other.xml"))
    edit_record(run, lambda record: record["task_overrides"].update({"arguments.xml_file": "x"}))
    with pytest.raises(UserError, match=r"if you trust them, pass .*arguments\.xml_file"):
        resume_small("gym:released_cart:ReleasedCart-v0", run)


def test_stored_model_override_resumes_with_the_copy(tmp_path):
    model = copy_slider(tmp_path / "project").with_suffix(".xml")
    replace_text(model, 'gear="200"', 'gear="400"')
    run = train_small(SLIDER, tmp_path / "run", {"model": model})
    model.write_text("not read")
    assert resume_small(SLIDER, run).steps == 96


MESH = '<asset><mesh name="m" file="{}"/></asset>'


@pytest.mark.parametrize(
    "markup",
    [
        '<include file="../../outside/part.xml"/>',
        "<include file = '{outside}/part.xml'/>",
        '<include file="&#46;&#x2e;/../outside/part.xml"/>',
        '<include file="..\\..\\outside\\part.xml"/>',
        '<include file="nested.xml"/>',
        '<include file="link/part.xml"/>',
        '<asset><model name="m" file="../../outside/part.xml"/></asset>',
        '<custom><text name="t" data="<!--"/></custom><include file="{outside}/part.xml"/><!-- -->',
        MESH.format("{outside}/mesh.obj"),
        MESH.format("link/mesh.obj"),
        '<compiler meshdir="../../outside"/>' + MESH.format("mesh.obj"),
        '<compiler assetdir="{outside}" strippath="true"/>' + MESH.format("absent/mesh.obj"),
    ],
)
def test_stored_model_reads_no_file_outside_the_run(run, tmp_path, markup):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "part.xml").write_text("<mujoco><worldbody/></mujoco>")
    (outside / "mesh.obj").write_text(TETRAHEDRON)
    (run / "task/link").symlink_to(outside)
    (run / "task/nested.xml").write_text(f'<mujoco><include file="{outside}/part.xml"/></mujoco>')
    model = run / "task/slider.xml"
    replace_text(model, "<worldbody>", markup.format(outside=outside) + "<worldbody>")
    # MuJoCo itself does follow the reference.
    load_env_factory(SLIDER, {"model": model})
    with pytest.raises(UserError, match=r"resolves to a path outside.*--task"):
        export_small(run, tmp_path / "policy.onnx")


@pytest.mark.parametrize(
    "escape_method", ["absolute", "parent", "file link", "directory link", "archive"]
)
def test_stored_model_path_must_be_inside_run(run, tmp_path, escape_method):
    model = copy_slider(tmp_path / "outside").with_suffix(".xml")
    reference = {"absolute": str(model), "parent": "task/../../outside/slider.xml"}.get(
        escape_method
    )
    if escape_method == "file link":
        (run / "task/slider.xml").unlink()
        (run / "task/slider.xml").symlink_to(model)
    elif escape_method == "directory link":
        shutil.rmtree(run / "task")
        (run / "task").symlink_to(model.parent)
    elif escape_method == "archive":
        reference = "task/model.mjz"
        with zipfile.ZipFile(run / reference, "w") as archive:
            archive.writestr("model.xml", f'<mujoco><include file="{model}"/></mujoco>')
    edit_record(run, lambda record: record["task"].update(model=reference or "task/slider.xml"))
    with pytest.raises(UserError, match="resolves to a path outside"):
        export_small(run, tmp_path / "policy.onnx")
    edit_record(run, lambda record: record["task_overrides"].update(model=str(model)))
    with pytest.raises(UserError, match="resolves to a path outside"):
        resume_small(SLIDER, run)


def test_stored_model_loads_no_plugin_library(run, tmp_path):
    extension = f'<extension><plugin plugin="{tmp_path}/plugin.so"/></extension>'
    replace_text(run / "task/slider.xml", "<worldbody>", extension + "<worldbody>")
    with pytest.raises(UserError, match=r"plugin\.so.*not found"):
        export_small(run, tmp_path / "policy.onnx")


@pytest.mark.parametrize("is_absolute", [False, True])
def test_model_with_meshes_exports_from_the_copy(tmp_path, is_absolute):
    task = copy_slider(tmp_path / "project")
    (tmp_path / "meshes").mkdir()
    (tmp_path / "meshes/mesh.obj").write_text(TETRAHEDRON)
    markup = f'<compiler meshdir="{tmp_path if is_absolute else ".."}/meshes"/>'
    markup += MESH.format("mesh.obj")
    markup += '<worldbody><geom type="mesh" mesh="m" pos="9.1234567 9 9"/>'
    replace_text(task.with_suffix(".xml"), "<worldbody>", markup)
    run = train_small(task, tmp_path / "run")
    assert resume_small(task, run).steps == 96
    assert RunDirectory(run).load_env_factory().task.model.nmesh == 1
    edit_record(run, use_other_mujoco_release)
    replace_text(tmp_path / "meshes/mesh.obj", "v .1 0 0", "v .2 0 0")
    RunDirectory(run).load_env_factory()
    with pytest.raises(UserError, match="has changed"):
        RunDirectory(run).load_env_factory(task)


@pytest.mark.parametrize("name", ["metrics.csv", "task/slider.xml"])
def test_resume_does_not_write_through_symlink(run, tmp_path, name):
    target = tmp_path / "unrelated.txt"
    target.write_text("x" * 100_000)
    (run / name).unlink()
    (run / name).symlink_to(target)
    if name == "metrics.csv":
        with pytest.raises(UserError, match="resolves to a path outside"):
            resume_small(SLIDER, run)
    else:
        resume_small(SLIDER, run)
    assert target.read_text() == "x" * 100_000
