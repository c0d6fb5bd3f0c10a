"""A torch module whose checkpoint keys are independent of its attribute names."""

from typing import Any, ClassVar

from torch import nn

from safe_agent_sim.common.stateful import State, StateKeys


class StoredModule(nn.Module):
    """`STATE_KEYS` maps stored keys to the buffers and submodules that have another name."""

    STATE_KEYS: ClassVar[StateKeys] = {}

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(_use_stored_keys)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_use_attribute_names)  # type: ignore[no-untyped-call]


def _use_stored_keys(module: StoredModule, state: State, prefix: str, *_: Any) -> None:
    _rename_keys(state, prefix, {name: key for key, name in module.STATE_KEYS.items()})


def _use_attribute_names(module: StoredModule, state: State, prefix: str, *_: Any) -> None:
    _rename_keys(state, prefix, module.STATE_KEYS)


def _rename_keys(state: State, prefix: str, new_names: dict[str, str]) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        name, dot, suffix = key.removeprefix(prefix).partition(".")
        state[prefix + new_names.get(name, name) + dot + suffix] = state.pop(key)
