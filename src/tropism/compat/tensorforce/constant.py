"""The Tensorforce agents that do not learn: `"random"`, `"constant"`, and a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np

import tropism
from tropism.compat.tensorforce.specs import Interface, Spec
from tropism.utils.errors import TropismError, suggest

Function = Callable[[Any, Any], Any]
"""From an observation and a mask to an action."""


def unlearning(kind: Any, interface: Interface, values: Any, seed: int) -> Function:
    states, actions = interface.states, interface.actions
    if callable(kind):
        return lambda observation, mask: kind(states.typed(observation))
    if kind == "random":
        policy = tropism.random_policy(states.space, actions.space, seed=seed)
        return lambda observation, mask: policy(observation, mask=mask)
    return _constant(actions, {} if values is None else actions.flat(values))


def _constant(actions: Spec, given: dict[str, Any]) -> Function:
    """What is not given is the first legal option, or the middle of the range."""
    for name, value in given.items():
        if (field := actions.fields.get(name)) is None:
            raise TropismError(f"action_values names {name!r}. {suggest(name, actions.fields)}")
        if np.full(field.shape, value, field.space.dtype) not in field.space:
            raise TropismError(f"action_values has {value!r} for {name!r}, outside {field.space}.")

    def act(observation: Any, mask: Any) -> Any:
        masks, found = {} if mask is None else actions.flat(mask), {}
        for name, field in actions.fields.items():
            bounded = field.min_value is not None and field.max_value is not None
            usual = np.add(field.min_value, field.max_value) / 2 if bounded else 0
            usual = np.argmax(masks[name], -1) if name in masks else usual
            found[name] = value = np.full(field.shape, given.get(name, usual))
            if (
                name in masks
                and not np.take_along_axis(np.array(masks[name]), value[..., None], -1).all()
            ):
                raise TropismError(f"The mask forbids the constant {value} for {name!r}.")
        return actions.tree(found)

    return act
