"""Episodes on disk, as a local Minari data set. docs/expensive-steps.md describes the folder."""

import dataclasses
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from tropism.spaces.space import MASK_KEY, Node, Problem
from tropism.storage import migrations
from tropism.utils.errors import TropismError
from tropism.utils.files import writing
from tropism.utils.optional import require_extra

_VERSIONED = re.compile(r"[-\w/]+-v\d+")
_OURS = "tropism"
"""The key in the metadata under which the environment is named."""
_DATA, _NEXT, _PREVIOUS = "data", ".next", ".previous"
"""The data set, the copy that is being written, and the data set while the two are swapped."""


def _require_minari(feature: str) -> None:
    require_extra("data", feature, "minari", "h5py")


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Iterating gives Minari's episodes. Nothing that the files name is imported."""

    folder: Path
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    about: dict[str, Any]
    """If Tropism recorded it, the environment as a run folder describes it."""
    _storage: Any

    @classmethod
    def open(cls, name: str | os.PathLike[str]) -> "Dataset":
        """By its folder, or by its id in Minari's local store."""
        _require_minari("Reading a data set")
        from minari.dataset.minari_storage import MinariStorage
        from minari.storage.datasets_root_dir import get_dataset_path

        folder = Path(name).expanduser()
        if not folder.exists() and _VERSIONED.fullmatch(str(name)):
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
            spaces = storage.observation_space, storage.action_space
            about = migrations.upgrade("dataset", dict(metadata.get(_OURS, {})), folder)
            return cls(folder, *spaces, about, storage)
        except (AssertionError, ImportError, KeyError, OSError, TypeError, ValueError) as error:
            raise TropismError(f"Minari cannot open {folder}: {error!r}") from None

    def __iter__(self) -> Iterator[Any]:
        from minari import EpisodeData

        try:
            for episode in self._storage.get_episodes(range(self._storage.total_episodes)):
                yield EpisodeData(**episode)
        except (AssertionError, KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise TropismError(f"Minari cannot read {self.folder}: {error!r}") from None


def open_episodes(episodes: Any) -> Any:
    """The episodes themselves, or those of the data set that they name."""
    return Dataset.open(episodes) if isinstance(episodes, str | os.PathLike) else episodes


class Writer:
    """Each episode is on disk once it has been added, whenever the process is killed.

    Minari changes its files in place, and a kill amid that ruins them. So there are two copies of
    the data set. The one that is an episode behind is brought up to date, and the two are swapped.
    """

    def __init__(self, folder: Path, problem: Problem, about: Mapping[str, Any]) -> None:
        _require_minari("Storing episodes")
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise TropismError(f"{folder} is in use. Record into a new folder.")
        for space in (problem.observations, problem.actions):
            _require_plain_keys(space.tree, space.name)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._problem, self._about = folder, problem, about
        self._storage: Any = None
        self._behind: list[Any] = []
        """The episodes that the copy lacks."""

    def _create(self) -> Any:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        spaces = self._problem.observations.gymnasium, self._problem.actions.gymnasium
        folder = self._folder.resolve()  # Minari cannot measure a data set by a relative path.
        storage = MinariStorage.new(folder / _NEXT, *spaces, jpeg_encoding=False)
        name = re.sub(r"[^-\w]", "_", folder.name)
        storage.update_metadata(
            {
                "dataset_id": name if _VERSIONED.fullmatch(name) else f"{name}-v0",
                "minari_version": minari.__version__,
                _OURS: {"format": migrations.FORMAT, **self._about},
            }
        )
        return storage

    def add(self, episode: Mapping[str, Any]) -> None:
        from minari.data_collector import EpisodeBuffer

        last = np.arange(len(episode["actions"])) == len(episode["actions"]) - 1
        buffer = EpisodeBuffer(
            observations=_by_field(episode["observations"]),
            actions=_by_field(episode["actions"]),
            rewards=_by_field(episode["rewards"]),
            terminations=_by_field(list(last & episode["terminated"])),
            truncations=_by_field(list(last & (not episode["terminated"]))),
            infos={MASK_KEY: _by_field(episode["masks"])} if "masks" in episode else {},
        )
        with writing(self._folder):
            if not (self._folder / _NEXT).exists():
                self._storage = self._create()
            self._storage.update_episodes([*self._behind, buffer])
            self._swap()
        self._behind = [buffer]

    def _swap(self) -> None:
        data, following, previous = (self._folder / x for x in (_DATA, _NEXT, _PREVIOUS))
        for path in following.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if data.exists():
            data.rename(previous)
        following.rename(data)
        if previous.exists():
            previous.rename(following)

    def close(self) -> None:
        """Delete the copy."""
        shutil.rmtree(self._folder / _NEXT, ignore_errors=True)


def _by_field(steps: list[Any]) -> Any:
    """Values of one nested form, as that form with an array for each field."""
    if isinstance(form := steps[0], dict):
        return {key: _by_field([step[key] for step in steps]) for key in form}
    if isinstance(form, tuple):
        return tuple(_by_field(list(part)) for part in zip(*steps, strict=True))
    return None if form is None else np.stack(steps)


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
