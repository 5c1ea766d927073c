"""What `tune` may vary: the built-in spaces, and the forms in which users give their own."""

import dataclasses
import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from tropism.algorithms import Algorithm
from tropism.core.settings import Settings
from tropism.utils.errors import TropismError

_FORM = (
    "Give a list of choices, a range as (low, high), or {'low': ..., 'high': ..., 'log': ...}. "
    "In a file, write a range in the last form."
)


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool

    def suggest(self, trial: Any, name: str) -> Any:
        whole = isinstance(self.low, int) and isinstance(self.high, int)
        ask = trial.suggest_int if whole else trial.suggest_float
        return ask(name, self.low, self.high, log=self.log)


@dataclasses.dataclass(frozen=True)
class Choices:
    """The study knows each by its label, so a choice may be any object."""

    options: dict[str, Any]

    def suggest(self, trial: Any, name: str) -> Any:
        return trial.suggest_categorical(name, list(self.options))


def label(value: Any) -> str:
    def plain(x: Any) -> Any:
        if isinstance(x, Settings):
            return x.to_json()
        return x.tolist() if hasattr(x, "tolist") else getattr(x, "__name__", type(x).__name__)

    return value if isinstance(value, str) else json.dumps(value, default=plain)


class SearchSpace:
    """Each choice and each end of a range is tried on the settings at once, to refuse mistakes."""

    def __init__(self, base: Algorithm, given: Mapping[str, Any] | None) -> None:
        if given is None:
            merged = [vars(kind).get("search_space", {}) for kind in reversed(type(base).__mro__)]
            given = {name: x for part in merged for name, x in part.items()}
            own = _changed(base)
            given = {name: x for name, x in given.items() if x is not None and name not in own}
        self.base, self.axes = base, dict(_axes(given)) if isinstance(given, Mapping) else {}
        if not self.axes:
            raise TropismError(f"space must name at least one setting, got {given!r}. {_FORM}")
        for name, axis in self.axes.items():
            ends = axis.options.values() if isinstance(axis, Choices) else (axis.low, axis.high)
            tried = [_field(_with(base, name, value), name) for value in ends]
            if isinstance(axis, Choices):  # A Network means what it becomes in these settings.
                pairs = zip(ends, tried, strict=True)
                self.axes[name] = Choices(
                    {label(made if isinstance(x, Settings) else x): x for x, made in pairs}
                )
            else:  # The setting's own type says whether it is whole.
                if isinstance(tried[0], tuple):
                    raise TropismError(f"{name} takes no range. List its choices: [(64, 64), ...].")
                kind = int if all(isinstance(x, int) for x in tried) else float
                self.axes[name] = Range(kind(axis.low), kind(axis.high), axis.log)

    def suggest(self, trial: Any) -> dict[str, Any]:
        return {name: axis.suggest(trial, name) for name, axis in self.axes.items()}

    def nearest_to_base(self) -> dict[str, Any]:
        """A schedule counts as its first value. It leaves out what the space has nothing near."""
        point: dict[str, Any] = {}
        for name, axis in self.axes.items():
            value = getattr(found := _field(self.base, name), "start", found)
            if isinstance(axis, Choices) and label(value) in axis.options:
                point[name] = label(value)
            elif isinstance(axis, Range) and isinstance(value, int | float):
                point[name] = type(axis.low)(min(max(value, axis.low), axis.high))
        return point

    def settings(self, point: Mapping[str, Any]) -> Algorithm:
        settings = self.base
        for name, axis in self.axes.items():
            value = axis.options[point[name]] if isinstance(axis, Choices) else point[name]
            settings = _with(settings, name, value)
        return settings

    def fix(self, name: str, value: Any) -> None:
        """Change one of the settings that the search starts from."""
        self.base = _with(self.base, name, value)

    def adopt_labels(self, saved: Mapping[str, Any]) -> None:
        """Take a study's labels for the same choices, whose settings may have gained fields."""
        for name, axis in self.axes.items():
            labels = saved.get(name, ())
            if isinstance(axis, Choices) and len(labels) == len(axis.options):
                pairs = zip(labels, axis.options.items(), strict=True)
                self.axes[name] = Choices(
                    {old if _extends(new, old) else new: x for old, (new, x) in pairs}
                )

    def to_json(self) -> dict[str, Any]:
        return {
            name: list(axis.options) if isinstance(axis, Choices) else vars(axis)
            for name, axis in self.axes.items()
        }


def _extends(new: str, old: str) -> bool:
    """Return whether two labels are of settings, of which the new has only further fields."""
    try:
        return bool(json.loads(new) | json.loads(old) == {**json.loads(new)})
    except (TypeError, ValueError):
        return False


def _changed(settings: Algorithm) -> set[str]:
    fields = dataclasses.fields(settings)
    return {x.name for x in fields if getattr(settings, x.name) != x.default}


def _axes(given: Mapping[str, Any], prefix: str = "") -> Any:
    for key, axis in given.items():
        name = f"{prefix}{key}"
        if isinstance(axis, Mapping) and not {"low", "high"} & axis.keys():
            yield from _axes(axis, f"{name}.")
        elif isinstance(axis, Mapping) or (isinstance(axis, tuple) and len(axis) == 2):
            yield name, _range(name, axis)
        elif isinstance(axis, list | range) and len(axis):
            yield name, Choices({label(x): x for x in axis})
        else:
            raise TropismError(f"The space has {axis!r} for {name}. {_FORM}")


def _range(name: str, axis: Mapping[str, Any] | Sequence[Any]) -> Range:
    """Unless told, it is logarithmic if its ends are positive and at least tenfold apart."""
    given = dict(axis if isinstance(axis, Mapping) else zip(("low", "high"), axis, strict=True))
    low, high = given.pop("low", None), given.pop("high", None)
    if isinstance(low, numbers.Real) and isinstance(high, numbers.Real) and low < high:
        log = given.pop("log", 0 < 10 * float(low) <= float(high))
        if not given and (log is False or (log is True and float(low) > 0)):
            return Range(low, high, log)  # type: ignore[arg-type]
    raise TropismError(
        f"The space has {axis!r} for {name}. A range needs two numbers, the lower first, and on a "
        f"logarithmic scale both above 0. {_FORM}"
    )


def _with(settings: Any, name: str, value: Any) -> Any:
    first, dot, rest = name.partition(".")
    if dot and not isinstance(getattr(settings, first, None), Settings):
        raise TropismError(f"{type(settings).__name__} has no setting {name!r}.")
    value = _with(getattr(settings, first), rest, value) if dot else value
    return settings.replace(**{first: value})


def _field(settings: Any, name: str) -> Any:
    for part in name.split("."):
        settings = getattr(settings, part)
    return settings
