"""Write the version 1 fixtures beside this file. It runs on commit ba5b3d5 alone.

With that commit installed: `tests/ros/isolated python tests/data/v1/generate.py`.
The outputs are what users stored with that release, so never regenerate them with a later one.
"""

import json
import os
import sys
import time
from pathlib import Path

import msgspec
import numpy as np
from safe_agent_deploy.spawn import spawned_node
from safe_agent_sim.scenario import load_scenario
from safe_agent_sim.serving import messages
from safe_agent_sim.serving.server import Server
from safe_agent_sim.task import builtin_tasks

from safe_agent import evaluate, export, sweep, train
from safe_agent_deploy import Client, wire
from safe_agent_deploy.bundle import Bundle
from safe_agent_deploy.node import Node

ARM = "source/arm.yaml"
SMALL = {"hidden": [8], "robots": 4, "round_steps": 32, "trial_episodes": 2, "audit_episodes": 4}
OFF_POLICY = {"replay_size": 1000, "round_updates": 4, "batch_size": 32, "warmup_rounds": 1}
LIMIT = {"constraints.cost.limit": 5}
RUNS = {
    "cpo": (ARM, {}),
    "pdo-ppo": ("source/custom.yaml", {}),
    "pdo-trpo": ("point-circle", SMALL | {"episode_steps": 30}),
    "apdo": (ARM, {}),
    "pdo-td3": ("arm-reach", SMALL | OFF_POLICY | {"episode_steps": 30}),
    "pdo-ddpg": ("gym:released_cart:ReleasedCart-v0", SMALL | OFF_POLICY | LIMIT),
    "pdo-sac": (ARM, OFF_POLICY),
}


def write_json(path, value):
    Path(path).write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def record_flight():
    """Two armings of a healthy robot, with a stop and a reset between them."""
    simulator = load_scenario(ARM).simulator(1, seed=5, limit_rates=False)
    observations, width = simulator.reset(), len(simulator.spec.labels)
    with spawned_node("arm.onnx", "--record", "flight.mcap", "--blend", "0.2") as node:
        with Client(node.endpoint, timeout=5) as robot:
            requests = {3: robot.arm, 30: robot.stop, 34: robot.reset, 37: robot.arm}
            for index in range(60):
                requests.get(index, lambda: None)()
                command = robot.act(observations[0, :width], elapsed=0.05, costs={"speed": 0.1})
                observations = simulator.step(command.action[None]).observation
                time.sleep(0.05)
        node.process.terminate()
        node.process.wait()


def capture_node_messages():
    bundle = Bundle("arm.onnx")
    node, exchanges = Node(bundle, 1.0), []
    observation = np.array([0.2, 1.0, 0, 0, 0.05, -0.3, 0], "<f4").tobytes()
    step = bundle.checksum, observation, np.array([1.0, 0.2], "<f4").tobytes(), 0.05
    requests = [
        wire.Ask("status", sequence=1),
        wire.Act(7, 1, *step),
        wire.Ask("arm", 7, bundle.checksum, 1.1, 2),
        wire.Act(7, 2, *step, age=0.01, costs=[0.5, 0.0], round_trip=1e-4, missed=1),
        wire.Act(7, 3, *step, malformed="no reading"),
        wire.Ask("swap", 0, "arm.onnx", 1.25, 3),
        wire.Act(7, 4, *step, lost_contact=True),
        wire.Ask("disarm", 7, sequence=4),
        wire.Ask("stop", sequence=5),
        wire.Act(7, 5, *step, stop=True),
        wire.Ask("reset", clock=1.5, sequence=6),
    ]
    for index, request in enumerate(requests):
        now = round(1.05 + 0.05 * index, 2)
        reply = node.handle(request, now)
        exchanges.append(
            {"time": now, "request": wire.encode(request), "reply": wire.encode(reply)}
        )
    write_json("node-messages.json", exchanges)


def capture_simulation_messages():
    server, exchanges = Server(load_scenario(ARM)), []

    def exchange(request):
        reply = server.handle(b"peer", wire.encode(request), 0.0)
        exchanges.append({"request": wire.encode(request), "reply": reply and wire.encode(reply)})
        return reply

    advance = messages.Advance(messages.Array.of(np.array([[1.0, 0.2], [0.9, 0.3]], "f4")))
    for request in [messages.Open(1, 2, 3, 1), messages.Reset(None), advance]:
        exchange(request)
    exchange(messages.Reset(messages.Array.of(np.array([True, False]))))
    exchange(messages.Roughen(True))
    snapshot = exchange(messages.Save())
    for request in [advance, snapshot, advance, messages.Close(), advance]:
        exchange(request)
    write_json("simulation-messages.json", exchanges)


def train_task_env():
    """A policy with absolute commands: this release's Gymnasium env ignores the task's `step`."""
    limits = {f"constraints.{name}.limit": 5 for name in ("keep_out", "tool_speed", "torque")}
    task, overrides = "gym:SafeAgent/arm-reach-v0", SMALL | {"episode_steps": 30} | limits
    run = "runs/gym-arm-reach"
    train(task, run, algo="pdo-ppo", steps=1024, overrides=overrides, quiet=True)
    export(run, "gym-arm-reach.onnx", minutes=0.02, risk=0.3, allow_over_budget=True)
    write_json("gym-arm-reach-evaluation.json", evaluate("gym-arm-reach.onnx", episodes=4))


def main():
    os.chdir(Path(__file__).parent)
    sys.path.append(str(Path("source").resolve()))
    for algorithm, (task, overrides) in RUNS.items():
        run = f"runs/{algorithm}"
        train(task, run, algo=algorithm, steps=1024, overrides=overrides, quiet=True)
    export("runs/cpo", "arm.onnx", minutes=0.02, risk=0.3, allow_over_budget=True)
    export("runs/pdo-td3", "arm-reach.onnx", minutes=0.02, risk=0.3, allow_over_budget=True)
    write_json("arm-evaluation.json", evaluate("arm.onnx", episodes=20))
    sweep("source/sweep.yaml", "sweep", quiet=True)
    Path("sweep/results.png").unlink()
    train_task_env()
    record_flight()
    capture_node_messages()
    capture_simulation_messages()
    specs = {name: load_scenario(name).spec for name in builtin_tasks()}
    channels = {
        name: {"channels": [[each.name, each.labels] for each in spec.channels]}
        | {"actuators": [[each.name, each.low, each.high] for each in spec.actuators]}
        | {"period": spec.period, "input_size": spec.input_size}
        for name, spec in specs.items()
    }
    Path("builtin-tasks.json").write_text(json.dumps(channels) + "\n")


if __name__ == "__main__":
    main()
