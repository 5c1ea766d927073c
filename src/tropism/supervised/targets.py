"""The targets of `fit`, and their losses."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from tropism.core.jit_arguments import Static
from tropism.core.pytrees import consecutive
from tropism.core.types import AnyArray, HostArray
from tropism.supervised import inputs
from tropism.supervised.predictor import Loss, Terms
from tropism.utils.errors import TropismError, suggest, warn

CROSS_ENTROPY = "cross_entropy"

_REGRESSION_LOSSES: dict[str, Callable[[Array], Array]] = {
    "squared": jnp.square,
    "absolute": jnp.abs,
    "huber": optax.huber_loss,
}
_LARGE_MEAN = 1e3
"""A mean beyond this many standard deviations is subtracted first, to keep float32 precise."""
_CLASSES = "labels as whole numbers or text, or probabilities that add up to 1 along its last axis"


class OutputLoss(eqx.Module):
    """One output's loss. The network predicts a number as `mean + std * output`."""

    mean: Float[AnyArray, " width"]
    std: Float[AnyArray, " width"]
    weight: Float[AnyArray, ""]
    kind: Static = eqx.field(static=True)
    """A loss's name, or the user's function."""
    shape: tuple[int, ...] = eqx.field(static=True)
    """The shape of a prediction. For a class target, the last axis is over the classes."""

    def predict(self, outputs: Float[Array, "*B width"]) -> Array:
        """Convert network outputs to numbers in the user's units, or to log-probabilities."""
        x = (self.mean + self.std * outputs).reshape(*outputs.shape[:-1], *self.shape)
        return jax.nn.log_softmax(x) if self.kind.value == CROSS_ENTROPY else x

    def __call__(self, outputs: Array, target: Float[Array, "*B width"]) -> Terms:
        kind, predicted = self.kind.value, self.predict(outputs)
        shaped = target.reshape(*target.shape[:-1], *self.shape)

        def mean(x: Array) -> Array:
            return x.reshape(*x.shape[: x.ndim - len(self.shape)], -1).mean(-1)

        def dot_with_target(x: Array) -> Array:
            return jnp.einsum("...c,...c->...", shaped, x, precision="highest")[..., None]

        if kind == CROSS_ENTROPY:
            loss = -mean(dot_with_target(predicted))
            chosen = jax.nn.one_hot(predicted.argmax(-1), self.shape[-1], dtype=jnp.float32)
            hit = mean(dot_with_target(chosen))
            return {"loss": loss, "miss": 1 - hit, kind: loss, "accuracy": hit}
        if callable(kind):
            pairs = (x.reshape(-1, *self.shape) for x in jnp.broadcast_arrays(predicted, shaped))
            batch_shape = jnp.broadcast_shapes(outputs.shape, target.shape)[:-1]
            loss = jax.vmap(lambda *pair: jnp.mean(kind(*pair)))(*pairs).reshape(batch_shape)
            return {"loss": loss, "miss": loss, "custom": loss}
        error = outputs - (target - self.mean) / self.std
        loss, raw = (_REGRESSION_LOSSES[kind](x).mean(-1) for x in (error, error * self.std))
        return {"loss": loss, "miss": loss, kind: raw}


class WeightedLoss(Loss):
    """The weighted sum of the outputs' losses. Each target is a pair of values and step weights."""

    losses: tuple[OutputLoss, ...]

    def split(self, outputs: Array) -> list[Array]:
        return [outputs[..., i] for i in consecutive(len(loss.mean) for loss in self.losses)]

    def __call__(self, outputs: Array, targets: list[tuple[Array, Array]]) -> Terms:
        terms: dict[str, Any] = {"loss": 0.0, "miss": 0.0}
        parts = zip(self.losses, self.split(outputs), targets, strict=True)
        for number, (loss, part, (target, share)) in enumerate(parts):
            for name, term in loss(part, target).items():
                if name in ("loss", "miss"):
                    terms[name] += loss.weight * share * term
                else:
                    terms[f"{number}/{name}"] = share * term
        return terms


