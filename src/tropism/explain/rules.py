"""Presents a tree as rules that can be printed, drawn and traced for one observation."""

import dataclasses
import heapq
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tropism.core.types import HostArray
from tropism.explain import conditions
from tropism.explain.conditions import Variable, format_percent
from tropism.explain.decisions import DiscreteOutput, Output, action_outputs, format_output
from tropism.nn.tree import LEAF_GAIN, Tree, children, skip_pruned
from tropism.policy.actor import Actor
from tropism.policy.policy import Policy
from tropism.spaces.problem import Problem
from tropism.spaces.validation import read_observation
from tropism.utils.errors import TropismError
from tropism.utils.html import html_table
from tropism.utils.parsing import read_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DRAWN_TERMS, _DRAWN_LEAVES = 4, 32

Decide = Callable[[Any, Any, Any], tuple[HostArray, Any]]
"""A function from an observation, its info and its mask to the tree's inputs and the action."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """The path behind one action. Printing it gives a line for each gate."""

    path: list[tuple[str, bool]]
    """Each gate's question, and the answer."""
    action: Any
    """The policy's action, or a model's prediction."""
    _values: list[str]
    """For each gate, the values that its question reads."""
    _outcome: list[str]

    def _rows(self) -> list[tuple[str, str, str]]:
        gates = zip(self.path, self._values, strict=True)
        return [(f"{question}?", "Yes" if yes else "No", x) for (question, yes), x in gates]

    def __repr__(self) -> str:
        return "\n".join([*("{}\n    {}: {}".format(*x) for x in self._rows()), *self._outcome])

    def _repr_html_(self) -> str:
        header = "question", "answer", "values"
        return html_table(header, self._rows(), ["\n".join(self._outcome)])


def require_tree(output: Any, remedy: str) -> Tree:
    if not isinstance(output, Tree):
        raise TropismError(f"Only a tree has rules. {remedy}")
    return output


