"""CPU time of a training iteration with manual backpropagation, autograd, and torch.compile.

An iteration is one rollout and its updates, in float32 at the default sizes. All variants minimize
the same stated losses, and their iterations are interleaved. torch.compile needs a C++ compiler.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from command_runner import print_header, print_row
from safe_agent.algorithms import Learner
from safe_agent.algorithms.registry import apply_overrides, create_learner
from safe_agent.models.losses import SQUARED_ERROR, Loss
from safe_agent.storage.rollout import RolloutCollector
from safe_agent_sim.tasks.env_factory import load_env_factory

WARMUP_ITERATIONS = 3
Transform = Callable[[Any], Any]
VARIANTS: dict[str, Transform | None] = {
    "manual": None,
    "autograd": lambda function: function,
    "compile": lambda function: torch.compile(function, dynamic=False),
}


def create_adam_step(parameters: Iterable[Tensor]) -> Callable[[Any, float], None]:
    """Return a function of a loss and a learning rate that takes one fused Adam step."""
    optimizer = torch.optim.Adam(parameters, fused=True)
    group = optimizer.param_groups[0]

    def minimize_loss(loss: Any, lr: float) -> None:
        group["lr"] = lr
        optimizer.zero_grad()
        loss.backward(inputs=group["params"])
        optimizer.step()

    return minimize_loss


def use_autograd(learner: Any, transform: Transform) -> None:
    """Replace the manual gradients of a TD3 or PPO `learner`. `transform` wraps each loss."""
    critics = learner._critics.mlp
    actor = learner._actor if learner.on_policy else learner._actor.mlp
    step_critics, step_actor = (create_adam_step(net.parameters()) for net in (critics, actor))
    compute_actor_loss = transform(learner.compute_actor_loss)

    def compute_critic_loss(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        values = critics(inputs)
        return SQUARED_ERROR.compute(values, targets), values.detach() - targets

    critic_loss = transform(compute_critic_loss)

    def update_critics(_: Loss, inputs: Tensor, targets: Tensor, lr: float) -> Any:
        loss, errors = critic_loss(inputs, targets)
        step_critics(loss, lr)
        return errors

    def update_td3_actor(states: Tensor, weights: Tensor, lr: float) -> Tensor:
        step_actor(compute_actor_loss(states, weights), lr)
        learner._target_actor.polyak_update(learner._actor, learner._settings.target_rate)
        return torch.zeros_like(weights)

    learner._critics.minimize_loss = update_critics
    if learner.on_policy:
        learner._step_actor = lambda batch, lr: step_actor(compute_actor_loss(batch), lr)
    else:
        learner._update_actor = update_td3_actor


def measure_iteration_seconds(task: str, algorithm: str, repeat_count: int) -> list[float]:
    """Return the median CPU seconds per iteration of each of `VARIANTS`."""
    settings = apply_overrides(algorithm, {}, {"bfloat16": False, "warmup_rounds": 1})
    env_factory = load_env_factory(task)
    runs: list[tuple[Learner, RolloutCollector, list[float]]] = []
    for transform in VARIANTS.values():
        learner = create_learner(algorithm, env_factory.spec, settings, 0)
        if transform:
            use_autograd(learner, transform)
        runs.append(
            (learner, RolloutCollector(env_factory.create_env(settings.num_envs, 0, 1)), [])
        )
    for _ in range(WARMUP_ITERATIONS + repeat_count):
        for learner, collector, durations in runs:
            start = time.process_time()
            learner.add_rollout(
                collector.collect(learner.create_behavior_policy(), settings.rollout_steps)
            )
            learner.learn(0.0)
            durations.append(time.process_time() - start)
    return [statistics.median(durations[WARMUP_ITERATIONS:]) for *_, durations in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", default="halfcheetah-velocity")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    print_header("Algorithm", *VARIANTS)
    for algorithm in ("pdo-td3", "pdo-ppo"):
        seconds = measure_iteration_seconds(arguments.task, algorithm, arguments.repeats)
        print_row(algorithm, *(f"{1e3 * s:,.0f} ms ({s / seconds[0] - 1:+.0%})" for s in seconds))


if __name__ == "__main__":
    main()
