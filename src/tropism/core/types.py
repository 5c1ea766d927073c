"""Type aliases that most modules share."""

from typing import Any

from jax import Array
from numpy.typing import NDArray

HostArray = NDArray[Any]


AnyArray = Any
"""A NumPy or a JAX array: the function uses only what the two share."""
Scalar = Any
"""A float setting inside `update`, where `ScheduleTable.at` has replaced each schedule by its value."""
Metrics = dict[str, Array]
