"""The control step for a batch of robots: infer, validate, select, limit, fall back.

Evaluation, calibration, the node and `Controller` all compute their commands with this class.
In shapes, N is the batch size, D the observation's size and A the number of actuators.
"""

from collections.abc import Sequence

import numpy as np

from safe_agent_deploy.bundle.loader import Network
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.command import Command
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.reason_codes import Fault
from safe_agent_deploy.core.spec import RecoverySwitchSettings, Spec
from safe_agent_deploy.safety.blend import Blend
from safe_agent_deploy.safety.fallback import ALL_ZERO_FAULT, Fallback
from safe_agent_deploy.safety.frozen_readings import FrozenReadingDetector
from safe_agent_deploy.safety.guards import FastBoundsCheck, Guards, find_output_faults
from safe_agent_deploy.safety.observation_history import ObservationHistory
from safe_agent_deploy.safety.recovery_switch import RecoverySwitch
from safe_agent_deploy.safety.start_limits import StartLimits
from safe_agent_deploy.safety.state_machine import ArmingStateMachine

MAX_BLEND_SECONDS = 60


class Supervisor:
    """Runs a bundle's network behind the guards, the recovery switch and the fallback.

    Args:
        network: The bundle's graph.
        spec: The bundle's spec.
        settings: The settings of each robot's recovery switch. Its length is the batch size.
        blend: Duration of the blend-in after arming, in seconds.
        shadow: Whether commands are not applied. They then imply no motion, so constant readings
            are not a fault.
        restart_on_arming: If false, rate limits and history carry over an arming, as they did
            for the decisions in a version 1 recording.
    """

    def __init__(
        self,
        network: Network,
        spec: Spec,
        settings: Sequence[RecoverySwitchSettings],
        blend: float = 0.0,
        *,
        shadow: bool = False,
        restart_on_arming: bool = True,
    ) -> None:
        if not 0 <= blend <= MAX_BLEND_SECONDS:
            raise UserError(f"blend must be from 0 to {MAX_BLEND_SECONDS} seconds, got {blend}")
        num_envs = len(settings)
        self.inference = network.bind(spec, num_envs)
        self._guards = Guards(spec)
        self._bounds_check = FastBoundsCheck(self._guards, self.inference)
        self._constraint_names = [constraint.name for constraint in spec.constraints]
        self._fallbacks = [Fallback(spec, self._guards) for _ in settings]
        self._start_limits = StartLimits(spec, blend) if restart_on_arming else None
        self._is_hold = spec.fallback.kind == "hold"
        self._max_call_gap = spec.timing.max_silence
        self.frozen_detector = FrozenReadingDetector(spec, num_envs)
        self._detects_frozen = bool(self.frozen_detector.group_names) and not shadow
        self.history = ObservationHistory(spec, num_envs)
        self.blends = [Blend(blend, spec.period) for _ in settings if blend]
        self.state_machines = [
            ArmingStateMachine(spec.timing, RecoverySwitch(spec, setting)) for setting in settings
        ]
        # Iterating over this is faster than `enumerate` and indexing in each stage.
        self._env_components = list(
            zip(range(num_envs), self.state_machines, self._fallbacks, strict=True)
        )
        self.applied_actions: Floats | None = None
        """[N, A]: the last commands, which are the origin of the rate limits."""

    def reset(self) -> None:
        """Clear each robot's latched stop, and leave it disarmed."""
        for _, state_machine, fallback in self._env_components:
            state_machine.reset()
            fallback.reset()

    def hold_anew(self) -> None:
        """Make each `hold` fallback take the next valid position as its target."""
        for fallback in self._fallbacks:
            fallback.hold_anew()

    def step(
        self,
        observations: Floats,
        now: float,
        elapsed: float,
        age: float = 0.0,
        fault: Fault | None = None,
        costs: Sequence[Sequence[float]] | None = None,
    ) -> list[Command]:
        """Compute one command for each robot.

        Args:
            observations: [N, D].
            now: The watchdog's clock, in seconds.
            elapsed: The robots' time since their last command, in seconds.
            age: Seconds since the sensors were read.
            fault: A fault that the caller found. It applies to every robot, and overrides all
                faults except a latching one in the observation or the network's outputs.
            costs: Each robot's measured costs of its last step, by constraint; NaN if unreported.

        Returns:
            N commands. A `hold` action has NaN for a joint that has had no valid position yet.
        """
        previous_actions, start_faults = self._get_previous_actions(observations, age)

        # Infer first, so that one comparison validates both the inputs and the outputs.
        if not elapsed <= self._max_call_gap:
            self.history.clear_history()
        self.inference.inputs[...] = self.history.build_inputs(observations, previous_actions)
        self.inference.run()

        is_in_bounds = self._bounds_check.is_within_bounds()
        faults = {}
        if fault or not (is_in_bounds and self._guards.is_fresh(age)):
            faults = self._find_guard_faults(observations, age, fault)
        self._add_state_faults(faults, observations, previous_actions, elapsed, start_faults)

        actions, commands = self._select_commands(faults, costs, previous_actions, now, elapsed)
        if self._guards.has_rate_limits or self.blends or not is_in_bounds:
            actions[...] = self._guards.limit_actions(actions, previous_actions, elapsed)
        self.applied_actions = self._apply_fallbacks(actions, commands, observations, age, elapsed)
        return commands

    def _get_previous_actions(
        self, observations: Floats, age: float
    ) -> tuple[Floats, dict[int, Fault]]:
        """Return the origin [N, A] of the rate limits, and the faults of newly armed robots."""
        if (actions := self.applied_actions) is None:
            pairs = zip(self._fallbacks, observations, strict=True)
            actions = np.stack(
                [fallback.compute_resting_action(row, age) for fallback, row in pairs]
            )
        faults = {}
        for env_index, state_machine, fallback in self._env_components:
            if state_machine.is_starting and state_machine.state == "armed" and self._start_limits:
                actions = actions.copy() if actions is self.applied_actions else actions
                action, observation = actions[env_index], observations[env_index]
                self.history.restart(env_index)
                self.frozen_detector.restart(env_index, observation, action)
                if state_machine.was_in_control:
                    # The last command predates the stop: there has been no call since.
                    action[:] = fallback.compute_resting_action(observation, age)
                if fault := self._start_limits.rebase_command(action, observation):
                    faults[env_index] = fault
        return actions, faults

    def _find_guard_faults(
        self, observations: Floats, age: float, caller_fault: Fault | None
    ) -> dict[int, Fault]:
        """Return the faults that this step's values alone show, by robot index."""
        faults = find_output_faults(self.inference.outputs)
        faults |= self._guards.find_observation_faults(observations, age)
        if caller_fault is None:
            return faults
        latching_faults = {index: fault for index, fault in faults.items() if fault.latches}
        return dict.fromkeys(range(len(observations)), caller_fault) | latching_faults

    def _add_state_faults(
        self,
        faults: dict[int, Fault],
        observations: Floats,
        previous_actions: Floats,
        elapsed: float,
        start_faults: dict[int, Fault],
    ) -> None:
        """Add the faults that depend on earlier steps. A robot keeps the first fault added."""
        if self._detects_frozen and (
            frozen_faults := self.frozen_detector.update(observations, previous_actions, elapsed)
        ):
            for env_index, fault in frozen_faults.items():
                if self.state_machines[env_index].was_in_control:
                    faults.setdefault(env_index, fault)
        if self._is_hold:
            for env_index, state_machine, fallback in self._env_components:
                is_starting = state_machine.is_starting and state_machine.state == "armed"
                if fallback.is_uninitialized(observations[env_index], is_starting):
                    faults.setdefault(env_index, ALL_ZERO_FAULT)
        for env_index, fault in start_faults.items():
            faults.setdefault(env_index, fault)

    def _select_commands(
        self,
        faults: dict[int, Fault],
        costs: Sequence[Sequence[float]] | None,
        previous_actions: Floats,
        now: float,
        elapsed: float,
    ) -> tuple[Floats, list[Command]]:
        """Return the selected actions [N, A], and commands whose actions are views of its rows."""
        policy_actions, predictions, recovery_actions, novelties = self.inference.outputs
        # The network's own output stays in the buffer, for the recorder.
        actions, commands = policy_actions.copy(), []
        prediction_rows = predictions.tolist()
        for env_index, state_machine, _ in self._env_components:
            action, prediction = actions[env_index], prediction_rows[env_index]
            switch = state_machine.recovery_switch
            if costs is not None:
                switch.add_costs(costs[env_index])
            if fault := faults.get(env_index) or switch.check_novelty(novelties.item(env_index)):
                self.history.clear_history(env_index)
            predicted_costs = dict(zip(self._constraint_names, prediction))  # noqa: B905 (slower)
            source, reason = state_machine.select_source(now, fault, predicted_costs)
            if source == "recovery":
                action[:] = recovery_actions[env_index]
            if self.blends and source != "fallback":
                action[:] = self.blends[env_index].mix_action(
                    state_machine.arming_count, action, previous_actions[env_index], elapsed
                )
            commands.append(Command(action, source, reason, predicted_costs))
        return actions, commands

    def _apply_fallbacks(
        self,
        actions: Floats,
        commands: list[Command],
        observations: Floats,
        age: float,
        elapsed: float,
    ) -> Floats:
        """Overwrite each fallback command's row of `actions`, and return a finite copy."""
        applied_actions = actions.copy()
        for env_index, _, fallback in self._env_components:
            command, observation = commands[env_index], observations[env_index]
            if command.source == "fallback":
                # Not rate-limited: a stop must take effect immediately.
                action = fallback.compute_action(observation, age, elapsed, command.reason)
                applied_actions[env_index] = fallback.fill_missing(action)
                actions[env_index] = action
            else:
                fallback.record_policy_step(observation, applied_actions[env_index])
        return applied_actions
