"""A pytree's arrays under names such as `actor/backbone/torso/layers/0/weight`."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax

from tropism.core.errors import TropismError
from tropism.core.leaves import HostArray

T = TypeVar("T")


def name_arrays(tree: Any) -> dict[str, Any]:
    """Empty arrays, such as the carry of a network without memory, are included."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def fill(template: T, arrays: Mapping[str, HostArray]) -> T:
    """The template with each leaf replaced by the array of its name, which must fit it."""
    wanted = name_arrays(template)
    for name in sorted(wanted.keys() | arrays.keys()):
        needs, has = (
            f"{x.dtype}{list(x.shape)}" if x is not None else "nothing"
            for x in (wanted.get(name), arrays.get(name))
        )
        if needs != has:
            raise TropismError(
                f"The settings need {needs} for {name}, but the file has {has}. "
                "Pass the settings that the agent was trained with."
            )
    return jax.tree.structure(template).unflatten(jax.device_put([arrays[n] for n in wanted]))
