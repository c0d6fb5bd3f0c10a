import pytest

from safe_agent import UserError, evaluate, export, train
from support.gym_envs import STEPS, Cart
from support.helpers import FAST_EXPORT_OPTIONS
from support.interrupts import call_after_iterations, read_run_contents, send_sigint

SMALL_SETTINGS = {
    "hidden": [16],
    "robots": 16,
    "round_steps": 20,
    "audit_episodes": 16,
    "gamma": 0.5,
}
LIMIT = {"constraints.cost.limit": 5}


def test_env_function_trains_and_is_required_for_export_and_evaluate(tmp_path):
    run, bundle = tmp_path / "run", tmp_path / "policy.onnx"
    overrides = SMALL_SETTINGS | LIMIT | {"episode_steps": STEPS, "rounds_per_audit": 1}
    train(Cart, run, algo="cpo", steps=10_000, overrides=overrides, quiet=True)
    with pytest.raises(UserError, match="pass that function"):
        export(run, bundle)
    with pytest.raises(UserError, match="trained on another task"):
        export(run, bundle, task="gym:Cart-v0")
    export(run, bundle, task=Cart, **FAST_EXPORT_OPTIONS)
    with pytest.raises(UserError, match="pass that function"):
        evaluate(bundle)
    # The untrained policy's speed of 1 would cost 10.
    result = evaluate(bundle, task=Cart, monitor=False)
    assert 1.5 < result.return_.mean == pytest.approx(result.constraints["cost"].mean)
    assert not result.list_failures() and result.constraints["cost"].limit == 5


def test_resume_is_exact(tmp_path, monkeypatch):
    overrides = SMALL_SETTINGS | LIMIT | {"round_steps": 7}
    options = {"steps": 1500, "overrides": overrides, "quiet": True}
    train("gym:SixValueCart-v0", tmp_path / "uninterrupted", **options)
    with call_after_iterations(4, send_sigint, monkeypatch), pytest.raises(KeyboardInterrupt):
        train("gym:SixValueCart-v0", tmp_path / "resumed", **options)
    train("gym:SixValueCart-v0", tmp_path / "resumed", resume=True, quiet=True)
    assert read_run_contents(tmp_path / "resumed") == read_run_contents(tmp_path / "uninterrupted")
