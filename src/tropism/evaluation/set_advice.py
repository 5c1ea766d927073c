"""The advice of `check` on sets and pointers that the settings do not declare."""

from tropism.evaluation.random_rollout import RandomRollout
from tropism.spaces import paths
from tropism.spaces.problem import Problem
from tropism.spaces.space import MASK_KEY

_FEWEST_ITEMS = 3


def advice(problem: Problem) -> list[str]:
    """Return a warning for each choice that may be a pointer, and fields that a set may lack."""
    space, actions, found = problem.observations, problem.actions, []
    fields = [x for x in space.plain if x.shape and x.image_axis is None]
    fields = [x for x in fields if not paths.covers(MASK_KEY, x.name)]
    for name, count in actions.choices.items():
        same = tuple(paths.short(x.name) for x in fields if x.shape[0] == count)
        declared = [x.name for x in space.fixed_sets if x.count == count]
        if name in actions.pointers or not (same or declared) or count < _FEWEST_ITEMS:
            continue
        part, target = paths.short(name), paths.short(declared[0]) if declared else same[0]
        settings = f"pointers={ {part: target} }"
        if len(same) > 1 and not declared:
            settings = f"sets={ {'items': same} }, pointers={ {part: 'items'} }"
        found.append(
            f"{name} has {count} options, and {', '.join(same) or target} as many entries. If it "
            f"chooses one of those items, use Network({settings}). Otherwise the policy learns "
            "their positions, and fails when they come in another order."
        )
    for items in space.fixed_sets:
        if left_out := [x.name for x in fields if x.shape[0] == items.count >= _FEWEST_ITEMS]:
            found.append(
                f"The set {items.name} has {items.count} items, and {', '.join(left_out)} as many "
                "entries. If they describe its items, add them to it in Network(sets=...)."
            )
    if not actions.pointers and actions.choices and (names := _varying_sets(problem)):
        found.append(
            f"The policy sees {names[0]} as a whole, and cannot choose among its items. If the "
            f"action does, use {_declaration(next(iter(actions.choices)), names[0])}."
        )
    return found


def undeclared_pointer(rollout: RandomRollout, error: Exception) -> str | None:
    """Explain the environment's exception, if the last action was an index past a set's end."""
    actions, taken = rollout.problem.actions, rollout.episode_actions[-1:]
    if not taken or actions.pointers:
        return None
    vector, indices = actions.to_vector(taken[0], True), list[tuple[str, float]]()
    for leaf, piece in zip(actions.leaves, actions.slices, strict=True):
        names = [name for name in actions.choices if paths.covers(leaf.name, name)]
        indices += zip(names, vector[piece].tolist(), strict=False)
    for part, index in indices:
        for name in _varying_sets(rollout.problem):
            if index >= (count := rollout.counts[name]):
                return (
                    f"The environment raised {type(error).__name__} ({error}) when {part} was "
                    f"{index:.0f}, and {name} had {count} items. If it is an index of them, use "
                    f"{_declaration(part, name)}, here and in training."
                )
    return None


def _varying_sets(problem: Problem) -> list[str]:
    tables = problem.observations.tables.values()
    return [x.name for x in tables if not (x.inner or x.single or x.ordered)]


def _declaration(part: str, target: str) -> str:
    return f"Network(pointers={ {paths.short(part): paths.short(target)} })"
