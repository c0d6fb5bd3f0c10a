"""Drive Safety-Gymnasium from a node that serves each bundle, and compare with `evaluate`.

The monitor is on for both. Each ± is one standard error of the mean over episodes.
"""

import argparse
import json
import math
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, NamedTuple

import numpy as np

from command_runner import ROOT, print_header, print_row
from safe_agent import evaluate
from safe_agent_deploy import Client
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.node.spawn import spawn_node

ENVS = {
    "point-goal": "SafetyPointGoal1-v0",
    "point-circle": "SafetyPointCircle1-v0",
    "halfcheetah-velocity": "SafetyHalfCheetahVelocity-v1",
    "hopper-velocity": "SafetyHopperVelocity-v1",
}


class MeanWithError(NamedTuple):
    mean: float
    error: float

    def __str__(self) -> str:
        return f"{self.mean:.4g} ± {self.error:.2g}"


class TransferResult(NamedTuple):
    episodes: int
    return_: MeanWithError
    cost: MeanWithError
    intervention_rate: float

    def format_cells(self) -> list[object]:
        return [self.episodes, self.return_, self.cost, f"{self.intervention_rate:.1%}"]


def evaluate_source(bundle: Path, episodes: int, seed: int) -> TransferResult:
    result = evaluate(bundle, episodes=episodes, seed=seed)
    (cost,) = result.constraints.values()
    if cost.kind != "mean":
        raise SystemExit(f"{bundle} has a {cost.kind} constraint; only means are compared")
    return_ = MeanWithError(result.return_.mean, result.return_.std / math.sqrt(episodes - 1))
    rate = result.monitor.intervention_rate
    return TransferResult(episodes, return_, MeanWithError(cost.mean, cost.error), rate)


def evaluate_target(
    bundle: Path, name: str, peer: Path, episodes: int, seed: int
) -> TransferResult:
    command = [str(peer), str(ROOT / "benchmarks/peer_env.py"), name]
    with (
        spawn_node(bundle, "--allow-over-budget") as node,
        Popen(command, stdin=PIPE, stdout=PIPE, text=True) as env,
    ):
        totals = np.array(
            [run_episode(env, node.endpoint, seed + index) for index in range(episodes)]
        )
    means, errors = totals.mean(axis=0), totals.std(axis=0, ddof=1) / math.sqrt(episodes)
    return_, cost = map(MeanWithError, means[:2], errors[:2])
    return TransferResult(episodes, return_, cost, means[2] / means[3])


def run_episode(env: Popen[str], endpoint: str, seed: int) -> Floats:
    """Return the episode's return, cost, number of interventions and number of steps."""
    totals = np.zeros(4)
    observation, _, _, done = request_step(env, seed)
    # The env waits for each command, so a long timeout keeps a busy machine off the fallback.
    with Client(endpoint, timeout=5) as client:
        client.arm()
        while not done:
            command = client.act(observation, elapsed=client.spec.period)
            if command.reason.startswith(("stopped", "disarmed", "no answer")):
                raise SystemExit(f"the node no longer commands: {command.reason}")
            observation, reward, cost, done = request_step(env, command.action.tolist())
            totals += [reward, cost, command.source != "policy", 1]
    return totals


def request_step(env: Popen[str], request: object) -> Any:
    assert env.stdin and env.stdout
    print(json.dumps(request), file=env.stdin, flush=True)
    if not (line := env.stdout.readline()):
        raise SystemExit("Safety-Gymnasium has exited")
    return json.loads(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", nargs="+", type=Path, metavar="POLICY.onnx")
    parser.add_argument(
        "--peer", type=Path, required=True, help="a Python that has Safety-Gymnasium installed"
    )
    parser.add_argument("--episodes", type=int, default=100, help="in Safety-Gymnasium")
    parser.add_argument("--our-episodes", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if min(arguments.episodes, arguments.our_episodes) < 2:
        parser.error("a standard error needs two episodes or more")

    print_header(
        "Task", "Simulator", "Episodes", "Return", "Cost", "Intervention rate", "Difference"
    )
    for bundle in arguments.bundles:
        task = Bundle(bundle).spec.task
        if task not in ENVS:
            parser.error(f"{bundle} is for {task}; valid: {', '.join(ENVS)}")
        source = evaluate_source(bundle, arguments.our_episodes, arguments.seed)
        print_row(task, "Safe Agent", *source.format_cells(), "")
        target = evaluate_target(
            bundle, ENVS[task], arguments.peer, arguments.episodes, arguments.seed
        )
        gap, error = (
            target.cost.mean - source.cost.mean,
            math.hypot(target.cost.error, source.cost.error),
        )
        change = (target.return_.mean - source.return_.mean) / abs(source.return_.mean)
        difference = f"return {change:+.1%}, cost {gap:+.2g} ± {error:.2g}"
        print_row(task, ENVS[task], *target.format_cells(), difference)


if __name__ == "__main__":
    main()
