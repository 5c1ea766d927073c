"""An agent's networks as lists of layers, as text and as a picture."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np

from tropism.algorithms.common.critic import Critic
from tropism.algorithms.common.q_critic import QCritic
from tropism.nn.convolution import ImageEncoder
from tropism.nn.custom import UserModule
from tropism.nn.dynamics import Dynamics
from tropism.nn.encoders import Encoder
from tropism.nn.field_warnings import constant_fields
from tropism.nn.layers import MLP, Dense
from tropism.nn.network import Backbone
from tropism.nn.normalization import Normalizer
from tropism.nn.recurrent import Cell
from tropism.nn.tree import Tree
from tropism.policy.actor import Actor
from tropism.spaces.leaf import Leaf, format_numbers
from tropism.spaces.space import Space

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN = 12
"""Of a longer list of fields or numbers, only this many are shown."""


@dataclasses.dataclass(frozen=True)
class Layer:
    label: str
    parameters: int = 0


def _count(module: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(eqx.filter(module, eqx.is_inexact_array)))


def _dense(layer: Dense | Tree, what: str = "dense") -> str:
    if isinstance(layer, Tree):
        kind = "constant" if layer.leaf_weight is None else "linear"
        sizes = f"{len(layer.weight)} -> {layer.leaf_bias.shape[1]}"
        return f"soft tree {sizes}, depth {layer.depth}, {kind} leaves"
    return "{} {} -> {}".format(what, *layer.weight.shape)


def _names(space: Space) -> str:
    names = [leaf.name.removeprefix(f"{space.name}.") for leaf in space.leaves]
    return ", ".join(names[:_SHOWN]) + f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)


def _torso(torso: MLP | UserModule) -> Iterator[Layer]:
    if isinstance(torso, UserModule):
        yield Layer(f"your {type(torso.module.unpack()).__name__}", _count(torso))
        return
    for i, layer in enumerate(torso.layers):
        norm = torso.norms[i : i + 1]
        label = ", ".join([_dense(layer), *["layer norm"] * len(norm), torso.activation])
        yield Layer(label, _count((layer, norm)))


def _backbone(backbone: Backbone) -> Iterator[Layer]:
    if isinstance(backbone.encoder, UserModule):
        yield from _torso(backbone.encoder)
    elif isinstance(backbone.encoder, Encoder):
        for name, image in backbone.encoder.images.items():
            if not isinstance(image, ImageEncoder):
                yield Layer(f"{name}: {type(image).__name__}", _count(image))
                continue
            for layer in image.layers:
                size, _, inputs, outputs = layer.weight.shape
                shape = f"{size}x{size}, stride {layer.stride}, {inputs} -> {outputs}"
                yield Layer(f"{name}: convolution {shape}, relu", _count(layer))
            yield Layer(f"{name}: {_dense(image.output)}, relu", _count(image.output))
    yield from _memory(backbone.memory)
    yield from _torso(backbone.torso)


def _model(model: Dynamics, observations: Space) -> list[Layer]:
    torso, head = jax.tree.map(lambda x: x[0], (model.torsos, model.heads.output))
    layers = [Layer(f"in: {_names(observations)}, the action"), *_memory(model.memory)]
    layers += _copies(model.members, torso, head)
    return [*layers, Layer("out: next observation, reward, termination")]


def _memory(cell: Cell | None) -> Iterator[Layer]:
    if cell is not None:
        label = f"{type(cell).__name__} of {len(cell.recurrent)}, passed on beside its input"
        yield Layer(label, _count(cell))


def _copies(count: int, torso: MLP | UserModule, head: Dense | Tree) -> Iterator[Layer]:
    for layer in [*_torso(torso), Layer(_dense(head, "head"), _count(head))]:
        yield Layer(f"{count} x " * (count > 1) + layer.label, count * layer.parameters)


def _layers(network: Actor | Critic | QCritic | Dynamics, observations: Space) -> list[Layer]:
    if isinstance(network, Dynamics):
        return _model(network, observations)
    layers = [Layer(f"in: {_names(observations)}"), *_backbone(network.backbone)]
    if isinstance(network, Actor):
        head = Layer(_dense(network.head.output, "head"), _count(network.head))
        return [*layers, head, Layer(f"out: {_names(network.actions)}")]
    if isinstance(network, Critic):
        head = Layer(_dense(network.output, "head"), _count(network.output))
        return [*layers, head, Layer("out: value")]
    if any(leaf.continuous for leaf in network.actions.leaves):
        layers.append(Layer("in: the action's numbers"))
    layers += _copies(len(network.heads), network.torsos[0], network.heads[0].output)
    return [*layers, Layer("out: Q-values")]


def networks(state: Any, observations: Space) -> dict[str, list[Layer]]:
    """Those in an algorithm's state, apart from target networks, which are their copies."""
    kinds = Actor, Critic, QCritic, Dynamics
    found = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, kinds))
    named = {jax.tree_util.keystr(path[-1:], simple=True) or "actor": x for path, x in found}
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


def draw(found: dict[str, list[Layer]]) -> "Figure":
    from matplotlib.figure import Figure

    depth = max(map(len, found.values()))
    figure = Figure(figsize=(4.2 * len(found), 0.9 * depth + 0.6), layout="constrained")
    columns = figure.subplots(1, len(found), squeeze=False)[0]
    for axes, (name, layers) in zip(columns, found.items(), strict=True):
        axes.set(xlim=(-1, 1), ylim=(depth - 0.5, -0.5))
        axes.set_axis_off()
        axes.set_title(as_text(name, layers)[0], parse_math=False)
        above = None
        for i, layer in enumerate(layers):
            label = textwrap.fill(layer.label.replace("->", "\N{RIGHTWARDS ARROW}"), 44)
            label += f"\n{layer.parameters:,} parameters" * bool(layer.parameters)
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
    """A line for each field that has been seen, and one that names the constant elements."""
    lines = []
    for leaf in normalizer.space.leaves:
        found, scaling = normalizer.statistics(leaf), normalizer.scaling(leaf)
        moments = normalizer.pixels.get(leaf.name) if found is None else found.moments
        if scaling is not None and moments is not None and np.any(moments.count > 0):
            mean, std = format_numbers(scaling.mean), format_numbers(moments.std)
            lines.append(f"  {leaf.name}: mean {mean}, standard deviation {std}")
    if constant := constant_fields(normalizer):
        lines.append(f"  Never varied, and so ignored: {', '.join(constant)}")
    return lines


def describe_leaf(leaf: Leaf) -> str:
    return f"{leaf.describe()}, shape {leaf.shape}" if leaf.shape else leaf.describe()
