"""A run folder: `run.json`, `metrics.jsonl`, and agents under `checkpoints/`."""

import contextlib
import json
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from tropism.core.errors import TropismError
from tropism.storage.files import FORMAT, require_format

_LIBRARIES = ("tropism", "jax", "equinox", "optax", "gymnasium", "numpy")


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._description = folder / "run.json"
        self._metrics = folder / "metrics.jsonl"
        self._checkpoints = folder / "checkpoints"

    def create(self, description: Mapping[str, Any]) -> None:
        """Claim the folder. Of two processes that try at once, one is refused."""
        versions = {name: metadata.version(name) for name in _LIBRARIES}
        text = json.dumps({"format": FORMAT, **description, "versions": versions}, indent=2)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._description.open("x", encoding="utf-8") as file:
                file.write(text + "\n")
        except OSError as error:
            if self._description.exists():
                raise TropismError(
                    f"{self.folder} already holds a run. Choose another folder. To train its "
                    f"agent further, pass tropism.load({str(self.folder)!r}) to tropism.train."
                ) from None
            raise TropismError(f"Cannot create {self.folder}: {error.strerror}.") from error

    def release(self) -> None:
        """Undo `create`, for a run that failed before it had anything to keep."""
        self._description.unlink()
        self._metrics.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def describe(self) -> dict[str, Any]:
        """What `create` was given."""
        try:
            description = json.loads(self._description.read_text(encoding="utf-8-sig"))
            require_format(description, self._description)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise TropismError(f"Cannot read {self._description}: {error}") from error
        return dict(description)

    def log(self, metrics: Mapping[str, Any]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")

    def checkpoint(self, steps: int) -> Path:
        """Where the agent belongs after this many steps."""
        return self._checkpoints / f"step-{steps:012d}.safetensors"

    def newest_checkpoint(self) -> Path:
        found = sorted(self._checkpoints.glob("step-*.safetensors"))
        if not found:
            raise TropismError(f"{self.folder} holds no saved agent. Name a run folder or a file.")
        return found[-1]
