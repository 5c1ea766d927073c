"""The `.npz` files of Tensorforce's recorder, which hold whole episodes, concatenated."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tropism.compat.tensorforce.adapters import Episode, EpisodeAdapter
from tropism.compat.tensorforce.arguments import Arguments
from tropism.compat.tensorforce.specs import Flat, Interface, Spec
from tropism.utils.errors import TropismError
from tropism.utils.files import write_atomically
from tropism.utils.parsing import read_count

_FINAL = "final/"


def read_terminal(terminal: Any) -> int:
    if np.ndim(terminal) or terminal not in (0, 1, 2):
        raise TropismError(f"terminal must be a bool, or 0, 1 or 2, got {terminal!r}.")
    return int(terminal)


def split_episodes(
    interface: Interface, states: Any, actions: Any, terminal: Any, reward: Any
) -> list[Episode]:
    """Split steps, in the form that Tensorforce's `experience` takes, into episodes."""
    states, actions = interface.states.unstack(states), interface.actions.unstack(actions)
    columns = states, actions, terminal, reward
    counts = [len(x) if hasattr(x, "__len__") else 0 for x in columns]
    if len(set(counts)) > 1 or not counts[0]:
        raise TropismError(
            "states, actions, terminal and reward need one entry for each step, in the specified "
            f"shapes, and have {counts}."
        )
    episodes = [Episode()]
    for step_states, action, end, step_reward in zip(*columns, strict=True):
        episode = episodes[-1]
        episode.states.append({name: np.array(x) for name, x in step_states.items()})
        episode.actions.append(interface.actions.cast(action))
        episode.rewards.append(step_reward)
        episode.terminal = read_terminal(end)
        if episode.terminal:
            episodes.append(Episode())
    if episodes.pop().states:
        raise TropismError("The last step must end its episode: give it a terminal of 1 or 2.")
    return episodes


def _to_arrays(spec: Spec, steps: Sequence[Flat]) -> dict[str, Any]:
    """Stack steps under a trace's keys. Masks count as states; a missing one is all True."""
    names = {name: x for step in steps for name, x in step.items()}
    arrays = {
        name: np.array([step[name] if name in step else np.ones_like(like) for step in steps])
        for name, like in names.items()
    }
    if names.keys() == {spec.name}:
        return {f"{spec.name}s": arrays[spec.name]}
    return {f"{spec.name}s/{name}": x for name, x in arrays.items()}


def _from_arrays(spec: Spec, arrays: Mapping[str, Any]) -> Flat:
    prefix = f"{spec.name}s"
    fields = {key.partition("/")[2]: x for key, x in arrays.items() if key.split("/")[0] == prefix}
    return {name or spec.name: x for name, x in fields.items()}


def _write_trace(file: Path, interface: Interface, episodes: list[Episode], **extra: Any) -> None:
    states, actions = interface.states, interface.actions
    arrays = _to_arrays(states, [x for episode in episodes for x in episode.states])
    arrays |= _to_arrays(actions, [actions.flatten(x) for each in episodes for x in each.actions])
    ends = [[0] * (len(x.rewards) - 1) + [x.terminal] for x in episodes]
    arrays["terminal"] = np.concatenate(ends)
    arrays["reward"] = np.concatenate([episode.rewards for episode in episodes])
    np.savez_compressed(data := io.BytesIO(), **arrays, **extra)
    write_atomically(file, data.getvalue())


def _read_trace(file: Path, interface: Interface) -> tuple[list[Episode], dict[str, Any]]:
    """Return a trace's episodes, and all the arrays in its file."""
    try:
        with file.open("rb") as opened, np.load(opened) as stored:
            arrays = dict(stored)
        states, actions = (_from_arrays(x, arrays) for x in (interface.states, interface.actions))
        episodes = split_episodes(interface, states, actions, arrays["terminal"], arrays["reward"])
        return episodes, arrays
    except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile, TropismError) as error:
        raise TropismError(f"{file} is not a trace of these states and actions: {error}") from None


def save_batch(file: Path, adapter: EpisodeAdapter) -> None:
    """Write the episodes for the next update as a trace, with their final states."""
    episodes, since_update = adapter.pending_batch()
    if not episodes:
        file.unlink(missing_ok=True)
        return
    finals = _to_arrays(adapter.interface.states, [x.final or x.states[-1] for x in episodes])
    finals = {_FINAL + name: x for name, x in finals.items()}
    _write_trace(file, adapter.interface, episodes, fresh=since_update, **finals)


def load_batch(file: Path, adapter: EpisodeAdapter) -> None:
    if file.exists():
        episodes, arrays = _read_trace(file, adapter.interface)
        finals = {k.removeprefix(_FINAL): x for k, x in arrays.items() if k.startswith(_FINAL)}
        states = adapter.interface.states.unstack(_from_arrays(adapter.interface.states, finals))
        for episode, final in zip(episodes, states or [], strict=True):
            episode.final = final
        adapter.restore_batch(episodes, int(arrays["fresh"]))


def read_directory(interface: Interface, directory: Path, extension: str) -> list[Episode]:
    files = sorted(directory.glob(f"*{extension}"))
    episodes = [episode for file in files for episode in _read_trace(file, interface)[0]]
    if not episodes:
        raise TropismError(f"{directory} holds no trace that ends in {extension}.")
    return episodes


class Recorder:
    """The `recorder` argument: writes finished episodes as traces."""

    def __init__(self, spec: Arguments, interface: Interface) -> None:
        self._folder, self._interface = Path(spec.take("directory")).expanduser(), interface
        self._every = read_count("frequency", spec.take("frequency", 1))
        self._start = read_count("start", spec.take("start", 0), minimum=0)
        self._keep = spec.take("max-traces", None) or spec.take("max_traces", None)
        spec.finish()
        self._unwritten: list[Episode] = []
        self._number = len(self._files) and int(self._files[-1].stem.removeprefix("trace-")) + 1
        """The next episode's number. It continues from existing traces, so none is overwritten."""

    @property
    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"trace-{'[0-9]' * 9}.npz"))

    def add(self, episode: Episode, count: int) -> None:
        """Record an episode. `count` is the agent's number of episodes, including this one."""
        if count > self._start:
            self._unwritten.append(episode)
        if len(self._unwritten) >= self._every:
            self.flush()

    def flush(self) -> None:
        if not (episodes := self._unwritten):
            return
        self._number += len(episodes)
        _write_trace(self._folder / f"trace-{self._number - 1:09d}.npz", self._interface, episodes)
        self._unwritten = []
        for old in self._files[: -self._keep] if self._keep else ():
            old.unlink()
