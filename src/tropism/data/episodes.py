"""Validates episodes that users give as plain data, and converts them to arrays of steps."""

import difflib
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from tropism.core.pytrees import consecutive
from tropism.core.types import HostArray
from tropism.data.log_columns import Row, binder
from tropism.data.trajectory import Trajectory, stack_observations, zero_trajectory
from tropism.spaces.capacity import concatenate_padded
from tropism.spaces.costs import read_costs
from tropism.spaces.leaf import as_numeric, is_sequence
from tropism.spaces.masks import clear_absent, find_mask, require_legal
from tropism.spaces.problem import Problem
from tropism.spaces.space import Node
from tropism.spaces.validation import read_flag, read_observation, read_reward, read_terminal
from tropism.utils.errors import TropismError

_FORMAT = (
    "An episode is a dict of n + 1 'observations', n 'actions', n 'rewards', whether it "
    "'terminated', and optionally n + 1 'masks' or 'infos'."
)

_EXTRA_LENGTH = {"observations": 1, "actions": 0, "rewards": 0, "masks": 1, "infos": 1}
_LOG_KEYS = ("first_step", "log_rows")
_MINARI_NAMES = {"terminations": "terminated", "truncations": "truncated"}


class EpisodeBatch(NamedTuple):
    """Whole episodes, end to end. The arrays have one axis of steps, and hold no padding."""

    steps: Any
    """A `Trajectory` in NumPy, without carries or log-probabilities."""
    masked: frozenset[str] = frozenset()
    """The action leaves that have a mask."""
    has_rewards: bool = True
    has_costs: bool = True
    """False if there are limits, and an episode has no infos to read its costs from."""

    @classmethod
    def of(cls, trajectory: Trajectory) -> "EpisodeBatch":
        """Convert a trajectory whose columns each start an episode, truncating unfinished ones."""
        valid = np.asarray(trajectory.valid).T
        trajectory = trajectory.replace(carry=trajectory.carry[..., :0], log_prob=None)
        steps = jax.tree.map(lambda x: x.swapaxes(0, 1)[valid], trajectory)
        return cls(steps.replace(truncated=np.append(steps.first[1:], True) & ~steps.terminated))

    @classmethod
    def concatenate(cls, parts: Collection["EpisodeBatch"]) -> "EpisodeBatch":
        steps = jax.tree.map(lambda *xs: concatenate_padded(xs), *(part.steps for part in parts))
        masked = frozenset[str]().union(*(part.masked for part in parts))
        has_costs = all(part.has_costs for part in parts)
        return cls(steps, masked, all(part.has_rewards for part in parts), has_costs)

    @property
    def lengths(self) -> HostArray:
        return np.diff(np.flatnonzero(self.steps.first), append=len(self.steps.first))

    def episodes(self) -> list["EpisodeBatch"]:
        pieces = consecutive(self.lengths.tolist())
        return [self._replace(steps=jax.tree.map(itemgetter(i), self.steps)) for i in pieces]

    def to_trajectory(self, columns: int, unit: int = 1) -> Trajectory:
        """Append each episode to the shortest column, and pad to `unit` times a power of two."""
        lengths, heights, positions = self.lengths, np.zeros(columns, int), []
        for length in lengths:
            column = heights.argmin()
            positions.append((heights[column] + np.arange(length)) * columns + column)
            heights[column] += length
        height = unit * 2 ** int((heights.max() - 1) // unit).bit_length()
        index = np.concatenate(positions)

        def scatter(x: HostArray) -> HostArray:
            padded = np.zeros((height * columns, *x.shape[1:]), x.dtype)
            padded[index] = x
            return padded.reshape(height, columns, *x.shape[1:])

        result = jax.tree.map(scatter, self.steps)
        result.mask[~result.valid] = result.next_mask[~result.valid] = True
        return result


def read_episodes(
    problem: Problem,
    episodes: Any,
    *,
    scaled: bool,
    masked: Collection[str],
    needs_rewards: bool = True,
) -> EpisodeBatch:
    """Validate and join users' episodes. `masked` names the action leaves that must have a mask."""
    parts, masked_so_far = list[EpisodeBatch](), set(masked)
    listed = as_lists(problem, episodes, needs_rewards=needs_rewards, needs_mask=bool(masked))
    for number, episode in enumerate(listed):
        if not isinstance(episode, EpisodeBatch):
            episode = _read_episode(problem, number, episode, scaled, masked_so_far)
        parts.append(episode)
    return EpisodeBatch.concatenate(parts)


def as_lists(
    problem: Problem, episodes: Any, *, needs_rewards: bool = True, needs_mask: bool
) -> Iterator[Any]:
    """Yield each episode as a dict of lists with an entry for each step, or as its batch."""
    if isinstance(episodes, Mapping) or hasattr(episodes, "terminations"):
        episodes = [episodes]
    if not isinstance(episodes, Iterable) or hasattr(episodes, "columns"):
        raise TropismError(f"Expected a list of episodes, got {reprlib.repr(episodes)}. {_FORMAT}")
    rewarded, binders = list[bool](), dict[Any, Any]()
    for number, episode in enumerate(episodes):
        if isinstance(episode, EpisodeBatch):  # It is already validated.
            rewarded.append(episode.has_rewards)
            yield episode
            continue
        try:
            lists = _to_lists(problem, episode, needs_rewards or any(rewarded[:1]))
        except TropismError as error:
            raise TropismError(f"Episode {number} {error}") from None
        rewarded.append("rewards" in lists)
        if rewarded[-1] and not rewarded[0]:
            raise TropismError(f"Episode 0 has no 'rewards', but episode {number} has. {_FORMAT}")
        for name, space in (("observations", problem.observations), ("actions", problem.actions)):
            if isinstance(first := lists[name][0], Row):
                if (key := (name, *first)) not in binders:
                    binders[key] = binder(space, first, needs_mask=needs_mask)
                lists.setdefault("log_rows", [getattr(x, "number", None) for x in lists[name]])
                lists[name] = list(map(binders[key], lists[name]))
        yield lists
    if not rewarded:
        raise TropismError(f"There are no episodes. {_FORMAT}")


def describe_step(episode: Mapping[str, Any], number: int, t: int) -> str:
    rows = episode.get("log_rows")
    return f"episode {number}, at step {t}" + (f" (row {rows[t]} of the log)" if rows else "")


def _read_episode(
    problem: Problem, number: int, episode: dict[str, Any], scaled: bool, masked: set[str]
) -> EpisodeBatch:
    length, actions = len(episode["actions"]), problem.actions
    blank = zero_trajectory(problem, (length + 1, 1), 0, np)
    data: Any = jax.tree.map(lambda x: x[:, 0], blank)
    observed: list[list[HostArray]] = []
    masks, infos = (episode.get(name, [None] * (length + 1)) for name in ("masks", "infos"))
    for t, raw in enumerate(zip(episode["observations"], infos, masks, strict=True)):
        try:
            if t == length and episode["terminated"]:
                checked = read_terminal(problem, *raw, observed[-1])
            else:
                checked = read_observation(problem, *raw, masked if t < length else None)
            observed.append([np.array(x) for x in checked.fields])
            data.mask[t] = True if checked.mask is None else checked.mask
            masked.update(checked.masked)
            if t and problem.costs:
                costs = read_costs(raw[1], problem.costs)
                data.cost[t - 1] = [cost or 0.0 for cost in costs]
            if t < length:
                data.action[t] = actions.to_vector(episode["actions"][t], scaled)
                if actions.pointers:
                    clear_absent(actions, data.action[t], problem.observations.counts(observed[t]))
                if masked or actions.pointers:
                    require_legal(actions, data.action[t], data.mask[t])
                data.reward[t] = read_reward(episode["rewards"][t]) if "rewards" in episode else 0
        except TropismError as error:
            raise TropismError(f"In {describe_step(episode, number, t)}: {error}") from None
    fields = stack_observations(problem.observations, observed)
    if limit := actions.rate_limit:
        data.action[length] = data.action[length - 1]
        try:
            states, data.action[:] = limit.read_episode(data.action)
        except TropismError as error:
            raise TropismError(f"In episode {number}, {error}") from None
        for name, values in limit.to_fields(states).items():
            fields[name][:] = values
    data = data.replace(observation=fields, next_observation=fields)
    data.first[0] = data.valid[:] = True
    (data.terminated if episode["terminated"] else data.truncated)[length - 1] = True
    steps, after = (jax.tree.map(lambda x, i=i: x[i : i + length], data) for i in (0, 1))
    steps = steps.replace(next_observation=after.observation, next_mask=after.mask, log_prob=None)
    has_costs = not problem.costs or "infos" in episode
    return EpisodeBatch(steps, frozenset(masked), "rewards" in episode, has_costs)


def _to_lists(problem: Problem, episode: Any, needs_rewards: bool) -> dict[str, Any]:
    """Return an episode's fields as lists of checked length. Errors continue "Episode n"."""
    by_field = hasattr(episode, "terminations")  # Minari's: one array for each field.
    data = vars(episode) if by_field else episode
    if not isinstance(data, Mapping):
        raise TropismError(f"is a {type(episode).__name__}. {_FORMAT}")
    data = {_MINARI_NAMES.get(name, name): x for name, x in data.items() if x is not None}
    needed = ["observations", "actions"]
    if needs_rewards or "rewards" in data:
        needed += ["rewards", "terminated"]
    known = [*_EXTRA_LENGTH, "terminated"]
    unknown = [str(name) for name in data if name not in (*known, *_LOG_KEYS, "truncated")]
    for name in [name for name in known if name not in data]:
        similar = difflib.get_close_matches(name, unknown, 1, 0.8)
        similar += [key for key in unknown if name == "masks" and re.search("mask|legal", key)]
        if similar:
            raise TropismError(f"has {similar[0]!r}. Did you mean {name!r}? {_FORMAT}")
        if name in needed:
            raise TropismError(f"has no {name!r}. {_FORMAT}")

    if isinstance(infos := data.get("infos"), Mapping):
        del data["infos"]
        if (masks := find_mask(None, infos)) is not None:
            data.setdefault("masks", masks)
    trees = {"observations": problem.observations.tree, "actions": problem.actions.tree}
    trees["masks"] = problem.actions.tree
    lists: dict[str, Any] = {
        name: _split_by_step(name, data[name], trees.get(name), by_field)
        for name in _EXTRA_LENGTH
        if name in data
    }
    length = len(lists["actions"])
    if not length:
        raise TropismError("has no steps. Leave it out.")
    for name, values in lists.items():
        if len(values) != length + _EXTRA_LENGTH[name]:
            raise TropismError(f"has {length} actions but {len(values)} {name}. {_FORMAT}")
    _read_end_flag("truncated", data.get("truncated", False), length)
    lists["terminated"] = _read_end_flag("terminated", data.get("terminated", False), length)
    return lists | {name: data[name] for name in _LOG_KEYS if name in data}


def _split_by_step(name: str, values: Any, node: Node | None, by_field: bool) -> list[Any]:
    """List the steps of a sequence, or of a dict or data frame with a sequence for each field."""
    if getattr(node, "tables", ()) and isinstance(values, tuple):  # Its entries are steps.
        return list(values)
    if hasattr(values, "columns"):
        dtype = object if isinstance(node, tuple) else None
        values = dict(values.items()) if isinstance(node, dict) else values.to_numpy(dtype)
    numbered = isinstance(values, Mapping) and any("_index_" in str(key) for key in values)
    if isinstance(node, tuple) and numbered:  # As Minari has them in `infos`.
        values = tuple(values.get(f"_index_{i}") for i in range(len(node)))
    if isinstance(values, Mapping) or (by_field and isinstance(values, tuple)):
        parts: Any = dict(enumerate(values)) if isinstance(values, tuple) else values
        nodes: Any = dict(enumerate(node)) if isinstance(node, tuple) else node
        nodes = nodes if isinstance(nodes, dict) else {}
        fields = {
            key: _split_by_step(f"{name}.{key}", part, nodes.get(key), True)
            for key, part in parts.items()
            if part is not None
        }
        counts = {f"{name}.{key}": len(items) for key, items in fields.items()}
        if len(set(counts.values())) != 1:
            raise TropismError(f"needs fields of one length in {name}, but has {counts}.")
        steps = [dict(zip(fields, x, strict=True)) for x in zip(*fields.values(), strict=True)]
        return steps if parts is values else [tuple(map(step.get, parts)) for step in steps]
    if not is_sequence(values):
        raise TropismError(f"has {reprlib.repr(values)} as {name}, not a sequence. {_FORMAT}")
    return list(values)


def _read_end_flag(name: str, flags: Any, length: int) -> bool:
    """Read whether an episode ended, from a single flag or from one for each step."""
    try:
        values = [read_flag(name, flag) for flag in as_numeric(name, flags, np).ravel()]
    except TropismError as error:
        raise TropismError(f"has a bad flag: {error}") from None
    if len(values) not in (1, length):
        raise TropismError(f"has {length} actions but {len(values)} flags for {name}. {_FORMAT}")
    if any(values[:-1]):
        raise TropismError(f"is {name} at step {values.index(True)}, but continues. Split it.")
    return values[-1]
