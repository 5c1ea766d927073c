"""The outputs of `fit`: what each predicts, and its loss."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from tropism.core.flat import consecutive
from tropism.core.static import Static
from tropism.core.types import AnyArray, HostArray
from tropism.supervised.inputs import (
    FEW_LABELS,
    encode,
    padded,
    question_numbers_as_text,
    require_numbers,
    require_shape,
    rows_of,
)
from tropism.supervised.predictor import Loss, Terms
from tropism.utils.errors import TropismError, TropismWarning, suggest

CROSS_ENTROPY = "cross_entropy"

_OF_ERROR: dict[str, Callable[[Array], Array]] = {
    "squared": jnp.square,
    "absolute": jnp.abs,
    "huber": optax.huber_loss,
}
_LARGE_MEAN = 1e3
"""In standard deviations. Beyond it, float32 would lose the digits in which a target varies."""
_CLASSES = "labels as whole numbers or text, or probabilities that add up to 1 along its last axis"


class OutputLoss(eqx.Module):
    """One output's loss. The network predicts a number as `mean + std * output`."""

    mean: Float[AnyArray, " width"]
    std: Float[AnyArray, " width"]
    weight: Float[AnyArray, ""]
    kind: Static = eqx.field(static=True)
    """A loss's name, or the user's function."""
    shape: tuple[int, ...] = eqx.field(static=True)
    """Of a prediction. For classes, the last axis is over them."""

    def predict(self, outputs: Float[Array, "*B width"]) -> Array:
        """Numbers in the user's units, or the logarithms of probabilities."""
        x = (self.mean + self.std * outputs).reshape(*outputs.shape[:-1], *self.shape)
        return jax.nn.log_softmax(x) if self.kind.value == CROSS_ENTROPY else x

    def __call__(self, outputs: Array, target: Float[Array, "*B width"]) -> Terms:
        kind, predicted = self.kind.value, self.predict(outputs)
        shaped = target.reshape(*target.shape[:-1], *self.shape)

        def mean(x: Array) -> Array:
            return x.reshape(*x.shape[: x.ndim - len(self.shape)], -1).mean(-1)

        if kind == CROSS_ENTROPY:
            loss = -mean(
                jnp.einsum("...c,...c->...", shaped, predicted, precision="highest")[..., None]
            )
            chosen = jax.nn.one_hot(predicted.argmax(-1), self.shape[-1], dtype=jnp.float32)
            hit = mean(jnp.einsum("...c,...c->...", shaped, chosen, precision="highest")[..., None])
            return {"loss": loss, "miss": 1 - hit, kind: loss, "accuracy": hit}
        if callable(kind):
            pairs = (x.reshape(-1, *self.shape) for x in jnp.broadcast_arrays(predicted, shaped))
            rows = jnp.broadcast_shapes(outputs.shape, target.shape)[:-1]
            loss = jax.vmap(lambda *pair: jnp.mean(kind(*pair)))(*pairs).reshape(rows)
            return {"loss": loss, "miss": loss, "custom": loss}
        error = outputs - (target - self.mean) / self.std
        loss, raw = (_OF_ERROR[kind](x).mean(-1) for x in (error, error * self.std))
        return {"loss": loss, "miss": loss, kind: raw}


class WeightedLoss(Loss):
    """The weighted sum of the outputs' losses. A target is values, and each row's weight."""

    costs: tuple[OutputLoss, ...]

    def split(self, outputs: Array) -> list[Array]:
        return [outputs[..., i] for i in consecutive(len(cost.mean) for cost in self.costs)]

    def __call__(self, outputs: Array, targets: list[tuple[Array, Array]]) -> Terms:
        terms: dict[str, Any] = {"loss": 0.0, "miss": 0.0}
        parts = zip(self.costs, self.split(outputs), targets, strict=True)
        for number, (cost, part, (target, share)) in enumerate(parts):
            for name, term in cost(part, target).items():
                if name in ("loss", "miss"):
                    terms[name] += cost.weight * share * term
                else:
                    terms[f"{number}/{name}"] = share * term
        return terms


