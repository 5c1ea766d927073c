"""Gradient steps, with a state whose names do not depend on Optax's internals."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from tropism.core.pytrees import Flat
from tropism.core.types import Scalar
from tropism.optim.sign import add_sign, power_sign

Parameters = TypeVar("Parameters")
Factory = Callable[[Any], optax.GradientTransformation]
OptState = dict[str, Any]
"""An optimiser's state: each entry is an array, or a tree shaped like the parameters."""

OPTIMIZERS: dict[str, Factory] = {
    "sgd": optax.sgd,
    "adagrad": optax.adagrad,
    "rmsprop": lambda rate: optax.rmsprop(rate, decay=0.99, eps=1e-5, eps_in_sqrt=False),
    "adam": lambda rate: optax.adam(rate, eps=1e-5),
    "adamw": lambda rate: optax.adamw(rate, eps=1e-5, weight_decay=1e-2),
    "addsign": add_sign,
    "powersign": power_sign,
}

_SAVED_NAMES = {"count": "steps", "mu": "mean", "nu": "square", "sum_of_squares": "total_square"}
"""The saved name for each of Optax's fields, so that a rename in Optax changes only this table."""


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An Optax optimiser, preceded by clipping of the gradients' global norm."""

    source: str | Factory
    learning_rate: Scalar
    max_grad_norm: Scalar | None

    def init(self, parameters: Any) -> OptState:
        trainable = self._trainable(parameters)
        return _flatten_state(self._transformation.init(trainable), trainable)[0]

    def step(
        self, parameters: Parameters, gradients: Parameters, opt_state: OptState
    ) -> tuple[Parameters, OptState, Float[Array, ""]]:
        """Apply gradients. Return the new parameters and state, and the norm before clipping."""
        trainable, grads = self._trainable(parameters), self._trainable(gradients)
        norm = jnp.sqrt(sum(jnp.vdot(g, g) for g in jax.tree.leaves(grads)))
        if self.max_grad_norm is not None:
            scale = jnp.minimum(1.0, self.max_grad_norm / (norm + 1e-12))
            grads = jax.tree.map(lambda g: g * scale, grads)
        layout, structure = _flatten_state(self._transformation.init(trainable), trainable)
        state = structure.unflatten(opt_state[name] for name in layout)
        updates, state = self._transformation.update(grads, state, trainable)
        updates = updates.tree() if isinstance(updates, Flat) else updates
        return eqx.apply_updates(parameters, updates), _flatten_state(state, trainable)[0], norm

    def minimize(
        self, loss: Callable[[Any], tuple[Array, Any]], parameters: Any, state: OptState, name: str
    ) -> tuple[Any, OptState, dict[str, Any]]:
        """Take a gradient step on `loss`, and add `{name}_grad_norm` to its metrics."""
        (_, metrics), gradients = eqx.filter_value_and_grad(loss, has_aux=True)(parameters)
        parameters, state, norm = self.step(parameters, gradients, state)
        return parameters, state, {**metrics, f"{name}_grad_norm": norm}

    def _trainable(self, tree: Any) -> Any:
        """Return the float arrays, as one vector unless a user's optimiser may need the layers."""
        floats = eqx.filter(tree, eqx.is_inexact_array)
        return Flat.of(floats) if isinstance(self.source, str) else floats

    @property
    def _transformation(self) -> optax.GradientTransformation:
        factory = OPTIMIZERS[self.source] if isinstance(self.source, str) else self.source
        return factory(self.learning_rate)


def _flatten_state(state: optax.OptState, parameters: Any) -> tuple[OptState, Any]:
    """Flatten Optax's nested state to a dict, and also return the treedef that restores it."""
    like_parameters: Any = jax.tree.structure(parameters)
    leaves, structure = jax.tree.flatten_with_path(
        state, is_leaf=lambda node: like_parameters == jax.tree.structure(node)
    )
    entries: OptState = {}
    for path, value in leaves:
        field = jax.tree_util.keystr(path[-1:], simple=True)
        name = _SAVED_NAMES.get(field, field)
        entries[f"{name}_{len(entries)}" if name in entries else name] = value
    return entries, structure
