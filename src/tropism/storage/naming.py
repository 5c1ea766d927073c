"""A pytree's arrays under names such as `actor/backbone/torso/layers/0/weight`."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from tropism.core.fields import Fields, pack
from tropism.core.pytrees import Flat, map_nodes
from tropism.core.types import HostArray
from tropism.utils.errors import TropismError

T = TypeVar("T")


def _unpack(tree: Any) -> Any:
    return map_nodes(Flat | Fields, lambda node: node.tree(), jax.device_get(tree))


def _pack_like(like: Any, unpacked: Any) -> Any:
    if isinstance(like, Fields):
        return Fields(pack(unpacked, like.layout), like.layout)
    return Flat.of(unpacked, np) if isinstance(like, Flat) else unpacked


def name_arrays(tree: Any) -> dict[str, HostArray]:
    leaves = jax.tree.leaves_with_path(_unpack(tree))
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
    return from_names(blank, arrays)


def from_names(like: T, arrays: Mapping[str, HostArray]) -> T:
    """Invert `name_arrays` for a pytree with the structure of `like`, and any shapes."""
    structure: Any = jax.tree.structure(_unpack(like))
    unpacked = structure.unflatten(arrays[name] for name in name_arrays(like))
    nodes, structure = jax.tree.flatten(like, is_leaf=lambda node: isinstance(node, Flat | Fields))
    return structure.unflatten(map(_pack_like, nodes, structure.flatten_up_to(unpacked)))
