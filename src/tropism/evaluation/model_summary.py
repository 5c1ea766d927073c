"""An agent's networks as lists of layers, as text and as a picture."""

import dataclasses
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.q_critic import QCritic
from tropism.nn.backbone import Backbone
from tropism.nn.convolution import ImageEncoder
from tropism.nn.custom import UserModule
from tropism.nn.dynamics import Dynamics
from tropism.nn.encoders import Encoder
from tropism.nn.field_warnings import constant_fields
from tropism.nn.layers import MLP, Dense
from tropism.nn.normalization import Normalizer
from tropism.nn.pointers import ItemOutput
from tropism.nn.recurrent import Cell
from tropism.nn.tree import Tree
from tropism.policy.actor import Actor
from tropism.spaces.leaf import Leaf, format_numbers
from tropism.spaces.problem import Problem
from tropism.spaces.space import Space

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_NAMES = 12
"""The most field names that a label lists."""


@dataclasses.dataclass(frozen=True)
class Layer:
    label: str
    parameters: int = 0


def _size(module: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(eqx.filter(module, eqx.is_inexact_array)))


def _dense_label(layer: Dense | Tree | ItemOutput, role: str = "dense") -> str:
    if isinstance(layer, ItemOutput):
        return f"{role} {len(layer.dense.weight)} -> {', '.join(layer.scorers)}, by item"
    if isinstance(layer, Tree):
        kind = "constant" if layer.leaf_weight is None else "linear"
        sizes = f"{len(layer.weight)} -> {layer.leaf_bias.shape[1]}"
        return f"soft tree {sizes}, depth {layer.depth}, {kind} leaves"
    return "{} {} -> {}".format(role, *layer.weight.shape)


def _field_names(space: Space) -> str:
    names = [leaf.name.removeprefix(f"{space.name}.") for leaf in space.leaves]
    text = ", ".join(names[:_MAX_NAMES])
    return f"{text} and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else text


def _torso_layers(torso: MLP | UserModule) -> Iterator[Layer]:
    if isinstance(torso, UserModule):
        yield Layer(f"your {type(torso.module.unpack()).__name__}", _size(torso))
        return
    for i, layer in enumerate(torso.layers):
        norm = torso.norms[i : i + 1]
        activation = f"layer norm, {torso.activation}" if norm else torso.activation
        yield Layer(f"{_dense_label(layer)}, {activation}", _size((layer, norm)))


def _backbone_layers(backbone: Backbone) -> Iterator[Layer]:
    if isinstance(backbone.encoder, UserModule):
        yield from _torso_layers(backbone.encoder)
    elif isinstance(backbone.encoder, Encoder):
        for name, image in backbone.encoder.images.items():
            if not isinstance(image, ImageEncoder):
                yield Layer(f"{name}: {type(image).__name__}", _size(image))
                continue
            for layer in image.layers:
                size, _, inputs, outputs = layer.weight.shape
                shape = f"{size}x{size}, stride {layer.stride}, {inputs} -> {outputs}"
                yield Layer(f"{name}: convolution {shape}, relu", _size(layer))
            yield Layer(f"{name}: {_dense_label(image.output)}, relu", _size(image.output))
    if (sets := backbone.sets) is not None:
        for name, items in sets.items.items():
            yield Layer(f"{name}: each item -> {sets.item_size}, relu", _size(items))
        label = f"{len(sets.layers)} rounds of context, then each set's mean, maximum and size"
        yield Layer(label, _size((sets.fields, sets.layers)))
    yield from _recurrent_layers(backbone.memory)
    yield from _torso_layers(backbone.torso)


def _model_layers(model: Dynamics, observations: Space) -> list[Layer]:
    torso, head = jax.tree.map(lambda x: x[0], (model.torsos, model.heads.output))
    layers = [Layer(f"in: {_field_names(observations)}, the action")]
    layers += [*_recurrent_layers(model.memory), *_ensemble_layers(model.members, torso, head)]
    return [*layers, Layer("out: next observation, reward, termination")]


def _recurrent_layers(cell: Cell | None) -> Iterator[Layer]:
    if cell is not None:
        label = f"{type(cell).__name__} of {len(cell.recurrent)}, passed on beside its input"
        yield Layer(label, _size(cell))


def _ensemble_layers(count: int, torso: MLP | UserModule, head: Dense | Tree) -> Iterator[Layer]:
    for layer in [*_torso_layers(torso), Layer(_dense_label(head, "head"), _size(head))]:
        label = f"{count} x {layer.label}" if count > 1 else layer.label
        yield Layer(label, count * layer.parameters)


