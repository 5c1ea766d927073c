"""Epochs of gradient steps, with early stopping.

The host shuffles, and a compiled program takes a block of minibatches at a time. So no program
depends on the number of examples, and Ctrl-C is heard.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tropism.core import randomness
from tropism.core.devices import in_float32
from tropism.core.static import Static
from tropism.nn.normalization import Normalizer
from tropism.nn.tree import Tree
from tropism.optim.optimizer import Factory, Optimizer, OptState
from tropism.supervised.penalties import Traffic, TreePenalties, penalty
from tropism.supervised.predictor import Examples, Loss, Predictor
from tropism.utils.errors import TropismError

_BLOCK_STEPS, _BLOCK_BYTES, _BLOCK_ROWS = 32, 2**24, 1024
_FEWEST_PARTS, _FEWEST_ROWS = 8, 32
_MAX_GRAD_NORM = 10.0
_LAST_RATE = 0.02
"""Of the first. The rate falls along half a cosine wave."""

History = list[dict[str, float]]


@dataclasses.dataclass(frozen=True)
class FitConfig:
    """How to train. `fit` documents the fields."""

    epochs: int
    batch_size: int
    learning_rate: float
    optimizer: str | Factory = "adam"
    patience: float = math.inf


def epochs_for(steps: int, examples: int, batch_size: int) -> int:
    """As many as make about this number of gradient steps."""
    return math.ceil(steps / math.ceil(examples / batch_size))


class _State(NamedTuple):
    predictor: Predictor
    slots: OptState
    traffic: Traffic | None


@in_float32
def fit_predictor(
    predictor: Predictor,
    loss: Loss,
    examples: Examples,
    held_out: Examples | None,
    descent: FitConfig,
    random: np.random.Generator,
    shaping: TreePenalties | None = None,
) -> tuple[Predictor, History]:
    """The predictor after the last epoch, or after the best on the held-out examples."""
    count, optimizer = len(examples.valid), Static(descent.optimizer)
    per_epoch, width = math.ceil(count / descent.batch_size), descent.batch_size
    block = _fitting(examples, width, _BLOCK_STEPS)
    # Minibatches are of nearly equal size, so that no last few examples weigh more than the rest.
    part, place = np.arange(count) % per_epoch, np.arange(count) // per_epoch
    filled = np.zeros((math.ceil(per_epoch / block) * block, width), bool)
    filled[part, place] = True
    index = np.zeros(filled.shape, np.int64)

    state, history = _start(predictor, optimizer), History()
    best, best_epoch, lowest = predictor, 0, math.inf
    for epoch in range(descent.epochs):
        index[part, place], losses = random.permutation(count), []
        for first in range(0, per_epoch, block):
            batches = examples.take(index[first : first + block])
            batches = batches._replace(valid=batches.valid & filled[first : first + block, :, None])
            done = (epoch * per_epoch + first + np.arange(block)) / (descent.epochs * per_epoch)
            plan = np.float32(done), np.float32(descent.learning_rate), shaping
            key, steps = random.integers(2**32, size=2, dtype="u4"), min(block, per_epoch - first)
            state, total = _steps(state, loss, batches, steps, key, *plan, optimizer=optimizer)
            losses.append(total)
        history.append({"loss": sum(map(float, losses)) / per_epoch})
        if not math.isfinite(history[-1]["loss"]):
            raise TropismError(f"The loss is not finite in epoch {epoch + 1}. Lower learning_rate.")
        score = 0.0
        if held_out is not None:
            score = history[-1]["validation_loss"] = measure(state[0], loss, held_out)["loss"]
        if score <= lowest:
            best, best_epoch, lowest = state.predictor, epoch, score
        elif epoch - best_epoch >= descent.patience:
            break
    return best, history


@functools.partial(jax.jit, static_argnames="optimizer")
def _start(predictor: Predictor, optimizer: Static) -> _State:
    traffic = Traffic.initial(predictor.output) if isinstance(predictor.output, Tree) else None
    return _State(
        predictor, Optimizer(optimizer.value, 0.0, None).init(predictor.parameters), traffic
    )


@functools.partial(jax.jit, static_argnames="optimizer")
def _steps(
    state: _State,
    loss: Loss,
    batches: Examples,
    count: Array,
    key: Array,
    done: Float[Array, " block"],
    first_rate: Array,
    shaping: TreePenalties | None,
    optimizer: Static,
) -> tuple[_State, Array]:
    """`done` is the share of all training that lies before each step."""

    def step(i: Array, loop: tuple[_State, Array]) -> tuple[_State, Array]:
        (predictor, slots, traffic), total = loop
        if shaping is not None and isinstance(predictor.output, Tree):
            predictor = predictor.with_parameters({"output": shaping.at(predictor.output, done[i])})

        def objective(parameters: Any) -> tuple[Array, Any]:
            dropout = randomness.fold(randomness.key_of(key), i)
            value, reach = predictor.with_parameters(parameters).objective(
                loss, batches.take(i), dropout
            )
            if shaping is None or traffic is None:
                return value, {"loss": value, "traffic": traffic}
            averaged = traffic.update(reach)
            penalized = value + penalty(parameters["output"], averaged, shaping, done[i])
            return penalized, {"loss": value, "traffic": averaged}

        rate = first_rate * (_LAST_RATE + (1 - _LAST_RATE) * (1 + jnp.cos(np.pi * done[i])) / 2)
        stepper = Optimizer(optimizer.value, rate, _MAX_GRAD_NORM)
        parameters, slots, found = stepper.minimize(objective, predictor.parameters, slots, "fit")
        state = _State(predictor.with_parameters(parameters), slots, found["traffic"])
        return state, total + found["loss"]

    return jax.lax.fori_loop(0, count, step, (state, jnp.zeros((), jnp.float32)))


def _fitting(examples: Examples, width: int, most: int) -> int:
    """How many groups of `width` examples to hand to the device at once."""
    size = sum(x[:1].nbytes for x in jax.tree.leaves(examples))
    return min(max(_BLOCK_BYTES // (size * width), 1), most)


def in_blocks(function: Callable[[Examples], Any], examples: Examples) -> Iterator[tuple[Any, int]]:
    """`function` of blocks of one size, each with the number of its examples that are real."""
    count, length = examples.valid.shape
    size = _fitting(examples, 1, max(_BLOCK_ROWS // length, 1))
    for first in range(0, count, size):
        index = first + np.arange(size)
        block = examples.take(np.minimum(index, count - 1))
        block = block._replace(valid=block.valid & (index < count)[:, None])
        yield jax.device_get(function(block)), min(size, count - first)


def totals(function: Callable[[Examples], Any], examples: Examples) -> Any:
    """The sum of `function` over all blocks."""
    results = (result for result, _ in in_blocks(function, examples))
    return functools.reduce(functools.partial(jax.tree.map, np.add), results)


def measure(predictor: Predictor, loss: Loss, examples: Examples) -> dict[str, float]:
    """The mean of each term over the real rows, with no dropout and by a tree's likeliest leaf."""
    sums = totals(functools.partial(_sums, predictor, loss), examples)
    return {name: float(total) / int(examples.valid.sum()) for name, total in sums.items()}


@jax.jit
def _sums(predictor: Predictor, loss: Loss, block: Examples) -> dict[str, Array]:
    terms = loss(predictor.output(predictor.features(block)), block.targets)
    return {name: jnp.where(block.valid, term, 0.0).sum() for name, term in terms.items()}


@in_float32
def with_statistics(normalizer: Normalizer, examples: Examples) -> Normalizer:
    """The normaliser after it has seen the examples.

    It sees them in several parts, each of which spans them all. So their order does not matter, and
    a long tail is taken in bit by bit, while outliers are not.
    """
    count, length = examples.valid.shape
    size = _fitting(examples, 1, max(_BLOCK_ROWS // length, 1))
    parts = max(math.ceil(count / size), min(_FEWEST_PARTS, count * length // _FEWEST_ROWS, count))
    for first in range(parts):
        index = first + parts * np.arange(size)
        block = examples._replace(targets=None).take(np.minimum(index, count - 1))
        normalizer = _seen(normalizer, block.inputs, block.valid & (index < count)[:, None])
    return normalizer


@jax.jit
def _seen(normalizer: Normalizer, inputs: dict[str, Array], valid: Array) -> Normalizer:
    return normalizer.update(inputs, valid, None)
