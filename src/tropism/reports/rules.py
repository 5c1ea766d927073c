"""A tree as rules that can be read, drawn and followed."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tropism.core.counts import read_count
from tropism.core.errors import TropismError
from tropism.core.leaves import HostArray
from tropism.core.reading import read_observation
from tropism.core.spaces import Problem
from tropism.nn.tree import LEAF_GAIN, Tree, children, past_pruned
from tropism.policy.actor import Actor
from tropism.policy.policy import Policy
from tropism.reports import wording
from tropism.reports.decisions import Output, Ranked, action_outputs, decision
from tropism.reports.wording import Variable

Decide = Callable[[Any, Any, Any], tuple[HostArray, Any]]
"""From an observation, its info and its mask to the tree's inputs and the action."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The path behind one action. Printing it gives a line for each gate."""

    path: list[tuple[str, bool]]
    """Each gate's question, and the answer."""
    action: Any
    """What the policy plays, or a model predicts."""
    _text: str

    def __repr__(self) -> str:
        return self._text


def require_tree(output: Any, remedy: str) -> Tree:
    if not isinstance(output, Tree):
        raise TropismError(f"Only a tree has rules. {remedy}")
    return output


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.{int(0 < share < 0.0995)}%}"


class Rules:
    """A tree in your names and units. Printing it gives the rules, with their shares of traffic."""

    def __init__(
        self, tree: Tree, inputs: list[Variable], outputs: list[Output], decide: Decide
    ) -> None:
        self._tree: Any = jax.device_get(tree)
        self._inputs, self._outputs, self._decide = inputs, outputs, decide
        self._masked = any(isinstance(x, Ranked) and x.masked for x in outputs)
        self._weight = (self._tree.weight * self._tree.terms).astype(float)
        self._gates, visits = len(tree.bias), self._tree.visits
        self._share = np.append(np.zeros(self._gates), visits / max(visits.sum(), 1))
        for gate in reversed(range(self._gates)):
            self._share[gate] = self._share[list(children(gate))].sum()

    @property
    def leaves(self) -> int:
        """How many can be reached."""
        return self._count(self._follow(0))

    def __repr__(self) -> str:
        return "\n".join(self._lines(self._follow(0), ""))

    def draw(self, path: str | os.PathLike[str], *, leaves: int = 32) -> None:
        """Write a `.png`, `.svg` or `.pdf`. Beyond `leaves`, the quietest branches are folded."""
        from tropism.reports import curves, tree_picture

        picture = tree_picture.draw(self, read_count("leaves", leaves))
        curves.save(picture, Path(path).expanduser())

    def explain(
        self, observation: Any, info: Mapping[str, Any] | None = None, *, mask: Any = None
    ) -> Explanation:
        """The path behind the action for this observation. `info` and `mask` are as for acting."""
        inputs, action = self._decide(observation, info, mask)
        node, path, lines = self._follow(0), [], []
        while branches := self._branches(node):
            answer = bool(inputs @ self._weight[:, node] + self._tree.bias[node] > 0)
            words, used = self._question(node)
            path.append((" ".join(words), answer))
            readings = ", ".join(variable.reading(inputs) for variable in used[:8])
            lines += [f"{path[-1][0]}?", f"    {'Yes' if answer else 'No'}: {readings}"]
            node = branches[answer]
        lines += [f"This leaf, which takes {percent(self._share[node])} of the traffic, says:"]
        lines += [f"    {line}" for line in self._leaf_lines(node)]
        plain = jax.tree.map(lambda x: np.asarray(x).tolist(), action)
        return Explanation(
            path, action, "\n".join([*lines, f"Result{' after the mask' * self._masked}: {plain}"])
        )

    def _follow(self, node: int) -> int:
        return past_pruned(self._tree.forced, node)

    def _branches(self, node: int) -> list[int]:
        """Where no and yes lead. A leaf has none."""
        return [self._follow(child) for child in children(node)] if node < self._gates else []

    def _count(self, node: int) -> int:
        return sum(map(self._count, self._branches(node))) or 1

    def _question(self, gate: int, most: int | None = None) -> tuple[list[str], list[Variable]]:
        bias = float(self._tree.bias[gate])
        return wording.question(self._inputs, self._weight[:, gate], bias, most)

    def _decisions(self, node: int, most: int | None = None) -> list[list[str]]:
        tree, leaf = self._tree, node - self._gates
        bias = LEAF_GAIN * tree.leaf_bias[leaf].astype(float)
        weight = None if tree.leaf_weight is None else LEAF_GAIN * tree.leaf_weight[:, leaf]
        return [decision(x, self._inputs, weight, bias, most) for x in self._outputs]

    def _leaf_lines(self, node: int) -> list[str]:
        return [" ".join(lines) for lines in self._decisions(node)]

    def _lines(self, node: int, indent: str) -> Iterator[str]:
        if not (branches := self._branches(node)):
            yield from (indent + line for line in self._leaf_lines(node))
            return
        heads = f"if {' '.join(self._question(node)[0])}:", "else:"
        for head, child in zip(heads, reversed(branches), strict=True):
            yield f"{indent}{head}" + f"  # {percent(self._share[child])}" * bool(self._share[0])
            yield from self._lines(child, indent + "    ")


def rules_of(actor: Actor, masked: set[str], names: wording.Names) -> Rules:
    remedy = "Make one with tropism.distill, or train one with network=tropism.SoftTree(depth=3)."
    tree, namer = require_tree(actor.tree, remedy), wording.Namer(names)
    inputs = wording.variables(actor.backbone, actor.normalizer, namer)
    outputs = action_outputs(actor, masked, namer)
    namer.require_all_used()
    space = actor.normalizer.space

    def decide(observation: Any, info: Any, mask: Any) -> tuple[HostArray, Any]:
        action = Policy(actor, masked, None)(observation, info, mask=mask)
        reading = read_observation(Problem(space, actor.actions, 1), observation, info, mask, None)
        pairs = zip(space.leaves, reading.fields, strict=True)
        fields = {leaf.name: np.asarray(x, leaf.storage)[None] for leaf, x in pairs}
        return np.asarray(_inputs(actor, fields))[0], action

    return Rules(tree, inputs, outputs, decide)


@jax.jit
def _inputs(actor: Actor, fields: dict[str, Any]) -> Any:
    return actor.backbone.encoder(actor.normalizer(fields))
