"""The names of `tensorforce.execution`."""

from tropism.compat.tensorforce.runner import Runner
from tropism.compat.tensorforce.submodules import alias

__all__ = ["Runner"]

alias(__name__, "runner")
