"""An action of many leaves is computed in groups, and must equal its leaves computed alone."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from gymnasium import spaces

import tropism
from tests.support import SMALL, Scripted, assert_same_exported, scrambled
from tropism.algorithms.sac import expected_value
from tropism.backends import numpy_backend
from tropism.backends.tracing import trace
from tropism.core.pytrees import consecutive
from tropism.imitation.cloning import cloning_loss
from tropism.nn.heads import ProductHead, UniformHead
from tropism.nn.q_head import ActionBranches, QHead
from tropism.spaces import groups
from tropism.spaces.actions import ActionSpace
from tropism.spaces.groups import groups_of

KEY = jax.random.key(0)
LEAVES = [
    spaces.Discrete(3, start=-1),
    spaces.Box(-1, 3, (2,)),
    spaces.MultiBinary(2),
    spaces.MultiDiscrete([[2], [4]]),
    spaces.Discrete(40),
    spaces.Box(0, 1, ()),
    spaces.MultiDiscrete([2] * 6),
    spaces.MultiBinary((1, 3)),
    spaces.Box(-2, 2, (3, 1)),
    spaces.Discrete(1),
]
MANY = ActionSpace(spaces.Tuple(LEAVES))
ALONE = [ActionSpace(leaf) for leaf in LEAVES]


def computed(function, *arrays):
    """It runs as a small policy does, in NumPy, so nothing is compiled."""
    leaves = numpy_backend.Program(trace(function, *arrays), 0).bind([])(*arrays)
    return jax.tree.structure(jax.eval_shape(function, *arrays)).unflatten(leaves)


def draw(width, seed=0):
    return np.random.default_rng(seed).uniform(0.01, 0.99, (16, width)).astype("f")


def some_mask():
    mask = draw(MANY.mask_size, 1) > 0.4
    counts = [n for x in MANY.leaves for n in np.ravel(getattr(x, "counts", x.mask_size)) if n]
    mask[:, np.cumsum(counts) - 1] = True
    return mask


def hundred(count=100):
    kinds = [spaces.Discrete(3), spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2), spaces.Discrete(5)]
    return ActionSpace(spaces.Dict({f"part{i}": kinds[i % 4] for i in range(count)}))


def test_like_leaves_are_grouped_unless_padding_would_swell_them():
    assert [group.leaf_indices for group in groups_of(MANY)] == [
        (0, 3, 4),
        (1, 5, 8),
        (2, 7),
        (6, 9),
    ]
    assert len(groups_of(hundred())) == 3
    assert len(groups_of(hundred(8))) == 8
    growing = ActionSpace(spaces.Tuple([spaces.Discrete(n) for n in range(2, 102)]))
    assert len(groups_of(growing)) == 1
    uneven = ActionSpace(spaces.Tuple([spaces.Discrete(10**5), *[spaces.Discrete(2)] * 100]))
    assert sum(x.leaf.size * x.leaf.counts.max() for x in groups_of(uneven)) < 5 * 10**5


@pytest.mark.parametrize(
    ("family", "std"), [("gaussian", 0.5), ("squashed", None), ("beta", None), ("uniform", None)]
)
def test_a_grouped_distribution_is_its_leaves_side_by_side(family, std):
    def given(actions, outputs, mask):
        if family == "uniform":
            return UniformHead(actions, bins=5)(outputs, mask)
        return ProductHead(1, actions, family, std, KEY).from_outputs(outputs, mask)

    def facts(policy, other, noise):
        action = policy.sample(noise)
        sums = [] if family == "beta" else [policy.log_prob(action), policy.kl(other)]
        return [action, policy.mode()], sums

    def compare(outputs, others, mask, noise):
        whole, other = given(MANY, outputs, mask), given(MANY, others, mask)
        pieces = list(zip(ALONE, consecutive(widths), MANY.mask_slices, strict=True))
        alone, beside = (
            [given(actions, x[:, i], mask[:, j]) for actions, i, j in pieces]
            for x in (outputs, others)
        )
        noises = [noise[:, piece] for piece in consecutive(x.noise_size for x in alone)]
        assert whole.noise_size == sum(x.noise_size for x in alone)
        found = facts(whole, other, noise[:, : whole.noise_size])
        parts = [jax.tree.leaves(x) for x in (whole.parts, alone)]
        return found, list(map(facts, alone, beside, noises)), parts

    widths = [leaf.mask_size or leaf.size * (1 if std else 2) for leaf in MANY.leaves]
    outputs = [2 * draw(sum(widths), seed) - 1 for seed in (2, 3)]
    (vectors, sums), each, parts = computed(compare, *outputs, some_mask(), draw(300))
    for i, vector in enumerate(vectors):
        np.testing.assert_allclose(vector, np.hstack([x[0][i] for x in each]), atol=1e-6)
    assert (vectors[0] != vectors[1]).any()
    for i, total in enumerate(sums):
        np.testing.assert_allclose(total, sum(x[1][i] for x in each), atol=1e-4)
    for ours, theirs in zip(*parts, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_grouped_options_keep_each_leafs_values_and_best_choice():
    options, mask = ActionBranches(MANY, bins=3), some_mask()
    head, outputs = QHead(1, options, True, KEY), draw(1 + options.width)

    def facts(x, mask):
        tables = head.values_from_outputs(x)[1]
        return options.by_name(tables), options.best(tables, mask)

    tables, best = computed(facts, outputs, mask)
    pieces = options.slices
    for place, (leaf, piece) in enumerate(zip(MANY.leaves, pieces, strict=True)):
        own, chosen = outputs[:, 1:][:, piece], best[:, MANY.slices[place]]
        if place == 3:  # Its elements have 2 and 4 options, and the first row is padded with zeros.
            own = np.insert(own, [2, 2], 0, 1)
        own = own.reshape(16, leaf.size, -1)
        np.testing.assert_allclose(tables[leaf.name], own - own.mean(-1)[..., None], atol=1e-6)
        if isinstance(leaf.space, spaces.Discrete):
            legal = mask[:, MANY.mask_slices[place]]
            np.testing.assert_array_equal(chosen[:, 0], np.where(legal, own[:, 0], -1).argmax(-1))
        elif isinstance(leaf.space, spaces.Box):
            np.testing.assert_array_equal(chosen, own.argmax(-1) - 1)


def test_sac_and_cloning_give_the_same_with_and_without_groups(monkeypatch):
    head, options = ProductHead(1, MANY, "squashed", None, KEY), ActionBranches(MANY)
    shown = np.zeros((1, MANY.size), np.float32)
    shown[:, MANY.slices[1]] = -1, 1

    def losses(outputs, values, mask, noise):
        policy = head.from_outputs(outputs, mask)
        critic = SimpleNamespace(branches=lambda *_: [(0.0, options.tables(values))])
        action = policy.sample(noise).at[:, MANY.slices[1]].set(shown[:, MANY.slices[1]])
        cloned = cloning_loss(head, shown, exploration=0.1)(outputs, (action, mask))
        total = options.total(options.tables(values), action)
        return expected_value(critic, None, policy, noise), cloned, total

    noise = draw(81, 3)
    arrays = 4 * draw(len(head.output.bias)) - 2, draw(options.width, 2), some_mask(), noise
    grouped = jax.jit(lambda *x: losses(*x))(*arrays)
    with monkeypatch.context() as patched:
        patched.setattr(groups, "_FEW", len(LEAVES))
        groups_of.cache_clear()
        alone = jax.jit(lambda *x: losses(*x))(*arrays)
    groups_of.cache_clear()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), grouped, alone)


def test_the_work_to_compile_does_not_grow_with_the_leaves():
    def operations(actions):
        def act(outputs, mask):
            policy = ProductHead(1, actions, "squashed", None, KEY).from_outputs(outputs, mask)
            return policy.log_prob(policy.sample(draw(policy.noise_size))), policy.entropy()

        return len(trace(act, draw(400), draw(actions.mask_size) > 0).nodes)

    assert operations(hundred()) <= operations(hundred(12)) < operations(hundred(8))


def test_a_grouped_action_is_exported(tmp_path):
    env = Scripted(lambda t: np.float32([t]), action_space=MANY.gymnasium)
    policy = scrambled(tropism.PPO(network=SMALL), env)
    assert_same_exported(policy, env, tmp_path / "policy.onnx")
