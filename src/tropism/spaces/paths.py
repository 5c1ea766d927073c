"""The paths by which settings name fields: `job.size`, or in full `observation.job.size`."""

from collections.abc import Iterable


def covers(path: str, name: str) -> bool:
    """Return whether a path is the field with this full name, or a group that contains it."""
    return f"{name}.".startswith((f"{path}.", f"{name.partition('.')[0]}.{path}."))


def is_named(paths: Iterable[str], name: str) -> bool:
    return any(covers(path, name) for path in paths)


def find(path: str, names: Iterable[str]) -> str | None:
    """Return the full name that the path stands for. Its short form takes precedence."""
    names = list(names)
    matches = [name for name in names if name.partition(".")[2] == path]
    return next(iter(matches), path if path in names else None)


def short(name: str) -> str:
    """Return a full name without that of its space, unless nothing would remain."""
    return name.partition(".")[2] or name
