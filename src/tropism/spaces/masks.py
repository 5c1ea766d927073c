"""Conversion of action masks, from the forms that environments use to one flag per option."""

import functools
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from tropism.core.types import AnyArray, HostArray
from tropism.spaces.discrete import is_binary_bytes
from tropism.spaces.groups import groups_of
from tropism.spaces.leaf import Leaf, is_sequence
from tropism.spaces.space import MASK_KEY, ActionSpace, Node
from tropism.utils.errors import TropismError, suggest

INFO_KEYS = (MASK_KEY, "action_masks")


def find_mask(observation: Any, info: Any, ask: Callable[[], Any] | None = None) -> Any:
    """Return the first mask found in the observation, `info` or the result of `ask`, or None."""
    if hasattr(observation, "keys") and MASK_KEY in observation:
        return observation[MASK_KEY]
    for key in INFO_KEYS if info else ():
        if key in info:
            return info[key]
    return None if ask is None else ask()


def is_binary(flags: AnyArray) -> AnyArray:
    return flags.dtype == bool or (flags == flags.astype(bool)).all()


def not_binary_message(name: str, value: str) -> str:
    return (
        f"The action mask for {name} must hold 1 or True for a legal action and 0 or False for an "
        f"illegal one, got {value}."
    )


def split_mask(actions: ActionSpace, mask: Any, xp: ModuleType = np) -> dict[str, AnyArray]:
    """Split a user's mask into one flat array for each leaf that it covers, by leaf name."""
    return dict(_split_node(actions.tree, mask, actions.name, xp))


def join_mask(actions: ActionSpace, parts: Mapping[str, AnyArray], xp: ModuleType = np) -> AnyArray:
    """Join the leaves' masks into one bool vector. A leaf without a mask is entirely legal."""
    leaves = actions.leaves
    flags = [parts[x.name] if x.name in parts else xp.ones(x.mask_size, bool) for x in leaves]
    return xp.concatenate(flags).astype(bool)


def read_simple_mask(
    actions: ActionSpace, mask: Any, required: Collection[str]
) -> tuple[HostArray, list[str]] | None:
    """Return the mask vector and the names of the leaves that it covers, by a fast path.

    The mask must be a valid byte array for a single choice, or a dict of them. Else return None.
    """
    tree, joined, covered = actions.tree, bytearray(b"\1" * actions.mask_size), []
    named = type(mask) is dict and isinstance(tree, dict)
    for key, flags in mask.items() if named else [(None, mask)]:
        leaf: Any = tree.get(key) if named else tree  # type: ignore[union-attr]
        if not (getattr(leaf, "single_choice", False) and type(flags) is np.ndarray):
            return None
        data = flags.tobytes()
        if flags.shape != (leaf.mask_size,) or not is_binary_bytes(flags) or 1 not in data:
            return None
        joined[actions.mask_slices[actions.leaves.index(leaf)]] = data
        covered.append(leaf.name)
    return (np.frombuffer(joined, bool), covered) if set(required).issubset(covered) else None


def require_parts(parts: Collection[str], required: Collection[str]) -> None:
    """Raise an error if the mask omits a leaf that earlier masks covered."""
    for name in required:
        if name not in parts:
            raise TropismError(
                f"The action mask for {name} is missing, though the agent has had one before. "
                f"Give it with every observation, also after reset: as observation[{MASK_KEY!r}], "
                f"info[{MASK_KEY!r}] or env.action_masks(), or by passing info= or mask=."
            )


def dead_ends(actions: ActionSpace, mask: AnyArray) -> dict[str, AnyArray]:
    """Flag, by leaf name, the masks with no legal action. Skip leaves that always have one."""
    by_name: dict[str, AnyArray] = {}
    for group in groups_of(actions):
        if (dead := group.leaf.dead_ends(group.mask(actions, mask))) is not None:
            by_name |= {leaf.name: dead[..., piece].any(-1) for leaf, piece in group.pieces}
    return {leaf.name: by_name[leaf.name] for leaf in actions.leaves if leaf.name in by_name}


def without_dead_ends(actions: ActionSpace, mask: Any, xp: ModuleType) -> tuple[Any, Any]:
    """Unmask every leaf that has no legal option. Also return whether the mask is unchanged."""
    dead = dead_ends(actions, mask)
    if not dead:
        return mask, True
    parts = _by_leaf(actions, mask)
    flags = [x | dead.get(leaf.name, False) for leaf, x in parts if leaf.mask_size]
    return xp.concatenate(flags), ~functools.reduce(xp.logical_or, dead.values())


def require_legal(actions: ActionSpace, action: HostArray, mask: HostArray) -> None:
    """Raise an error if the mask forbids the action vector."""
    for (leaf, flags), piece in zip(_by_leaf(actions, mask), actions.slices, strict=True):
        if not leaf.is_legal(action[piece], flags):
            raise TropismError(f"{leaf.name} takes an option that its mask forbids.")


def random_action(actions: ActionSpace, mask: Any, rng: np.random.Generator) -> Any:
    """Draw an action that the user's mask allows, in the user's form."""
    masks = _by_leaf(actions, join_mask(actions, split_mask(actions, mask)))
    parts = [leaf.random_action(flags, rng) for leaf, flags in masks]
    return actions.write(np.concatenate(parts, dtype=np.float32)[None], scaled=True)[0]


def to_user_mask(actions: ActionSpace, mask: HostArray, masked: Collection[str]) -> Any:
    """Nest a mask vector as the action is, leaving out the leaves that are not in `masked`."""
    parts = {leaf: x.astype(np.int8) for leaf, x in _by_leaf(actions, mask) if leaf.name in masked}

    def nest(node: Any) -> Any:
        if isinstance(node, Leaf):
            return parts.get(node)
        if isinstance(node, tuple):
            children = tuple(map(nest, node))
            return None if all(x is None for x in children) else children
        return {key: x for key, child in node.items() if (x := nest(child)) is not None} or None

    return nest(actions.tree)


def _by_leaf(actions: ActionSpace, mask: AnyArray) -> Iterator[tuple[Leaf, AnyArray]]:
    return zip(actions.leaves, (mask[piece] for piece in actions.mask_slices), strict=True)


def dead_end_message(name: str) -> str:
    return (
        f"The action mask leaves no legal action for {name}. "
        "End the episode in that state, or keep one action legal, such as doing nothing."
    )


def _split_node(node: Node, mask: Any, name: str, xp: ModuleType) -> Iterator[tuple[str, AnyArray]]:
    if mask is None or node is None:
        return
    if isinstance(node, Leaf):
        yield name, node.read_mask(f"The action mask for {name}", mask, xp)
    elif isinstance(node, dict):
        if not isinstance(mask, Mapping):
            raise TropismError(
                f"The action mask for {name} must be a dict that names the masked parts among "
                f"{list(node)}, got {reprlib.repr(mask)}."
            )
        for key, part in mask.items():
            if key not in node:
                hint = suggest(key, node)
                raise TropismError(f"The action mask names {key!r}, which is not in {name}. {hint}")
            yield from _split_node(node[key], part, f"{name}.{key}", xp)
    else:
        if not is_sequence(mask) or len(mask) != len(node):
            raise TropismError(
                f"The action mask for {name} must be a tuple of {len(node)}, with None for a part "
                f"that has no mask, got {reprlib.repr(mask)}."
            )
        for i, child in enumerate(node):
            yield from _split_node(child, mask[i], f"{name}.{i}", xp)