def _layers(network: Actor | Critic | QCritic | Dynamics, observations: Space) -> list[Layer]:
    if isinstance(network, Dynamics):
        return _model_layers(network, observations)
    layers = [Layer(f"in: {_field_names(observations)}"), *_backbone_layers(network.backbone)]
    if isinstance(network, Actor):
        head = Layer(_dense_label(network.head.output, "head"), _size(network.head))
        return [*layers, head, Layer(f"out: {_field_names(network.actions)}")]
    if isinstance(network, Critic):
        head = Layer(_dense_label(network.output, "head"), _size(network.output))
        return [*layers, head, Layer("out: value")]
    if any(leaf.continuous for leaf in network.actions.leaves):
        layers.append(Layer("in: the continuous actions", _size(network.item_actions)))
    layers += _ensemble_layers(len(network.heads), network.torsos[0], network.heads[0].output)
    return [*layers, Layer("out: Q-values")]


def networks(state: Any, observations: Space) -> dict[str, list[Layer]]:
    """Return the layers of each network in an algorithm's state, except for target networks."""
    kinds = Actor, Critic, QCritic, Dynamics
    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, kinds))
    named = {jax.tree_util.keystr(path[-1:], simple=True) or "actor": x for path, x in nodes}
    return {
        name: _layers(network, observations)
        for name, network in named.items()
        if isinstance(network, kinds) and "target" not in name
    }


def as_text(name: str, layers: list[Layer]) -> list[str]:
    lines = [f"{name}: {sum(layer.parameters for layer in layers):,} parameters"]
    width = max(len(layer.label) for layer in layers if layer.parameters)
    for i, layer in enumerate(layers):
        joint = "o" if i == 0 else "v" if i == len(layers) - 1 else "|"
        count = f"  {layer.parameters:>9,}" if layer.parameters else ""
        lines.append(f"  {joint} {layer.label:{width}}{count}".rstrip())
    return lines


def draw(by_name: dict[str, list[Layer]]) -> "Figure":
    from matplotlib.figure import Figure

    depth = max(map(len, by_name.values()))
    figure = Figure(figsize=(4.2 * len(by_name), 0.9 * depth + 0.6), layout="constrained")
    columns = figure.subplots(1, len(by_name), squeeze=False)[0]
    for axes, (name, layers) in zip(columns, by_name.items(), strict=True):
        axes.set(xlim=(-1, 1), ylim=(depth - 0.5, -0.5))
        axes.set_axis_off()
        axes.set_title(as_text(name, layers)[0], parse_math=False)
        above = None
        for i, layer in enumerate(layers):
            label = textwrap.fill(layer.label.replace("->", "\N{RIGHTWARDS ARROW}"), 44)
            if layer.parameters:
                label += f"\n{layer.parameters:,} parameters"
            color = "#dbe9f6" if layer.parameters else "#f0f0f0"
            box = {"boxstyle": "round,pad=0.4", "facecolor": color, "edgecolor": "#555555"}
            text = axes.text(0, i, label, ha="center", va="center", bbox=box, parse_math=False)
            if above is not None:
                ends = {"patchA": above.get_bbox_patch(), "patchB": text.get_bbox_patch()}
                axes.annotate("", (0, i), (0, i - 1), arrowprops={"arrowstyle": "->", **ends})
                text.set_zorder(2)
                above.set_zorder(2)
            above = text
    return figure


def statistics(normalizer: Normalizer) -> list[str]:
    """Return a line for each observed field, and one that names the constant elements."""
    lines = []
    for part, leaf in ((n, x) for n in normalizer.parts for x in n.space.plain):
        stats, scaling = part.statistics(leaf), part.scaling(leaf)
        moments = part.pixels.get(leaf.name) if stats is None else stats.moments
        if scaling is not None and moments is not None and np.any(moments.count > 0):
            mean, std = format_numbers(scaling.mean), format_numbers(moments.std)
            lines.append(f"  {leaf.name}: mean {mean}, standard deviation {std}")
    if constant := constant_fields(normalizer):
        lines.append(f"  Never varied, and so ignored: {', '.join(constant)}")
    return lines


def describe_spaces(problem: Problem, masked: Collection[str] = ()) -> list[str]:
    """Return a line for each field and action part. Those of a set's item are indented below it."""
    lines = list(_describe_leaves(problem.observations.leaves, "  "))
    for items in problem.observations.fixed_sets:
        kind = "ordered sequence" if items.ordered else "set"
        lines.append(f"  {items.name}: {kind} of {items.count} items")
        lines += _describe_leaves(items.item.leaves, "    ")
    for leaf in problem.actions.leaves:
        note = ", masked" if leaf.name in masked else ""
        lines.append(f"  {_describe(leaf)}{note}")
    return lines


def _describe_leaves(leaves: Sequence[Leaf], indent: str) -> Iterator[str]:
    for leaf in leaves:
        if not leaf.in_set:
            yield indent + _describe(leaf)
        for table in leaf.own_tables:
            for part in filter(None, (table, table.edges)):
                yield from _describe_leaves(part.item.leaves, f"{indent}  ")


def _describe(leaf: Leaf) -> str:
    text = f"{leaf.name}: {leaf.describe()}"
    return f"{text}, shape {leaf.shape}" if leaf.shape else text
