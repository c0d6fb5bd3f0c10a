import shutil
from pathlib import Path

import numpy as np
import pytest

from safe_agent_deploy import UserError
from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.model.task import build_task, load_task
from safe_agent_sim.remote.messages import TaskIdentity
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.helpers import ARM, DATA, create_env

CODE = """
from __future__ import annotations
from pathlib import Path
import numpy as np
from safe_agent_sim.common.schema import Positive
from safe_agent_sim.terms import Breach, Observation

Path(__file__).with_suffix(".ran").touch()

def abs_angle(world, *, joint: str, scale: float = 1.0):
    angle = world.joint_position(joint)
    return lambda: scale * np.abs(angle)

def doubled_qpos(world):
    return Observation(lambda: 2 * world.physics.qpos, ["a", "b"], "rad")

def set_elbow_angle(world):
    def reset(env_indices):
        world.physics.qpos[env_indices, 1] = 0.25
    return reset

def fixed_excess(world, *, values: list[float | None]):
    return Breach(lambda: np.array(values, float))

def negative(world):
    return lambda: -np.ones(len(world.physics.qpos))

def scalar(world):
    return lambda: 1.0

def divide_by_zero(world):
    return lambda: 1 / 0

def not_callable(world):
    return np.zeros(len(world.physics.qpos))

def unresolved_hint(world: World):
    return lambda: np.ones(len(world.physics.qpos))

def bounded_union(world, *, over: Positive | tuple[float, float]):
    return lambda: np.full(len(world.physics.qpos), np.mean(over))

def ambiguous(world, *, over: list[float] | tuple[float, float]):
    return lambda: np.ones(len(world.physics.qpos))
"""


@pytest.fixture
def path(tmp_path):
    directory = tmp_path / "bras articulé"
    directory.mkdir()
    shutil.copy(DATA / "arm.xml", directory)
    (directory / "mes règles.py").write_text(CODE)
    return shutil.copy(ARM, directory)


def build_entry(function, **keys):
    return {"term": f"mes règles.py:{function}", **keys}


def compute_step_cost(path, entry):
    env = create_env(path, 2, constraints__elbow__cost=entry)
    env.reset()
    return env.step(np.zeros((2, 2))).costs[0, 1]


def test_breach_reports_excess_and_nan_diverges(path):
    env = create_env(
        path, 4, constraints__elbow__cost=build_entry("fixed_excess", values=[-0.5, 0, 2, None])
    )
    env.reset()
    step = env.step(np.zeros((4, 2)))
    assert step.excesses[:3, 1].tolist() == [-0.5, 0, 2]
    assert step.costs[:3, 1].tolist() == [0, 0, 1]
    assert step.diverged.tolist() == [False, False, False, True]


def test_identity_detects_code_change(path):
    def create_identity():
        return TaskIdentity.from_env_factory(
            load_env_factory(path, {"rewards.custom": build_entry("abs_angle", joint="elbow")})
        )

    original, code = create_identity(), Path(path).with_name("mes règles.py")
    code.write_text(CODE, newline="\r\n")
    assert original.find_difference(create_identity()) is None
    code.write_text(CODE.replace("scale * ", "-scale * "))
    assert "Python code" in original.find_difference(create_identity())


