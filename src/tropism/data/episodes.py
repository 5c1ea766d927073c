"""Episodes that users hand over as plain data, checked and laid out as steps."""

import difflib
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from tropism.core.flat import consecutive
from tropism.core.types import HostArray
from tropism.data.trajectory import Trajectory, zero_trajectory
from tropism.spaces.leaf import as_numeric, is_sequence
from tropism.spaces.masks import find_mask, require_legal
from tropism.spaces.space import Node, Problem
from tropism.spaces.validation import read_flag, read_observation, read_reward, read_terminal
from tropism.utils.errors import TropismError

FORM = (
    "An episode is a dict of n + 1 'observations', n 'actions', n 'rewards', whether it "
    "'terminated', and optionally n + 1 'masks' or 'infos'."
)

_EXTRA_ROWS = {"observations": 1, "actions": 0, "rewards": 0, "masks": 1, "infos": 1}
_MINARI_NAMES = {"terminations": "terminated", "truncations": "truncated"}


class EpisodeBatch(NamedTuple):
    """Whole episodes, end to end. The arrays have one axis of steps, and hold no padding."""

    steps: Any
    """A `Trajectory` in NumPy, without carries or log-probabilities."""
    masked: frozenset[str] = frozenset()
    """The action leaves that have a mask."""
    rewarded: bool = True

    @classmethod
    def of(cls, rows: Trajectory) -> "EpisodeBatch":
        """From rows whose columns each start an episode. One that is unfinished is truncated."""
        real = np.asarray(rows.valid).T
        rows = rows.replace(carry=rows.carry[..., :0], log_prob=None)
        steps = jax.tree.map(lambda x: x.swapaxes(0, 1)[real], rows)
        return cls(steps.replace(truncated=np.append(steps.first[1:], True) & ~steps.terminated))

    @classmethod
    def joined(cls, parts: Collection["EpisodeBatch"]) -> "EpisodeBatch":
        steps = jax.tree.map(lambda *xs: np.concatenate(xs), *(part.steps for part in parts))
        masked = frozenset[str]().union(*(part.masked for part in parts))
        return cls(steps, masked, all(part.rewarded for part in parts))

    @property
    def lengths(self) -> HostArray:
        return np.diff(np.flatnonzero(self.steps.first), append=len(self.steps.first))

    def episodes(self) -> list["EpisodeBatch"]:
        pieces = consecutive(self.lengths.tolist())
        return [self._replace(steps=jax.tree.map(itemgetter(i), self.steps)) for i in pieces]

    def to_trajectory(self, count: int, rows: int = 1) -> Trajectory:
        """Each episode goes to the shortest column. Padding makes `rows` times a power of two."""
        lengths, heights, places = self.lengths, np.zeros(count, int), []
        for length in lengths:
            column = heights.argmin()
            places.append((heights[column] + np.arange(length)) * count + column)
            heights[column] += length
        height = rows * 2 ** int((heights.max() - 1) // rows).bit_length()
        index = np.concatenate(places)

        def laid_out(x: HostArray) -> HostArray:
            room = np.zeros((height * count, *x.shape[1:]), x.dtype)
            room[index] = x
            return room.reshape(height, count, *x.shape[1:])

        found = jax.tree.map(laid_out, self.steps)
        found.mask[~found.valid] = found.next_mask[~found.valid] = True
        return found


def read_episodes(
    problem: Problem,
    episodes: Any,
    *,
    scaled: bool,
    masked: Collection[str],
    needs_rewards: bool = True,
) -> EpisodeBatch:
    """`masked` names the action leaves that must have a mask."""
    if isinstance(episodes, Mapping) or hasattr(episodes, "terminations"):
        episodes = [episodes]
    if not isinstance(episodes, Iterable) or hasattr(episodes, "columns"):
        raise TropismError(f"Expected a list of episodes, got {reprlib.repr(episodes)}. {FORM}")
    parts, seen = list[EpisodeBatch](), set(masked)
    for number, episode in enumerate(episodes):
        if isinstance(episode, EpisodeBatch):  # It has been read before.
            parts.append(episode)
            continue
        try:
            listed = _listed(problem, episode, needs_rewards or any(x.rewarded for x in parts[:1]))
        except TropismError as error:
            raise TropismError(f"Episode {number} {error}") from None
        parts.append(_read(problem, number, listed, scaled, seen))
        if parts[-1].rewarded and not parts[0].rewarded:
            raise TropismError(f"Episode 0 has no 'rewards', though episode {number} has. {FORM}")
    if not parts:
        raise TropismError(f"There are no episodes. {FORM}")
    return EpisodeBatch.joined(parts)


def _read(
    problem: Problem, number: int, episode: dict[str, Any], scaled: bool, masked: set[str]
) -> EpisodeBatch:
    length, actions = len(episode["actions"]), problem.actions
    blank = zero_trajectory(problem, (length + 1, 1), 0, np)
    rows: Any = jax.tree.map(lambda x: x[:, 0], blank)
    masks, infos = (episode.get(name, [None] * (length + 1)) for name in ("masks", "infos"))
    for t, seen in enumerate(zip(episode["observations"], infos, masks, strict=True)):
        try:
            if t == length and episode["terminated"]:
                reading = read_terminal(
                    problem, *seen, [x[t - 1] for x in rows.observation.values()]
                )
            else:
                reading = read_observation(problem, *seen, masked if t < length else None)
            for field, value in zip(rows.observation.values(), reading.fields, strict=True):
                field[t] = value
            rows.mask[t] = True if reading.mask is None else reading.mask
            masked.update(reading.masked)
            if t < length:
                rows.action[t] = actions.to_vector(episode["actions"][t], scaled)
                if masked:
                    require_legal(actions, rows.action[t], rows.mask[t])
                rows.reward[t] = read_reward(episode["rewards"][t]) if "rewards" in episode else 0
        except TropismError as error:
            raise TropismError(f"In episode {number}, at step {t}: {error}") from None
    rows.first[0] = rows.valid[:] = True
    (rows.terminated if episode["terminated"] else rows.truncated)[length - 1] = True
    now, then = (jax.tree.map(lambda x, i=i: x[i : i + length], rows) for i in (0, 1))
    steps = now.replace(next_observation=then.observation, next_mask=then.mask, log_prob=None)
    return EpisodeBatch(steps, frozenset(masked), "rewards" in episode)


def _listed(problem: Problem, episode: Any, needs_rewards: bool) -> dict[str, Any]:
    """With a list of the right length under each name. An error reads on from "Episode n"."""
    by_field = hasattr(episode, "terminations")  # Minari's: one array for each field.
    given = vars(episode) if by_field else episode
    if not isinstance(given, Mapping):
        raise TropismError(f"is a {type(episode).__name__}. {FORM}")
    given = {_MINARI_NAMES.get(name, name): x for name, x in given.items() if x is not None}
    needed = ["observations", "actions"]
    needed += ["rewards", "terminated"] * (needs_rewards or "rewards" in given)
    unknown = [str(name) for name in given if name not in (*_EXTRA_ROWS, "terminated", "truncated")]
    for name in [name for name in [*_EXTRA_ROWS, "terminated"] if name not in given]:
        near = difflib.get_close_matches(name, unknown, 1, 0.8)
        near += [key for key in unknown if name == "masks" and re.search("mask|legal", key)]
        if near:
            raise TropismError(f"has {near[0]!r}. Did you mean {name!r}? {FORM}")
        if name in needed:
            raise TropismError(f"has no {name!r}. {FORM}")

    if isinstance(infos := given.get("infos"), Mapping):
        del given["infos"]
        if (masks := find_mask(None, infos)) is not None:
            given.setdefault("masks", masks)
    trees = {"observations": problem.observations.tree, "actions": problem.actions.tree}
    trees["masks"] = problem.actions.tree
    listed: dict[str, Any] = {
        name: _by_step(name, given[name], trees.get(name), by_field)
        for name in _EXTRA_ROWS
        if name in given
    }
    length = len(listed["actions"])
    if not length:
        raise TropismError("has no steps. Leave it out.")
    for name, rows in listed.items():
        if len(rows) != length + _EXTRA_ROWS[name]:
            raise TropismError(f"has {length} actions but {len(rows)} {name}. {FORM}")
    _ends("truncated", given.get("truncated", False), length)
    return {**listed, "terminated": _ends("terminated", given.get("terminated", False), length)}


def _by_step(name: str, values: Any, node: Node | None, by_field: bool) -> list[Any]:
    """From a sequence of steps, or from a dict or data frame with a sequence for each field."""
    if hasattr(values, "columns"):
        by_name = isinstance(node, dict)
        values = (
            dict(values.items())
            if by_name
            else values.to_numpy(object if isinstance(node, tuple) else None)
        )
    if isinstance(node, tuple) and isinstance(values, Mapping):  # As Minari has them in `infos`.
        values = tuple(values.get(f"_index_{i}") for i in range(len(node)))
    if isinstance(values, Mapping) or (by_field and isinstance(values, tuple)):
        parts: Any = dict(enumerate(values)) if isinstance(values, tuple) else values
        nodes: Any = dict(enumerate(node)) if isinstance(node, tuple) else node
        nodes = nodes if isinstance(nodes, dict) else {}
        fields = {
            key: _by_step(f"{name}.{key}", part, nodes.get(key), True)
            for key, part in parts.items()
            if part is not None
        }
        counts = {f"{name}.{key}": len(rows) for key, rows in fields.items()}
        if len(set(counts.values())) != 1:
            raise TropismError(f"needs fields of one length in {name}, and has {counts}.")
        steps = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
        return steps if parts is values else [tuple(map(step.get, parts)) for step in steps]
    if not is_sequence(values):
        raise TropismError(f"has {reprlib.repr(values)} as {name}, and not a sequence. {FORM}")
    return list(values)


def _ends(name: str, flags: Any, length: int) -> bool:
    """From one flag, or from one for each step."""
    try:
        found = [read_flag(name, flag) for flag in as_numeric(name, flags, np).ravel()]
    except TropismError as error:
        raise TropismError(f"has a bad flag: {error}") from None
    if len(found) not in (1, length):
        raise TropismError(f"has {length} actions but {len(found)} flags for {name}. {FORM}")
    if any(found[:-1]):
        raise TropismError(f"is {name} at step {found.index(True)}, and goes on. Split it there.")
    return found[-1]
