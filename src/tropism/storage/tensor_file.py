"""A safetensors file with a JSON header, a format version and a checksum, written atomically."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from tropism.core.types import HostArray
from tropism.storage.migrations import FORMAT, Kind, upgrade
from tropism.utils.errors import TropismError
from tropism.utils.files import write_atomically


class DamagedFile(TropismError):
    def __init__(self, path: Path, cause: object) -> None:
        problem = f"{path} is damaged, or is not a Tropism file ({cause})."
        super().__init__(f"{problem} Use another copy.")
        self.path = path


def write_arrays(path: Path, arrays: Mapping[str, Any], header: Mapping[str, Any]) -> None:
    # safetensors scrambles an array that is not C-contiguous.
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps({"format": FORMAT, **header})
    metadata = {"tropism": text, "sha256": _checksum(text, tensors)}
    try:
        data = safetensors.numpy.save(tensors, metadata)
    except safetensors.SafetensorError as error:  # Its header holds at most 100 MB.
        raise TropismError(
            f"Cannot write {path} ({error}). Give each large Box the same bounds throughout."
        ) from None
    write_atomically(path, data)


def read_arrays(path: Path, kind: Kind = "agent") -> tuple[dict[str, HostArray], dict[str, Any]]:
    if not path.is_file():
        raise TropismError(f"There is no file or run folder at {path}.")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            header = json.loads(metadata["tropism"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise DamagedFile(path, error) from None
    except OSError as error:
        raise TropismError(f"Cannot read {path}: {error}") from error
    if metadata.get("sha256") != _checksum(metadata["tropism"], arrays):
        raise DamagedFile(path, "its checksum is wrong")
    if (saved := header.get("kind", "agent")) != kind:
        opener = "tropism.Model.load" if saved == "model" else "tropism.load"
        raise TropismError(f"{path} holds a saved {saved}, and no {kind}. Open it with {opener}.")
    # Upgrade only after the checksum, because the format number may itself be damaged.
    return arrays, upgrade(kind, header, path, arrays)


def _checksum(text: str, arrays: Mapping[str, HostArray]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
