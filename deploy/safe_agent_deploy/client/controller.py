"""Runs a bundle in the robot's own process."""

import os
import threading
from collections.abc import Sequence

from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.client.io_mapping import IOMapping
from safe_agent_deploy.core import clock
from safe_agent_deploy.core.command import Command, Costs, Observation
from safe_agent_deploy.safety.call_rate import CallRateMonitor
from safe_agent_deploy.safety.fallback import require_position
from safe_agent_deploy.safety.state_machine import ArmingState
from safe_agent_deploy.safety.supervisor import Supervisor


class Controller:
    """Computes commands with the node's guards and monitor. It is thread-safe and starts disarmed.

    Args:
        path: The bundle's ONNX file.
        labels: The robot's order of values in a flat observation. Defaults to the policy's.
        actuators: The robot's order of actuators. Defaults to the policy's.
        blend: The seconds over which commands blend in after arming.
        allow_over_budget: Whether to accept a bundle that is marked over budget.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        labels: Sequence[str] | None = None,
        actuators: Sequence[str] | None = None,
        blend: float = 0.0,
        allow_over_budget: bool = False,
    ) -> None:
        bundle = Bundle(path)
        if not allow_over_budget:
            bundle.require_within_budget()
        self.spec = bundle.spec
        self._io_mapping = IOMapping(self.spec, labels, actuators)
        self.actuators = self._io_mapping.actuators
        self._supervisor = Supervisor(bundle.network, self.spec, [bundle.manifest.handover], blend)
        self._state_machine = self._supervisor.state_machines[0]
        self._call_rate = CallRateMonitor(self.spec.period)
        # Re-entrant, so that a signal handler can stop the robot in the middle of `act`.
        self._lock = threading.RLock()

    @property
    def state(self) -> ArmingState:
        """The arming state: "disarmed", "armed" or "stopped"."""
        with self._lock:
            self._state_machine.check_watchdog(clock.get_time())
            return self._state_machine.state

    @property
    def spent(self) -> dict[str, float]:
        """For each constraint, the cost reported over the last `episode_steps` steps."""
        with self._lock:
            return self._state_machine.recovery_switch.spent_costs

    @property
    def warning(self) -> str:
        """A problem that does not stop the robot, such as a wrong call rate. Empty if none."""
        return self._call_rate.warning

    def act(
        self,
        observation: Observation,
        age: float = 0.0,
        elapsed: float | None = None,
        costs: Costs | None = None,
    ) -> Command:
        """Return the command for one observation.

        Args:
            observation: A flat array, or a mapping from channel names to values.
            age: The seconds since the sensors were read.
            elapsed: The seconds since the previous call, for rate limits. Measured by default.
            costs: The previous step's measured costs, by constraint name.

        Raises:
            NoValidPositionError: A `hold` fallback has had no valid position yet, or none since
                a gap in the calls.
        """
        with self._lock:
            now, io_mapping = clock.get_time(), self._io_mapping
            values, age, elapsed, cost_values, fault = io_mapping.convert_inputs(
                observation, age, elapsed, costs, now
            )
            cost_batch = [cost_values] if cost_values else None
            (command,) = self._supervisor.step(values[None], now, elapsed, age, fault, cost_batch)
            self._call_rate.add_interval(elapsed)
            if command.source == "fallback":
                require_position(self.spec, command.action, command.reason)
            return io_mapping.reorder_action(command)

    def arm(self) -> None:
        """Let the policy command. Raises `UserError` while a stop is latched."""
        with self._lock:
            self._state_machine.arm(clock.get_time())

    def stop(self) -> None:
        """Command the fallback until `reset` and `arm`."""
        with self._lock:
            self._state_machine.stop("on request")

    def reset(self) -> None:
        """Clear a stop, and stay disarmed."""
        with self._lock:
            self._supervisor.reset()

    def hold_anew(self) -> None:
        """Make a `hold` fallback capture the next position, after external motion."""
        with self._lock:
            self._supervisor.hold_anew()
