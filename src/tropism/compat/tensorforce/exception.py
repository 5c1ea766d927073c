"""The names of `tensorforce.exception`."""

from tropism.core.errors import TropismError as TensorforceError

__all__ = ["TensorforceError"]
