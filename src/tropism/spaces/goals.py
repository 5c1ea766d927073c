"""The goals in an observation, as Gymnasium-Robotics defines them."""

from tropism.spaces.leaf import Leaf
from tropism.spaces.space import Space
from tropism.utils.errors import TropismError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


def goal_leaves(space: Space, key: str) -> dict[str, Leaf]:
    """Return the leaves of one goal, by their paths within it."""
    prefix = f"{space.name}.{key}"
    inside = (leaf for leaf in space.leaves if f"{leaf.name}.".startswith(f"{prefix}."))
    return {leaf.name.removeprefix(prefix): leaf for leaf in inside}


def has_goals(space: Space) -> bool:
    """Return whether the observation has an achieved and a desired goal of the same shape."""
    achieved, desired = (
        {path: leaf.shape for path, leaf in goal_leaves(space, key).items()}
        for key in (ACHIEVED, DESIRED)
    )
    sizes_vary = any(leaf.tables for leaf in goal_leaves(space, ACHIEVED).values())
    return bool(achieved) and achieved == desired and not sizes_vary


def require_goals(space: Space) -> None:
    if not has_goals(space):
        raise TropismError(
            f"hindsight needs a Dict observation with an {ACHIEVED} and a {DESIRED} of the same "
            "fixed shape. Add them, or leave hindsight out."
        )
