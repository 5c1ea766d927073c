"""Translates Tensorforce's decaying parameters into schedules."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import tropism
from tropism.compat.tensorforce.arguments import Arguments, unsupported_error, warn_inexact

_INSTEAD = "Use 'linear', 'exponential' or 'cosine'"


class Units(NamedTuple):
    """The timesteps per episode and per update, if known, and whether the latter is exact."""

    episodes: int | None
    updates: int | None
    exact_updates: bool


def translate_parameter(name: str, value: Any, units: Units, scale: float = 1.0) -> Any:
    if not isinstance(value, Mapping):
        return value * scale if isinstance(value, int | float) else value
    spec = Arguments(name, value)
    kind = spec.take("type")
    if kind == "constant":
        value = spec.take("value") * scale
        spec.finish()
        return value
    kind = spec.take("decay") if kind == "decaying" else kind
    schedule: Any = tropism.Linear
    if kind == "piecewise_constant":
        values, count = spec.take("values"), spec.take("boundaries")[-1]
        start, end = values[0], values[-1]
        warn_inexact(name, "it goes from its first value to its last in a straight line")
    else:
        count = spec.take("decay_steps", None) or spec.take("num_steps")
        schedule, start, end = _read_decay(name, kind, spec)
    scale *= spec.take("scale", 1.0)
    if spec.take("increasing", False):
        if kind == "exponential":
            raise unsupported_error(f"an increasing exponential {name}", "Use a 'linear' one")
        start, end = 1 - start, 1 - end
    spec.refuse("inverse", _INSTEAD, False)
    steps = count * _timesteps_per_unit(name, spec.take("unit"), units)
    spec.finish()
    return schedule(start * scale, end * scale, steps)


def _read_decay(name: str, kind: str, spec: Arguments) -> tuple[Any, float, float]:
    start = spec.take("initial_value")
    if kind in ("linear", "polynomial"):
        spec.refuse("cycle", _INSTEAD, False)
        if spec.take("power", 1) != 1:
            warn_inexact(name, "it decays in a straight line")
        return tropism.Linear, start, spec.take("final_value")
    if kind == "cosine":
        return tropism.Cosine, start, start * spec.take("alpha", 0.0)
    if kind == "exponential":
        spec.approximate("staircase", f"{name} decays smoothly", False)
        return _long_exponential, start, start * spec.take("decay_rate")
    raise unsupported_error(f"a {name} of type {kind!r}", _INSTEAD)


def _long_exponential(start: float, end: float, steps: float) -> Any:
    """Return an exponential schedule down to a millionth of `start`. Tensorforce's never stops."""
    periods = max(math.log(1e-6) / math.log(end / start), 1) if 0 < end < start else 1
    return tropism.Exponential(start, start * (end / start) ** periods, steps * periods)


def _timesteps_per_unit(name: str, unit: str, units: Units) -> int:
    if unit == "timesteps":
        return 1
    if (count := units._asdict().get(unit)) is None:
        raise unsupported_error(f"a {name} that decays by {unit!r} here", "Give unit='timesteps'")
    if not (unit == "updates" and units.exact_updates):
        warn_inexact(name, f"it decays by timesteps, with {count} to each of the {unit}")
    return count
