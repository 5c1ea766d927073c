"""Rebuilds a Gymnasium space from its description in a saved file."""

import math
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from tropism.spaces.space import LEAF_TYPES, GymSpace, require_size


def _size_in_json(data: Mapping[str, Any]) -> int:
    children = [item[1] if data["type"] == "Dict" else item for item in data.get("items", ())]
    return sum(map(_size_in_json, children)) + math.prod(map(int, data.get("shape", [0])))


def space_from_json(data: Mapping[str, Any]) -> GymSpace:
    """Rebuild the Gymnasium space that `Space.to_json` described."""
    require_size("the saved space", _size_in_json(data))  # Before it is allocated.
    if data["type"] == "Dict":
        return spaces.Dict([(key, space_from_json(child)) for key, child in data["items"]])
    inner = [space_from_json(child) for child in data.get("items", ())]
    match data["type"]:
        case "Tuple":
            return spaces.Tuple(inner)
        case "OneOf":
            return spaces.OneOf(inner)
        case "Sequence":
            return spaces.Sequence(inner[0], stack=data["stack"])
        case "Graph":
            return spaces.Graph(inner[0], inner[1] if len(inner) > 1 else None)
        case "Text":
            return spaces.Text(**{name: x for name, x in data.items() if name != "type"})
        case "Ignored":
            return spaces.Space()
    for space_type, kind in LEAF_TYPES.items():
        if space_type.__name__ == data["type"]:
            return kind.space_from_json(data)
    raise ValueError(f"unknown type of space {data['type']!r}")
