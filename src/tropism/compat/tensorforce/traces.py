"""The `.npz` files of Tensorforce's recorder, which hold whole episodes end to end."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tropism.compat.tensorforce.adapters import Episode, Episodic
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


def split(
    interface: Interface, states: Any, actions: Any, terminal: Any, reward: Any
) -> list[Episode]:
    """Steps, given as to Tensorforce's `experience`, as episodes."""
    columns: Any = interface.states.rows(states), interface.actions.rows(actions), terminal, reward
    counts = [len(x) if hasattr(x, "__len__") else 0 for x in columns]
    if len(set(counts)) > 1 or not counts[0]:
        raise TropismError(
            "states, actions, terminal and reward need one entry for each step, in the specified "
            f"shapes, and have {counts}."
        )
    episodes = [Episode()]
    for seen, action, end, earned in zip(*columns, strict=True):
        episode = episodes[-1]
        episode.states.append({name: np.array(x) for name, x in seen.items()})
        episode.actions.append(interface.actions.typed(action))
        episode.rewards.append(earned)
        episode.terminal = read_terminal(end)
        episodes += [Episode()] * bool(episode.terminal)
    if episodes.pop().states:
        raise TropismError("The last step must end its episode: give it a terminal of 1 or 2.")
    return episodes


def _keyed(spec: Spec, rows: Sequence[Flat]) -> dict[str, Any]:
    """Masks are kept among the states. Where a step has none, every option is legal."""
    names = {name: x for row in rows for name, x in row.items()}
    arrays = {
        name: np.array([row[name] if name in row else np.ones_like(like) for row in rows])
        for name, like in names.items()
    }
    if names.keys() == {spec.name}:
        return {f"{spec.name}s": arrays[spec.name]}
    return {f"{spec.name}s/{name}": x for name, x in arrays.items()}


def _unkeyed(spec: Spec, arrays: Mapping[str, Any]) -> Flat:
    prefix = f"{spec.name}s"
    found = {key.partition("/")[2]: x for key, x in arrays.items() if key.split("/")[0] == prefix}
    return {name or spec.name: x for name, x in found.items()}


def write_file(file: Path, interface: Interface, episodes: Sequence[Episode], **more: Any) -> None:
    states, actions = interface.states, interface.actions
    arrays = _keyed(states, [x for episode in episodes for x in episode.states])
    arrays |= _keyed(actions, [actions.flat(x) for each in episodes for x in each.actions])
    ends = [[0] * (len(x.rewards) - 1) + [x.terminal] for x in episodes]
    arrays["terminal"] = np.concatenate(ends)
    arrays["reward"] = np.concatenate([episode.rewards for episode in episodes])
    np.savez_compressed(data := io.BytesIO(), **arrays, **more)
    write_atomically(file, data.getvalue())


def read_file(file: Path, interface: Interface) -> tuple[list[Episode], dict[str, Any]]:
    """Return the episodes, and all the arrays."""
    try:
        with file.open("rb") as opened, np.load(opened) as stored:
            arrays = dict(stored)
        states, actions = (_unkeyed(x, arrays) for x in (interface.states, interface.actions))
        return split(interface, states, actions, arrays["terminal"], arrays["reward"]), arrays
    except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile, TropismError) as error:
        raise TropismError(f"{file} is no trace of these states and actions: {error}") from None


def save_batch(file: Path, player: Episodic) -> None:
    """Write the episodes that wait for an update as a trace, with their final states."""
    episodes, fresh = player.waiting()
    if not episodes:
        file.unlink(missing_ok=True)
        return
    finals = _keyed(player.interface.states, [x.final or x.states[-1] for x in episodes])
    finals = {_FINAL + name: x for name, x in finals.items()}
    write_file(file, player.interface, episodes, fresh=fresh, **finals)


def load_batch(file: Path, player: Episodic) -> None:
    if file.exists():
        episodes, arrays = read_file(file, player.interface)
        finals = {k.removeprefix(_FINAL): x for k, x in arrays.items() if k.startswith(_FINAL)}
        rows = player.interface.states.rows(_unkeyed(player.interface.states, finals))
        for episode, final in zip(episodes, rows or [], strict=True):
            episode.final = final
        player.wait_with(episodes, int(arrays["fresh"]))


def read(interface: Interface, directory: Path, extension: str) -> list[Episode]:
    files = sorted(directory.glob(f"*{extension}"))
    episodes = [episode for file in files for episode in read_file(file, interface)[0]]
    if not episodes:
        raise TropismError(f"{directory} holds no trace that ends in {extension}.")
    return episodes


class Recorder:
    def __init__(self, given: Arguments, interface: Interface) -> None:
        self._folder, self._interface = Path(given.take("directory")).expanduser(), interface
        self._every = read_count("frequency", given.take("frequency", 1))
        self._start = read_count("start", given.take("start", 0), minimum=0)
        self._most = given.take("max-traces", None) or given.take("max_traces", None)
        given.finish()
        self._waiting: list[Episode] = []
        self._number = len(self._files) and int(self._files[-1].stem.removeprefix("trace-")) + 1
        """It goes on from the traces that are there, so that none is overwritten."""

    @property
    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"trace-{'[0-9]' * 9}.npz"))

    def add(self, episode: Episode, count: int) -> None:
        """`count` includes this episode."""
        self._waiting += [episode] * (count > self._start)
        if len(self._waiting) >= self._every:
            self.flush()

    def flush(self) -> None:
        if not (episodes := self._waiting):
            return
        self._number += len(episodes)
        write_file(self._folder / f"trace-{self._number - 1:09d}.npz", self._interface, episodes)
        self._waiting = []
        for old in self._files[: -self._most] if self._most else ():
            old.unlink()
