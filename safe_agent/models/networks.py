"""Multilayer perceptrons, and the deterministic policy that is evaluated, saved and exported."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from safe_agent.common.config import Activation, Settings
from safe_agent.models.normalizer import Normalizer
from safe_agent.models.stored_module import StoredModule
from safe_agent.models.weight_tying import TensorMirror, build_parameter_permutations
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.signed_permutation import SignedPermutation

Layers = Sequence[tuple[Tensor, Tensor]]
"""Each layer's weight [members, inputs, outputs] and bias [members, 1, outputs]."""
_TYING_TOLERANCE = 1e-3
"""Far above the rounding error that training accumulates between tied parameters."""


def apply_layers[T](
    values: T, layers: Layers, affine: Callable[[Tensor, T, Tensor], T], activate: Callable[[T], T]
) -> T:
    """Run an MLP's forward pass, for autograd, manual backpropagation and ONNX export alike.

    Args:
        values: The inputs, as a tensor or as the name of a graph node.
        layers: The weights and biases.
        affine: Maps (bias, values, weight) to bias + values @ weight, like `torch.baddbmm`.
        activate: The activation of the hidden layers.
    """
    *hidden_layers, (output_weight, output_bias) = layers
    for weight, bias in hidden_layers:
        values = activate(affine(bias, values, weight))
    return affine(output_bias, values, output_weight)


