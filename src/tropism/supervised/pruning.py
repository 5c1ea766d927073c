"""Removal of the branches and gate inputs that a tree does not need."""

import functools
import heapq

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tropism.core.types import HostArray
from tropism.nn.encoders import FlattenEncoder
from tropism.nn.tree import Tree, children, skip_pruned
from tropism.supervised.predictor import Examples, Loss, Predictor, leaf_losses
from tropism.supervised.trainer import map_blocks, sum_blocks

_MAX_ADDED_ERROR = 0.01
"""Pruning every gate that is within the tolerance adds at most this to the mean error."""
_SAMPLE_SIZE = 2**22
"""The approximate number of input values on which terms are evaluated."""


def numpy_tree(predictor: Predictor) -> Tree:
    """Return the predictor's tree with NumPy arrays."""
    assert isinstance(predictor.output, Tree)
    return jax.device_get(predictor.output)


@jax.jit
def _leaf_errors(
    predictor: Predictor, loss: Loss, block: Examples
) -> tuple[Float[Array, " leaves"], Float[Array, "leaves leaves"]]:
    """Count the steps that reach each leaf, and total the error they would have at every leaf."""
    tree, features = predictor.output, predictor.features(block)
    assert isinstance(tree, Tree)
    reached = tree.leaf_one_hot(features) * block.valid[..., None]
    error = jnp.where(block.valid[..., None], leaf_losses(tree, features, loss, block)["miss"], 0.0)
    leaf_index, count = reached.argmax(-1).ravel(), reached.shape[-1]
    return reached.sum((0, 1)), jax.ops.segment_sum(error.reshape(-1, count), leaf_index, count)


def prune_tree(predictor: Predictor, loss: Loss, data: Examples, limit: int | None) -> Predictor:
    """Prune the tree to at most `limit` leaves, and count their visits, on these examples."""
    tree = numpy_tree(predictor)
    visits, errors = sum_blocks(functools.partial(_leaf_errors, predictor, loss), data)
    tolerance = _MAX_ADDED_ERROR * visits.mean()
    forced, visits = prune(visits, errors, tolerance, limit or len(visits))
    tree = tree.replace(forced=forced, visits=visits)
    return predictor.with_parameters({"output": jax.device_put(tree)})


def prune(
    visits: HostArray, errors: HostArray, tolerance: float, max_leaves: int
) -> tuple[HostArray, HostArray]:
    """Compute `Tree.forced` and `Tree.visits` from the results of `_leaf_errors`.

    Unvisited branches are removed first. Then, as in CART, the gate between two leaves that is
    cheapest to remove is replaced by the better leaf. That repeats while the cost is at most
    `tolerance`, or there are more than `max_leaves`.
    """
    gates = len(visits) - 1
    forced, traffic = np.full(gates, -1, np.int8), np.concatenate([np.zeros(gates), visits])
    for gate in reversed(range(gates)):
        no, yes = (traffic[child] for child in children(gate))
        traffic[gate], forced[gate] = no + yes, 0 if no and yes else 1 if yes else -1

    follow = functools.partial(skip_pruned, forced)

    def push_candidate(gate: int) -> None:
        no, yes = ends = [follow(child) - gates for child in children(gate)]
        if min(ends) >= 0:
            costs = errors[yes, no] - errors[yes, yes], errors[no, yes] - errors[no, no]
            heapq.heappush(heap, (min(costs), gate, int(np.argmin(costs)), ends))

    heap: list[tuple[float, int, int, list[int]]] = []
    unpruned, visits, errors = np.flatnonzero(forced == 0).tolist(), visits.copy(), errors.copy()
    parent = {follow(child): gate for gate in unpruned for child in children(gate)}
    for gate in unpruned:
        push_candidate(gate)
    while heap and (heap[0][0] <= tolerance or np.count_nonzero(visits) > max_leaves):
        _, gate, side, ends = heapq.heappop(heap)
        kept, removed = ends[side], ends[1 - side]
        forced[gate] = 2 * side - 1
        visits[kept], visits[removed] = visits[kept] + visits[removed], 0
        errors[kept] += errors[removed]
        if gate in parent:
            push_candidate(parent[gate])
    return forced, visits.astype(np.int32)


def sparsify_gates(predictor: Predictor, examples: Examples, tolerance: float) -> Predictor:
    """Drop each gate's terms while that changes at most `tolerance` of its decisions.

    Whole fields are dropped first, and then single options of the remaining discrete fields.
    """
    assert isinstance(predictor.backbone.encoder, FlattenEncoder)
    tree, widths = numpy_tree(predictor), predictor.backbone.encoder.widths
    sample = examples.take(slice(None, None, 1 + examples.valid.size * sum(widths) // _SAMPLE_SIZE))
    blocks = map_blocks(functools.partial(_features, predictor), sample)
    x = np.concatenate([block[:count] for block, count in blocks])[sample.valid]
    weight, bias = np.array(tree.weight * tree.terms), np.array(tree.bias)
    arriving = {0: x}
    for gate in range(len(bias)):
        x = arriving.pop(gate)
        for groups in (widths, [1] * sum(widths)) if len(x) else ():
            sparser = drop_terms(x, weight[:, gate], bias[gate], groups, tolerance)
            weight[:, gate], bias[gate] = sparser
        yes = x @ weight[:, gate] + bias[gate] + 1e9 * tree.forced[gate] > 0
        arriving |= dict(zip(children(gate), (x[~yes], x[yes]), strict=True))
    tree = tree.replace(weight=weight, bias=bias, terms=weight != 0)
    return predictor.with_parameters({"output": jax.device_put(tree)})


_features = jax.jit(Predictor.features)


def drop_terms(
    x: HostArray, weight: HostArray, bias: float, widths: list[int], tolerance: float
) -> tuple[HostArray, float]:
    """Return a gate's weight and bias, with all dispensable input groups set to their means."""
    parts = np.add.reduceat(x * weight, np.cumsum(widths) - widths, 1)
    order, margin = np.argsort(parts.std(0)), parts.sum(1, keepdims=True) + bias
    without = margin - (parts - parts.mean(0))[:, order[:-1]].cumsum(1)
    harmless = ((without > 0) != (margin > 0)).mean(0) <= tolerance
    dropped = order[: np.flatnonzero(harmless).max(initial=-1) + 1]
    kept = np.repeat(~np.isin(np.arange(len(widths)), dropped), widths)
    return weight * kept, bias + parts.mean(0)[dropped].sum()
