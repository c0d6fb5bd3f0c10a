"""Densities, divergences and Fisher products against torch's own distributions."""

import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution, kl_divergence

from safe_agent.algorithms.sac import squash_sample
from safe_agent.models.distributions import GaussianActor
from safe_agent.models.networks import EnsembleMLP


@pytest.fixture
def actor():
    torch.manual_seed(0)
    gaussian = GaussianActor(EnsembleMLP(1, [3, 4, 2], "silu"), action_size=2, std=0.5)
    gaussian.set_flat_parameters(torch.randn(len(gaussian.get_flat_parameters())) / 2)
    return gaussian


def create_distribution(flat, states):
    log_std, first, second, first_bias, second_bias = flat.split([2, 12, 8, 4, 2])
    hidden = torch.nn.functional.silu(states @ first.view(3, 4) + first_bias)
    return Normal(hidden @ second.view(4, 2) + second_bias, log_std.exp())


def test_fisher_product_matches_kl_hessian(actor):
    states, start = torch.randn(30, 3), actor.get_flat_parameters()

    def compute_kl(flat):
        return (
            kl_divergence(create_distribution(start, states), create_distribution(flat, states))
            .sum(1)
            .mean()
        )

    hessian, product = (
        torch.autograd.functional.hessian(compute_kl, start),
        actor.create_fisher_product(states),
    )
    actual = torch.stack([product(unit) for unit in torch.eye(len(start))])
    torch.testing.assert_close(actual, hessian, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_log_probs_and_kl_match_torch(actor):
    states, samples, start = torch.randn(30, 3), torch.randn(30, 2), actor.get_flat_parameters()
    means, log_std = actor(states), actor.log_std.clone()
    old_log_probs = actor.compute_log_probs(means, samples)
    actor.set_flat_parameters(start + torch.randn(len(start)) / 10)
    old, new = (
        create_distribution(start, states),
        create_distribution(actor.get_flat_parameters(), states),
    )
    log_ratios = (new.log_prob(samples) - old.log_prob(samples)).sum(1)
    torch.testing.assert_close(
        actor.compute_log_probs(actor(states), samples) - old_log_probs, log_ratios
    )
    expected = kl_divergence(old, new).sum(1).mean()
    torch.testing.assert_close(actor.compute_kl(actor(states), means, log_std), expected)


def test_squashed_log_probs_match_torch():
    torch.manual_seed(0)
    outputs, noise = torch.randn(2, 50, 4, dtype=torch.float64) / 2
    action, log_probs = squash_sample(outputs, noise[:, :2])
    std = (action.atanh() - outputs[:, :2]) / noise[:, :2]
    squashed = TransformedDistribution(Normal(outputs[:, :2], std), [TanhTransform()])
    torch.testing.assert_close(log_probs, squashed.log_prob(action).sum(1))