@dataclasses.dataclass(frozen=True)
class Target:
    """How one of the user's target arrays is read."""

    name: str
    cost: OutputLoss
    classes: HostArray | None
    stepwise: bool
    """It has a value for each step, and not one for the last."""
    offset: HostArray
    """In float64, for each number: a large mean, which the network and `cost` never see, or 0."""

    @classmethod
    def of(
        cls, name: str, array: HostArray, real: HostArray, stepwise: bool, loss: Any, weight: float
    ) -> Self:
        rows = rows_of(name, array, real, stepwise=stepwise)
        shape, classes, labels = rows.shape[1:], None, rows.dtype.kind != "f"
        if loss is None and rows.dtype.kind in "iu":
            _question_whole_numbers(name, len(np.unique(rows)))
        elif loss is None and rows.dtype.kind == "U":
            question_numbers_as_text(name, rows, f"give loss={CROSS_ENTROPY!r}")
        loss = loss or (CROSS_ENTROPY if labels else "squared")
        loss = loss.lower() if isinstance(loss, str) else loss
        if not callable(loss) and loss not in (known := [*_OF_ERROR, CROSS_ENTROPY]):
            raise TropismError(f"There is no loss {loss!r}. {suggest(loss, known)}")
        if loss == CROSS_ENTROPY:
            if not (labels or shape or (rows == rows.round()).all()):
                raise TropismError(f"For {CROSS_ENTROPY}, {name} must hold {_CLASSES}.")
            labels = labels or not shape
            classes = np.unique(rows) if labels else np.arange(shape[-1])
            shape = (*shape, len(classes)) if labels else shape
            mean, std = np.zeros(math.prod(shape)), np.ones(math.prod(shape))
        else:
            flat = require_numbers(name, rows).reshape(len(rows), -1).astype(float)
            mean, std = flat.mean(0), flat.std(0)
        large = (std > 0) & (abs(mean) > _LARGE_MEAN * std) & (not callable(loss))
        mean, offset = np.where(large, 0.0, mean), np.where(large, mean, 0.0)
        std = np.maximum(std, 1e-6 * abs(mean) + 1e-12)
        cost = OutputLoss(
            np.float32(mean), np.float32(std), np.float32(weight), Static(loss), shape
        )
        if callable(loss):  # It is in the user's units, and so counts against that of the mean.
            unit = abs(float(cost(jnp.zeros(len(mean)), jnp.float32(flat))["loss"].mean()))
            cost = dataclasses.replace(cost, weight=np.float32(weight / (unit or 1.0)))
        return cls(name, cost, classes, stepwise, offset)

    def read(self, array: HostArray, real: HostArray) -> tuple[HostArray, HostArray]:
        """Its values `[N, T, width]`, and the weights that make a mean over real steps its mean."""
        name, shape = self.name, self.cost.shape
        rows = rows_of(name, array, real, stepwise=self.stepwise)
        if self.classes is None:
            rows = require_numbers(name, rows)
        elif rows.dtype.kind != "f" or rows.ndim <= len(shape):
            index = encode(name, require_shape(name, rows, shape[:-1]), self.classes)
            rows = index[..., None] == np.arange(len(self.classes))
        elif rows.min() < 0 or not np.allclose(rows.sum(-1), 1, atol=0.01):
            raise TropismError(f"For {CROSS_ENTROPY}, {name} must hold {_CLASSES}.")
        rows = require_shape(name, rows, shape).reshape(len(rows), -1)
        rows = (rows - self.offset if self.offset.any() else rows).astype(np.float32)
        where = real if self.stepwise else real & (real[:, ::-1].cumsum(1)[:, ::-1] == 1)
        values = np.where(where[..., None], padded(rows, where), self.cost.mean)
        return values, where * np.float32(real.sum() / where.sum())


def _question_whole_numbers(name: str, distinct: int) -> None:
    """Many different whole numbers may be amounts, such as units sold, or classes."""
    message = (
        f"{name} holds {distinct} different whole numbers. Give loss='squared' if they are "
        f"amounts, or loss={CROSS_ENTROPY!r} if they are classes."
    )
    if distinct > 2 * FEW_LABELS:
        raise TropismError(message)
    if distinct > FEW_LABELS:
        warnings.warn(f"{message} They are taken as classes.", TropismWarning, stacklevel=5)
