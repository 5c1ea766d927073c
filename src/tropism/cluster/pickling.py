"""Pickling for other processes. Classes defined in a script or a notebook are sent by value."""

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

_OPTIONS = ("default", "default_factory", "init", "kw_only")


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that can also send subclasses of `Settings` and `eqx.Module` by value.

    cloudpickle creates a class empty and then fills it, but these fix their fields at creation.
    """

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, type) and issubclass(value, Settings | eqx.Module)):
            return super().reducer_override(value)
        module = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
        if getattr(module, value.__qualname__, None) is value:
            return NotImplemented
        is_settings = issubclass(value, Settings)
        hints = typing.get_type_hints(value, include_extras=True) if is_settings else {}
        fields = {
            x.name: (hints.get(x.name, Any), {k: getattr(x, k) for k in _OPTIONS}, dict(x.metadata))
            for x in dataclasses.fields(value)
            if x.name in inspect.get_annotations(value)
        }
        members = {k: v for k, v in vars(value).items() if k not in fields}
        attrs = {k: v for k, v in members.items() if _is_in_body(value.__name__, k, v)}
        recipe = value.__name__, value.__bases__, fields, list(attrs)
        return _new_class, recipe, attrs, None, None, _fill_class


def _is_in_body(owner: str, name: str, attribute: Any) -> bool:
    """Return whether an attribute is from the class body, not from a decorator or a metaclass."""
    if not name.startswith(("__", "_abc_")):
        return True
    function = getattr(attribute, "method", attribute)  # Equinox wraps methods.
    suffix = f"{owner}.{name}"
    return inspect.isfunction(function) and function.__code__.co_qualname.endswith(suffix)


def _new_class(name: str, bases: tuple[type, ...], fields: dict[str, Any], keys: list[str]) -> type:
    """Create a class with placeholder methods, because the real ones may refer to the class."""
    body: dict[str, Any] = {key: lambda self: None for key in keys}
    body |= {"__module__": "__main__", "__annotations__": {k: x[0] for k, x in fields.items()}}
    for key, (_, options, metadata) in fields.items():
        kwargs = {k: x for k, x in options.items() if not isinstance(x, type(dataclasses.MISSING))}
        body[key] = dataclasses.field(**kwargs, metadata=metadata)
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(body))


def _fill_class(cls: type, attrs: dict[str, Any]) -> None:
    for name, attribute in attrs.items():
        setattr(cls, name, attribute)
