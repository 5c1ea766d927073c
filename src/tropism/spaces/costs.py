"""Reads the costs that `limits` bounds from an environment's `info`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tropism.spaces.leaf import LARGEST
from tropism.spaces.validation import as_scalar, info_scalars
from tropism.utils.errors import TropismError, suggest

_EPISODES_TO_APPEAR = 10


def find_cost(info: Any, name: str) -> Any:
    """Return the entry of this name, in which dots may lead into nested dicts, or None."""
    if not isinstance(info, Mapping):
        return None
    if name in info:
        return info[name]
    outer, _, rest = name.partition(".")
    return find_cost(info.get(outer), rest) if rest else None


def read_costs(info: Any, names: Sequence[str]) -> list[float | None]:
    """Return a step's costs as floats, with None for those that are absent."""
    costs = []
    for name in names:
        if not isinstance(cost := find_cost(info, name), float | None):
            cost = float(as_scalar(f"info[{name!r}]", cost).item())
        if cost is not None and not abs(cost) <= float(LARGEST):
            raise TropismError(f"info[{name!r}] has a limit, so it must be finite, got {cost}.")
        costs.append(cost)
    return costs


def absent_cost_error(name: str, known: Iterable[str]) -> TropismError:
    known = list(known)
    hint = suggest(name, known) if known else "It has held no number."
    return TropismError(
        f"limits names {name!r}, which has not appeared in the environment's info. {hint} "
        "If it is rare, return 0 or False for it at the other steps."
    )


class CostReader:
    """Reads costs step by step. An absent one is 0, but each must appear in the first episodes."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.unseen = list(names)
        self._episodes, self._known = 0, dict[str, None]()

    def __call__(self, info: Any, *, done: bool) -> list[float]:
        costs = read_costs(info, self._names)
        if self.unseen:
            given = dict(zip(self._names, costs, strict=True))
            self.unseen = [name for name in self.unseen if given[name] is None]
            self._episodes += done
            if done:
                self._known |= {name: None for name, _ in info_scalars(info or {})}
            if self.unseen and self._episodes >= _EPISODES_TO_APPEAR:
                raise absent_cost_error(self.unseen[0], self._known)
        return [cost or 0.0 for cost in costs]
