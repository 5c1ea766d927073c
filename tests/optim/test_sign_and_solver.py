import math

import jax.numpy as jnp
import numpy as np
import pytest

import tropism
from tropism.optim.conjugate_gradient import conjugate_gradient


def steps_of(transformation, gradients):
    state, steps = transformation.init(jnp.zeros(())), []
    for gradient in gradients:
        update, state = transformation.update(jnp.array(gradient), state)
        steps.append(-float(update))
    return steps


def test_the_average_is_an_average_and_not_a_running_maximum():
    """It is 1, 0.8 and then -0.28, so the signs agree, disagree and agree."""
    gradients = [10.0, -1.0, -10.0]
    np.testing.assert_allclose(steps_of(tropism.optim.add_sign(0.1), gradients), [2, 0, -2])
    expected = [math.e, -0.1 / math.e, -math.e]
    np.testing.assert_allclose(steps_of(tropism.optim.power_sign(0.1), gradients), expected, 1e-6)


@pytest.mark.parametrize(
    ("decay", "fade"),
    [
        ("linear", [1, 0.75, 0.5, 0.25, 0, 0]),
        ("cosine", [1, 0.8536, 0.5, 0.1464, 0, 0]),
        ("restart", [1, 0.5, 1, 0.5, 0, 0]),
    ],
)
def test_decays(decay, fade):
    found = steps_of(tropism.optim.add_sign(1.0, decay=decay, steps=4, restarts=2), [1.0] * 6)
    np.testing.assert_allclose(found, 1 + np.array(fade), atol=1e-4)
    with pytest.raises(tropism.TropismError, match="needs steps"):
        tropism.optim.power_sign(1.0, decay=decay)


@pytest.mark.parametrize("rank", [3, 12])
def test_conjugate_gradient_matches_a_dense_solve(rank):
    rng = np.random.default_rng(0)
    root, b = rng.normal(size=(12, rank)), rng.normal(size=12)
    matrix = root @ root.T

    def solve(b):
        return conjugate_gradient(
            jnp.asarray(matrix).dot, jnp.asarray(b), damping=0.1, iterations=50
        )

    np.testing.assert_allclose(solve(b), np.linalg.solve(matrix + 0.1 * np.eye(12), b), atol=2e-3)
    assert not solve(0 * b).any()
