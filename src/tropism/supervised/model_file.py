"""Saving and loading of a fitted model. docs/fit.md describes the format."""

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tropism.core.jit_arguments import Static
from tropism.core.settings import custom_fields
from tropism.core.types import HostArray
from tropism.nn.network import Network, SoftTree
from tropism.spaces.saved import space_from_json
from tropism.spaces.space import Space
from tropism.storage import naming, tensor_file
from tropism.supervised.initial import predictor_shapes
from tropism.supervised.inputs import Inputs
from tropism.supervised.predictor import Predictor
from tropism.supervised.targets import OutputLoss, Target
from tropism.supervised.trainer import History
from tropism.utils.errors import TropismError

Parts = tuple[Network, Inputs, list[Target], Predictor, History]
"""The arguments of `Model`."""


def save(path: Path, parts: Parts) -> None:
    network, inputs, targets, predictor, history = parts
    arrays, descriptions = naming.name_arrays(predictor), []
    for number, target in enumerate(targets):
        loss, kind = target.loss, target.loss.kind.value
        stats = {"mean": loss.mean, "std": loss.std, "weight": loss.weight, "offset": target.offset}
        arrays |= {f"targets/{number}/{name}": np.asarray(x) for name, x in stats.items()}
        descriptions.append(
            {
                "name": target.name,
                "loss": None if callable(kind) else kind,
                "shape": loss.shape,
                "classes": None if target.classes is None else _labels_to_json(target.classes),
                "stepwise": target.stepwise,
            }
        )
    header = {
        "kind": "model",
        "version": metadata.version("tropism"),
        "network": network.to_json(),
        "input_space": inputs.space.to_json(),
        "options": {name: _labels_to_json(x) for name, x in inputs.options.items()},
        "sequences": inputs.sequences,
        "targets": descriptions,
        "history": history,
    }
    tensor_file.write_arrays(path, arrays, header)


def load(path: Path, network: Network | None, loss: Any) -> Parts:
    arrays, header = tensor_file.read_arrays(path, "model")
    try:
        network = _load_network(header["network"], network, path)
        space = Space(space_from_json(header["input_space"]), "input", network.missing)
        options = {name: _labels_from_json(x) for name, x in header["options"].items()}
        inputs = Inputs(space, options, header["sequences"])
        targets = [_load_target(i, x, arrays, loss) for i, x in enumerate(header["targets"])]
        history = list(header["history"])
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise TropismError(f"{path} does not hold a model that Tropism saved: {error!r}") from None
    width = sum(len(target.loss.mean) for target in targets)
    predictor = naming.fill(predictor_shapes(network, space, width), arrays)
    return network, inputs, targets, predictor, history


def _load_network(saved: dict[str, Any], network: Network | None, path: Path) -> Network:
    """Return the saved settings, with the user's own modules from `network`."""
    modules: dict[str, Any] = {name: getattr(network, name, None) for name in custom_fields(saved)}
    if absent := [name for name, module in modules.items() if module is None]:
        raise TropismError(
            f"{path} was fitted with your own {' and '.join(absent)}, and files hold no code. "
            "Pass the settings again: Model.load(path, network=...)."
        )
    return (SoftTree if "depth" in saved else Network)(**saved | modules)


def _load_target(i: int, saved: dict[str, Any], arrays: dict[str, HostArray], loss: Any) -> Target:
    """Rebuild a target, and remove its arrays from `arrays`."""
    mean, std, weight, offset = (
        arrays.pop(f"targets/{i}/{name}") for name in ("mean", "std", "weight", "offset")
    )
    if isinstance(loss, Mapping):
        loss = loss.get(saved["name"].removeprefix("target."))
    kind = saved["loss"] or (loss if callable(loss) else _missing_loss)
    output_loss = OutputLoss(mean, std, weight, Static(kind), tuple(saved["shape"]))
    classes = None if saved["classes"] is None else _labels_from_json(saved["classes"])
    return Target(saved["name"], output_loss, classes, saved["stepwise"], offset)


def _missing_loss(prediction: Any, target: Any) -> NoReturn:
    raise TropismError(
        "The model was fitted with a loss of your own, and files hold no code. To evaluate it or "
        "fit it further, pass that again: Model.load(path, loss=...)."
    )


def _labels_to_json(labels: HostArray) -> dict[str, Any]:
    dtype = "str" if labels.dtype.kind == "U" else labels.dtype.name
    return {"dtype": dtype, "values": labels.tolist()}


def _labels_from_json(saved: dict[str, Any]) -> HostArray:
    return np.array(saved["values"], saved["dtype"])