class Rules:
    """A tree in your names and units. Printing it gives the rules, and how often each applies."""

    def __init__(
        self, tree: Tree, inputs: list[Variable], outputs: list[Output], decide: Decide
    ) -> None:
        self._tree: Any = jax.device_get(tree)
        self._variables, self._outputs, self._decide = inputs, outputs, decide
        self._masked = any(isinstance(x, DiscreteOutput) and x.masked for x in outputs)
        self._weight = (self._tree.weight * self._tree.terms).astype(float)
        self._root = skip_pruned(self._tree.forced, 0)
        self._gates, visits = len(tree.bias), self._tree.visits
        self._share = np.append(np.zeros(self._gates), visits / max(visits.sum(), 1))
        for gate in reversed(range(self._gates)):
            self._share[gate] = self._share[list(children(gate))].sum()

    @property
    def leaves(self) -> int:
        """The number of reachable leaves."""
        return self._leaf_count(self._root)

    def __repr__(self) -> str:
        return "\n".join(self._lines(self._root, ""))

    def _repr_png_(self) -> tuple[str, dict[str, int]]:
        from tropism.metrics import curves

        return curves.notebook_png(self._figure(_DRAWN_LEAVES))

    def draw(self, path: str | os.PathLike[str], *, leaves: int = _DRAWN_LEAVES) -> None:
        """Write a `.png`, `.svg` or `.pdf`. Beyond `leaves`, the rarest branches are collapsed."""
        from tropism.metrics import curves

        curves.save(self._figure(read_count("leaves", leaves)), Path(path).expanduser())

    def _figure(self, leaves: int) -> "Figure":
        from tropism.explain import plot

        expanded = self._busiest_gates(leaves - 1)

        def describe(node: int) -> plot.Node:
            branches, share = self._branches(node), self._share[node]
            if node in expanded:
                *lines, last = self._question(node, _DRAWN_TERMS)[0]
                return plot.Node([*lines, f"{last} ?"], share, list(map(describe, branches[::-1])))
            if branches:
                return plot.Node([f"{self._leaf_count(node)} more rules"], share)
            lines = [line for part in self._decisions(node, _DRAWN_TERMS) for line in part]
            label = re.sub(r" ?\((if masked|\d+% sure).*", "", "\n".join(lines))
            return plot.Node(lines, share, decision=label)

        return plot.draw(describe(self._root))

    def _busiest_gates(self, count: int) -> set[int]:
        """Return up to `count` connected gates from the root on, preferring the most visited."""
        gates, queue = set[int](), [(0.0, self._root)]
        while queue and len(gates) < count:
            node = heapq.heappop(queue)[1]
            for child in self._branches(node):
                gates.add(node)
                heapq.heappush(queue, (-self._share[child], child))
        return gates

    def explain(
        self, observation: Any, info: Mapping[str, Any] | None = None, *, mask: Any = None
    ) -> Explanation:
        """Return the path to the action for an observation. `info` and `mask` are as for acting."""
        inputs, action = self._decide(observation, info, mask)
        node, path, values = self._root, [], []
        while branches := self._branches(node):
            answer = bool(inputs @ self._weight[:, node] + self._tree.bias[node] > 0)
            words, used = self._question(node)
            path.append((" ".join(words), answer))
            values.append(", ".join(variable.describe(inputs) for variable in used[:8]))
            node = branches[answer]
        share = format_percent(self._share[node])
        lines = [f"This leaf, which takes {share} of the traffic, says:"]
        lines += [f"    {line}" for line in self._leaf_lines(node)]
        plain = jax.tree.map(lambda x: np.asarray(x).tolist(), action)
        lines += [f"Result after the mask: {plain}" if self._masked else f"Result: {plain}"]
        return Explanation(path, action, values, lines)

    def _branches(self, node: int) -> list[int]:
        """Return the nodes for no and for yes, or none for a leaf."""
        nodes = children(node) if node < self._gates else ()
        return [skip_pruned(self._tree.forced, child) for child in nodes]

    def _leaf_count(self, node: int) -> int:
        return sum(map(self._leaf_count, self._branches(node))) or 1

    def _question(self, gate: int, limit: int | None = None) -> tuple[list[str], list[Variable]]:
        bias = float(self._tree.bias[gate])
        return conditions.format_condition(self._variables, self._weight[:, gate], bias, limit)

    def _decisions(self, node: int, limit: int | None = None) -> list[list[str]]:
        tree, leaf = self._tree, node - self._gates
        bias = LEAF_GAIN * tree.leaf_bias[leaf].astype(float)
        weight = None if tree.leaf_weight is None else LEAF_GAIN * tree.leaf_weight[:, leaf]
        return [format_output(x, self._variables, weight, bias, limit) for x in self._outputs]

    def _leaf_lines(self, node: int) -> list[str]:
        return [" ".join(lines) for lines in self._decisions(node)]

    def _lines(self, node: int, indent: str) -> Iterator[str]:
        if not (branches := self._branches(node)):
            yield from (indent + line for line in self._leaf_lines(node))
            return
        heads = f"if {' '.join(self._question(node)[0])}:", "else:"
        for head, child in zip(heads, reversed(branches), strict=True):
            comment = f"  # {format_percent(self._share[child])}" if self._share[0] else ""
            yield indent + head + comment
            yield from self._lines(child, indent + "    ")


def actor_rules(actor: Actor, masked: set[str], names: conditions.Names) -> Rules:
    remedy = "Make one with tropism.distill, or train one with network=tropism.SoftTree(depth=3)."
    tree, namer = require_tree(actor.tree, remedy), conditions.Namer(names)
    inputs = conditions.variables(actor.backbone, actor.normalizer, namer)
    outputs = action_outputs(actor, masked, namer)
    namer.require_all_used()
    space = actor.normalizer.space

    def decide(observation: Any, info: Any, mask: Any) -> tuple[HostArray, Any]:
        action = Policy(actor, masked, None)(observation, info, mask=mask)
        checked = read_observation(Problem(space, actor.actions, 1), observation, info, mask, None)
        pairs = zip(space.packs, checked.fields, strict=True)
        fields = space.fields([np.asarray(x, pack.leaf.storage)[None] for pack, x in pairs])
        return np.asarray(_encode(actor, fields))[0], action

    return Rules(tree, inputs, outputs, decide)


@jax.jit
def _encode(actor: Actor, fields: Any) -> Any:
    return actor.backbone.encoder(actor.normalizer(fields))
