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

from tropism.core.jit_arguments import Static
from tropism.utils.errors import TropismError, suggest
from tropism.utils.parsing import POINT_BETWEEN_THOUSANDS, read_count

S = TypeVar("S", bound="Settings")

_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

_SYNONYMS = {
    "gamma": "discount",
    "lr": "learning_rate",
    "ent_coef": "entropy_weight",
    "n_steps": "rollout_steps",
    "buffer_size": "replay_capacity",
    "learning_starts": "warmup_steps",
    "train_freq": "update_every",
    "tau": "target_rate",
}
"""Other libraries' names for Tropism's settings, used in suggestions."""


def _parse_count(value: Any) -> Any:
    """Parse text such as "1M" as a number, and leave anything else to pydantic."""
    if not isinstance(value, str):
        return value
    if POINT_BETWEEN_THOUSANDS.fullmatch(value.strip()):
        raise ValueError("should have no point, which may be a decimal point or separate thousands")
    try:
        return read_count("", value, minimum=0)
    except TropismError:
        return value


Count = Annotated[int, pydantic.Field(ge=1), pydantic.BeforeValidator(_parse_count)]
NonNegativeInt = Annotated[int, pydantic.Field(ge=0), pydantic.BeforeValidator(_parse_count)]
Positive = Annotated[float, pydantic.Field(gt=0)]
AnyCase = pydantic.BeforeValidator(lambda name: name.lower() if isinstance(name, str) else name)


def one_of(names: Collection[str]) -> pydantic.AfterValidator:
    """Make a validator that accepts the names in any case, and passes non-strings unchanged."""

    def validate(value: Any) -> Any:
        if isinstance(value, str) and (value := value.lower()) not in names:
            raise ValueError(f"should be one of {', '.join(names)}")
        return value

    return pydantic.AfterValidator(validate)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """A base class that makes each subclass a frozen dataclass, validated by pydantic.

    As a pytree, a field whose annotation admits a `float` is a child, and is traced. Every other
    field is static. So sizes and switches select a compiled program, and floats never do. A class
    declared with `static=True` has no children.

    Nested settings, such as a `Network` given for an algorithm's `network`, override only those
    fields of the default that they set explicitly. In the result, every field counts as explicit.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    _unset = frozenset[str]()
    """The dotted names of the fields that were left at their defaults. Equality ignores it."""

    def __init_subclass__(cls, *, kw_only: bool = True, static: bool = False) -> None:
        pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=kw_only, config=_CONFIG)
        validate, hints, fields = cls.__init__, typing.get_type_hints(cls), dataclasses.fields(cls)
        positional = [field.name for field in fields if field.init and not field.kw_only]
        defaults = {
            f.name: f.default_factory() if callable(f.default_factory) else f.default
            for f in fields
            if _is_settings_class(hints[f.name])
        }
        nested = {name: x for name, x in defaults.items() if isinstance(x, Settings)}

        @functools.wraps(validate)
        def init(self: Settings, *args: Any, **kwargs: Any) -> None:
            values = dict(zip(positional, args, strict=False)) | kwargs
            unset = {field.name for field in fields} - values.keys()
            for name, default in nested.items():
                if isinstance(value := values.get(name, {}), dict):
                    omitted = default.__dataclass_fields__.keys() - value.keys()
                    merged = default.with_changes(value) if value else default
                    values[name] = _all_explicit(merged) if isinstance(merged, Settings) else merged
                elif isinstance(value, Settings):
                    omitted, values[name] = set(value._unset), value.with_defaults(default)
                else:
                    continue
                unset |= {f"{name}.{inner}" for inner in omitted}
            try:
                if len(args) > len(positional) or kwargs.keys() & positional[: len(args)]:
                    validate(self, *args, **kwargs)  # Raises the error that names the mistake.
                validate(self, **values)
            except pydantic.ValidationError as error:
                raise TropismError(_error_message(cls, error)) from None
            vars(self)["_unset"] = frozenset(unset)

        cls.__init__ = init  # type: ignore[assignment,method-assign]
        _register_pytree(cls, static)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        changed = dataclasses.replace(self, **changes)
        unset = {name for name in self._unset if name.partition(".")[0] not in changes}
        vars(changed)["_unset"] = changed._unset | unset
        return changed

    def with_changes(self, changes: Mapping[str, Any]) -> Any:
        """Merge a dict of changes into these settings, and return a dict of fields or settings."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self)} | dict(changes)

    def with_defaults(self, default: "Settings") -> Self:
        """Return a copy whose unset fields take the values that `default` sets explicitly."""
        fields = self.__dataclass_fields__
        inherited = {
            field.name: getattr(default, field.name)
            for field in dataclasses.fields(default)
            if field.name in self._unset - default._unset
            and fields[field.name].default == field.default  # A subclass keeps its own default.
        }
        return _all_explicit(self.replace(**inherited) if inherited else self)

    def with_saved(self, saved: Mapping[str, Any]) -> Self:
        """Return these settings, with the saved value for each field that was not set."""
        changes = {name: x for name, x in saved.items() if name in self._unset}
        for name, inner in saved.items():
            if isinstance(nested := getattr(self, name, None), Settings):
                unset = {key for key in inner if f"{name}.{key}" in self._unset}
                keys = unset.difference(custom_fields(inner))
                changes[name] = nested.replace(**{key: inner[key] for key in keys})
        return self.replace(**changes)

    def to_json(self) -> dict[str, Any]:
        """Return the fields as plain data. A user's own code becomes `{"custom": name}`."""
        return {f.name: _to_json(getattr(self, f.name)) for f in dataclasses.fields(self)}


