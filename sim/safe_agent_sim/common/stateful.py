"""`state_dict` and `load_state_dict` for classes that declare their mutable attributes."""

from typing import Any, ClassVar

import numpy as np

StateKeys = dict[str, str]
"""Maps each stored key, which is part of a file format, to an attribute name."""
State = dict[str, Any]
"""Arrays and plain values, nested in dicts and lists. It may share memory with its owner."""


class Stateful:
    """Follows torch's `state_dict` convention, so attributes can be modules and optimizers.

    A subclass's `STATE_KEYS` extends those of its base classes.
    """

    STATE_KEYS: ClassVar[StateKeys] = {}

    def state_dict(self) -> State:
        """Return the state of every declared attribute, by stored key."""
        keys = self._collect_state_keys()
        return {key: _get_state(getattr(self, name)) for key, name in keys.items()}

    def load_state_dict(self, state: State) -> None:
        """Restore every declared attribute, in place where it supports that."""
        for key, name in self._collect_state_keys().items():
            attribute, saved = getattr(self, name), state[key]
            if saved is not None and hasattr(attribute, "load_state_dict"):
                attribute.load_state_dict(saved)
            elif isinstance(attribute, np.random.Generator):
                attribute.bit_generator.state = saved
            elif hasattr(attribute, "set_state"):
                attribute.set_state(saved)
            else:
                setattr(self, name, saved)

    @classmethod
    def _collect_state_keys(cls) -> StateKeys:
        declared = (vars(base).get("STATE_KEYS", {}) for base in reversed(cls.__mro__))
        return {key: name for keys in declared for key, name in keys.items()}


def _get_state(attribute: Any) -> Any:
    if hasattr(attribute, "state_dict"):
        return attribute.state_dict()
    if isinstance(attribute, np.random.Generator):
        return attribute.bit_generator.state
    return attribute.get_state() if hasattr(attribute, "get_state") else attribute