class EnsembleMLP(nn.Module):
    """`member_count` MLPs with the same layer `sizes`, run in one batched product per layer."""

    def __init__(self, member_count: int, sizes: Sequence[int], activation: Activation) -> None:
        super().__init__()
        shapes = list(itertools.pairwise(sizes))
        self.activation = activation
        self.weights = nn.ParameterList(torch.zeros(member_count, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(member_count, 1, size) for _, size in shapes)
        # Iterating over a ParameterList takes longer than evaluating a small layer.
        self._layers = list(zip(self.weights, self.biases, strict=True))
        self.mirror: TensorMirror | None = None
        """With tied weights, the map of the flat parameters, in the order of `get_tensors`."""

    @torch.no_grad()
    def initialize(self, generator: torch.Generator) -> Self:
        """Sample the parameters from U(±1/√fan_in), and scale the output layer by 0.1."""
        for weight, bias in self._layers:
            bound = weight.shape[1] ** -0.5
            weight.uniform_(-bound, bound, generator=generator)
            bias.uniform_(-bound, bound, generator=generator)
        for tensor in self._layers[-1]:
            tensor.mul_(0.1)
        return self

    @torch.no_grad()
    def tie_weights(
        self, inputs: SignedPermutation, outputs: SignedPermutation | None = None
    ) -> list[SignedPermutation]:
        """Make the network equivariant: f(`inputs` x) = `outputs` f(x). Call it before training.

        Without `outputs` the network becomes invariant. Returns the map of each of `get_tensors`.
        """
        shapes, device = [weight.shape for weight, _ in self._layers], self._layers[0][0].device
        outputs = outputs or SignedPermutation.create_diagonal(shapes[-1][-1])
        permutations = build_parameter_permutations(shapes, inputs, outputs)
        for tensor, permutation in zip(self.get_tensors(), permutations, strict=True):
            tied = TensorMirror(permutation, device).copy_tied_values(tensor.flatten())
            tensor.copy_(tied.view_as(tensor))
        self.mirror = TensorMirror(SignedPermutation.concatenate(permutations), device)
        return permutations

    @torch.no_grad()
    def copy_weights_from(self, source: "EnsembleMLP") -> None:
        """Copy the parameters of `source`. If output sizes differ, copy the leading outputs.

        Raises:
            UserError: This network has tied weights, and those of `source` are not tied alike.
        """
        for tensor, source_tensor in zip(self.get_tensors(), source.get_tensors(), strict=True):
            width = min(tensor.shape[-1], source_tensor.shape[-1])
            tensor[..., :width].copy_(source_tensor[..., :width])
        if self.mirror:
            flat = torch.cat([tensor.flatten() for tensor in self.get_tensors()])
            if (self.mirror.apply(flat) - flat).abs().max() > _TYING_TOLERANCE:
                raise UserError(
                    "its actor was not trained with this task's symmetry, and tying its weights "
                    "would destroy its behavior; use --set symmetry=false"
                )

    def require_finite(self, name: str) -> None:
        """Raise FloatingPointError for the network `name` if a parameter is NaN or infinite."""
        if not all(tensor.isfinite().all() for tensor in self.get_tensors()):
            raise FloatingPointError(f"the weights of the {name} are not finite")

    def get_tensors(self) -> list[Tensor]:
        """Return the parameters in layer order, each weight before its bias."""
        return [tensor for layer in self._layers for tensor in layer]

    def get_layers(self, members: slice | None = None) -> Layers:
        """Return the layers' parameters, or detached views of them for a slice of `members`."""
        if members is None:
            return self._layers
        return [(weight.detach()[members], bias.detach()[members]) for weight, bias in self._layers]

    def forward(self, inputs: Tensor, members: slice | None = None) -> Tensor:
        """Map `inputs` [batch, inputs] to [members, batch, outputs]."""
        layers = self.get_layers(members)
        inputs = inputs.expand(len(layers[0][0]), -1, -1)
        return apply_layers(inputs, layers, torch.baddbmm, self.activate)

    def activate(self, values: Tensor) -> Tensor:
        """Apply the activation. ReLU overwrites `values`."""
        return values.relu_() if self.activation == "relu" else nn.functional.silu(values)


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch to one thread: more slow down small networks, and compete with the physics."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class Policy(StoredModule):
    """A deterministic actor with its observation normalizer.

    The actor outputs a *unit action* in [−1, 1], and the command is `center + half_range · unit`.
    The center of an anchored actuator is a measured position.
    """

    STATE_KEYS: ClassVar = {"normaliser": "normalizer", "centre": "center"}

    center: Tensor
    half_range: Tensor

    def __init__(self, spec: Spec, settings: Settings) -> None:
        super().__init__()
        self.normalizer = Normalizer(spec, settings.tail_features)
        self.input_size, actuators = self.normalizer.input_size, spec.actuators
        sizes = [self.input_size, *settings.hidden_sizes, len(actuators)]
        self.actor = EnsembleMLP(1, sizes, settings.activation)
        low, high = torch.tensor([(actuator.low, actuator.high) for actuator in actuators]).T
        reach = torch.tensor([actuator.reach or 0.0 for actuator in actuators])
        self.register_buffer("center", torch.where(reach > 0, 0, (high + low) / 2))
        self.register_buffer("half_range", torch.where(reach > 0, reach, (high - low) / 2))
        self.anchor_indices = torch.tensor([actuator.anchor or 0 for actuator in actuators])
        self.anchored_mask = (reach > 0).float() if reach.any() else None
        self._bounds = low, high
        self.requires_grad_(False)

    def copy_weights_from(self, normalizer: Normalizer, actor: EnsembleMLP) -> Self:
        """Copy the statistics of `normalizer` and the parameters of `actor`."""
        self.normalizer.load_state_dict(normalizer.state_dict())
        self.actor.copy_weights_from(actor)
        return self

    def compute_unit_actions(self, features: Tensor) -> Tensor:
        """Map normalized observations [batch, features] to unit actions [batch, actuators]."""
        return self.actor.forward(features[:, : self.input_size])[0].tanh_()

    def compute_commands(self, unit_actions: Tensor, observations: Floats) -> Floats:
        """Convert `unit_actions` to actuator units. Raw `observations` give anchor positions."""
        commands = torch.addcmul(self.center, self.half_range, unit_actions)
        if self.anchored_mask is not None:
            positions = torch.from_numpy(observations)[:, self.anchor_indices]
            commands.addcmul_(self.anchored_mask, positions).clamp_(*self._bounds)
        return commands.numpy()

    def act(self, observations: Floats) -> Floats:
        """Map raw `observations` [batch, size] to commands [batch, actuators]."""
        features = self.normalizer(torch.from_numpy(observations))
        return self.compute_commands(self.compute_unit_actions(features), observations)
