"""Tests whether an environment repeats an episode from its seed, which paired differences need."""

import copy
from typing import Any

from tropism.envs.host import HostEnvs
from tropism.evaluation.runner import Controller, EpisodeRunner
from tropism.spaces.validation import TimeStep

_EPISODES, _STEPS = 3, 200


class _Replayer(EpisodeRunner):
    """Keeps what the environments return, and takes the actions of an `earlier` run if given."""

    def __init__(self, earlier: "_Replayer | None", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._earlier = earlier
        self.seen: list[Any] = []
        self.taken: list[Any] = []

    def choose_action(self, env_index: int, step: TimeStep) -> Any:
        self.seen.append(_plain((step.observation, step.reward)))
        if self._earlier is None:
            self.taken.append(super().choose_action(env_index, step))
            return copy.deepcopy(self.taken[-1])
        if self._earlier.seen[len(self.seen) - 1 : len(self.seen)] != self.seen[-1:]:
            raise _Diverged
        return self._earlier.taken[len(self.seen) - 1]


class _Diverged(Exception):
    """Raised before an earlier action is taken in another state, where it may be illegal."""


def _plain(value: Any) -> Any:
    """Return the numbers and text of a value as nested lists of text, to compare."""
    if hasattr(value, "keys"):
        return [_plain(value[key]) for key in sorted(value.keys(), key=str)]
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    value = value.tolist() if hasattr(value, "tolist") else value
    return repr(value) if isinstance(value, int | float | str | list) else None


def repeats_episodes(policy: Controller, envs: HostEnvs, seed: int, limit: int) -> bool:
    """Return whether the same seeds and actions give the same observations and rewards again."""
    arguments = policy, envs, min(limit, _STEPS), seed
    first = _Replayer(None, *arguments)
    totals = [episode.total for _, episode in first.episodes(_EPISODES)]
    second = _Replayer(first, *arguments)
    try:
        return totals == [episode.total for _, episode in second.episodes(_EPISODES)]
    except _Diverged:
        return False
