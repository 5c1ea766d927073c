"""Applies `Network.pointers` and `Network.joint`, which tie an action to an observation."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from tropism.spaces import masks, paths
from tropism.spaces.actions import ActionSpace
from tropism.spaces.pointers import require_room
from tropism.spaces.space import MASK_KEY, Space
from tropism.utils.errors import TropismError, suggest

_Members = dict[str, list[str]]
"""The names of the leaves of each fixed set."""

_MAX_DEFAULT_PAIRS = 2**14
"""Two pointers with more pairs than this choose independently, unless `joint` names them."""


def read(
    observations: Space,
    actions: ActionSpace,
    pointers: Mapping[str, str],
    joint: Sequence[str] | None,
    settings: dict[str, Any],
) -> tuple[Space, ActionSpace]:
    """Return both spaces as a network reads them. `settings` are those of `Space`."""
    plain = ActionSpace(actions.gymnasium) if actions.pointers or actions.pair else actions
    if joint is None:
        joint = _default_joint(observations.gymnasium, plain, pointers)
    if not pointers:
        actions = ActionSpace(plain.gymnasium, None, joint) if joint else plain
        return observations.read_as(**settings), actions

    declared = Space(observations.gymnasium, **settings)
    sets = {x.name: [leaf.name for leaf in x.members] for x in declared.fixed_sets}
    targets = {path: _target(declared, target, sets) for path, target in pointers.items()}
    actions = ActionSpace(plain.gymnasium, targets, joint)
    ignore = (*settings["ignore"], *_place_masks(declared, actions, sets))
    observations = observations.read_as(**{**settings, "sets": sets, "ignore": ignore})
    for target in set(targets.values()) - observations.for_policy.sets.keys():
        raise TropismError(f"The policy points into {target}, so that cannot be in critic_only.")
    for leaf in actions.leaves:
        require_room(leaf, {x.name: x.count for x in observations.fixed_sets})
    return observations, actions


def _target(observations: Space, path: str, sets: _Members) -> str:
    """Return the name of the set that a pointer names. A field in no set is added to `sets`."""
    tables = [x.name for x in observations.tables.values() if not (x.inner or x.single)]
    graph = paths.find(path.removesuffix(".nodes"), tables)
    if name := paths.find(path, [*sets, *tables]) or graph:
        return name
    fields = [leaf.name for leaf in observations.leaves if leaf.shape]
    if name := paths.find(path, fields):
        owner = next((owner for owner, members in sets.items() if name in members), name)
        sets.setdefault(owner, [name])
        return owner
    known = [*sets, *tables, *fields]
    hint = suggest(path, map(paths.short, known)) if known else "It has no Sequence, Graph or Box."
    raise TropismError(f"pointers names {path!r}, which is no set of the observation. {hint}")


def _place_masks(observations: Space, actions: ActionSpace, sets: _Members) -> list[str]:
    """Return the observed masks of pointers that the network must not read.

    Read as a plain field, a mask would tell the items apart by their positions. One with a flag
    for each item of a fixed set is added to `sets` instead.
    """
    prefix, hidden = f"{observations.name}.{MASK_KEY}", []
    by_name = {leaf.name: leaf for leaf in observations.leaves}
    parts = {prefix + leaf.name.removeprefix(actions.name): leaf for leaf in actions.parts}
    for name, leaf in by_name.items():
        part = parts.get(name)
        in_a_set = any(name in members for members in sets.values())
        if in_a_set or not paths.covers(prefix, name) or (part and not part.axes):
            continue
        members = sets.get(actions.pointers[part.name]) if part else None
        if members and leaf.shape[:1] == by_name[members[0]].shape[:1]:
            members.append(name)
        else:
            hidden.append(name)
    return hidden


def _default_joint(space: Any, actions: ActionSpace, pointers: Mapping[str, str]) -> Sequence[str]:
    """Return the two choices that an observed mask covers jointly, or the only two pointers."""
    choices = actions.choices
    named = [name for path in pointers if (name := paths.find(path, choices))]
    if not isinstance(actions.tree, dict):
        named = [name for name in choices if name in named]
    mask = space.spaces.get(MASK_KEY) if isinstance(space, spaces.Dict) else None
    if pair := masks.pair_of_shape(actions, getattr(mask, "shape", None), named):
        return pair
    few = len(named) == 2 and choices[named[0]] * choices[named[1]] <= _MAX_DEFAULT_PAIRS
    return named if few else ()
