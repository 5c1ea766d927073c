"""Every distribution against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import integrate, special, stats

from tropism.core import randomness
from tropism.nn import distributions as d
from tropism.nn.joint import Product
from tropism.spaces.actions import ActionSpace


def samples(distribution, count=20_000):
    noise = randomness.uniform(jax.random.key(0), (count, distribution.noise_size))
    return np.asarray(distribution.sample(noise))


def gaussian(mean, std):
    return d.Gaussian(jnp.array([mean]), jnp.log(jnp.array([std])))


class Squashed(stats.rv_continuous):
    def _cdf(self, x, mean, std):
        return stats.norm.cdf(np.arctanh(x), mean, std)

    def _pdf(self, x, mean, std):
        return stats.norm.pdf(np.arctanh(x), mean, std) / (1 - x**2)


CONTINUOUS = {
    "gaussian": (gaussian, stats.norm, (0.3, 0.5), (0.1, 0.8)),
    "squashed": (
        lambda *given: d.SquashedGaussian(gaussian(*given)),
        Squashed(a=-1, b=1),
        (0.3, 0.5),
        (0.1, 0.8),
    ),
    "beta": (
        lambda a, b: d.Beta(jnp.array([a]), jnp.array([b])),
        lambda a, b: stats.beta(a, b, loc=-1, scale=2),
        (1.0, 6.5),
        (2.0, 3.0),
    ),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name):
    make, make_reference, first, second = CONTINUOUS[name]
    ours, reference, other = make(*first), make_reference(*first), make_reference(*second)
    points = np.array([-0.9, -0.2, 0.0, 0.7])
    np.testing.assert_allclose(ours.log_prob(points[:, None]), reference.logpdf(points), atol=1e-4)
    np.testing.assert_allclose(ours.entropy(), reference.entropy(), atol=1e-4)
    ends = reference.ppf([1e-9, 1 - 1e-9])
    kl = integrate.quad(lambda x: special.rel_entr(reference.pdf(x), other.pdf(x)), *ends)[0]
    np.testing.assert_allclose(ours.kl(make(*second)), kl, atol=1e-4)
    drawn = samples(ours)[:, 0]
    assert stats.kstest(drawn, reference.cdf).pvalue > 1e-3
    assert stats.kstest(drawn, other.cdf).pvalue < 1e-9


def test_modes():
    assert gaussian(0.25, 1.0).mode() == 0.25
    np.testing.assert_allclose(d.SquashedGaussian(gaussian(2.0, 1.0)).mode(), np.tanh(2), rtol=1e-6)
    np.testing.assert_allclose(d.Beta(jnp.array([4.0]), jnp.array([2.0])).mode(), 0.5)
    assert d.Beta(jnp.ones(1), jnp.ones(1)).mode() == 0


def test_densities_stay_finite_at_the_bounds():
    ends = jnp.array([[-1.0], [1.0]])
    assert np.isfinite(d.SquashedGaussian(gaussian(0.0, 1.0)).log_prob(ends)).all()
    assert np.isfinite(d.Beta(jnp.array([3.0]), jnp.ones(1)).log_prob(ends)).all()


def test_masked_categorical():
    legal = jnp.array([[True, False, True, True]])
    ours = d.Categorical(jnp.log(jnp.array([[1.0, 100.0, 2.0, 5.0]])), legal)
    p = np.array([1, 0, 2, 5]) / 8
    np.testing.assert_allclose(np.exp(ours.log_prob(jnp.arange(4.0)[:, None])), p, atol=1e-6)
    np.testing.assert_allclose(ours.entropy(), stats.entropy(p), rtol=1e-5)
    uniform = d.Categorical(jnp.zeros((1, 4)), legal)
    np.testing.assert_allclose(ours.kl(uniform), stats.entropy(p, [1, 0, 1, 1]), rtol=1e-5)
    counts = np.bincount(samples(ours)[:, 0].astype(int))
    assert counts[1] == 0
    assert stats.chisquare(counts[p > 0], counts.sum() * p[p > 0]).pvalue > 1e-3
    assert ours.mode() == 3


def test_diverged_logits_still_choose_a_legal_option():
    ours = d.Categorical(jnp.array([[0.0, -1e20]]), jnp.array([[False, True]]))
    assert ours.mode() == 1
    assert samples(ours, 50).all()


@pytest.mark.parametrize("count", [1, 700])
def test_many_options_keep_finite_gradients(count):
    legal = (jnp.arange(1400) < count)[None]

    def loss(logits):
        ours = d.Categorical(logits, legal)
        return ours.entropy() + ours.log_prob(jnp.zeros(1)) + ours.kl(d.Categorical(-logits, legal))

    value, gradient = jax.value_and_grad(loss)(jax.random.normal(jax.random.key(0), (1, 1400)))
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()
    assert not gradient[0, count:].any()


def test_masked_bernoulli():
    legal = jnp.array([True, True, False])
    ours = d.Bernoulli(special.logit(np.array([0.2, 0.9, 0.9])), legal)
    np.testing.assert_allclose(np.exp(ours.log_prob(jnp.array([1.0, 0.0, 0.0]))), 0.02, rtol=1e-5)
    entropy = stats.bernoulli([0.2, 0.9]).entropy().sum()
    np.testing.assert_allclose(ours.entropy(), entropy, rtol=1e-5)
    even = d.Bernoulli(jnp.zeros(3), legal)
    np.testing.assert_allclose(ours.kl(even), 2 * np.log(2) - entropy, rtol=1e-5)
    np.testing.assert_allclose(samples(ours).mean(0), [0.2, 0.9, 0], atol=0.01)
    assert ours.mode().tolist() == [0, 1, 0]
    assert np.isfinite(jax.grad(lambda x: d.Bernoulli(x, legal).entropy())(jnp.zeros(3))).all()


def test_a_product_adds_its_parts_and_gives_each_its_own_noise():
    a, b = gaussian(0.0, 1.0), gaussian(1.0, 2.0)
    actions = ActionSpace(spaces.Tuple([spaces.Box(-1, 1, (1,))] * 2))
    product = Product((a, b), actions)
    expected = stats.norm(0, 1).logpdf(0.5) + stats.norm(1, 2).logpdf(-1)
    np.testing.assert_allclose(product.log_prob(jnp.array([0.5, -1.0])), expected, rtol=1e-6)
    np.testing.assert_allclose(product.entropy(), a.entropy() + b.entropy())
    np.testing.assert_allclose(product.kl(Product((b, a), actions)), a.kl(b) + b.kl(a))
    assert abs(np.corrcoef(samples(product).T)[0, 1]) < 0.03
