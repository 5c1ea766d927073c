"""Translates Tensorforce's networks into the fields of a `Network`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tropism.compat.tensorforce.arguments import (
    Arguments,
    from_file,
    read_spec,
    unsupported_error,
    warn_inexact,
)

_USE_EQUINOX = "Write it as an Equinox module, and pass that to tropism.Network as encoder or torso"
_IMAGES = "an image gets Tropism's convolutions, and any other state is flattened"
_APPROXIMATED_LAYERS = {
    "embedding": "a discrete state is one-hot encoded, and goes to the first dense layer",
    **dict.fromkeys(["conv1d", "pool1d"], "the state is flattened"),
    **dict.fromkeys(["conv2d", "pool2d", "pooling"], _IMAGES),
    **dict.fromkeys(["register", "retrieve"], "all states are joined before the first layer"),
}


class NetworkSpec(NamedTuple):
    fields: dict[str, Any]
    horizon: int | None = None
    """The number of steps that a recurrent layer backpropagates through."""
    flattens: bool = False
    """Whether the network is a list of layers without a convolution."""


def translate_network(source: Any, *, several_states: bool) -> NetworkSpec:
    if isinstance(source := from_file(source), list | tuple):
        return _translate_layers(source)
    kind, arguments = read_spec(source, "type", {})
    spec = Arguments("network", arguments)
    if kind in ("layered", "custom") or (kind is None and "layers" in spec):
        result = _translate_layers(spec.take("layers"))
    elif kind in ("auto", None):
        size, horizon = spec.take("size", 64), spec.take("rnn", False)
        horizon = False if horizon is None else horizon
        hidden, last = [size] * spec.take("depth", 2), spec.take("final_size", None) or size
        final_layers = [last] * spec.take("final_depth", 1)
        fields: dict[str, Any] = {"hidden": hidden + final_layers if several_states else hidden}
        if horizon is not False:
            fields |= {"recurrent": "lstm", "recurrent_size": fields["hidden"][-1]}
        result = NetworkSpec(fields, None if horizon is False else max(horizon, 1))
    else:
        raise unsupported_error(f"the network {kind!r}", _USE_EQUINOX)
    spec.refuse("l2_regularization", "Give it to the agent", 0.0)
    spec.refuse("device", "Give it in config")
    spec.finish()
    return result


def _translate_layers(layers: Any) -> NetworkSpec:
    if layers and isinstance(layers[0], list | tuple):
        warn_inexact("network", "all states are joined, and go through its first and last branch")
        joined = [*layers[0], *layers[-1]] if len(layers) > 1 else layers[0]
        layers = [layer for layer in joined if not _is_routing_layer(layer)]
    fields: dict[str, Any] = {"hidden": []}
    activations, horizon, warned = list[Any](), None, set()
    for layer in layers:
        kind, arguments = read_spec(layer, "type", {})
        if not isinstance(kind, str):
            raise unsupported_error(f"the layer {kind!r}", _USE_EQUINOX)
        if kind in _APPROXIMATED_LAYERS:
            if kind not in warned:
                warn_inexact(f"The layer {kind}", _APPROXIMATED_LAYERS[kind])
            warned.add(kind)
            continue
        spec = Arguments(f"The layer {kind}", arguments)
        spec.take("name", None)
        if kind in ("dense", "linear"):
            if horizon is not None and "order" not in warned:
                warn_inexact("network", "the recurrent layer comes after all the dense layers")
                warned.add("order")
            fields["hidden"].append(spec.take("size"))
            activations.append(spec.take("activation", "tanh") if kind == "dense" else "none")
            spec.approximate("initialization_scale", "Tropism's initialisation is used", 1.0)
        elif kind == "activation":
            after_none = activations[-1:] in (["none"], [None])
            activations[len(activations) - after_none :] = [spec.take("nonlinearity")]
        elif kind in ("lstm", "gru", "rnn") and horizon is None:
            fields["recurrent"] = spec.take("cell") if kind == "rnn" else kind
            fields["recurrent_size"], horizon = spec.take("size"), max(spec.take("horizon"), 1)
            spec.approximate("activation", "the recurrent layer uses tanh", "tanh")
        elif kind not in ("dropout", "flatten"):
            raise unsupported_error(f"the layer {kind!r} there", _USE_EQUINOX)
        if rate := spec.take("rate" if kind == "dropout" else "dropout", 0.0):
            fields["dropout"] = rate
        spec.approximate("bias", "every layer has a bias", True)
        spec.refuse("vars_trainable", _USE_EQUINOX, True)
        spec.refuse("l2_regularization", "Give it to the agent", 0.0)
        spec.finish()
    if "dropout" in fields:
        warn_inexact("dropout", "it applies after each dense layer, while the critic learns")
    used = [name.replace("-", "_") for name in activations if name not in ("none", None)]
    fields["activation"] = used[0] if used else "tanh"
    if len(set(used)) > 1 or len(used) < len(activations):
        warn_inexact("activation", f"every dense layer uses {fields['activation']}")
    return NetworkSpec(fields, horizon, "conv2d" not in warned)


def _is_routing_layer(layer: Any) -> bool:
    return isinstance(layer, Mapping) and layer.get("type") in ("register", "retrieve")
