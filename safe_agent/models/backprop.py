"""Manual backpropagation for an `EnsembleMLP`, because autograd's overhead dominates small layers.

benchmarks/gradients.py measures the difference. Every update states its loss as a differentiable
function, and the tests compare the manual gradients with autograd's gradients of that function.
"""

from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import chain
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.optim.adam import adam

from safe_agent.models.losses import Loss
from safe_agent.models.networks import EnsembleMLP, Layers, apply_layers
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.signed_permutation import SignedPermutation
from safe_agent_sim.common.stateful import State, Stateful

_ADAM_CONSTANTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}


def create_update_thread() -> Executor:
    """Return a one-thread executor for gradient updates."""
    # Adam's moments for a dead unit decay into denormals, which are many times slower.
    return ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=(True,))


class ComputeConfig(NamedTuple):
    """The device of a network, and the dtype of its hidden layers' matrix products."""

    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float32

    @classmethod
    def select_fastest(cls, device: str = "cpu", allow_bfloat16: bool = True) -> Self:
        """Select bfloat16 on a CPU with native support: it is 4× faster there, and else slower.

        Raises:
            UserError: If `device` does not exist.
        """
        if device != "cpu" and (torch.device(device).index or 0) >= torch.cuda.device_count():
            raise UserError(
                f"device: {device} is not available; torch {torch.__version__} detects "
                f"{torch.cuda.device_count()} CUDA devices"
            )
        is_native = device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
        dtype = torch.bfloat16 if allow_bfloat16 and is_native else torch.float32
        return cls(torch.device(device), dtype)


class Adam(Stateful):
    """torch's fused Adam for one tensor. `torch.optim.Adam` takes longer than the kernel."""

    STATE_KEYS: ClassVar = {"steps": "_step_count", "means": "_exp_avg", "squares": "_exp_avg_sq"}

    def __init__(self, parameters: Tensor) -> None:
        self._parameters = parameters.detach()
        self._step_count = parameters.new_zeros(())
        self._exp_avg, self._exp_avg_sq = torch.zeros_like(parameters), torch.zeros_like(parameters)

    def load_state_dict(self, state: State) -> None:
        for key, tensor in self.state_dict().items():
            tensor.copy_(state[key])

    def step(self, gradients: Tensor, lr: float) -> None:
        """Update the parameters in place."""
        tensors = [self._parameters], [gradients], [self._exp_avg], [self._exp_avg_sq]
        options: State = {"fused": True, "amsgrad": False, "maximize": False, **_ADAM_CONSTANTS}
        adam(*tensors, [], [self._step_count], lr=lr, **options)


