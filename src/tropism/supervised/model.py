"""`Model`, the trained network that `fit` returns."""

import functools
import os
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tropism.core.types import HostArray
from tropism.explain import conditions
from tropism.explain.conditions import Namer
from tropism.explain.decisions import ContinuousOutput, DiscreteOutput, Output
from tropism.explain.rules import Decide, Rules, require_tree
from tropism.nn.network import Network
from tropism.nn.tree import Tree
from tropism.supervised import model_file
from tropism.supervised.inputs import Inputs, named_arrays, pad, require_names
from tropism.supervised.predictor import Examples, Predictor
from tropism.supervised.targets import CROSS_ENTROPY, Target, WeightedLoss
from tropism.supervised.trainer import History, map_blocks, mean_terms
from tropism.utils.errors import TropismError
from tropism.utils.runtime import use_cache


class Model:
    """A network that `fit` has trained. It takes inputs and `lengths` in the form that `fit` did.

    Attributes:
        network: The network's settings.
        history: For each epoch of the last `fit`, the `loss` and any `validation_loss`.
    """

    def __init__(
        self,
        network: Network,
        inputs: Inputs,
        targets: list[Target],
        predictor: Predictor,
        history: History,
    ) -> None:
        self.network, self.history = network, history
        self._inputs, self._targets, self._predictor = inputs, targets, predictor
        self._loss = WeightedLoss(tuple(target.loss for target in targets))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which holds no code, for `Model.load`."""
        parts = self.network, self._inputs, self._targets, self._predictor, self.history
        model_file.save(Path(path).expanduser(), parts)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, network: Network | None = None, loss: Any = None
    ) -> Self:
        """Load a file that `save` wrote. Nothing in it is run or imported.

        Args:
            path: The file.
            network: If the model has an `encoder` or a `torso` of your own, settings that hold it.
            loss: A loss function of your own, as `fit` took it. `predict` does not need it.
        """
        use_cache()
        return cls(*model_file.load(Path(path).expanduser(), network, loss))

    def predict(self, inputs: Any, lengths: Any = None, *, mixture: bool = False) -> Any:
        """Predict numbers in your units, or the likeliest labels, in the form of the targets.

        A tree follows its most probable leaf, or with `mixture` averages over all of them.
        """
        pairs = zip(self._targets, self._predict(inputs, lengths, mixture), strict=True)
        values = {t.name: x if t.classes is None else t.classes[x.argmax(-1)] for t, x in pairs}
        return self._by_target(values)

    def probabilities(self, inputs: Any, lengths: Any = None, *, mixture: bool = False) -> Any:
        """Predict the probabilities of the class targets, with a last axis over `classes`."""
        pairs = zip(self._targets, self._predict(inputs, lengths, mixture), strict=True)
        return self._by_target({t.name: x for t, x in pairs if t.classes is not None})

    @property
    def classes(self) -> Any:
        """The sorted labels of the class targets."""
        return self._by_target({x.name: x.classes for x in self._targets if x.classes is not None})

    def evaluate(self, inputs: Any, targets: Any, lengths: Any = None) -> dict[str, float]:
        """Return the total `loss`, and each target's loss in your units, as in `price/squared`.

        A class target also has an `accuracy`.
        """
        terms = mean_terms(self._predictor, self._loss, self._examples(inputs, targets, lengths))
        metrics = {"loss": terms["loss"]}
        for number, target in enumerate(self._targets):
            prefix = f"{target.name.partition('.')[2]}/".lstrip("/")
            names = (key.partition("/")[2] for key in terms if key.startswith(f"{number}/"))
            metrics |= {prefix + name: terms[f"{number}/{name}"] for name in names}
        return metrics

    def rules(self, names: conditions.Names = None) -> Rules:
        """Return the rules of a tree model. `names` is as for `Agent.rules`."""
        return self._rules(names, self._decide)

    def _rules(self, names: conditions.Names, decide: Decide) -> Rules:
        tree = require_tree(self._predictor.output, "Fit a SoftTree.")
        namer = conditions.Namer(names, self._inputs.options)
        backbone, normalizer = self._predictor.backbone, self._predictor.normalizer
        variables = conditions.variables(backbone, normalizer, namer)
        outputs, column = [], 0
        for target in self._targets:
            outputs += _rule_outputs(target, column, namer)
            column += len(target.loss.mean)
        namer.require_all_used()
        return Rules(tree, variables, outputs, decide)

    def _decide(self, example: Any, info: Any, mask: Any) -> tuple[HostArray, Any]:
        """Return the tree's inputs and the prediction for one example."""
        keyed = hasattr(example, "keys") and self._inputs.space.nested
        batch = {key: [example[key]] for key in example.keys()} if keyed else [example]  # noqa: SIM118
        lengths = None
        if self._inputs.sequences:  # A tree sees one step.
            batch = {key: [x] for key, x in batch.items()} if isinstance(batch, dict) else [batch]
            lengths = [1]
        fields, valid = self._inputs.read(batch, lengths)
        features = self._predictor.features(Examples(fields, None, valid))
        prediction = jax.tree.map(lambda x: x[0], self.predict(batch, lengths))
        return np.asarray(features[0, 0]), prediction

    def _examples(self, inputs: Any, targets: Any, lengths: Any = None) -> Examples:
        fields, valid = self._inputs.read(inputs, lengths)
        arrays = named_arrays(targets, "target")
        require_names(arrays, [target.name for target in self._targets])
        return Examples(fields, [x.read(arrays[x.name], valid) for x in self._targets], valid)

    def _predict(self, inputs: Any, lengths: Any, mixture: bool) -> list[HostArray]:
        fields, valid = self._inputs.read(inputs, lengths)
        predict = functools.partial(_predict_block, self._predictor, self._loss, mixture=mixture)
        blocks = map_blocks(predict, Examples(fields, None, valid))
        parts = zip(*([x[:count] for x in block] for block, count in blocks), strict=True)
        predictions = []
        for target, x in zip(self._targets, map(np.concatenate, parts), strict=True):
            x = x + target.offset.reshape(target.loss.shape) if target.offset.any() else x
            last = range(len(x)), valid.sum(1) - 1
            predictions.append(pad(x[valid], valid) if target.stepwise else x[last])
        return predictions

    def _by_target(self, values: dict[str, Any]) -> Any:
        if not values:
            raise TropismError(f"The model has no class target. Fit one with {CROSS_ENTROPY}.")
        return values.get("target", {name.removeprefix("target."): x for name, x in values.items()})


