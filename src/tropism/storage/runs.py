"""A run folder: a description, metrics and checkpoints. docs/saving.md has the details."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from tropism.core.types import HostArray
from tropism.envs import env_spec
from tropism.storage import migrations, tensor_file
from tropism.utils.credentials import redact_command
from tropism.utils.errors import TropismError, warn
from tropism.utils.files import reporting_write_errors, write_atomically

_LIBRARIES = ("tropism", "jax", "equinox", "optax", "gymnasium", "numpy")
_KEPT_CHECKPOINTS = 3
_HEAD = b'{"steps": '  # Every row of metrics starts with this.


class RunFolder:
    def __init__(self, folder: Path) -> None:
        self._path_as_given = folder
        self.folder = folder = folder.absolute()  # An environment may change the working folder.
        self.best = folder / "best.safetensors"
        self.start = folder / "start.safetensors"
        self._description = folder / "run.json"
        self._metrics = folder / "metrics.jsonl"
        self._checkpoints = folder / "checkpoints"
        self._lock = folder / ".lock"
        self._tracking = folder / "mlflow.json"

    @property
    def exists(self) -> bool:
        return self._description.exists()

    @property
    def resume_command(self) -> str:
        return self.command("resume")

    def command(self, verb: str) -> str:
        """Return a command on the run, with the options that the user must give again."""
        words, withheld = ["tropism", verb, str(self._path_as_given)], []
        with contextlib.suppress(TropismError):
            description = (self.subruns or [self])[0].describe()
            for option, key in [("--env", "env"), ("--eval-env", "eval_env")]:
                if isinstance(env := description.get(key), str) and env_spec.needs_import(env):
                    words += [option, env]
            if (cluster := description.get("staffing", {}).get("cluster")) not in (None, "ray"):
                words += ["--cluster", str(cluster)]
            withheld = [f"--env-arg {name}=..." for name in env_spec.withheld_names(description)]
        return " ".join([redact_command(words), *withheld])

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the write lock. The operating system releases it if the process dies."""
        import filelock

        lock = filelock.FileLock(self._lock, thread_local=False)
        with reporting_write_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise TropismError(
                    f"{self.folder} is being written by another process, or by an Agent that is "
                    "not closed. Choose another folder, or stop that one and continue with: "
                    f"{self.resume_command}"
                ) from None
        try:
            yield
        finally:
            lock.release()

    @property
    def has_trained(self) -> bool:
        return any(path != self._checkpoint_path(0) for path in self.checkpoints())

    @property
    def subruns(self) -> list["RunFolder"]:
        """The runs in the subfolders, unless this folder is a run itself."""
        paths = [] if self.exists else sorted(self._path_as_given.glob("*/run.json"))
        return [RunFolder(path.parent) for path in paths]

    @property
    def _hint(self) -> str:
        return f" It holds runs, such as {runs[0].folder.name}." if (runs := self.subruns) else ""

    def require_unused(self) -> None:
        """Refuse a used folder. A lone checkpoint at step 0, left by a kill, does not count."""
        if self.exists or self._metrics.exists() or self.best.exists() or self.has_trained:
            raise TropismError(
                f"{self.folder} already holds a run. Choose another folder, or continue that "
                f"run with tropism.resume, or: {self.resume_command}"
            )

    def write_description(self, description: Mapping[str, Any]) -> None:
        """Write `run.json`. That makes the folder a run, so call it after the first checkpoint."""
        text = json.dumps({"format": migrations.FORMAT, **description}, indent=2) + "\n"
        write_atomically(self._description, text.encode())

    def describe(self) -> dict[str, Any]:
        if not self.exists:
            message = f"{self.folder} is not a run folder: it has no run.json."
            raise TropismError(message + self._hint)
        try:
            description = json.loads(self._description.read_text(encoding="utf-8-sig"))
            migrations.upgrade("run", description, self._description)
        except (OSError, ValueError, AttributeError, TypeError, RecursionError) as error:
            raise TropismError(f"Cannot read {self._description}: {error}") from error
        return dict(description)

    def tracking(self) -> dict[str, Any]:
        """Return where MLflow has the run, or an empty dict if that is not recorded."""
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if isinstance(record := json.loads(self._tracking.read_bytes()), dict):
                return record
        return {}

    def write_tracking(self, record: Mapping[str, Any]) -> None:
        write_atomically(self._tracking, (json.dumps(record, indent=2) + "\n").encode())

    def remove(self) -> None:
        """Delete what Tropism wrote for a run that failed before its first step."""
        files = self._description, self._metrics, self._tracking, self.start
        for path in (*files, *self.checkpoints(), self._lock):
            path.unlink(missing_ok=True)
        for folder in (self._checkpoints, self.folder):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def files(self) -> dict[str, bytes]:
        """Return each file's contents by relative path, for a machine that lacks this folder."""
        paths = [path for path in self.folder.rglob("[!.]*") if path.is_file()]
        paths = [path for path in paths if path != self._tracking]  # Only this machine writes it.
        return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}

    def put_files(self, files: Mapping[str, bytes]) -> None:
        """Write the result of `files`. Checkpoints come last, so that their metrics are there."""
        for name in sorted(files, key=lambda name: (name.startswith("checkpoints/"), name)):
            write_atomically(self.folder / name, files[name])

    def _read_lines(self) -> list[bytes]:
        with contextlib.suppress(FileNotFoundError):
            return self._metrics.read_bytes().splitlines(keepends=True)
        return []

    def rows(self) -> list[dict[str, Any]]:
        """Read the rows of metrics, skipping lines that are incomplete or are not rows."""
        return [row for row in map(_parse_row, self._read_lines()) if row is not None]

    def rewind_rows(self, steps: int, updates: int, count: int | None) -> list[dict[str, Any]]:
        """Remove the rows that came after a checkpoint of `count` rows, and return the others.

        Lines that the user has added stay where they are.
        """
        lines, rows = [], list[dict[str, Any]]()
        for line in self._read_lines():
            row = _parse_row(line)
            if row is not None and isinstance(row.get("updates"), int):
                counted = count is None or len(rows) < count
                position = row["steps"], row["updates"]
                if position > (steps, updates) or (position == (steps, updates) and not counted):
                    continue
                rows.append(row)
            elif row is None and not line.endswith(b"\n") and _HEAD.startswith(line[: len(_HEAD)]):
                continue  # The process was killed while writing this row.
            lines.append(line if line.endswith(b"\n") else line + b"\n")
        write_atomically(self._metrics, b"".join(lines))
        return rows

    def add_row(self, row: Mapping[str, Any]) -> None:
        with reporting_write_errors(self._metrics), self._metrics.open("ab") as file:
            file.write(json.dumps(row, allow_nan=False).encode() + b"\n")

    def _checkpoint_path(self, steps: int) -> Path:
        return self._checkpoints / f"step-{steps:012d}.safetensors"

    def checkpoints(self) -> list[Path]:
        """List the checkpoints, newest first, ignoring the user's other files in their folder."""
        return sorted(self._checkpoints.glob(f"step-{'[0-9]' * 12}.safetensors"), reverse=True)

    def add_checkpoint(self, steps: int, arrays: Mapping[str, Any], header: dict[str, Any]) -> None:
        """Flush the metrics to disk, write a checkpoint, and only then delete old ones."""
        if self._metrics.exists():
            with reporting_write_errors(self._metrics), self._metrics.open("ab") as file:
                os.fsync(file.fileno())
        tensor_file.write_arrays(self._checkpoint_path(steps), arrays, header)
        for old in self.checkpoints()[_KEPT_CHECKPOINTS:]:
            old.unlink()

    def read_newest(self) -> tuple[Path, dict[str, HostArray], dict[str, Any]]:
        """Read the newest undamaged checkpoint, and return its path, arrays and header."""
        damaged: list[tensor_file.DamagedFile] = []
        for path in self.checkpoints():
            try:
                arrays, header = tensor_file.read_arrays(path)
            except tensor_file.DamagedFile as error:
                damaged.append(error)
                continue
            for skipped in damaged:
                message = f"{skipped.path} is damaged, so {path.name} is used instead."
                warn(message, stacklevel=2)
            return path, arrays, header
        if damaged:
            raise damaged[0]
        raise TropismError(
            f"{self.folder} holds no saved agent. Name a run folder or a file.{self._hint}"
        )

    def rewind(self, steps: int) -> None:
        """Delete half-written files, and rename the checkpoints after `steps` as damaged."""
        for folder in (self.folder, self._checkpoints):
            for partial in folder.glob(".*.partial"):
                partial.unlink(missing_ok=True)
        for path in self.checkpoints():
            if path > self._checkpoint_path(steps):
                path.replace(path.with_suffix(".damaged"))


def versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _LIBRARIES}


def _parse_row(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        row = json.loads(line)
        if isinstance(row, dict) and isinstance(row.get("steps"), int | float):
            return row
    return None
