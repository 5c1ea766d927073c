"""The files of a Tensorforce agent: saved agents, the saver's checkpoints, and summaries."""

import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tropism.compat.tensorforce.arguments import Arguments, from_file, unsupported_error
from tropism.utils.errors import TropismError
from tropism.utils.files import reporting_write_errors, write_atomically
from tropism.utils.parsing import read_count

UNITS = ("timesteps", "episodes", "updates")
_FORMAT_KEY, _FORMAT = "tropism", 1

RETRAIN = (
    "Train the agent again, or record traces with Tensorforce and pretrain on them. To ship a "
    "policy, export it as ONNX: agent.native.policy().export('policy.onnx')"
)


def weights_file(description: Path) -> Path:
    return description.with_suffix(".safetensors")


def batch_file(description: Path) -> Path:
    """Return the file that holds the episodes for the next update."""
    return description.with_suffix(".batch")


def write_description(file: Path, description: Mapping[str, Any]) -> None:
    def to_json(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    data = {_FORMAT_KEY: _FORMAT, "time": time.time(), **description}
    write_atomically(file, f"{json.dumps(data, indent=2, default=to_json)}\n".encode())


def saved_versions(folder: Path, name: str) -> dict[Path, Any]:
    """Return the descriptions saved as `name` or `name-COUNT`, by file, oldest first."""
    pattern = re.compile(rf"{re.escape(name)}(-\d+)?\.json")
    contents = {file: from_file(file) for file in folder.glob("*") if pattern.fullmatch(file.name)}
    versions = [
        (file, data)
        for file, data in contents.items()
        if isinstance(data, dict) and (file.stem == name or _ends_in_count(file, data, name))
    ]
    return dict(sorted(versions, key=lambda pair: pair[1].get("time", 0)))


def _ends_in_count(file: Path, description: Mapping[str, Any], name: str) -> bool:
    """Return whether the number that ends the file name is a count, not part of another name."""
    number = int(file.stem.rpartition("-")[2])
    return description.get("name", name) == name and number in description.get("counts", [number])


def find_latest(folder: Path, name: str) -> tuple[Path, dict[str, Any]]:
    """Return the latest file saved as `name`, and the description in it."""
    name = re.sub(r"\.(json|safetensors|npz|hdf5)$", "", name)
    versions = saved_versions(folder, name)
    for file, description in reversed(versions.items()):
        if description.get(_FORMAT_KEY, 0) > _FORMAT:
            raise TropismError(f"{file} is in a newer format. Upgrade Tropism.")
        if _FORMAT_KEY in description:
            return file, description
    if versions or any(folder.glob("*.index")) or any(folder.glob("**/saved_model.pb")):
        raise unsupported_error(f"what TensorFlow saved in {folder}", RETRAIN)
    raise TropismError(f"{folder} holds no saved agent called {name!r}.")


class Saver:
    """The `saver` argument: when checkpoints are due, and how many are kept."""

    def __init__(self, spec: Arguments, name: str) -> None:
        self.folder = Path(spec.take("directory")).expanduser()
        self.name, self.unit = spec.take("filename", None) or name, spec.take("unit", "updates")
        self._every = read_count("frequency", spec.take("frequency", 10))
        self._keep = read_count("max_checkpoints", spec.take("max_checkpoints", 10))
        spec.refuse("max_hour_frequency", "Call agent.save for a checkpoint that must stay")
        spec.finish()
        if self.unit not in UNITS:
            raise TropismError(f"The saver's unit must be one of {UNITS}, got {self.unit!r}.")
        self.last_count = 0
        self.saved_counts: list[int] | None = None
        """The agent's counts when it was last written to the folder, or was loaded from it."""

    def is_due(self, count: int) -> bool:
        return count >= self.last_count + self._every

    def delete_old_checkpoints(self) -> None:
        versions = saved_versions(self.folder, self.name)
        for old in [file for file, x in versions.items() if x.get("by_saver")][: -self._keep]:
            old.unlink()
            weights_file(old).unlink(missing_ok=True)
            batch_file(old).unlink(missing_ok=True)


class Summarizer:
    """The `summarizer` argument: writes metrics for TensorBoard."""

    def __init__(self, spec: Arguments) -> None:
        from tensorboardX import SummaryWriter

        name = spec.take("filename", None) or time.strftime("summary-%Y%m%d-%H%M%S")
        folder, seconds = Path(spec.take("directory")).expanduser() / name, spec.take("flush", 10)
        how = "each episode's return and length are written, and Tropism's metrics"
        spec.approximate("summaries", how, "all")
        spec.approximate("labels", how, "all")
        spec.approximate("max_summaries", "no earlier summary is deleted")
        spec.finish()
        with reporting_write_errors(folder):
            self._writer = SummaryWriter(str(folder), flush_secs=seconds)

    def add(self, values: Mapping[str, float | None], timesteps: int) -> None:
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(name, value, timesteps)

    def close(self) -> None:
        self._writer.close()
