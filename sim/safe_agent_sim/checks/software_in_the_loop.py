"""A simulated robot that takes its commands from a live node, over the real protocol."""

import time
from collections import Counter

import numpy as np
from msgspec import field

from safe_agent_deploy.client.client import Client
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import NodeError, UserError
from safe_agent_deploy.core.reason_codes import Source, parse_reason
from safe_agent_deploy.core.results import Evaluation, MonitorResult
from safe_agent_deploy.core.spec import Record
from safe_agent_deploy.protocol.transport import KeyDirectory
from safe_agent_sim.envs.episode_statistics import (
    EpisodeStatistics,
    require_episode_count,
    summarize_episodes,
)
from safe_agent_sim.envs.vec_env import TaskVecEnv
from safe_agent_sim.model.task import Task


class LatencyStatistics(Record, frozen=True):
    """Statistics of the duration of `Client.act`, in seconds."""

    median: float
    p99: float
    maximum: float = field(name="worst")
    deadline: float


class DriveResult(Record, frozen=True):
    """The episode statistics and latencies of a software-in-the-loop run."""

    result: Evaluation
    latency: LatencyStatistics
    fallbacks: dict[str, int]
    """The number of fallback steps, by reason prefix."""
    abort_reason: str = field(name="cut_short")
    """Why fewer episodes ran than requested; empty if all ran."""

    def describe(self) -> str:
        """Return the report that `safe-agent drive` prints."""
        latency = self.latency
        causes = ", ".join(f"{cause} ({steps:,} steps)" for cause, steps in self.fallbacks.items())
        timing = (
            f"median {latency.median * 1e6:,.0f} µs, 99th percentile {latency.p99 * 1e6:,.0f} µs, "
            f"max {latency.maximum * 1e3:.1f} ms (deadline {latency.deadline * 1e3:g} ms)"
        )
        return self.result.describe({"latency": timing} | ({"fallback": causes} if causes else {}))


def drive_simulated_robot(
    task: Task,
    endpoint: str,
    episodes: int,
    seed: int,
    timeout: float | None = None,
    realtime: bool = False,
    report_costs: bool = False,
    keys: KeyDirectory = None,
) -> DriveResult:
    """Run episodes of `task` against the node at `endpoint`, arming it for each.

    A stop ends the run, and stays latched until an operator resets it.

    Args:
        timeout: The client's deadline in seconds. Defaults to the control period.
        realtime: Whether to pace steps by the wall clock.
        report_costs: Whether to send each step's costs to the node, as a robot that measures them
            would.
    """
    require_episode_count(episodes)
    env = TaskVecEnv(task, 1, seed, threads=1, limit_rates=False)
    robot = _SimulatedRobot(task.config.period if realtime else 0.0, report_costs)
    completed: list[EpisodeStatistics] = []
    abort_reason = ""
    for _ in range(episodes):
        try:
            # The state is discontinuous at a reset, so each episode uses a new connection.
            with Client(endpoint, timeout, keys=keys) as client:
                if mismatch := client.spec.find_mismatch(env.spec):
                    raise UserError(f"the node's policy cannot drive {task.source}: {mismatch}")
                completed.append(robot.run_episode(EpisodeStatistics(env), client))
            if robot.stop_reason:
                raise NodeError(robot.stop_reason)
        except NodeError as error:
            if not completed:
                raise
            abort_reason = f"after {len(completed)} of {episodes} episodes: {error}"
            break
    median, p99, maximum = np.percentile(robot.latencies, [50, 99, 100]).tolist()
    return DriveResult(
        summarize_episodes(completed, MonitorResult.from_counts(robot.sources, enabled=True)),
        LatencyStatistics(median, p99, maximum, timeout or task.config.period),
        dict(robot.fallback_counts),
        abort_reason,
    )


class _SimulatedRobot:
    def __init__(self, control_period: float, report_costs: bool) -> None:
        """A `control_period` of 0 disables pacing by the wall clock."""
        self._period, self._report_costs = control_period, report_costs
        self.stop_reason = ""
        self.latencies: list[float] = []
        self.sources: Counter[Source] = Counter()
        self.fallback_counts: Counter[str] = Counter()

    def run_episode(self, episode: EpisodeStatistics, client: Client) -> EpisodeStatistics:
        client.arm()
        next_step_time, spec = time.monotonic(), episode.spec
        names = [constraint.name for constraint in spec.constraints]
        reported_costs = np.zeros(len(names))

        def request_action(observations: Floats) -> Floats:
            nonlocal next_step_time
            if (delay := next_step_time - time.monotonic()) > 0:
                time.sleep(delay)
            next_step_time = max(next_step_time, time.monotonic() - self._period) + self._period
            costs = None
            if self._report_costs and episode.steps[0]:
                costs = dict(zip(names, episode.costs[0] - reported_costs, strict=True))
                reported_costs[:] = episode.costs[0]
            measurements, start_time = observations[0, : len(spec.labels)], time.perf_counter()
            command = client.act(measurements, elapsed=spec.period, costs=costs)
            self.latencies.append(time.perf_counter() - start_time)
            self.sources[command.source] += 1
            if command.source == "fallback":
                reason = parse_reason(command.reason)
                self.fallback_counts[reason.prefix] += 1
                if reason.state == "stopped":
                    self.stop_reason, episode.stopped[0] = command.reason, True
            return command.action[None]

        return episode.run(request_action)
