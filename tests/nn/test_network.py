import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from tropism import Network
from tropism.nn.backbone import Backbone
from tropism.nn.convolution import Convolution
from tropism.nn.layers import MLP, product
from tropism.nn.recurrent import GRU, LSTM
from tropism.spaces.space import Space

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)


def normal(*shape):
    return jnp.asarray(RNG.normal(size=shape), jnp.float32)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2), (8, 4)])
def test_convolution_matches_xla(size, stride):
    layer, x = Convolution(3, 5, size, stride, KEY), normal(2, 13, 16, 3)
    layout = ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(
        x, layer.weight, (stride,) * 2, "SAME", None, None, layout
    )
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)


def test_the_product_has_the_usual_derivatives_in_both_modes():
    def curvature(multiply):
        return jax.hessian(lambda x, w: jnp.tanh(multiply(x, w)).sum(), (0, 1))(*operands)

    operands = normal(3, 2), normal(2, 4)
    pairs = zip(*(jax.tree.leaves(curvature(f)) for f in (product, jnp.matmul)), strict=True)
    for ours, expected in pairs:
        np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize(("kind", "reference"), [(LSTM, eqx.nn.LSTMCell), (GRU, eqx.nn.GRUCell)])
def test_cells_match_equinox(kind, reference):
    ours, theirs, x = kind(3, 4, KEY), reference(3, 4, key=KEY), normal(3)
    weights = ours.input.weight.T, ours.recurrent.T, ours.input.bias
    theirs = eqx.tree_at(lambda cell: (cell.weight_ih, cell.weight_hh, cell.bias), theirs, weights)
    carry = normal(ours.carry_size)
    if kind is GRU:
        expected = eqx.tree_at(lambda cell: cell.bias_n, theirs, jnp.zeros(4))(x, carry)
    else:
        expected = jnp.concatenate(theirs(x, jnp.split(carry, 2)))
    advanced, output = ours(carry, x)
    np.testing.assert_allclose(advanced, expected, atol=1e-6)
    np.testing.assert_allclose(output, expected[:4], atol=1e-6)


@pytest.mark.parametrize("recurrent", ["lstm", "gru"])
def test_unroll_equals_stepping_with_resets_and_holds_over_padding(recurrent):
    settings = Network(hidden=(5,), recurrent=recurrent, recurrent_size=3, layer_norm=True)
    backbone = Backbone(settings, Space(spaces.Box(0, 1, (2,))), KEY)
    x, carry = normal(5, 1, 2), normal(1, backbone.carry_size)
    first, valid = jnp.arange(5)[:, None] == 2, jnp.arange(5)[:, None] < 4
    carries, features = backbone.unroll(carry, {"observation": x}, first, valid)
    for t in range(4):
        carry, expected = backbone(carry * (t != 2), {"observation": x[t]})
        np.testing.assert_allclose(features[t], expected, atol=1e-5)
    np.testing.assert_allclose(carries[-1], carry, atol=1e-6)


def test_dropout_needs_a_key_and_keeps_the_mean():
    mlp = MLP((2, 8), activation="sigmoid", layer_norm=False, dropout=0.25, key=KEY)
    x = jnp.zeros((2000, 2))
    kept = jax.nn.sigmoid(mlp.layers[0].bias)
    np.testing.assert_allclose(mlp(x), np.broadcast_to(kept, (2000, 8)), rtol=1e-6)
    assert (mlp(x, KEY) == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert mlp(x, KEY).mean() == pytest.approx(float(kept.mean()), abs=0.01)


def test_layer_norm_comes_before_the_activation_and_treats_rows_apart():
    mlp = MLP((3, 8), activation="tanh", layer_norm=True, dropout=0.0, key=KEY)
    before = np.arctanh(mlp(normal(4, 3) * 50))
    np.testing.assert_allclose([before.mean(1), before.std(1)], [[0] * 4, [1] * 4], atol=1e-3)


def test_channels_first_and_last_give_the_same_features():
    image = normal(2, 16, 14, 3)
    features = []
    for x in (image, image.transpose(0, 3, 1, 2)):
        backbone = Backbone(Network(), Space(spaces.Box(0, 255, x.shape[1:], np.uint8)), KEY)
        assert backbone.encoder.images
        features.append(backbone(jnp.zeros((2, 0)), {"observation": x})[1])
    np.testing.assert_array_equal(*features)


@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_the_unrolled_gradient_is_that_of_stepping(kind):
    first, valid = np.eye(5, 2, -2, bool), np.arange(5)[:, None] < [5, 3]
    weights = normal(5, 2, kind(3, 4, KEY).carry_size)

    def stepping(cell, carry, xs):
        total = 0
        for x, starts, real, weight in zip(xs, first, valid, weights, strict=True):
            advanced = cell(jnp.where(starts[:, None], 0, carry), x)[0]
            carry = jnp.where(real[:, None], advanced, carry)
            total += (weight * carry).sum()
        return total

    def unrolled(cell, carry, xs):
        return (weights * cell.unroll(carry, xs, first, valid)[0]).sum()

    arguments = kind(3, 4, KEY), weights[0], normal(5, 2, 3)
    found = (jax.jit(jax.grad(f, (0, 1, 2)))(*arguments) for f in (stepping, unrolled))
    for a, b in zip(*map(jax.tree.leaves, found), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)
