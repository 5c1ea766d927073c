"""What a Tensorforce agent writes: saved agents, the saver's checkpoints, and summaries."""

import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tropism.compat.tensorforce.arguments import Arguments, from_file, refusal
from tropism.utils.errors import TropismError
from tropism.utils.files import write_atomically, writing
from tropism.utils.parsing import read_count

UNITS = ("timesteps", "episodes", "updates")
_MARK, _FORMAT = "tropism", 1

RETRAIN = (
    "Train the agent again, or record traces with Tensorforce and pretrain on them. To ship a "
    "policy, export it as ONNX: agent.native.policy().export('policy.onnx')"
)


def weights_of(description: Path) -> Path:
    return description.with_suffix(".safetensors")


def batch_of(description: Path) -> Path:
    """Return the file of the episodes that wait for an update."""
    return description.with_suffix(".batch")


def describe(file: Path, description: Mapping[str, Any]) -> None:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    text = json.dumps({_MARK: _FORMAT, "time": time.time(), **description}, indent=2, default=plain)
    write_atomically(file, f"{text}\n".encode())


def versions(folder: Path, name: str) -> dict[Path, Any]:
    """The descriptions of that name, with a count or without, the oldest first."""
    files = [
        x for x in folder.glob("*") if re.fullmatch(rf"{re.escape(name)}(-\d+)?\.json", x.name)
    ]
    found = {
        file: x
        for file in files
        if isinstance(x := from_file(file), dict) and (file.stem == name or _counts(file, x, name))
    }
    return dict(sorted(found.items(), key=lambda pair: pair[1].get("time", 0)))


def _counts(file: Path, description: Mapping[str, Any], name: str) -> bool:
    """Whether the number that ends the file's name is a count, and no part of another name."""
    number = int(file.stem.rpartition("-")[2])
    return description.get("name", name) == name and number in description.get("counts", [number])


def find(folder: Path, name: str) -> tuple[Path, dict[str, Any]]:
    """The latest description of that name."""
    name = re.sub(r"\.(json|safetensors|npz|hdf5)$", "", name)
    found = versions(folder, name)
    for file, description in reversed(found.items()):
        if description.get(_MARK, 0) > _FORMAT:
            raise TropismError(f"{file} is in a newer format. Upgrade Tropism.")
        if _MARK in description:
            return file, description
    if found or any(folder.glob("*.index")) or any(folder.glob("**/saved_model.pb")):
        raise refusal(f"what TensorFlow saved in {folder}", RETRAIN)
    raise TropismError(f"{folder} holds no saved agent called {name!r}.")


class Saver:
    def __init__(self, given: Arguments, name: str) -> None:
        self.folder = Path(given.take("directory")).expanduser()
        self.name, self.unit = given.take("filename", None) or name, given.take("unit", "updates")
        self._every = read_count("frequency", given.take("frequency", 10))
        self._most = read_count("max_checkpoints", given.take("max_checkpoints", 10))
        given.refuse("max_hour_frequency", "Call agent.save for a checkpoint that must stay")
        given.finish()
        if self.unit not in UNITS:
            raise TropismError(f"The saver's unit must be one of {UNITS}, got {self.unit!r}.")
        self.last = 0
        self.held: list[int] | None = None
        """The agent's counts when it was last written to the folder, or was loaded from it."""

    def due(self, count: int) -> bool:
        return count >= self.last + self._every

    def saved(self, count: int) -> None:
        self.last = count
        own = [file for file, x in versions(self.folder, self.name).items() if x.get("by_saver")]
        for old in own[: -self._most]:
            old.unlink()
            weights_of(old).unlink(missing_ok=True)
            batch_of(old).unlink(missing_ok=True)


class Summarizer:
    def __init__(self, given: Arguments) -> None:
        from tensorboardX import SummaryWriter

        name = given.take("filename", None) or time.strftime("summary-%Y%m%d-%H%M%S")
        folder, seconds = Path(given.take("directory")).expanduser() / name, given.take("flush", 10)
        how = "each episode's return and length are written, and Tropism's metrics"
        given.approximate("summaries", how, "all")
        given.approximate("labels", how, "all")
        given.approximate("max_summaries", "no earlier summary is deleted")
        given.finish()
        with writing(folder):
            self._writer = SummaryWriter(str(folder), flush_secs=seconds)

    def add(self, values: Mapping[str, float | None], timesteps: int) -> None:
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(name, value, timesteps)

    def close(self) -> None:
        self._writer.close()
