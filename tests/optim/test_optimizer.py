import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tropism.optim.optimizer import OPTIMIZERS, Optimizer
from tropism.storage.naming import name_arrays

START = {"w": jnp.array([[1.0, -2.0]]), "b": jnp.array(0.5)}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("named", [True, False])
def test_steps_match_plain_optax(name, named):
    ours = Optimizer(name if named else OPTIMIZERS[name], 0.1, 2.0)
    theirs = optax.chain(optax.clip_by_global_norm(2.0), OPTIMIZERS[name](0.1))
    a, slots, b, state = START, ours.init(START), START, theirs.init(START)
    for _ in range(3):  # The gradient of half the squared norm is the point itself.
        expected_norm = optax.tree.norm(a)
        a, slots, norm = ours.step(a, a, slots)
        updates, state = theirs.update(b, state, b)
        b = optax.apply_updates(b, updates)
        np.testing.assert_allclose(norm, expected_norm, rtol=1e-6)
    for key in START:
        np.testing.assert_allclose(a[key], b[key], rtol=1e-5)


@pytest.mark.parametrize("source", ["adam", optax.adam])
def test_saved_names_show_neither_optax_nor_the_flattening(source):
    names = name_arrays(Optimizer(source, 0.1, None).init(START))
    assert sorted(names) == ["mean/b", "mean/w", "square/b", "square/w", "steps"]


def test_slots_of_the_same_name_stay_apart():
    def twice(rate):
        return optax.chain(optax.scale_by_adam(), optax.adam(rate))

    assert len(Optimizer(twice, 0.1, None).init(START)) == 6