def _all_explicit(settings: S) -> S:
    """Return a copy in which every field counts as explicitly set."""
    explicit = copy.copy(settings)
    vars(explicit).pop("_unset", None)
    return explicit


def _to_json(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.to_json()
    if isinstance(value, Mapping):
        return {key: _to_json(inner) for key, inner in value.items()}
    if callable(value):
        return {"custom": getattr(value, "__name__", type(value).__name__)}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN, and NaN is not equal to itself.
    return list(value) if isinstance(value, tuple) else value


def _is_tagged(value: Any, tag: str) -> bool:
    """Return whether `value` is a mapping whose entry `tag` names a schedule or custom code."""
    name = value.get(tag) if isinstance(value, Mapping) else None
    return isinstance(name, str) and name not in ("nan", "inf", "-inf")


def flatten_settings(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the fields of `to_json` output as dotted names and text that `--set` can read."""
    for name, value in data.items():
        if _is_tagged(value, "schedule"):
            keys = ["start", "end", "steps"] + ["after"] * ("after" in value)
            numbers = (str(value.get(key)).removesuffix(".0") for key in keys)
            yield f"{prefix}{name}", f"{value['schedule']}({', '.join(numbers)})"
        elif isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value if isinstance(value, str) else json.dumps(value)


def custom_fields(data: Mapping[str, Any]) -> list[str]:
    """Return the dotted names of the fields of `to_json` output that are users' own code."""
    names = []
    for name, value in data.items():
        if _is_tagged(value, "custom"):
            names.append(name)
        elif isinstance(value, Mapping):
            names += [f"{name}.{field}" for field in custom_fields(value)]
    return names


def _is_settings_class(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Settings)


def _admits_float(annotation: Any) -> bool:
    """Return whether the annotation, or any type inside it, is `float` or a settings class."""
    if annotation is float or _is_settings_class(annotation):
        return True
    return any(map(_admits_float, typing.get_args(annotation)))


def _register_pytree(cls: type[Settings], all_static: bool) -> None:
    hints = typing.get_type_hints(cls)
    names = [field.name for field in dataclasses.fields(cls)]
    traced = [name for name in names if not all_static and _admits_float(hints[name])]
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
    """Return a sentence that suggests what to write instead of an unknown setting."""
    names = [field.name for field in dataclasses.fields(cls)]
    for name, hint in typing.get_type_hints(cls).items():
        if dataclasses.is_dataclass(hint) and unknown in {f.name for f in dataclasses.fields(hint)}:
            inner = f"{name}={getattr(hint, '__name__', name)}({unknown}=...)"
            return f"Write {inner}, or as text {name}.{unknown}."
    synonym = _SYNONYMS.get(unknown)
    return suggest(synonym if synonym in names else unknown, names)


def _error_message(cls: type[Settings], error: pydantic.ValidationError) -> str:
    """Describe pydantic's first validation error, with a suggestion for a misspelt name."""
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
            owner = hint if _is_settings_class(hint) else owner
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "missing" or not path:
        return f"{cls.__name__}: {' '.join([*path, message.lower()])}."
    return f"{cls.__name__}: {'.'.join(path)} {message}, got {reprlib.repr(problem['input'])}."
