"""`evaluate` loads only the unchanged model of the run that a bundle was exported from."""

import shutil

import onnx
import pytest

from safe_agent import UserError, evaluate
from safe_agent_deploy.bundle import loader
from support.helpers import SLIDER
from support.released import RELEASED
from support.run_directories import copy_slider, export_small, replace_text, train_small


@pytest.fixture(scope="module")
def original_project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    export_small(train_small(SLIDER, directory / "runs/x"), directory / "out/policy.onnx")
    return directory


@pytest.fixture
def project(original_project, tmp_path):
    return shutil.copytree(original_project, tmp_path / "project")


def set_model_reference(path, reference):
    model = onnx.load(path)
    for entry in model.metadata_props:
        entry.value = entry.value.replace("../runs/x/task/slider.xml", str(reference))
        if entry.key == loader.CHECKSUM_KEY:
            entry.value = loader.BLANK_CHECKSUM
    path.write_bytes(loader.embed_checksum(model.SerializeToString()))


def test_changed_model_rejected_unless_task_is_named(project):
    path, overrides = project / "out/policy.onnx", {"physics.integrator": "rk4"}
    expected = evaluate(path, episodes=2)
    assert evaluate(path, episodes=2, task=project / "runs/x") == expected
    assert evaluate(path, episodes=2, overrides=overrides).episodes == 2
    replace_text(project / "runs/x/task/slider.xml", 'gear="200"', 'gear="400"')
    for options in ({}, {"overrides": overrides}, {"task": project / "runs/x"}):
        with pytest.raises(UserError, match=r"the model slider\.xml has changed"):
            evaluate(path, episodes=2, **options)
    assert evaluate(path, episodes=2, task=SLIDER, overrides={"episode_steps": 5}) == expected


def test_run_retrained_on_another_model_rejected(project):
    task = copy_slider(project / "modified")
    replace_text(task.with_suffix(".xml"), 'gear="200"', 'gear="400"')
    shutil.rmtree(project / "runs/x")
    train_small(task, project / "runs/x")
    with pytest.raises(UserError, match=r"has changed.*--task"):
        evaluate(project / "out/policy.onnx", episodes=2)


def test_released_bundle_is_checked_against_its_run(tmp_path):
    run = shutil.copytree(RELEASED / "runs/cpo", tmp_path / "runs/cpo")
    path = shutil.copy(RELEASED / "arm.onnx", tmp_path)
    replace_text(run / "task/arm.xml", 'size="0.03"', 'size="0.05"')
    with pytest.raises(UserError, match=r"the model arm\.xml has changed"):
        evaluate(path, episodes=2)


@pytest.mark.parametrize(
    "reference", [SLIDER.with_suffix(".xml"), "slider.xml", "../runs/x/task/link.xml"]
)
def test_model_outside_run_rejected(project, reference):
    path = project / "out/policy.onnx"
    copy_slider(path.parent)
    (project / "runs/x/task/link.xml").symlink_to(SLIDER.with_suffix(".xml"))
    set_model_reference(path, reference)
    with pytest.raises(UserError, match=r"(no run directory|a path outside).*--task"):
        evaluate(path, episodes=2)
    assert evaluate(path, episodes=2, task=SLIDER).episodes == 2
