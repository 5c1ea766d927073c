"""Pickles what another process needs, with the classes of a script or a notebook by value."""

import dataclasses
import inspect
import io
import sys
import types
import typing
from typing import Any

import cloudpickle
import equinox as eqx

from tropism.core.settings import Settings


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle makes a class empty and then fills it, but ours fix their fields when made."""

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, type) and issubclass(value, Settings | eqx.Module)):
            return super().reducer_override(value)
        home = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
        if getattr(home, value.__qualname__, None) is value:
            return NotImplemented
        own = inspect.get_annotations(value)
        hints = (
            typing.get_type_hints(value, include_extras=True) if issubclass(value, Settings) else {}
        )
        fields = {
            x.name: (hints.get(x.name, Any), {k: getattr(x, k) for k in _FIELD}, dict(x.metadata))
            for x in dataclasses.fields(value)
            if x.name in own
        }
        written = {
            k: x
            for k, x in vars(value).items()
            if k not in fields and _is_written(value.__name__, k, x)
        }
        recipe = value.__name__, value.__bases__, fields, list(written)
        return _made, recipe, written, None, None, _filled


_FIELD = ("default", "default_factory", "init", "kw_only")


def _is_written(owner: str, name: str, attribute: Any) -> bool:
    """Whether it comes from the class's own text, and not from a decorator or a metaclass."""
    if not name.startswith(("__", "_abc_")):
        return True
    function = getattr(attribute, "method", attribute)  # Equinox wraps methods.
    return inspect.isfunction(function) and function.__code__.co_qualname.endswith(
        f"{owner}.{name}"
    )


def _made(name: str, bases: tuple[type, ...], fields: dict[str, Any], written: list[str]) -> type:
    """Its methods may refer to the class itself, so they follow in `_filled`."""
    body: dict[str, Any] = {key: lambda self: None for key in written}
    body |= {"__module__": "__main__", "__annotations__": {k: x[0] for k, x in fields.items()}}
    for key, (_, options, metadata) in fields.items():
        given = {k: x for k, x in options.items() if not isinstance(x, type(dataclasses.MISSING))}
        body[key] = dataclasses.field(**given, metadata=metadata)
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(body))


def _filled(made: type, written: dict[str, Any]) -> None:
    for name, attribute in written.items():
        setattr(made, name, attribute)
