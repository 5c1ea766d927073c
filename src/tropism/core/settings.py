"""The base of all settings: frozen, validated, serialisable, and a JAX pytree."""

import contextlib
import dataclasses
import functools
import json
import reprlib
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, dataclass_transform

import jax
import pydantic

from tropism.core.counts import read_count
from tropism.core.errors import TropismError, suggest
from tropism.core.foreign import Static

_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

_NAMES_ELSEWHERE = {
    "gamma": "discount",
    "lr": "learning_rate",
    "ent_coef": "entropy_weight",
    "n_steps": "rollout_steps",
    "buffer_size": "replay_capacity",
    "learning_starts": "warmup_steps",
    "train_freq": "update_every",
    "tau": "target_rate",
}
"""What other libraries call our settings, for suggestions."""


def _as_typed(value: Any) -> Any:
    """Text such as "1M" as a number. Anything else is left for pydantic to judge."""
    with contextlib.suppress(TropismError):
        return read_count("", value, minimum=0) if isinstance(value, str) else value
    return value


Count = Annotated[int, pydantic.Field(ge=1), pydantic.BeforeValidator(_as_typed)]
Whole = Annotated[int, pydantic.Field(ge=0), pydantic.BeforeValidator(_as_typed)]
Positive = Annotated[float, pydantic.Field(gt=0)]
AnyCase = pydantic.BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)


def one_of(names: Collection[str]) -> pydantic.AfterValidator:
    """Accepts one of the names in any case. Values that are not strings pass unchanged."""

    def validate(value: Any) -> Any:
        if isinstance(value, str) and (value := value.lower()) not in names:
            raise ValueError(f"should be one of {', '.join(names)}")
        return value

    return pydantic.AfterValidator(validate)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """A subclass is a frozen dataclass whose fields pydantic checks on construction.

    As a pytree, a field whose annotation admits a `float` is a child, and is traced. Every other
    field is static. So sizes and switches select a compiled program, and floats never do. A class
    declared with `static=True` has no children.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls, *, kw_only: bool = True, static: bool = False) -> None:
        pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=kw_only, config=_CONFIG)
        validate, hints = cls.__init__, typing.get_type_hints(cls)
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        nested = {
            k: x for k, x in defaults.items() if isinstance(x, Settings) and hints[k] is type(x)
        }

        @functools.wraps(validate)
        def init(self: Settings, *args: Any, **kwargs: Any) -> None:
            for name, value in kwargs.items():  # A dict changes the default that it stands for.
                if isinstance(value, dict) and name in nested:
                    kwargs[name] = nested[name].amended(value)
            try:
                validate(self, *args, **kwargs)
            except pydantic.ValidationError as error:
                raise TropismError(_explain(cls, error)) from None

        cls.__init__ = init  # type: ignore[assignment,method-assign]
        _register_pytree(cls, static)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def amended(self, changes: Mapping[str, Any]) -> Any:
        """What a dict given in the place of these settings stands for, as fields or settings."""
        return {**vars(self), **changes}

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data. A user's function or module becomes `{"custom": name}`."""
        return {f.name: _plain(getattr(self, f.name)) for f in dataclasses.fields(self)}


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.to_json()
    if callable(value):
        return {"custom": getattr(value, "__name__", type(value).__name__)}
    return list(value) if isinstance(value, tuple) else value


def flattened(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The fields of `to_json` output by their dotted names, as text."""
    for name, value in data.items():
        if isinstance(value, dict) and "schedule" not in value:
            yield from flattened(value, f"{prefix}{name}.")
        elif isinstance(value, dict):
            yield (
                prefix + name,
                "{schedule}({start:g}, {end:g}, {steps})".format(**value).replace(".0)", ")"),
            )
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value)


def custom_fields(data: dict[str, Any]) -> list[str]:
    """The dotted names of the fields of `to_json` output that stand for users' own code."""
    found = []
    for name, value in data.items():
        if isinstance(value, dict):
            inner = [f"{name}.{field}" for field in custom_fields(value)]
            found += [name] if "custom" in value else inner
    return found


def _members(annotation: Any) -> Iterator[Any]:
    """The annotation and every type named inside it."""
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _members(argument)


def _register_pytree(cls: type[Settings], all_static: bool) -> None:
    hints = typing.get_type_hints(cls)
    names = [field.name for field in dataclasses.fields(cls)]
    traced = [
        name
        for name in names
        if not all_static
        and any(
            member is float or (isinstance(member, type) and issubclass(member, Settings))
            for member in _members(hints[name])
        )
    ]
    static = [name for name in names if name not in traced]

    def flatten(settings: Settings) -> tuple[list[Any], tuple[Any, ...]]:
        values = vars(settings)
        # A user's module holds arrays, which can be neither hashed nor compared.
        fixed = (Static(v) if callable(v := values[name]) else v for name in static)
        return [values[name] for name in traced], tuple(fixed)

    def unflatten(fixed: tuple[Any, ...], children: Any) -> Settings:
        settings = object.__new__(cls)  # Tracers would not pass validation.
        plain = (value.value if isinstance(value, Static) else value for value in fixed)
        vars(settings).update(zip([*traced, *static], [*children, *plain], strict=True))
        return settings

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


def _hint(cls: type[Settings], unknown: str) -> str:
    names = [field.name for field in dataclasses.fields(cls)]
    for name, hint in typing.get_type_hints(cls).items():
        if dataclasses.is_dataclass(hint) and unknown in {f.name for f in dataclasses.fields(hint)}:
            inner = f"{name}={getattr(hint, '__name__', name)}({unknown}=...)"
            return f"Write {inner}, or as text {name}.{unknown}."
    ours = _NAMES_ELSEWHERE.get(unknown)
    return suggest(ours if ours in names else unknown, names)


def _explain(cls: type[Settings], error: pydantic.ValidationError) -> str:
    """The first problem that pydantic found, with the nearest name for a misspelt one."""
    problem = error.errors()[0]
    owner = cls
    path: list[str] = []
    for part in problem["loc"]:
        names = [field.name for field in dataclasses.fields(owner)]
        if problem["type"] == "unexpected_keyword_argument" and part not in names:
            unknown = ".".join([*path, str(part)])
            return f"{cls.__name__} has no setting {unknown!r}. {_hint(owner, str(part))}"
        if part in names:
            path.append(str(part))
            hint = typing.get_type_hints(owner)[str(part)]
            owner = hint if isinstance(hint, type) and issubclass(hint, Settings) else owner
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "missing" or not path:
        return f"{cls.__name__}: {' '.join([*path, message.lower()])}."
    return f"{cls.__name__}: {'.'.join(path)} {message}, got {reprlib.repr(problem['input'])}."
