"""Weight tying, which makes an MLP equivariant under a mirror map at no cost per sample.

Let the map act on a layer's inputs as A and on its outputs as B. The layer is equivariant if
W = Aᵀ W B and b = b B. On hidden units the map swaps neighbors and changes no sign, so it commutes
with any activation. The conditions together are θ = P θ, for a signed permutation P of the flat
parameters θ. They stay true under Adam if each gradient g is replaced by (g + P g) / 2.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.signed_permutation import SignedPermutation


class TensorMirror:
    """A `SignedPermutation` of the last axis of tensors on `device`."""

    def __init__(self, permutation: SignedPermutation, device: torch.device | None = None) -> None:
        self.permutation = permutation
        self.indices = torch.tensor(permutation.indices, device=device)
        self.signs = torch.tensor(permutation.signs, dtype=torch.float32, device=device)

    def apply(self, values: Tensor) -> Tensor:
        """Return P `values`."""
        return values.index_select(-1, self.indices).mul_(self.signs)

    def project(self, values: Tensor) -> Tensor:
        """Return the nearest symmetric vector, (`values` + P `values`) / 2."""
        return self.apply(values).add_(values).mul_(0.5)

    def copy_tied_values(self, values: Tensor) -> Tensor:
        """Copy the first value of each tied pair to the second. This preserves their variance."""
        is_first = torch.arange(len(self.indices), device=values.device) <= self.indices
        return self.project(torch.where(is_first, values, self.apply(values)))


def build_parameter_permutations(
    shapes: Sequence[torch.Size], inputs: SignedPermutation, outputs: SignedPermutation
) -> list[SignedPermutation]:
    """Return the map of each layer's flattened weight and then bias.

    Args:
        shapes: Each layer's weight shape, [members, inputs, outputs].
        inputs: The map of the network's inputs.
        outputs: The map of its outputs.
    """
    hidden = [_pair_hidden_units(size) for _, _, size in shapes[:-1]]
    members, bias_row = (SignedPermutation.create_diagonal(size) for size in (shapes[0][0], 1))
    return [
        _compute_outer_product(members, _compute_outer_product(rows, layer_outputs))
        for layer_inputs, layer_outputs in itertools.pairwise([inputs, *hidden, outputs])
        for rows in (layer_inputs, bias_row)
    ]


def _pair_hidden_units(size: int) -> SignedPermutation:
    """Swap units 2i and 2i + 1. If `size` is odd, the last unit is invariant."""
    if size < 2:
        raise UserError(f"`symmetry` needs at least 2 units in each hidden layer, got {size}")
    return SignedPermutation(np.minimum(np.arange(size) ^ 1, size - 1), np.ones(size))


def _compute_outer_product(
    rows: SignedPermutation, columns: SignedPermutation
) -> SignedPermutation:
    """Return the map of a flattened matrix, given the maps of its `rows` and `columns`."""
    indices = np.add.outer(rows.indices * columns.size, columns.indices)
    return SignedPermutation(indices.ravel(), np.outer(rows.signs, columns.signs).ravel())
