"""Tensorforce 0.6's interface. docs/tensorforce.md says what becomes of each argument."""

from tropism.compat.tensorforce.agent import Agent
from tropism.compat.tensorforce.environment import Environment
from tropism.compat.tensorforce.runner import Runner
from tropism.core.errors import TropismError as TensorforceError

__all__ = ["Agent", "Environment", "Runner", "TensorforceError"]
