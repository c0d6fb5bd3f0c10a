"""Closed-loop evaluation of a bundle's network through the `Supervisor` that the node runs."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from safe_agent_deploy.bundle.loader import Network
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.command import Command
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.reason_codes import Source
from safe_agent_deploy.core.results import Evaluation, MonitorResult
from safe_agent_deploy.core.spec import RecoverySwitchSettings, Spec
from safe_agent_deploy.safety.supervisor import Supervisor
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from safe_agent_sim.envs.vec_env import VecEnv
from safe_agent_sim.tasks.env_factory import EnvFactory

SOURCES: tuple[Source, ...] = ("policy", "recovery", "fallback")
_SOURCE_CODES = {source: code for code, source in enumerate(SOURCES)}
_MAX_ENVS = 200


class StepRecord(NamedTuple):
    """One step of a batch, before it is simulated. The next step overwrites the arrays."""

    env: VecEnv
    episodes: EpisodeStatistics
    """Its `latest_costs` are those of the previous step."""
    inputs: Floats
    """[num_envs, input_size]: the network's inputs."""
    commands: list[Command]
    predicted_costs: Floats
    """[num_envs, num_constraints]."""


StepCallback = Callable[[StepRecord], None]


class EpisodeBatch(NamedTuple):
    """The outcome of one episode in each environment of a `VecEnv`."""

    episodes: EpisodeStatistics
    source_counts: Counter[Source]
    switch_count: int
    max_recovery_steps: int


@dataclass(frozen=True)
class ClosedLoopEvaluator:
    """A network, the spec that it was exported with, and the task to evaluate it on."""

    network: Network
    spec: Spec
    env_factory: EnvFactory
    report_costs: bool = False
    """Whether the monitor receives the measured cost of each step."""

    def evaluate(
        self,
        settings: RecoverySwitchSettings,
        episodes: int,
        seed: int,
        on_step: StepCallback | None = None,
    ) -> Evaluation:
        """Simulate `episodes` episodes, and return their statistics.

        Args:
            settings: When the recovery policy takes control.
            episodes: Number of episodes.
            seed: With `episodes`, it determines the initial states for any `settings`.
            on_step: Called before each simulation step.

        Raises:
            UserError: The task's observations or actions do not match `spec`.
        """
        return merge_batches([*self.run_batches(settings, episodes, seed, on_step)], settings)

    def run_batches(
        self,
        settings: RecoverySwitchSettings,
        episodes: int,
        seed: int,
        on_step: StepCallback | None = None,
    ) -> Iterator[EpisodeBatch]:
        """Like `evaluate`, but yield each batch of at most `_MAX_ENVS` episodes as it ends."""
        for first_episode in range(0, episodes, _MAX_ENVS):
            num_envs = min(_MAX_ENVS, episodes - first_episode)
            env = self.env_factory.create_env(num_envs, seed + first_episode, limit_rates=False)
            if mismatch := self.spec.find_mismatch(env.spec):
                raise UserError(f"the policy cannot drive {self.env_factory.source}: {mismatch}")
            yield self._run_batch(env, settings, on_step)

    def _run_batch(
        self, env: VecEnv, settings: RecoverySwitchSettings, on_step: StepCallback | None
    ) -> EpisodeBatch:
        episodes, measurement_count = EpisodeStatistics(env), len(self.spec.labels)
        supervisor = Supervisor(self.network, self.spec, [settings] * env.num_envs)
        # Simulated steps are never late, so the time stays at 0.
        for state_machine in supervisor.state_machines:
            state_machine.arm(now=0.0)
        step_counts, recovery_steps = np.zeros(len(SOURCES), int), np.zeros(env.num_envs, int)
        switch_count = max_recovery_steps = 0
        map_costs = self._create_cost_mapping(env.spec)

        def compute_actions(observations: Floats) -> Floats:
            nonlocal recovery_steps, switch_count, max_recovery_steps
            costs = map_costs(episodes.latest_costs).tolist() if self.report_costs else None
            measurements = observations[:, :measurement_count]
            commands = supervisor.step(measurements, 0.0, self.spec.period, costs=costs)
            codes = np.array([_SOURCE_CODES[command.source] for command in commands])
            # [num_envs, len(SOURCES)], and all False after the end of an episode.
            is_source = (codes[:, None] == np.arange(len(SOURCES))) & episodes.running[:, None]
            _, is_recovery, is_fallback = is_source.T
            step_counts[...] += is_source.sum(axis=0)
            for env_index in np.flatnonzero(is_fallback):
                episodes.stopped[env_index] |= (
                    supervisor.state_machines[env_index].state == "stopped"
                )
            recovery_steps = (recovery_steps + 1) * is_recovery
            switch_count += int((recovery_steps == 1).sum())
            max_recovery_steps = max(max_recovery_steps, recovery_steps.max())
            if on_step:
                inputs, predicted = supervisor.inference.inputs, supervisor.inference.outputs[1]
                on_step(StepRecord(env, episodes, inputs, commands, predicted))
            assert supervisor.applied_actions is not None
            return supervisor.applied_actions

        episodes.run(compute_actions)
        source_counts = Counter(dict(zip(SOURCES, step_counts.tolist(), strict=True)))
        return EpisodeBatch(episodes, source_counts, switch_count, int(max_recovery_steps))

    def _create_cost_mapping(self, task_spec: Spec) -> Callable[[Floats], Floats]:
        """Map the task's cost columns to the bundle's by name, with NaN for a missing one."""
        indices = {constraint.name: index for index, constraint in enumerate(task_spec.constraints)}
        columns = [indices.get(constraint.name, -1) for constraint in self.spec.constraints]
        return lambda costs: np.pad(costs, ((0, 0), (0, 1)), constant_values=np.nan)[:, columns]


def merge_batches(batches: list[EpisodeBatch], settings: RecoverySwitchSettings) -> Evaluation:
    """Merge `batches`, which ran with `settings`, into one result."""
    source_counts: Counter[Source] = sum((batch.source_counts for batch in batches), Counter())
    monitor = MonitorResult.from_counts(
        source_counts,
        enabled=bool(settings.thresholds),
        handovers=sum(batch.switch_count for batch in batches),
        longest_recovery=max(batch.max_recovery_steps for batch in batches),
    )
    return summarize_episodes([batch.episodes for batch in batches], monitor)
