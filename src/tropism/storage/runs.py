"""A run folder. docs/saving.md says what it holds."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from tropism.core.types import HostArray
from tropism.envs import env_spec
from tropism.storage import migrations, tensor_file
from tropism.utils.credentials import redact_command
from tropism.utils.errors import TropismError, TropismWarning
from tropism.utils.files import write_atomically, writing

_LIBRARIES = ("tropism", "jax", "equinox", "optax", "gymnasium", "numpy")

KEPT_CHECKPOINTS = 3

_ROW = b'{"steps": '
"""Every row of metrics begins so."""


class RunFolder:
    def __init__(self, folder: Path) -> None:
        self._given = folder
        self.folder = folder = folder.absolute()  # An environment may change the working folder.
        self.best = folder / "best.safetensors"
        self._description = folder / "run.json"
        self._metrics = folder / "metrics.jsonl"
        self._checkpoints = folder / "checkpoints"
        self._lock = folder / ".lock"

    @property
    def exists(self) -> bool:
        return self._description.exists()

    @property
    def resume_command(self) -> str:
        """It names again the environments that need an import, a cluster and any credential."""
        words, withheld = ["tropism", "resume", str(self._given)], []
        with contextlib.suppress(TropismError):
            about = (self.inner or [self])[0].describe()
            for option, env in [("--env", about.get("env")), ("--eval-env", about.get("eval_env"))]:
                words += [option, env] if isinstance(env, str) and ":" in env else []
            if (cluster := about.get("staffing", {}).get("cluster")) not in (None, "ray"):
                words += ["--cluster", str(cluster)]
            withheld = [f"--env-arg {name}=..." for name in env_spec.withheld(about)]
        return " ".join([redact_command(words), *withheld])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The right to write. The operating system takes it back from a process that dies."""
        import filelock

        lock = filelock.FileLock(self._lock, thread_local=False)
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise TropismError(
                    f"{self.folder} is being written by another process, or by an Agent that is "
                    f"not closed. Choose another folder, or stop that one and go on with: "
                    f"{self.resume_command}"
                ) from None
        try:
            yield
        finally:
            lock.release()

    @property
    def trained(self) -> bool:
        return any(path != self._checkpoint(0) for path in self.checkpoints())

    @property
    def inner(self) -> list["RunFolder"]:
        """If it is no run itself, the runs in it."""
        return (
            []
            if self.exists
            else [RunFolder(x.parent) for x in sorted(self._given.glob("*/run.json"))]
        )

    @property
    def _hint(self) -> str:
        return "".join(f" It holds runs, such as {run.folder.name}." for run in self.inner[:1])

    def require_unused(self) -> None:
        """A checkpoint of no steps alone is what a kill leaves while a run is being created."""
        if self.exists or self._metrics.exists() or self.best.exists() or self.trained:
            raise TropismError(
                f"{self.folder} already holds a run. Choose another folder, or go on with that "
                f"run by tropism.resume, or: {self.resume_command}"
            )

    def write_description(self, description: Mapping[str, Any]) -> None:
        """This makes the folder a run, so it comes after the first checkpoint."""
        text = json.dumps({"format": migrations.FORMAT, **description}, indent=2) + "\n"
        write_atomically(self._description, text.encode())

    def describe(self) -> dict[str, Any]:
        if not self.exists:
            raise TropismError(
                f"{self.folder} is not a run folder: it has no run.json.{self._hint}"
            )
        try:
            description = json.loads(self._description.read_text(encoding="utf-8-sig"))
            migrations.upgrade("run", description, self._description)
        except (OSError, ValueError, AttributeError, TypeError, RecursionError) as error:
            raise TropismError(f"Cannot read {self._description}: {error}") from error
        return dict(description)

    def remove(self) -> None:
        """Of a run that failed before its first step, only what Tropism wrote."""
        for path in (self._description, self._metrics, *self.checkpoints(), self._lock):
            path.unlink(missing_ok=True)
        for folder in (self._checkpoints, self.folder):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def files(self) -> dict[str, bytes]:
        """All that it holds, for a machine that may not see this folder."""
        found = [path for path in self.folder.rglob("[!.]*") if path.is_file()]
        return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in found}

    def put_files(self, files: Mapping[str, bytes]) -> None:
        """The inverse. Checkpoints come last, so that their rows are there before them."""
        for name in sorted(files, key=lambda name: (name.startswith("checkpoints/"), name)):
            write_atomically(self.folder / name, files[name])

    def _lines(self) -> list[bytes]:
        with contextlib.suppress(FileNotFoundError):
            return self._metrics.read_bytes().splitlines(keepends=True)
        return []

    def rows(self) -> list[dict[str, Any]]:
        """The metrics so far. A line that is still being written, or is no row, is left out."""
        return [row for row in map(_row, self._lines()) if row is not None]

    def rewind_rows(self, steps: int, updates: int, count: int | None) -> list[dict[str, Any]]:
        """Remove the rows that came after a checkpoint of `count` rows, and return the others.

        Lines that the user has added stay where they are.
        """
        lines, rows = [], list[dict[str, Any]]()
        for line in self._lines():
            row = _row(line)
            if row is not None and isinstance(row.get("updates"), int):
                counted = count is None or len(rows) < count
                position = row["steps"], row["updates"]
                if position > (steps, updates) or (position == (steps, updates) and not counted):
                    continue
                rows.append(row)
            elif row is None and not line.endswith(b"\n") and _ROW.startswith(line[: len(_ROW)]):
                continue  # A kill cut this row off.
            lines.append(line if line.endswith(b"\n") else line + b"\n")
        write_atomically(self._metrics, b"".join(lines))
        return rows

    def add_row(self, row: Mapping[str, Any]) -> None:
        with writing(self._metrics), self._metrics.open("ab") as file:
            file.write(_line(row))

    def _checkpoint(self, steps: int) -> Path:
        return self._checkpoints / f"step-{steps:012d}.safetensors"

    def checkpoints(self) -> list[Path]:
        """The newest first. Other files in their folder are the user's."""
        return sorted(self._checkpoints.glob(f"step-{'[0-9]' * 12}.safetensors"), reverse=True)

    def add_checkpoint(
        self, steps: int, arrays: Mapping[str, Any], header: Mapping[str, Any]
    ) -> None:
        """The metrics reach the disk first, and an old checkpoint goes only after the new is in."""
        if self._metrics.exists():
            with writing(self._metrics), self._metrics.open("ab") as file:
                os.fsync(file.fileno())
        tensor_file.write_arrays(self._checkpoint(steps), arrays, header)
        for old in self.checkpoints()[KEPT_CHECKPOINTS:]:
            old.unlink()

    def read_newest(self) -> tuple[Path, dict[str, HostArray], dict[str, Any]]:
        """The newest checkpoint that is whole."""
        damaged: list[tensor_file.Damaged] = []
        for path in self.checkpoints():
            try:
                arrays, header = tensor_file.read_arrays(path)
            except tensor_file.Damaged as error:
                damaged.append(error)
                continue
            for skipped in damaged:
                message = f"{skipped.path} is damaged, so {path.name} is used in its place."
                warnings.warn(message, TropismWarning, stacklevel=2)
            return path, arrays, header
        if damaged:
            raise damaged[0]
        raise TropismError(
            f"{self.folder} holds no saved agent. Name a run folder or a file.{self._hint}"
        )

    def rewind(self, steps: int) -> None:
        """Clear away what a kill left half written, and set later, damaged checkpoints aside."""
        for folder in (self.folder, self._checkpoints):
            for partial in folder.glob(".*.partial"):
                partial.unlink()
        for path in self.checkpoints():
            if path > self._checkpoint(steps):
                path.replace(path.with_suffix(".damaged"))


def versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _LIBRARIES}


def _row(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        row = json.loads(line)
        if isinstance(row, dict) and isinstance(row.get("steps"), int | float):
            return row
    return None


def _line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(row, allow_nan=False).encode() + b"\n"
