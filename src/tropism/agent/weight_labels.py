"""Labels for the rows and columns of those weights whose shapes depend on the spaces.

A label names what a row reads or a column gives, so `transfer` can match weights across spaces.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tropism.algorithms.common.q_critic import QCritic
from tropism.nn.backbone import Backbone
from tropism.nn.encoders import Encoder, FlattenEncoder, output_size
from tropism.nn.heads import Head, ProductHead
from tropism.nn.items import COUNT_FEATURES, ORDER_FEATURES, ItemEncoder
from tropism.nn.layers import MLP
from tropism.nn.leaf_networks import network_for
from tropism.nn.normalization import Normalizer, missing_flag_fields
from tropism.nn.pointers import PAIR_RANK, ItemOutput
from tropism.nn.q_head import QHead
from tropism.nn.sets import summary_size
from tropism.nn.tree import Tree
from tropism.spaces.actions import ActionSpace
from tropism.spaces.leaf import Leaf
from tropism.spaces.space import Space


class Label(NamedTuple):
    """One input or output: `role` of the element `index` of the field or action part `name`."""

    name: str
    index: Any
    role: Any = None


Labels = Sequence[Label]
MEAN, SPREAD, ACTION = "mean", "spread", "action"
"""The roles of a continuous action's two parameters in a policy, and of its input to a critic."""


class Axes(NamedTuple):
    """The labels of an array's first axis, which is read, and of its last, which is given."""

    inputs: Labels | None = None
    outputs: Labels | None = None


Entries = Iterator[tuple[str, Axes]]


def label_weights(state: Any) -> dict[str, Axes]:
    """Return the labelled arrays of a state, by the names that `name_arrays` gives them."""

    def is_network(node: Any) -> bool:
        return "backbone" in (node if isinstance(node, dict) else getattr(node, "__dict__", ()))

    entries = dict[str, Axes]()
    for path, node in jax.tree.leaves_with_path(state, is_leaf=is_network):
        if is_network(node):
            prefix = jax.tree_util.keystr(path, simple=True, separator="/")
            entries |= dict(_under(prefix, _network(node)))
    return entries


def _under(prefix: str, entries: Entries) -> Entries:
    return ((f"{prefix}/{name}".lstrip("/"), axes) for name, axes in entries)


def _numbered(name: str, count: int, role: Any = None) -> list[Label]:
    return [Label(name, i, role) for i in range(count)]


def _elements(leaf: Leaf, role: Any = None) -> list[Label]:
    return [Label(leaf.name, short_index(index), role) for index in np.ndindex(leaf.shape)]


def short_index(index: Sequence[int]) -> tuple[int, ...]:
    """Drop an index's trailing zeros, so that an element keeps its label when an axis is added."""
    return tuple(np.trim_zeros(list(index), "b"))


def option_labels(actions: ActionSpace, leaf: Leaf) -> list[Label]:
    """Label a discrete leaf's options by the user's values, and a `MultiDiscrete` by element."""
    elements, (whole, _, index) = _elements(leaf), leaf.name.rpartition(".")
    if leaf in actions.parts and leaf.name not in _plain_names(actions):
        elements = [Label(whole, short_index([int(index)]))]
    rows = zip(elements, leaf.option_values(), leaf.option_counts(), strict=True)
    return [x._replace(role=value) for x, values, n in rows for value in values or range(n)]


def _plain_names(actions: ActionSpace) -> list[str]:
    return [leaf.name for leaf in ActionSpace(actions.gymnasium).leaves]


def _network(node: Any) -> Entries:
    parts = node if isinstance(node, dict) else vars(node)
    entries, features = _backbone(parts["backbone"], parts["backbone"].encoder.space)
    yield from _under("backbone", iter(entries))
    if "normalizer" in parts:
        yield from _under("normalizer", _normalizer(parts["normalizer"]))
    if "head" in parts:
        yield from _under("head", _head(parts["head"], features))
    elif "output" in parts:
        yield "output/weight", Axes(features)
    elif isinstance(node, QCritic):
        for leaf in node.actions.boxes.values():
            pooled = _numbered(leaf.name, summary_size(node.backbone.item_size))
            features = features + (pooled if leaf.targets else _elements(leaf, ACTION))
        for i, (torso, head) in enumerate(zip(node.torsos, node.heads, strict=True)):
            entries, hidden = _torso(torso, features)
            yield from _under(f"torsos/{i}", iter(entries))
            yield from _under(f"heads/{i}", _head(head, hidden))


def _normalizer(normalizer: Normalizer) -> Entries:
    if normalizer.numbers is not None:
        labels = [x for leaf in normalizer.standardized for x in _elements(leaf)]
        for path, _ in jax.tree.leaves_with_path(normalizer.numbers.tree()):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            yield f"numbers/{name}", Axes(outputs=labels)
    for name, inner in normalizer.items.items():
        yield from _under(f"items/{name}", _normalizer(inner))


