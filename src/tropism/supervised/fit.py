"""`fit`: supervised training of a network or a tree."""

import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from tropism.nn.field_warnings import outlier_warnings
from tropism.nn.network import Network
from tropism.optim.optimizer import OPTIMIZERS
from tropism.supervised import tree_fitting
from tropism.supervised.initial import init_predictor, predictor_shapes, require_memory
from tropism.supervised.inputs import Inputs, named_arrays
from tropism.supervised.model import Model
from tropism.supervised.predictor import Predictor
from tropism.supervised.targets import Target
from tropism.supervised.trainer import FitConfig, epochs_for, fit_normalizer
from tropism.utils.errors import TropismError, suggest, warn
from tropism.utils.parsing import read_count, read_number
from tropism.utils.runtime import use_cache

_DEFAULT_STEPS, _MIN_EPOCHS, _MAX_EPOCHS = 6000, 10, 1000


def fit(
    network: Network | Model,
    inputs: Any,
    targets: Any,
    *,
    lengths: Any = None,
    last: bool | Collection[str] = (),
    loss: Any = None,
    weights: Mapping[str, float] | None = None,
    validation: float | tuple[Any, ...] = 0.1,
    patience: int | None = None,
    epochs: int | None = None,
    batch_size: int = 256,
    learning_rate: float = 3e-3,
    optimizer: str | Callable[..., Any] = "adam",
    seed: int = 0,
) -> Model:
    """Train a network to predict the targets from the inputs.

    Args:
        network: A `Network` or a `SoftTree`, or a `Model` to continue from, which is not modified.
        inputs: An array with a row for each example, or a dict or data frame of such arrays.
        targets: The values to predict, in any of the forms that `inputs` accepts.
        lengths: For sequences, the unpadded length of each. The inputs' second axis is then time.
        last: The targets that apply only to a sequence's last step, whatever their shape. By
            default, those are the ones whose shape does not begin with `[sequences, steps]`.
        loss: `"squared"`, `"absolute"`, `"huber"`, `"cross_entropy"`, a JAX function of one
            prediction and its target, or a dict of these by target. The default is squared for
            floats and cross-entropy otherwise. Many different integers need an explicit loss.
        weights: Each target's weight in the loss. Numeric targets are standardised first.
        validation: The share of the examples to hold out, or `(inputs, targets[, lengths])`. The
            weights of the epoch with the lowest validation loss are kept.
        patience: Stop after this many epochs without a new best. By default, a third of `epochs`.
        epochs: By default, as many as make about 6,000 gradient steps, from 10 to 1,000.
        batch_size: The number of examples, or sequences, in one gradient step.
        learning_rate: The initial learning rate. It decays to a fiftieth by the last epoch.
        optimizer: An optimiser's name or an Optax factory, as for an algorithm.
        seed: The seed for the initial weights, the held-out examples and the shuffling.
    """
    batch_size = read_count("batch_size", batch_size)
    rate = read_number("learning_rate", learning_rate, 0)
    rng = np.random.default_rng(read_count("seed", seed, minimum=0))
    optimizer = optimizer.lower() if isinstance(optimizer, str) else optimizer
    if not callable(optimizer) and optimizer not in list(OPTIMIZERS):
        raise TropismError(f"There is no optimizer {optimizer!r}. {suggest(optimizer, OPTIMIZERS)}")
    model = network
    use_cache()
    if not isinstance(model, Network | Model):
        raise TropismError(f"network must be a Network, a SoftTree or a Model, got {network!r}.")
    if isinstance(model, Network):
        if model.recurrent and lengths is None:
            raise TropismError("A recurrent network needs sequences. Give their lengths.")
        for name in ("ignore", "codes", "images", "sets", "ordered", "pointers", "joint"):
            if getattr(model, name) or (name == "images" and model.images is not None):
                raise TropismError(f"{name} is for agents. fit reads all its inputs as they are.")
        layout = Inputs.of(inputs, lengths, model.missing)
        valid = layout.read(inputs, lengths)[1]
        outputs = _make_targets(layout, valid, targets, last, loss, weights)
        width = sum(len(target.loss.mean) for target in outputs)
        key = jax.random.key(rng.integers(2**31), impl="threefry2x32")
        require_memory(predictor_shapes(model, layout.space, width), batch_size * valid.shape[1])
        model = Model(model, layout, outputs, init_predictor(model, layout.space, width, key), [])

    examples, held_out = model._examples(inputs, targets, lengths), None
    if isinstance(validation, tuple | list) and len(validation) in (2, 3):
        held_out = model._examples(*validation)
    elif not (isinstance(validation, numbers.Real) and 0 <= float(validation) < 1):
        raise TropismError("validation must be a share below 1, or (inputs, targets[, lengths]).")
    elif count := int(validation * len(examples.valid)):
        order = rng.permutation(len(examples.valid))
        examples, held_out = examples.take(order[count:]), examples.take(order[:count])

    predictor, count = model._predictor, len(examples.valid)
    if model is not network:
        normalizer = fit_normalizer(predictor.normalizer, examples)
        predictor = Predictor(normalizer, predictor.backbone, predictor.output)
        for message in outlier_warnings(normalizer).values():
            warn(message, stacklevel=2)
    else:
        require_memory(predictor, batch_size * examples.valid.shape[1])
    default = min(max(epochs_for(_DEFAULT_STEPS, count, batch_size), _MIN_EPOCHS), _MAX_EPOCHS)
    epochs = default if epochs is None else read_count("epochs", epochs)
    max_wait = epochs / 3 if patience is None else read_count("patience", patience)
    config = FitConfig(epochs, batch_size, rate or 0.0, optimizer, max_wait)
    settings = model.network
    trained = tree_fitting.train(predictor, settings, model._loss, examples, held_out, config, rng)
    return Model(settings, model._inputs, model._targets, *trained)


def _make_targets(
    inputs: Inputs, valid: Any, targets: Any, last: Any, loss: Any, weights: Any
) -> list[Target]:
    arrays = named_arrays(targets, "target")
    keys = [name.removeprefix("target.") for name in arrays]
    if not (weights is None or isinstance(weights, Mapping)):
        raise TropismError("weights must be a dict by target. Examples cannot be weighted.")
    losses = loss if isinstance(loss, Mapping) else dict.fromkeys(keys, loss)
    if isinstance(last, bool):
        last = keys if last else []
    elif isinstance(last, str):
        last = [last]
    for argument, names in [("loss", losses), ("weights", weights or {}), ("last", last)]:
        if unknown := [name for name in names if name not in keys]:
            hint = suggest(unknown[0], keys)
            raise TropismError(f"{argument} names {unknown[0]!r}, which is no target. {hint}")
    return [
        Target.of(
            name,
            array,
            valid,
            inputs.sequences and array.shape[:2] == valid.shape and key not in last,
            losses.get(key),
            read_number(f"weights[{key!r}]", (weights or {}).get(key, 1.0), 0) or 0.0,
        )
        for key, (name, array) in zip(keys, arrays.items(), strict=True)
    ]
