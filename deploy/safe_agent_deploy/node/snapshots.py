"""Saves and restores the state that one robot's decisions depend on, for replay or a bundle swap.

Each component's `STATE_KEYS` maps stored keys to attribute names. The keys, and the component
names below, are part of the recording format.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import UNSET

from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.protocol.events import NodeSnapshot
from safe_agent_deploy.safety.blend import Blend
from safe_agent_deploy.safety.recovery_switch import RecoverySwitch
from safe_agent_deploy.safety.state_machine import ArmingStateMachine
from safe_agent_deploy.safety.supervisor import Supervisor


class SnapshotManager:
    """Creates and restores snapshots of a `supervisor` with a batch size of one."""

    def __init__(self, spec: Spec, supervisor: Supervisor) -> None:
        self._history_spec, self._readings = spec.memory, supervisor.history.readings
        self._clock_steps = supervisor.history.clock_steps
        self._detector_state = supervisor.frozen_detector.state
        state_machine = supervisor.state_machines[0]
        self._switch = state_machine.recovery_switch
        self._components: dict[str, ArmingStateMachine | RecoverySwitch | Blend] = {
            "monitor": state_machine,
            "handover": self._switch,
        }
        if supervisor.blends:
            self._components["blend"] = supervisor.blends[0]

    def create_snapshot(self) -> NodeSnapshot:
        """Return the current state."""
        return NodeSnapshot(
            {name: get_state(part, part.STATE_KEYS) for name, part in self._components.items()},
            [list(budget.costs) for budget in self._switch.budgets.values()],
            self._history_spec,
            self._readings.tobytes(),
            self._detector_state.tobytes(),
            self._clock_steps.item() if self._history_spec.clock else UNSET,
        )

    def restore_snapshot(self, snapshot: NodeSnapshot) -> None:
        """Load `snapshot` into a new supervisor, which may run another bundle for this robot."""
        for name, costs in zip(self._switch.budgets, snapshot.reported_costs, strict=False):
            for cost in costs:
                if cost >= 0:
                    self._switch.add_cost(name, cost)
        for name, component in self._components.items():
            set_state(component, component.STATE_KEYS, snapshot.components.get(name, {}))
        if snapshot.memory == self._history_spec:
            readings = np.frombuffer(snapshot.history, np.float32)
            self._readings[...] = readings.reshape(self._readings.shape)
        self._clock_steps[:] = snapshot.clock_steps or 0
        if len(snapshot.frozen_detector) == self._detector_state.nbytes:
            self._detector_state[:] = np.frombuffer(snapshot.frozen_detector, np.float32)


def get_state(component: object, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the attributes of `component` by stored key. `keys` maps each key to an attribute."""
    return {key: getattr(component, attribute) for key, attribute in keys.items()}


def set_state(component: object, keys: Mapping[str, str], state: Mapping[str, Any]) -> None:
    """Invert `get_state`. An attribute whose key is absent from `state` keeps its value."""
    for key in keys.keys() & state.keys():
        setattr(component, keys[key], state[key])
