"""The supervised training loop, with early stopping.

The host shuffles, and a compiled program takes a block of minibatches at a time. So no program
depends on the number of examples, and Ctrl-C can interrupt between blocks.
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
from tropism.core.jit_arguments import Static
from tropism.nn.normalization import Normalizer
from tropism.nn.tree import Tree
from tropism.optim.optimizer import Factory, Optimizer, OptState
from tropism.supervised.penalties import Traffic, TreePenalties, penalty
from tropism.supervised.predictor import Examples, Loss, Predictor
from tropism.utils.errors import TropismError

_BLOCK_STEPS, _BLOCK_BYTES, _BLOCK_EXAMPLES = 32, 2**24, 1024
_MIN_PARTS, _MIN_PART_SIZE = 8, 32
_MAX_GRAD_NORM = 10.0
_FINAL_RATE = 0.02
"""The final learning rate as a fraction of the first, reached by cosine decay."""

History = list[dict[str, float]]


@dataclasses.dataclass(frozen=True)
class FitConfig:
    """The settings of the training loop. `fit` documents the fields."""

    epochs: int
    batch_size: int
    learning_rate: float
    optimizer: str | Factory = "adam"
    patience: float = math.inf


def epochs_for(steps: int, examples: int, batch_size: int) -> int:
    """Return the number of epochs that makes about this many gradient steps."""
    return math.ceil(steps / math.ceil(examples / batch_size))


class _State(NamedTuple):
    predictor: Predictor
    opt_state: OptState
    traffic: Traffic | None


@in_float32
def fit_predictor(
    predictor: Predictor,
    loss: Loss,
    examples: Examples,
    held_out: Examples | None,
    config: FitConfig,
    rng: np.random.Generator,
    penalties: TreePenalties | None = None,
) -> tuple[Predictor, History]:
    """Train a predictor. Keep its best epoch on the held-out examples, or else its last."""
    count, optimizer = len(examples.valid), Static(config.optimizer)
    per_epoch, width = math.ceil(count / config.batch_size), config.batch_size
    block = _block_size(examples, width, _BLOCK_STEPS)
    # Minibatches are of nearly equal size, so that a short last one is not given more weight.
    part, position = np.arange(count) % per_epoch, np.arange(count) // per_epoch
    filled = np.zeros((math.ceil(per_epoch / block) * block, width), bool)
    filled[part, position] = True
    index = np.zeros(filled.shape, np.int64)

    state, history = _init_state(predictor, optimizer), History()
    best, best_epoch, lowest = predictor, 0, math.inf
    for epoch in range(config.epochs):
        index[part, position], losses = rng.permutation(count), []
        for first in range(0, per_epoch, block):
            batches = examples.take(index[first : first + block])
            batches = batches._replace(valid=batches.valid & filled[first : first + block, :, None])
            progress = (epoch * per_epoch + first + np.arange(block)) / (config.epochs * per_epoch)
            args = np.float32(progress), np.float32(config.learning_rate), penalties
            key, steps = rng.integers(2**32, size=2, dtype="u4"), min(block, per_epoch - first)
            state, total = _run_block(state, loss, batches, steps, key, *args, optimizer=optimizer)
            losses.append(total)
        history.append({"loss": sum(map(float, losses)) / per_epoch})
        if not math.isfinite(history[-1]["loss"]):
            raise TropismError(f"The loss is not finite in epoch {epoch + 1}. Lower learning_rate.")
        score = 0.0
        if held_out is not None:
            score = history[-1]["validation_loss"] = mean_terms(state[0], loss, held_out)["loss"]
        if score <= lowest:
            best, best_epoch, lowest = state.predictor, epoch, score
        elif epoch - best_epoch >= config.patience:
            break
    return best, history


@functools.partial(jax.jit, static_argnames="optimizer")
def _init_state(predictor: Predictor, optimizer: Static) -> _State:
    traffic = Traffic.initial(predictor.output) if isinstance(predictor.output, Tree) else None
    opt_state = Optimizer(optimizer.value, 0.0, None).init(predictor.parameters)
    return _State(predictor, opt_state, traffic)


@functools.partial(jax.jit, static_argnames="optimizer")
def _run_block(
    state: _State,
    loss: Loss,
    batches: Examples,
    count: Array,
    key: Array,
    progress: Float[Array, " block"],
    first_rate: Array,
    penalties: TreePenalties | None,
    optimizer: Static,
) -> tuple[_State, Array]:
    """Take `count` gradient steps. `progress` is the share of training done before each."""

    def step(i: Array, loop: tuple[_State, Array]) -> tuple[_State, Array]:
        (predictor, opt_state, traffic), total = loop
        if penalties is not None and isinstance(predictor.output, Tree):
            tree = penalties.anneal(predictor.output, progress[i])
            predictor = predictor.with_parameters({"output": tree})

        def objective(parameters: Any) -> tuple[Array, Any]:
            dropout = randomness.fold(randomness.wrap_key(key), i)
            current = predictor.with_parameters(parameters)
            value, reach = current.objective(loss, batches.take(i), dropout)
            if penalties is None or traffic is None:
                return value, {"loss": value, "traffic": traffic}
            averaged = traffic.update(reach)
            penalized = value + penalty(parameters["output"], averaged, penalties, progress[i])
            return penalized, {"loss": value, "traffic": averaged}

        cosine = jnp.cos(np.pi * progress[i])
        rate = first_rate * (_FINAL_RATE + (1 - _FINAL_RATE) * (1 + cosine) / 2)
        minimize = Optimizer(optimizer.value, rate, _MAX_GRAD_NORM).minimize
        parameters, opt_state, metrics = minimize(objective, predictor.parameters, opt_state, "fit")
        state = _State(predictor.with_parameters(parameters), opt_state, metrics["traffic"])
        return state, total + metrics["loss"]

    return jax.lax.fori_loop(0, count, step, (state, jnp.zeros((), jnp.float32)))


def _block_size(examples: Examples, width: int, limit: int) -> int:
    """Return how many groups of `width` examples to send to the device at once."""
    size = sum(x[:1].nbytes for x in jax.tree.leaves(examples))
    return min(max(_BLOCK_BYTES // (size * width), 1), limit)


def map_blocks(apply: Callable[[Examples], Any], examples: Examples) -> Iterator[tuple[Any, int]]:
    """Call `apply` on equally sized blocks. Yield each result and its unpadded length."""
    count, length = examples.valid.shape
    size = _block_size(examples, 1, max(_BLOCK_EXAMPLES // length, 1))
    for first in range(0, count, size):
        index = first + np.arange(size)
        block = examples.take(np.minimum(index, count - 1))
        block = block._replace(valid=block.valid & (index < count)[:, None])
        yield jax.device_get(apply(block)), min(size, count - first)


def sum_blocks(apply: Callable[[Examples], Any], examples: Examples) -> Any:
    """Sum the results of `apply` over all blocks."""
    results = (result for result, _ in map_blocks(apply, examples))
    return functools.reduce(functools.partial(jax.tree.map, np.add), results)


def mean_terms(predictor: Predictor, loss: Loss, examples: Examples) -> dict[str, float]:
    """Average each loss term over valid steps, with no dropout and by a tree's likeliest leaf."""
    sums = sum_blocks(functools.partial(_sum_terms, predictor, loss), examples)
    return {name: float(total) / int(examples.valid.sum()) for name, total in sums.items()}


@jax.jit
def _sum_terms(predictor: Predictor, loss: Loss, block: Examples) -> dict[str, Array]:
    terms = loss(predictor.output(predictor.features(block)), block.targets)
    return {name: jnp.where(block.valid, term, 0.0).sum() for name, term in terms.items()}


@in_float32
def fit_normalizer(normalizer: Normalizer, examples: Examples) -> Normalizer:
    """Update the normaliser's statistics with the examples.

    The examples are added in several interleaved parts, each spanning the whole data. So their
    order does not matter, and a long tail is included gradually, while outliers are not.
    """
    count, length = examples.valid.shape
    size = _block_size(examples, 1, max(_BLOCK_EXAMPLES // length, 1))
    parts = max(math.ceil(count / size), min(_MIN_PARTS, count * length // _MIN_PART_SIZE, count))
    for first in range(parts):
        index = first + parts * np.arange(size)
        block = examples._replace(targets=None).take(np.minimum(index, count - 1))
        normalizer = _update_stats(normalizer, block.inputs, block.valid & (index < count)[:, None])
    return normalizer


@jax.jit
def _update_stats(normalizer: Normalizer, inputs: dict[str, Array], valid: Array) -> Normalizer:
    return normalizer.update(inputs, valid, None)
