import numpy as np
import pytest
import torch

from safe_agent.models.distributions import GaussianActor
from safe_agent.models.networks import EnsembleMLP
from safe_agent.models.normalizer import Normalizer
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.signed_permutation import SignedPermutation
from safe_agent_sim.tasks.env_factory import load_env_factory
from support.mirrored_robot import mirror_observations, write_task

MIRROR = SignedPermutation(np.array([1, 0, 2, 3]), np.array([-1.0, -1, -1, 1]))


def create_mlp(hidden_sizes):
    return EnsembleMLP(1, [4, *hidden_sizes, 4], "silu").initialize(torch.Generator())


def test_tying_preserves_the_initial_variance():
    mlp = create_mlp([64, 64])
    mlp.tie_weights(MIRROR, MIRROR)
    assert float(mlp.weights[1].detach().var()) == pytest.approx(1 / (3 * 64), rel=0.06)


def test_single_hidden_unit_is_rejected():
    with pytest.raises(UserError, match="at least 2 units"):
        create_mlp([1]).tie_weights(MIRROR, MIRROR)


def test_fisher_product_is_the_hessian_of_the_kl_divergence_among_tied_actors():
    torch.manual_seed(0)
    actor, observations = GaussianActor(create_mlp([5]), 4, 0.3), torch.randn(20, 4) + 1
    actor.tie_weights(MIRROR, MIRROR)
    start, means = actor.get_flat_parameters(), actor(observations).detach()
    log_std, step = actor.log_std.detach().clone(), 0.003 * torch.randn(len(start))
    product = actor.create_fisher_product(observations)(actor.project_parameters(step))
    actor.set_flat_parameters(start + step)
    kl = actor.compute_kl(actor(observations), means, log_std)
    assert float(step @ product) / 2 == pytest.approx(float(kl.detach()), rel=0.02)


@pytest.mark.parametrize("tail_features", [True, False])
def test_normalizer_equals_one_that_also_observed_the_mirror_images(tmp_path, tail_features):
    env_factory, rng = load_env_factory(write_task(tmp_path)), np.random.default_rng(0)
    tied, expected = (Normalizer(env_factory.spec, tail_features) for _ in range(2))
    feature_map = tied.tie_statistics(env_factory.find_symmetry().state)
    for _ in range(3):
        batch = rng.gamma(2, rng.uniform(0.5, 2, 30), (200, 30)).astype(np.float32)
        pair = torch.from_numpy(np.stack([batch, mirror_observations(batch)]))
        features, mirrored_features = tied(pair).numpy()
        np.testing.assert_allclose(feature_map.apply(features), mirrored_features, atol=1e-4)
        tied.update(pair[0])
        expected.update(pair.flatten(end_dim=1))
    for name in ("offset", "scale", "minimum", "maximum"):
        np.testing.assert_allclose(getattr(tied, name), getattr(expected, name), 1e-4, 1e-5)
