"""Episodes that users hand over as plain data, checked and laid out as a trajectory."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from tropism.core.errors import TropismError
from tropism.core.reading import read_flag, read_observation, read_reward
from tropism.core.spaces import Problem
from tropism.core.trajectory import Trajectory, blank_trajectory

FORM = (
    "An episode is a dict of n + 1 'observations', n 'actions', n 'rewards', whether it "
    "'terminated', and optionally n + 1 'masks' or 'infos'."
)


def read_episodes(
    problem: Problem, episodes: Iterable[Any], *, scaled: bool, masked: Collection[str]
) -> Trajectory:
    """One episode to a column, then padding. It has no carries and no log-probabilities."""
    listed = [episodes] if isinstance(episodes, Mapping) else list(episodes)
    if not listed:
        raise TropismError(f"There are no episodes. {FORM}")
    lengths = [_length(number, episode) for number, episode in enumerate(listed)]
    rows: Any = blank_trajectory(problem, (max(lengths), len(listed)), 0, np)
    rows.mask[:] = rows.next_mask[:] = rows.first[0] = True
    for column, (episode, length) in enumerate(zip(listed, lengths, strict=True)):
        masks, infos = (episode.get(name, [None] * (length + 1)) for name in ("masks", "infos"))
        for t in range(length + 1):
            try:
                seen = episode["observations"][t], infos[t], masks[t]
                reading = read_observation(problem, *seen, masked if t < length else None)
                places = [(rows.observation, rows.mask, t)] * (t < length)
                places += [(rows.next_observation, rows.next_mask, t - 1)] * (t > 0)
                for fields, mask, row in places:
                    for field, value in zip(fields.values(), reading.fields, strict=True):
                        field[row, column] = value
                    mask[row, column] = True if reading.mask is None else reading.mask
                if t < length:
                    vector = problem.actions.to_vector(episode["actions"][t], scaled)
                    problem.actions.require_legal(vector, rows.mask[t, column])
                    rows.action[t, column] = vector
                    rows.reward[t, column] = read_reward(episode["rewards"][t])
                else:
                    ended = read_flag("terminated", episode["terminated"])
                    (rows.terminated if ended else rows.truncated)[t - 1, column] = True
            except TropismError as error:
                raise TropismError(f"In episode {column}, at step {t}: {error}") from None
        rows.valid[:length, column] = True
    return rows.replace(log_prob=None)


def _length(number: int, episode: Any) -> int:
    needed = ("observations", "actions", "rewards", "terminated")
    if not isinstance(episode, Mapping):
        raise TropismError(f"Episode {number} is a {type(episode).__name__}. {FORM}")
    if missing := [name for name in needed if name not in episode]:
        raise TropismError(f"Episode {number} has no {missing[0]!r}. {FORM}")
    length = len(episode["actions"])
    if not length:
        raise TropismError(f"Episode {number} has no steps. Leave it out.")
    for name, more in [("observations", 1), ("rewards", 0), ("masks", 1), ("infos", 1)]:
        if name in episode and len(episode[name]) != length + more:
            raise TropismError(
                f"Episode {number} has {length} actions but {len(episode[name])} {name}. {FORM}"
            )
    return length