@functools.partial(jax.jit, static_argnames="mixture")
def _predict_block(
    predictor: Predictor, loss: WeightedLoss, block: Examples, mixture: bool
) -> list[Array]:
    output, features = predictor.output, predictor.features(block)
    if mixture and isinstance(output, Tree):
        weights, outputs = output.reach_by_level(features)[-1], output.leaves(features)
    else:
        weights, outputs = jnp.ones(1), output(features)[..., None, :]
    predictions = []
    for output_loss, part in zip(loss.losses, loss.split(outputs), strict=True):
        x = output_loss.predict(part).reshape(part.shape)
        x = jnp.exp(x) if output_loss.kind.value == CROSS_ENTROPY else x
        x = jnp.einsum("...l,...lw->...w", weights, x, precision="highest")
        predictions.append(x.reshape(*block.valid.shape, *output_loss.shape))
    return predictions


def _rule_outputs(target: Target, first: int, namer: Namer) -> list[Output]:
    """Describe a target's outputs for the rules. Its columns start at `first`."""
    loss = target.loss
    if target.classes is None:
        names, means = namer(target.name, loss.shape)[0], loss.mean + target.offset
        scales = enumerate(zip(names, means.tolist(), loss.std.tolist(), strict=True))
        return [ContinuousOutput(name, [first + i], mean, std) for i, (name, mean, std) in scales]
    names, labels = namer(target.name, loss.shape[:-1], target.classes.tolist())
    columns = first + np.arange(len(loss.mean)).reshape(len(names), -1)
    pairs = zip(names, columns.tolist(), strict=True)
    return [DiscreteOutput(name, labels, indices, certainty=True) for name, indices in pairs]
