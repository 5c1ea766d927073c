"""A pytree's arrays under names such as `actor/backbone/torso/layers/0/weight`."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from tropism.core.pytrees import Flat, map_nodes
from tropism.core.types import HostArray
from tropism.utils.errors import TropismError

T = TypeVar("T")


def name_arrays(tree: Any) -> dict[str, HostArray]:
    leaves = jax.tree.leaves_with_path(map_nodes(Flat, Flat.tree, jax.device_get(tree)))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def fill(shapes: T, arrays: Mapping[str, HostArray]) -> T:
    """Build a pytree like `shapes` from named arrays, whose shapes and dtypes must match."""
    blank = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
    expected = name_arrays(blank)
    for name in sorted(expected.keys() | arrays.keys()):
        needs, has = (
            f"{x.dtype}{list(x.shape)}" if x is not None else "nothing"
            for x in (expected.get(name), arrays.get(name))
        )
        if needs != has:
            raise TropismError(
                f"The settings need {needs} for {name}, but the file has {has}. "
                "Pass the settings that the agent was trained with."
            )
    structure: Any = jax.tree.structure(map_nodes(Flat, Flat.tree, blank))
    filled = structure.unflatten(map(arrays.get, expected))
    nodes, structure = jax.tree.flatten(blank, is_leaf=lambda node: isinstance(node, Flat))
    pairs = zip(nodes, structure.flatten_up_to(filled), strict=True)
    return structure.unflatten(Flat.of(x, np) if isinstance(node, Flat) else x for node, x in pairs)
