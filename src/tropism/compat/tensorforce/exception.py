"""The names of `tensorforce.exception`."""

from tropism.utils.errors import TropismError as TensorforceError

__all__ = ["TensorforceError"]
