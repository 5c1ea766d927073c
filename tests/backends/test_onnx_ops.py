"""A function translated to ONNX gives what JAX gives, for each example of a batch."""

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax

from tests.backends.functions import FUNCTIONS
from tropism.backends.onnx_builder import Builder
from tropism.backends.onnx_ops import translate
from tropism.backends.tracing import Unsupported


def run(function, batch):
    builder = Builder()
    given = builder.input("x", batch.shape[1:], batch.dtype)
    results = translate(builder, lambda x: jax.vmap(function)(x[None]), given)
    for number, result in enumerate(results):
        builder.output(f"y{number}", result.reshape(result.shape[1:]))
    model = builder.model({})
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": batch})


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_primitives_translate(function):
    batch = np.random.default_rng(1).normal(size=(3, 2, 6, 6)).astype("f")
    expected = jax.tree.leaves(jax.jit(jax.vmap(function))(batch))
    for number, (ours, theirs) in enumerate(zip(run(function, batch), expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), number
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=2e-5, err_msg=str(number))


def test_an_unknown_primitive_is_named():
    with pytest.raises(Unsupported, match="lgamma"):
        run(lax.lgamma, np.ones((1, 2), "f"))