def _encoded(encoder: Any, space: Space) -> list[Label]:
    """Label the vector that an encoder makes of the fields outside sets."""
    if not isinstance(encoder, Encoder | FlattenEncoder):
        return _numbered("your encoder", output_size(encoder, space))
    labels, images = [], getattr(encoder, "images", {})
    for leaf in getattr(encoder, "leaves", space.plain):
        network = network_for(leaf)
        if leaf.name in images:
            inputs = jax.eval_shape(
                lambda x, n=network: n.to_input(x, None), space.zeros(1)[leaf.name]
            )
            size = jax.eval_shape(images[leaf.name].__call__, inputs).size
            labels += _numbered(leaf.name, size, leaf.shape)
        else:
            labels += [Label(leaf.name, short_index(i), role) for i, role in network.input_labels]
    flagged = missing_flag_fields(space).values()
    return labels + [x for leaf in flagged for x in _elements(leaf, "is missing")]


def _backbone(backbone: Backbone, space: Space) -> tuple[list[tuple[str, Axes]], list[Label]]:
    """Return the backbone's labelled arrays, and the labels of its features."""
    entries, labels = [], _encoded(backbone.encoder, space)
    if (sets := backbone.sets) is not None:
        readers = ["sets/fields", *(f"sets/layers/{i}/fields" for i in range(len(sets.layers)))]
        entries += [(f"{name}/weight", Axes(labels)) for name in readers]
        for name, encoder in sorted(sets.items.items()):
            entries += _under(f"sets/items/{name}", _items(encoder))
            labels = labels + _numbered(name, summary_size(sets.item_size), "summary")
    if backbone.memory is not None:
        entries.append(("memory/input/weight", Axes(labels)))
        labels = labels + _numbered("memory", len(backbone.memory.recurrent))
    of_torso, features = _torso(backbone.torso, labels, backbone.size)
    return [*entries, *_under("torso", iter(of_torso))], features


def _items(encoder: ItemEncoder) -> Entries:
    labels, size = _encoded(encoder.encoder, encoder.encoder.space), len(encoder.input.bias)
    for name, child in sorted(encoder.children.items()):
        labels += _numbered(name, size + COUNT_FEATURES, "summary")
        yield from _under(f"children/{name}", _items(child))
    if encoder.ordered:
        neighbours = [x._replace(role=(step, x.role)) for step in (-1, 1) for x in labels]
        labels += neighbours + _numbered("order", ORDER_FEATURES)
    yield "input/weight", Axes(labels)
    if encoder.edges is not None:
        yield from _under("edges", _items(encoder.edges))


def _torso(torso: Any, labels: list[Label], size: int = 0) -> tuple[list[tuple[str, Axes]], Any]:
    if not isinstance(torso, MLP):
        return [], _numbered("hidden", size) or None
    if not torso.layers:
        return [], labels
    return [("layers/0/weight", Axes(labels))], _numbered("hidden", len(torso.layers[-1].bias))


def _head(head: Any, features: Labels | None) -> Entries:
    actions = head.branches.actions if isinstance(head, QHead) else head.actions
    outputs = [Label("value", 0)] if isinstance(head, QHead) else []
    outputs += [label for leaf in actions.leaves for label in _outputs(head, actions, leaf)]
    if isinstance(layer := head.output, Tree):
        yield from ((f"output/{name}", Axes(features)) for name in ("weight", "terms"))
        yield "output/leaf_weight", Axes(features, outputs)
        yield "output/leaf_bias", Axes(outputs=outputs)
    else:
        scorers: Mapping[str, Any] = layer.scorers if isinstance(layer, ItemOutput) else {}
        outputs = [label for label in outputs if label.name not in scorers]
        yield "output/weight", Axes(features, outputs)
        yield "output/bias", Axes(outputs=outputs)
        for leaf in (leaf for leaf in actions.leaves if leaf.name in scorers):
            yield from _under(f"output/scorers/{leaf.name}", _scorer(actions, leaf, features))
    for leaf in actions.boxes.values():
        if not leaf.targets:
            yield f"log_std/{leaf.name}", Axes(outputs=_elements(leaf, SPREAD))


def _outputs(head: Head, actions: ActionSpace, leaf: Leaf) -> list[Label]:
    """Label one leaf's outputs. The role of a discrete one is the user's value of its option."""
    if leaf.targets:
        return []
    if leaf.continuous and isinstance(head, QHead):
        bins = head.branches.bins or 0
        return [x._replace(role=(i, bins)) for x in _elements(leaf) for i in range(bins)]
    if leaf.continuous:
        roles = [MEAN, SPREAD] if isinstance(head, ProductHead) and not head.log_std else [MEAN]
        roles = ["alpha", "beta"] if getattr(head, "family", None) == "beta" else roles
        return [label for role in roles for label in _elements(leaf, role)]
    if leaf.mask_size == leaf.size and not (leaf.single_choice or isinstance(head, QHead)):
        return _elements(leaf)
    return option_labels(actions, leaf)


def _scorer(actions: ActionSpace, leaf: Any, features: Labels | None) -> Entries:
    halves = getattr(leaf, "halves", [leaf])
    for side, half, axis in zip(("rows", "columns"), halves, leaf.axes, strict=False):
        yield f"{side}/hidden/context/weight", Axes(features)
        if axis.extra:
            yield f"{side}/options", Axes(option_labels(actions, half)[: axis.extra])
    if leaf.single_choice:
        outputs = _numbered("product", PAIR_RANK * (len(halves) - 1)) + _numbered("score", 1)
        yield from ((f"rows/output/{name}", Axes(None, outputs)) for name in ("weight", "bias"))
