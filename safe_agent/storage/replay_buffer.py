"""A ring buffer with one transition per row, so that sampling is a single gather."""

import numpy as np
import torch
from torch import Tensor

from safe_agent.storage.rollout import Transitions
from safe_agent_sim.common.stateful import State

_BLOCK_BYTES = 40_000_000
"""Above 32 MiB, the allocator always returns a freed block to the operating system."""


class ReplayBuffer:
    """The latest `capacity` transitions. `signal_count` is K + 1: each cost, then the reward."""

    def __init__(self, capacity: int, state_size: int, action_size: int, signal_count: int) -> None:
        self._field_sizes = [state_size, action_size, signal_count, signal_count, state_size]
        self._rows = torch.empty(capacity, sum(self._field_sizes))
        self._added_count = 0

    def __len__(self) -> int:
        return min(self._added_count, len(self._rows))

    def add(self, transitions: Transitions) -> None:
        """Append `transitions`, overwriting the oldest rows if the buffer is full."""
        rows = np.concatenate(transitions, axis=1, dtype=np.float32)[-len(self._rows) :]
        indices = (self._added_count + torch.arange(len(rows))) % len(self._rows)
        self._rows[indices] = torch.from_numpy(rows)
        self._added_count += len(rows)

    def sample(self, batch_size: int, generator: torch.Generator) -> list[Tensor]:
        """Return a copy of `batch_size` random rows, split into the fields of `Transitions`."""
        indices = torch.randint(len(self), (batch_size,), generator=generator)
        return list(self._rows.index_select(0, indices).split_with_sizes(self._field_sizes, dim=1))

    def state_dict(self) -> State:
        return {"added": self._added_count, "blocks": self._split_blocks()}

    def load_state_dict(self, state: State) -> None:
        """Pop the blocks from `state` one by one, so that the rows are never in memory twice."""
        self._added_count = state["added"]
        for block in self._split_blocks():
            block[...] = state["blocks"].pop(0)

    def _split_blocks(self) -> list[Tensor]:
        rows_per_block = _BLOCK_BYTES // (4 * sum(self._field_sizes)) + 1
        return list(torch.split(self._rows[: len(self)], rows_per_block))
