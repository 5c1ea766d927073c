"""Type aliases that most modules share."""

from typing import Any

from jax import Array
from numpy.typing import NDArray

HostArray = NDArray[Any]
AnyArray = Any
"""A NumPy or a JAX array, for functions that work with both."""
Scalar = Any
"""A float setting inside `update`, where each schedule has been replaced by its current value."""
Metrics = dict[str, Array]
