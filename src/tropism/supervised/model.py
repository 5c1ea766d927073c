"""What `fit` returns."""

import dataclasses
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
from tropism.supervised.inputs import Inputs, named_arrays, padded, require_names
from tropism.supervised.predictor import Examples, Predictor
from tropism.supervised.targets import CROSS_ENTROPY, Target, WeightedLoss
from tropism.supervised.trainer import History, in_blocks, measure
from tropism.utils.errors import TropismError
from tropism.utils.runtime import use_cache


class Model:
    """A network that `fit` has trained. It takes inputs and `lengths` in the form that `fit` did.

    Attributes:
        network: Its settings.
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
        self._loss = WeightedLoss(tuple(target.cost for target in targets))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which holds no code, for `Model.load`."""
        parts = self.network, self._inputs, self._targets, self._predictor, self.history
        model_file.save(Path(path).expanduser(), model_file.Parts(*parts))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, network: Network | None = None, loss: Any = None
    ) -> Self:
        """Open a file that `save` wrote. Nothing in it is run or imported.

        Args:
            path: The file.
            network: If the model has an `encoder` or a `torso` of your own, settings that hold it.
            loss: A loss function of your own, as `fit` took it. `predict` does not need it.
        """
        use_cache()
        return cls(*model_file.load(Path(path).expanduser(), network, loss))

    def predict(self, inputs: Any, lengths: Any = None, *, mixture: bool = False) -> Any:
        """Numbers in your units, and the likeliest labels, shaped and named as the targets were.

        A tree follows its most probable leaf, or with `mixture` averages over all of them.
        """
        found = self._predict(inputs, lengths, mixture)
        pairs = zip(self._targets, found, strict=True)
        return self._named(
            {t.name: x if t.classes is None else t.classes[x.argmax(-1)] for t, x in pairs}
        )

    def probabilities(self, inputs: Any, lengths: Any = None, *, mixture: bool = False) -> Any:
        """For the targets that are classes, with a last axis over `classes`."""
        found = zip(self._targets, self._predict(inputs, lengths, mixture), strict=True)
        return self._named({target.name: x for target, x in found if target.classes is not None})

    @property
    def classes(self) -> Any:
        """The labels, sorted, of the targets that are classes."""
        return self._named({x.name: x.classes for x in self._targets if x.classes is not None})

    def evaluate(self, inputs: Any, targets: Any, lengths: Any = None) -> dict[str, float]:
        """The whole `loss`, and each target's in your units, as in `price/squared`.

        A target that is classes also has an `accuracy`.
        """
        terms = measure(self._predictor, self._loss, self._examples(inputs, targets, lengths))
        found = {"loss": terms["loss"]}
        for number, target in enumerate(self._targets):
            prefix = f"{target.name.partition('.')[2]}/".lstrip("/")
            own = (key.partition("/") for key in terms if key.startswith(f"{number}/"))
            found |= {prefix + name: terms[f"{number}/{name}"] for _, _, name in own}
        return found

    def rules(self, names: conditions.Names = None) -> Rules:
        """If the network is a tree, its rules. `names` is as for `Agent.rules`."""
        return self._rules(names, self._decide)

    def _rules(self, names: conditions.Names, decide: Decide) -> Rules:
        tree = require_tree(self._predictor.output, "Fit a SoftTree.")
        namer = conditions.Namer(names, self._inputs.options)
        variables = conditions.variables(
            self._predictor.backbone, self._predictor.normalizer, namer
        )
        outputs, column = [], 0
        for target in self._targets:
            cost = dataclasses.replace(target.cost, mean=target.cost.mean + target.offset)
            outputs += target_outputs(dataclasses.replace(target, cost=cost), column, namer)
            column += len(target.cost.mean)
        namer.require_all_used()
        return Rules(tree, variables, outputs, decide)

    def _decide(self, example: Any, info: Any, mask: Any) -> tuple[HostArray, Any]:
        """The tree's inputs for one example, and the prediction."""
        keyed = hasattr(example, "keys") and self._inputs.space.nested
        batch = {key: [example[key]] for key in example.keys()} if keyed else [example]  # noqa: SIM118
        lengths = None
        if self._inputs.sequences:  # A tree sees one step.
            batch, lengths = (
                {key: [x] for key, x in batch.items()} if isinstance(batch, dict) else [batch],
                [1],
            )
        fields, real = self._inputs.read(batch, lengths)
        features = self._predictor.features(Examples(fields, None, real))
        return np.asarray(features[0, 0]), jax.tree.map(
            lambda x: x[0], self.predict(batch, lengths)
        )

    def _examples(self, inputs: Any, targets: Any, lengths: Any = None) -> Examples:
        fields, real = self._inputs.read(inputs, lengths)
        arrays = named_arrays(targets, "target")
        require_names(arrays, [target.name for target in self._targets])
        return Examples(fields, [x.read(arrays[x.name], real) for x in self._targets], real)

    def _predict(self, inputs: Any, lengths: Any, mixture: bool) -> list[HostArray]:
        fields, real = self._inputs.read(inputs, lengths)
        predict = functools.partial(_predictions, self._predictor, self._loss, mixture=mixture)
        blocks = in_blocks(predict, Examples(fields, None, real))
        parts = zip(*([x[:count] for x in block] for block, count in blocks), strict=True)
        found = []
        for target, x in zip(self._targets, map(np.concatenate, parts), strict=True):
            x = x + target.offset.reshape(target.cost.shape) if target.offset.any() else x
            last = range(len(x)), real.sum(1) - 1
            found.append(padded(x[real], real) if target.stepwise else x[last])
        return found

    def _named(self, found: dict[str, Any]) -> Any:
        if not found:
            raise TropismError(f"No target of the model is classes. Fit one with {CROSS_ENTROPY}.")
        return found.get("target", {name.removeprefix("target."): x for name, x in found.items()})


@functools.partial(jax.jit, static_argnames="mixture")
def _predictions(
    predictor: Predictor, loss: WeightedLoss, block: Examples, mixture: bool
) -> list[Array]:
    output, features = predictor.output, predictor.features(block)
    if mixture and isinstance(output, Tree):
        weights, outputs = output.levels(features)[-1], output.leaves(features)
    else:
        weights, outputs = jnp.ones(1), output(features)[..., None, :]
    found = []
    for cost, part in zip(loss.costs, loss.split(outputs), strict=True):
        x = cost.predict(part).reshape(part.shape)
        x = jnp.exp(x) if cost.kind.value == CROSS_ENTROPY else x
        found += [
            jnp.einsum("...l,...lw->...w", weights, x, precision="highest").reshape(
                *block.valid.shape, *cost.shape
            )
        ]
    return found


def target_outputs(target: Target, first: int, namer: Namer) -> list[Output]:
    """Those of one of `fit`'s targets, whose columns start at `first`."""
    cost = target.cost
    if target.classes is None:
        rows = zip(
            namer(target.name, cost.shape)[0], cost.mean.tolist(), cost.std.tolist(), strict=True
        )
        return [
            ContinuousOutput(name, [first + i], mean, std)
            for i, (name, mean, std) in enumerate(rows)
        ]
    names, labels = namer(target.name, cost.shape[:-1], target.classes.tolist())
    columns = first + np.arange(len(cost.mean)).reshape(len(names), -1)
    return [
        DiscreteOutput(n, labels, c, certainty=True)
        for n, c in zip(names, columns.tolist(), strict=True)
    ]
