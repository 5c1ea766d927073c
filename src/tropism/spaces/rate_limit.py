"""The setting `max_action_change`, which limits how fast continuous actions change.

The policy's output for a limited element selects a value between the lowest and the highest that
the limit allows. No output is wasted on a value that would be clipped, and the algorithms need no
change. The networks observe the previous action, so the problem remains a Markov decision process.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tropism.core.pytrees import consecutive
from tropism.core.types import AnyArray, HostArray
from tropism.spaces import paths
from tropism.spaces.box import BoxLeaf
from tropism.spaces.leaf import Leaf, array_module
from tropism.utils.errors import TropismError, suggest

PREVIOUS, HAS_PREVIOUS = "previous_action", "has_previous_action"
"""The names of the fields that the networks get beside the user's observation."""


class RateLimit:
    """Maps a policy's action vectors to those that are executed.

    Its state is a vector of the limited elements' previous values, scaled to -1..1, and then a 1.
    At the start of an episode the state is all zeros, and any action is allowed.
    """

    def __init__(
        self,
        changes: Any,
        leaves: Sequence[Leaf],
        slices: Sequence[slice],
        boxes: Mapping[str, BoxLeaf],
    ) -> None:
        by_name = _by_name(changes, leaves, boxes)
        self._leaves = [boxes[leaf.name] for leaf in leaves if leaf.name in by_name]
        self._slices = slices
        own = iter(consecutive(leaf.size for leaf in self._leaves))
        self._places = [next(own) if leaf.name in by_name else None for leaf in leaves]
        """For each leaf of the action, its place in the state, if it is limited."""
        ranges = [_scaled_change(leaf, by_name[leaf.name]) for leaf in self._leaves]
        self._reach, self._slack = np.concatenate(ranges, 1, dtype=np.float32)
        self.size = len(self._reach) + 1
        self.identity = repr((sorted(by_name), self._reach.tolist()))

    @property
    def spaces(self) -> dict[str, spaces.Space[Any]]:
        return {PREVIOUS: spaces.Box(-1, 1, (self.size - 1,)), HAS_PREVIOUS: spaces.MultiBinary(1)}

    def to_fields(self, state: AnyArray) -> dict[str, AnyArray]:
        return {PREVIOUS: state[..., :-1], HAS_PREVIOUS: state[..., -1:] > 0}

    def from_fields(self, fields: Mapping[str, AnyArray]) -> AnyArray:
        previous = fields[PREVIOUS]
        flag = fields[HAS_PREVIOUS].astype(np.float32)
        return array_module(previous).concatenate([previous, flag], -1)

    def _window(self, state: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the lowest and the highest value that each limited element may take next."""
        xp, previous = array_module(state), state[..., :-1]
        reach = xp.where(state[..., -1:] > 0, self._reach, np.float32(2))
        return xp.maximum(previous - reach, -1), xp.minimum(previous + reach, 1)

    def _limited(self, action: AnyArray) -> AnyArray:
        pairs = zip(self._slices, self._places, strict=True)
        return array_module(action).concatenate([action[..., i] for i, x in pairs if x], -1)

    def _with_limited(self, action: AnyArray, values: AnyArray) -> AnyArray:
        pairs = zip(self._slices, self._places, strict=True)
        parts = [values[..., place] if place else action[..., i] for i, place in pairs]
        return array_module(values).concatenate(parts, -1)

    def next_state(self, state: AnyArray, action: AnyArray) -> AnyArray:
        xp, (low, high) = array_module(state), self._window(state)
        share = (xp.minimum(xp.maximum(self._limited(action), -1), 1) + 1) / 2
        return xp.concatenate([low + share * (high - low), xp.ones_like(state[..., -1:])], -1)

    def executed(self, state: AnyArray, action: AnyArray) -> AnyArray:
        return self._with_limited(action, self.next_state(state, action))

    def states_before(self, executed: HostArray, first: HostArray) -> HostArray:
        """Return the state before each of consecutive actions. `first` flags episodes' starts."""
        after = np.pad(self._limited(executed), [(0, 0), (0, 1)], constant_values=1)
        return np.roll(after, 1, 0) * ~first[:, None]

    def read_episode(self, executed: HostArray) -> tuple[HostArray, HostArray]:
        """Return the state before each of an episode's actions, and the outputs that give them."""
        values = self._limited(executed)
        states = self.states_before(executed, np.arange(len(executed)) == 0)
        excess = abs(np.diff(values, axis=0)) - 1.001 * (self._reach + 2 * self._slack)
        for t, element in np.argwhere(excess > 0)[:1]:
            names = [leaf.name for leaf in self._leaves for _ in range(leaf.size)]
            times = abs(values[t + 1] - values[t])[element] / (self._reach + self._slack)[element]
            raise TropismError(
                f"at step {t + 1}: {names[element]} changes by {times:.3g} times "
                "max_action_change, which this agent cannot do. Record with a controller that "
                "keeps to the limit, or raise it."
            )
        low, high = self._window(states)
        outputs = (2 * (values - low) / (high - low) - 1).clip(-1, 1)
        return states, self._with_limited(executed, outputs)


def _by_name(changes: Any, leaves: Sequence[Leaf], boxes: Mapping[str, BoxLeaf]) -> dict[str, Any]:
    """Return the largest change of each limited leaf, given the setting."""
    if not isinstance(changes, Mapping):
        if not (continuous := [name for name, leaf in boxes.items() if not leaf.whole]):
            raise TropismError("max_action_change needs a continuous action, and there is none.")
        return dict.fromkeys(continuous, changes)
    by_name, names = {}, [leaf.name for leaf in leaves]
    for path, change in changes.items():
        if (name := paths.find(path, names)) is None:
            hint = suggest(path, map(paths.short, names))
            raise TropismError(f"max_action_change names {path!r}, no part of the action. {hint}")
        if name not in boxes or boxes[name].whole:
            raise TropismError(f"max_action_change names {name}, which is not continuous.")
        by_name[name] = change
    return by_name


def _scaled_change(leaf: BoxLeaf, change: Any) -> HostArray:
    """Return each element's largest change on the scale of -1..1, and the slack for rounding."""
    if not leaf.bounded or leaf.targets:
        reason = "belongs to the items of a set" if leaf.targets else "lacks a bound"
        raise TropismError(f"max_action_change cannot limit {leaf.name}, which {reason}.")
    if np.size(change) not in (1, leaf.size):
        raise TropismError(
            f"max_action_change gives {np.size(change)} numbers for {leaf.name}, which has "
            f"{leaf.size} elements. Give one number, or one for each element."
        )
    center, radius = (x.ravel() for x in leaf.scaling)
    radius = np.where(radius > 0, radius, 1.0)
    precision = max(np.finfo(leaf.dtype).eps, np.finfo(np.float32).eps)
    reach, slack = np.minimum(change / radius, 4), 2 * precision * (3 + abs(center) / radius)
    if (reach < 2 * slack).any():
        raise TropismError(f"max_action_change is too small for the precision of {leaf.name}.")
    return np.stack([reach - slack, slack])
