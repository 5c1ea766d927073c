"""A function translated to C gives what JAX gives, and never reads outside an array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests import c_support
from tests.backends.functions import FUNCTIONS
from tropism.backends.c_builder import Builder, in_memory
from tropism.backends.c_ops import translate
from tropism.backends.tracing import Unsupported

pytestmark = c_support.needs_a_compiler


def compiled(function, shape, folder):
    """Return the function through C, with its results as doubles, and the builder's source."""
    builder, results, start = Builder(), [], 0
    for y in translate(builder, function, in_memory("x", shape, np.float32)):
        results.append((y, slice(start, start := start + int(np.prod(y.shape)))))
        y = builder.cast(y, np.float64)
        builder.fill(in_memory(f"(y + {results[-1][1].start})", y.shape, y.dtype), y.at)
    source = builder.source()
    head = f"#include <math.h>\n{source.definitions}\nvoid run(const float *x, double *y)"
    (folder / "run.c").write_text(f"{head} {{\n{source.body}\n}}\n")
    library = c_support.load(folder / "run.c")

    def run(x):
        flat = np.full(start, 12345.0)
        library.run(c_support.pointer(x), c_support.pointer(flat))
        return [flat[at].reshape(y.shape).astype(y.dtype) for y, at in results]

    return run, source


def assert_same(function, batch, folder):
    run, _ = compiled(function, batch.shape[1:], folder)
    for x in batch:
        expected = jax.tree.leaves(jax.jit(function)(x))
        for number, (ours, theirs) in enumerate(zip(run(x), expected, strict=True)):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), number
            np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=2e-5, err_msg=str(number))


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_primitives_translate(function, tmp_path):
    batch = np.random.default_rng(1).normal(size=(3, 2, 6, 6)).astype("f")
    assert_same(function, batch, tmp_path)


def test_special_values_ties_and_indices_out_of_range(tmp_path):
    def function(x):
        i, table = x.astype(int), jnp.arange(12.0).reshape(4, 3)
        small = i.clip(-9, 9)
        return [
            *(jnp.maximum(x, x[::-1]), jnp.minimum(0.0, x), x.max(), x.argmax(), x.argmin()),
            *(jnp.tanh(x), jnp.isfinite(x), jnp.argsort(x), i, x.astype(np.uint8), x.astype(bool)),
            *(lax.div(small, small[::-1]), lax.rem(small, small[::-1])),
            *(table.at[i].get(mode="clip"), table.at[i].get(mode="fill", fill_value=-1)),
            *(table.at[i].add(1.0), table.at[i].add(1.0, mode="clip"), table.at[i[0], 1].set(7.0)),
            lax.dynamic_update_slice(table, jnp.ones((2, 2)), (i[1], i[2])),
        ]

    batch = [
        [0, 1, 1, -1, 0, 3],
        [np.nan, 1e30, -1e30, np.inf, np.nan, 2],
        [7, -np.inf, 300, 4, 0, 1],
    ]
    assert_same(function, np.float32(batch), tmp_path)


def test_the_error_of_tanh_is_as_its_comment_states(tmp_path):
    x = np.concatenate([np.geomspace(1e-20, 1, 2000), np.linspace(-20, 20, 20_000)]).astype("f")
    (found,) = compiled(jnp.tanh, x.shape, tmp_path)[0](x)
    np.testing.assert_allclose(found, np.tanh(x.astype(float)), rtol=4e-7)


def test_a_deep_network_needs_the_stack_of_two_layers(tmp_path):
    def deep(x):
        for weight in np.random.default_rng(0).normal(size=(9, 16, 16)).astype("f"):
            x = jax.nn.relu(x @ weight)
        return x

    assert compiled(deep, (16,), tmp_path)[1].stack_bytes == 2 * 16 * 4


def test_an_unknown_primitive_is_named(tmp_path):
    with pytest.raises(Unsupported, match="bessel_i0e"):
        compiled(lax.bessel_i0e, (2,), tmp_path)
