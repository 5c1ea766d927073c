"""Conversion of action masks, from the forms that environments use to one flag per option."""

import functools
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from tropism.core.pytrees import consecutive
from tropism.core.types import AnyArray, HostArray
from tropism.spaces import paths, pointers
from tropism.spaces.actions import ActionSpace
from tropism.spaces.discrete import is_binary_bytes
from tropism.spaces.groups import groups_of
from tropism.spaces.leaf import Leaf, is_sequence
from tropism.spaces.nesting import Elements, leaves_of
from tropism.spaces.space import MASK_KEY, Node
from tropism.utils.errors import TropismError, UndeclaredPair, suggest

INFO_KEYS = (MASK_KEY, "action_masks")
Counts = Mapping[str, int]
"""The number of items in each set of an observation."""


def find_mask(observation: Any, info: Any, ask: Callable[[], Any] | None = None) -> Any:
    """Return the first mask found in the observation, `info` or the result of `ask`, or None."""
    if hasattr(observation, "keys"):
        if MASK_KEY in observation:
            return observation[MASK_KEY]
    elif hasattr(observation, MASK_KEY):  # A named tuple or a dataclass.
        return getattr(observation, MASK_KEY)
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


def split_mask(
    actions: ActionSpace, mask: Any, xp: ModuleType = np, counts: Counts | None = None
) -> dict[str, AnyArray]:
    """Split a user's mask into one flat array for each leaf that it covers, by leaf name.

    Given the `counts` of the sets' items, a pointer's mask may cover just those.
    """
    pair = actions.pair
    if pair is None:
        _refuse_undeclared_pair(actions, mask)
    of_pairs, mask = (None, mask) if pair is None else _take_pairs(pair, mask)
    given = [*_split_node(actions.tree, mask, actions.name)]
    given += [] if of_pairs is None else [(pair, of_pairs)]
    parts = {}
    for leaf, flags in given:
        label = f"The action mask for {leaf.name}"
        if counts and leaf.targets:
            flags = pointers.pad_mask(leaf, label, flags, counts, xp)
        parts[leaf.name] = leaf.read_mask(label, flags, xp)
    if pair is not None and parts.keys() & actions.joint:
        rows, columns = (parts.pop(x.name, np.ones(x.mask_size, bool)) for x in pair.halves)
        parts[pair.name] = parts.get(pair.name, True) * (rows[:, None] * columns).reshape(-1)
    return parts


def _take_pairs(pair: pointers.PairLeaf, mask: Any) -> tuple[Any, Any]:
    """Return the part of a user's mask that covers pairs, and the rest. Either may be None."""
    if isinstance(mask, Mapping):
        rest, key = dict(mask), paths.short(pair.name)
        return rest.pop(key, rest.pop(tuple(key.split(",")), None)), rest or None
    shape, sizes = _shape_of(mask), {axis.size for axis in pair.axes}
    if isinstance(mask, list) and {shape} == {(2, size) for size in sizes}:
        raise TropismError(
            f"The action mask for {pair.name} is a list of two lists, which may be its parts or "
            "two rows of pairs. Give a tuple for the parts, or a NumPy array for the pairs."
        )
    return (mask, None) if len(shape) == 2 else (None, mask)


def _shape_of(mask: Any) -> tuple[int, ...]:
    """Return the shape of an array, or of a list of equally long rows. A tuple holds parts."""
    if isinstance(mask, list) and all(map(is_sequence, mask)) and len(set(map(len, mask))) == 1:
        return len(mask), len(mask[0])
    return getattr(mask, "shape", ())


def pair_of_shape(actions: ActionSpace, shape: Any, order: Sequence[str] = ()) -> list[str]:
    """Return the choices along the rows and columns of a mask of this shape, if that is certain.

    A square mask follows `order`, or else the order of a Tuple or a MultiDiscrete.
    """
    if len(shape or ()) != 2:
        return []
    choices = actions.choices
    names = list(order if len(order) == 2 else choices)
    sizes = tuple(choices[name] for name in names)
    if len(names) != 2 or sorted(sizes) != sorted(shape):
        return []
    if sizes[0] != sizes[1]:
        return names if sizes == tuple(shape) else names[::-1]
    by_parts = sizes == (2, 2) and not isinstance(actions.tree, dict)  # It has a row for each part.
    unordered = isinstance(actions.tree, dict) and len(order) != 2
    return [] if by_parts or unordered else names


def _refuse_undeclared_pair(actions: ActionSpace, mask: Any) -> None:
    if len(shape := _shape_of(mask)) != 2:
        return
    pair, choices = pair_of_shape(actions, shape), actions.choices
    if pair or (isinstance(actions.tree, dict) and len(choices) == 2):
        names = tuple(map(paths.short, pair or choices))
        error = UndeclaredPair(
            f"The action mask has shape {shape}. If it covers pairs of options, name the parts "
            f"along its rows and its columns, as in Network(joint={names!r})."
        )
        error.parts = names if pair else ()
        raise error


