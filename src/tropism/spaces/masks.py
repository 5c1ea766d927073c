"""Action masks, from the forms that environments give them in to one flag per option."""

import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from tropism.core.flat import consecutive
from tropism.core.types import AnyArray, HostArray
from tropism.spaces.groups import groups_of
from tropism.spaces.leaf import BinaryLeaf, DiscreteLeaf, Leaf, as_numeric, is_binary_bytes
from tropism.spaces.space import MASK_KEY, ActionSpace, Node, is_sequence
from tropism.utils.errors import TropismError, suggest

INFO_KEYS = (MASK_KEY, "action_masks")


def find_mask(observation: Any, info: Any, ask: Callable[[], Any] | None = None) -> Any:
    """The mask in the observation, or else in `info`, or else from `ask`, or else None."""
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
    """A flat array of the module `xp` for each leaf that the mask covers, by the leaf's name."""
    return dict(_split(actions.tree, mask, actions.name, xp))


def join_mask(actions: ActionSpace, parts: Mapping[str, AnyArray], xp: ModuleType = np) -> AnyArray:
    """One bool vector for the whole action, in which leaves without a mask are all legal."""
    flags = [
        parts[leaf.name] if leaf.name in parts else xp.ones(leaf.mask_size, bool)
        for leaf in actions.leaves
    ]
    return xp.concatenate(flags).astype(bool)


def usual_mask(
    actions: ActionSpace, mask: Any, required: Collection[str]
) -> tuple[HostArray, list[str]] | None:
    """The whole mask and the leaves that it covers, quickly, if it is good and of the usual form.

    That is an array of bytes for a single choice, or a dict of such. Otherwise it gives None.
    """
    tree, joined, covered = actions.tree, bytearray(b"\1" * actions.mask_size), []
    named = type(mask) is dict and isinstance(tree, dict)
    for key, flags in mask.items() if named else [(None, mask)]:
        leaf = tree.get(key) if named else tree  # type: ignore[union-attr]
        if not (type(leaf) is DiscreteLeaf and leaf.size == 1 and type(flags) is np.ndarray):
            return None
        data = flags.tobytes()
        if flags.shape != (leaf.mask_size,) or not is_binary_bytes(flags) or 1 not in data:
            return None
        joined[actions.mask_slices[actions.leaves.index(leaf)]] = data
        covered.append(leaf.name)
    return (np.frombuffer(joined, bool), covered) if set(required).issubset(covered) else None


def require_parts(parts: Collection[str], required: Collection[str]) -> None:
    """Refuse a mask that no longer covers a leaf that masks have covered before."""
    for name in required:
        if name not in parts:
            raise TropismError(
                f"The action mask for {name} is missing, though the agent has had one before. "
                f"Give it with every observation, also after reset: as observation[{MASK_KEY!r}], "
                f"info[{MASK_KEY!r}] or env.action_masks(), or by passing info= or mask=."
            )


def dead_ends(actions: ActionSpace, mask: AnyArray) -> dict[str, AnyArray]:
    """For each choice leaf, where the `[..., mask_size]` mask leaves some element no option."""
    found = {}
    for group in groups_of(actions):
        if not isinstance(group.leaf, DiscreteLeaf):
            continue
        flags = group.take(mask, actions.mask_slices)
        if group.leaf.size == 1:
            found[group.leaf.name] = ~flags.any(-1)
            continue
        counts, legal = group.leaf.counts.ravel(), flags.cumsum(-1)
        ends = counts.cumsum()
        dead = legal[..., ends - 1] == legal[..., ends - counts] - flags[..., ends - counts]
        pieces = consecutive(leaf.size for leaf in group.members)
        for leaf, piece in zip(group.members, pieces, strict=True):
            found[leaf.name] = dead[..., piece].any(-1)
    return {leaf.name: found[leaf.name] for leaf in actions.leaves if leaf.name in found}


def dead_end_message(name: str) -> str:
    return (
        f"The action mask leaves no legal action for {name}. "
        "End the episode in that state, or keep one action legal, such as doing nothing."
    )


def _split(node: Node, mask: Any, name: str, xp: ModuleType) -> Iterator[tuple[str, AnyArray]]:
    if mask is None:
        return
    if isinstance(node, Leaf):
        yield name, _flags(node, mask, xp)
    elif isinstance(node, dict):
        if not isinstance(mask, Mapping):
            raise TropismError(
                f"The action mask for {name} must be a dict that names the masked parts among "
                f"{list(node)}, got {reprlib.repr(mask)}."
            )
        for key, part in mask.items():
            if key not in node:
                raise TropismError(
                    f"The action mask names {key!r}, which is not in {name}. {suggest(key, node)}"
                )
            yield from _split(node[key], part, f"{name}.{key}", xp)
    else:
        if not is_sequence(mask) or len(mask) != len(node):
            raise TropismError(
                f"The action mask for {name} must be a tuple of {len(node)}, with None for a part "
                f"that has no mask, got {reprlib.repr(mask)}."
            )
        for i, child in enumerate(node):
            yield from _split(child, mask[i], f"{name}.{i}", xp)


def _flags(leaf: Leaf, mask: Any, xp: ModuleType) -> AnyArray:
    label = f"The action mask for {leaf.name}"
    if isinstance(leaf, DiscreteLeaf):
        rows = [as_numeric(label, row, xp) for row in _rows(mask)]
        shapes = [row.shape for row in rows]
        if shapes == [(leaf.mask_size,)]:
            return rows[0]
        if shapes == [(count,) for count in leaf.counts.flat]:
            return xp.concatenate(rows)
        raise TropismError(
            f"{label} needs one flag for each of its {leaf.counts.tolist()} options, "
            f"got shape {' and '.join(map(str, shapes))}."
        )
    if isinstance(leaf, BinaryLeaf):
        flags = as_numeric(label, mask, xp)
        if flags.shape in (leaf.shape, (leaf.size,)):
            return flags.reshape(-1)
        raise TropismError(
            f"{label} says which bits may be 1, so it needs shape {leaf.shape}, got {flags.shape}."
        )
    raise TropismError(f"{label} cannot apply to a Box. Leave that part out, or give None for it.")


def _rows(mask: Any) -> Iterator[Any]:
    """The innermost sequences of a nested one."""
    if is_sequence(mask) and len(mask) and is_sequence(mask[0]):
        for row in mask:
            yield from _rows(row)
    else:
        yield mask
