"""Tensorforce's networks, as the fields of a `Network`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tropism.compat.tensorforce.arguments import (
    Arguments,
    approximated,
    from_file,
    refusal,
    specified,
)

_OWN = "Write it as an Equinox module, and pass that to tropism.Network as encoder or torso"
_ENCODED = {
    "embedding": "a discrete state is one-hot encoded, and goes to the first dense layer",
    "conv1d": "the state is flattened",
    "pool1d": "the state is flattened",
    **dict.fromkeys(
        ["conv2d", "pool2d", "pooling"],
        "an image gets Tropism's convolutions, and any other state is flattened",
    ),
    **dict.fromkeys(["register", "retrieve"], "all states are joined before the first layer"),
}


class Shape(NamedTuple):
    fields: dict[str, Any]
    horizon: int | None = None
    """How far back a memory learns."""
    flattens: bool = False
    """Whether its layers are listed, and none of them is a convolution."""


def network(given: Any, *, several_states: bool) -> Shape:
    if isinstance(given := from_file(given), list | tuple):
        return _layered(given)
    kind, more = specified(given, "type", {})
    spec = Arguments("network", more)
    if kind in ("layered", "custom") or (kind is None and "layers" in spec):
        found = _layered(spec.take("layers"))
    elif kind in ("auto", None):
        size, horizon = spec.take("size", 64), spec.take("rnn", False)
        horizon = False if horizon is None else horizon
        hidden, last = [size] * spec.take("depth", 2), spec.take("final_size", None) or size
        hidden += [last] * spec.take("final_depth", 1) * several_states
        memory = {} if horizon is False else {"recurrent": "lstm", "recurrent_size": hidden[-1]}
        found = Shape({"hidden": hidden, **memory}, None if horizon is False else max(horizon, 1))
    else:
        raise refusal(f"the network {kind!r}", _OWN)
    spec.refuse("l2_regularization", "Give it to the agent", 0.0)
    spec.refuse("device", "Give it in config")
    spec.finish()
    return found


def _layered(layers: Any) -> Shape:
    if layers and isinstance(layers[0], list | tuple):
        approximated("network", "all states are joined, and go through its first and last branch")
        layers = [x for x in (*layers[0], *layers[-1] * (len(layers) > 1)) if not _routes(x)]
    fields: dict[str, Any] = {"hidden": []}
    activations, horizon, noted = list[Any](), None, set()
    for layer in layers:
        kind, given = specified(layer, "type", {})
        if not isinstance(kind, str):
            raise refusal(f"the layer {kind!r}", _OWN)
        if kind in _ENCODED:
            if kind not in noted:
                approximated(f"The layer {kind}", _ENCODED[kind])
            noted.add(kind)
            continue
        spec = Arguments(f"The layer {kind}", given)
        spec.take("name", None)
        if kind in ("dense", "linear"):
            if horizon is not None and "order" not in noted:
                approximated("network", "the memory comes after all the dense layers")
                noted.add("order")
            fields["hidden"].append(spec.take("size"))
            activations.append(spec.take("activation", "tanh") if kind == "dense" else "none")
            spec.approximate("initialization_scale", "Tropism's initialisation is used", 1.0)
        elif kind == "activation":
            after_none = activations[-1:] in (["none"], [None])
            activations[len(activations) - after_none :] = [spec.take("nonlinearity")]
        elif kind in ("lstm", "gru", "rnn") and horizon is None:
            fields["recurrent"] = spec.take("cell") if kind == "rnn" else kind
            fields["recurrent_size"], horizon = spec.take("size"), max(spec.take("horizon"), 1)
            spec.approximate("activation", "the memory uses tanh", "tanh")
        elif kind not in ("dropout", "flatten"):
            raise refusal(f"the layer {kind!r} there", _OWN)
        if rate := spec.take("rate" if kind == "dropout" else "dropout", 0.0):
            fields["dropout"] = rate
        spec.approximate("bias", "every layer has a bias", True)
        spec.refuse("vars_trainable", _OWN, True)
        spec.refuse("l2_regularization", "Give it to the agent", 0.0)
        spec.finish()
    if "dropout" in fields:
        approximated("dropout", "it applies after each dense layer, while the critic learns")
    used = [name.replace("-", "_") for name in activations if name not in ("none", None)]
    if len(set(used)) > 1 or len(used) < len(activations):
        approximated("activation", f"every dense layer uses {(used or ['tanh'])[0]}")
    return Shape({**fields, "activation": (used or ["tanh"])[0]}, horizon, "conv2d" not in noted)


def _routes(layer: Any) -> bool:
    return isinstance(layer, Mapping) and layer.get("type") in ("register", "retrieve")