@dataclasses.dataclass(frozen=True)
class Target:
    """The layout, scaling and loss of one of the user's target arrays."""

    name: str
    loss: OutputLoss
    classes: HostArray | None
    stepwise: bool
    """Whether the target has a value for each step, instead of only for the last."""
    offset: HostArray
    """For each element, a large float64 mean that is subtracted before `loss` applies, or 0."""

    @classmethod
    def of(
        cls, name: str, array: HostArray, valid: HostArray, stepwise: bool, loss: Any, weight: float
    ) -> Self:
        values = inputs.unpad(name, array, valid, stepwise=stepwise)
        shape, classes, labels = values.shape[1:], None, values.dtype.kind != "f"
        if loss is None and values.dtype.kind in "iu":
            _check_integer_labels(name, len(np.unique(values)))
        elif loss is None and values.dtype.kind == "U":
            inputs.check_numeric_text(name, values, f"give loss={CROSS_ENTROPY!r}")
        loss = loss or (CROSS_ENTROPY if labels else "squared")
        loss = loss.lower() if isinstance(loss, str) else loss
        if not callable(loss) and loss not in (known := [*_REGRESSION_LOSSES, CROSS_ENTROPY]):
            raise TropismError(f"There is no loss {loss!r}. {suggest(loss, known)}")
        if loss == CROSS_ENTROPY:
            if not (labels or shape or (values == values.round()).all()):
                raise TropismError(f"For {CROSS_ENTROPY}, {name} must hold {_CLASSES}.")
            labels = labels or not shape
            classes = np.unique(values) if labels else np.arange(shape[-1])
            shape = (*shape, len(classes)) if labels else shape
            mean, std = np.zeros(math.prod(shape)), np.ones(math.prod(shape))
        else:
            flat = inputs.require_numbers(name, values).reshape(len(values), -1).astype(float)
            mean, std = flat.mean(0), flat.std(0)
        large = (std > 0) & (abs(mean) > _LARGE_MEAN * std) & (not callable(loss))
        mean, offset = np.where(large, 0.0, mean), np.where(large, mean, 0.0)
        std = np.maximum(std, 1e-6 * abs(mean) + 1e-12)
        scaling = np.float32(mean), np.float32(std)
        output = OutputLoss(*scaling, np.float32(weight), Static(loss), shape)
        if callable(loss):  # It has the user's units, so divide by the loss of predicting the mean.
            unit = abs(float(output(jnp.zeros(len(mean)), jnp.float32(flat))["loss"].mean()))
            output = dataclasses.replace(output, weight=np.float32(weight / (unit or 1.0)))
        return cls(name, output, classes, stepwise, offset)

    def read(self, array: HostArray, valid: HostArray) -> tuple[HostArray, HostArray]:
        """Return the `[N, T, width]` values, and weights for averaging them over valid steps."""
        name, shape = self.name, self.loss.shape
        values = inputs.unpad(name, array, valid, stepwise=self.stepwise)
        if self.classes is None:
            values = inputs.require_numbers(name, values)
        elif values.dtype.kind != "f" or values.ndim <= len(shape):
            labels = inputs.require_shape(name, values, shape[:-1])
            index = inputs.encode(name, labels, self.classes)
            values = index[..., None] == np.arange(len(self.classes))
        elif values.min() < 0 or not np.allclose(values.sum(-1), 1, atol=0.01):
            raise TropismError(f"For {CROSS_ENTROPY}, {name} must hold {_CLASSES}.")
        values = inputs.require_shape(name, values, shape).reshape(len(values), -1)
        values = (values - self.offset if self.offset.any() else values).astype(np.float32)
        where = valid if self.stepwise else valid & (valid[:, ::-1].cumsum(1)[:, ::-1] == 1)
        padded = np.where(where[..., None], inputs.pad(values, where), self.loss.mean)
        return padded, where * np.float32(valid.sum() / where.sum())


def _check_integer_labels(name: str, distinct: int) -> None:
    """Warn or raise if integer targets could be either amounts, such as units sold, or classes."""
    message = (
        f"{name} holds {distinct} different whole numbers. Give loss='squared' if they are "
        f"amounts, or loss={CROSS_ENTROPY!r} if they are classes."
    )
    if distinct > 2 * inputs.FEW_LABELS:
        raise TropismError(message)
    if distinct > inputs.FEW_LABELS:
        warn(f"{message} They are taken as classes.", stacklevel=5)
