"""The base of all settings: frozen, validated, serialisable, and a JAX pytree."""

import copy
import dataclasses
import functools
import json
import math
import reprlib
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import pydantic

from tropism.core.static import Static
from tropism.utils.errors import TropismError, suggest
from tropism.utils.parsing import POINT_BETWEEN_THOUSANDS, read_count

S = TypeVar("S", bound="Settings")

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
    if not isinstance(value, str):
        return value
    if POINT_BETWEEN_THOUSANDS.fullmatch(value.strip()):
        raise ValueError("should have no point, which may be a decimal point or separate thousands")
    try:
        return read_count("", value, minimum=0)
    except TropismError:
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

    Settings that are given for a field whose default is settings, as a `Network` is for an
    algorithm's `network`, change only the fields of that default that they state. The settings
    that result state every field.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _unstated = frozenset[str]()
    """The dotted names of the fields that were left at their defaults. Equality ignores it."""

    def __init_subclass__(cls, *, kw_only: bool = True, static: bool = False) -> None:
        pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=kw_only, config=_CONFIG)
        validate, hints, fields = cls.__init__, typing.get_type_hints(cls), dataclasses.fields(cls)
        positional = [field.name for field in fields if field.init and not field.kw_only]
        defaults = {
            field.name: field.default_factory()
            if callable(field.default_factory)
            else field.default
            for field in fields
            if isinstance(hint := hints[field.name], type) and issubclass(hint, Settings)
        }
        nested = {name: x for name, x in defaults.items() if isinstance(x, Settings)}

        @functools.wraps(validate)
        def init(self: Settings, *args: Any, **kwargs: Any) -> None:
            given = dict(zip(positional, args, strict=False)) | kwargs
            unstated = {field.name for field in fields} - given.keys()
            for name, default in nested.items():
                if isinstance(value := given.get(name, {}), dict):
                    left = default.__dataclass_fields__.keys() - value.keys()
                    made = default.amended(value) if value else default
                    given[name] = _whole(made) if isinstance(made, Settings) else made
                elif isinstance(value, Settings):
                    left, given[name] = set(value._unstated), value.over(default)
                else:
                    continue
                unstated |= {f"{name}.{inner}" for inner in left}
            try:
                if len(args) > len(positional) or kwargs.keys() & positional[: len(args)]:
                    validate(self, *args, **kwargs)  # This names the mistake.
                validate(self, **given)
            except pydantic.ValidationError as error:
                raise TropismError(_explain(cls, error)) from None
            vars(self)["_unstated"] = frozenset(unstated)

        cls.__init__ = init  # type: ignore[assignment,method-assign]
        _register_pytree(cls, static)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        changed = dataclasses.replace(self, **changes)
        kept = {name for name in self._unstated if name.partition(".")[0] not in changes}
        vars(changed)["_unstated"] = changed._unstated | kept
        return changed

    def amended(self, changes: Mapping[str, Any]) -> Any:
        """What a dict given in the place of these settings stands for, as fields or settings."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self)} | dict(changes)

    def over(self, default: "Settings") -> Self:
        """Return these settings, with what `default` states for the fields that they leave out."""
        ours = self.__dataclass_fields__
        taken = {
            field.name: getattr(default, field.name)
            for field in dataclasses.fields(default)
            if field.name in self._unstated - default._unstated
            and ours[field.name].default == field.default  # A subclass's own default holds.
        }
        return _whole(self.replace(**taken) if taken else self)

    def completed(self, name: str, saved: Mapping[str, Any]) -> Self:
        """Return these settings, with saved values for the fields of `name` that were left out."""
        custom = custom_fields(saved)
        left = {
            k: x for k, x in saved.items() if f"{name}.{k}" in self._unstated and k not in custom
        }
        return self.replace(**{name: getattr(self, name).replace(**left)}) if left else self

    def to_json(self) -> dict[str, Any]:
        """The fields as plain data. A user's function or module becomes `{"custom": name}`."""
        return {f.name: _plain(getattr(self, f.name)) for f in dataclasses.fields(self)}


def _whole(settings: S) -> S:
    """Return a copy that states every field."""
    whole = copy.copy(settings)
    vars(whole).pop("_unstated", None)
    return whole


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.to_json()
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if callable(value):
        return {"custom": getattr(value, "__name__", type(value).__name__)}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN, and NaN is not equal to itself.
    return list(value) if isinstance(value, tuple) else value


def _is_tagged(value: Any, tag: str) -> bool:
    """Tell a schedule or a user's code from a mapping to numbers that happens to have that key."""
    name = value.get(tag) if isinstance(value, Mapping) else None
    return isinstance(name, str) and name not in ("nan", "inf", "-inf")


def flattened(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """The fields of `to_json` output by their dotted names, as text that `--set` reads."""
    for name, value in data.items():
        if _is_tagged(value, "schedule"):
            numbers = (str(value.get(key)).removesuffix(".0") for key in ("start", "end", "steps"))
            yield f"{prefix}{name}", f"{value['schedule']}({', '.join(numbers)})"
        elif isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value if isinstance(value, str) else json.dumps(value)


def custom_fields(data: Mapping[str, Any]) -> list[str]:
    """The dotted names of the fields of `to_json` output that stand for users' own code."""
    found = []
    for name, value in data.items():
        if _is_tagged(value, "custom"):
            found.append(name)
        elif isinstance(value, Mapping):
            found += [f"{name}.{field}" for field in custom_fields(value)]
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
