"""Parses `--env-arg KEY=VALUE` as the type of the environment's parameter."""

import contextlib
import copy
import functools
import inspect
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from tropism.cli import config_files
from tropism.utils.errors import TropismError, warn
from tropism.utils.literals import read_value

_NONE = type(None)
_TEXT = (str, os.PathLike)
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_STARTS_AS_A_NUMBER = re.compile(r"[+-]?\.?\d")
_ONE_NUMBER_WITH_COMMAS = re.compile(r"[+-]?(\d+|\d{1,3}([.,]\d{3})+),\d+")
_LOSSY_NUMBER = re.compile(r"-?\d+\.\d+0|\d{2,}[eE]\d+|\+\d+")
"""Numbers whose spelling is lost in parsing, such as 1.10 and 12e3. They may be identifiers."""


def read_env_args(
    env: str | None, assignments: Iterable[str] | None, saved: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return the saved arguments with each `KEY=VALUE` applied.

    The module that `env` names is imported, so pass None for a name that comes only from a file.
    Call `import_from_current_folder` first.
    """
    result = copy.deepcopy(dict(saved or {}))
    declared = parameter_types(env) if env and assignments else {}
    for assignment in assignments or ():
        key, text = config_files.split_assignment(assignment)
        first, *rest = key.split(".")
        table, name = config_files.parent_table(result, [first.replace("-", "_"), *rest])
        kinds = set() if rest else declared.get(name, set())
        earlier = table.get(name)
        if not kinds - {_NONE} and isinstance(earlier, str) and read_value(earlier) != earlier:
            kinds = {str}  # The saved value is text, although it looks like a literal.
        table[name] = _parse(key, text, kinds)
    return result


def read_value_lists(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Parse each `KEY=VALUE`, in which a key may have dots, and a value is a Python literal."""
    values = {}
    for key, text in map(config_files.split_assignment, assignments or ()):
        values[key] = read_value(text)
        if "," in text and not text.strip().startswith(("[", "(")):
            raise TropismError(
                f"The comma in {key}={text} is ambiguous. Write a list as [1, 2.5], and a range to "
                "draw from as (1, 2.5)."
            )
    return values


def _parse(key: str, text: str, kinds: set[type]) -> Any:
    """Parse the text as one of the types. Messages omit it, since it may be a credential."""

    def only(*bases: type) -> bool:
        return bool(known := kinds - {_NONE}) and all(issubclass(x, bases) for x in known)

    value, stripped = read_value(text), text.strip()
    if isinstance(value, str) and value != text:  # The text was quoted.
        return value
    if only(*_TEXT):
        return None if value is None and _NONE in kinds else text
    advice = f"To pass it as text, quote it: {key}=\"'...'\"."
    if only(bool):
        if (value := _SWITCHES.get(stripped.lower(), value)) not in (True, False, None):
            raise TropismError(f"--env-arg {key} must be true or false. {advice}")
        return value
    iterable = any(issubclass(x, Iterable) and x is not str for x in kinds)
    if _ONE_NUMBER_WITH_COMMAS.fullmatch(stripped) and not (iterable and isinstance(value, tuple)):
        raise TropismError(
            f"The comma in --env-arg {key} is ambiguous. Write a number without one, as 0.5 or "
            f"1500, and a list in brackets, as [0, 5]. {advice}"
        )
    if only(int, float) and value == text and _STARTS_AS_A_NUMBER.match(stripped):
        try:
            return int(stripped, 0 if stripped[1:2].isalpha() else 10)
        except ValueError:
            raise TropismError(f"--env-arg {key} must be a number. {advice}") from None
    if not only(int, float) and _LOSSY_NUMBER.fullmatch(stripped) and value != text:
        message = f"--env-arg {key} was read as a number, which loses its spelling. {advice}"
        warn(message, stacklevel=2)
    return value


def parameter_types(env: str) -> dict[str, set[type]]:
    """Return the types of the environment's parameters, by their annotations or their defaults."""
    import gymnasium
    from gymnasium.envs import registration

    from tropism.envs.factory import resolve_env

    factory, registered = resolve_env(env), {}
    if isinstance(factory, functools.partial) and factory.func is gymnasium.make:
        try:
            space, name, version = registration.parse_env_id(factory.args[0])
            version = registration.find_highest_version(space, name) if version is None else version
            spec = gymnasium.spec(registration.get_env_id(space, name, version))
            factory, registered = spec.entry_point, {"max_episode_steps": 1, **spec.kwargs}
            if isinstance(factory, str):
                factory = registration.load_env_creator(factory)
        except gymnasium.error.Error:  # This is reported when the environment is created.
            return {}
    kinds = {name: {type(value)} for name, value in registered.items()}
    bases = reversed(factory.__mro__[1:-1]) if isinstance(factory, type) else ()
    for function in (*(vars(base).get("__init__") for base in bases), factory):
        with contextlib.suppress(TypeError, ValueError):  # It has no signature.
            for name, parameter in inspect.signature(function).parameters.items():  # type: ignore[arg-type]
                empty = parameter.default is parameter.empty
                default = set() if empty else {type(parameter.default)}
                annotated = _annotation_types(parameter.annotation, inspect.getmodule(function))
                kinds[name] = (annotated or kinds.get(name, set())) | default
    return kinds


def _annotation_types(annotation: Any, module: types.ModuleType | None) -> set[type]:
    """Return the classes that an annotation allows, or an empty set if they are unknown."""
    if isinstance(annotation, str):
        holder = types.SimpleNamespace(__annotations__={"x": annotation})
        try:
            annotation = typing.get_type_hints(holder, vars(module or typing))["x"]
        except (NameError, AttributeError, SyntaxError, TypeError):  # For type checkers only.
            return set()
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return {type(member) for member in members}
    if origin is typing.Annotated:
        return _annotation_types(members[0], module)
    if origin in (typing.Union, types.UnionType):
        return {kind for member in members for kind in _annotation_types(member, module)}
    kind = origin or annotation
    is_class = isinstance(kind, type) and kind not in (Any, inspect.Parameter.empty)
    return {kind} if is_class else set()
