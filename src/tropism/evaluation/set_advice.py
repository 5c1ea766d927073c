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
    unused = {
        name: count for name, count in actions.choices.items() if name not in actions.pointers
    }
    for name, count in unused.items():
        same = tuple(paths.short(x.name) for x in fields if x.shape[0] == count)
        sets = tuple(paths.short(x.name) for x in space.fixed_sets if x.count == count)
        if not (same or sets) or count < _FEWEST_ITEMS:
            continue
        part, alone = paths.short(name), list(actions.choices.values()).count(count) == 1
        if len(same + sets) == 1:
            settings = f"pointers={ {part: (same + sets)[0]} }"
        elif alone and not sets:
            settings = f"sets={ {'items': same} }, pointers={ {part: 'items'} }"
        else:
            settings = f"pointers={{{part!r}: ...}}"
        found.append(
            f"{name} has {count} options, and {', '.join(same + sets)} as many entries. If it "
            f"chooses one of such items, use Network({settings}). Otherwise the policy learns "
            "their positions, and fails when they come in another order."
        )
    for items in space.fixed_sets:
        if left_out := [x.name for x in fields if x.shape[0] == items.count >= _FEWEST_ITEMS]:
            found.append(
                f"The set {items.name} has {items.count} items, and {', '.join(left_out)} as many "
                "entries. If they describe its items, add them to it in Network(sets=...)."
            )
    return [*found, *filter(None, [pointer_hint(problem)])]


def pointer_hint(problem: Problem) -> str | None:
    """Return advice if there is a choice and a set whose size varies, but no pointer."""
    choices, names = list(problem.actions.choices), _varying_sets(problem)
    if problem.actions.pointers or not (choices and names):
        return None
    return (
        f"The policy sees {names[0]} as a whole, and cannot choose among its items. If the action "
        f"does, use {_declaration(choices[0], names[0])}."
    )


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
