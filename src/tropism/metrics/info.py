"""Which fields of an environment's `info` become metrics, and how each is counted."""

import re
from collections.abc import Collection
from typing import Any

from tropism.metrics.accumulator import MetricsAccumulator
from tropism.spaces.validation import info_scalars
from tropism.utils.errors import warn
from tropism.utils.limits import INFO_FIELDS

_FLAG_NAME = re.compile(
    r"(^|[./])((is|has)[_A-Z]\w*|(?!reward)(\w+_)?(?i:success|successful|succeeded|solved|failure"
    r"|failed|crashed|won|reached))$"
)
_MAX_LEFT_OUT = 10_000
"""The most left-out names to keep, since an environment may use a new name at every step."""
_MAX_LISTED = 30


def is_flag(name: str, value: Any) -> bool:
    """Return whether a field is a Boolean, or is named like one, such as `is_success`."""
    boolean = isinstance(value, bool) or getattr(value, "dtype", None) == "bool"
    return boolean or _FLAG_NAME.search(name) is not None


def warn_of_left_out(names: Collection[str]) -> None:
    listed = ", ".join(list(names)[:_MAX_LISTED])
    if len(names) > _MAX_LISTED:
        listed += f" and {len(names) - _MAX_LISTED:,} more"
    warn(
        f"The environment's info has more than {INFO_FIELDS} numbers, so these are not reported: "
        f"{listed}. Return fewer, or put those that need no metric into an array."
    )


class InfoCounter:
    """Counts the numbers in `info` by step and the flags by episode, for several environments."""

    def __init__(self, num_envs: int) -> None:
        self.fields: dict[str, list[bool]] = {}
        """For each reported field, whether it first appeared at an episode's end, and whether it is
        a flag. In that order, these decide which field is dropped when there are too many."""
        self.left_out: dict[str, None] = {}
        self.warned = False
        self.flags: list[dict[str, list[float]]] = [{} for _ in range(num_envs)]
        """For each environment's episode, each flag's latest value and whether it was ever true."""

    def add(self, env_index: int, info: Any, done: bool, accumulator: MetricsAccumulator) -> None:
        flags = self.flags[env_index]
        for name, value in info_scalars(info):
            if (field := self.fields.get(name)) is None:
                self._add_field(name, [done, is_flag(name, value)], accumulator)
                if (field := self.fields.get(name)) is None:  # There are too many fields.
                    continue
            if field[1] or isinstance(value, bool):
                field[1], ever = True, name in flags and flags[name][1]
                flags[name] = [float(value), bool(ever or value > 0)]
            else:
                accumulator.add_info(name, float(value))

    def end_episode(self, env_index: int, accumulator: MetricsAccumulator) -> None:
        """Add the episode's flags. A known flag that this episode lacked counts as false."""
        for name, (_, flag) in self.fields.items():
            if flag:
                accumulator.add_flag(name, *self.flags[env_index].get(name, (0.0, 0.0)))

    def _add_field(self, name: str, field: list[bool], accumulator: MetricsAccumulator) -> None:
        """Register a new field, dropping the lowest-priority one if there are too many."""
        if name in self.left_out:
            return
        self.fields[name] = field
        if len(self.fields) > INFO_FIELDS:
            dropped = min(reversed(self.fields), key=self.fields.__getitem__)
            del self.fields[dropped]
            for names in (accumulator.info, accumulator.flags, *self.flags):
                names.pop(dropped, None)
            if len(self.left_out) < _MAX_LEFT_OUT:
                self.left_out[dropped] = None

    def warn_once(self) -> None:
        if self.left_out and not self.warned:
            self.warned = True
            warn_of_left_out(self.left_out)
