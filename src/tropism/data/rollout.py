"""The NumPy arrays of a trajectory that the host fills step by step."""

from collections.abc import Mapping
from typing import Any

import jax

from tropism.core.types import HostArray
from tropism.spaces import capacity
from tropism.spaces.space import Space


class RolloutArrays:
    """Holds a trajectory in forms that are quick to write to. Its tables grow as needed."""

    def __init__(self, space: Space, steps: Any) -> None:
        self._space, self.tables = space, space.tables
        self.resize({}, steps)

    def resize(self, capacities: Mapping[str, int], steps: Any = None) -> None:
        self.steps: Any = capacity.resize(steps or self.steps, capacities)
        self.arrays, self._structure = jax.tree.flatten(self.steps)
        self.fields = self._space.arrays(self.steps.observation)
        self.next_fields = self._space.arrays(self.steps.next_observation)

    def padded(self, fields: list[HostArray]) -> list[HostArray]:
        """Pad the tables of one observation or of a batch to those of the rollout."""
        fields = fields.copy()
        for i, table in enumerate(self.tables.values(), len(fields) - len(self.tables)):
            if (count := fields[i].shape[-2]) > self.fields[i].shape[-2]:
                self.resize({table.name: capacity.capacity_for(table, count)})
            fields[i] = capacity.with_rows(fields[i], self.fields[i].shape[-2])
        return fields

    def copy(self, length: int) -> Any:
        """Return the first steps, with the capacities that they need. JAX may keep sharing them."""
        copies = [x[:length].copy() for x in self.arrays]
        return capacity.fit(self.tables, jax.tree.unflatten(self._structure, copies))
