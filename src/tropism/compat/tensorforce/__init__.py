"""Tensorforce 0.6's interface. docs/tensorforce.md describes how each argument is handled."""

from tropism.compat.tensorforce import agents, environments, exception, execution
from tropism.compat.tensorforce.agent import Agent
from tropism.compat.tensorforce.environment import Environment
from tropism.compat.tensorforce.exception import TensorforceError
from tropism.compat.tensorforce.runner import Runner

__all__ = ["Agent", "Environment", "Runner", "TensorforceError"]
__all__ += ["agents", "environments", "exception", "execution"]
__version__ = "0.6.5"
"""The version of Tensorforce that this interface matches."""