def existing_options(actions: ActionSpace, counts: Mapping[str, Any], xp: Any = np) -> AnyArray:
    """Return the mask that allows everything but the items that are absent."""
    parts = {x.name: pointers.existing_options(x, counts, xp) for x in actions.leaves if x.targets}
    return join_mask(actions, parts, xp)


def checked_options(actions: ActionSpace, counts: Counts) -> HostArray:
    """Return `existing_options` as a shared array, or raise if the action is too small."""
    return _checked_options(actions, tuple((x, counts[x]) for x in actions.pointers.values()))


@functools.lru_cache(maxsize=256)
def _checked_options(actions: ActionSpace, counts: tuple[tuple[str, int], ...]) -> HostArray:
    for leaf in actions.leaves:
        pointers.require_room(leaf, dict(counts))
    return np.asarray(existing_options(actions, dict(counts)))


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
    if actions.pair is not None:
        return None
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


def clear_absent(actions: ActionSpace, action: HostArray, counts: Counts) -> None:
    """Set to 0, in place, the values that an action vector gives to items that are absent."""
    for leaf, piece in zip(actions.leaves, actions.slices, strict=True):
        if leaf.targets and not leaf.single_choice:
            action[piece].reshape(leaf.shape)[counts[leaf.targets[0]] :] = 0


def require_legal(actions: ActionSpace, action: HostArray, mask: HostArray) -> None:
    """Raise an error if the mask forbids the action vector."""
    for (leaf, flags), piece in zip(_by_leaf(actions, mask), actions.slices, strict=True):
        if not leaf.is_legal(action[piece], flags):
            absent = ", or an item that is absent" if leaf.targets else ""
            raise TropismError(f"{leaf.name} takes an option that its mask forbids{absent}.")


def random_action(actions: ActionSpace, mask: Any, rng: np.random.Generator) -> Any:
    """Draw an action that the user's mask allows, in the user's form."""
    return draw_action(actions, join_mask(actions, split_mask(actions, mask)), rng)


def draw_action(actions: ActionSpace, mask: AnyArray, rng: np.random.Generator) -> Any:
    """Draw an action that a mask vector allows, in the user's form."""
    parts = [leaf.random_action(np.asarray(x), rng) for leaf, x in _by_leaf(actions, mask)]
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

    nested, pair = nest(actions.tree), actions.pair
    if pair not in parts:
        return nested
    assert pair is not None
    of_pairs = parts[pair].reshape([axis.size for axis in pair.axes])
    if isinstance(nested, tuple):
        nested = {str(i): x for i, x in enumerate(nested) if x is not None}
    return of_pairs if nested is None else {**nested, paths.short(pair.name): of_pairs}


def _by_leaf(actions: ActionSpace, mask: AnyArray) -> Iterator[tuple[Leaf, AnyArray]]:
    return zip(actions.leaves, (mask[piece] for piece in actions.mask_slices), strict=True)


def empty_set_message(name: str, target: str) -> str:
    return (
        f"{target} is empty, so {name} has no item to choose. End the episode in that state, or "
        "add an option that chooses none: with Discrete(n + 1, start=-1), -1 is always legal."
    )


def dead_end_message(name: str) -> str:
    return (
        f"The action mask leaves no legal action for {name}. "
        "End the episode in that state, or keep one action legal, such as doing nothing."
    )


def _split_node(node: Node, mask: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """Yield each leaf that the mask covers, with its part of it."""
    if mask is None or node is None:
        return
    if isinstance(node, Leaf):
        yield node, mask
    elif isinstance(node, dict) or isinstance(mask, Mapping):
        numbered = ((key, x) for i, x in enumerate(node) for key in (i, str(i)))
        children = node if isinstance(node, dict) else dict(numbered)
        if not isinstance(mask, Mapping):
            raise TropismError(
                f"The action mask for {name} must be a dict that names the masked parts among "
                f"{list(node)}, got {reprlib.repr(mask)}."
            )
        for key, part in mask.items():
            if key not in children:
                hint = suggest(key, children)
                raise TropismError(f"The action mask names {key!r}, which is not in {name}. {hint}")
            yield from _split_node(children[key], part, f"{name}.{key}")
    else:
        flat = (
            isinstance(node, Elements) and is_sequence(mask) and len(mask) == node.whole.mask_size
        )
        if flat and not any(x is None or is_sequence(x) for x in mask[:1]):
            mask = [mask[piece] for piece in consecutive(x.mask_size for x in leaves_of(node))]
        if not is_sequence(mask) or len(mask) != len(node):
            raise TropismError(
                f"The action mask for {name} must be a tuple of {len(node)}, with None for a part "
                f"that has no mask, got {reprlib.repr(mask)}."
            )
        for i, child in enumerate(node):
            yield from _split_node(child, mask[i], f"{name}.{i}")
