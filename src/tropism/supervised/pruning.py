"""Takes from a tree the branches and the terms that it can do without."""

import functools
import heapq

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tropism.core.types import HostArray
from tropism.nn.encoders import FlattenEncoder
from tropism.nn.tree import Tree, children, past_pruned
from tropism.supervised.predictor import Examples, Loss, Predictor, by_leaf
from tropism.supervised.trainer import in_blocks, totals

_NEEDLESS = 0.01
"""If all gates were needless, pruning them would add at most this to the mean miss."""
_SAMPLE = 2**22
"""Terms are judged on about this many input numbers."""


def tree_of(predictor: Predictor) -> Tree:
    """In NumPy."""
    assert isinstance(predictor.output, Tree)
    return jax.device_get(predictor.output)


@jax.jit
def _misses(
    predictor: Predictor, loss: Loss, block: Examples
) -> tuple[Float[Array, " leaves"], Float[Array, "leaves leaves"]]:
    """How many rows reach each leaf, and the total miss that they would have at each leaf."""
    tree, features = predictor.output, predictor.features(block)
    assert isinstance(tree, Tree)
    reached = tree.reached(features) * block.valid[..., None]
    miss = jnp.where(block.valid[..., None], by_leaf(tree, features, loss, block)["miss"], 0.0)
    rows, count = reached.argmax(-1).ravel(), reached.shape[-1]
    return reached.sum((0, 1)), jax.ops.segment_sum(miss.reshape(-1, count), rows, count)


def pruned(predictor: Predictor, loss: Loss, examples: Examples, most: int | None) -> Predictor:
    """The predictor with its tree pruned, and its visits counted, on these examples."""
    tree = tree_of(predictor)
    visits, misses = totals(functools.partial(_misses, predictor, loss), examples)
    forced, visits = prune(visits, misses, _NEEDLESS * visits.mean(), most or len(visits))
    tree = tree.replace(forced=forced, visits=visits)
    return predictor.with_parameters({"output": jax.device_put(tree)})


def prune(
    visits: HostArray, misses: HostArray, needless: float, most: int
) -> tuple[HostArray, HostArray]:
    """`Tree.forced` and `Tree.visits`, for what `_misses` found.

    Branches without traffic go first. Then, as in CART, the gate between two leaves whose removal
    costs least gives way to the better of them, while that is needless or there are too many.
    """
    gates = len(visits) - 1
    forced, traffic = np.full(gates, -1, np.int8), np.concatenate([np.zeros(gates), visits])
    for gate in reversed(range(gates)):
        no, yes = (traffic[child] for child in children(gate))
        traffic[gate], forced[gate] = no + yes, 0 if no and yes else 1 if yes else -1

    follow = functools.partial(past_pruned, forced)

    def offer(gate: int) -> None:
        no, yes = ends = [follow(child) - gates for child in children(gate)]
        if min(ends) >= 0:
            costs = misses[yes, no] - misses[yes, yes], misses[no, yes] - misses[no, no]
            heapq.heappush(weakest, (min(costs), gate, int(np.argmin(costs)), ends))

    weakest: list[tuple[float, int, int, list[int]]] = []
    free, visits, misses = np.flatnonzero(forced == 0).tolist(), visits.copy(), misses.copy()
    above = {follow(child): gate for gate in free for child in children(gate)}
    for gate in free:
        offer(gate)
    while weakest and (weakest[0][0] <= needless or np.count_nonzero(visits) > most):
        _, gate, side, ends = heapq.heappop(weakest)
        kept, gone = ends[side], ends[1 - side]
        forced[gate], visits[kept], visits[gone] = 2 * side - 1, visits[kept] + visits[gone], 0
        misses[kept] += misses[gone]
        if gate in above:
            offer(above[gate])
    return forced, visits.astype(np.int32)


def simplified(predictor: Predictor, examples: Examples, tolerance: float) -> Predictor:
    """Each gate without the terms that change at most this share of its answers.

    Whole fields go first, and then single options of the choices that are left.
    """
    assert isinstance(predictor.backbone.encoder, FlattenEncoder)
    tree, widths = tree_of(predictor), predictor.backbone.encoder.widths
    sample = examples.take(slice(None, None, 1 + examples.valid.size * sum(widths) // _SAMPLE))
    blocks = in_blocks(functools.partial(_features, predictor), sample)
    x = np.concatenate([block[:count] for block, count in blocks])[sample.valid]
    weight, bias = np.array(tree.weight * tree.terms), np.array(tree.bias)
    arriving = {0: x}
    for gate in range(len(bias)):
        x = arriving.pop(gate)
        for groups in (widths, [1] * sum(widths)) if len(x) else ():
            fewer = drop_terms(x, weight[:, gate], bias[gate], groups, tolerance)
            weight[:, gate], bias[gate] = fewer
        yes = x @ weight[:, gate] + bias[gate] + 1e9 * tree.forced[gate] > 0
        arriving |= dict(zip(children(gate), (x[~yes], x[yes]), strict=True))
    tree = tree.replace(weight=weight, bias=bias, terms=weight != 0)
    return predictor.with_parameters({"output": jax.device_put(tree)})


_features = jax.jit(Predictor.features)


def drop_terms(
    x: HostArray, weight: HostArray, bias: float, widths: list[int], tolerance: float
) -> tuple[HostArray, float]:
    """One gate, with as many groups of inputs as can be replaced by their means over `x`."""
    parts = np.add.reduceat(x * weight, np.cumsum(widths) - widths, 1)
    order, margin = np.argsort(parts.std(0)), parts.sum(1, keepdims=True) + bias
    without = margin - (parts - parts.mean(0))[:, order[:-1]].cumsum(1)
    harmless = ((without > 0) != (margin > 0)).mean(0) <= tolerance
    dropped = order[: np.flatnonzero(harmless).max(initial=-1) + 1]
    kept = np.repeat(~np.isin(np.arange(len(widths)), dropped), widths)
    return weight * kept, bias + parts.mean(0)[dropped].sum()
