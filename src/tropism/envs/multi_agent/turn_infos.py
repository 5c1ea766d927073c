"""Reads each number in a turn-based environment's `infos` once, however those are kept."""

from collections.abc import Collection, Mapping
from typing import Any

from tropism.spaces.teams import Name
from tropism.spaces.validation import info_scalars


class TurnInfos:
    """Tells a new report from one that merely stays in `infos` while other agents move.

    A value is new if it has changed, or comes in a new dict. One that is overwritten by the same
    value looks unchanged, and counts at the agent's next turn.
    """

    def __init__(self) -> None:
        self._seen: dict[Name, tuple[Any, dict[str, Any]]] = {}
        self._counted: dict[Name, set[str]] = {}
        """For each agent that has moved, the names that were counted since."""

    def moved(self, name: Name) -> None:
        self._counted[name] = set()

    def new_values(self, infos: Mapping[Name, Any], due: Collection[Name]) -> dict[Name, Any]:
        """Return what each agent reports. Those that are `due` have their turn, or have ended."""
        reports = {}
        for name, info in infos.items():
            values = dict(info_scalars(info)) if info and hasattr(info, "items") else {}
            earlier, before = self._seen.get(name, (None, {}))
            self._seen[name], counted = (info, values), self._counted.get(name)
            pending = values.keys() - counted if name in due and counted is not None else ()
            new = {
                key: x
                for key, x in values.items()
                if info is not earlier or x != before.get(key) or key in pending
            }
            if new:
                reports[name] = new
                if counted is not None:
                    counted.update(new)
        return reports
