"""The gradients that each actor update passes to Adam, against autograd of its stated loss."""

import pytest
import torch

from safe_agent.algorithms.ppo import PPOMinibatch
from safe_agent.algorithms.registry import apply_overrides, create_learner
from safe_agent.models.backprop import Adam
from safe_agent.models.distributions import flatten_tensors
from support.helpers import create_env


def create_small_learner(algorithm):
    torch.manual_seed(0)
    settings = apply_overrides(algorithm, {"hidden": [16, 16], "bfloat16": False}, {})
    return create_learner(algorithm, create_env().spec, settings, 0)


@pytest.fixture
def adam_gradients(monkeypatch):
    calls = []
    monkeypatch.setattr(Adam, "step", lambda _, gradients, lr: calls.append(gradients.clone()))
    return calls


def assert_matches_autograd(actual, loss, parameters):
    expected = flatten_tensors(torch.autograd.grad(loss, parameters))
    assert (actual - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("algorithm", ["pdo-td3", "pdo-ddpg", "pdo-sac"])
def test_off_policy_gradients_match_autograd(algorithm, adam_gradients):
    learner = create_small_learner(algorithm)
    states = 3 * torch.randn(200, learner._state_size)
    weights = torch.cat([-torch.rand(len(learner.multipliers)), torch.tensor([1.5])])
    learner._generator.manual_seed(1)
    loss = learner.compute_actor_loss(states, weights)
    learner._generator.manual_seed(1)
    learner._update_actor(states, weights, 0.1)
    assert_matches_autograd(*adam_gradients, loss, learner._actor.mlp.get_tensors())


def test_ppo_gradients_match_autograd(adam_gradients):
    learner = create_small_learner("pdo-ppo")
    actor = learner._actor
    features = torch.randn(500, learner._actor_input_size)
    samples = torch.randn(500, len(actor.log_std))
    log_ratios, advantages = 0.6 * torch.randn(500), torch.randn(500)
    assert ((log_ratios.exp() > 3) & (advantages < 0)).any()
    log_probs = actor.compute_log_probs(actor(features), samples).detach() - log_ratios
    batch = PPOMinibatch(features, samples, log_probs, advantages)
    learner._step_actor(batch, 0.1)
    for actual, parameters in zip(
        adam_gradients, [actor.mean.get_tensors(), [actor.log_std]], strict=True
    ):
        assert_matches_autograd(actual, learner.compute_actor_loss(batch), parameters)
