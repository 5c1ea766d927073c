"""Conversion between a vector environment's batches and the values of its single environments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from tropism.spaces.masks import INFO_KEYS
from tropism.spaces.space import COLLECTION_TYPES


def stack(space: Any, actions: Sequence[Any]) -> Any:
    """Batch actions, whose parts may be lists or numbers."""
    if isinstance(space, Dict):
        return {key: stack(part, [x[key] for x in actions]) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(stack(part, [x[i] for x in actions]) for i, part in enumerate(space))
    return np.stack(actions)


def unbatch(batch: Any, env_index: int) -> Any:
    """Return one environment's part of a batch, without the keys that Gymnasium flags as absent."""
    if isinstance(batch, Mapping):
        flags = {key: batch[f"_{key}"] for key in batch if f"_{key}" in batch}
        hidden = {f"_{key}" for key in flags} | {key for key in flags if not flags[key][env_index]}
        return {key: unbatch(part, env_index) for key, part in batch.items() if key not in hidden}
    if isinstance(batch, tuple):
        return tuple(unbatch(part, env_index) for part in batch)
    return None if batch is None else batch[env_index]


def unbatch_value(space: Any, batch: Any, env_index: int) -> Any:
    """Unbatch an observation. Values that vary in size come as a tuple, one per environment."""
    if isinstance(space, Dict) and isinstance(batch, Mapping):
        parts = batch.items()
        return {key: unbatch_value(space.spaces.get(key), x, env_index) for key, x in parts}
    if isinstance(space, Tuple) and isinstance(batch, tuple) and len(batch) == len(space):
        return tuple(unbatch_value(*pair, env_index) for pair in zip(space, batch, strict=True))
    varies = isinstance(space, tuple(COLLECTION_TYPES))
    return batch[env_index] if varies else unbatch(batch, env_index)


def batched_entries(infos: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Keep the masks and the entries with a row for each environment. Others may have any shape."""
    return {
        key: batched_entries(x, size) if isinstance(x, dict) and key not in INFO_KEYS else x
        for key, x in infos.items()
        if key in INFO_KEYS or isinstance(x, dict) or getattr(x, "shape", ())[:1] == (size,)
    }
