"""Manual backpropagation against autograd and the unfused Adam of torch."""

import copy

import pytest
import torch
from torch.optim.adam import adam

from safe_agent.models.backprop import ComputeConfig, FlatParameterMLP, TrainableMLP
from safe_agent.models.losses import CROSS_ENTROPY, MAX_LOG_RATE, POISSON, SQUARED_ERROR
from safe_agent.models.networks import EnsembleMLP

UNFUSED_ADAM = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "foreach": False}
UNFUSED_ADAM |= {"fused": False, "amsgrad": False, "maximize": False}
ARCHITECTURES = [([7, 16, 12, 1], "relu"), ([7, 16, 12, 3], "silu"), ([7, 1, 2], "silu")]
DTYPES = [(torch.float32, 1e-5), (torch.bfloat16, 0.06)]


def create_example(sizes, activation):
    generator = torch.Generator().manual_seed(0)
    mlp = EnsembleMLP(3, sizes, activation).initialize(generator)
    inputs = torch.randn(200, sizes[0], generator=generator)
    return mlp, inputs, torch.randn(3, 200, sizes[-1], generator=generator)


def compute_relative_error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize(("sizes", "activation"), ARCHITECTURES)
def test_outputs_and_gradients_match_autograd(sizes, activation, dtype, tolerance):
    mlp, inputs, gradients = create_example(sizes, activation)
    network = TrainableMLP(copy.deepcopy(mlp), ComputeConfig(dtype=dtype))
    outputs = mlp(inputs.requires_grad_())
    references = torch.autograd.grad(outputs, mlp.get_tensors(), gradients, retain_graph=True)
    (input_gradients,) = torch.autograd.grad(outputs[:2], inputs, gradients[:2])

    assert compute_relative_error(network(inputs.detach()), outputs) < tolerance
    sizes = [reference.numel() for reference in references]
    chunks = network.compute_parameter_gradients(gradients).split(sizes)
    for actual, reference in zip(chunks, references, strict=True):
        assert compute_relative_error(actual, reference.flatten()) < 2 * tolerance
    assert compute_relative_error(network(inputs.detach(), member_count=2), outputs[:2]) < tolerance
    actual = network.compute_input_gradients(gradients[:2], column_count=4)
    assert compute_relative_error(actual, input_gradients[:, -4:]) < 2 * tolerance


@pytest.mark.parametrize("loss", [SQUARED_ERROR, CROSS_ENTROPY, POISSON])
def test_loss_gradient_matches_autograd(loss):
    outputs = torch.linspace(-5, MAX_LOG_RATE + 5, 50, dtype=torch.float64, requires_grad=True)
    targets = torch.linspace(1, 0, 50, dtype=torch.float64)
    (expected,) = torch.autograd.grad(loss.compute(outputs, targets), outputs)
    torch.testing.assert_close(loss.compute_gradient(outputs, targets), expected)


def test_updates_match_torch_adam_across_save_and_load():
    mlp, inputs, targets = create_example(*ARCHITECTURES[1])
    network = TrainableMLP(copy.deepcopy(mlp), ComputeConfig())
    # torch.optim.Adam imports Triton, whose LLVM crashes a process that has loaded OSMesa.
    parameters = list(mlp.parameters())
    moments = [[torch.zeros_like(tensor) for tensor in parameters] for _ in range(2)]
    step_counts = [torch.zeros(()) for _ in parameters]
    for step in range(20):
        gradients = torch.autograd.grad(SQUARED_ERROR.compute(mlp(inputs), targets), parameters)
        with torch.no_grad():
            adam(parameters, list(gradients), *moments, [], step_counts, lr=0.01, **UNFUSED_ADAM)
        network.minimize_loss(SQUARED_ERROR, inputs, targets, 0.01)
        if step == 10:
            state = network.state_dict()
            network = TrainableMLP(EnsembleMLP(3, *ARCHITECTURES[1]), ComputeConfig())
            network.load_state_dict(state)
    assert compute_relative_error(network.mlp(inputs), mlp(inputs)) < 1e-4


def test_polyak_update_accumulates_steps_below_bfloat16_resolution():
    mlp, inputs, _ = create_example(*ARCHITECTURES[0])
    compute = ComputeConfig(dtype=torch.bfloat16)
    source = FlatParameterMLP(mlp, compute)
    target = FlatParameterMLP(EnsembleMLP(3, *ARCHITECTURES[0]), compute)
    for _ in range(3000):
        target.polyak_update(source, 0.002)
    assert compute_relative_error(target(inputs), source(inputs)) < 0.03
