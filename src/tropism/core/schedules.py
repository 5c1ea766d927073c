"""Float settings that change with the number of environment steps."""

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax import Array
from jax.typing import ArrayLike

from tropism.core.jit_arguments import TreeDef, intern_treedef
from tropism.core.pytrees import find_nodes, map_nodes
from tropism.core.settings import NonNegativeInt, Positive, Settings
from tropism.utils.errors import TropismError, suggest
from tropism.utils.literals import read_value
from tropism.utils.parsing import read_count

T = TypeVar("T")

UNBOUND_MESSAGE = (
    "A schedule without steps takes its length from the budget of train, and there is none here. "
    "Give it a length, as in Linear(start, end, steps=100_000)."
)
_COUNT = pydantic.BeforeValidator(lambda n: read_count("steps", n) if isinstance(n, str) else n)


class Schedule(Settings, kw_only=False):
    """A value that moves from `start` to `end` over `steps` environment steps, then stays there.

    It begins to move at step `after`. With `steps=None`, it ends with the first call of `train`.
    """

    name: ClassVar[str]

    start: float
    end: float
    steps: Annotated[Positive, _COUNT] | None = None
    after: NonNegativeInt = 0

    def __call__(self, steps: ArrayLike) -> Array:
        """Return the value after `steps` environment steps."""
        if self.steps is None:
            raise TropismError(UNBOUND_MESSAGE)
        return ScheduleTable.of(self).at(steps)

    def with_defaults(self, default: Settings) -> Self:
        """Return the schedule unchanged: it is a single value, so no field comes from a default."""
        return self

    def to_json(self) -> dict[str, Any]:
        fields = {name: x for name, x in super().to_json().items() if name != "after" or x}
        return {"schedule": self.name, **fields}


class Linear(Schedule, kw_only=False):
    """A straight line from `start` to `end`."""

    name: ClassVar[str] = "linear"


class Cosine(Schedule, kw_only=False):
    """Half a cosine wave from `start` to `end`."""

    name: ClassVar[str] = "cosine"


class Exponential(Schedule, kw_only=False):
    """A constant ratio per step from `start` to `end`, which must both be positive."""

    name: ClassVar[str] = "exponential"

    def __post_init__(self) -> None:
        if min(self.start, self.end) <= 0:
            raise TropismError(f"{self} needs a positive start and end.")


_SCHEDULES = {kind.name: kind for kind in (Linear, Cosine, Exponential)}


def _in_range(low: float, high: float, requirement: str) -> pydantic.PlainValidator:
    """Make a validator for a number, a schedule or a schedule's JSON form within a range."""

    def validate(value: Any) -> float | Schedule:
        if isinstance(value, str):
            value = read_value(value, calls=True)
        if isinstance(value, Mapping):
            fields = dict(value)
            name = str(fields.pop("schedule", "linear")).lower()
            if name not in _SCHEDULES:
                raise TropismError(f"There is no schedule {name!r}. {suggest(name, _SCHEDULES)}")
            value = _SCHEDULES[name](**fields)
        if isinstance(value, bool):
            raise ValueError("should be a number (where a setting can be turned off, by None)")
        try:
            ends = (value.start, value.end) if isinstance(value, Schedule) else (float(value),)
        except (TypeError, ValueError):
            raise ValueError("should be a number or a schedule, such as Linear(1, 0)") from None
        if not all(low <= end <= high and math.isfinite(end) for end in ends):
            raise ValueError(f"should be {requirement}")
        return value if isinstance(value, Schedule) else ends[0]

    return pydantic.PlainValidator(validate)


if TYPE_CHECKING:  # In `init` and `update` these settings are numbers, and elsewhere may not be.
    Fraction = Any
    Weight = Any
    Limit = Any
else:
    Fraction = Annotated[float | Schedule, _in_range(0, 1, "between 0 and 1")]
    Weight = Annotated[float | Schedule, _in_range(0, math.inf, "0 or more")]
    _POSITIVE = _in_range(math.ulp(0), math.inf, "above 0, or None for no limit")
    Limit = Annotated[float | Schedule, _POSITIVE]


def clip_setting(setting: float | Schedule, low: float = 0.0, high: float = math.inf) -> Any:
    """Clip a number, or both ends of a schedule, to a range."""
    if not isinstance(setting, Schedule):
        return min(max(setting, low), high)
    start, end = (clip_setting(x, low, high) for x in (setting.start, setting.end))
    return start if start == end else setting.replace(start=start, end=end)


def has_unbound(settings: Any) -> bool:
    """Return whether any schedule in the settings has no length."""
    return any(schedule.steps is None for schedule in find_nodes(Schedule, settings))


def bind(settings: T, budget: int) -> T:
    """Return the settings in which each schedule without a length ends at step `budget`."""

    def bound(schedule: Schedule) -> Schedule:
        return schedule.replace(steps=schedule.steps or max(budget - schedule.after, 1))

    return map_nodes(Schedule, bound, settings)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScheduleTable:
    """Settings as an input of compiled code: one table row for each float, constant or not.

    Swapping a number for a schedule, or one schedule for another, thus needs no recompilation.
    """

    rows: Any
    """For each float: its kind (0 for a constant), start, end, steps and after."""
    treedef: TreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, settings: Any) -> Self:
        def row(x: Any) -> tuple[float, ...]:
            if not isinstance(x, Schedule):
                return 0, x, x, 1, 0
            kind = 1 + list(_SCHEDULES).index(x.name)
            return kind, x.start, x.end, x.steps or math.inf, x.after

        leaves, structure = jax.tree.flatten(settings, is_leaf=lambda x: isinstance(x, Schedule))
        return cls(np.array([row(leaf) for leaf in leaves], np.float32), intern_treedef(structure))

    def at(self, steps: ArrayLike) -> Any:
        """Return the settings with each schedule replaced by its value after `steps` steps."""
        kind, start, end, length, after = jnp.asarray(self.rows).T
        progress = ((jnp.asarray(steps, jnp.float32) - after) / length).clip(0.0, 1.0)
        left = jnp.where(kind == 1, 1 - progress, (1 + jnp.cos(jnp.pi * progress)) / 2)
        value = jnp.where(kind == 3, start * (end / start) ** progress, end + (start - end) * left)
        return self.treedef.structure.unflatten(list(jnp.where(kind == 0, start, value)))