class FlatParameterMLP(Stateful):
    """An `EnsembleMLP` with its parameters in one tensor, and a copy in the compute dtype.

    The output layer stays in float32, because bfloat16 cannot resolve a critic's value differences.
    """

    STATE_KEYS: ClassVar = {"stack": "mlp"}

    def __init__(self, mlp: EnsembleMLP, compute: ComputeConfig) -> None:
        self.mlp, self.dtype = mlp.to(compute.device), compute.dtype
        self._parameters = torch.cat([tensor.detach().flatten() for tensor in mlp.get_tensors()])
        layers = self._split_layers(self._parameters)
        for tensor, view in zip(mlp.get_tensors(), chain(*layers), strict=True):
            tensor.data = view
        self._cast_parameters = self._parameters.to(self.dtype)
        self._cast_layers = self._split_layers(self._cast_parameters)
        self._forward_layers = [*self._cast_layers[:-1], layers[-1]]
        self._layer_inputs: list[Tensor] = []
        self._pre_activations: list[Tensor] = []

    def __call__(self, inputs: Tensor, member_count: int | None = None) -> Tensor:
        """Map `inputs` [batch, inputs] to [members, batch, outputs], and record the activations.

        With `member_count`, only that many leading members run.
        """
        layers = self._forward_layers
        if member_count is not None:
            layers = [(weight[:member_count], bias[:member_count]) for weight, bias in layers]
        self._layer_inputs, self._pre_activations = [], []
        inputs = inputs.to(self.dtype).expand(layers[0][0].shape[0], -1, -1)
        return apply_layers(inputs, layers, self._record_affine, self.mlp.activate)

    def _record_affine(self, bias: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
        if len(self._layer_inputs) < len(self._forward_layers) - 1:
            self._layer_inputs.append(inputs)
            self._pre_activations.append(torch.baddbmm(bias, inputs, weight))
            return self._pre_activations[-1]
        self._layer_inputs.append(inputs := inputs.float())
        # With few outputs, the transposed product is several times faster.
        return torch.baddbmm(bias.mT, weight.mT, inputs.mT).mT

    def copy_weights_from(self, source: EnsembleMLP) -> None:
        """See `EnsembleMLP.copy_weights_from`."""
        self.mlp.copy_weights_from(source)
        self._update_cast_parameters()

    def tie_weights(
        self, inputs: SignedPermutation, outputs: SignedPermutation | None = None
    ) -> None:
        """See `EnsembleMLP.tie_weights`."""
        self.mlp.tie_weights(inputs, outputs)
        self._update_cast_parameters()

    def transform_outputs(self, scales: Tensor, shifts: Tensor) -> None:
        """Change the output layer so that y becomes scales · y + shifts, [members, outputs]."""
        weight, bias = self._forward_layers[-1]
        weight.mul_(scales.to(weight).view_as(bias))
        bias.mul_(scales.to(bias).view_as(bias)).add_(shifts.to(bias).view_as(bias))
        self._update_cast_parameters()

    def polyak_update(self, source: "FlatParameterMLP", rate: float) -> None:
        """Set θ ← θ + rate · (θ_source − θ)."""
        self._parameters.lerp_(source._parameters, rate)
        self._update_cast_parameters()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._update_cast_parameters()

    def compute_input_gradients(self, output_gradients: Tensor, column_count: int) -> Tensor:
        """Backpropagate the latest call to its last `column_count` inputs: [batch, columns]."""
        weight = self._cast_layers[0][0][: len(output_gradients), -column_count:]
        return torch.bmm(self._backpropagate(output_gradients)[0], weight.mT).float().sum(dim=0)

    def _backpropagate(self, output_gradients: Tensor) -> list[Tensor]:
        """Return the gradients with respect to each hidden layer's pre-activations."""
        gradient, gradients = output_gradients.to(self.dtype), []
        for (weight, _), x in zip(
            self._cast_layers[:0:-1], self._pre_activations[::-1], strict=True
        ):
            weight = weight[: gradient.shape[0]].mT
            gradient = gradient * weight if weight.shape[1] == 1 else torch.bmm(gradient, weight)
            if self.mlp.activation == "relu":
                gradient.mul_(x.sign())  # ReLU overwrote x, so its sign is 0 or 1.
            else:
                sigmoid = x.sigmoid()  # silu′(x) = σ · (1 + x − x σ)
                gradient.mul_(sigmoid)
                gradient.addcmul_(gradient, torch.addcmul(x, x, sigmoid, value=-1, out=sigmoid))
            gradients.append(gradient)
        return gradients[::-1]

    def _update_cast_parameters(self) -> None:
        if self._cast_parameters is not self._parameters:
            self._cast_parameters.copy_(self._parameters)

    def _split_layers(self, flat: Tensor) -> Layers:
        """Return views of `flat` with the shapes of the layers."""
        tensors = self.mlp.get_tensors()
        chunks = flat.split_with_sizes([tensor.numel() for tensor in tensors])
        views = [chunk.view(tensor.shape) for chunk, tensor in zip(chunks, tensors, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))


class TrainableMLP(FlatParameterMLP):
    """A `FlatParameterMLP` with gradient buffers and an Adam optimizer."""

    STATE_KEYS: ClassVar = {"adam": "_optimizer"}

    def __init__(self, mlp: EnsembleMLP, compute: ComputeConfig) -> None:
        super().__init__(mlp, compute)
        self._optimizer = Adam(self._parameters)
        self._gradients = torch.zeros_like(self._parameters)
        self._cast_gradients = self._gradients.to(self.dtype)
        self._hidden_layer_gradients = self._split_layers(self._cast_gradients)[:-1]
        self._output_layer_gradients = self._split_layers(self._gradients)[-1]

    def minimize_loss(self, loss: Loss, inputs: Tensor, targets: Tensor, lr: float) -> Tensor:
        """Take one Adam step on `loss`, and return its gradient with respect to the outputs.

        `inputs` is [batch, inputs], and `targets` and the result are [members, batch, outputs].
        """
        output_gradients = loss.compute_gradient(self(inputs), targets)
        self.apply_gradients(output_gradients, lr)
        return output_gradients

    def apply_gradients(self, output_gradients: Tensor, lr: float) -> None:
        """Take one Adam step, given the gradients with respect to the latest call's outputs."""
        gradients, mirror = self.compute_parameter_gradients(output_gradients), self.mlp.mirror
        self._optimizer.step(mirror.project(gradients) if mirror else gradients, lr)
        self._update_cast_parameters()

    def compute_parameter_gradients(self, output_gradients: Tensor) -> Tensor:
        """Backpropagate the latest call. The result is flat, in the order of `mlp.get_tensors`."""
        for inputs, gradient, (weight_gradient, bias_gradient) in zip(
            self._layer_inputs[:-1],
            self._backpropagate(output_gradients),
            self._hidden_layer_gradients,
            strict=True,
        ):
            torch.bmm(inputs.mT, gradient, out=weight_gradient)
            torch.sum(gradient, dim=1, keepdim=True, out=bias_gradient)
        self._gradients.copy_(self._cast_gradients)
        weight_gradient, bias_gradient = self._output_layer_gradients
        weight_gradient.copy_(torch.bmm(output_gradients.mT, self._layer_inputs[-1]).mT)
        torch.sum(output_gradients, dim=1, keepdim=True, out=bias_gradient)
        return self._gradients
