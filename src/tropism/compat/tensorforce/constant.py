"""The Tensorforce agents that do not learn: `"random"`, `"constant"`, and a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np

import tropism
from tropism.compat.tensorforce.specs import Interface, Spec
from tropism.utils.errors import TropismError, suggest

PolicyFunction = Callable[[Any, Any], Any]
"""A function from an observation and a mask to an action."""


def fixed_policy(kind: Any, interface: Interface, values: Any, seed: int) -> PolicyFunction:
    states, actions = interface.states, interface.actions
    if callable(kind):
        return lambda observation, mask: kind(states.cast(observation))
    if kind == "random":
        policy = tropism.random_policy(states.space, actions.space, seed=seed)
        return lambda observation, mask: policy(observation, mask=mask)
    return _constant_policy(actions, {} if values is None else actions.flatten(values))


def _constant_policy(actions: Spec, values: dict[str, Any]) -> PolicyFunction:
    """Return a constant policy. The default is the first legal option, or the range's middle."""
    for name, value in values.items():
        if (field := actions.fields.get(name)) is None:
            raise TropismError(f"action_values names {name!r}. {suggest(name, actions.fields)}")
        if np.full(field.shape, value, field.space.dtype) not in field.space:
            raise TropismError(f"action_values has {value!r} for {name!r}, outside {field.space}.")

    def act(observation: Any, mask: Any) -> Any:
        masks, action = {} if mask is None else actions.flatten(mask), {}
        for name, field in actions.fields.items():
            bounded = field.min_value is not None and field.max_value is not None
            default = np.add(field.min_value, field.max_value) / 2 if bounded else 0
            default = np.argmax(masks[name], -1) if name in masks else default
            action[name] = value = np.full(field.shape, values.get(name, default))
            if name in masks and not _is_legal(value, masks[name]):
                raise TropismError(f"The mask forbids the constant {value} for {name!r}.")
        return actions.unflatten(action)

    return act


def _is_legal(action: Any, mask: Any) -> bool:
    return bool(np.take_along_axis(np.array(mask), action[..., None], -1).all())
