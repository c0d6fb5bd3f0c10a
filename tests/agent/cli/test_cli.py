import json
import subprocess
import sys

import pytest

from safe_agent.cli.main import main
from safe_agent_deploy.client.control_requests import send_control_request
from safe_agent_deploy.node.spawn import spawn_node
from support.helpers import ARM, SLIDER, assert_user_error, run_command


@pytest.fixture
def call_main(tmp_path, monkeypatch, capfd):
    """Run `safe-agent` in `tmp_path` and in this process, which imports torch only once."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["safe-agent", *map(str, arguments)])
            # `main` wraps both streams. Registering them restores them afterwards.
            patch.setattr(sys, "stdout", sys.stdout)
            patch.setattr(sys, "stderr", sys.stderr)
            try:
                status = main()
            except SystemExit as error:
                status = error.code
        return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())

    return call


def run_without_modules(modules, *arguments, package="safe_agent"):
    """Run the command of `package` in a new process in which importing `modules` fails."""
    code = f"import sys; sys.modules.update(dict.fromkeys({modules}))\n"
    code += f"from {package}.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def get_stdout(process):
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_train_export_evaluate_and_drive(tmp_path, call_main):
    options = "--out", "run", "--algo", "pdo-ddpg", "--steps", "3e4"
    training = run_command("safe-agent", "train", SLIDER, *options, cwd=tmp_path)
    assert "Next: safe-agent export run" in get_stdout(training)
    assert "cost speed" in training.stderr and "\x1b" not in training.stderr
    bundle = "out/policy.onnx"
    get_stdout(call_main("export", "run", "--out", bundle, "--risk", "50%", "--minutes", 0.02))

    evaluation = json.loads(get_stdout(call_main("evaluate", bundle, "--json")))
    assert evaluation["episodes"] == 100
    assert {"limit", "mean", "worst", "share_over_limit"} <= set(evaluation["constraints"]["speed"])
    monitor = evaluation["monitor"]
    # The policy meets its limit unaided, so it must command most steps, and no guard may trigger.
    assert monitor["intervention_rate"] == monitor["recovery_rate"] < 0.5
    assert monitor["fallback_rate"] == 0
    unmonitored = json.loads(get_stdout(call_main("evaluate", bundle, "--json", "--monitor=off")))
    assert unmonitored["monitor"]["intervention_rate"] == 0

    with spawn_node(tmp_path / bundle) as node:
        drive = call_main("drive", SLIDER, "--node", node.endpoint, "--timeout", 5, "--json")
        result = json.loads(get_stdout(drive))["result"]
        assert (
            sum(send_control_request(node.endpoint, "status").diagnostics.commands.values())
            == 10 * 40
        )
    assert result["return"]["mean"] == pytest.approx(evaluation["return"]["mean"], rel=0.05)
    assert result["return"]["mean"] > 25


def test_drive_rejects_other_task_and_never_clears_stop(arm_bundle, call_main):
    with spawn_node(arm_bundle) as node:
        assert_user_error(call_main("drive", SLIDER, "--node", node.endpoint), "cannot drive")
        send_control_request(node.endpoint, "stop")
        assert_user_error(call_main("drive", ARM, "--node", node.endpoint), "reset first")
        assert send_control_request(node.endpoint, "status").state == "stopped"


def test_tasks_lists_limits(call_main):
    lines = get_stdout(call_main("tasks")).splitlines()
    names = [line.split()[0] for line in lines]
    assert lines[names.index("point-goal") + 1].strip() == "hazards ≤ 25"


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ("fly", ["invalid choice", "train"]),
        ("train hoper --out new", ["unknown task", "hopper-velocity"]),
        ("train absent.yaml --out new", ["absent.yaml", "No such file"]),
        ("train point-goal --out new --algo td3", ["unknown algorithm", "pdo-ddpg"]),
        ("train point-goal --out new --set gama=0.9", ["did you mean 'gamma'"]),
        ("train point-goal --out new --set gamma=high", ["gamma: expected float"]),
        ("train point-goal --out new --minutes nan", ["positive number"]),
        ("train point-goal --out new --steps 1.5", ["--steps"]),
        ("train point-goal --out .", ["already in use"]),
        ("train point-goal --out notes.txt/run", ["notes.txt"]),
        ("train gym:CartPole-v1 --out new", ["must be continuous"]),
        ("train point-goal --out new --sim-wait -1", ["the wait"]),
        ("export . --out new", ["not a run directory"]),
        ("export . --out new --allow", ["unrecognized"]),
        ("evaluate notes.txt", ["notes.txt", "safe-agent export"]),
    ],
)
def test_user_error_prints_one_message_and_writes_nothing(tmp_path, call_main, arguments, phrases):
    (tmp_path / "notes.txt").write_text("original")
    assert_user_error(call_main(*arguments.split()), *phrases)
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"notes.txt": "original"}


def test_without_training_libraries_only_runtime_commands_work(arm_bundle):
    modules = ["torch", "mujoco", "onnx"]
    assert_user_error(run_without_modules(modules, "tasks"), "[train]")
    process = run_without_modules(modules, "inspect", arm_bundle, package="safe_agent_deploy")
    assert "actuator elbow" in process.stdout


def test_help_imports_no_heavy_library():
    assert "sweep" in get_stdout(run_without_modules(["torch", "mujoco", "numpy"], "--help"))


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [("train hoper --out new", "unknown task"), ("export absent --out new", "not a run directory")],
)
def test_mistyped_name_rejected_without_importing_torch(arguments, phrase):
    assert_user_error(run_without_modules(["torch"], *arguments.split()), phrase)
