"""The search spaces of `tune`: the built-in ones, and those that users specify."""

import dataclasses
import json
import numbers
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from tropism.algorithms import Algorithm
from tropism.core.settings import Settings
from tropism.utils.errors import TropismError

_USAGE = (
    "Give a list of choices, a range as (low, high), or {'low': ..., 'high': ..., 'log': ...}. "
    "In a file, write a range in the last form."
)


@dataclasses.dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool

    def suggest(self, trial: Any, name: str) -> Any:
        is_integer = isinstance(self.low, int) and isinstance(self.high, int)
        ask = trial.suggest_int if is_integer else trial.suggest_float
        return ask(name, self.low, self.high, log=self.log)


@dataclasses.dataclass(frozen=True)
class Choices:
    """The options of a setting, by label. The study stores only labels, so any object will do."""

    options: dict[str, Any]

    def suggest(self, trial: Any, name: str) -> Any:
        return trial.suggest_categorical(name, list(self.options))


def label(value: Any) -> str:
    def to_json(x: Any) -> Any:
        if isinstance(x, Settings):
            return x.to_json()
        return x.tolist() if hasattr(x, "tolist") else getattr(x, "__name__", type(x).__name__)

    return value if isinstance(value, str) else json.dumps(value, default=to_json)


class SearchSpace:
    """The settings to vary. Each choice and each end of a range is validated at construction."""

    def __init__(self, base: Algorithm, spec: Mapping[str, Any] | None) -> None:
        if spec is None:
            merged = [
                vars(kind).get("default_search_space", {}) for kind in reversed(type(base).__mro__)
            ]
            spec = {name: x for part in merged for name, x in part.items()}
            fields = dataclasses.fields(base)
            changed = {x.name for x in fields if getattr(base, x.name) != x.default}
            spec = {name: x for name, x in spec.items() if x is not None and name not in changed}
        self.base, self.axes = base, dict(_parse_axes(spec)) if isinstance(spec, Mapping) else {}
        if not self.axes:
            raise TropismError(f"space must name at least one setting, got {spec!r}. {_USAGE}")
        for name, axis in self.axes.items():
            ends = axis.options.values() if isinstance(axis, Choices) else (axis.low, axis.high)
            tried = [attrgetter(name)(_replace_setting(base, name, value)) for value in ends]
            if isinstance(axis, Choices):  # Label a Network with its defaults filled in.
                pairs = zip(ends, tried, strict=True)
                options = {label(full if isinstance(x, Settings) else x): x for x, full in pairs}
                self.axes[name] = Choices(options)
            else:  # The setting's type decides between integers and floats.
                if isinstance(tried[0], tuple):
                    raise TropismError(f"{name} takes no range. List its choices: [(64, 64), ...].")
                kind = int if all(isinstance(x, int) for x in tried) else float
                self.axes[name] = Range(kind(axis.low), kind(axis.high), axis.log)

    def suggest(self, trial: Any) -> dict[str, Any]:
        return {name: axis.suggest(trial, name) for name, axis in self.axes.items()}

    def nearest_to_base(self) -> dict[str, Any]:
        """Return the point nearest to the base settings, omitting axes without a near value."""
        point: dict[str, Any] = {}
        for name, axis in self.axes.items():
            if (setting := attrgetter(name)(self.base)) in (None, "auto"):
                setting = self.base.typical_values.get(name)
            value = getattr(setting, "start", setting)  # A schedule counts as its first value.
            if isinstance(axis, Choices) and label(value) in axis.options:
                point[name] = label(value)
            elif isinstance(axis, Range) and isinstance(value, int | float):
                point[name] = type(axis.low)(min(max(value, axis.low), axis.high))
        return point

    def settings(self, point: Mapping[str, Any]) -> Algorithm:
        settings = self.base
        for name, axis in self.axes.items():
            value = axis.options[point[name]] if isinstance(axis, Choices) else point[name]
            settings = _replace_setting(settings, name, value)
        return settings

    def set_base(self, name: str, value: Any) -> None:
        """Change one of the settings that the search starts from."""
        self.base = _replace_setting(self.base, name, value)

    def adopt_labels(self, saved: Mapping[str, Any]) -> None:
        """Reuse a study's labels for the same choices, whose settings may have gained fields."""
        for name, axis in self.axes.items():
            labels = saved.get(name, ())
            if isinstance(axis, Choices) and len(labels) == len(axis.options):
                pairs = zip(labels, axis.options.items(), strict=True)
                merged = {old if _only_adds_fields(new, old) else new: x for old, (new, x) in pairs}
                self.axes[name] = Choices(merged)

    def to_json(self) -> dict[str, Any]:
        return {
            name: list(axis.options) if isinstance(axis, Choices) else vars(axis)
            for name, axis in self.axes.items()
        }


def _only_adds_fields(new: str, old: str) -> bool:
    """Return whether two labels describe the same settings, except for fields only `new` has."""
    try:
        return bool(json.loads(new) | json.loads(old) == {**json.loads(new)})
    except (TypeError, ValueError):
        return False


def _parse_axes(spec: Mapping[str, Any], prefix: str = "") -> Any:
    for key, axis in spec.items():
        name = f"{prefix}{key}"
        if isinstance(axis, Mapping) and not {"low", "high"} & axis.keys():
            yield from _parse_axes(axis, f"{name}.")
        elif isinstance(axis, Mapping) or (isinstance(axis, tuple) and len(axis) == 2):
            yield name, _parse_range(name, axis)
        elif isinstance(axis, list | range) and len(axis):
            yield name, Choices({label(x): x for x in axis})
        else:
            raise TropismError(f"The space has {axis!r} for {name}. {_USAGE}")


def _parse_range(name: str, axis: Mapping[str, Any] | Sequence[Any]) -> Range:
    """Parse a range. By default it is logarithmic if its ends are positive and tenfold apart."""
    spec = dict(axis if isinstance(axis, Mapping) else zip(("low", "high"), axis, strict=True))
    low, high = spec.pop("low", None), spec.pop("high", None)
    if isinstance(low, numbers.Real) and isinstance(high, numbers.Real) and low < high:
        log = spec.pop("log", 0 < 10 * float(low) <= float(high))
        if not spec and (log is False or (log is True and float(low) > 0)):
            return Range(low, high, log)  # type: ignore[arg-type]
    raise TropismError(
        f"The space has {axis!r} for {name}. A range needs two numbers, the lower first, and on a "
        f"logarithmic scale both above 0. {_USAGE}"
    )


def _replace_setting(settings: Any, name: str, value: Any) -> Any:
    first, dot, rest = name.partition(".")
    if dot and not isinstance(getattr(settings, first, None), Settings):
        raise TropismError(f"{type(settings).__name__} has no setting {name!r}.")
    value = _replace_setting(getattr(settings, first), rest, value) if dot else value
    return settings.replace(**{first: value})
