import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from safe_agent import UserError, sweep
from safe_agent.sweeps.planning import plan_sweep
from support.helpers import assert_user_error
from support.sweep_files import write_sweep, write_task


@pytest.fixture(autouse=True)
def task_files(tmp_path, monkeypatch):
    write_task(tmp_path)
    monkeypatch.setattr("safe_agent.sweeps.sweep.connect_ray", lambda _: pytest.fail("started"))


def plan_names(directory, **keys):
    return [
        configuration.name
        for configuration in plan_sweep(write_sweep(directory, **keys)).configurations
    ]


def test_setting_varies_only_algorithms_that_have_it(tmp_path):
    grid = {"max_kl": [0.01, 0.05], "constraints": {"speed": {"limit": [3]}}}
    plan = plan_sweep(write_sweep(tmp_path, algos=["cpo", "pdo-td3"], grid=grid, seeds=[4, 2]))
    actual = [
        (configuration.label, configuration.run_config.settings.get("max_kl"))
        for configuration in plan.configurations
    ]
    assert actual == [
        ("cpo max_kl=0.01 constraints.speed.limit=3", 0.01),
        ("pdo-td3 constraints.speed.limit=3", None),
        ("cpo max_kl=0.05 constraints.speed.limit=3", 0.05),
    ]
    assert {
        configuration.run_config.task["constraints"]["speed"]["limit"]
        for configuration in plan.configurations
    } == {3}
    assert [run.seed for run in plan.runs] == [4, 4, 4, 2, 2, 2]


def test_nested_setting_varies_only_algorithms_that_have_it(tmp_path):
    grid = {"multiplier": {"signal": ["episodes", "critic"]}}
    plan = plan_sweep(write_sweep(tmp_path, algos=["pdo-ppo", "pdo-td3"], grid=grid))
    signals = [
        configuration.run_config.settings["multiplier"].get("signal")
        for configuration in plan.configurations
    ]
    assert signals == [None, "episodes", "critic"]


def test_empty_section_clears_task_section(tmp_path):
    (configuration,) = plan_sweep(write_sweep(tmp_path, set={"constraints": {}})).configurations
    assert not configuration.run_config.task["constraints"]


def test_name_changes_only_with_training_inputs(tmp_path):
    first = plan_names(tmp_path)
    assert (
        plan_names(tmp_path, seeds=[5], cores=2, algos=["pdo-td3"], grid={"gamma": [0.8]}) == first
    )
    shutil.copytree(tmp_path / "robot", tmp_path / "moved/robot")
    assert plan_names(tmp_path / "moved") == first

    all_names = first + plan_names(tmp_path, steps=601) + plan_names(tmp_path, set={"gamma": 0.9})
    all_names += [plan_names(tmp_path, steps=None, minutes=1, cores=cores)[0] for cores in (1, 2)]
    for file, old, new in [
        ("meshes/shell.obj", "v 1 0 0", "v 2 0 0"),
        ("custom_terms.py", ", reward)", ", -reward)"),
        ("cart.yaml", "limit: 4", "limit: 5"),
    ]:
        path = tmp_path / "robot" / file
        path.write_text(path.read_text().replace(old, new))
        all_names += plan_names(tmp_path)
    assert len(set(all_names)) == 8


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seed": [1]}, "did you mean 'seeds'"),
        ({"version": 2}, "version: unknown value 2"),
        ({"seeds": 3}, "seeds: expected array"),
        ({"seeds": [1, 1]}, "seeds: 1 is listed twice"),
        ({"seeds": [-1]}, "seeds: expected int >= 0"),
        ({"algos": []}, "algos: expected a list"),
        ({"minutes": 1}, "either `minutes` or `steps`"),
        ({"steps": None}, "either `minutes` or `steps`"),
        ({"tasks": ["robot/cart.yaml", "hoper-velocity"]}, "did you mean 'hopper-velocity'"),
        ({"tasks": ["absent.yaml"]}, "absent.yaml: No such file"),
        ({"tasks": ["robot/cart.yaml", "./robot/cart.yaml"]}, "are the same task"),
        ({"algos": ["cpo", "td3"]}, "unknown algorithm 'td3'"),
        ({"grid": {"gama": [0.9]}}, "did you mean 'gamma'"),
        ({"grid": {"gamma": 0.9}}, "grid.gamma: expected a list"),
        ({"grid": {"gamma": [0.9, 2]}}, "gamma: expected float < 1"),
        ({"grid": {"max_kl": [0.1]}}, "max_kl is not a setting of pdo-td3"),
        ({"grid": {"aim": [1]}, "set": {"aim": 1}}, "aim is in both"),
        ({"grid": {"training.minutes": [1, 5]}}, "training.minutes: a sweep uses its own"),
        ({"set": {"device": "cuda:1"}}, "Ray chooses the GPU"),
        ({"set": {"rewards.bonus.rewrd": 1}}, "did you mean 'reward'"),
        ({"set": {"constraints.speed": {"kind": "cvar", "alpha": 0.1}}}, "cannot train the cvar"),
        ({"grid": {key: list(range(99)) for key in "abcdef"}}, "the maximum is 200 configurations"),
        ({"set": {"replay_size": 1e13}}, "GB of memory"),
        ({"seeds": list(range(2001))}, "2,001 runs"),
    ],
)
def test_invalid_sweep_rejected_before_ray_starts(tmp_path, keys, message):
    with pytest.raises(UserError, match=r"sweep\.yaml") as error:
        sweep(write_sweep(tmp_path, **keys), tmp_path / "out")
    assert message in str(error.value)
    assert not (tmp_path / "out").exists()


def test_wide_task_gets_reduced_replay_size(tmp_path, monkeypatch):
    monkeypatch.setattr("safe_agent.training.memory_estimate._REPLAY_BYTES", 1)
    for overrides, size in [({}, 1000), ({"replay_size": 5000}, 5000)]:
        (configuration,) = plan_sweep(write_sweep(tmp_path, set=overrides)).configurations
        assert configuration.run_config.settings["replay_size"] == size


def test_example_sweep_is_valid():
    assert len(plan_sweep(Path(__file__).parents[3] / "examples/sweep.yaml").runs) == 12


def test_missing_ray_error_names_extra(tmp_path):
    code = (
        "import sys; sys.modules['ray'] = None; import safe_agent.cli.main as c; sys.exit(c.main())"
    )
    command = [sys.executable, "-c", code, "sweep", write_sweep(tmp_path), "--out", tmp_path / "o"]
    assert_user_error(subprocess.run(command, capture_output=True, text=True), ".[sweep]")
