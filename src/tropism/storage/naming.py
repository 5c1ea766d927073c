"""A pytree's arrays under names such as `actor/backbone/torso/layers/0/weight`."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from tropism.core.flat import Flat
from tropism.core.types import HostArray
from tropism.utils.errors import TropismError

T = TypeVar("T")


def _is_flat(node: Any) -> bool:
    return isinstance(node, Flat)


def _expand_flat(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.tree() if _is_flat(x) else x, tree, is_leaf=_is_flat)


def name_arrays(tree: Any) -> dict[str, HostArray]:
    leaves = jax.tree.leaves_with_path(_expand_flat(jax.device_get(tree)))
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
    filled = jax.tree.unflatten(jax.tree.structure(_expand_flat(blank)), map(arrays.get, expected))
    return jax.tree.map(
        lambda node, x: Flat.of(x, np) if _is_flat(node) else x, blank, filled, is_leaf=_is_flat
    )
