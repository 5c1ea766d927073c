"""Episodes on disk, as a local Minari data set. docs/expensive-steps.md describes the folder."""

import copy
import dataclasses
import functools
import operator
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from tropism.spaces.problem import Problem
from tropism.spaces.space import MASK_KEY, Node
from tropism.storage import migrations
from tropism.utils.errors import TropismError
from tropism.utils.files import reporting_write_errors
from tropism.utils.optional import require_extra

_DATASET_ID = re.compile(r"[-\w/]+-v\d+")
_METADATA_KEY = "tropism"
"""The key in Minari's metadata that holds the environment's description."""
_DATA, _NEXT, _PREVIOUS = "data", ".next", ".previous"
"""Folder names: the data set, the copy being written, and the data set during a swap."""


def _require_minari(feature: str) -> None:
    require_extra("data", feature, "minari", "h5py")


@dataclasses.dataclass(frozen=True)
class Dataset:
    """An iterable of the episodes in a Minari data set. Nothing that its files name is imported."""

    folder: Path
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    description: dict[str, Any]
    """The environment's description, as in a run folder, if Tropism recorded the data set."""
    _storage: Any

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> "Dataset":
        """Open a data set by its folder, or by its id in Minari's local store."""
        _require_minari("Reading a data set")
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage.datasets_root_dir import get_dataset_path

        folder = Path(name).expanduser()
        if not folder.exists() and _DATASET_ID.fullmatch(str(name)):
            folder = get_dataset_path(str(name))
        data = next((x for x in (folder / _DATA, folder / _PREVIOUS) if x.is_dir()), folder)
        if not (data / "metadata.json").is_file():
            raise TropismError(
                f"There is no data set in {folder}. Give the folder that record wrote, or the id "
                "of one that Minari has downloaded."
            )
        try:
            metadata = MinariStorage.read_raw_metadata(data)
            # Minari would find a missing space by running the code that the data set names.
            if not ("observation_space" in metadata and "action_space" in metadata):
                raise TropismError(
                    f"{folder} does not state its spaces. If you trust the code that it names, "
                    "open it with Minari yourself, and pass the MinariDataset."
                )
            storage = MinariStorage.read(data)
            saved = dict(metadata.get(_METADATA_KEY, {}))
            observations = copy.deepcopy(storage.observation_space)
            for *groups, key in saved.pop("ignored", ()):
                functools.reduce(operator.getitem, groups, observations)[key] = gymnasium.Space()
            description = migrations.upgrade("dataset", saved, folder)
            return cls(folder, observations, storage.action_space, description, storage)
        except (AssertionError, ImportError, LookupError, OSError, TypeError, ValueError) as error:
            raise TropismError(f"Minari cannot open {folder}: {error!r}") from None

    def __iter__(self) -> Iterator[Any]:
        from minari import EpisodeData

        try:
            for episode in self._storage.get_episodes(range(self._storage.total_episodes)):
                yield EpisodeData(**episode)
        except (AssertionError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise TropismError(f"Minari cannot read {self.folder}: {error!r}") from None


def open_episodes(episodes: Any) -> Any:
    """Open the data set if `episodes` is a path or an id, and otherwise return it unchanged."""
    return Dataset.open(episodes) if isinstance(episodes, str | os.PathLike) else episodes


class DatasetWriter:
    """A writer of data sets. Every added episode survives, whenever the process is killed.

    Minari changes its files in place, so a kill during a write corrupts them. The writer therefore
    keeps two copies. It updates the one that is an episode behind, and then swaps the two.
    """

    def __init__(self, folder: Path, problem: Problem, description: Mapping[str, Any]) -> None:
        _require_minari("Storing episodes")
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise TropismError(f"{folder} is in use. Record into a new folder.")
        for leaf in problem.observations.leaves:
            if leaf.tables and not isinstance(leaf.space, gymnasium.spaces.Text):
                raise TropismError(
                    f"Minari cannot store {leaf.name}, which is a {type(leaf.space).__name__}. "
                    "Leave out `out`, and keep the episodes that record returns."
                )
        for space in (problem.observations, problem.actions):
            _require_plain_keys(space.tree, space.name)
        with reporting_write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._problem, self._description = folder, problem, description
        self._storage: Any = None
        self._pending: list[Any] = []  # The episodes that the spare copy lacks.

    def _create_storage(self) -> Any:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        spaces = _stored_space(self._problem.observations.tree), self._problem.actions.gymnasium
        folder = self._folder.resolve()  # Minari cannot measure a data set by a relative path.
        storage = MinariStorage.new(folder / _NEXT, *spaces, jpeg_encoding=False)
        name = re.sub(r"[^-\w]", "_", folder.name)
        ignored = list(_ignored_paths(self._problem.observations.tree))
        metadata = {
            "dataset_id": name if _DATASET_ID.fullmatch(name) else f"{name}-v0",
            "minari_version": minari.__version__,
            _METADATA_KEY: {"format": migrations.FORMAT, "ignored": ignored, **self._description},
        }
        storage.update_metadata(metadata)
        return storage

    def add(self, episode: Mapping[str, Any]) -> None:
        from minari.data_collector import EpisodeBuffer

        last = np.arange(len(episode["actions"])) == len(episode["actions"]) - 1
        buffer = EpisodeBuffer(
            observations=_stack(episode["observations"]),
            actions=_stack(episode["actions"]),
            rewards=_stack(episode["rewards"]),
            terminations=_stack(list(last & episode["terminated"])),
            truncations=_stack(list(last & (not episode["terminated"]))),
            infos={MASK_KEY: _stack(episode["masks"])} if "masks" in episode else {},
        )
        with reporting_write_errors(self._folder):
            if not (self._folder / _NEXT).exists():
                self._storage = self._create_storage()
            self._storage.update_episodes([*self._pending, buffer])
            self._swap()
        self._pending = [buffer]

    def _swap(self) -> None:
        data, spare, previous = (self._folder / x for x in (_DATA, _NEXT, _PREVIOUS))
        for path in spare.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if data.exists():
            data.rename(previous)
        spare.rename(data)
        if previous.exists():
            previous.rename(spare)

    def close(self) -> None:
        """Delete the spare copy."""
        shutil.rmtree(self._folder / _NEXT, ignore_errors=True)


def _stored_space(node: Node) -> gymnasium.Space[Any]:
    """Return the space of the fields that are read, since only those are recorded."""
    if isinstance(node, dict):
        parts = [(key, _stored_space(x)) for key, x in node.items() if x is not None]
        return gymnasium.spaces.Dict(parts)
    if isinstance(node, tuple):
        return gymnasium.spaces.Tuple(map(_stored_space, node))
    if node is None:
        raise TropismError("Minari cannot store a Tuple with an ignored part. Make it a Dict.")
    return node.space


def _ignored_paths(node: Node) -> Iterator[list[Any]]:
    """Yield the keys that lead to each ignored field."""
    if node is None:
        yield []
    elif isinstance(node, dict | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from ([key, *rest] for rest in _ignored_paths(child))


def _stack(steps: list[Any]) -> Any:
    """Stack values of the same nested structure into one array for each field."""
    if isinstance(first := steps[0], dict):
        return {key: _stack([step[key] for step in steps]) for key in first}
    if isinstance(first, tuple):
        return tuple(_stack(list(part)) for part in zip(*steps, strict=True))
    if isinstance(first, str):
        return steps
    return None if first is None else np.stack(steps)


def _require_plain_keys(node: Node, name: str) -> None:
    if isinstance(node, dict):
        for key, child in node.items():
            if not isinstance(key, str) or "/" in key or key in ("", "."):
                raise TropismError(
                    f"Minari cannot store the key {key!r} of {name}. Use text without a slash, or "
                    "leave out `out`, and keep the episodes that record returns."
                )
            _require_plain_keys(child, f"{name}.{key}")
    elif isinstance(node, tuple):
        for i, child in enumerate(node):
            _require_plain_keys(child, f"{name}.{i}")