def test_custom_term_works_in_every_section(path):
    env = create_env(
        path,
        3,
        reset__custom=build_entry("set_elbow_angle"),
        observations__custom=build_entry("doubled_qpos"),
        rewards={"custom": build_entry("abs_angle", joint="elbow", weight=-3)},
        constraints__elbow__cost=build_entry("abs_angle", joint="shoulder", scale=2),
        terminations__custom=build_entry("abs_angle", joint="elbow"),
    )
    assert env.reset()[:, 1].tolist() == [0.25] * 3
    step, angles = env.step(np.zeros((3, 2))), env.world.physics.qpos
    assert env.spec.labels[4:] == ["custom.a", "custom.b"] and step.terminated.all()
    np.testing.assert_allclose(step.observation[:, 4:], 2 * angles, rtol=1e-6)
    np.testing.assert_allclose(step.reward, -3 * np.abs(angles[:, 1]))
    np.testing.assert_allclose(step.costs[:, 1], 2 * np.abs(angles[:, 0]))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (build_entry("negative"), "a cost must not be negative"),
        (build_entry("scalar"), r"expected an array \[num_envs\]"),
        (build_entry("divide_by_zero"), r"règles.py, line 32: ZeroDivisionError"),
        (build_entry("not_callable"), "must return a function"),
        (build_entry("abs_angel"), "did you mean 'abs_angle'"),
        (build_entry("abs_angle", joint="elbow", scal=2), "did you mean 'scale'"),
        (build_entry("abs_angle", joint="elbow", scale="big"), "scale: expected float"),
        (build_entry("ambiguous", over=[1, 2]), "cannot check"),
        (build_entry("bounded_union", over=[1, 2]), "use a list in place of the tuple"),
        ({"term": "missing.py:abs_angle"}, "there is no file"),
    ],
)
def test_invalid_custom_term_is_reported(path, entry, message):
    with pytest.raises(UserError, match=f"constraints.elbow.cost.*{message}"):
        compute_step_cost(path, entry)


def test_world_annotation_is_not_evaluated(path):
    assert compute_step_cost(path, build_entry("unresolved_hint")) == 1


@pytest.mark.parametrize(
    "key", ["success", "rewards.custom", "constraints.elbow.cost", "reset.custom"]
)
def test_stored_task_runs_code_only_if_trusted(path, key, tmp_path):
    document = load_task(path, {key: build_entry("unresolved_hint")}).to_document()
    with pytest.raises(UserError, match="never run unasked"):
        build_task(document, "a bundle", tmp_path)
    assert not list(tmp_path.rglob("*.ran"))
    TaskVecEnv(build_task(document, "a run", tmp_path, trusted=True), 1)
    assert list(tmp_path.rglob("*.ran"))


TETRAHEDRON = "v 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"


@pytest.mark.parametrize(
    "layout", ["relative", "absolute", "linked", "set in an include", "overridden"]
)
def test_copied_task_loads_without_source_files(tmp_path, layout):
    source, run = tmp_path / "atelier é", tmp_path / "run"
    start = source if layout == "absolute" else ".."
    meshdir = f'<compiler meshdir="{start}/maillages"/>'
    inner, outer = (meshdir, "") if layout == "set in an include" else ("", meshdir)
    if layout == "overridden":
        inner = '<compiler meshdir="nulle part"/>'
    top = f'<mujoco><include file="{start}/pièces/outil.xml"/>{outer}'
    for name, text in {
        "tâches/arm.yaml": ARM.read_text().replace("arm.xml", "../modèle/arm.xml"),
        "tâches/mes règles.py": CODE,
        "modèle/arm.xml": (DATA / "arm.xml").read_text().replace("<mujoco>", top),
        "pièces/outil.xml": f'<mujoco>{inner}<asset><mesh name="m" file="pointé.obj"/></asset>'
        '<worldbody><geom type="mesh" mesh="m"/></worldbody></mujoco>',
        "maillages/pointé.obj": TETRAHEDRON,
    }.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(text, encoding="utf-8")
    if layout == "linked":
        (source / "maillages").rename(source / "ailleurs")
        (source / "maillages").symlink_to("ailleurs")
    task = load_task(
        source / "tâches/arm.yaml", {"rewards.custom": build_entry("abs_angle", joint="elbow")}
    )
    document = task.copy_files_to(run, "task")
    assert document["model"].endswith(".mjz" if layout == "absolute" else ".xml")
    shutil.rmtree(source)
    moved = run.rename(tmp_path / "moved")
    envs = TaskVecEnv(build_task(document, "a run", moved, trusted=True), 1), create_env()
    copied, expected = (env.reset() for env in envs)
    np.testing.assert_array_equal(copied, expected)
    np.testing.assert_array_equal(envs[0].world.task.model.mesh_vert, task.model.mesh_vert)
    if layout != "absolute":
        assert envs[0].world.task.model_digest == task.model_digest
