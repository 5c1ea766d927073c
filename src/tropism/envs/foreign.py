"""Recognition and rewrapping of other libraries' environments, without importing the libraries."""

import sys
from collections.abc import Callable, Iterator
from typing import Any


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Return whether a value is of one of a module's classes. If so, the module is imported."""
    kinds = (getattr(sys.modules.get(module), name, None) for name in classes)
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in kinds)


def nested(env: Any, attribute: str) -> Iterator[Any]:
    """Yield an environment's layers from the outside in. Each holds the next in `attribute`."""
    yield env
    while getattr(env, "unwrapped", env) is not env and attribute in vars(env):
        yield (env := vars(env)[attribute])


def rewrapped(env: Any, attribute: str, drop: Callable[[Any], bool]) -> Any:
    """Return the environment without the wrappers that `drop` selects, and change no original."""
    *wrappers, inner = nested(env, attribute)
    for wrapper in reversed(wrappers):
        if not drop(wrapper):
            inner = (
                wrapper if vars(wrapper)[attribute] is inner else around(wrapper, attribute, inner)
            )
    return inner


def around(wrapper: Any, attribute: str, inner: Any) -> Any:
    """Return a shallow copy of a wrapper that holds another environment."""
    copy = object.__new__(type(wrapper))  # `copy.copy` would reach the wrapper's `__getattr__`.
    vars(copy).update(vars(wrapper), **{attribute: inner})
    return copy
