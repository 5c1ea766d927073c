"""A tree's arithmetic, against a walk from node to node."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import expit, softmax

import tropism
from tropism.nn.heads import ProductHead
from tropism.nn.tree import BETA, LEAF_GAIN, Tree, children
from tropism.spaces.actions import ActionSpace

KEY = jax.random.key(0)


def random_tree(depth, inputs=3, outputs=2, linear=False, most=None):
    random = np.random.default_rng(depth)
    tree = Tree.initial(inputs, outputs, depth, linear, most, KEY)
    names = ["weight", "bias", "leaf_bias", *["leaf_weight"] * linear]
    drawn = {name: random.normal(0, 0.2, getattr(tree, name).shape) for name in names}
    return tree.replace(**{name: x.astype("f") for name, x in drawn.items()})


def walk(tree, x):
    """Each leaf's probability, and the leaf that the likelier answers lead to."""
    gates, found = len(tree.bias), np.zeros(len(tree.bias) + 1)
    yes = expit(BETA * (x @ tree.weight + tree.bias))
    for answers in itertools.product([0, 1], repeat=tree.depth):
        node, chance, likelier = 0, 1.0, True
        for answer in answers:
            branch = yes[node] if answer else 1 - yes[node]
            node, chance, likelier = (
                children(node)[answer],
                chance * branch,
                likelier & (branch > 0.5),
            )
        found[node - gates] += chance
        if likelier:
            best = node - gates
    return found, best


@pytest.mark.parametrize(("depth", "linear"), [(1, False), (4, False), (3, True)])
def test_levels_agree_with_a_walk(depth, linear):
    tree = random_tree(depth, linear=linear)
    xs = np.random.default_rng(0).normal(size=(8, 3)).astype("f")
    computed = jax.jit(lambda x: (tree.reach_by_level(x)[-1], tree.leaf_one_hot(x), tree(x)))(xs)
    for x, chances, reached, outputs in zip(xs, *computed, strict=True):
        expected, best = walk(tree, x)
        np.testing.assert_allclose(chances, expected, atol=1e-6)
        assert np.flatnonzero(reached).tolist() == [best]
        leaf = tree.leaf_bias[best] + (x @ tree.leaf_weight[:, best] if linear else 0)
        np.testing.assert_allclose(outputs, LEAF_GAIN * leaf, atol=1e-5)


def test_a_gate_by_literal_values():
    tree = random_tree(1, inputs=2).replace(
        weight=np.float32([[0.1], [-0.2]]), bias=np.float32([0.05])
    )
    chances = tree.reach_by_level(jnp.array([1.0, 0.25]))[-1]  # sigmoid(10 * 0.1)
    np.testing.assert_allclose(chances, [0.2689414, 0.7310586], rtol=1e-6)


def test_leaves_are_capped():
    tree = random_tree(4, most=5)
    xs = np.random.default_rng(0).normal(0, 9, (4000, 3)).astype("f")
    assert np.count_nonzero(tree.reach_by_level(xs)[-1].sum(0)) == 5


def test_the_mixture_samples_as_it_says_and_never_a_masked_action():
    tree, x = random_tree(2, outputs=3), np.float32([0.3, -0.2, 0.1])
    head = ProductHead(3, ActionSpace(spaces.Discrete(3)), "gaussian", 1.0, KEY)
    head = jax.tree.map(lambda _: tree, head, is_leaf=lambda node: node is head.output)
    chances, best = walk(tree, x)
    by_leaf = softmax(LEAF_GAIN * tree.leaf_bias[:, [0, 2]], -1)
    expected = np.insert(chances @ by_leaf, 1, 0)

    policy = head(np.tile(x, (20_000, 1)), np.tile([True, False, True], (20_000, 1)))
    noise = np.random.default_rng(0).uniform(1e-7, 1, (20_000, policy.noise_size)).astype("f")
    drawn = np.asarray(policy.sample(noise))
    counts = np.bincount(drawn[:, 0].astype(int))
    assert counts[1] == 0
    np.testing.assert_allclose(counts / 20_000, expected, atol=0.012)
    np.testing.assert_allclose(
        np.exp(policy.log_prob(drawn)), expected[drawn[:, 0].astype(int)], 1e-5
    )
    assert policy.mode()[0, 0] == 2 * by_leaf[best].argmax()
    assert policy.entropy()[0] == pytest.approx(-chances @ (by_leaf * np.log(by_leaf)).sum(1), 1e-5)
    assert policy.kl(policy)[0] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"depth": 13}, "depth"),
        ({"depth": 0}, "depth"),
        ({"depth": 2, "recurrent": "gru"}, "cannot be recurrent"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(tropism.TropismError, match=message):
        tropism.SoftTree(**settings)
